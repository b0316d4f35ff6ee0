//! What a container build installs reaches nodes, and the build runs where the pool's nodes can
//! run it. How builds are started and steered is in `builds`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use laminate_e2e::node::Machine;
use laminate_e2e::{Lab, Layer, Options, Run, annotation, base, kubelet, tools, wait_for};
use serde_json::{Value, json};

use crate::{assert_has, ignition, roll_out};

/// What CRI-O grants a container that asks for nothing.
const CRI_O_CAPABILITIES: [&str; 9] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FSETID",
    "FOWNER",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "NET_BIND_SERVICE",
    "KILL",
];

#[test]
fn a_builds_files_and_users_arrive_and_what_cannot_is_named() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let users = node.text("/etc/passwd").unwrap() + "local:x:1001:1001::/:/bin/sh\n";
    fs::write(node.path("/etc/passwd"), users)?;
    lab.take_over(json!({}))?;

    the_files_arrive_or_are_named(&lab, node)?;
    the_user_arrives_through_sysusers(node)?;
    the_nodes_own_writes_are_not_drift(&lab, node)?;
    a_new_version_spares_the_nodes_state(&lab, node)?;
    an_empty_dockerfile_removes_only_what_was_built(&lab, node)
}

/// Does what a package's installation might.
fn agent_dockerfile(version: &str) -> String {
    format!(
        "RUN mkdir -p /opt/cni/bin /var/lib/agent /var/log/agent \
         && for file in /opt/cni/bin/bridge /usr/local/bin/agent /var/lib/agent/state; \
         do echo {version} >$file; done \
         && echo 'agent:x:870:870:The \"agent\":/var/lib/agent:/bin/sh' >>/etc/passwd \
         && echo agent:x:870:core >>/etc/group \
         && chown -R agent:agent /var/lib/agent && echo log >/var/log/agent/build.log \
         && echo '10.0.0.1 a' >>/etc/hosts && echo 'search a' >>/etc/resolv.conf && echo a >/stray"
    )
}

/// The contents of the agent's network plugin, program and state. An absent file reads as empty.
fn agent_files(node: &Machine) -> [String; 3] {
    let paths = [
        "/opt/cni/bin/bridge",
        "/usr/local/bin/agent",
        "/var/lib/agent/state",
    ];
    paths.map(|path| node.text(path).unwrap_or_default())
}

fn build(lab: &Lab, dockerfile: &str) -> Result<()> {
    lab.set_dockerfile(dockerfile)?;
    lab.settle("worker")
}

fn the_files_arrive_or_are_named(lab: &Lab, node: &Machine) -> Result<()> {
    build(lab, &agent_dockerfile("v1"))?;

    assert_eq!(agent_files(node), ["v1\n"; 3]);
    assert_eq!(node.path("/var/lib/agent").metadata()?.uid(), 870);
    assert!(node.path("/var/log/agent").is_dir());
    assert!(node.text("/var/log/agent/build.log").is_none());
    assert_eq!(node.text("/etc/hosts").unwrap(), "10.0.0.1 a\n");

    let warnings = lab.expect("ConfigWarnings", "/stray")?;
    assert_has(&warnings, "names /etc/resolv.conf");
    assert!(!warnings.contains("/etc/hosts"), "{warnings}");
    Ok(())
}

fn the_user_arrives_through_sysusers(node: &Machine) -> Result<()> {
    // The node has kept its own /etc/passwd.
    assert!(!node.text("/etc/passwd").unwrap().contains("agent"));

    // A real node runs this as it boots.
    tools::command("systemd-sysusers")
        .arg("--root")
        .arg(node.root.canonicalize()?)
        .run()?;

    let user = "agent:x:870:870:The \"agent\":/var/lib/agent:/bin/sh";
    assert_has(&node.text("/etc/passwd").unwrap(), user);
    assert_has(&node.text("/etc/group").unwrap(), "agent:x:870:core");
    Ok(())
}

/// They stand for what a network plugin, or the agent itself, writes.
fn the_nodes_own_writes_are_not_drift(lab: &Lab, node: &Machine) -> Result<()> {
    for path in [
        "/opt/cni/bin/bridge",
        "/opt/cni/bin/plugin",
        "/var/lib/agent/state",
    ] {
        fs::write(node.path(path), "own")?;
    }

    let user = json!({"name": "agent", "sshAuthorizedKeys": ["k"]});
    roll_out(lab, &ignition("50-a", json!({"passwd": {"users": [user]}})))?;

    assert_eq!(agent_files(node), ["own", "v1\n", "own"]);
    lab.api.delete("machineconfigs", "50-a")
}

fn a_new_version_spares_the_nodes_state(lab: &Lab, node: &Machine) -> Result<()> {
    build(lab, &agent_dockerfile("v2"))?;

    assert_eq!(agent_files(node), ["v2\n", "v2\n", "own"]);
    let words = "Node node-1: it keeps its own /var/lib/agent/state";
    lab.expect("ConfigWarnings", words)?;
    Ok(())
}

fn an_empty_dockerfile_removes_only_what_was_built(lab: &Lab, node: &Machine) -> Result<()> {
    build(lab, "")?;

    assert_eq!(agent_files(node), ["", "", "own"]);
    assert!(node.text("/opt/cni/bin/plugin").is_some());
    assert!(!node.path("/var/log/agent").exists());
    Ok(())
}

#[test]
fn a_base_without_a_kernel_is_refused_before_any_node_is_told() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    lab.take_over(json!({}))?;
    let whiteout = Layer::default().file("/usr/lib/modules/.wh.6.12.0-lab", 0o644, "");
    let tag = lab.registry.reference("os/bare:1");
    let base = lab.registry.push_layer(&lab.base.pinned, &whiteout, &tag)?;

    let mut plan = lab.laminate(&["plan", "worker", "--base", &base]);
    assert_has(&plan.refusal()?, "no kernel");

    lab.configure(json!({"baseImage": base}))?;
    lab.expect("RenderDegraded", "no kernel")?;
    assert_eq!(lab.history()?.len(), 1);
    Ok(())
}

#[test]
fn builds_follow_the_pools_architectures_and_a_node_that_leaves_starts_none() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    let own = base::platform().replace("linux/", "");
    let both = [own.as_str(), "s390x"];
    lab.take_over(json!({"baseImage": push_index(&lab)?}))?;

    create_node(&lab, "node-1", &own)?;
    lab.expect("InProgress", "0 of 1")?;
    lab.set_dockerfile("COPY --from=configs /etc/chrony.conf /usr/share/a")?;
    wait_for_built_revision(&lab, 2)?;
    assert_eq!(architectures_of_each_build(&lab)?, [own.as_str()]);

    create_node(&lab, "node-2", "s390x")?;
    assert_eq!(wait_for_built_revision(&lab, 3)?, both);

    lab.api.delete("nodes", "node-2")?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    assert_eq!(wait_for_built_revision(&lab, 4)?, both);
    assert_eq!(architectures_of_each_build(&lab)?.len(), 2);
    Ok(())
}

/// The lab's base, as an index for this machine's architecture and two more.
fn push_index(lab: &Lab) -> Result<String> {
    let registry = &lab.registry;
    let base = &lab.base.pinned;
    let index = registry.reference("os/many:1");
    let mut append = registry.crane(&["index", "append", "--tag", &index, "--manifest", base]);

    for architecture in ["ppc64le", "s390x"] {
        let tag = registry.reference(&format!("os/many:{architecture}"));
        let platform = format!("linux/{architecture}");
        registry
            .crane(&["mutate", base, "--set-platform", &platform, "--tag", &tag])
            .run()?;
        append.args(["--manifest", &tag]);
    }

    append.run()?;
    Ok(index)
}

/// A Node with no machine behind it.
fn create_node(lab: &Lab, name: &str, architecture: &str) -> Result<()> {
    let mut node = kubelet::node(name);
    node["metadata"]["labels"]["kubernetes.io/arch"] = json!(architecture);

    lab.api.create("nodes", &node)?;
    Ok(())
}

/// Waits until this revision is the newest and comes of the custom build. Returns the
/// architectures of its image.
fn wait_for_built_revision(lab: &Lab, revision: usize) -> Result<Vec<Value>> {
    wait_for("the revision", || {
        let history = lab.history()?;
        ensure!(history.len() == revision);
        let image = &history[0]["image"];
        ensure!(image.to_string().contains("-custom@"));

        let image = image.as_str().unwrap();
        let index = lab.registry.crane(&["manifest", image]).json()?;
        let manifests = index["manifests"].as_array().into_iter().flatten();
        let architectures = manifests.map(|entry| entry["platform"]["architecture"].clone());
        Ok(architectures.collect())
    })
}

fn architectures_of_each_build(lab: &Lab) -> Result<Vec<String>> {
    let builds = lab.api.list("builds")?;
    let architectures = builds
        .iter()
        .map(|build| annotation(build, "laminate.dev/architectures"));
    Ok(architectures.collect())
}

/// The lab has no CRI-O, so the real buildah runs under its list of capabilities.
#[test]
fn a_build_job_asks_for_what_buildah_needs_on_cri_o() -> Result<()> {
    let lab = Lab::start(Options {
        nodes: 0,
        settings: json!({"builds": {"runner": "Job"}}),
        ..Options::default()
    })?;
    lab.take_over(json!({}))?;

    lab.set_dockerfile("RUN true")?;
    let job = wait_for("the Job", || {
        lab.api.list("jobs")?.pop().context("there is none")
    })?;

    assert!(run_buildah_as_on_cri_o(&lab, &[]).is_err());
    let pod = &job["spec"]["template"]["spec"];
    for containers in ["initContainers", "containers"] {
        let added = &pod[containers][0]["securityContext"]["capabilities"]["add"];
        run_buildah_as_on_cri_o(&lab, added.as_array().unwrap())?;
    }
    Ok(())
}

fn run_buildah_as_on_cri_o(lab: &Lab, added_capabilities: &[Value]) -> Result<String> {
    let added = added_capabilities.iter().filter_map(Value::as_str);
    let granted: Vec<String> = CRI_O_CAPABILITIES
        .into_iter()
        .chain(added)
        .map(|name| format!("+{}", name.to_lowercase()))
        .collect();

    let mut command = lab.sandbox.command("setpriv");
    command.arg(format!("--bounding-set=-all,{}", granted.join(",")));
    command.args(["--inh-caps=-all", "buildah"]);
    command.arg("--root").arg(lab.sandbox.dir().join("storage"));
    command.arg("--runroot").arg(lab.sandbox.dir().join("run"));
    command.args(["--storage-driver=vfs", "from", "scratch"]);
    command.run()
}
