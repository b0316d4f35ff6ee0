use anyhow::Result;
use laminate_e2e::{Lab, Layer, Options, Run, holds, wait_until};
use serde_json::json;

use crate::{assert_has, live};

const CUSTOM: &str = "worker-build-mco-content-custom";

#[test]
fn oc_drives_builds_through_the_aggregated_server() -> Result<()> {
    let lab = Lab::start(Options {
        nodes: 1,
        oc_api: true,
        ..Options::default()
    })?;
    let (node, oc) = (&lab.nodes()[0], |args: &[&str]| {
        lab.oc(&[args, &["-n", "laminate"]].concat())
    });
    lab.write_files(
        "50-a",
        &[("/etc/a", "1"), ("/etc/yum.repos.d/a.repo", "seen")],
    )?;
    lab.take_over(live(&["/etc/a"]))?;
    let good = lab.annotation("node-1", "mco/desiredImage")?;
    let patch = |text: &str| {
        oc(&[
            "patch",
            "bc",
            CUSTOM,
            "-p",
            &json!({"spec": {"source": {"dockerfile": text}}}).to_string(),
        ])
        .run()
    };

    patch("RUN echo about to fail && false")?;
    assert_has(
        &lab.expect("ImageBuildDegraded", "DockerBuildFailed")?,
        "about to fail",
    );
    assert!(
        holds(
            &lab.api.get("machineconfigpools", "worker")?,
            "ImageBuildDegraded"
        ) && lab.annotation("node-1", "mco/desiredImage")? == good
    );
    assert_has(
        &oc(&["logs", &format!("bc/{CUSTOM}")]).run()?,
        "about to fail",
    );
    oc(&["start-build", CUSTOM, "--wait"]).refusal()?;

    let working = "FROM configs AS tool\nARG WORD=plain\nRUN test ! -e /etc/a && echo $WORD $(cat /etc/yum.repos.d/a.repo) > /word\nFROM configs\nCOPY --from=tool /word /usr/share/word\n";
    patch(working)?;
    assert_has(
        &oc(&["start-build", CUSTOM, "--follow", "--wait"]).run()?,
        "COPY --from=tool",
    );
    lab.settle("worker")?;
    let newest = lab.history()?.remove(0);
    assert_eq!(node.text("/usr/share/word").unwrap(), "plain seen\n");
    assert_eq!(
        lab.registry
            .crane(&["config", &lab.annotation("node-1", "mco/currentImage")?])
            .json()?["config"]["Labels"]["machineconfig"],
        newest["renderedConfig"]
    );

    // The same files again disturb nothing, and a file-only edit starts no build.
    lab.laminate(&["rebuild", "worker", "--follow", "--wait"])
        .run()?;
    assert_eq!(lab.history()?[0], newest);
    let last_version = || {
        anyhow::Ok(
            lab.api.get("buildconfigs", CUSTOM)?["status"]["lastVersion"]
                .as_u64()
                .unwrap(),
        )
    };
    let (version, boots) = (last_version()?, node.boots());
    lab.write_files(
        "50-a",
        &[("/etc/a", "2"), ("/etc/yum.repos.d/a.repo", "seen")],
    )?;
    lab.settle("worker")?;
    assert_eq!((last_version()?, node.boots()), (version, boots));

    let started = oc(&[
        "start-build",
        CUSTOM,
        "--build-arg",
        "WORD=argued",
        "--no-cache",
        "--wait",
        "-o",
        "name",
    ])
    .run()?;
    lab.settle("worker")?;
    assert_eq!(
        (
            node.text("/usr/share/word").unwrap(),
            &lab.history()?[0]["trigger"]
        ),
        ("argued seen\n".into(), &json!("Retrigger"))
    );
    oc(&[
        "start-build",
        "--from-build",
        started.rsplit('/').next().unwrap(),
        "--wait",
    ])
    .run()?;
    oc(&[
        "start-build",
        "worker-build-mco-content",
        "--follow",
        "--wait",
    ])
    .run()?;

    let running = || {
        let name = format!("{CUSTOM}-{}", last_version()?);
        anyhow::ensure!(lab.api.get("builds", &name)?["status"]["phase"] == "Running");
        Ok(name)
    };
    patch("RUN sleep 600")?;
    let superseded = laminate_e2e::wait_for("a build", running)?;
    patch("RUN sleep 601")?;
    wait_until("its cancellation", || {
        Ok(lab.api.get("builds", &superseded)?["status"]["phase"] == "Cancelled")
    })?;
    let adopted = laminate_e2e::wait_for("the next build", running)?;
    lab.controller.restart()?;
    oc(&["cancel-build", &adopted]).run()?;
    lab.expect(
        "ImageBuildDegraded",
        &format!("{adopted} ended as Cancelled"),
    )?;
    let version = last_version()?;
    patch(working)?;
    lab.settle("worker")?;
    assert!(last_version()? == version && lab.api.list("builds")?.len() <= 6);

    assert_has(&oc(&["describe", "is", "worker-mco-content"]).run()?, &good);
    assert_has(
        &oc(&["get", "is,istag,bc,builds"]).run()?,
        "worker-rendered-config:latest",
    );
    for described in [
        "istag/worker-base:latest",
        &format!("bc/{CUSTOM}"),
        &format!("build/{adopted}"),
    ] {
        oc(&["describe", described]).run()?;
    }
    oc(&["edit", "is", "coreos"])
        .env("KUBE_EDITOR", "sed -i s/Source/Local/")
        .run()?;
    assert_eq!(
        lab.api.get("imagestreams", "coreos")?["spec"]["tags"][0]["from"]["name"],
        lab.base.reference
    );
    oc(&[
        "tag",
        "worker-mco-content:latest",
        "worker-mco-content-external:latest",
    ])
    .run()?;
    lab.settle("worker")?;
    assert_eq!(lab.annotation("node-1", "mco/currentImage")?, good);
    oc(&["tag", "-d", "worker-mco-content-external:latest"]).run()?;
    lab.settle("worker")?;
    assert_eq!(node.text("/usr/share/word").unwrap(), "argued seen\n");

    oc(&[
        "create",
        "role",
        "reader",
        "--verb=get,list",
        "--resource=buildconfigs.build.openshift.io",
    ])
    .run()?;
    oc(&[
        "create",
        "rolebinding",
        "reader",
        "--role=reader",
        "--user=reader",
    ])
    .run()?;
    laminate_e2e::wait_for("the role", || oc(&["get", "bc", "--as=reader"]).run())?;
    assert_has(
        &oc(&["start-build", CUSTOM, "--as=reader"]).refusal()?,
        "buildconfigs/instantiate",
    );
    let port = &lab.api.get("apiservices", "v1.build.openshift.io")?["spec"]["service"]["port"];
    let mut direct = lab.plane.kubectl(&[
        "get",
        "--raw",
        "/apis/build.openshift.io/v1/builds",
        "--kubeconfig=/dev/null",
        "--token=none",
        "--insecure-skip-tls-verify",
    ]);
    assert_has(
        &direct
            .arg(format!("--server=https://127.0.0.1:{port}"))
            .refusal()?,
        "only through kube-apiserver",
    );
    lab.plane.kubectl(&["create", "namespace", "other"]).run()?;
    lab.plane
        .kubectl(&["delete", "namespace", "other", "--timeout=150s"])
        .run()
        .map(drop)
}

#[test]
fn bases_streams_and_packages_take_effect() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.take_over(json!({"baseUpdates": "Manual"}))?;
    let marked = |mark: &str, tag: &str| {
        lab.registry.push_layer(
            &lab.base.pinned,
            &Layer::default().file("/usr/share/mark", 0o644, mark),
            tag,
        )
    };
    let has_mark = |mark: &str| {
        lab.settle("worker")
            .map(|()| assert_eq!(node.text("/usr/share/mark").unwrap_or_default(), mark))
    };

    let moved = marked("moved", &lab.base.reference)?;
    wait_until("the base to wait", || {
        Ok(lab.api.get("layeredpools", "worker")?["status"]["waitingBase"] == moved)
    })?;
    has_mark("")?;
    lab.laminate(&["approve", "worker"]).run()?;
    has_mark("moved")?;
    assert_has(
        &lab.laminate(&["diff", "worker"]).run()?,
        &format!("+{moved}"),
    );
    let own = lab.registry.reference("os/own:1");
    marked("own", &own)?;
    assert_eq!(
        lab.laminate(&["plan", "worker", "--base", &own, "-o", "json"])
            .json()?[0]["nodes"]["reboot"],
        1
    );
    lab.configure(json!({"baseImage": own}))?;
    has_mark("own")?;

    let external = json!({"name": "latest", "from": {"kind": "DockerImage", "name": marked("external", &lab.registry.reference("elsewhere:1"))?}});
    lab.api.patch(
        "imagestreams",
        "worker-mco-content-external",
        &json!({"spec": {"tags": [external]}}),
    )?;
    has_mark("external")?;
    assert!(
        node.text("/etc/a").is_none()
            && lab
                .expect("ConfigWarnings", "MachineConfigs are not applied")
                .is_ok()
    );
    lab.plane
        .kubectl(&[
            "label",
            "mcp",
            "worker",
            "machineconfiguration.openshift.io/selected-image-stream=worker-mco-content",
        ])
        .run()?;
    has_mark("own")?;

    // A build sees its inputs where the node will, and a fault in them makes one Build and not a stream.
    lab.plane
        .kubectl(&[
            "label",
            "mcp",
            "worker",
            "machineconfiguration.openshift.io/selected-image-stream-",
        ])
        .run()?;
    lab.api.patch(
        "imagestreams",
        "worker-mco-content-external",
        &json!({"spec": {"tags": []}, "status": {"tags": []}}),
    )?;
    let mut input = crate::file("/usr/local/bin/input", "input", 0o644);
    input["user"] = json!({"name": "nobody-at-all"});
    lab.api.apply(
        "machineconfigs",
        &crate::ignition("60-input", json!({"storage": {"files": [input]}})),
    )?;
    lab.configure(json!({"buildInputs": ["/usr/local/bin/input"]}))?;
    lab.set_dockerfile("RUN cat /usr/local/bin/input >/usr/share/mark")?;
    lab.expect("ImageBuildDegraded", "UnfitInput")?;
    lab.write_files("60-input", &[("/usr/local/bin/input", "input")])?;
    has_mark("input")?;
    assert_eq!(lab.api.list("builds")?.len(), 2);

    lab.configure(json!({"packages": ["tcpdump"]}))?;
    lab.expect(
        "ImageBuildDegraded",
        "cannot install tcpdump: the base has neither dnf nor rpm-ostree",
    )?;
    let volume = json!({"name": "a", "source": {"secret": {"secretName": "missing"}}, "mounts": [{"destinationPath": "/run/a"}]});
    lab.api.patch(
        "buildconfigs",
        "worker-build-mco-content",
        &json!({"spec": {"strategy": {"dockerStrategy": {"volumes": [volume]}}}}),
    )?;
    lab.expect(
        "ImageBuildDegraded",
        "Secret laminate/missing does not exist",
    )
    .map(drop)
}
