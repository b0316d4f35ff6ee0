//! A node with a real containerd and kubelet, in namespaces of this machine. Its host is a lab node's sysroot.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use crate::lab::keep;
use crate::network::{self, Network};
use crate::node::{Machine, stand_in};
use crate::pki::KeyPair;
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
        let write = |file: &str, text: String| sandbox.write(&format!("nodes/{name}/{file}"), text);

        write("containerd.toml", containerd_settings(registry, &dir))?;
        write("cni/lab.conf", cni_settings(number).to_string())?;
        write("kubelet.json", kubelet_settings(plane).to_string())?;
        write("address", network::node_address(number))?;
        fs::copy(
            plane.certificate_kubeconfig(name, &identity(plane, name)?)?,
            dir.join("kubeconfig"),
        )?;
        for program in ["ostree", "systemctl"] {
            let script = write(&format!("sbin/{program}"), stand_in_script(program, &dir)?)?;
            fs::set_permissions(script, fs::Permissions::from_mode(0o755))?;
        }

        let network = hub.add_namespace(sandbox, name, number)?;
        let mut kubelet = network.command(tools::repository().join("e2e/templates/node.sh"))?;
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
    plane
        .authority
        .issue(name, &format!("/O=system:nodes/CN=system:node:{name}"), "")
}

/// Gives every node's containerd this `hosts.toml` for a registry, and returns the directory that holds it.
pub fn describe_registry(sandbox: &Sandbox, host: &str, hosts_toml: &str) -> Result<PathBuf> {
    let dir = sandbox.subdir(&format!("{REGISTRY_HOSTS}/{host}"))?;
    fs::write(dir.join("hosts.toml"), hosts_toml)?;
    Ok(dir)
}

/// Pushes the images `pause` and `builder`. `trees` is what `hack/builder-trees.sh` made.
pub fn push_pod_images(registry: &Registry, base: &Base, trees: &Path) -> Result<()> {
    registry.push_archive(
        &base.reference,
        &trees.join("builder.tar"),
        &registry.reference("builder"),
    )?;

    // A process 1 with no handler ignores the signal to end, which would hold up every shutdown.
    let mut pause = registry.crane(&[
        "mutate",
        &base.reference,
        "--tag",
        &registry.reference("pause"),
    ]);
    pause
        .args([
            "--entrypoint",
            "/usr/bin/sh,-c,trap exit TERM; sleep inf & wait",
        ])
        .run()
        .map(drop)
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
    let addresses = json!({"type": "host-local", "subnet": network::pod_range(number), "routes": [{"dst": "0.0.0.0/0"}]});
    json!({"cniVersion": "1.0.0", "name": "lab", "type": "bridge", "isGateway": true, "ipam": addresses})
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
