//! The command lines of etcd and the API server.

use std::process::Command;

use anyhow::Result;

use super::{SERVICE_ADDRESS, SERVICE_RANGE, audit, flag};
use crate::Sandbox;
use crate::pki::{Authority, KeyPair};

const IPV6_SERVICE_RANGE: &str = "fd00:96::/112";

pub(super) fn etcd_command(sandbox: &Sandbox, client_url: &str) -> Result<Command> {
    let peer_url = format!("http://127.0.0.1:{}", sandbox.port()?);

    let mut etcd = sandbox.command("etcd");
    etcd.arg(flag("data-dir", &sandbox.dir().join("etcd")));
    etcd.args(["--listen-client-urls", client_url]);
    etcd.args(["--advertise-client-urls", client_url]);
    etcd.args(["--listen-peer-urls", &peer_url]);
    etcd.args(["--initial-advertise-peer-urls", &peer_url]);
    etcd.args(["--initial-cluster", &format!("default={peer_url}")]);
    // Tests kill the process, never the machine, so what it has written survives without syncing.
    etcd.arg("--unsafe-no-fsync");

    Ok(etcd)
}

pub(super) fn apiserver_command(
    sandbox: &Sandbox,
    authority: &Authority,
    admin: &KeyPair,
) -> Result<Command> {
    let mut command = sandbox.command("kube-apiserver");
    command.args(serving_flags(sandbox, authority)?);
    command.args(access_flags(authority)?);
    command.args(aggregation_flags(sandbox)?);
    command.args(audit::flags(sandbox)?);

    command.args([
        &flag("kubelet-client-certificate", &admin.certificate),
        &flag("kubelet-client-key", &admin.key),
        "--kubelet-preferred-address-types=InternalIP",
    ]);

    // Most of a cold start goes to collecting garbage otherwise.
    command.env("GOGC", "300");
    Ok(command)
}

fn serving_flags(sandbox: &Sandbox, authority: &Authority) -> Result<Vec<String>> {
    let address = sandbox.address();
    let names = format!("IP:{address},IP:{SERVICE_ADDRESS}");
    let serving = authority.issue("apiserver", "/CN=kube-apiserver", &names)?;

    // Endpoints may not be on loopback, and only real pods need them.
    let endpoints = if address.is_loopback() {
        "--endpoint-reconciler-type=none"
    } else {
        "--enable-aggregator-routing"
    };

    let services = if address.is_ipv6() {
        IPV6_SERVICE_RANGE
    } else {
        SERVICE_RANGE
    };

    Ok(vec![
        format!("--bind-address={address}"),
        format!("--advertise-address={address}"),
        format!("--service-cluster-ip-range={services}"),
        flag("tls-cert-file", &serving.certificate),
        flag("tls-private-key-file", &serving.key),
        endpoints.into(),
    ])
}

fn access_flags(authority: &Authority) -> Result<Vec<String>> {
    let accounts = authority.issue("accounts", "/CN=accounts", "")?;

    Ok(vec![
        flag("client-ca-file", &authority.0.certificate),
        flag("service-account-key-file", &accounts.certificate),
        flag("service-account-signing-key-file", &accounts.key),
        "--service-account-issuer=https://kubernetes.default.svc".into(),
        "--authorization-mode=Node,RBAC".into(),
        // OpenShift enables the second too: a blocking owner reference then needs a permission.
        "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement".into(),
        "--allow-privileged".into(),
    ])
}

/// How the API server makes itself and its user known to the server for `oc`.
fn aggregation_flags(sandbox: &Sandbox) -> Result<Vec<String>> {
    let authority = Authority::new(sandbox, "front-proxy")?;
    let client = authority.issue("client", "/CN=front-proxy-client", "")?;

    Ok(vec![
        flag("requestheader-client-ca-file", &authority.0.certificate),
        flag("proxy-client-cert-file", &client.certificate),
        flag("proxy-client-key-file", &client.key),
        "--requestheader-allowed-names=front-proxy-client".into(),
        "--requestheader-username-headers=X-Remote-User".into(),
        "--requestheader-group-headers=X-Remote-Group".into(),
        "--requestheader-extra-headers-prefix=X-Remote-Extra-".into(),
    ])
}
