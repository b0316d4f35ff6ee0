//! What the real `systemd-tmpfiles` makes of a layer's lines for `/var`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use serde_json::json;
use tempfile::TempDir;

use super::{made, run};
use crate::config::Input;
use crate::config::tests::{file, files, links};
use crate::image::archive;

const ODD_NAMES: [&str; 7] = ["a ", " a", "  a  b  ", " ", "-", "- ", "a'b\"c\\d%e"];

/// Unpacks the layer into a new root, and fills its `/var`.
fn first_boot(config: Input) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    let layer = made(&[config]).unwrap().packed.gzip.bytes;
    let tar = archive::decompress(&layer[..]).unwrap();
    tar::Archive::new(tar).unpack(root.path()).unwrap();

    run(Command::new("systemd-tmpfiles")
        .args(["--create", "--root"])
        .arg(root.path()));

    root
}

#[test]
fn files_keep_their_names() {
    let declared = ODD_NAMES.map(|name| file(&format!("/var/t/{name}"), name));

    let root = first_boot(files("a", json!(declared)));

    for name in ODD_NAMES {
        let text = fs::read_to_string(root.path().join("var/t").join(name));
        assert_eq!(text.ok().as_deref(), Some(name));
    }
}

#[test]
fn the_directories_above_a_file_in_a_home_are_its_users() {
    let root = first_boot(files("a", json!([file("/home/core/.config/app/a", "a")])));

    let home = root.path().join("var/home/core");
    assert_eq!(fs::read_to_string(home.join(".config/app/a")).unwrap(), "a");
    for directory in ["", ".config", ".config/app"] {
        assert_eq!(home.join(directory).metadata().unwrap().uid(), 1000);
    }
}

#[test]
fn links_keep_their_targets() {
    let path_of_link = |target: &str| format!("/var/t/link to {target}");
    let declared = ODD_NAMES.map(|name| json!({"path": path_of_link(name), "target": name}));

    let root = first_boot(links("a", json!(declared)));

    for name in ODD_NAMES {
        let link = format!("{}{}", root.path().display(), path_of_link(name));
        assert_eq!(fs::read_link(link).unwrap().as_os_str(), name);
    }
}
