//! Configs that are within the limits by themselves, and exceed them only on a base.

use serde_json::json;

use super::{base_with, made, made_on};
use crate::config::Input;
use crate::config::tests::{file, files, hard_links, links, render};
use crate::image::Unfit;
use crate::image::facts::Facts;

#[track_caller]
fn refusal(base: &Facts, configs: &[Input]) -> String {
    assert!(render(configs).is_ok());

    let error = made_on(base, configs).err().unwrap();
    assert!(error.is::<Unfit>(), "{error}");

    error.to_string()
}

#[test]
fn a_hard_link_within_the_limit_becomes_a_copy() {
    let made = made(&[hard_links("a", "chrony.conf", 2)]).unwrap();

    assert_eq!(made.layer.content("/etc/link-0001").unwrap(), "pool a\n");
}

#[test]
fn hard_links_to_a_file_of_the_base_count() {
    let base = base_with(&[("/etc/large", &"a".repeat(128 << 10))]);

    let error = refusal(&base, &[hard_links("a", "large", 3000)]);

    assert!(error.starts_with("/etc/link-2048: a hard link"), "{error}");
    assert!(error.contains("limit of 256 MiB"), "{error}");
}

#[test]
fn hard_links_through_a_link_of_the_base_count() {
    let target = files("a", json!([file("/usr/local/a", &"a".repeat(1 << 20))]));
    let copies = hard_links("b", "/var/usrlocal/a", 300);

    let error = refusal(&base_with(&[]), &[target, copies]);

    assert!(error.starts_with("/etc/link-0255: a hard link"), "{error}");
}

#[test]
fn the_directories_that_a_link_leads_through_count() {
    let levels = "/d".repeat(2000);
    let mut deep_links = Vec::new();
    let mut shallow_files = Vec::new();
    for index in 0..10 {
        let link = format!("/etc/{index}");
        deep_links.push(json!({"path": link, "target": format!("/usr/{index}{levels}")}));
        shallow_files.push(file(&format!("{link}/a"), ""));
    }
    let configs = [
        links("a", json!(deep_links)),
        files("b", json!(shallow_files)),
    ];

    let error = refusal(&base_with(&[]), &configs);

    assert!(error.starts_with("/etc/8/a: "), "{error}");
    assert!(error.contains("limit of 32 MiB"), "{error}");
}
