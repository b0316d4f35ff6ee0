//! Makes the booted guest a worker of the lab's cluster, as `kubeadm join` would. This comes
//! after `servers` and before the first step, so laminate has no part in it.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::json;

use super::guest::{self, Guest};
use super::{Disk, coreos, qemu};
use crate::real_node::{self, REGISTRY_HOSTS};
use crate::{Api, ControlPlane, Run, holds, tools, wait_for, wait_until};

pub fn join(plane: &ControlPlane, disk: &Disk) -> Result<()> {
    let guest = Guest(plane.sandbox.clone());
    let booted = wait_for("the guest to boot", || guest.boot_id());
    ensure!(
        booted.is_ok(),
        "the guest did not boot:\n{}",
        qemu::console(&plane.sandbox)?
    );

    if let Disk::CoreOs { .. } = disk {
        coreos::add_programs(&guest)?;
    }
    prepare(&guest)?;
    give_identity(plane, &guest)?;
    guest.run("sync; systemctl start kubelet.service")?;

    wait_until("the guest's Node", || {
        Ok(holds(&plane.api.get("nodes", guest::NAME)?, "Ready"))
    })?;
    make_worker(&plane.api)
}

pub fn make_worker(api: &Api) -> Result<()> {
    let role = json!({"metadata": {"labels": {"node-role.kubernetes.io/worker": ""}}});

    api.patch("nodes", guest::NAME, &role)?;
    Ok(())
}

/// The kubelet's keys and kubeconfig, for a machine that takes the guest's place.
pub fn read_identity(guest: &Guest) -> Result<String> {
    guest.run("tar -c -C /etc/kubernetes ca.crt kubelet.crt kubelet.key kubelet.conf | base64")
}

/// Readies such a machine, and leaves its kubelet stopped.
pub fn prepare_again(guest: &Guest, identity: &str) -> Result<()> {
    prepare(guest)?;

    let unpack = "base64 -d | tar -xm -C /etc/kubernetes";
    guest.run_with(unpack, identity.as_bytes())?;
    Ok(())
}

fn prepare(guest: &Guest) -> Result<()> {
    // CoreOS makes its user at the first boot, so no node takes a later image's /etc/passwd.
    guest.run("useradd --uid 1100 --no-create-home local")?;

    give_registry_access(guest)
}

/// For containerd alone, which must pull laminate's own image.
fn give_registry_access(guest: &Guest) -> Result<()> {
    let archive = guest.0.dir().join("hosts.tar");
    tools::command("tar")
        .arg("-cf")
        .arg(&archive)
        .arg("-C")
        .arg(guest.0.dir())
        .arg(REGISTRY_HOSTS)
        .run()?;

    guest.run_with("tar -xm -C /etc/containerd", &fs::read(archive)?)?;
    Ok(())
}

fn give_identity(plane: &ControlPlane, guest: &Guest) -> Result<()> {
    let identity = real_node::identity(plane, guest::NAME)?;
    for (path, source) in [
        ("/etc/kubernetes/ca.crt", &plane.authority.0.certificate),
        ("/etc/kubernetes/kubelet.crt", &identity.certificate),
        ("/etc/kubernetes/kubelet.key", &identity.key),
    ] {
        guest.write(path, fs::read(source)?)?;
    }

    let with_paths = plane.certificate_kubeconfig(guest::NAME, &identity)?;
    let kubeconfig = plane
        .kubectl(&["config", "view", "--flatten", "--kubeconfig"])
        .arg(with_paths)
        .run()?;
    guest.write("/etc/kubernetes/kubelet.conf", kubeconfig)
}
