//! The network of a cluster with real kubelets. Nothing in it can reach this machine's own.
//!
//! The servers run in the hub, a namespace with a bridge. Node N is on that bridge at 10.77.0.1N,
//! and its pods have 10.78.N.0/24. [`crate::cluster`] and [`crate::vm`] use it.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::control_plane::SERVICE_ADDRESS;
use crate::{ControlPlane, Process, Run, Sandbox, require, tools};

pub const HUB: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);

/// A link in the sandbox to the hub's namespace.
const HUB_LINK: &str = "hub";

/// What the process that holds a namespace runs.
const HOLDER_SCRIPT: &str = "ip link set lo up \
    && echo 1 >/proc/sys/net/ipv4/ip_forward \
    && echo ready \
    && exec sleep infinity";

/// A network namespace.
pub struct Network {
    holder: Process,
}

pub fn node_address(number: u8) -> String {
    format!("10.77.0.1{number}")
}

pub fn pod_range(number: u8) -> String {
    format!("10.78.{number}.0/24")
}

/// From now on, the sandbox's commands run in the hub that was made for it.
pub fn enter_hub(sandbox: &Sandbox) {
    sandbox.move_to_network(sandbox.dir().join(HUB_LINK), HUB);
}

impl Network {
    /// Makes the hub, and moves the sandbox into it.
    pub fn hub(sandbox: &Sandbox) -> Result<Self> {
        let hub = Self::new(sandbox, "hub")?;

        // Without an address of its own, a bridge takes another whenever a node is plugged in.
        hub.ip(&[
            "link add lab address 02:00:00:00:00:01 type bridge",
            &format!("address add {HUB}/24 dev lab"),
            "link set lab up",
        ])?;

        symlink(hub.path()?, sandbox.dir().join(HUB_LINK))?;
        enter_hub(sandbox);
        Ok(hub)
    }

    /// In place of kube-proxy, for the one Service that pods use.
    pub fn forward_api_service(&self, plane: &ControlPlane) -> Result<()> {
        let server = plane.address();
        let rule = format!("ip daddr {SERVICE_ADDRESS} tcp dport 443 dnat to {server}");
        let chain = format!("chain in {{ type nat hook prerouting priority -100; {rule}; }}");
        let table = format!("table ip lab {{ {chain}; }}");

        let mut nft = self.command("nft")?;
        nft.args(["-f", "-"]).run_with(table.as_bytes())?;
        Ok(())
    }

    /// Returns a new namespace for a node, which is plugged into this hub.
    pub fn add_namespace(&self, sandbox: &Sandbox, name: &str, number: u8) -> Result<Self> {
        let own = Self::new(sandbox, &format!("{name}-network"))?;

        let pid = own.pid()?;
        let add_pair = format!("link add {name} type veth peer name eth0 netns {pid}");
        self.ip(&[&add_pair])?;
        self.plug_in(name, number)?;

        own.ip(&[
            &format!("address add {}/24 dev eth0", node_address(number)),
            "link set eth0 up",
            &format!("route add default via {HUB}"),
        ])?;
        Ok(own)
    }

    /// Makes a device for qemu, which is plugged into this hub.
    pub fn add_tap(&self, name: &str, number: u8) -> Result<()> {
        self.ip(&[&format!("tuntap add {name} mode tap")])?;
        self.plug_in(name, number)
    }

    /// A command that runs in this namespace.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Result<Command> {
        let mut command = tools::command("nsenter");
        command.arg(format!("--net={}", self.path()?.display()));
        command.arg(program);

        Ok(command)
    }

    fn new(sandbox: &Sandbox, name: &str) -> Result<Self> {
        let mut unshare = tools::command("unshare");
        unshare.args(["--net", "sh", "-c", HOLDER_SCRIPT]);

        let holder = sandbox.spawn(name, unshare)?;
        holder.wait_for("its network is up", || {
            require(holder.log().contains("ready"), "not yet")
        })?;
        Ok(Self { holder })
    }

    fn plug_in(&self, device: &str, number: u8) -> Result<()> {
        let pods = pod_range(number);
        let node = node_address(number);

        self.ip(&[
            &format!("link set {device} master lab up"),
            &format!("route add {pods} via {node}"),
        ])
    }

    fn ip(&self, lines: &[&str]) -> Result<()> {
        let batch = lines.join("\n") + "\n";

        let mut ip = self.command("ip")?;
        ip.args(["-batch", "-"]).run_with(batch.as_bytes())?;
        Ok(())
    }

    fn pid(&self) -> Result<u32> {
        self.holder.pid().context("the network is gone")
    }

    fn path(&self) -> Result<PathBuf> {
        Ok(format!("/proc/{}/ns/net", self.pid()?).into())
    }
}
