//! `make e2e-cluster`: laminate installed from its image onto real kubelets, with builds in real Jobs.
//!
//! The cluster has a network namespace of its own. Each node's host is still a lab node's sysroot.

use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::network::{HUB, Network};
use crate::real_node::{self, RealNode};
use crate::watch::NodeWatch;
use crate::{
    ControlPlane, Process, Registry, Run, Sandbox, files_config, kubelet, objects, tools, wait_for,
    wait_until,
};

const NODES: u8 = 2;
const CUSTOM: &str = "worker-build-mco-content-custom";

struct Cluster {
    nodes: Vec<RealNode>,
    registry: Registry,
    plane: ControlPlane,
    package_server: Option<Process>,
    hub: Network,
}

/// `trees` is what `hack/builder-trees.sh` made.
pub fn run(trees: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let (mut cluster, base) = Cluster::start(trees)?;
    say("Two kubelets are Ready.");
    let installed = cluster
        .install(trees, &base)
        .inspect(|()| say("laminate is installed from its image."));
    let outcome = installed
        .and_then(|()| cluster.story(say))
        .map_err(|error| {
            let pods = cluster
                .plane
                .kubectl(&["get", "pods,builds.laminate.dev,lp", "-A", "-o", "wide"])
                .outcome();
            error.context(pods.map(|outcome| outcome.stdout).unwrap_or_default())
        });
    cluster.plane.sandbox.hold_if_failed(outcome)
}

impl Cluster {
    fn start(trees: &Path) -> Result<(Self, String)> {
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

        let host = &registry.host;
        let hosts_toml = format!(
            "server = \"http://{host}\"\n[host.\"http://{host}\"]\ncapabilities = [\"pull\", \"resolve\"]\n"
        );
        real_node::describe_registry(&sandbox, host, &hosts_toml)?;

        let mut cluster = Self {
            nodes: Vec::new(),
            registry,
            plane,
            package_server: None,
            hub,
        };
        for number in 1..=NODES {
            let object = kubelet::node(&format!("node-{number}"));
            let node = RealNode::start(
                &cluster.plane,
                &cluster.hub,
                &cluster.registry,
                &base,
                &object,
                number,
            )?;
            cluster.nodes.push(node);
        }
        wait_until("the nodes", || {
            Ok(cluster
                .plane
                .api
                .list("nodes")?
                .iter()
                .all(|node| crate::holds(node, "Ready")))
        })?;
        Ok((cluster, with_dnf))
    }

    fn laminate(&self, args: &[&str]) -> Result<Command> {
        Ok(self.plane.command(tools::laminate()?, args))
    }

    fn install(&mut self, trees: &Path, base: &str) -> Result<()> {
        let (sandbox, registry, api) = (&self.plane.sandbox, &self.registry, &self.plane.api);
        registry
            .crane(&["push"])
            .arg(tools::repository().join("target/image"))
            .arg(registry.reference("laminate-image"))
            .run()?;
        let (packages, mut server) = (
            format!("{HUB}:{}", sandbox.port()?),
            sandbox.command("busybox"),
        );
        server
            .args(["httpd", "-f", "-p", &packages, "-h"])
            .arg(trees.join("repository"));
        self.package_server = Some(sandbox.spawn("packages", server)?);
        api.create("namespaces", &json!({"metadata": {"name": "laminate"}}))?;
        api.create("configmaps", &json!({"metadata": {"name": "repositories"}, "data": {"lab.repo": format!("[lab]\nbaseurl=http://{packages}\ngpgcheck=0\n")}}))?;
        let settings = sandbox.write(
            "settings.json",
            json!({"builds": {"repositoriesConfigMap": "repositories"}}).to_string(),
        )?;
        let mut install = self.laminate(&[
            "install",
            "--oc-api",
            "--base",
            base,
            "--insecure-registry",
            &registry.host,
            "--settings",
        ])?;
        install.arg(settings).args([
            "--registry",
            &registry.reference("laminate"),
            "--image",
            &registry.reference("laminate-image"),
        ]);
        install
            .args(["--builder-image", &registry.reference("builder")])
            .run()?;
        // The host that each daemon is given is its lab node, and not this machine.
        let nodes = sandbox.dir().join("nodes").display().to_string();
        let change = |path: &str, value: Value| json!({"op": "replace", "path": format!("/spec/template/spec/{path}"), "value": value});
        let patch = json!([
            change("volumes/0/hostPath/path", json!(nodes)),
            change("containers/0/volumeMounts/0/mountPath", json!(nodes)),
            change(
                "containers/0/args/4",
                json!(format!("{nodes}/$(NODE_NAME)/root"))
            ),
        ]);
        self.plane
            .kubectl(&[
                "patch",
                "daemonset",
                "laminate-daemon",
                "--type=json",
                "-p",
                &patch.to_string(),
            ])
            .run()?;
        api.create("machineconfigpools", &objects::pool("worker"))
            .map(drop)
    }

    fn story(&self, say: &dyn Fn(&str)) -> Result<()> {
        let (api, watch) = (&self.plane.api, NodeWatch::start(&self.plane.api));
        let settle = || {
            self.laminate(&["status", "worker", "--wait", "--timeout", "10m"])?
                .run()
        };
        let all_have = |path: &str, text: &str| {
            crate::require(
                self.nodes
                    .iter()
                    .all(|node| node.machine.text(path).as_deref() == Some(text)),
                &format!("{path} is wrong"),
            )
        };
        let oc = |args: &[&str]| self.plane.command("oc", args);
        let edit = |text: &str| {
            api.patch(
                "buildconfigs",
                CUSTOM,
                &json!({"spec": {"source": {"dockerfile": text}}}),
            )
        };
        let expect = |kind: &str, words: &str| {
            wait_until(words, || {
                Ok(
                    crate::condition(&api.get("layeredpools", "worker")?, kind)["message"]
                        .to_string()
                        .contains(words),
                )
            })
        };

        api.apply(
            "machineconfigs",
            &files_config("50-a", "worker", &[("/etc/a", "1")]),
        )?;
        let spec = json!({"settle": "0s", "packages": ["greeting"], "disruption": {"files": [{"path": "/etc/a", "actions": [{"type": "None"}]}]}});
        api.create("layeredpools", &json!({"apiVersion": "laminate.dev/v1alpha1", "kind": "LayeredPool", "metadata": {"name": "worker"}, "spec": spec}))?;
        api.patch(
            "machineconfigpools",
            "worker",
            &json!({"spec": {"paused": true}}),
        )?;
        self.laminate(&["enable", "worker"])?.run()?;
        expect("InProgress", "is Running")?;
        self.kill_leader()?;
        expect("InProgress", "paused")?;
        ensure!(
            api.list("builds")?.len() == 1
                && self
                    .laminate(&["logs", "worker"])?
                    .run()?
                    .contains("greeting"),
            "the build was not adopted"
        );
        say("A Job installed an RPM with dnf, and a new leader adopted that build.");

        edit("RUN echo about to fail && false")?;
        expect("ImageBuildDegraded", "about to fail")?;
        for (what, text) in [
            ("cold", "RUN sleep 5 && echo one >/usr/share/custom"),
            (
                "cached",
                "RUN sleep 5 && echo one >/usr/share/custom\nLABEL a=b",
            ),
        ] {
            let (started, revision) = (
                Instant::now(),
                api.get("layeredpools", "worker")?["status"]["revision"].clone(),
            );
            edit(text)?;
            wait_until("the build", || {
                Ok(api.get("layeredpools", "worker")?["status"]["revision"] != revision)
            })?;
            say(&format!(
                "A {what} custom build, with a step of 5 s, made a revision in {:.1} s.",
                started.elapsed().as_secs_f64()
            ));
        }
        ensure!(
            self.laminate(&["logs", "worker"])?
                .run()?
                .contains("Using cache"),
            "the layer cache was not used"
        );
        wait_for("oc", || oc(&["get", "bc"]).run())?;
        ensure!(
            oc(&["start-build", CUSTOM, "--follow", "--wait"])
                .run()?
                .contains("STEP")
        );
        say("oc start-build ran a Job, through the aggregated server's pod.");

        api.patch(
            "machineconfigpools",
            "worker",
            &json!({"spec": {"paused": false}}),
        )?;
        wait_until("a node's turn", || {
            Ok(!watch.seen().ever_cordoned.is_empty())
        })?;
        self.kill_leader()?;
        settle()?;
        all_have("/usr/share/packaged", "packaged\n")
            .and(all_have("/usr/share/custom", "one\n"))?;
        ensure!(
            watch.seen().most_cordoned == 1
                && api
                    .list("nodes")?
                    .iter()
                    .all(|node| node["spec"]["unschedulable"].is_null())
        );
        say("The leader was killed in mid-rollout, and both nodes run the image.");

        api.apply(
            "machineconfigs",
            &files_config("50-a", "worker", &[("/etc/a", "2")]),
        )?;
        settle().and_then(|_| all_have("/etc/a", "2"))?;
        ensure!(
            self.nodes.iter().all(|node| node.machine.boots() == 2) && api.list("jobs")?.is_empty()
        );
        say("An edit reached both nodes live.");
        say(&wait_for("a clean bill", || {
            self.laminate(&["doctor"])?.run()
        })?);
        Ok(())
    }

    fn kill_leader(&self) -> Result<()> {
        self.plane
            .kubectl(&[
                "delete",
                "pods",
                "-l",
                "app.kubernetes.io/component=controller",
                "--force",
                "--grace-period=0",
            ])
            .run()
            .map(drop)
    }
}
