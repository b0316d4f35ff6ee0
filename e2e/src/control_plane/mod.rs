//! etcd, kube-apiserver and, if wanted, the controller manager and the scheduler.
//!
//! All are the real programs, with RBAC and an audit log of what laminate asks. A
//! [`Lab`](crate::Lab) adds laminate and nodes to this; tests of installing use it bare.

mod audit;
mod servers;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

pub use self::audit::Call;
use self::servers::{apiserver_command, etcd_command};
use crate::api::{self, Api};
use crate::exits::Exits;
use crate::pki::{Authority, KeyPair};
use crate::relay::Relay;
use crate::{NAMESPACE, Process, Run, Sandbox};

pub const SERVICE_RANGE: &str = "10.96.0.0/24";
pub const SERVICE_ADDRESS: &str = "10.96.0.1";
const TOKEN_SECONDS: u64 = 365 * 24 * 3600;

/// Panics when dropped if one of laminate's processes has crashed; see [`crate::exits`].
pub struct ControlPlane {
    pub api: Api,
    /// An administrator's.
    pub kubeconfig: PathBuf,
    pub apiserver: Process,
    pub etcd: Process,
    pub authority: Authority,
    pub exits: Exits,
    pub sandbox: Sandbox,
    address: String,
    /// By the name of the ServiceAccount whose calls go through it.
    relays: BTreeMap<String, Relay>,
    helpers: Vec<Process>,
}

impl ControlPlane {
    /// etcd and the API server alone. Returns when they are ready.
    pub fn start(sandbox: &Sandbox) -> Result<Self> {
        let etcd_url = format!("http://127.0.0.1:{}", sandbox.port()?);
        let etcd = sandbox.spawn("etcd", etcd_command(sandbox, &etcd_url)?)?;

        let authority = Authority::new(sandbox, "cluster")?;
        let admin = authority.issue("admin", "/O=system:masters/CN=admin", "")?;

        let port = sandbox.port()?;
        let mut apiserver = apiserver_command(sandbox, &authority, &admin)?;
        apiserver.arg(format!("--etcd-servers={etcd_url}"));
        apiserver.arg(format!("--secure-port={port}"));

        let mut plane = Self {
            api: Api::new(sandbox.dir())?,
            kubeconfig: PathBuf::new(),
            apiserver: sandbox.spawn("kube-apiserver", apiserver)?,
            etcd,
            authority,
            exits: Exits::default(),
            sandbox: sandbox.clone(),
            address: sandbox.endpoint(port),
            relays: BTreeMap::new(),
            helpers: Vec::new(),
        };
        plane.kubeconfig = plane.certificate_kubeconfig("admin", &admin)?;

        let mut proxy = plane.kubectl(&["proxy", "--unix-socket", api::SOCKET]);
        proxy.current_dir(sandbox.dir());
        plane.start_helper("kubectl-proxy", proxy)?;

        plane.wait_until_ready()?;
        Ok(plane)
    }

    /// The API server's `address:port`.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.apiserver.wait_for("the API server is ready", || {
            self.api.expect("GET", "/readyz", None)?;
            self.api.get("namespaces", "default")?;
            Ok(())
        })
    }

    /// Kills `self.apiserver` or `self.etcd`, and returns when the API answers again.
    pub fn restart(&self, server: &Process) -> Result<()> {
        let _obstruction = self.exits.obstruct();

        server.restart()?;
        self.wait_until_ready()
    }

    /// Starts again with an empty etcd, at the same address and under the same CA.
    pub fn wipe(&self) -> Result<()> {
        let mut processes = vec![&self.etcd, &self.apiserver];
        processes.extend(&self.helpers);

        for process in &processes {
            process.kill();
        }
        fs::remove_dir_all(self.sandbox.dir().join("etcd"))?;
        fs::remove_file(self.sandbox.dir().join(api::SOCKET))?;

        // The controller manager gives up on an API server that is slow to start.
        let (servers_and_proxy, controllers) = processes.split_at(3);
        for process in servers_and_proxy {
            process.start()?;
        }
        self.wait_until_ready()?;

        controllers.iter().try_for_each(|process| process.start())
    }

    /// Starts the controller manager and the scheduler, without waiting for them.
    pub fn start_controllers(&mut self) -> Result<()> {
        let plugins = self.sandbox.subdir("flex-volumes")?;
        let mut manager = self.component("kube-controller-manager");
        manager.arg(flag("root-ca-file", &self.authority.0.certificate));
        manager.arg(flag("flex-volume-plugin-dir", &plugins));
        manager.args(["--kube-api-qps=200", "--kube-api-burst=400"]);
        self.start_helper("kube-controller-manager", manager)?;

        let scheduler = self.component("kube-scheduler");
        self.start_helper("kube-scheduler", scheduler)
    }

    /// The kubeconfigs that are made for this ServiceAccount from now on lead through a relay.
    pub fn start_relay(&mut self, account: &str) -> Result<()> {
        let relay = Relay::start(&self.sandbox, &self.address)?;

        self.relays.insert(account.to_owned(), relay);
        Ok(())
    }

    pub fn relay(&self, account: &str) -> Result<&Relay> {
        let relay = self.relays.get(account);

        relay.with_context(|| format!("{account} has no relay"))
    }

    /// Any program, with the administrator's `KUBECONFIG`.
    pub fn command(&self, program: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let mut command = self.sandbox.command(program);
        command.args(args).env("KUBECONFIG", &self.kubeconfig);

        command
    }

    pub fn kubectl(&self, args: &[&str]) -> Command {
        self.command("kubectl", args)
    }

    /// `kubectl apply` of YAML or JSON.
    pub fn apply(&self, manifests: impl ToString) -> Result<()> {
        let mut apply = self.kubectl(&["apply", "--validate=false", "-f", "-"]);

        apply.run_with(manifests.to_string().as_bytes())?;
        Ok(())
    }

    /// A kubeconfig for a ServiceAccount of laminate's. Bound to a node, its token names that node,
    /// as the token of a pod there would.
    pub fn account_kubeconfig(&self, account: &str, node: Option<&str>) -> Result<PathBuf> {
        let bound = node.map(|name| json!({"apiVersion": "v1", "kind": "Node", "name": name}));
        let request = json!({
            "spec": {"expirationSeconds": TOKEN_SECONDS, "boundObjectRef": bound},
        });
        let path = api::path("serviceaccounts", &format!("{account}/token"));
        let answer = self.api.expect("POST", &path, Some(&request))?;

        let name = format!("{account}-{}", node.unwrap_or("unbound"));
        let address = match self.relays.get(account) {
            Some(relay) => &relay.address,
            None => &self.address,
        };
        let user = json!({"token": answer["status"]["token"]});
        self.write_kubeconfig(&name, address, &user)
    }

    pub fn certificate_kubeconfig(&self, name: &str, pair: &KeyPair) -> Result<PathBuf> {
        let user = json!({"client-certificate": pair.certificate, "client-key": pair.key});

        self.write_kubeconfig(name, &self.address, &user)
    }

    /// What laminate's ServiceAccounts have asked so far, oldest first.
    pub fn calls(&self) -> Result<Vec<Call>> {
        audit::calls(&self.sandbox)
    }

    fn write_kubeconfig(&self, name: &str, address: &str, user: &Value) -> Result<PathBuf> {
        let cluster = json!({
            "server": format!("https://{address}"),
            "certificate-authority": self.authority.0.certificate,
        });
        let context = json!({"cluster": "lab", "user": name, "namespace": NAMESPACE});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": context}],
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        });

        // In one step, since a role that is just starting may have the same file.
        let file = self.sandbox.dir().join(format!("kubeconfigs/{name}"));
        let draft = self
            .sandbox
            .write(&format!("kubeconfigs/{name}.new"), config.to_string())?;
        fs::rename(draft, &file)?;

        Ok(file)
    }

    /// What the controller manager and the scheduler have in common.
    fn component(&self, program: &str) -> Command {
        let mut command = self.sandbox.command(program);
        command.args(["--leader-elect=false", "--secure-port=0"]);
        command.arg(flag("kubeconfig", &self.kubeconfig));

        command
    }

    fn start_helper(&mut self, name: &str, command: Command) -> Result<()> {
        let helper = self.sandbox.spawn(name, command)?;

        self.helpers.push(helper);
        Ok(())
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        self.exits.assert_none();
    }
}

/// `--name=path`
pub(crate) fn flag(name: &str, path: &Path) -> String {
    format!("--{name}={}", path.display())
}
