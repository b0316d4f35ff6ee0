//! Starts the processes of the lab, which run until `Servers` is dropped: the network, qemu, the
//! control plane, the registry and the spare node. `join` then brings the guest into the cluster.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use super::{Disk, guest, qemu, registry};
use crate::network::Network;
use crate::real_node::{self, RealNode};
use crate::{ControlPlane, Process, Registry, Run, Sandbox};

/// The node outside the pool.
pub const SPARE: &str = "spare";
const SPARE_NUMBER: u8 = 1;

pub struct Servers {
    _qemu: Process,
    _spare: RealNode,
    _registry: Registry,
    pub plane: ControlPlane,
    _hub: Network,
}

impl Servers {
    pub fn start(sandbox: &Sandbox, trees: &Path, disk: &Disk) -> Result<Self> {
        // The guest goes first, since it is the slowest.
        let hub = Network::hub(sandbox)?;
        hub.add_tap(guest::NAME, guest::NUMBER)?;
        let qemu = qemu::start(sandbox, disk)?;

        let mut plane = ControlPlane::start(sandbox)?;
        plane.start_controllers()?;
        hub.forward_api_service(&plane)?;

        let registry = registry::start(sandbox)?;
        let busybox = registry.push_base()?;
        real_node::push_pod_images(&registry, &busybox, trees)?;
        push_guest_base(&registry, disk)?;

        let node = json!({"metadata": {"name": SPARE}});
        let spare = RealNode::start(&plane, &hub, &registry, &busybox, &node, SPARE_NUMBER)?;

        Ok(Self {
            _qemu: qemu,
            _spare: spare,
            _registry: registry,
            plane,
            _hub: hub,
        })
    }
}

fn push_guest_base(registry: &Registry, disk: &Disk) -> Result<()> {
    let layout = match disk {
        Disk::Assembled(directory) => directory.join("image"),
        Disk::CoreOs { base, .. } => super::coreos::fetch_base(&registry.sandbox, base)?,
    };

    registry
        .crane(&["push"])
        .arg(layout)
        .arg(registry::reference(registry::BASE))
        .run()?;
    Ok(())
}
