//! `make e2e-node`: laminate as people run it, on a host that really reboots.
//!
//! ```text
//! the hub    the control plane, and a registry with TLS and a login
//! "guest"    the pool's one node: qemu, booted from ostree, with systemd, containerd and a kubelet
//! "spare"    a kubelet in namespaces, outside the pool: the controller, builds and drained pods
//! ```
//!
//! `servers` starts all that. The `steps` then act through `admin`, and look through `guest`.

mod admin;
mod coreos;
mod guest;
mod join;
mod qemu;
mod registry;
mod servers;
mod steps;

use std::path::{Path, PathBuf};

use anyhow::Result;

use self::servers::Servers;
use self::steps::{Scene, Step};
use crate::{Sandbox, network};

/// What the guest boots from.
pub enum Disk {
    /// The directory that `hack/vm/guest.sh` made.
    Assembled(PathBuf),
    /// A Fedora CoreOS disk, and the image to build on.
    CoreOs { qcow2: PathBuf, base: String },
}

/// Starts a lab and runs the named steps in it, or all if none is named. `trees` is what
/// `hack/builder-trees.sh` made.
pub fn run(trees: &Path, disk: &Disk, names: &[&str]) -> Result<()> {
    let steps = steps::for_new_lab(names)?;
    let sandbox = Sandbox::new()?;
    println!("The lab is in {}.", sandbox.dir().display());

    let servers = Servers::start(&sandbox, trees, disk)?;
    let outcome = join_and_run(&servers, trees, disk, &steps);
    sandbox.hold_if_failed(outcome)
}

fn join_and_run(servers: &Servers, trees: &Path, disk: &Disk, steps: &[Step]) -> Result<()> {
    steps::timed("join", || join::join(&servers.plane, disk))?;

    let scene = Scene::new(&servers.plane.sandbox, trees)?;
    steps::run(&scene, steps)
}

/// Runs the named steps, and no others, in a lab that `LAB_HOLD` has kept.
pub fn run_in_held(trees: &Path, lab: &Path, names: &[&str]) -> Result<()> {
    let steps = steps::named(names)?;
    let sandbox = Sandbox::visit(lab)?;
    network::enter_hub(&sandbox);

    steps::run(&Scene::new(&sandbox, trees)?, &steps)
}
