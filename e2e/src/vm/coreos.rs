//! Fedora CoreOS as the guest, with the assembled guest's settings and this machine's kubelet.
//! `servers`, `qemu` and `join` each call this for a `Disk::CoreOs`. It has never run.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::{Value, json};

use super::guest::{self, Guest};
use crate::network::{self, HUB};
use crate::{Run, Sandbox, base, data_url, tools};

const OVERLAY: &str = "hack/vm/overlay";
const UNITS: [&str; 3] = ["kubelet.service", "lab-shell.socket", "lab-shell@.service"];
const SETTINGS: [&str; 4] = [
    "/etc/cni/net.d/10-lab.conf",
    "/etc/kubernetes/kubelet.conf.d/10-patience.conf",
    "/etc/kubernetes/kubelet.yaml",
    "/etc/sysctl.d/50-pods.conf",
];

/// Returns an OCI layout. The hub reaches no outside registry, so this runs outside it.
pub fn fetch_base(sandbox: &Sandbox, base: &str) -> Result<PathBuf> {
    let layout = sandbox.dir().join("base");
    tools::command("crane")
        .args(["pull", "--format=oci"])
        .args(["--platform", &base::platform(), base])
        .arg(&layout)
        .run()?;
    Ok(layout)
}

pub fn ignition() -> Result<Value> {
    let units = units()?;
    let files = files()?;

    Ok(json!({
        "ignition": {"version": "3.4.0"},
        "storage": {"files": files},
        "systemd": {"units": units},
    }))
}

fn units() -> Result<Vec<Value>> {
    let mut units = vec![json!({"name": "containerd.service", "enabled": true})];
    for name in UNITS {
        let contents = from_overlay(&format!("/etc/systemd/system/{name}"))?;
        let is_template = name.contains('@');
        units.push(json!({"name": name, "enabled": !is_template, "contents": contents}));
    }
    Ok(units)
}

fn files() -> Result<Vec<Value>> {
    let address = network::node_address(guest::NUMBER);
    let connection = format!(
        "[connection]\nid=lab\ntype=ethernet\n[ipv4]\nmethod=manual\naddress1={address}/24,{HUB}\n"
    );
    let containerd =
        from_overlay("/etc/containerd/config.toml")?.replace("/usr/lib/cni", "/usr/local/bin");

    let mut files = vec![
        file("/etc/hostname", guest::NAME),
        file(
            "/etc/NetworkManager/system-connections/lab.nmconnection",
            &connection,
        ),
        file("/etc/containerd/config.toml", &containerd),
    ];
    for path in SETTINGS {
        files.push(file(path, &from_overlay(path)?));
    }
    Ok(files)
}

/// CoreOS has containerd, and neither a kubelet nor network plugins.
pub fn add_programs(guest: &Guest) -> Result<()> {
    guest.write("/usr/local/bin/kubelet", fs::read(tools::find("kubelet")?)?)?;
    for plugin in ["bridge", "host-local", "loopback"] {
        let program = fs::read(format!("/usr/lib/cni/{plugin}"))?;
        guest.write(&format!("/usr/local/bin/{plugin}"), program)?;
    }

    guest.run("chmod +x /usr/local/bin/*")?;
    Ok(())
}

fn from_overlay(path: &str) -> Result<String> {
    let source = tools::repository().join(format!("{OVERLAY}{path}"));
    Ok(fs::read_to_string(source)?)
}

fn file(path: &str, text: &str) -> Value {
    json!({"path": path, "mode": 0o600, "overwrite": true, "contents": {"source": data_url(text)}})
}
