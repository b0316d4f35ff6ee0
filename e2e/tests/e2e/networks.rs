//! The main story on IPv6, and behind a real HTTP proxy.

use std::fs;
use std::net::TcpStream;

use anyhow::Result;
use laminate_e2e::pki::Authority;
use laminate_e2e::{
    Lab, Options, Process, Registry, Run, Sandbox, role, scrape, story, with_hosts,
};
use serde_json::json;

use crate::assert_has;

/// Only the proxy knows where this is.
const HIDDEN_REGISTRY: &str = "registry.invalid";

#[test]
fn the_story_holds_on_ipv6() -> Result<()> {
    let sandbox = Sandbox::new()?;
    sandbox.move_to_ipv6()?;
    let lab = Lab::start(Options {
        nodes: 1,
        sandbox: Some(sandbox),
        ..Options::default()
    })?;

    story::tell(&lab, &|_| {})?;

    assert_has(&lab.registry.process.log(), "listening on [::1]:");
    assert!(lab.plane.address().starts_with("[::1]:"));
    a_role_answers_in_both_families(&lab)
}

/// With the address that the manifests give it.
fn a_role_answers_in_both_families(lab: &Lab) -> Result<()> {
    let deployment = lab.api.get("deployments", "laminate-controller")?;
    assert_has(&deployment["spec"].to_string(), "[::]:8080");

    let port = lab.sandbox.port()?;
    let standby = role(
        &lab.plane,
        "standby",
        "controller",
        &["--listen", &format!("[::]:{port}")],
    )?;

    for host in ["127.0.0.1", "[::1]"] {
        let answer = standby.wait_for("it listens", || scrape(&format!("{host}:{port}")))?;
        assert_has(&answer, "200 OK");
    }
    Ok(())
}

#[test]
fn the_story_holds_behind_a_proxy() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let port = lab.sandbox.port()?;
    let _registry = start_hidden_registry(&lab, port)?;
    let (proxy, url) = start_tinyproxy(&lab, port)?;

    let repository = format!("{HIDDEN_REGISTRY}:{port}/laminate");
    lab.change_settings(&json!({
        "registry": {"repository": repository, "caConfigMap": "authority"},
        "proxy": {"HTTPS_PROXY": url},
    }))?;

    // The administrator's own commands go by the environment.
    lab.sandbox.set_env("HTTPS_PROXY", &url);
    story::tell(&lab, &|_| {})?;

    assert!(
        lab.annotation("node-1", "mco/currentImage")?
            .starts_with(HIDDEN_REGISTRY)
    );
    commands_reach_the_cluster_through_it(&lab, &proxy, &url)
}

fn commands_reach_the_cluster_through_it(lab: &Lab, proxy: &Process, url: &str) -> Result<()> {
    let tunnel = format!("CONNECT {}", lab.plane.address());
    let tunnels_of = |no_proxy: &str| -> Result<usize> {
        let before = proxy.log().matches(&tunnel).count();

        let mut status = lab.laminate(&["status", "worker"]);
        status
            .env("HTTPS_PROXY", url)
            .env("NO_PROXY", no_proxy)
            .run()?;
        Ok(proxy.log().matches(&tunnel).count() - before)
    };

    assert!(tunnels_of("other.example")? > 0);
    assert_eq!(tunnels_of("127.0.0.0/8")?, 0);
    Ok(())
}

/// With TLS, from a CA that it puts in a ConfigMap.
fn start_hidden_registry(lab: &Lab, port: u16) -> Result<Registry> {
    let authority = Authority::new(&lab.sandbox, "hidden")?;
    let pem = fs::read_to_string(&authority.0.certificate)?;
    let config_map = json!({"metadata": {"name": "authority"}, "data": {"ca.crt": pem}});
    lab.api.create("configmaps", &config_map)?;

    let pair = authority.issue("server", "/CN=registry", &format!("DNS:{HIDDEN_REGISTRY}"))?;
    let tls = json!({"certificate": pair.certificate, "key": pair.key});
    Registry::start_on(&lab.sandbox, port, &json!({"http": {"tls": tls}}))
}

/// It makes tunnels to that registry's port and the API server's alone. Returns it with its URL.
fn start_tinyproxy(lab: &Lab, registry_port: u16) -> Result<(Process, String)> {
    let port = lab.sandbox.port()?;
    let (_, api_port) = lab.plane.address().rsplit_once(':').unwrap();
    let lines = [
        "Listen 127.0.0.1".to_owned(),
        format!("Port {port}"),
        "MaxClients 200".to_owned(),
        "Timeout 600".to_owned(),
        "LogLevel Connect".to_owned(),
        format!("ConnectPort {api_port}"),
        format!("ConnectPort {registry_port}"),
    ];
    let config = lab
        .sandbox
        .write("tinyproxy.conf", lines.join("\n") + "\n")?;
    let hosts = lab
        .sandbox
        .write("proxy-hosts", format!("127.0.0.1 {HIDDEN_REGISTRY}\n"))?;

    let mut command = with_hosts(&hosts, "tinyproxy");
    command.args(["-d", "-c"]).arg(config);
    let proxy = lab.sandbox.spawn("tinyproxy", command)?;

    proxy.wait_for("it listens", || {
        Ok(TcpStream::connect(("127.0.0.1", port))?)
    })?;
    Ok((proxy, format!("http://127.0.0.1:{port}")))
}
