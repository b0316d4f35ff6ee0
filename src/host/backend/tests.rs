//! The parsers, held to real output: upstream's samples, and what a guest recorded. Staging is
//! tested against a script that stands in for rpm-ostree.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::*;
use crate::config::kernel_arguments::split;

fn upstream(name: &str) -> Option<String> {
    let path = format!(
        "{}/../shared/recordings/hosts/{name}",
        env!("CARGO_MANIFEST_DIR")
    );
    std::fs::read_to_string(&path)
        .inspect_err(|_| eprintln!("skipped: {path} does not exist"))
        .ok()
}

#[test]
fn reads_upstreams_rpm_ostree_status() {
    let status = |name| upstream(name).map(|json| rpm_ostree_status::parse(&json).unwrap());
    let Some(container) = status("rpm-ostree-container.json") else {
        return;
    };
    assert!(matches!(container.source, Some(Source::Image(_))));
    assert!(container.staged.is_none());
    assert!(!container.is_busy);

    let staged = status("rpm-ostree-staged-locked.json").unwrap();
    assert_ne!(staged.staged.unwrap(), staged.booted);
    assert!(!staged.is_displaced);
    assert!(matches!(
        staged.source,
        Some(Source::Commit {
            origin: Some(_),
            ..
        })
    ));

    let layered = status("rpm-ostree-layered-packages.json").unwrap();
    assert!(!layered.layering.unwrap().requests.packages.is_empty());
}

fn image_of(status: &Status) -> &ImageRef {
    match &status.source {
        Some(Source::Image(image)) => image,
        other => panic!("{other:?} is not an image"),
    }
}

#[test]
fn reads_upstreams_bootc_status() {
    let status = |name| {
        let output = serde_saphyr::from_str(&upstream(name)?).unwrap();
        Some(bootc::parse(&output, "default").unwrap())
    };
    let Some(staged) = status("bootc-staged-download-only.yaml") else {
        return;
    };

    assert_eq!(image_of(&staged).repository(), "quay.io/example/someimage");
    assert!(staged.staged.unwrap().checksum.starts_with("3c6dad"));
    assert_eq!(status("bootc-only-booted.yaml").unwrap().staged, None);
}

fn assert_deployments(status: &Status, booted: &str, staged: &str) {
    let short =
        |deployment: &Deployment| format!("{:.6}.{}", deployment.checksum, deployment.serial);

    assert_eq!(short(&status.booted), booted);
    assert_eq!(short(status.staged.as_ref().unwrap()), staged);
    assert!(!status.is_displaced);
    assert!(!status.is_busy);
    assert!(status.layering.is_none());
}

/// In all but the source, which plain ostree knows only as a commit.
fn assert_ostree_agrees(output: &str, expected: &Status) {
    let mut status = ostree::status(&ostree::list(output)).unwrap();
    status.source = expected.source.clone();

    assert_eq!(status, *expected);
}

#[test]
fn reads_what_the_guests_rpm_ostree_and_ostree_said() {
    let staged =
        rpm_ostree_status::parse(include_str!("recordings/rpm-ostree-staged.txt")).unwrap();
    assert_deployments(&staged, "524296.1", "5f2856.0");

    let image = image_of(&staged);
    assert_eq!(
        image.repository(),
        "localhost:23461/laminate/worker-mco-content"
    );
    assert_eq!(image.short(), "eee00ea8804b");

    // Back from the bad image, which is now the rollback, with the live revision staged again.
    let returned =
        rpm_ostree_status::parse(include_str!("recordings/rpm-ostree-returned.txt")).unwrap();
    assert_deployments(&returned, "524296.1", "20262d.0");
    assert_ostree_agrees(include_str!("recordings/ostree-returned.txt"), &returned);
}

#[test]
fn reads_what_the_guests_bootc_and_ostree_said_of_a_locked_image() {
    let output = serde_json::from_str(include_str!("recordings/bootc-staged.txt")).unwrap();
    let staged = bootc::parse(&output, "lab").unwrap();

    assert_deployments(&staged, "cad16c.0", "bbc870.0");
    assert_eq!(image_of(&staged).short(), "5eba509eeaf4");
    assert_ostree_agrees(include_str!("recordings/ostree-staged.txt"), &staged);
}

#[test]
fn a_bootc_that_names_no_stateroot_has_the_booted_one() {
    let older = include_str!("recordings/bootc-staged.txt").replace(r#","stateroot":"lab""#, "");
    assert!(!older.contains("stateroot"));

    let staged = bootc::parse(&serde_json::from_str(&older).unwrap(), "lab").unwrap();

    assert_ostree_agrees(include_str!("recordings/ostree-staged.txt"), &staged);
}

#[test]
fn kernel_arguments_take_the_fewest_calls() {
    let calls = |line, old, new| {
        let edit = Edit {
            old: split(old),
            new: split(new),
        };
        rpm_ostree::argument_calls(&split(line), &edit)
    };

    assert_eq!(calls("rw a=1", "", "a=1").len(), 0);
    assert_eq!(
        calls("rw a=1", "a=1", "a=1 b=\"x y\""),
        [["--append=b=\"x y\""]]
    );
    assert_eq!(
        calls("rw a b", "a b", "b a"),
        [["--delete-if-present=a"], ["--append=a"]]
    );
}

#[test]
fn layering_counts_where_it_is_pending_or_live_and_not_in_the_rollback() {
    const STAGED: usize = 0;
    const BOOTED: usize = 1;
    const ROLLBACK: usize = 2;
    let with = |index: usize, field: &str, value: Value| {
        let recording = include_str!("recordings/rpm-ostree-returned.txt");
        let mut status: Value = serde_json::from_str(recording).unwrap();
        status["deployments"][index][field] = value;
        rpm_ostree_status::parse(&status.to_string()).unwrap()
    };

    let pending = with(STAGED, "requested-packages", json!(["kubelet"]));
    assert_eq!(Some(pending.layering.unwrap().deployment), pending.staged);

    let replacements = json!([["repo=a", ["podman"]]]);
    let replaced = with(BOOTED, "requested-base-remote-replacements", replacements);
    let requests = replaced.layering.unwrap().requests;
    assert!(requests.replacements.contains("podman"));

    let live = with(BOOTED, "live-replaced", json!("abc"));
    assert!(live.layering.unwrap().commits.contains(&"abc".to_owned()));

    let past = with(ROLLBACK, "requested-packages", json!(["kubelet"]));
    assert_eq!(past.layering, None);
}

/// As CoreOS's boot entries have them. GRUB expands the variable, so `/proc/cmdline` lacks it.
const BOOT_ENTRY_ARGUMENTS: &str = "rw $ignition_firstboot console=ttyS0";

const FAKE_RPM_OSTREE: &str = r#"#!/bin/sh
echo "$*" >> "$FAKE_HOST/calls"
case "$*" in
    "status --json") printf '%s' "$STATUS" ;;
    "kargs") echo "$STAGED_ARGUMENTS" ;;
    "kargs --deploy-index=1") echo "$BOOTED_ARGUMENTS" ;;
esac
"#;

/// Stages an image over a staged deployment with these arguments, and returns rpm-ostree's calls.
///
/// A process cannot safely change its own `PATH`, so a child runs the calling test again, with
/// nothing but the fake on its `PATH`.
fn calls_to_stage_over(staged_arguments: &str, test: &str) -> String {
    let (directory, host) = Host::temporary(&[("/proc/cmdline", "rw console=ttyS0\n")]);
    let program = host.root.join("/rpm-ostree");
    std::fs::write(&program, FAKE_RPM_OSTREE).unwrap();
    std::fs::set_permissions(&program, PermissionsExt::from_mode(0o755)).unwrap();

    let child = Command::new(std::env::current_exe().unwrap())
        .arg(test)
        .env("PATH", directory.path())
        .env("FAKE_HOST", directory.path())
        .env("STATUS", include_str!("recordings/rpm-ostree-staged.txt"))
        .env("STAGED_ARGUMENTS", staged_arguments)
        .env("BOOTED_ARGUMENTS", BOOT_ENTRY_ARGUMENTS)
        .output()
        .unwrap();
    assert!(child.status.success(), "{child:?}");

    host.root.text("/calls").unwrap().unwrap()
}

#[test]
fn a_staged_download_is_kept_although_grub_expands_a_kernel_argument() {
    // This is the child of `calls_to_stage_over`.
    if let Some(root) = std::env::var_os("FAKE_HOST") {
        let host = Host::open(Path::new(&root), false).unwrap();
        let stage = Stage {
            source: &Source::Image(ImageRef::numbered(1)),
            access: &Access::default(),
        };
        rpm_ostree::RpmOstree.stage(&host, &stage).unwrap();
        return;
    }
    let test = "a_staged_download_is_kept_although_grub_expands_a_kernel_argument";

    let calls = calls_to_stage_over(BOOT_ENTRY_ARGUMENTS, test);
    assert!(calls.contains("rebase"), "{calls}");
    assert!(!calls.contains("cleanup"), "{calls}");

    // A rebase would inherit this argument, so here the staged deployment must go.
    let calls = calls_to_stage_over(&format!("{BOOT_ENTRY_ARGUMENTS} nosmt"), test);
    assert!(calls.contains("cleanup --pending\nrebase"), "{calls}");
}
