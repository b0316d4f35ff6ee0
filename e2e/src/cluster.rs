//! `make e2e-cluster`: laminate installed from its image onto real kubelets, with builds in real Jobs.
//!
//! The cluster has a network namespace of its own. Each node's host is still a lab node's sysroot.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::lab::keep;
use crate::node::{Machine, stand_in};
use crate::watch::NodeWatch;
use crate::{
    Base, ControlPlane, Process, Registry, Run, Sandbox, files_config, kubelet, objects, tools, wait_for, wait_until,
};

const HUB: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const NODES: u8 = 2;
const CUSTOM: &str = "worker-build-mco-content-custom";

struct Cluster {
    machines: Vec<Arc<Machine>>,
    registry: Registry,
    plane: ControlPlane,
    /// They keep the network namespaces, and serve the packages.
    helpers: Vec<Process>,
}

/// `trees` is what `hack/builder-trees.sh` made.
pub fn run(trees: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let (mut cluster, base) = Cluster::start(trees)?;
    say("Two kubelets are Ready.");
    let installed = cluster.install(trees, &base).inspect(|()| say("laminate is installed from its image."));
    let outcome = installed.and_then(|()| cluster.story(say)).map_err(|error| {
        let pods = cluster.plane.kubectl(&["get", "pods,builds.laminate.dev,lp", "-A", "-o", "wide"]).outcome();
        error.context(pods.map(|outcome| outcome.stdout).unwrap_or_default())
    });
    cluster.plane.sandbox.hold_if_failed(outcome)
}

/// A new network namespace, and the process that holds it.
fn network(sandbox: &Sandbox, name: &str) -> Result<(PathBuf, Process)> {
    let mut holder = tools::command("unshare");
    holder.args([
        "--net",
        "sh",
        "-c",
        "ip link set lo up && echo 1 >/proc/sys/net/ipv4/ip_forward && echo ready && exec sleep infinity",
    ]);
    let holder = sandbox.spawn(name, holder)?;
    holder.wait_for("its network is up", || crate::require(holder.log().contains("ready"), "not yet"))?;
    Ok((format!("/proc/{}/ns/net", holder.pid().context("it ended")?).into(), holder))
}

fn inside(network: &Path, program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = tools::command("nsenter");
    command.arg(format!("--net={}", network.display())).arg(program);
    command
}

fn ip(network: &Path, lines: &str) -> Result<()> {
    inside(network, "ip").args(["-batch", "-"]).run_with(lines.as_bytes()).map(drop)
}

impl Cluster {
    fn start(trees: &Path) -> Result<(Self, String)> {
        let sandbox = Sandbox::new()?;
        let (hub, holder) = network(&sandbox, "hub")?;
        ip(&hub, &format!("link add lab type bridge\naddress add {HUB}/24 dev lab\nlink set lab up\n"))?;
        sandbox.move_to_network(hub.clone(), HUB);
        let (registry, mut plane) = (Registry::start_in(&sandbox, &json!({}))?, ControlPlane::start(&sandbox)?);
        plane.start_controllers()?;
        // In place of kube-proxy, for the one Service that pods use. The answer must come back the same way.
        let rules = format!(
            "table ip lab {{ chain in {{ type nat hook prerouting priority -100; ip daddr 10.96.0.1 tcp dport 443 dnat to {}; }}; }}",
            plane.address()
        );
        inside(&hub, "nft").args(["-f", "-"]).run_with(rules.as_bytes())?;

        let (base, with_dnf) = (registry.push_base()?, registry.reference("os/coreos:dnf"));
        for (layer, tag) in [("dnf.tar", &with_dnf), ("builder.tar", &registry.reference("builder"))] {
            registry
                .crane(&["append", "--base", &base.reference, "--new_tag", tag, "--new_layer"])
                .arg(trees.join(layer))
                .run()?;
        }
        registry
            .crane(&[
                "mutate",
                &base.reference,
                "--tag",
                &registry.reference("pause"),
                "--entrypoint",
                "/usr/bin/sleep,inf",
                "--cmd",
                "0",
            ])
            .run()?;
        let mut cluster = Self { machines: Vec::new(), registry, plane, helpers: vec![holder] };
        for number in 1..=NODES {
            cluster.add_node(number, &hub, &base)?;
        }
        wait_until("the nodes", || {
            Ok(cluster.plane.api.list("nodes")?.iter().all(|node| crate::holds(node, "Ready")))
        })?;
        Ok((cluster, with_dnf))
    }

    fn add_node(&mut self, number: u8, hub: &Path, base: &Base) -> Result<()> {
        let (sandbox, name, address) = (&self.plane.sandbox, format!("node-{number}"), format!("10.77.0.1{number}"));
        let (own, holder) = network(sandbox, &format!("{name}-network"))?;
        let pid = holder.pid().context("the network is gone")?;
        ip(
            hub,
            &format!(
                "link add {name} type veth peer name eth0 netns {pid}\nlink set {name} master lab up\nroute add 10.78.{number}.0/24 via {address}\n"
            ),
        )?;
        ip(&own, &format!("address add {address}/24 dev eth0\nlink set eth0 up\nroute add default via {HUB}\n"))?;

        let (dir, host) = (sandbox.subdir(&format!("nodes/{name}"))?, &self.registry.host);
        let write = |file: &str, text: String| sandbox.write(&format!("nodes/{name}/{file}"), text);
        let cri = "plugins.\"io.containerd.grpc.v1.cri\"";
        let containerd = format!(
            "version = 2\n[{cri}]\nsandbox_image = \"{host}/pause\"\nrestrict_oom_score_adj = true\ndisable_hugetlb_controller = true\n\
             [{cri}.cni]\nbin_dir = \"/usr/lib/cni\"\nconf_dir = {:?}\n[{cri}.registry]\nconfig_path = {:?}\n[plugins.\"io.containerd.internal.v1.opt\"]\npath = \"/run/opt\"\n",
            dir.join("cni"),
            dir.join("hosts")
        );
        write("containerd.toml", containerd)?;
        write(
            &format!("hosts/{host}/hosts.toml"),
            format!("server = \"http://{host}\"\n[host.\"http://{host}\"]\ncapabilities = [\"pull\", \"resolve\"]\n"),
        )?;
        let addresses =
            json!({"type": "host-local", "subnet": format!("10.78.{number}.0/24"), "routes": [{"dst": "0.0.0.0/0"}]});
        write(
            "cni/lab.conf",
            json!({"cniVersion": "1.0.0", "name": "lab", "type": "bridge", "isGateway": true, "ipam": addresses})
                .to_string(),
        )?;
        let settings = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"x509": {"clientCAFile": self.plane.authority.0.certificate}},
            "cgroupDriver": "cgroupfs",
            "failSwapOn": false,
            "failCgroupV1": false,
            "makeIPTablesUtilChains": false,
            "resolvConf": "",
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "100Mi"},
            "volumePluginDir": "/var/lib/volume-plugins",
        });
        write("kubelet.json", settings.to_string())?;
        write("address", address)?;
        let identity = self.plane.authority.issue(&name, &format!("/O=system:nodes/CN=system:node:{name}"), "")?;
        fs::copy(self.plane.certificate_kubeconfig(&name, &identity)?, dir.join("kubeconfig"))?;
        for program in ["ostree", "systemctl"] {
            let script = format!(
                "#!/bin/bash\n{}={dir:?} {}=/usr/bin exec -a {program} {:?} \"$@\"\n",
                stand_in::NODE,
                tools::REAL_PATH,
                tools::sibling("stand-in")?
            );
            fs::set_permissions(write(&format!("sbin/{program}"), script)?, fs::Permissions::from_mode(0o755))?;
        }
        let mut node = inside(&own, tools::repository().join("e2e/templates/node.sh"));
        node.arg(&dir);
        let machine = Arc::new(Machine::start(&self.plane, &kubelet::node(&name), &base.tree, Some(node))?);
        keep(&machine, Machine::tend);
        self.machines.push(machine);
        self.helpers.push(holder);
        Ok(())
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
        let (packages, mut server) = (format!("{HUB}:{}", sandbox.port()?), sandbox.command("busybox"));
        server.args(["httpd", "-f", "-p", &packages, "-h"]).arg(trees.join("repository"));
        self.helpers.push(sandbox.spawn("packages", server)?);
        api.create("namespaces", &json!({"metadata": {"name": "laminate"}}))?;
        api.create("configmaps", &json!({"metadata": {"name": "repositories"}, "data": {"lab.repo": format!("[lab]\nbaseurl=http://{packages}\ngpgcheck=0\n")}}))?;
        let settings =
            sandbox.write("settings.json", json!({"builds": {"repositoriesConfigMap": "repositories"}}).to_string())?;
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
        install.args(["--builder-image", &registry.reference("builder")]).run()?;
        // The host that each daemon is given is its lab node, and not this machine.
        let nodes = sandbox.dir().join("nodes").display().to_string();
        let change = |path: &str, value: Value| json!({"op": "replace", "path": format!("/spec/template/spec/{path}"), "value": value});
        let patch = json!([
            change("volumes/0/hostPath/path", json!(nodes)),
            change("containers/0/volumeMounts/0/mountPath", json!(nodes)),
            change("containers/0/args/4", json!(format!("{nodes}/$(NODE_NAME)/root"))),
        ]);
        self.plane
            .kubectl(&["patch", "daemonset", "laminate-daemon", "--type=json", "-p", &patch.to_string()])
            .run()?;
        api.create("machineconfigpools", &objects::pool("worker")).map(drop)
    }

    fn story(&self, say: &dyn Fn(&str)) -> Result<()> {
        let (api, watch) = (&self.plane.api, NodeWatch::start(&self.plane.api));
        let settle = || self.laminate(&["status", "worker", "--wait", "--timeout", "10m"])?.run();
        let all_have = |path: &str, text: &str| {
            crate::require(
                self.machines.iter().all(|node| node.text(path).as_deref() == Some(text)),
                &format!("{path} is wrong"),
            )
        };
        let oc = |args: &[&str]| self.plane.command("oc", args);
        let edit = |text: &str| api.patch("buildconfigs", CUSTOM, &json!({"spec": {"source": {"dockerfile": text}}}));
        let expect = |kind: &str, words: &str| {
            wait_until(words, || {
                Ok(crate::condition(&api.get("layeredpools", "worker")?, kind)["message"].to_string().contains(words))
            })
        };

        api.apply("machineconfigs", &files_config("50-a", "worker", &[("/etc/a", "1")]))?;
        let spec = json!({"settle": "0s", "packages": ["greeting"], "disruption": {"files": [{"path": "/etc/a", "actions": [{"type": "None"}]}]}});
        api.create("layeredpools", &json!({"apiVersion": "laminate.dev/v1alpha1", "kind": "LayeredPool", "metadata": {"name": "worker"}, "spec": spec}))?;
        api.patch("machineconfigpools", "worker", &json!({"spec": {"paused": true}}))?;
        self.laminate(&["enable", "worker"])?.run()?;
        expect("InProgress", "is Running")?;
        self.kill_leader()?;
        expect("InProgress", "paused")?;
        ensure!(
            api.list("builds")?.len() == 1 && self.laminate(&["logs", "worker"])?.run()?.contains("greeting"),
            "the build was not adopted"
        );
        say("A Job installed an RPM with dnf, and a new leader adopted that build.");

        edit("RUN echo about to fail && false")?;
        expect("ImageBuildDegraded", "about to fail")?;
        for (what, text) in [
            ("cold", "RUN sleep 5 && echo one >/usr/share/custom"),
            ("cached", "RUN sleep 5 && echo one >/usr/share/custom\nLABEL a=b"),
        ] {
            let (started, revision) =
                (Instant::now(), api.get("layeredpools", "worker")?["status"]["revision"].clone());
            edit(text)?;
            wait_until("the build", || Ok(api.get("layeredpools", "worker")?["status"]["revision"] != revision))?;
            say(&format!(
                "A {what} custom build, with a step of 5 s, made a revision in {:.1} s.",
                started.elapsed().as_secs_f64()
            ));
        }
        ensure!(self.laminate(&["logs", "worker"])?.run()?.contains("Using cache"), "the layer cache was not used");
        wait_for("oc", || oc(&["get", "bc"]).run())?;
        ensure!(oc(&["start-build", CUSTOM, "--follow", "--wait"]).run()?.contains("STEP"));
        say("oc start-build ran a Job, through the aggregated server's pod.");

        api.patch("machineconfigpools", "worker", &json!({"spec": {"paused": false}}))?;
        wait_until("a node's turn", || Ok(!watch.seen().ever_cordoned.is_empty()))?;
        self.kill_leader()?;
        settle()?;
        all_have("/usr/share/packaged", "packaged\n").and(all_have("/usr/share/custom", "one\n"))?;
        ensure!(
            watch.seen().most_cordoned == 1
                && api.list("nodes")?.iter().all(|node| node["spec"]["unschedulable"].is_null())
        );
        say("The leader was killed in mid-rollout, and both nodes run the image.");

        api.apply("machineconfigs", &files_config("50-a", "worker", &[("/etc/a", "2")]))?;
        settle().and_then(|_| all_have("/etc/a", "2"))?;
        ensure!(self.machines.iter().all(|node| node.boots() == 2) && api.list("jobs")?.is_empty());
        say("An edit reached both nodes live.");
        say(&wait_for("a clean bill", || self.laminate(&["doctor"])?.run())?);
        Ok(())
    }

    fn kill_leader(&self) -> Result<()> {
        self.plane
            .kubectl(&["delete", "pods", "-l", "app.kubernetes.io/component=controller", "--force", "--grace-period=0"])
            .run()
            .map(drop)
    }
}
