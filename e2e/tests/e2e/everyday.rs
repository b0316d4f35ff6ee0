//! What administrators and GitOps tools do to a running pool, none of which may reboot a node or
//! lose anything.

use std::process::Command;

use anyhow::Result;
use laminate_e2e::objects::{self, items};
use laminate_e2e::{Lab, Run, annotation, files_config, holds, kubelet, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, ignition, live, roll_out};

const SECRET: &str = "correct horse battery staple";
const KEYS: &str = "/home/core/.ssh/authorized_keys.d/ignition";
const DOCKERFILE: &str = "COPY site /usr/share/site";

/// What must be the same after each act.
#[derive(Debug, PartialEq)]
struct State {
    boots: Vec<u32>,
    history: Vec<Value>,
    settings: Value,
    files: Vec<Option<String>>,
}

impl State {
    fn of(lab: &Lab) -> Result<Self> {
        let nodes = lab.nodes();
        let paths = ["/etc/app/key", "/etc/app/conf", "/usr/share/site/motd"];
        let files = nodes
            .iter()
            .flat_map(|node| paths.map(|path| node.text(path)));

        Ok(Self {
            files: files.collect(),
            boots: nodes.iter().map(|node| node.boots()).collect(),
            history: lab.history()?,
            settings: lab.api.get("layeredpools", "worker")?["spec"].clone(),
        })
    }
}

/// Without `--force-conflicts`, so that a conflict fails.
fn apply_server_side(lab: &Lab, object: &Value) -> Result<()> {
    let file = lab.sandbox.write("applied.json", object.to_string())?;

    let mut apply = lab.plane.kubectl(&["apply", "--server-side", "-f"]);
    apply.arg(file).run()?;
    Ok(())
}

fn layered(name: &str) -> Value {
    let mut pool = objects::pool(name);
    pool["metadata"]["labels"] = json!({"machineconfiguration.openshift.io/layered": ""});

    pool
}

fn site_files(motd: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "site", "namespace": "laminate"},
        "data": {"motd": motd},
    })
}

fn keys_config(keys: &[&str]) -> Value {
    let core = json!({"name": "core", "sshAuthorizedKeys": keys});

    ignition("50-keys", json!({"passwd": {"users": [core]}}))
}

fn refusal(mut command: Command) -> String {
    format!("{:#}", command.run().unwrap_err())
}

/// By the rules of kstatus for a kind that it does not know, which is what Flux goes by.
fn health(object: &Value) -> &'static str {
    let observed = object["status"].get("observedGeneration");

    if observed.is_some_and(|observed| *observed != object["metadata"]["generation"]) {
        "InProgress"
    } else if holds(object, "Stalled") {
        "Failed"
    } else if holds(object, "Reconciling") {
        "InProgress"
    } else {
        "Current"
    }
}

fn wait_for_health(lab: &Lab, wanted: &str) -> Result<()> {
    wait_until(wanted, || {
        Ok(health(&lab.api.get("layeredpools", "worker")?) == wanted)
    })
}

fn wait_for_nodes(lab: &Lab, path: &str, is_right: impl Fn(Option<&str>) -> bool) -> Result<()> {
    wait_until(path, || {
        let nodes = lab.nodes();
        Ok(nodes
            .iter()
            .all(|node| is_right(node.text(path).as_deref())))
    })
}

/// Until the pool has nothing left to do, be it degraded or not.
fn wait_for_rest(lab: &Lab) -> Result<()> {
    wait_until("the pool to rest", || {
        let settings = lab.api.get("layeredpools", "worker")?;
        let nodes = &settings["status"]["nodes"];
        let is_current = health(&settings) != "InProgress" && !holds(&settings, "InProgress");

        Ok(is_current && nodes["counts"]["installed"] == lab.nodes().len())
    })
}

#[test]
fn a_pool_in_git_survives_being_deleted_broken_and_restored() -> Result<()> {
    let lab = Lab::with_nodes(2)?;

    the_pool_is_applied_before_its_files(&lab)?;
    an_edit_of_the_context_is_built(&lab)?;
    recreating_the_pool_changes_nothing(&lab)?;
    a_failed_build_holds_up_only_what_came_with_it(&lab)?;

    a_revision_fails_and_the_commands_say_so(&lab)?;
    a_restore_into_an_empty_control_plane_changes_nothing(&lab)?;
    forget_removes_what_outlived_the_pool(&lab)
}

fn the_pool_is_applied_before_its_files(lab: &Lab) -> Result<()> {
    let mut spec = live(&["/etc/app"]);
    spec["settle"] = json!("0s");
    spec["secretPaths"] = json!(["/etc/app/key"]);
    spec["dockerfile"] = json!(DOCKERFILE);
    spec["buildContext"] = json!([{"configMap": "site", "path": "site"}]);
    apply_server_side(lab, &objects::layered_pool("worker", spec))?;
    assert_eq!(
        health(&lab.api.get("layeredpools", "worker")?),
        "InProgress"
    );

    apply_server_side(lab, &layered("worker"))?;
    lab.expect("Stalled", "ConfigMap laminate/site does not exist")?;
    wait_for_health(lab, "Failed")?;

    let files = [("/etc/app/key", SECRET), ("/etc/app/conf", "1")];
    apply_server_side(lab, &files_config("50-app", "worker", &files))?;
    apply_server_side(
        lab,
        &keys_config(&["ssh-ed25519 AAAA a", "ssh-ed25519 BBBB b"]),
    )?;
    apply_server_side(lab, &site_files("one"))?;

    wait_for_nodes(lab, "/usr/share/site/motd", |text| text == Some("one"))?;
    lab.settle("worker")?;
    wait_for_health(lab, "Current")
}

fn an_edit_of_the_context_is_built(lab: &Lab) -> Result<()> {
    apply_server_side(lab, &site_files("two"))?;

    wait_for_nodes(lab, "/usr/share/site/motd", |text| text == Some("two"))?;
    lab.settle("worker")
}

/// In the foreground, as Argo CD prunes.
fn recreating_the_pool_changes_nothing(lab: &Lab) -> Result<()> {
    let before = State::of(lab)?;

    let delete = ["delete", "mcp", "worker", "--cascade=foreground"];
    lab.plane.kubectl(&delete).run()?;
    apply_server_side(lab, &layered("worker"))?;
    lab.settle("worker")?;

    assert_eq!(State::of(lab)?, before);
    Ok(())
}

fn a_failed_build_holds_up_only_what_came_with_it(lab: &Lab) -> Result<()> {
    let before = State::of(lab)?;

    // The pause between these two is not to split them.
    lab.configure(json!({"settle": "1h"}))?;
    let files = [("/etc/app/key", "needs the build"), ("/etc/app/conf", "2")];
    lab.configure(json!({"dockerfile": "RNU true"}))?;
    lab.write_files("50-app", &files)?;
    lab.expect("InProgress", "further edits")?;
    lab.configure(json!({"settle": "0s"}))?;

    let fault = lab.expect("ImageBuildDegraded", "RNU")?;
    assert!(!fault.contains("imagebuilder"), "{fault}");
    lab.expect("ConfigWarnings", "wait for it: /etc/app/conf, /etc/app/key")?;
    assert_eq!(lab.history()?, before.history);

    lab.api
        .apply("machineconfigs", &keys_config(&["ssh-ed25519 AAAA a"]))?;
    wait_for_nodes(lab, KEYS, |text| text == Some("ssh-ed25519 AAAA a\n"))?;
    wait_for_rest(lab)?;
    lab.expect("ImageBuildDegraded", "RNU")?;
    assert_eq!(lab.history()?[0]["cause"], "edited 50-keys");
    assert_eq!(State::of(lab)?.files, before.files);

    lab.configure(json!({"dockerfile": DOCKERFILE}))?;
    lab.settle("worker")?;
    assert_eq!(lab.history()?[0]["cause"], "edited 50-app");
    assert_eq!(lab.nodes()[0].text("/etc/app/conf").as_deref(), Some("2"));
    assert_eq!(State::of(lab)?.boots, before.boots);
    Ok(())
}

fn a_revision_fails_and_the_commands_say_so(lab: &Lab) -> Result<()> {
    let restart = json!({"type": "Restart", "restart": {"serviceName": "typo.service"}});
    let mut settings = live(&["/etc/app", "/etc/new"]);
    settings["disruption"]["files"][1]["actions"] = json!([restart]);
    lab.configure(settings)?;

    lab.write_files("60-new", &[("/etc/new", "")])?;
    lab.expect("RevisionDegraded", "went back")?;
    wait_for_rest(lab)?;

    let plan = lab.laminate(&["plan", "worker"]).run()?;
    assert_has(&plan, "(added 60-new) failed");
    assert!(!plan.contains("will apply"), "{plan}");

    let blame = refusal(lab.laminate(&["blame", "worker", "/etc/new"]));
    assert_has(&blame, "60-new supplies /etc/new in revision");
    Ok(())
}

/// With the commands of the manual, but that the pool comes first.
fn a_restore_into_an_empty_control_plane_changes_nothing(lab: &Lab) -> Result<()> {
    wait_until("every outcome to be saved", || {
        let revisions = lab.api.list("poolrevisions")?;
        let is_saved = |revision| !annotation(revision, "laminate.dev/status.v1").is_empty();
        Ok(revisions.iter().all(is_saved))
    })?;
    let before = State::of(lab)?;

    let save = |name: &str, args: &[&str]| {
        let mut get = lab.plane.kubectl(&["-n", "laminate", "get", "-o", "yaml"]);
        lab.sandbox.write(name, get.args(args).run()?)
    };
    let key = save("key.yaml", &["secret", "laminate-cluster-key"])?;
    let kinds = "configmaps,imagestreams,buildconfigs,poolrevisions";
    let made = save("made.yaml", &[kinds, "-l", "laminate.dev/pool"])?;
    let inputs = save("inputs.yaml", &["mc", "-l", "!laminate.dev/generated"])?;
    let pools = save("pools.yaml", &["layeredpools,machineconfigpools"])?;
    let restore = |file| lab.plane.kubectl(&["create", "-f"]).arg(file).run();

    lab.lose_control_plane()?;
    let namespace = ["create", "namespace", "laminate"];
    lab.plane.kubectl(&namespace).run()?;
    restore(&key)?;
    lab.install_again()?;

    restore(&pools)?;
    lab.expect("Degraded", "was restored without PoolRevision")?;
    restore(&made)?;
    apply_server_side(lab, &site_files("two"))?;
    lab.expect("RevisionDegraded", "was restored without the inputs")?;
    restore(&inputs)?;
    lab.expect("RevisionDegraded", "went back")?;
    wait_for_rest(lab)?;

    assert_eq!(State::of(lab)?, before);
    assert_eq!(lab.api.list("builds")?, Vec::<Value>::new());
    wait_until("the statuses to be put back", || {
        let revisions = lab.api.list("poolrevisions")?;
        Ok(revisions
            .iter()
            .all(|revision| revision["status"].is_object()))
    })
}

fn forget_removes_what_outlived_the_pool(lab: &Lab) -> Result<()> {
    let forget = || lab.laminate(&["forget", "worker"]);
    assert_has(&refusal(forget()), "laminate disable worker");

    lab.plane.kubectl(&["delete", "mcp", "worker"]).run()?;
    forget().run()?;

    for kind in [
        "layeredpools",
        "poolrevisions",
        "buildconfigs",
        "imagestreams",
        "configmaps",
    ] {
        for object in lab.api.list(kind)? {
            assert!(!objects::name(&object).starts_with("worker"), "{object}");
        }
    }
    assert_has(&refusal(forget()), "nothing of pool worker");
    Ok(())
}

#[test]
fn a_deleted_custom_pool_keeps_its_node_from_worker_until_it_is_forgotten() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    let mut node = kubelet::node("node-1");
    node["metadata"]["labels"]["node-role.kubernetes.io/infra"] = json!("");
    let machine = lab.add_node(&node)?;

    apply_server_side(
        &lab,
        &files_config("50-infra", "infra", &[("/etc/infra", "")]),
    )?;
    apply_server_side(&lab, &layered("infra"))?;
    lab.settle("infra")?;
    lab.take_over(json!({}))?;
    let boots = machine.boots();

    // Nobody owns the defaults of the LayeredPool that the controller made.
    apply_server_side(
        &lab,
        &objects::layered_pool("infra", json!({"settle": "0s"})),
    )?;

    let delete = || lab.plane.kubectl(&["delete", "mcp", "infra"]).run();
    delete()?;
    lab.expect("ConfigWarnings", "laminate forget infra")?;
    apply_server_side(&lab, &layered("infra"))?;
    lab.settle("infra")?;
    assert_eq!(machine.boots(), boots);

    delete()?;
    lab.laminate(&["forget", "infra"]).run()?;
    wait_for_nodes(&lab, "/etc/infra", |text| text.is_none())?;

    lab.api
        .create("machineconfigpools", &objects::pool("worker-external"))?;
    let enable = lab.laminate(&["enable", "worker-external"]);
    assert_has(&refusal(enable), "would share ImageStream");
    Ok(())
}

#[test]
fn a_drain_ends_although_its_pods_come_back_and_leaves_no_mark() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    let labels = json!({"app": "tied"});
    let pod = json!({
        "nodeSelector": {"kubernetes.io/hostname": "node-1"},
        "tolerations": [{"operator": "Exists"}],
        "containers": [{"name": "tied", "image": "tied"}],
    });
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": template});
    let deployment = json!({"metadata": {"name": "tied"}, "spec": spec});
    lab.api.create("default/deployments", &deployment)?;
    wait_until("the pods", || {
        Ok(lab.api.get("default/deployments", "tied")?["status"]["readyReplicas"] == 3)
    })?;

    lab.take_over(json!({}))?;
    roll_out(&lab, &files_config("50-a", "worker", &[("/etc/a", "")]))?;

    for node in lab.api.list("nodes")? {
        let taints = items(&node["spec"]["taints"]);
        let is_ours = |taint: &Value| taint["key"] == "laminate.dev/drained-soon";
        assert!(!taints.iter().any(is_ours), "{node}");
        assert_eq!(annotation(&node, "karpenter.sh/do-not-disrupt"), "");
    }
    Ok(())
}
