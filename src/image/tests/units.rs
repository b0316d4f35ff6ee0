//! The links that enable and disable units, compared with those of the real `systemctl`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{Members, base, facts, flattened, made, made_on, run, tree};
use crate::config::tests::units;
use crate::image::archive;
use crate::image::facts::Shape;

/// Each link's target, by its path.
type Links = BTreeMap<String, String>;

const UNIT_FILES: [(&str, &str); 6] = [
    ("a.timer", "[Install]\n  WantedBy = timers.target\n"),
    (
        "b.service",
        "[Service]\nWantedBy=no.target\n\
         [Install]\nRequiredBy=x.target \\\n# c\n y.target\nAlias=c.service\nAlso=a.timer\n",
    ),
    (
        "d@.service",
        "[Install]\nWantedBy=multi-user.target w-%i.target\n\
         DefaultInstance=one\nAlias=dd@.service\n",
    ),
    (
        "e.service",
        "[Install]\nWantedBy=gone.target\nWantedBy=\nWantedBy=%N.target\nAlso=e.service\n",
    ),
    (
        "e.service.d/10-more.conf",
        "[Install]\nWantedBy=more.target\n",
    ),
    ("f.service", "-> b.service"),
];

#[test]
fn a_unit_that_exists_nowhere_is_reported() {
    let config = units("a", json!([{"name": "ghost.service", "enabled": true}]));

    let warnings = made(&[config]).unwrap().warnings;

    assert!(
        warnings[0].contains("ghost.service cannot be enabled"),
        "{warnings:?}"
    );
}

#[test]
fn unit_links_are_those_that_systemctl_makes() {
    let mut base = base();
    for (name, text) in UNIT_FILES {
        let path = format!("/usr/lib/systemd/system/{name}");
        base.extend(tree(&[(&path, text)]));
    }

    for (unit, enabled) in [
        ("a.timer", true),
        ("b.service", true),
        ("d@.service", true),
        ("d@two.service", true),
        ("e.service", true),
        ("f.service", true),
        ("old.service", false),
        ("old.service", true),
    ] {
        let ours = links_of_layer(&base, unit, enabled);
        let theirs = links_of_systemctl(&base, unit, enabled);

        assert_eq!(ours, theirs, "{unit}");
    }
}

fn links_of_layer(base: &Members, unit: &str, enabled: bool) -> Links {
    let base = facts(&[base]);
    let config = units("a", json!([{"name": unit, "enabled": enabled}]));
    let image = flattened(&base, &made_on(&base, &[config]).unwrap());

    image
        .beneath("/etc")
        .filter(|(_, fact)| fact.shape == Shape::Link)
        .map(|(path, fact)| (path.to_owned(), fact.detail))
        .collect()
}

fn links_of_systemctl(base: &Members, unit: &str, enabled: bool) -> Links {
    let root = tempfile::tempdir().unwrap();
    let tar = archive::tar(base).unwrap();
    tar::Archive::new(&tar[..]).unpack(root.path()).unwrap();

    let verb = if enabled { "enable" } else { "disable" };
    run(Command::new("systemctl")
        .arg("--root")
        .arg(root.path())
        .args([verb, unit]));

    links_on_disk(root.path(), "etc")
}

/// `directory` is relative to `root`.
fn links_on_disk(root: &Path, directory: &str) -> Links {
    let mut links = Links::new();

    for entry in fs::read_dir(root.join(directory)).unwrap() {
        let entry = entry.unwrap();
        let path = format!("{directory}/{}", entry.file_name().display());

        if let Ok(target) = fs::read_link(entry.path()) {
            links.insert(format!("/{path}"), target.display().to_string());
        } else if entry.path().is_dir() {
            links.extend(links_on_disk(root, &path));
        }
    }

    links
}
