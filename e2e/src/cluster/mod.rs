//! `make e2e-cluster`: laminate installed from its image onto real kubelets, with builds in Jobs.
//!
//! It proves what a [`Lab`](crate::Lab) cannot, since no pod runs there: the image, the manifests
//! and the build Jobs. The cluster has a network namespace of its own. Each node's host is still a
//! lab node's sysroot.
//!
//! This file starts the cluster and installs laminate. `story` is what happens then.

mod admin;
mod story;

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::network::{HUB, Network};
use crate::real_node::{self, RealNode};
use crate::{
    Api, Base, ControlPlane, Process, Registry, Run, Sandbox, holds, kubelet, objects, tools,
    wait_until,
};

const NODES: u8 = 2;
const CUSTOM: &str = "worker-build-mco-content-custom";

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

/// Tells containerd that this registry has no TLS.
fn hosts_toml(host: &str) -> String {
    format!(
        r#"server = "http://{host}"
[host."http://{host}"]
capabilities = ["pull", "resolve"]
"#
    )
}
