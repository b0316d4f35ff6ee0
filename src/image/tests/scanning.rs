//! The facts that come of reading layers and laying them over each other.

use super::{base_with, scanned};
use crate::image::facts::Shape;

#[test]
fn later_layers_remove_and_replace() {
    let image = base_with(&[
        ("/etc/chrony.conf", "-"),
        ("/usr/bin/.wh..wh..opq", ""),
        ("/usr/bin/new", "x"),
        ("/home/a", "y"),
    ]);

    let programs: Vec<&str> = image.beneath("/usr/bin").map(|(path, _)| path).collect();
    assert_eq!(programs, ["/usr/bin/new"]);
    assert!(image.get("/etc/chrony.conf").is_none());
    assert!(image.get("/var/home/a").is_some());
}

#[test]
fn logs_do_not_change_the_tree_and_programs_do() {
    let tree_with = |path| base_with(&[("/var/lib", "/"), (path, "x")]).tree;

    assert_eq!(tree_with("/var/log/dnf.log"), tree_with("/var/cache/other"));
    assert_ne!(tree_with("/var/log/dnf.log"), tree_with("/usr/bin/tool"));
}

#[test]
fn an_ostree_made_image_gives_up_its_hard_linked_files() {
    let object = "sysroot/ostree/repo/objects/ab/cd.file";
    let mut builder = tar::Builder::new(Vec::new());

    let mut header = tar::Header::new_gnu();
    header.set_size(5);
    header.set_mode(0o600);
    builder
        .append_data(&mut header, object, &b"hello"[..])
        .unwrap();

    header.set_entry_type(tar::EntryType::Link);
    header.set_size(0);
    builder
        .append_link(&mut header, "./usr/etc/motd", object)
        .unwrap();

    let tar = builder.into_inner().unwrap();
    let layer = zstd::encode_all(&tar[..], 1).unwrap();

    let fact = scanned(&layer).get("/etc/motd").unwrap();

    assert_eq!(fact.shape, Shape::File);
    assert_eq!(fact.mode, 0o600);
    assert_eq!(fact.content, Some("hello".into()));
}
