//! The lab's registry, which has TLS from a private authority and needs a login.
//!
//! The administrator and containerd are given both. The guest's own tools are not: laminate must
//! lend them.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::network::HUB;
use crate::pki::Authority;
use crate::{Registry, Run, Sandbox, real_node, tools};

/// The guest's image. Its disk and its containerd's settings name the port too.
pub const BASE: &str = "os:base";
const PORT: u16 = 5000;

const USER: &str = "lab";
const PASSWORD: &str = "open-sesame";

pub fn reference(name: &str) -> String {
    format!("{HUB}:{PORT}/{name}")
}

pub fn authority_file(sandbox: &Sandbox) -> PathBuf {
    sandbox.dir().join("pki/registry/ca.crt")
}

/// Where the administrator's tools look for a login.
pub fn login_file(sandbox: &Sandbox) -> PathBuf {
    sandbox.dir().join("home/.docker/config.json")
}

pub fn start(sandbox: &Sandbox) -> Result<Registry> {
    let authority = Authority::new(sandbox, "registry")?;
    let pair = authority.issue("server", "/CN=registry", &format!("IP:{HUB}"))?;
    let passwords = tools::command("htpasswd")
        .args(["-nbB", USER, PASSWORD])
        .run()?;
    let password_file = sandbox.write("htpasswd", passwords)?;

    let settings = json!({
        "auth": {"htpasswd": {"realm": "lab", "path": password_file}},
        "http": {"tls": {"certificate": pair.certificate, "key": pair.key}},
    });
    let mut registry = Registry::start_on(sandbox, PORT, &settings)?;
    registry.authority = Some(authority.0.certificate);

    let login = tools::command("base64").run_with(format!("{USER}:{PASSWORD}").as_bytes())?;
    sandbox.subdir("home/.docker")?;
    let logins = json!({"auths": {&registry.host: {"auth": login}}});
    fs::write(login_file(sandbox), logins.to_string())?;

    admit_containerd(&registry, &login)?;
    Ok(registry)
}

fn admit_containerd(registry: &Registry, login: &str) -> Result<()> {
    let host = &registry.host;
    let hosts_toml = format!(
        r#"[host."https://{host}"]
ca = "ca.crt"
header = {{ authorization = "Basic {login}" }}
"#
    );

    let dir = real_node::describe_registry(&registry.sandbox, host, &hosts_toml)?;
    fs::copy(authority_file(&registry.sandbox), dir.join("ca.crt"))?;
    Ok(())
}
