//! What a container build installs reaches nodes, and the build runs where the pool's nodes can run it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use laminate_e2e::{Lab, Layer, Options, Run, base, kubelet, tools, wait_for};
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

fn dockerfile(version: &str) -> String {
    format!(
        "RUN mkdir -p /opt/cni/bin /var/lib/agent /var/log/agent \
         && for file in /opt/cni/bin/bridge /usr/local/bin/agent /var/lib/agent/state; do echo {version} >$file; done \
         && echo 'agent:x:870:870:The \"agent\":/var/lib/agent:/bin/sh' >>/etc/passwd && echo agent:x:870:core >>/etc/group \
         && chown -R agent:agent /var/lib/agent && echo log >/var/log/agent/build.log \
         && echo '10.0.0.1 a' >>/etc/hosts && echo 'search a' >>/etc/resolv.conf && echo a >/stray"
    )
}

#[test]
fn a_builds_files_and_users_arrive_and_what_cannot_is_named() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let build = |text: &str| lab.set_dockerfile(text).and_then(|()| lab.settle("worker"));
    let texts = || {
        [
            "/opt/cni/bin/bridge",
            "/usr/local/bin/agent",
            "/var/lib/agent/state",
        ]
        .map(|path| node.text(path).unwrap_or_default())
    };
    fs::write(
        node.path("/etc/passwd"),
        node.text("/etc/passwd").unwrap() + "local:x:1001:1001::/:/bin/sh\n",
    )?;
    lab.take_over(json!({}))?;

    build(&dockerfile("v1"))?;
    assert_eq!(texts(), ["v1\n"; 3]);
    assert_eq!(node.path("/var/lib/agent").metadata()?.uid(), 870);
    assert!(
        node.path("/var/log/agent").is_dir() && node.text("/var/log/agent/build.log").is_none()
    );
    assert_eq!(node.text("/etc/hosts").unwrap(), "10.0.0.1 a\n");
    let warnings = lab.expect("ConfigWarnings", "/stray")?;
    assert!(
        warnings.contains("names /etc/resolv.conf") && !warnings.contains("/etc/hosts"),
        "{warnings}"
    );

    // The node has kept its own /etc/passwd. A real one runs this as it boots.
    assert!(!node.text("/etc/passwd").unwrap().contains("agent"));
    tools::command("systemd-sysusers")
        .arg("--root")
        .arg(node.root.canonicalize()?)
        .run()?;
    assert_has(
        &node.text("/etc/passwd").unwrap(),
        "agent:x:870:870:The \"agent\":/var/lib/agent:/bin/sh",
    );
    assert_has(&node.text("/etc/group").unwrap(), "agent:x:870:core");

    // Neither a network plugin nor the service itself causes drift.
    for path in [
        "/opt/cni/bin/bridge",
        "/opt/cni/bin/plugin",
        "/var/lib/agent/state",
    ] {
        fs::write(node.path(path), "own")?;
    }
    roll_out(
        &lab,
        &ignition(
            "50-a",
            json!({"passwd": {"users": [{"name": "agent", "sshAuthorizedKeys": ["k"]}]}}),
        ),
    )?;
    assert_eq!(texts(), ["own", "v1\n", "own"]);
    lab.api.delete("machineconfigs", "50-a")?;

    build(&dockerfile("v2"))?;
    assert_eq!(texts(), ["v2\n", "v2\n", "own"]);
    lab.expect(
        "ConfigWarnings",
        "Node node-1: it keeps its own /var/lib/agent/state",
    )?;

    build("")?;
    assert_eq!(texts(), ["", "", "own"]);
    assert!(node.text("/opt/cni/bin/plugin").is_some() && !node.path("/var/log/agent").exists());
    Ok(())
}

#[test]
fn a_base_without_a_kernel_is_refused_before_any_node_is_told() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    lab.take_over(json!({}))?;
    let whiteout = Layer::default().file("/usr/lib/modules/.wh.6.12.0-lab", 0o644, "");
    let base = lab.registry.push_layer(
        &lab.base.pinned,
        &whiteout,
        &lab.registry.reference("os/bare:1"),
    )?;

    assert_has(
        &lab.laminate(&["plan", "worker", "--base", &base])
            .refusal()?,
        "no kernel",
    );
    lab.configure(json!({"baseImage": base}))?;

    lab.expect("RenderDegraded", "no kernel")?;
    assert_eq!(lab.history()?.len(), 1);
    Ok(())
}

/// The lab's base, as an index for this machine's architecture and two more.
fn push_index(lab: &Lab) -> Result<String> {
    let index = lab.registry.reference("os/many:1");
    let mut append = lab.registry.crane(&[
        "index",
        "append",
        "--tag",
        &index,
        "--manifest",
        &lab.base.pinned,
    ]);

    for architecture in ["ppc64le", "s390x"] {
        let tag = lab.registry.reference(&format!("os/many:{architecture}"));
        let platform = format!("linux/{architecture}");
        lab.registry
            .crane(&[
                "mutate",
                &lab.base.pinned,
                "--set-platform",
                &platform,
                "--tag",
                &tag,
            ])
            .run()?;
        append.args(["--manifest", &tag]);
    }

    append.run().map(|_| index)
}

fn join(lab: &Lab, name: &str, architecture: &str) -> Result<()> {
    let mut node = kubelet::node(name);
    node["metadata"]["labels"]["kubernetes.io/arch"] = json!(architecture);

    lab.api.create("nodes", &node).map(drop)
}

fn own_architecture() -> String {
    base::platform().replace("linux/", "")
}

#[test]
fn builds_follow_the_pools_architectures_and_a_node_that_leaves_starts_none() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    let own = own_architecture();
    let built = |count: usize| {
        wait_for("the revision", || {
            let history = lab.history()?;
            anyhow::ensure!(
                history.len() == count && history[0]["image"].to_string().contains("-custom@")
            );
            let index = lab
                .registry
                .crane(&["manifest", history[0]["image"].as_str().unwrap()])
                .json()?;
            let platforms = index["manifests"].as_array().into_iter().flatten();
            Ok(platforms
                .map(|entry| entry["platform"]["architecture"].clone())
                .collect::<Vec<Value>>())
        })
    };
    let architectures = || {
        anyhow::Ok(
            lab.api
                .list("builds")?
                .iter()
                .map(|build| laminate_e2e::annotation(build, "laminate.dev/architectures"))
                .collect::<Vec<_>>(),
        )
    };
    lab.take_over(json!({"baseImage": push_index(&lab)?}))?;

    join(&lab, "node-1", &own)?;
    lab.expect("InProgress", "0 of 1")?;
    lab.set_dockerfile("COPY --from=configs /etc/chrony.conf /usr/share/a")?;
    built(2)?;
    assert_eq!(architectures()?, [own.as_str()]);

    join(&lab, "node-2", "s390x")?;
    assert_eq!(built(3)?, [own.as_str(), "s390x"]);

    lab.api.delete("nodes", "node-2")?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    assert_eq!(built(4)?, [own.as_str(), "s390x"]);
    assert_eq!(architectures()?.len(), 2);
    Ok(())
}

/// CRI-O cannot be installed here, so the real buildah runs under its list of capabilities.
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
        lab.api
            .list("jobs")?
            .pop()
            .ok_or(anyhow::anyhow!("there is none"))
    })?;

    let can_run_with = |added: &[Value]| {
        let granted = CRI_O_CAPABILITIES
            .into_iter()
            .chain(added.iter().filter_map(Value::as_str));
        let granted: Vec<String> = granted
            .map(|name| format!("+{}", name.to_lowercase()))
            .collect();
        let mut buildah = lab.sandbox.command("setpriv");
        buildah
            .arg(format!("--bounding-set=-all,{}", granted.join(",")))
            .args(["--inh-caps=-all", "buildah"]);
        buildah
            .arg("--root")
            .arg(lab.sandbox.dir().join("storage"))
            .arg("--runroot")
            .arg(lab.sandbox.dir().join("run"));
        buildah
            .args(["--storage-driver=vfs", "from", "scratch"])
            .run()
    };

    assert!(can_run_with(&[]).is_err());
    for containers in ["initContainers", "containers"] {
        let added = &job["spec"]["template"]["spec"][containers][0]["securityContext"]["capabilities"]
            ["add"];
        can_run_with(added.as_array().unwrap())?;
    }
    Ok(())
}
