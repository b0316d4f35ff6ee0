//! A whole cluster on loopback, with laminate installed in it by `laminate install`.
//!
//! This is what most tests start from. No pod runs here: the controller and each node's daemon are
//! plain processes under their ServiceAccounts, and threads of the lab play the kubelets.

use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use crate::node::Machine;
use crate::objects::{items, text};
use crate::roles::{keep, role, role_command};
use crate::{
    Api, Base, ControlPlane, Process, Registry, Run, Sandbox, annotation, condition, holds,
    kubelet, lock, merge, objects, require, wait_for, wait_until, wait_within,
};

/// Listing all pods is too costly to do as often as `keep` calls.
const POD_PAUSE: Duration = Duration::from_millis(150);
/// Well within the 40 s of a node's Lease.
const HEARTBEAT: Duration = Duration::from_secs(8);

pub struct Options {
    pub nodes: usize,
    /// Whether to run the aggregated server for `oc`.
    pub oc_api: bool,
    /// Whether to run the controller manager and the scheduler.
    pub has_controllers: bool,
    /// The ServiceAccounts that reach the API server through a [`Relay`](crate::relay::Relay).
    pub relayed_accounts: &'static [&'static str],
    /// Laid over the lab's own settings.
    pub settings: Value,
    /// By default, a temporary one.
    pub sandbox: Option<Sandbox>,
}

/// Panics when dropped if one of laminate's processes has crashed; see [`crate::exits`].
pub struct Lab {
    pub controller: Arc<Process>,
    pub api: Api,
    pub base: Base,
    machines: Arc<Mutex<Vec<Arc<Machine>>>>,
    pub oc_server: Option<Arc<Process>>,
    /// Where the controller serves its metrics.
    pub metrics: String,
    pub registry: Registry,
    pub plane: ControlPlane,
    pub sandbox: Sandbox,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nodes: 3,
            oc_api: false,
            has_controllers: true,
            relayed_accounts: &[],
            settings: json!({}),
            sandbox: None,
        }
    }
}

impl Lab {
    pub fn with_nodes(nodes: usize) -> Result<Self> {
        Self::start(Options {
            nodes,
            ..Options::default()
        })
    }

    /// Returns when all is ready. Pool `worker` exists, and is not layered.
    pub fn start(options: Options) -> Result<Self> {
        let sandbox = match &options.sandbox {
            Some(sandbox) => sandbox.clone(),
            None => Sandbox::new()?,
        };
        let registry = Registry::start_in(&sandbox, &json!({}))?;
        let plane = start_control_plane(&sandbox, &options)?;
        let base = registry.push_base()?;

        install(&plane, &registry, &base, &options)?;
        let api = plane.api.clone();
        api.create("machineconfigpools", &objects::pool("worker"))?;

        let metrics = sandbox.endpoint(sandbox.port()?);
        let args = controller_args(&metrics);
        let controller = role(&plane, "controller", "controller", &args)?;
        let oc_server = if options.oc_api {
            Some(start_oc_server(&plane)?)
        } else {
            None
        };

        let lab = Self {
            controller,
            api,
            base,
            machines: Arc::default(),
            oc_server,
            metrics,
            registry,
            plane,
            sandbox,
        };
        lab.add_first_nodes(options.nodes)?;
        lab.tend_pods();

        if options.has_controllers {
            lab.wait_until_ready()?;
        }
        Ok(lab)
    }

    pub fn add_node(&self, node: &Value) -> Result<Arc<Machine>> {
        let machine = Arc::new(Machine::start(&self.plane, node, &self.base.tree, None)?);

        let api = self.api.clone();
        let mut next_heartbeat = Instant::now();
        keep(&machine, move |machine| {
            let is_due = machine.is_up() && Instant::now() >= next_heartbeat;
            if is_due && kubelet::heartbeat(&api, &machine.name).is_ok() {
                next_heartbeat = Instant::now() + HEARTBEAT;
            }

            machine.tend()
        });

        lock(&self.machines).push(Arc::clone(&machine));
        Ok(machine)
    }

    /// In name order.
    pub fn nodes(&self) -> Vec<Arc<Machine>> {
        let mut machines = lock(&self.machines).clone();
        machines.sort_by(|a, b| a.name.cmp(&b.name));

        machines
    }

    /// laminate, as the administrator.
    pub fn laminate(&self, args: &[&str]) -> Command {
        // The lab could not have started without it.
        let binary = self.sandbox.binary().unwrap_or_else(|_| "laminate".into());

        self.plane.command(binary, args)
    }

    pub fn oc(&self, args: &[&str]) -> Command {
        self.plane.command("oc", args)
    }

    /// Waits until the pool has come to rest on its inputs, and fails if it is degraded.
    pub fn settle(&self, pool: &str) -> Result<()> {
        let mut status = self.laminate(&["status", pool, "--wait", "--timeout", "150s"]);

        self.with_logs(status.run())?;
        Ok(())
    }

    /// Labels `worker` with these settings and no settling time, and waits for its nodes.
    pub fn take_over(&self, mut spec: Value) -> Result<()> {
        spec["settle"] = json!("0s");
        let settings = objects::layered_pool("worker", spec);
        self.api.create("layeredpools", &settings)?;

        self.laminate(&["enable", "worker"]).run()?;
        self.settle("worker")
    }

    /// Merges `spec` into that of `worker`'s LayeredPool.
    pub fn configure(&self, spec: Value) -> Result<()> {
        let patch = json!({"spec": spec});

        self.api.patch("layeredpools", "worker", &patch)?;
        Ok(())
    }

    /// Runs `laminate install` with these settings, and waits until the controller has restarted.
    pub fn change_settings(&self, settings: &Value) -> Result<()> {
        let file = self
            .sandbox
            .write("more-settings.json", settings.to_string())?;
        let starts = self.controller.starts();

        let mut install = self.laminate(&["install", "--no-wait", "--settings"]);
        install.arg(file).run()?;

        wait_until("the controller to take up its settings", || {
            Ok(self.controller.starts() > starts)
        })
    }

    /// Applies a worker's MachineConfig of these files.
    pub fn write_files(&self, name: &str, files: &[(&str, &str)]) -> Result<()> {
        let config = objects::files_config(name, "worker", files);

        self.api.apply("machineconfigs", &config)?;
        Ok(())
    }

    pub fn set_dockerfile(&self, text: &str) -> Result<()> {
        let name = "worker-build-mco-content-custom";
        let patch = json!({"spec": {"source": {"dockerfile": text}}});

        self.api.patch("buildconfigs", name, &patch)?;
        Ok(())
    }

    /// `worker`'s revisions, newest first.
    pub fn history(&self) -> Result<Vec<Value>> {
        let history = self.laminate(&["history", "worker", "-o", "json"]).json()?;

        Ok(serde_json::from_value(history)?)
    }

    pub fn annotation(&self, node: &str, key: &str) -> Result<String> {
        Ok(annotation(&self.api.get("nodes", node)?, key))
    }

    /// Waits until a condition of `worker`'s LayeredPool is true with these words, and returns its
    /// message.
    pub fn expect(&self, kind: &str, words: &str) -> Result<String> {
        let found = wait_for(&format!("{kind} to say {words:?}"), || {
            let pool = self.api.get("layeredpools", "worker")?;
            let message = text(&condition(&pool, kind)["message"]);

            let says_so = holds(&pool, kind) && message.contains(words);
            ensure!(says_so, "the status is {}", pool["status"]);
            Ok(message.to_owned())
        });

        self.with_logs(found)
    }

    /// The last lines of laminate's processes, for a failure's message.
    pub fn logs(&self) -> String {
        let mut tails = vec![self.controller.log_tail(15)];
        for machine in self.nodes() {
            tails.push(machine.daemon.log_tail(8));
        }

        tails.join("\n")
    }

    /// Kills the controller, and starts it from the binary that the sandbox now names.
    pub fn replace_controller(&self) -> Result<()> {
        let args = controller_args(&self.metrics);
        let command = role_command(&self.plane, "controller", &args)?;

        self.controller.set_command(command);
        self.controller.restart()
    }

    /// Every object goes, and laminate with them. The nodes run on, and register again.
    pub fn lose_control_plane(&self) -> Result<()> {
        self.controller.kill();
        for machine in self.nodes() {
            machine.daemon.kill();
        }

        self.plane.wipe()?;

        for machine in self.nodes() {
            self.api.create("nodes", &kubelet::node(&machine.name))?;
            machine.report_boot()?;
        }
        Ok(())
    }

    /// After [`Self::lose_control_plane`], with the default options.
    pub fn install_again(&self) -> Result<()> {
        install(&self.plane, &self.registry, &self.base, &Options::default())?;

        self.replace_controller()?;
        for machine in self.nodes() {
            machine.replace_daemon(&self.plane)?;
        }
        self.wait_until_ready()
    }

    /// Fails if one of laminate's processes has panicked, or has ended without being asked to.
    pub fn check_exits(&self) -> Result<()> {
        self.controller.inspect();
        if let Some(server) = &self.oc_server {
            server.inspect();
        }
        for machine in self.nodes() {
            machine.inspect();
        }

        self.plane.exits.check()
    }

    /// The outcome of a whole run. A crash fails it with an error rather than a panic, and does not
    /// hide another failure.
    pub fn conclude<T>(&self, outcome: Result<T>) -> Result<T> {
        match (self.check_exits(), outcome) {
            (Ok(()), outcome) => outcome,
            (Err(crash), Ok(_)) => Err(crash),
            (Err(crash), Err(error)) => Err(error.context(crash)),
        }
    }

    /// Adds [`Self::logs`] to an error.
    pub fn with_logs<T>(&self, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| anyhow!("{error}\n{}", self.logs()))
    }

    /// `node-1` and so on, side by side.
    fn add_first_nodes(&self, count: usize) -> Result<()> {
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for number in 1..=count {
                let node = kubelet::node(&format!("node-{number}"));
                threads.push(scope.spawn(move || self.add_node(&node)));
            }

            for thread in threads {
                let added = thread.join().ok().context("a node's start panicked")?;
                added?;
            }
            Ok(())
        })
    }

    fn tend_pods(&self) {
        let api = self.api.clone();

        keep(&self.machines, move |machines| {
            let mut nodes_up = Vec::new();
            for machine in lock(machines).iter().filter(|machine| machine.is_up()) {
                nodes_up.push(machine.name.clone());
            }

            thread::sleep(POD_PAUSE);
            tend_pods_on(&api, &nodes_up)
        });
    }

    fn wait_until_ready(&self) -> Result<()> {
        self.controller
            .wait_for("the controller has its base", || {
                let stream = self.api.get("imagestreams", "coreos")?;
                let newest = &stream["status"]["tags"][0]["items"][0];
                ensure!(newest.is_object(), "coreos is {stream}");

                // No pod can be made before the controller manager has made this.
                self.api.get("default/serviceaccounts", "default")
            })?;

        if self.oc_server.is_some() {
            self.wait_for_oc_api()?;
        }
        Ok(())
    }

    fn wait_for_oc_api(&self) -> Result<()> {
        for name in ["v1.build.openshift.io", "v1.image.openshift.io"] {
            wait_until(name, || {
                let service = self.api.get("apiservices", name)?;
                Ok(holds(&service, "Available"))
            })?;
        }

        // The API server's own discovery follows a moment later.
        wait_for("oc to find the API", || self.oc(&["get", "bc,is"]).run())?;
        Ok(())
    }
}

impl Drop for Lab {
    /// Ends laminate's processes while the control plane, which judges their ends, is still there.
    fn drop(&mut self) {
        let machines = std::mem::take(&mut *lock(&self.machines));
        let remains: Vec<Weak<Machine>> = machines.iter().map(Arc::downgrade).collect();
        for machine in machines {
            machine.inspect();
        }

        self.controller.kill();
        if let Some(server) = &self.oc_server {
            server.kill();
        }

        // The tending threads let go within a moment, and only then can the sandbox be removed.
        let _ = wait_within(Duration::from_secs(20), "the nodes to stop", || {
            let are_gone = remains.iter().all(|machine| machine.strong_count() == 0);
            require(are_gone, "one still runs")
        });
    }
}

fn start_control_plane(sandbox: &Sandbox, options: &Options) -> Result<ControlPlane> {
    let mut plane = ControlPlane::start(sandbox)?;

    if options.has_controllers {
        plane.start_controllers()?;
    }
    for account in options.relayed_accounts {
        plane.start_relay(account)?;
    }
    Ok(plane)
}

fn install(
    plane: &ControlPlane,
    registry: &Registry,
    base: &Base,
    options: &Options,
) -> Result<()> {
    let mut settings = json!({
        "base": base.reference,
        "ocApi": options.oc_api,
        "registry": {"repository": registry.reference("laminate"), "trusted": [registry.host]},
        "builds": {"runner": "Local", "basePollInterval": "3s"},
    });
    merge(&mut settings, &options.settings);
    let file = plane.sandbox.write("settings.json", settings.to_string())?;

    let mut install = plane.command(plane.sandbox.binary()?, &["install", "--no-wait"]);
    install.arg("--settings").arg(file).run()?;
    Ok(())
}

fn controller_args(metrics: &str) -> [&str; 4] {
    ["--identity", "lab", "--listen", metrics]
}

/// The API server finds it through the Service's name, as no pod runs here.
fn start_oc_server(plane: &ControlPlane) -> Result<Arc<Process>> {
    let to_localhost = json!({
        "spec": {
            "type": "ExternalName",
            "externalName": "localhost",
            "clusterIP": null,
            "clusterIPs": null,
            "ipFamilies": null,
            "ipFamilyPolicy": null,
        },
    });
    let api = &plane.api;
    api.patch("services", "laminate-apiserver", &to_localhost)?;

    let address = format!("127.0.0.1:{}", plane.sandbox.port()?);
    role(plane, "oc-server", "apiserver", &["--serve", &address])
}

fn tend_pods_on(api: &Api, nodes: &[String]) -> Result<()> {
    if nodes.is_empty() {
        return Ok(());
    }

    let pods = api.expect("GET", "/api/v1/pods?resourceVersion=0", None)?;
    for pod in items(&pods["items"]) {
        if nodes.iter().any(|node| pod["spec"]["nodeName"] == *node) {
            kubelet::tend_pod(api, pod)?;
        }
    }
    Ok(())
}
