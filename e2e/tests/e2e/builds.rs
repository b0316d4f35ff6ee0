//! A pool's BuildConfigs and ImageStreams: driving them with `oc`, and what editing them does.
//! What the result of a build means for a node is in `built`.

use std::process::Command;

use anyhow::{Result, ensure};
use laminate_e2e::{Lab, Options, Run, holds, wait_for, wait_until};
use serde_json::json;

use crate::{assert_has, file, ignition, live, push_marked_base, settle_on_mark};

/// The BuildConfig that holds the user's Dockerfile.
const CUSTOM: &str = "worker-build-mco-content-custom";

/// The stream by which a user supplies the whole image.
const EXTERNAL: &str = "worker-mco-content-external";

/// It sees the repository file, and no other file of the MachineConfigs.
const WORKING_DOCKERFILE: &str = "\
FROM configs AS tool
ARG WORD=plain
RUN test ! -e /etc/a && echo $WORD $(cat /etc/yum.repos.d/a.repo) > /word
FROM configs
COPY --from=tool /word /usr/share/word
";

#[test]
fn oc_drives_builds_through_the_aggregated_server() -> Result<()> {
    let lab = Lab::start(Options {
        nodes: 1,
        oc_api: true,
        ..Options::default()
    })?;
    let files = [("/etc/a", "1"), ("/etc/yum.repos.d/a.repo", "seen")];
    lab.write_files("50-a", &files)?;
    lab.take_over(live(&["/etc/a"]))?;
    let first_image = lab.annotation("node-1", "mco/desiredImage")?;

    a_failed_build_is_reported_and_reaches_no_node(&lab, &first_image)?;
    a_working_build_reaches_the_node(&lab)?;
    a_file_edit_starts_no_build(&lab)?;
    start_build_takes_its_options(&lab)?;
    let cancelled_build = builds_are_cancelled_by_an_edit_or_by_oc(&lab)?;
    an_earlier_dockerfile_is_not_built_again(&lab)?;
    objects_are_listed_and_described(&lab, &first_image, &cancelled_build)?;
    streams_are_edited_and_tagged(&lab, &first_image)?;
    a_reader_cannot_start_a_build(&lab)?;
    a_direct_request_is_refused(&lab)?;
    namespaces_can_still_be_deleted(&lab)
}

fn oc(lab: &Lab, args: &[&str]) -> Command {
    lab.oc(&[args, &["-n", "laminate"]].concat())
}

fn patch_dockerfile(lab: &Lab, text: &str) -> Result<()> {
    let patch = json!({"spec": {"source": {"dockerfile": text}}});
    oc(lab, &["patch", "bc", CUSTOM, "-p", &patch.to_string()]).run()?;
    Ok(())
}

/// The number of the custom BuildConfig's newest Build.
fn last_version(lab: &Lab) -> Result<u64> {
    let config = lab.api.get("buildconfigs", CUSTOM)?;
    Ok(config["status"]["lastVersion"].as_u64().unwrap())
}

/// The name of the newest Build, which must be running.
fn running_build(lab: &Lab) -> Result<String> {
    let name = format!("{CUSTOM}-{}", last_version(lab)?);
    ensure!(lab.api.get("builds", &name)?["status"]["phase"] == "Running");
    Ok(name)
}

/// What `WORKING_DOCKERFILE` left on the node.
fn built_word(lab: &Lab) -> String {
    lab.nodes()[0].text("/usr/share/word").unwrap()
}

fn a_failed_build_is_reported_and_reaches_no_node(lab: &Lab, first_image: &str) -> Result<()> {
    patch_dockerfile(lab, "RUN echo about to fail && false")?;

    let message = lab.expect("ImageBuildDegraded", "DockerBuildFailed")?;
    assert_has(&message, "about to fail");
    let pool = lab.api.get("machineconfigpools", "worker")?;
    assert!(holds(&pool, "ImageBuildDegraded"));
    assert_eq!(lab.annotation("node-1", "mco/desiredImage")?, first_image);

    let log = oc(lab, &["logs", &format!("bc/{CUSTOM}")]).run()?;
    assert_has(&log, "about to fail");
    oc(lab, &["start-build", CUSTOM, "--wait"]).refusal()?;
    Ok(())
}

fn a_working_build_reaches_the_node(lab: &Lab) -> Result<()> {
    patch_dockerfile(lab, WORKING_DOCKERFILE)?;
    let log = oc(lab, &["start-build", CUSTOM, "--follow", "--wait"]).run()?;
    assert_has(&log, "COPY --from=tool");
    lab.settle("worker")?;

    let newest = lab.history()?.remove(0);
    assert_eq!(built_word(lab), "plain seen\n");
    let image = lab.annotation("node-1", "mco/currentImage")?;
    let image_config = lab.registry.crane(&["config", &image]).json()?;
    let labels = &image_config["config"]["Labels"];
    assert_eq!(labels["machineconfig"], newest["renderedConfig"]);

    // The same files again disturb nothing.
    lab.laminate(&["rebuild", "worker", "--follow", "--wait"])
        .run()?;
    assert_eq!(lab.history()?[0], newest);
    Ok(())
}

fn a_file_edit_starts_no_build(lab: &Lab) -> Result<()> {
    let node = &lab.nodes()[0];
    let version = last_version(lab)?;
    let boots = node.boots();

    let files = [("/etc/a", "2"), ("/etc/yum.repos.d/a.repo", "seen")];
    lab.write_files("50-a", &files)?;
    lab.settle("worker")?;

    assert_eq!(last_version(lab)?, version);
    assert_eq!(node.boots(), boots);
    Ok(())
}

fn start_build_takes_its_options(lab: &Lab) -> Result<()> {
    let with_argument = [
        "start-build",
        CUSTOM,
        "--build-arg",
        "WORD=argued",
        "--no-cache",
        "--wait",
        "-o",
        "name",
    ];
    let started = oc(lab, &with_argument).run()?;
    lab.settle("worker")?;
    assert_eq!(built_word(lab), "argued seen\n");
    assert_eq!(lab.history()?[0]["trigger"], "Retrigger");

    let build = started.rsplit('/').next().unwrap();
    oc(lab, &["start-build", "--from-build", build, "--wait"]).run()?;

    let content = "worker-build-mco-content";
    oc(lab, &["start-build", content, "--follow", "--wait"]).run()?;
    Ok(())
}

/// Returns the name of the Build that `oc` cancelled.
fn builds_are_cancelled_by_an_edit_or_by_oc(lab: &Lab) -> Result<String> {
    patch_dockerfile(lab, "RUN sleep 600")?;
    let superseded = wait_for("a build", || running_build(lab))?;

    patch_dockerfile(lab, "RUN sleep 601")?;
    wait_until("its cancellation", || {
        Ok(lab.api.get("builds", &superseded)?["status"]["phase"] == "Cancelled")
    })?;

    // A restarted controller adopts the Build that is running.
    let adopted = wait_for("the next build", || running_build(lab))?;
    lab.controller.restart()?;
    oc(lab, &["cancel-build", &adopted]).run()?;

    let words = format!("{adopted} ended as Cancelled");
    lab.expect("ImageBuildDegraded", &words)?;
    Ok(adopted)
}

fn an_earlier_dockerfile_is_not_built_again(lab: &Lab) -> Result<()> {
    let version = last_version(lab)?;

    patch_dockerfile(lab, WORKING_DOCKERFILE)?;
    lab.settle("worker")?;

    assert_eq!(last_version(lab)?, version);
    assert!(lab.api.list("builds")?.len() <= 6);
    Ok(())
}

fn objects_are_listed_and_described(lab: &Lab, first_image: &str, build: &str) -> Result<()> {
    let description = oc(lab, &["describe", "is", "worker-mco-content"]).run()?;
    assert_has(&description, first_image);

    let listing = oc(lab, &["get", "is,istag,bc,builds"]).run()?;
    assert_has(&listing, "worker-rendered-config:latest");

    for object in [
        "istag/worker-base:latest",
        &format!("bc/{CUSTOM}"),
        &format!("build/{build}"),
    ] {
        oc(lab, &["describe", object]).run()?;
    }
    Ok(())
}

fn streams_are_edited_and_tagged(lab: &Lab, first_image: &str) -> Result<()> {
    oc(lab, &["edit", "is", "coreos"])
        .env("KUBE_EDITOR", "sed -i s/Source/Local/")
        .run()?;
    let stream = lab.api.get("imagestreams", "coreos")?;
    let tag = &stream["spec"]["tags"][0];
    assert_eq!(tag["from"]["name"], lab.base.reference);

    let external_tag = "worker-mco-content-external:latest";
    oc(lab, &["tag", "worker-mco-content:latest", external_tag]).run()?;
    lab.settle("worker")?;
    assert_eq!(lab.annotation("node-1", "mco/currentImage")?, first_image);

    oc(lab, &["tag", "-d", external_tag]).run()?;
    lab.settle("worker")?;
    assert_eq!(built_word(lab), "argued seen\n");
    Ok(())
}

fn a_reader_cannot_start_a_build(lab: &Lab) -> Result<()> {
    let create_role = [
        "create",
        "role",
        "reader",
        "--verb=get,list",
        "--resource=buildconfigs.build.openshift.io",
    ];
    let create_binding = [
        "create",
        "rolebinding",
        "reader",
        "--role=reader",
        "--user=reader",
    ];
    oc(lab, &create_role).run()?;
    oc(lab, &create_binding).run()?;
    wait_for("the role", || oc(lab, &["get", "bc", "--as=reader"]).run())?;

    let refusal = oc(lab, &["start-build", CUSTOM, "--as=reader"]).refusal()?;

    assert_has(&refusal, "buildconfigs/instantiate");
    Ok(())
}

fn a_direct_request_is_refused(lab: &Lab) -> Result<()> {
    let api_service = lab.api.get("apiservices", "v1.build.openshift.io")?;
    let port = &api_service["spec"]["service"]["port"];
    let mut direct = lab.plane.kubectl(&[
        "get",
        "--raw",
        "/apis/build.openshift.io/v1/builds",
        "--kubeconfig=/dev/null",
        "--token=none",
        "--insecure-skip-tls-verify",
    ]);
    direct.arg(format!("--server=https://127.0.0.1:{port}"));

    assert_has(&direct.refusal()?, "only through kube-apiserver");
    Ok(())
}

/// A namespace goes only when every aggregated API has answered for its objects.
fn namespaces_can_still_be_deleted(lab: &Lab) -> Result<()> {
    lab.plane.kubectl(&["create", "namespace", "other"]).run()?;
    lab.plane
        .kubectl(&["delete", "namespace", "other", "--timeout=150s"])
        .run()?;
    Ok(())
}

#[test]
fn bases_streams_and_packages_take_effect() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.take_over(json!({"baseUpdates": "Manual"}))?;

    a_moved_base_waits_for_approval(&lab)?;
    a_pool_can_have_its_own_base(&lab)?;
    an_external_image_replaces_the_configs(&lab)?;
    a_label_selects_another_stream(&lab)?;
    withdraw_the_external_image(&lab)?;
    a_build_sees_its_inputs_where_the_node_will(&lab)?;
    an_edit_of_a_mounted_config_map_is_built(&lab)?;
    packages_need_a_package_manager(&lab)?;
    a_volume_needs_its_secret(&lab)
}

fn a_moved_base_waits_for_approval(lab: &Lab) -> Result<()> {
    let moved = push_marked_base(lab, "moved", &lab.base.reference)?;
    wait_until("the base to wait", || {
        Ok(lab.api.get("layeredpools", "worker")?["status"]["waitingBase"] == moved)
    })?;
    settle_on_mark(lab, "")?;

    lab.laminate(&["approve", "worker"]).run()?;

    settle_on_mark(lab, "moved")?;
    let diff = lab.laminate(&["diff", "worker"]).run()?;
    assert_has(&diff, &format!("+{moved}"));
    Ok(())
}

fn a_pool_can_have_its_own_base(lab: &Lab) -> Result<()> {
    let own = lab.registry.reference("os/own:1");
    push_marked_base(lab, "own", &own)?;

    let plans = lab
        .laminate(&["plan", "worker", "--base", &own, "-o", "json"])
        .json()?;
    assert_eq!(plans[0]["nodes"]["reboot"], 1);

    lab.configure(json!({"baseImage": own}))?;
    settle_on_mark(lab, "own")
}

fn an_external_image_replaces_the_configs(lab: &Lab) -> Result<()> {
    let image = push_marked_base(lab, "external", &lab.registry.reference("elsewhere:1"))?;
    let tag = json!({"name": "latest", "from": {"kind": "DockerImage", "name": image}});

    let patch = json!({"spec": {"tags": [tag]}});
    lab.api.patch("imagestreams", EXTERNAL, &patch)?;

    settle_on_mark(lab, "external")?;
    assert!(lab.nodes()[0].text("/etc/a").is_none());
    lab.expect("ConfigWarnings", "MachineConfigs are not applied")?;
    lab.expect("Ready", "no edit of a MachineConfig changes")?;
    Ok(())
}

fn a_label_selects_another_stream(lab: &Lab) -> Result<()> {
    let label = "machineconfiguration.openshift.io/selected-image-stream=worker-mco-content";
    lab.plane
        .kubectl(&["label", "mcp", "worker", label])
        .run()?;

    settle_on_mark(lab, "own")
}

fn withdraw_the_external_image(lab: &Lab) -> Result<()> {
    let no_label = "machineconfiguration.openshift.io/selected-image-stream-";
    lab.plane
        .kubectl(&["label", "mcp", "worker", no_label])
        .run()?;

    let no_tags = json!({"spec": {"tags": []}, "status": {"tags": []}});
    lab.api.patch("imagestreams", EXTERNAL, &no_tags)?;
    Ok(())
}

fn a_build_sees_its_inputs_where_the_node_will(lab: &Lab) -> Result<()> {
    let mut input = file("/usr/local/bin/input", "input", 0o644);
    input["user"] = json!({"name": "nobody-at-all"});
    let unfit = ignition("60-input", json!({"storage": {"files": [input]}}));
    lab.api.apply("machineconfigs", &unfit)?;
    lab.configure(json!({"buildInputs": ["/usr/local/bin/input"]}))?;
    lab.set_dockerfile("RUN cat /usr/local/bin/input >/usr/share/mark")?;
    lab.expect("ImageBuildDegraded", "UnfitInput")?;

    lab.write_files("60-input", &[("/usr/local/bin/input", "input")])?;

    settle_on_mark(lab, "input")?;
    // The unfit input made one Build, and not one after another.
    assert_eq!(lab.api.list("builds")?.len(), 2);
    Ok(())
}

fn an_edit_of_a_mounted_config_map_is_built(lab: &Lab) -> Result<()> {
    let config_map = json!({"metadata": {"name": "mounted"}, "data": {"mark": "one"}});
    lab.api.create("configmaps", &config_map)?;
    let volume = json!({
        "name": "a",
        "source": {"configMap": {"name": "mounted"}},
        "mounts": [{"destinationPath": "/run/a"}],
    });
    let spec = json!({
        "source": {"dockerfile": "RUN cp /run/a/mark /usr/share/mark"},
        "strategy": {"dockerStrategy": {"volumes": [volume]}},
    });
    lab.api
        .patch("buildconfigs", CUSTOM, &json!({"spec": spec}))?;
    settle_on_mark(lab, "one")?;

    lab.api
        .patch("configmaps", "mounted", &json!({"data": {"mark": "two"}}))?;

    wait_until("the new contents", || {
        Ok(lab.nodes()[0].text("/usr/share/mark").as_deref() == Some("two"))
    })?;
    lab.settle("worker")
}

fn packages_need_a_package_manager(lab: &Lab) -> Result<()> {
    lab.configure(json!({"packages": ["tcpdump"]}))?;

    let words = "cannot install tcpdump: the base has neither dnf nor rpm-ostree";
    lab.expect("ImageBuildDegraded", words)?;
    Ok(())
}

fn a_volume_needs_its_secret(lab: &Lab) -> Result<()> {
    let volume = json!({
        "name": "a",
        "source": {"secret": {"secretName": "missing"}},
        "mounts": [{"destinationPath": "/run/a"}],
    });
    let patch = json!({"spec": {"strategy": {"dockerStrategy": {"volumes": [volume]}}}});
    lab.api
        .patch("buildconfigs", "worker-build-mco-content", &patch)?;

    let words = "Secret laminate/missing does not exist";
    lab.expect("ImageBuildDegraded", words)?;
    Ok(())
}
