//! Small configs that would come to too much, and large ones that are just within the limits.

use serde_json::json;

use super::{file, files, gzip, gzip_contents, hard_links, input, links, refusal, render};
use crate::config::{Errors, Input};

fn one_mib_at(path: &str) -> Input {
    files("file", json!([file(path, &"a".repeat(1 << 20))]))
}

#[test]
fn a_hard_link_counts_as_a_copy_of_its_target() {
    let with_links = |count| [one_mib_at("/etc/a"), hard_links("links", "a", count)];

    assert!(render(&with_links(255)).is_ok());

    let error = refusal(&with_links(256));
    assert!(
        error.starts_with("MachineConfig links: /etc/link-0255: "),
        "{error}"
    );
    assert!(error.contains("limit of 256 MiB; drop `hard`"), "{error}");
}

#[test]
fn a_hard_link_counts_through_other_links() {
    let between = json!([
        {"path": "/etc/b", "target": "a", "hard": true},
        {"path": "/etc/c", "target": "b"},
    ]);

    let error = refusal(&[
        one_mib_at("/etc/a"),
        links("between", between),
        hard_links("links", "/etc/c", 255),
    ]);

    assert!(error.contains("/etc/link-0254: a hard link"), "{error}");
}

fn count_errors(inputs: &[Input]) -> usize {
    let errors: Errors = render(inputs).unwrap_err().downcast().unwrap();

    errors.messages().len()
}

#[test]
fn reading_stops_at_a_hundred_errors() {
    let nameless = files("a", json!(vec![json!({}); 70]));

    assert_eq!(count_errors(&[nameless.clone(), nameless]), 100);
}

#[test]
fn nothing_is_decompressed_once_the_total_is_exceeded() {
    let bomb = gzip_contents(&gzip(&vec![0; 1 << 20]).repeat(65));
    let bombs = (0..50).map(|index| json!({"path": format!("/etc/{index}"), "contents": bomb}));

    assert_eq!(count_errors(&[files("a", bombs.collect())]), 4);
}

#[test]
fn the_directories_above_a_path_count() {
    let deep_files = |count: usize, depth: usize| {
        let levels = "/d".repeat(depth);
        let all = (0..count).map(|index| file(&format!("/etc/{index}{levels}"), ""));
        [files("deep", all.collect())]
    };

    assert!(render(&deep_files(2, 2000)).is_ok());

    let error = refusal(&deep_files(200, 2000));
    assert!(error.starts_with("MachineConfig deep: /etc/"), "{error}");
    assert!(error.contains("limit of 32 MiB; use shorter"), "{error}");
    assert!(error.len() < 1000, "{error}");

    let error = refusal(&deep_files(2000, 50));
    assert!(error.contains("limit of 100000; use fewer"), "{error}");
}

/// Two configs whose kernel arguments, with the space between them, come to `total` bytes.
fn arguments_of_length(total: usize) -> [Input; 2] {
    let large = json!({"kernelArguments": ["a".repeat(1000)]});
    let small = json!({"kernelArguments": ["b".repeat(total - 1001)]});

    [input("large", large), input("small", small)]
}

#[test]
fn kernel_arguments_that_may_not_fit_are_warned_about() {
    let warnings = |total| render(&arguments_of_length(total)).unwrap().warnings;

    assert!(warnings(1400).is_empty());
    assert!(warnings(1401)[0].contains("above 1400 a node may not boot"));
    assert_eq!(warnings(1900).len(), 1);
}

#[test]
fn kernel_arguments_that_cannot_fit_are_refused() {
    let error = refusal(&arguments_of_length(1901));

    let expected = "MachineConfig large: spec.kernelArguments: all configs' arguments \
                    come to 1901 bytes, 1000 of them here, and the limit is 1900";
    assert!(error.starts_with(expected), "{error}");
}
