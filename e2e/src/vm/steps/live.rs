//! The steps whose change needs no reboot, and the way back from one.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Scene, fast_path};
use crate::pki::Authority;
use crate::vm::admin::POOL;
use crate::{Run, wait_until};

pub fn edit_files(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let authority = Authority::new(&admin.sandbox, "site")?;
    let anchor = fs::read_to_string(authority.0.certificate)?;
    let files = [
        ("/etc/site/motd", "second"),
        ("/etc/site/token", "a secret"),
        ("/usr/local/bin/site", "second"),
        ("/usr/local/share/ca-certificates/site.crt", &anchor),
    ];
    apply_live(scene, "20-site", &files)?;

    for (path, text) in files {
        guest.expect_file(path, text.trim_end())?;
    }

    let trusted = guest.run("cat /etc/ssl/certs/ca-certificates.crt")?;
    ensure!(
        trusted.contains(anchor.trim_end()),
        "the anchor is not trusted"
    );

    // The next boot's deployment has the change too, without the secret.
    fast_path::wait_for_deployment(scene, "/etc/site/motd", "second")?;
    guest.expect_absent("$(ostree admin --print-current-dir)/usr/etc/site/token")?;
    guest.expect_right_labels()
}

pub fn set_kubelet(scene: &Scene) -> Result<()> {
    let path = "/etc/kubernetes/kubelet.conf.d/30-pods.conf";
    let config = kubelet_config("maxPods: 42");

    apply_live(scene, "30-kubelet", &[(path, &config)])?;

    wait_until("the Node to show the setting", || {
        Ok(scene.admin.guest_node()?["status"]["capacity"]["pods"] == "42")
    })
}

/// The unit comes and goes under a rule that restarts it.
pub fn delete_unit(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let unit = "visitor.service";
    let restart = json!({"type": "Restart", "restart": {"serviceName": unit}});
    let rules = json!({"units": [{"name": unit, "actions": [restart]}]});
    admin.api.patch(
        "layeredpools",
        POOL,
        &json!({"spec": {"disruption": rules}}),
    )?;

    let path = format!("/etc/systemd/system/{unit}");
    let contents =
        "[Service]\nExecStart=/usr/bin/sleep infinity\nExecStop=/usr/bin/touch /run/visitor-left\n";
    apply_live(scene, "35-unit", &[(&path, contents)])?;
    guest.run(&format!("systemctl is-active {unit}"))?;

    admin.api.delete("machineconfigs", "35-unit")?;
    admin.settle()?;

    let state = guest.run(&format!(
        "systemctl show --value --property=ActiveState {unit}"
    ))?;
    ensure!(state.trim() == "inactive", "{unit} is {state}");
    guest.run("test -e /run/visitor-left")?;
    guest.expect_absent(&path)
}

pub fn roll_back(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let path = "/etc/site/regretted/file";
    apply_live(scene, "40-regretted", &[(path, "a mistake")])?;
    guest.expect_file(path, "a mistake")?;

    admin.follow(&["rollback", POOL, "--wait"])?;
    guest.expect_absent(path)?;

    admin.api.delete("machineconfigs", "40-regretted")?;
    admin.laminate(&["resume", POOL]).run()?;
    admin.settle()
}

pub fn kubelet_config(setting: &str) -> String {
    format!("apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n{setting}\n")
}

fn apply_live(scene: &Scene, name: &str, files: &[(&str, &str)]) -> Result<()> {
    let boot = scene.guest.boot_id()?;

    scene.admin.write_files(name, files)?;
    scene.admin.settle()?;

    ensure!(scene.guest.boot_id()? == boot, "the guest rebooted");
    Ok(())
}
