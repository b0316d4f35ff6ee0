//! The steps whose change must arrive although the daemon loses its pod, its power or its network.

use anyhow::{Result, ensure};
use serde_json::Value;

use super::Scene;
use crate::control_plane::SERVICE_ADDRESS;
use crate::vm::guest::Guest;
use crate::vm::qemu;
use crate::{holds, wait_until};

/// Its rule restarts a unit, after which the daemon watches the node for long enough to be
/// interrupted.
const SERVICE_CONFIG: &str = "/etc/site/service.conf";

/// Besides the lab's own, this may hold a network of podman's.
const POD_NETWORKS: &str = "/etc/cni/net.d";

pub fn delete_pod(scene: &Scene) -> Result<()> {
    interrupt_change(scene, || scene.admin.delete_daemon_pod())
}

pub fn cut_power(scene: &Scene) -> Result<()> {
    let boot = scene.guest.boot_id()?;

    interrupt_change(scene, || qemu::cut_power(&scene.admin.sandbox))?;

    ensure!(scene.guest.boot_id()? != boot, "the power was not cut");
    Ok(())
}

pub fn fix_pod_network(scene: &Scene) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let settings = guest.run(&format!("cat {POD_NETWORKS}/10-lab.conf"))?;

    break_pod_network(guest)?;
    wait_until("the guest to be NotReady", || {
        Ok(!holds(&admin.guest_node()?, "Ready"))
    })?;

    admin.delete_daemon_pod()?;
    wait_until("the old pod to end", || {
        let pods = admin.api.list("pods")?;
        let is_ending = |pod: &Value| !pod["metadata"]["deletionTimestamp"].is_null();
        Ok(!pods.iter().any(is_ending))
    })?;

    admin.write_files("60-network", &[("/etc/cni/net.d/20-fix.conf", &settings)])?;
    admin.settle()?;

    // A restore takes the fix away again.
    restore_pod_network(guest)
}

fn break_pod_network(guest: &Guest) -> Result<()> {
    let hide_settings = format!("for file in {POD_NETWORKS}/*; do mv $file $file.off; done");
    guest.run(&hide_settings)?;

    // The proxy that serves the API server's Service is often a part of the pod network.
    let block_service = format!("busybox ip route add unreachable {SERVICE_ADDRESS}");
    guest.run(&block_service)?;
    Ok(())
}

fn restore_pod_network(guest: &Guest) -> Result<()> {
    let show_settings =
        format!("for file in {POD_NETWORKS}/*.off; do mv $file ${{file%.off}}; done");
    guest.run(&show_settings)?;

    let unblock_service = format!("busybox ip route del unreachable {SERVICE_ADDRESS}");
    guest.run(&unblock_service)?;
    Ok(())
}

/// Calls `interrupt` when a change is on the node and not yet confirmed. The change must still
/// succeed.
fn interrupt_change(scene: &Scene, interrupt: impl FnOnce() -> Result<()>) -> Result<()> {
    let Scene { admin, guest, .. } = scene;
    let revision = admin.newest_revision()? + 1;
    let text = format!("revision {revision}");
    admin.write_files("50-service", &[(SERVICE_CONFIG, &text)])?;

    // The guest waits, since each new shell would take much of its one processor.
    let until_written = format!("until grep -qsx '{text}' {SERVICE_CONFIG}; do sleep 1; done");
    guest.run(&until_written)?;

    interrupt()?;
    let status = admin.revision_status(revision)?;
    ensure!(
        status["outcome"] != "Succeeded",
        "the change ended before it was interrupted"
    );

    let status = admin.verdict(revision)?;
    ensure!(
        status["outcome"] == "Succeeded",
        "the interrupted change failed: {}",
        status["message"]
    );
    admin.settle()?;
    guest.expect_file(SERVICE_CONFIG, &text)
}
