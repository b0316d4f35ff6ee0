//! The steps whose change breaks the node. From each it must return alone, and the pool must roll
//! back. All go through `break_with`.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Scene;
use super::live::kubelet_config;
use crate::vm::admin::PATIENCE;
use crate::vm::qemu;
use crate::wait_within;

const BAD_CONFIG: &str = "90-bad";

/// What became of a bad change.
pub struct Recovery {
    /// The failed revision's message.
    pub reason: String,
    pub has_rebooted: bool,
}

pub fn bad_kubelet_setting(scene: &Scene) -> Result<()> {
    let config = kubelet_config("imageGCHighThresholdPercent: 200");
    let path = "/etc/kubernetes/kubelet.conf.d/90-bad.conf";

    let recovery = break_node(scene, path, &config)?;

    ensure!(
        recovery.reason.contains("imageGCHighThresholdPercent"),
        "the reason lacks the kubelet's own error"
    );
    ensure!(!recovery.has_rebooted, "the guest rebooted");
    Ok(())
}

pub fn bad_containerd(scene: &Scene) -> Result<()> {
    let admin = &scene.admin;
    // containerd runs on, so only a Node that stays NotReady shows the fault.
    let config = "version = 2\ndisabled_plugins = [\"io.containerd.grpc.v1.cri\"]\n";

    admin.configure(json!({"rollout": {"nodeTimeout": "2m"}}))?;
    let recovery = break_node(scene, "/etc/containerd/conf.d/90-bad.toml", config)?;
    admin.configure(json!({"rollout": {"nodeTimeout": null}}))?;

    ensure!(!recovery.has_rebooted, "the guest rebooted");
    Ok(())
}

pub fn bad_kubelet_image(scene: &Scene) -> Result<()> {
    let drop_in = "[Service]\nEnvironment=KUBELET_EXTRA_ARGS=--no-such-flag\n";
    let path = "/usr/lib/systemd/system/kubelet.service.d/90-bad.conf";

    let recovery = break_node(scene, path, drop_in)?;

    ensure!(
        recovery.reason.contains("kubelet.service"),
        "the reason does not name the kubelet"
    );
    ensure!(recovery.has_rebooted, "the guest did not reboot");
    Ok(())
}

pub fn unbootable_image(scene: &Scene) -> Result<()> {
    let panics_before = count_kernel_panics(scene)?;

    break_node(scene, "/usr/lib/systemd/systemd", "not a program")?;

    let tries = count_kernel_panics(scene)? - panics_before;
    ensure!(
        tries == 2,
        "the kernel panicked {tries} times, and GRUB should give an image two boots"
    );
    Ok(())
}

fn count_kernel_panics(scene: &Scene) -> Result<usize> {
    let console = qemu::console(&scene.admin.sandbox)?;
    Ok(console.matches("Kernel panic - not syncing").count())
}

fn break_node(scene: &Scene, path: &str, text: &str) -> Result<Recovery> {
    break_with(scene, &[(path, text)])
}

/// Rolls out bad files and units, waits for the pool's return, and withdraws them.
pub fn break_with(scene: &Scene, entries: &[(&str, &str)]) -> Result<Recovery> {
    let Scene { admin, guest, .. } = scene;
    let paths: Vec<&str> = entries.iter().map(|(path, _)| *path).collect();
    let paths = paths.join(" ");
    let describe_files = format!(
        "cd /etc/systemd/system; for path in {paths}; do \
         if [ -e $path ]; then sha256sum $path; fi; done"
    );
    let files_before = guest.run(&describe_files)?;
    let boot = guest.boot_id()?;
    let bad = admin.newest_revision()? + 1;

    let config = super::rules::config(BAD_CONFIG, entries);
    admin.api.apply("machineconfigs", &config)?;
    let status = admin.verdict(bad)?;
    ensure!(status["outcome"] == "Failed", "the bad revision passed");
    let reason = status["message"].as_str().unwrap_or_default().to_owned();
    println!("Revision {bad} failed: {reason}");

    let rollback = admin.verdict(bad + 1)?;
    ensure!(
        rollback["outcome"] == "Succeeded",
        "the pool's rollback failed: {}",
        rollback["message"]
    );
    ensure!(
        guest.run(&describe_files)? == files_before,
        "one of {paths} is not as it was"
    );

    // A kubelet takes some seconds to find its runtime again.
    wait_within(PATIENCE, "the guest to be in service", || {
        admin.expect_guest_in_service()
    })?;
    admin.api.delete("machineconfigs", BAD_CONFIG)?;
    admin.settle()?;

    Ok(Recovery {
        reason,
        has_rebooted: guest.boot_id()? != boot,
    })
}
