//! The steps `doctor` and `take-over`: from an unlabelled pool to a node that runs laminate's
//! image, with the configs and rules that the later steps build on.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Scene, original};
use crate::vm::admin::{Admin, POOL};
use crate::vm::servers::SPARE;
use crate::vm::{guest, registry};
use crate::{Run, annotation, machine_config, require};

/// A unit that the first image brings. Restarting it disturbs nothing.
const SITE_UNIT: &str =
    "[Service]\nExecStart=/usr/bin/sleep infinity\n\n[Install]\nWantedBy=multi-user.target\n";

/// Labels the pool while it is paused, so that the node downloads and goes no further. A second
/// call does nothing.
pub fn enable_paused(scene: &Scene) -> Result<()> {
    let admin = &scene.admin;
    if admin.api.find("layeredpools", POOL)?.is_some() {
        return Ok(());
    }

    original::record(scene)?;
    apply_first_configs(admin)?;
    admin.api.create("layeredpools", &layered_pool())?;
    admin.laminate(&["enable", POOL, "--paused"]).run()?;
    Ok(())
}

fn apply_first_configs(admin: &Admin) -> Result<()> {
    let units = json!([{"name": "site.service", "enabled": true, "contents": SITE_UNIT}]);
    let system = json!({
        "kernelArguments": ["lab.first=1 lab.second"],
        "config": {"ignition": {"version": "3.4.0"}, "systemd": {"units": units}},
    });
    let system = machine_config("10-system", POOL, system);
    admin.api.apply("machineconfigs", &system)?;

    let files = [
        ("/etc/site/motd", "first"),
        ("/usr/local/bin/site", "first"),
    ];
    admin.write_files("20-site", &files)
}

pub fn doctor(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    enable_paused(scene)?;
    admin.wait_for_daemon("the download", || {
        let staged = annotation(&admin.guest_node()?, "laminate.dev/stagedImage");
        require(!staged.is_empty(), "nothing is staged")
    })?;

    let output = admin.laminate(&["doctor", "-o", "json"]).json()?;
    let findings: Vec<Value> = serde_json::from_value(output)?;
    let message = findings
        .iter()
        .find(|finding| finding["check"] == "node guest")
        .and_then(|finding| finding["message"].as_str())
        .context("doctor does not name the guest")?;

    ensure!(
        message.starts_with(&guest.tool()?),
        "doctor names the wrong tool: {message}"
    );
    for words in ["can pull", "has a boot fallback"] {
        ensure!(
            message.contains(words),
            "doctor does not say {words:?}: {message}"
        );
    }
    Ok(())
}

pub fn first_reboot(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    admin.api.apply("deployments", &workload())?;
    enable_paused(scene)?;
    admin.wait_for_pod("workload", guest::NAME)?;

    admin.set_paused(false)?;
    admin.settle()?;

    admin.wait_for_pod("workload", SPARE)?;
    admin.api.delete("deployments", "workload")?;

    guest.expect_arguments(&["lab.first=1", "lab.second", "rd.emergency=reboot"])?;
    guest.expect_file("/usr/etc/site/motd", "first")?;
    guest.expect_file("/usr/local/bin/site", "first")?;
    guest.run("systemctl is-active site.service")?;
    super::layering::expect_dropped(scene)?;
    guest.expect_right_labels()
}

/// With the rules that the later steps need.
fn layered_pool() -> Value {
    let quiet = |path: &str| json!({"path": path, "actions": [{"type": "None"}]});
    let restart = |path: &str, unit: &str| {
        let action = json!({"type": "Restart", "restart": {"serviceName": unit}});
        json!({"path": path, "actions": [action]})
    };
    let rules = [
        quiet("/etc/cni"),
        quiet("/etc/site"),
        quiet("/usr/local"),
        restart("/etc/containerd", "containerd.service"),
        restart("/etc/kubernetes", "kubelet.service"),
        restart("/etc/site/service.conf", "site.service"),
    ];

    json!({
        "apiVersion": "laminate.dev/v1alpha1",
        "kind": "LayeredPool",
        "metadata": {"name": POOL},
        "spec": {
            "settle": "0s",
            "secretPaths": ["/etc/site/token"],
            "disruption": {"files": rules},
        },
    })
}

/// One pod, which runs on the guest for as long as it may.
fn workload() -> Value {
    let labels = json!({"app": "workload"});
    let on_guest = json!({"key": "metadata.name", "operator": "In", "values": [guest::NAME]});
    let preferences = json!([{"weight": 100, "preference": {"matchFields": [on_guest]}}]);
    let pod = json!({
        "containers": [{"name": "idle", "image": registry::reference("pause")}],
        "tolerations": [{"key": "lab/emulated", "operator": "Exists"}],
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences},
        },
    });

    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "workload"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    })
}
