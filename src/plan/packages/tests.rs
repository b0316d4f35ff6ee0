//! Two lists of packages and what is said of them, and the nodes that run each.

use super::census::{self, Running};
use super::summary::in_words;
use super::*;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::packages::tests::package;
use crate::plan::history::tests::Pool;

fn list(manager: Manager, packages: &[&str]) -> Vec<Package> {
    let mut list: Vec<Package> = packages.iter().map(|it| package(manager, it)).collect();
    list.sort();
    list
}

fn known(manager: Manager, packages: &[&str]) -> Result<Installed, Unknown> {
    Ok(Installed {
        packages: list(manager, packages),
        distribution: None,
        release: None,
    })
}

fn rpm_changes(old: &[&str], new: &[&str]) -> Vec<String> {
    let update = Update::between(&known(Manager::Rpm, old), &known(Manager::Rpm, new));
    let line = |change: Change| {
        let versions = [change.from, change.to].map(|it| it.unwrap_or("-".to_owned()));
        format!(
            "{} {} {}",
            change.kind.as_str(),
            change.name,
            versions.join(" ")
        )
    };

    update.installed.unwrap().into_iter().map(line).collect()
}

#[test]
fn the_kernel_comes_first_and_then_what_goes_back() {
    let old = ["a 1-1", "b 1-1", "kernel 6.9-1", "same 1-1", "z 1:1-1"];
    let new = ["b 1-2", "c 1-1", "kernel 6.10-1", "same 1-1", "z 2-1"];

    let expected = [
        "upgraded kernel 6.9-1 6.10-1",
        "downgraded z 1:1-1 2-1",
        "upgraded b 1-1 1-2",
        "added c - 1-1",
        "removed a 1-1 -",
    ];
    assert_eq!(rpm_changes(&old, &new), expected);
    assert_eq!(rpm_changes(&old, &old), [""; 0]);
}

#[test]
fn versions_side_by_side_architectures_and_keys_are_kept_apart() {
    assert_eq!(
        rpm_changes(&["a 8-1", "a 9-1", "a 10-1"], &["a 9-1", "a 11-1"]),
        ["upgraded a 10-1 11-1", "removed a 8-1 -"]
    );
    assert_eq!(
        rpm_changes(&["a 2-1 i686", "a 2-1 x86_64"], &["a 3-1 x86_64"]),
        ["upgraded a 2-1 3-1", "removed a 2-1 -"]
    );
    assert_eq!(
        rpm_changes(&["gpg-pubkey f-1"], &["gpg-pubkey a-1"]),
        ["added gpg-pubkey - a-1", "removed gpg-pubkey f-1 -"]
    );
}

#[test]
fn an_older_kernel_under_another_name_is_a_downgrade() {
    let newer = known(Manager::Dpkg, &["linux-image-6.12.9 6.12.9-1"]);
    let older = known(Manager::Dpkg, &["linux-image-6.1.0 6.1.99-1"]);

    assert_eq!(
        Update::between(&newer, &older).downgrades,
        ["linux-image-6.1.0"]
    );
    assert_eq!(Update::between(&older, &newer).downgrades, [""; 0]);
}

#[test]
fn an_unknown_side_gives_its_reason_and_no_list() {
    let known = known(Manager::Rpm, &["a 1-1"]);
    let unknown = Err(Unknown("why".to_owned()));

    for (old, new, reason) in [
        (&unknown, &known, "in the old image, why"),
        (&known, &unknown, "in the new image, why"),
        (&unknown, &unknown, "in both images, why"),
    ] {
        assert_eq!(Update::between(old, new), Update::unknown(reason));
    }
}

#[test]
fn the_history_has_a_few_words() {
    let cases: [(&[&str], &[&str], &str); 8] = [
        (&["a 1-1"], &["a 1-1"], ""),
        (&[], &["a 1-1"], "a added"),
        (&["a 1-2"], &["a 1-1"], "a 1-2 → 1-1 (downgrade)"),
        (&["a 2-1"], &["a 1-1", "b 1-1"], "2 packages (1 downgraded)"),
        (
            &["kernel-tools 1-1"],
            &["kernel-tools 2-1"],
            "kernel-tools 1 → 2",
        ),
        (
            &["kernel 6.17.4-200", "kernel-core 6.17.4-200", "a 1-1"],
            &["kernel 6.17.9-300", "kernel-core 6.17.9-300", "b 1-1"],
            "kernel 6.17.4 → 6.17.9, 2 more",
        ),
        (
            &["kernel-rt-core 5.14.0-503"],
            &["kernel-rt-core 5.14.0-427"],
            "kernel 5.14.0-503 → 5.14.0-427 (downgrade)",
        ),
        (
            &["kernel 1-1", "a 2-1"],
            &["kernel 2-1", "a 1-1"],
            "kernel 1 → 2, 1 more (1 downgraded)",
        ),
    ];

    for (old, new, expected) in cases {
        let words = in_words(&list(Manager::Rpm, old), &list(Manager::Rpm, new));
        assert_eq!(words, expected);
    }
}

#[test]
fn a_node_downloads_once_each_layer_that_it_lacks() {
    let layer = |text: &'static str| Descriptor::of("", &Blob::new(text));
    let had = ["kept", "dropped"].map(layer);
    let wanted = ["new", "kept", "new", "config"].map(layer);

    assert_eq!(download_bytes(&had, &wanted), 9);
}

#[test]
fn a_rollout_shows_both_images_even_before_a_node_has_moved() {
    let pool = Pool::that_ran([1, 2]);
    let count = |images: &[Option<u64>]| {
        let running = |image: &Option<u64>| Running {
            node: String::new(),
            image: image.map(ImageRef::numbered),
            architecture: None,
            own: None,
        };

        let groups = census::groups(images.iter().map(running).collect(), &pool.history);
        let counts = groups
            .iter()
            .map(|it| (it.revision, it.is_target, it.nodes.len()));
        counts.collect::<Vec<_>>()
    };

    assert_eq!(count(&[]), [(Some(2), true, 0)]);
    assert_eq!(
        count(&[Some(1), Some(1)]),
        [(Some(2), true, 0), (Some(1), false, 2)]
    );
    assert_eq!(
        count(&[Some(1), None, Some(2)]),
        [(Some(2), true, 1), (Some(1), false, 1), (None, false, 1)]
    );
}
