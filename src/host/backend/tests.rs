//! The parsers, held to real output: upstream's samples, and what a guest recorded. Staging is
//! tested against a script that stands in for rpm-ostree.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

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
    let status = |name| upstream(name).map(|json| rpm_ostree::parse(&json).unwrap());
    let Some(container) = status("rpm-ostree-container.json") else {
        return;
    };
    assert!(
        matches!(container.source, Some(Source::Image(_)))
            && container.staged.is_none()
            && !container.is_busy
    );
    let staged = status("rpm-ostree-staged-locked.json").unwrap();
    assert!(staged.staged.is_some_and(|other| other != staged.booted) && !staged.is_displaced);
    assert!(matches!(
        staged.source,
        Some(Source::Commit {
            origin: Some(_),
            ..
        })
    ));
    assert!(
        !status("rpm-ostree-layered-packages.json")
            .unwrap()
            .layering
            .unwrap()
            .requests
            .packages
            .is_empty()
    );
}

#[test]
fn reads_upstreams_bootc_status() {
    let status = |name| {
        upstream(name).map(|yaml| bootc::parse(&serde_saphyr::from_str(&yaml).unwrap()).unwrap())
    };
    let Some(staged) = status("bootc-staged-download-only.yaml") else {
        return;
    };
    assert!(staged.staged.unwrap().checksum.starts_with("3c6dad"));
    assert!(
        matches!(staged.source, Some(Source::Image(image)) if image.repository() == "quay.io/example/someimage")
    );
    assert_eq!(status("bootc-only-booted.yaml").unwrap().staged, None);
}

fn deployments(status: &Status) -> (String, Option<String>) {
    assert!(!status.is_displaced && !status.is_busy && status.layering.is_none());
    let short =
        |deployment: &Deployment| format!("{:.6}.{}", deployment.checksum, deployment.serial);
    (short(&status.booted), status.staged.as_ref().map(short))
}

#[test]
fn reads_what_the_guests_rpm_ostree_and_ostree_said() {
    let staged = rpm_ostree::parse(include_str!("recordings/rpm-ostree-staged.txt")).unwrap();
    assert_eq!(
        deployments(&staged),
        ("524296.1".into(), Some("5f2856.0".into()))
    );
    let Some(Source::Image(image)) = &staged.source else {
        panic!("{staged:?}")
    };
    assert_eq!(
        (image.repository(), image.short()),
        (
            "localhost:23461/laminate/worker-mco-content",
            "eee00ea8804b"
        )
    );

    // Back from the bad image, which is now the rollback, with the live revision staged again.
    let returned = rpm_ostree::parse(include_str!("recordings/rpm-ostree-returned.txt")).unwrap();
    assert_eq!(
        deployments(&returned),
        ("524296.1".into(), Some("20262d.0".into()))
    );
    let plain = ostree::status(&ostree::list(include_str!(
        "recordings/ostree-returned.txt"
    )))
    .unwrap();
    assert_eq!(
        Status {
            source: returned.source.clone(),
            ..plain
        },
        returned
    );
}

#[test]
fn reads_what_the_guests_bootc_and_ostree_said_of_a_locked_image() {
    let staged =
        bootc::parse(&serde_json::from_str(include_str!("recordings/bootc-staged.txt")).unwrap())
            .unwrap();
    assert_eq!(
        deployments(&staged),
        ("cad16c.0".into(), Some("bbc870.0".into()))
    );
    assert!(
        matches!(&staged.source, Some(Source::Image(image)) if image.short() == "5eba509eeaf4")
    );
    let plain =
        ostree::status(&ostree::list(include_str!("recordings/ostree-staged.txt"))).unwrap();
    assert_eq!(
        Status {
            source: staged.source.clone(),
            ..plain
        },
        staged
    );
}

#[test]
fn kernel_arguments_take_the_fewest_calls() {
    let calls = |line, old, new| {
        rpm_ostree::argument_calls(
            &split(line),
            &Edit {
                old: split(old),
                new: split(new),
            },
        )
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
    let with = |index: usize, field: &str, value: serde_json::Value| {
        let mut status: serde_json::Value =
            serde_json::from_str(include_str!("recordings/rpm-ostree-returned.txt")).unwrap();
        status["deployments"][index][field] = value;
        rpm_ostree::parse(&status.to_string()).unwrap()
    };
    let [staged, booted, rollback] = [0, 1, 2];

    let pending = with(staged, "requested-packages", serde_json::json!(["kubelet"]));
    assert_eq!(
        pending.layering.map(|layering| layering.deployment),
        pending.staged
    );

    let replaced = with(
        booted,
        "requested-base-remote-replacements",
        serde_json::json!([["repo=a", ["podman"]]]),
    );
    assert!(
        replaced
            .layering
            .unwrap()
            .requests
            .replacements
            .contains("podman")
    );

    assert!(
        with(booted, "live-replaced", "abc".into())
            .layering
            .unwrap()
            .commits
            .contains(&"abc".to_owned())
    );
    assert_eq!(
        with(
            rollback,
            "requested-packages",
            serde_json::json!(["kubelet"])
        )
        .layering,
        None
    );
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
