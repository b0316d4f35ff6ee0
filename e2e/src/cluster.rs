//! `make e2e-cluster`: laminate installed from its image onto real kubelets, with builds in Jobs.
//!
//! It proves what a [`Lab`](crate::Lab) cannot, since no pod runs there: the image, the manifests
//! and the build Jobs. The cluster has a network namespace of its own. Each node's host is still a
//! lab node's sysroot.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::network::{HUB, Network};
use crate::real_node::{self, RealNode};
use crate::watch::NodeWatch;
use crate::{
    Api, Base, ControlPlane, Process, Registry, Run, Sandbox, condition, files_config, holds,
    kubelet, objects, tools, wait_for, wait_until,
};

const NODES: u8 = 2;
const CUSTOM: &str = "worker-build-mco-content-custom";
const SLOW_STEP: &str = "RUN sleep 5 && echo one >/usr/share/custom";

struct Cluster {
    nodes: Vec<RealNode>,
    api: Api,
    /// The base with dnf, which the pool is built on.
    base: String,
    registry: Registry,
    plane: ControlPlane,
    package_server: Option<Process>,
    hub: Network,
}

/// `trees` is what `hack/builder-trees.sh` made.
pub fn run(trees: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let mut cluster = Cluster::start(trees)?;
    say("Two kubelets are Ready.");

    let outcome = cluster.story(trees, say);
    let outcome = outcome.map_err(|error| error.context(cluster.overview()));
    cluster.plane.sandbox.hold_if_failed(outcome)
}

/// Starting and installing.
impl Cluster {
    fn start(trees: &Path) -> Result<Self> {
        let sandbox = Sandbox::new()?;
        let hub = Network::hub(&sandbox)?;
        let registry = Registry::start_in(&sandbox, &json!({}))?;

        let mut plane = ControlPlane::start(&sandbox)?;
        plane.start_controllers()?;
        hub.forward_api_service(&plane)?;

        let base = registry.push_base()?;
        let with_dnf = registry.reference("os/coreos:dnf");
        registry.push_archive(&base.reference, &trees.join("dnf.tar"), &with_dnf)?;
        real_node::push_pod_images(&registry, &base, trees)?;
        real_node::describe_registry(&sandbox, &registry.host, &hosts_toml(&registry.host))?;

        let mut cluster = Self {
            nodes: Vec::new(),
            api: plane.api.clone(),
            base: with_dnf,
            registry,
            plane,
            package_server: None,
            hub,
        };
        cluster.start_nodes(&base)?;
        Ok(cluster)
    }

    fn start_nodes(&mut self, base: &Base) -> Result<()> {
        let Self {
            plane,
            hub,
            registry,
            ..
        } = self;

        for number in 1..=NODES {
            let object = kubelet::node(&format!("node-{number}"));
            let node = RealNode::start(plane, hub, registry, base, &object, number)?;
            self.nodes.push(node);
        }

        wait_until("the nodes", || {
            let nodes = self.api.list("nodes")?;
            Ok(nodes.iter().all(|node| holds(node, "Ready")))
        })
    }

    fn install(&mut self, trees: &Path) -> Result<()> {
        let image = self.registry.reference("laminate-image");
        let mut push = self.registry.crane(&["push"]);
        push.arg(tools::repository().join("target/image"));
        push.arg(&image).run()?;

        self.serve_packages(trees)?;
        let settings = json!({"builds": {"repositoriesConfigMap": "repositories"}});
        let sandbox = &self.plane.sandbox;
        let settings_file = sandbox.write("settings.json", settings.to_string())?;

        let mut install = self.laminate(&["install", "--oc-api", "--base", &self.base])?;
        install.args(["--insecure-registry", &self.registry.host]);
        install.arg("--settings").arg(settings_file);
        install.args(["--registry", &self.registry.reference("laminate")]);
        install.args(["--image", &image]);
        install.args(["--builder-image", &self.registry.reference("builder")]);
        install.run()?;

        self.point_daemons_at_lab_nodes()?;
        let pool = objects::pool("worker");
        self.api.create("machineconfigpools", &pool)?;
        Ok(())
    }

    /// Starts a server of RPMs, and names it in the ConfigMap `repositories`.
    fn serve_packages(&mut self, trees: &Path) -> Result<()> {
        let sandbox = &self.plane.sandbox;
        let address = format!("{HUB}:{}", sandbox.port()?);

        let mut server = sandbox.command("busybox");
        server.args(["httpd", "-f", "-p", &address, "-h"]);
        server.arg(trees.join("repository"));
        self.package_server = Some(sandbox.spawn("packages", server)?);

        let namespace = json!({"metadata": {"name": "laminate"}});
        self.api.create("namespaces", &namespace)?;

        let repositories = json!({
            "metadata": {"name": "repositories"},
            "data": {"lab.repo": format!("[lab]\nbaseurl=http://{address}\ngpgcheck=0\n")},
        });
        self.api.create("configmaps", &repositories)?;
        Ok(())
    }

    /// The host that each daemon is given is its lab node, and not this machine.
    fn point_daemons_at_lab_nodes(&self) -> Result<()> {
        let nodes = self.plane.sandbox.dir().join("nodes").display().to_string();
        let root = format!("{nodes}/$(NODE_NAME)/root");

        let replace = |path: &str, value: &str| {
            json!({
                "op": "replace",
                "path": format!("/spec/template/spec/{path}"),
                "value": value,
            })
        };
        let patch = json!([
            replace("volumes/0/hostPath/path", &nodes),
            replace("containers/0/volumeMounts/0/mountPath", &nodes),
            replace("containers/0/args/4", &root),
        ]);

        let mut kubectl = self.kubectl(&["patch", "daemonset", "laminate-daemon"]);
        kubectl.args(["--type=json", "-p", &patch.to_string()]);
        kubectl.run()?;
        Ok(())
    }
}

/// The story.
impl Cluster {
    fn story(&mut self, trees: &Path, say: &dyn Fn(&str)) -> Result<()> {
        self.install(trees)?;
        say("laminate is installed from its image.");
        let watch = NodeWatch::start(&self.api);

        self.build_packages()?;
        say("A Job installed an RPM with dnf, and a new leader adopted that build.");

        self.build_custom(say)?;

        self.build_with_context()?;
        say("A Job copied a ConfigMap from its context.");

        self.start_build_with_oc()?;
        say("oc start-build ran a Job, through the aggregated server's pod.");

        self.roll_out(&watch)?;
        say("The leader was killed in mid-rollout, and both nodes run the image.");

        self.edit_live()?;
        say("An edit reached both nodes live.");

        self.steer_with_jobs()?;
        say(
            "Jobs prepared and checked each turn once, across a new leader. A failed check went back.",
        );

        let report = wait_for("a clean bill", || self.laminate(&["doctor"])?.run())?;
        say(&report);
        Ok(())
    }

    /// Leaves the pool paused, so that the builds that follow reboot no node.
    fn build_packages(&self) -> Result<()> {
        self.write_file("1")?;
        let spec = json!({
            "settle": "0s",
            "packages": ["greeting"],
            "disruption": objects::no_action_for("/etc/a"),
        });
        let settings = objects::layered_pool("worker", spec);
        self.api.create("layeredpools", &settings)?;
        self.set_paused(true)?;
        self.laminate(&["enable", "worker"])?.run()?;

        self.expect("InProgress", "is Running")?;
        self.kill_leader()?;
        self.expect("InProgress", "paused")?;

        let builds = self.api.list("builds")?.len();
        ensure!(builds == 1, "the build was not adopted: there are {builds}");
        let log = self.build_log()?;
        ensure!(log.contains("greeting"), "the build's log is:\n{log}");
        Ok(())
    }

    fn build_custom(&self, say: &dyn Fn(&str)) -> Result<()> {
        self.set_dockerfile("RUN echo about to fail && false")?;
        self.expect("ImageBuildDegraded", "about to fail")?;

        let with_label = format!("{SLOW_STEP}\nLABEL a=b");
        for (kind, dockerfile) in [("cold", SLOW_STEP), ("cached", &with_label)] {
            let started = Instant::now();
            let before = self.revision()?;

            self.set_dockerfile(dockerfile)?;
            wait_until("the build", || Ok(self.revision()? != before))?;

            let seconds = started.elapsed().as_secs_f64();
            say(&format!(
                "A {kind} custom build, with a step of 5 s, made a revision in {seconds:.1} s."
            ));
        }

        let log = self.build_log()?;
        ensure!(log.contains("Using cache"), "the layer cache was not used");
        Ok(())
    }

    fn build_with_context(&self) -> Result<()> {
        let before = self.revision()?;
        let files = json!({"metadata": {"name": "site"}, "data": {"motd": "hello"}});
        self.api.create("configmaps", &files)?;

        let spec = json!({"spec": {
            "dockerfile": format!("{SLOW_STEP}\nCOPY site /usr/share/site"),
            "buildContext": [{"configMap": "site", "path": "site"}],
        }});
        self.api.patch("layeredpools", "worker", &spec)?;

        // The BuildConfig still has the Dockerfile of the builds before.
        self.expect("Degraded", "remove one of them")?;
        self.set_dockerfile("")?;

        wait_until("the build", || Ok(self.revision()? != before))
    }

    fn start_build_with_oc(&self) -> Result<()> {
        let oc = |args: &[&str]| self.plane.command("oc", args).run();
        wait_for("oc", || oc(&["get", "bc"]))?;

        let log = oc(&["start-build", CUSTOM, "--follow", "--wait"])?;
        ensure!(log.contains("STEP"), "oc followed no log:\n{log}");
        Ok(())
    }

    fn roll_out(&self, watch: &NodeWatch) -> Result<()> {
        self.set_paused(false)?;
        wait_until("a node's turn", || {
            Ok(!watch.seen().ever_cordoned.is_empty())
        })?;
        self.kill_leader()?;
        self.settle()?;

        self.all_have("/usr/share/packaged", "packaged\n")?;
        self.all_have("/usr/share/custom", "one\n")?;
        self.all_have("/usr/share/site/motd", "hello")?;

        let most = watch.seen().most_cordoned;
        ensure!(most == 1, "{most} nodes were cordoned at once");
        for node in self.api.list("nodes")? {
            let is_schedulable = node["spec"]["unschedulable"].is_null();
            ensure!(is_schedulable, "{} is cordoned", objects::name(&node));
        }
        Ok(())
    }

    fn edit_live(&self) -> Result<()> {
        self.write_file("2")?;
        self.settle()?;
        self.all_have("/etc/a", "2")?;

        for RealNode { machine, .. } in &self.nodes {
            ensure!(machine.boots() == 2, "{} has rebooted", machine.name);
        }
        ensure!(self.api.list("jobs")?.is_empty(), "a Job is left");
        Ok(())
    }

    /// Each Job prints its turn. The check fails for the second of two edits.
    fn steer_with_jobs(&self) -> Result<()> {
        const PRINT: &str = "echo $LAMINATE_POOL $LAMINATE_NODE $LAMINATE_REVISION";
        let good = self.revision()?.as_u64().unwrap_or_default() + 1;
        let bad = good + 1;

        let image = self.registry.reference("pause");
        let check = format!("{PRINT}; [ $LAMINATE_REVISION != {bad} ]");
        self.plane.apply(objects::cron_job(
            "prepare",
            &image,
            &format!("{PRINT}; sleep 2"),
        ))?;
        self.plane
            .apply(objects::cron_job("smoke", &image, &check))?;

        let job = |name: &str| json!([{"name": name, "job": {"cronJob": name}}]);
        let rollout = json!({"gates": job("prepare"), "checks": job("smoke")});
        let patch = json!({"spec": {"rollout": rollout}});
        self.api.patch("layeredpools", "worker", &patch)?;

        self.write_file("3")?;
        self.expect("InProgress", "is running")?;
        self.kill_leader()?;
        self.settle()?;

        for role in ["gate", "check"] {
            let selector = format!("app.kubernetes.io/component={role}");
            let jobs = self
                .kubectl(&["get", "jobs", "-o=name", "-l", &selector])
                .run()?;

            let logs = jobs.lines().map(|job| self.kubectl(&["logs", job]).run());
            let mut logs = logs.collect::<Result<Vec<String>>>()?;
            logs.sort();
            let expected = [1, 2].map(|node| format!("worker node-{node} {good}"));
            ensure!(logs == expected, "the Jobs of the {role} said {logs:?}");
        }

        self.write_file("4")?;
        self.expect("Degraded", "check smoke failed: Job check-smoke-")?;
        wait_until("the way back", || {
            let back = self
                .api
                .get("poolrevisions", &format!("worker-{}", bad + 1))?;
            Ok(back["status"]["outcome"] == "Succeeded")
        })?;
        self.all_have("/etc/a", "3")?;

        self.write_file("3")?;
        self.settle()
    }
}

/// What the administrator does and sees.
impl Cluster {
    fn laminate(&self, args: &[&str]) -> Result<Command> {
        Ok(self.plane.command(tools::laminate()?, args))
    }

    fn kubectl(&self, args: &[&str]) -> Command {
        self.plane.kubectl(args)
    }

    fn write_file(&self, text: &str) -> Result<()> {
        let config = files_config("50-a", "worker", &[("/etc/a", text)]);

        self.api.apply("machineconfigs", &config)?;
        Ok(())
    }

    fn set_dockerfile(&self, text: &str) -> Result<()> {
        let patch = json!({"spec": {"source": {"dockerfile": text}}});

        self.api.patch("buildconfigs", CUSTOM, &patch)?;
        Ok(())
    }

    fn set_paused(&self, is_paused: bool) -> Result<()> {
        let patch = json!({"spec": {"paused": is_paused}});

        self.api.patch("machineconfigpools", "worker", &patch)?;
        Ok(())
    }

    fn kill_leader(&self) -> Result<()> {
        let mut delete = self.kubectl(&["delete", "pods"]);
        delete.args(["-l", "app.kubernetes.io/component=controller"]);
        delete.args(["--force", "--grace-period=0"]);

        delete.run()?;
        Ok(())
    }

    fn settle(&self) -> Result<()> {
        let mut status = self.laminate(&["status", "worker", "--wait", "--timeout", "10m"])?;

        status.run()?;
        Ok(())
    }

    /// Waits until a condition of the LayeredPool has these words.
    fn expect(&self, kind: &str, words: &str) -> Result<()> {
        wait_until(words, || {
            let pool = self.api.get("layeredpools", "worker")?;
            let message = objects::text(&condition(&pool, kind)["message"]);
            Ok(message.contains(words))
        })
    }

    fn revision(&self) -> Result<Value> {
        let pool = self.api.get("layeredpools", "worker")?;

        Ok(pool["status"]["revision"].clone())
    }

    fn build_log(&self) -> Result<String> {
        self.laminate(&["logs", "worker"])?.run()
    }

    fn all_have(&self, path: &str, text: &str) -> Result<()> {
        for RealNode { machine, .. } in &self.nodes {
            let found = machine.text(path);
            let name = &machine.name;
            ensure!(
                found.as_deref() == Some(text),
                "{name}: {path} is {found:?}"
            );
        }
        Ok(())
    }

    /// For a failure's message.
    fn overview(&self) -> String {
        let mut get = self.kubectl(&["get", "pods,builds.laminate.dev,lp", "-A", "-o", "wide"]);

        get.outcome().map(|got| got.stdout).unwrap_or_default()
    }
}

/// Tells containerd that this registry has no TLS.
fn hosts_toml(host: &str) -> String {
    format!(
        r#"server = "http://{host}"
[host."http://{host}"]
capabilities = ["pull", "resolve"]
"#
    )
}
