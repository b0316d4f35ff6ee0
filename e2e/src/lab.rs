//! A whole cluster on loopback, with laminate installed in it by `laminate install`.

use std::process::Command;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::node::Machine;
use crate::{
    Api, Base, ControlPlane, Process, Registry, Run, Sandbox, annotation, kubelet, lock, objects,
    wait_for,
};

pub struct Options {
    pub nodes: usize,
    /// Whether to run the aggregated server for `oc`.
    pub oc_api: bool,
    /// Whether to run the controller manager and the scheduler.
    pub has_controllers: bool,
    /// Laid over the lab's own settings.
    pub settings: Value,
    /// By default, a temporary one.
    pub sandbox: Option<Sandbox>,
}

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
        let sandbox = options.sandbox.map_or_else(Sandbox::new, Ok)?;
        let registry = Registry::start_in(&sandbox, &json!({}))?;
        let (mut plane, base) = (ControlPlane::start(&sandbox)?, registry.push_base()?);
        if options.has_controllers {
            plane.start_controllers()?;
        }
        let mut settings = json!({
            "base": base.reference,
            "ocApi": options.oc_api,
            "registry": {"repository": registry.reference("laminate"), "trusted": [registry.host]},
            "builds": {"runner": "Local", "basePollInterval": "3s"},
        });
        crate::merge(&mut settings, &options.settings);
        let file = sandbox.write("settings.json", settings.to_string())?;
        plane
            .command(
                crate::tools::laminate()?,
                &["install", "--no-wait", "--settings"],
            )
            .arg(file)
            .run()?;
        plane
            .api
            .create("machineconfigpools", &objects::pool("worker"))?;

        let metrics = format!("{}:{}", sandbox.address(), sandbox.port()?);
        let controller = role(
            &plane,
            "controller",
            "controller",
            &["--identity", "lab", "--listen", &metrics],
        )?;
        let oc_server = options
            .oc_api
            .then(|| start_oc_server(&plane))
            .transpose()?;
        let lab = Self {
            api: plane.api.clone(),
            machines: Arc::default(),
            controller,
            oc_server,
            metrics,
            base,
            registry,
            plane,
            sandbox,
        };
        std::thread::scope(|scope| {
            let lab = &lab;
            let started: Vec<_> = (1..=options.nodes)
                .map(|number| {
                    scope.spawn(move || lab.add_node(&kubelet::node(&format!("node-{number}"))))
                })
                .collect();
            started.into_iter().try_for_each(|thread| {
                thread
                    .join()
                    .map_err(|_| anyhow::anyhow!("a node's start panicked"))?
                    .map(drop)
            })
        })?;
        lab.tend_pods();
        if options.has_controllers {
            lab.wait_until_ready()?;
        }
        Ok(lab)
    }

    pub fn add_node(&self, node: &Value) -> Result<Arc<Machine>> {
        let (machine, api) = (
            Arc::new(Machine::start(&self.plane, node, &self.base.tree, None)?),
            self.api.clone(),
        );
        let mut beat: Option<Instant> = None;
        keep(&machine, move |machine| {
            if machine.is_up() && beat.is_none_or(|last| last.elapsed() > Duration::from_secs(8)) {
                beat = kubelet::heartbeat(&api, &machine.name)
                    .ok()
                    .map(|()| Instant::now());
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

    /// The binary under test, as the administrator.
    pub fn laminate(&self, args: &[&str]) -> Command {
        self.plane.command(
            crate::tools::laminate().unwrap_or_else(|_| "laminate".into()),
            args,
        )
    }

    pub fn oc(&self, args: &[&str]) -> Command {
        self.plane.command("oc", args)
    }

    /// Waits until the pool has come to rest on its inputs, and fails if it is degraded.
    pub fn settle(&self, pool: &str) -> Result<()> {
        let outcome = self
            .laminate(&["status", pool, "--wait", "--timeout", "150s"])
            .run();
        outcome
            .map(drop)
            .map_err(|error| anyhow::anyhow!("{error}\n{}", self.logs()))
    }

    /// Labels `worker` with these settings and no settling time, and waits for its nodes.
    pub fn take_over(&self, mut spec: Value) -> Result<()> {
        spec["settle"] = json!("0s");
        self.api.create("layeredpools", &json!({"apiVersion": "laminate.dev/v1alpha1", "kind": "LayeredPool", "metadata": {"name": "worker"}, "spec": spec}))?;
        self.laminate(&["enable", "worker"]).run()?;
        self.settle("worker")
    }

    pub fn configure(&self, spec: Value) -> Result<()> {
        self.api
            .patch("layeredpools", "worker", &json!({"spec": spec}))
            .map(drop)
    }

    /// Applies a worker's MachineConfig of these files.
    pub fn write_files(&self, name: &str, files: &[(&str, &str)]) -> Result<()> {
        self.api
            .apply(
                "machineconfigs",
                &objects::files_config(name, "worker", files),
            )
            .map(drop)
    }

    pub fn set_dockerfile(&self, text: &str) -> Result<()> {
        self.api
            .patch(
                "buildconfigs",
                "worker-build-mco-content-custom",
                &json!({"spec": {"source": {"dockerfile": text}}}),
            )
            .map(drop)
    }

    pub fn history(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(
            self.laminate(&["history", "worker", "-o", "json"]).json()?,
        )?)
    }

    pub fn annotation(&self, node: &str, key: &str) -> Result<String> {
        Ok(annotation(&self.api.get("nodes", node)?, key))
    }

    /// Waits until a condition of `worker`'s LayeredPool is true with these words, and returns its message.
    pub fn expect(&self, kind: &str, words: &str) -> Result<String> {
        let found = wait_for(&format!("{kind} to say {words:?}"), || {
            let pool = self.api.get("layeredpools", "worker")?;
            let message = crate::condition(&pool, kind)["message"]
                .as_str()
                .unwrap_or_default()
                .to_owned();
            ensure!(
                crate::holds(&pool, kind) && message.contains(words),
                "the status is {}",
                pool["status"]
            );
            Ok(message)
        });
        found.map_err(|error| anyhow::anyhow!("{error}\n{}", self.logs()))
    }

    /// The last lines of laminate's processes, for a failure's message.
    pub fn logs(&self) -> String {
        let daemons = self
            .nodes()
            .iter()
            .map(|machine| machine.daemon.log_tail(8))
            .collect::<Vec<_>>();
        format!("{}\n{}", self.controller.log_tail(15), daemons.join("\n"))
    }

    fn tend_pods(&self) {
        let api = self.api.clone();
        keep(&self.machines, move |machines| {
            let up: Vec<String> = lock(machines)
                .iter()
                .filter(|machine| machine.is_up())
                .map(|machine| machine.name.clone())
                .collect();
            std::thread::sleep(Duration::from_millis(150));
            if up.is_empty() {
                return Ok(());
            }
            let pods = api.expect("GET", "/api/v1/pods?resourceVersion=0", None)?;
            let mut ours = pods["items"]
                .as_array()
                .into_iter()
                .flatten()
                .filter(|pod| up.iter().any(|node| pod["spec"]["nodeName"] == **node));
            ours.try_for_each(|pod| kubelet::tend_pod(&api, pod))
        });
    }

    fn wait_until_ready(&self) -> Result<()> {
        self.controller
            .wait_for("the controller has its base", || {
                let stream = self.api.get("imagestreams", "coreos")?;
                ensure!(
                    stream["status"]["tags"][0]["items"][0].is_object(),
                    "coreos is {stream}"
                );
                self.api.get("default/serviceaccounts", "default").map(drop)
            })?;
        for name in ["v1.build.openshift.io", "v1.image.openshift.io"]
            .into_iter()
            .filter(|_| self.oc_server.is_some())
        {
            crate::wait_until(name, || {
                Ok(crate::holds(
                    &self.api.get("apiservices", name)?,
                    "Available",
                ))
            })?;
        }
        // The API server's own discovery follows a moment later.
        self.oc_server.as_ref().map_or(Ok(()), |_| {
            wait_for("oc to find the API", || {
                self.oc(&["get", "bc,is"]).run().map(drop)
            })
        })
    }
}

/// Starts a role under its ServiceAccount, and starts it again whenever it ends by itself.
pub fn role(plane: &ControlPlane, name: &str, role: &str, args: &[&str]) -> Result<Arc<Process>> {
    let mut command = plane.sandbox.laminate(&[role])?;
    command.args(args).env(
        "KUBECONFIG",
        plane.account_kubeconfig(&format!("laminate-{role}"), None)?,
    );
    let process = Arc::new(plane.sandbox.spawn(name, command)?);
    keep(&process, Process::revive);
    Ok(process)
}

/// The API server finds it through the Service's name, as no pod runs here.
fn start_oc_server(plane: &ControlPlane) -> Result<Arc<Process>> {
    let outside = json!({"type": "ExternalName", "externalName": "localhost", "clusterIP": null, "clusterIPs": null, "ipFamilies": null, "ipFamilyPolicy": null});
    plane
        .api
        .patch("services", "laminate-apiserver", &json!({"spec": outside}))?;
    role(
        plane,
        "oc-server",
        "apiserver",
        &["--serve", &format!("127.0.0.1:{}", plane.sandbox.port()?)],
    )
}

/// Calls `tend` again and again, for as long as anyone else holds `subject`. A failure is tried again.
pub(crate) fn keep<T: Send + Sync + 'static>(
    subject: &Arc<T>,
    mut tend: impl FnMut(&T) -> Result<()> + Send + 'static,
) {
    let subject: Weak<T> = Arc::downgrade(subject);
    std::thread::spawn(move || {
        while let Some(outcome) = subject.upgrade().map(|subject| tend(&subject)) {
            if let Some(error) = outcome
                .err()
                .filter(|_| std::env::var_os("LAB_VERBOSE").is_some())
            {
                eprintln!("lab: {error:#}");
            }
            std::thread::sleep(Duration::from_millis(25));
        }
    });
}

impl Drop for Lab {
    /// The tending threads let go within a moment, and only then can the sandbox be removed.
    fn drop(&mut self) {
        let machines: Vec<Weak<Machine>> = std::mem::take(&mut *lock(&self.machines))
            .iter()
            .map(Arc::downgrade)
            .collect();
        self.controller.kill();
        let _ = crate::wait_within(Duration::from_secs(20), "the nodes to stop", || {
            ensure!(
                machines.iter().all(|machine| machine.strong_count() == 0),
                "one still runs"
            );
            Ok(())
        });
    }
}
