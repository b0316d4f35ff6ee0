//! etcd, kube-apiserver and, if wanted, the controller manager and scheduler.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::api::{self, Api};
use crate::pki::{Authority, KeyPair};
use crate::{NAMESPACE, Process, Run, Sandbox};

pub const SERVICE_RANGE: &str = "10.96.0.0/24";
pub const SERVICE_ADDRESS: &str = "10.96.0.1";
const AUDIT_LOG: &str = "logs/audit.log";

pub struct ControlPlane {
    pub api: Api,
    /// An administrator's.
    pub kubeconfig: PathBuf,
    pub apiserver: Process,
    pub etcd: Process,
    pub authority: Authority,
    pub sandbox: Sandbox,
    url: String,
    helpers: Vec<Process>,
}

/// A request that one of laminate's ServiceAccounts made.
#[derive(Clone, Debug)]
pub struct Call {
    /// `laminate-controller`, for example.
    pub account: String,
    pub verb: String,
    /// A plural, with any subresource: `machineconfigpools/status`.
    pub resource: String,
    pub name: String,
    pub status: u64,
}

impl Call {
    pub fn is_write(&self) -> bool {
        !matches!(self.verb.as_str(), "get" | "list" | "watch")
    }
}

impl ControlPlane {
    /// etcd and the API server alone. Returns when they are ready.
    pub fn start(sandbox: &Sandbox) -> Result<Self> {
        let (etcd, etcd_url) = start_etcd(sandbox)?;
        let authority = Authority::new(sandbox, "cluster")?;
        let admin = authority.issue("admin", "/O=system:masters/CN=admin", "")?;
        let port = sandbox.port()?;
        let mut command = apiserver(sandbox, &authority, &admin)?;
        command.args([
            format!("--etcd-servers={etcd_url}"),
            format!("--secure-port={port}"),
        ]);
        let mut plane = Self {
            api: Api::new(sandbox.dir())?,
            kubeconfig: PathBuf::new(),
            apiserver: sandbox.spawn("kube-apiserver", command)?,
            etcd,
            authority,
            sandbox: sandbox.clone(),
            url: format!("https://{}:{port}", sandbox.address()),
            helpers: Vec::new(),
        };
        plane.kubeconfig = plane.certificate_kubeconfig("admin", &admin)?;
        let mut proxy = plane.kubectl(&["proxy", "--unix-socket", api::SOCKET]);
        proxy.current_dir(sandbox.dir());
        plane.helpers.push(sandbox.spawn("kubectl-proxy", proxy)?);
        plane.wait_until_ready()?;
        Ok(plane)
    }

    /// The API server's `address:port`.
    pub fn address(&self) -> &str {
        self.url.trim_start_matches("https://")
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.apiserver.wait_for("the API server is ready", || {
            self.api.expect("GET", "/readyz", None)?;
            self.api.get("namespaces", "default").map(drop)
        })
    }

    /// Starts the controller manager and the scheduler, without waiting for them.
    pub fn start_controllers(&mut self) -> Result<()> {
        let common = |program| {
            let mut command = self.sandbox.command(program);
            command
                .args(["--leader-elect=false", "--secure-port=0"])
                .arg(flag("kubeconfig", &self.kubeconfig));
            command
        };
        let mut manager = common("kube-controller-manager");
        manager.arg(flag("root-ca-file", &self.authority.0.certificate));
        manager.arg(flag(
            "flex-volume-plugin-dir",
            &self.sandbox.subdir("flex-volumes")?,
        ));
        manager.args(["--kube-api-qps=200", "--kube-api-burst=400"]);
        let scheduler = common("kube-scheduler");
        self.helpers
            .push(self.sandbox.spawn("kube-controller-manager", manager)?);
        self.helpers
            .push(self.sandbox.spawn("kube-scheduler", scheduler)?);
        Ok(())
    }

    /// Any program, with the administrator's `KUBECONFIG`.
    pub fn command(&self, program: impl AsRef<std::ffi::OsStr>, args: &[&str]) -> Command {
        let mut command = self.sandbox.command(program);
        command.args(args).env("KUBECONFIG", &self.kubeconfig);
        command
    }

    pub fn kubectl(&self, args: &[&str]) -> Command {
        self.command("kubectl", args)
    }

    /// `kubectl apply` of YAML or JSON.
    pub fn apply(&self, manifests: impl ToString) -> Result<()> {
        self.kubectl(&["apply", "--validate=false", "-f", "-"])
            .run_with(manifests.to_string().as_bytes())
            .map(drop)
    }

    /// A kubeconfig for a ServiceAccount of laminate's. Bound to a node, the token names it as a pod's there would.
    pub fn account_kubeconfig(&self, account: &str, node: Option<&str>) -> Result<PathBuf> {
        const YEAR: u64 = 365 * 24 * 3600;
        let bound = node.map(|name| json!({"apiVersion": "v1", "kind": "Node", "name": name}));
        let request = json!({"spec": {"expirationSeconds": YEAR, "boundObjectRef": bound}});
        let answer = self.api.expect(
            "POST",
            &api::path("serviceaccounts", &format!("{account}/token")),
            Some(&request),
        )?;
        let name = format!("{account}-{}", node.unwrap_or("unbound"));
        self.write_kubeconfig(&name, &json!({"token": answer["status"]["token"]}))
    }

    pub fn certificate_kubeconfig(&self, name: &str, pair: &KeyPair) -> Result<PathBuf> {
        self.write_kubeconfig(
            name,
            &json!({"client-certificate": pair.certificate, "client-key": pair.key}),
        )
    }

    fn write_kubeconfig(&self, name: &str, user: &Value) -> Result<PathBuf> {
        let cluster =
            json!({"server": self.url, "certificate-authority": self.authority.0.certificate});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name, "namespace": NAMESPACE}}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        });
        self.sandbox
            .write(&format!("kubeconfigs/{name}"), config.to_string())
    }

    /// What laminate's ServiceAccounts have asked so far, oldest first, from the API server's audit log.
    pub fn calls(&self) -> Result<Vec<Call>> {
        let log = std::fs::read_to_string(self.sandbox.dir().join(AUDIT_LOG))
            .context("reading the audit log")?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let events = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let calls = events.map(|event| {
            let object = &event["objectRef"];
            let resource = format!(
                "{}/{}",
                text(&object["resource"]),
                text(&object["subresource"])
            );
            Call {
                account: text(&event["user"]["username"])
                    .rsplit(':')
                    .next()
                    .unwrap_or_default()
                    .to_owned(),
                verb: text(&event["verb"]),
                resource: resource.trim_end_matches('/').to_owned(),
                name: text(&object["name"]),
                status: event["responseStatus"]["code"].as_u64().unwrap_or_default(),
            }
        });
        Ok(calls.collect())
    }
}

/// `--name=path`
pub(crate) fn flag(name: &str, path: &Path) -> String {
    format!("--{name}={}", path.display())
}

fn start_etcd(sandbox: &Sandbox) -> Result<(Process, String)> {
    let client = format!("http://127.0.0.1:{}", sandbox.port()?);
    let peer = format!("http://127.0.0.1:{}", sandbox.port()?);
    let mut etcd = sandbox.command("etcd");
    etcd.arg(flag("data-dir", &sandbox.dir().join("etcd")));
    etcd.args([
        "--listen-client-urls",
        &client,
        "--advertise-client-urls",
        &client,
    ]);
    etcd.args([
        "--listen-peer-urls",
        &peer,
        "--initial-advertise-peer-urls",
        &peer,
    ]);
    // Tests kill the process, never the machine, so what it has written survives without syncing.
    etcd.args([
        "--initial-cluster",
        &format!("default={peer}"),
        "--unsafe-no-fsync",
    ]);
    Ok((sandbox.spawn("etcd", etcd)?, client))
}

fn apiserver(sandbox: &Sandbox, authority: &Authority, admin: &KeyPair) -> Result<Command> {
    let address = sandbox.address();
    let serving = authority.issue(
        "apiserver",
        "/CN=kube-apiserver",
        &format!("IP:{address},IP:{SERVICE_ADDRESS}"),
    )?;
    let accounts = authority.issue("accounts", "/CN=accounts", "")?;
    let proxy_authority = Authority::new(sandbox, "front-proxy")?;
    let proxy = proxy_authority.issue("client", "/CN=front-proxy-client", "")?;
    let audit = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "omitStages": ["RequestReceived", "ResponseStarted"],
        "rules": [{"level": "Metadata", "userGroups": [format!("system:serviceaccounts:{NAMESPACE}")]}],
    });
    let mut command = sandbox.command("kube-apiserver");
    command.args([
        format!("--bind-address={address}"),
        format!("--advertise-address={address}"),
        format!("--service-cluster-ip-range={SERVICE_RANGE}"),
        flag("tls-cert-file", &serving.certificate),
        flag("tls-private-key-file", &serving.key),
        flag("client-ca-file", &authority.0.certificate),
        flag("service-account-key-file", &accounts.certificate),
        flag("service-account-signing-key-file", &accounts.key),
        flag("kubelet-client-certificate", &admin.certificate),
        flag("kubelet-client-key", &admin.key),
        flag(
            "requestheader-client-ca-file",
            &proxy_authority.0.certificate,
        ),
        flag("proxy-client-cert-file", &proxy.certificate),
        flag("proxy-client-key-file", &proxy.key),
        flag(
            "audit-policy-file",
            &sandbox.write("audit-policy.json", audit.to_string())?,
        ),
        flag("audit-log-path", &sandbox.dir().join(AUDIT_LOG)),
    ]);
    command.args([
        "--service-account-issuer=https://kubernetes.default.svc",
        "--authorization-mode=Node,RBAC",
        // OpenShift enables the second too: setting a blocking owner reference then needs its own permission.
        "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
        "--allow-privileged",
        "--kubelet-preferred-address-types=InternalIP",
        "--requestheader-allowed-names=front-proxy-client",
        "--requestheader-username-headers=X-Remote-User",
        "--requestheader-group-headers=X-Remote-Group",
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
    ]);
    // Endpoints may not be on loopback, and only real pods need them.
    command.arg(if address.is_loopback() {
        "--endpoint-reconciler-type=none"
    } else {
        "--enable-aggregator-routing"
    });
    // Most of a cold start goes to collecting garbage otherwise.
    command.env("GOGC", "300");
    Ok(command)
}
