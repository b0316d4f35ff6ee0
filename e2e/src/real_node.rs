//! A node with a real containerd and kubelet, in namespaces of this machine.
//!
//! Its host is still a lab node's sysroot, with the same stand-ins. This module writes the node's
//! settings, and `e2e/templates/node.sh` starts it. [`crate::cluster`] and [`crate::vm`] use it.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use crate::network::{self, Network};
use crate::node::{Machine, stand_in};
use crate::pki::KeyPair;
use crate::roles::keep;
use crate::{Base, ControlPlane, Registry, Run, Sandbox, objects, tools};

/// The sandbox's directory from which containerd learns how to reach registries.
pub const REGISTRY_HOSTS: &str = "hosts";

pub struct RealNode {
    pub machine: Arc<Machine>,
    _network: Network,
}

impl RealNode {
    /// `node` is the Node to register, and `number` gives it its addresses.
    pub fn start(
        plane: &ControlPlane,
        hub: &Network,
        registry: &Registry,
        base: &Base,
        node: &Value,
        number: u8,
    ) -> Result<Self> {
        let sandbox = &plane.sandbox;
        let name = objects::name(node);
        let dir = sandbox.subdir(&format!("nodes/{name}"))?;

        write_settings(plane, registry, name, number, &dir)?;
        write_stand_ins(&dir)?;

        let network = hub.add_namespace(sandbox, name, number)?;
        let script = tools::repository().join("e2e/templates/node.sh");
        let mut kubelet = network.command(script)?;
        kubelet.arg(&dir);

        let machine = Arc::new(Machine::start(plane, node, &base.tree, Some(kubelet))?);
        keep(&machine, Machine::tend);
        Ok(Self {
            machine,
            _network: network,
        })
    }
}

/// The certificate by which the API server knows a node's kubelet.
pub fn identity(plane: &ControlPlane, name: &str) -> Result<KeyPair> {
    let subject = format!("/O=system:nodes/CN=system:node:{name}");

    plane.authority.issue(name, &subject, "")
}

/// Gives every node's containerd this `hosts.toml` for a registry, and returns the directory that
/// holds it.
pub fn describe_registry(sandbox: &Sandbox, host: &str, hosts_toml: &str) -> Result<PathBuf> {
    let dir = sandbox.subdir(&format!("{REGISTRY_HOSTS}/{host}"))?;
    fs::write(dir.join("hosts.toml"), hosts_toml)?;

    Ok(dir)
}

/// Pushes the images `pause` and `builder`. `trees` is what `hack/builder-trees.sh` made.
pub fn push_pod_images(registry: &Registry, base: &Base, trees: &Path) -> Result<()> {
    let builder = registry.reference("builder");
    registry.push_archive(&base.reference, &trees.join("builder.tar"), &builder)?;

    // A process 1 with no handler ignores the signal to end, which would hold up every shutdown.
    let entrypoint = "/usr/bin/sh,-c,trap exit TERM; sleep inf & wait";
    let pause = registry.reference("pause");

    let mut mutate = registry.crane(&["mutate", &base.reference, "--tag", &pause]);
    mutate.args(["--entrypoint", entrypoint]).run()?;
    Ok(())
}

/// The files in the node's directory that `node.sh` reads.
fn write_settings(
    plane: &ControlPlane,
    registry: &Registry,
    name: &str,
    number: u8,
    dir: &Path,
) -> Result<()> {
    let sandbox = &plane.sandbox;
    let write = |file: &str, text: String| sandbox.write(&format!("nodes/{name}/{file}"), text);

    write("containerd.toml", containerd_settings(registry, dir))?;
    write("cni/lab.conf", cni_settings(number).to_string())?;
    write("kubelet.json", kubelet_settings(plane).to_string())?;
    write("address", network::node_address(number))?;

    let kubeconfig = plane.certificate_kubeconfig(name, &identity(plane, name)?)?;
    fs::copy(kubeconfig, dir.join("kubeconfig"))?;
    Ok(())
}

/// `node.sh` lays these over `/usr/sbin`.
fn write_stand_ins(dir: &Path) -> Result<()> {
    let sbin = dir.join("sbin");
    fs::create_dir_all(&sbin)?;

    for program in ["ostree", "systemctl"] {
        let script = sbin.join(program);
        fs::write(&script, stand_in_script(program, dir)?)?;
        fs::set_permissions(script, fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

fn containerd_settings(registry: &Registry, dir: &Path) -> String {
    let pause = registry.reference("pause");
    let cni = dir.join("cni");
    let hosts = registry.sandbox.dir().join(REGISTRY_HOSTS);

    format!(
        r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = {pause:?}
restrict_oom_score_adj = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {cni:?} }}
registry = {{ config_path = {hosts:?} }}
[plugins."io.containerd.internal.v1.opt"]
path = "/run/opt"
"#
    )
}

fn cni_settings(number: u8) -> Value {
    json!({
        "cniVersion": "1.0.0",
        "name": "lab",
        "type": "bridge",
        "isGateway": true,
        "ipam": {
            "type": "host-local",
            "subnet": network::pod_range(number),
            "routes": [{"dst": "0.0.0.0/0"}],
        },
    })
}

fn kubelet_settings(plane: &ControlPlane) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": plane.authority.0.certificate}},
        "cgroupDriver": "cgroupfs",
        "failSwapOn": false,
        "failCgroupV1": false,
        "makeIPTablesUtilChains": false,
        "resolvConf": "",
        "imageGCHighThresholdPercent": 100,
        "evictionHard": {"memory.available": "100Mi"},
        "volumePluginDir": "/var/lib/volume-plugins",
    })
}

/// What a pod on the node finds in place of one of this machine's own programs.
fn stand_in_script(program: &str, dir: &Path) -> Result<String> {
    let variables = format!("{}={dir:?} {}=/usr/bin", stand_in::NODE, tools::REAL_PATH);
    let stand_in = tools::sibling("stand-in")?;

    Ok(format!(
        "#!/bin/bash\n{variables} exec -a {program} {stand_in:?} \"$@\"\n"
    ))
}
