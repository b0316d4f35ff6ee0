//! How a revision moves through a pool: drains and budgets, what holds it back, the return from a
//! bad one, and leaving. What happens on each node is in `host`.

use std::fs;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Run, files_config, holds, kubelet, objects, tools, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, ignition, roll_out, set_paused, without_ostree_argument};

fn config_that_masks(unit: &str) -> Value {
    let masked = json!({"name": unit, "mask": true});
    ignition("90-bad", json!({"systemd": {"units": [masked]}}))
}

fn cordoned_nodes(lab: &Lab) -> Result<Vec<String>> {
    let nodes = lab.api.list("nodes")?;
    let names = nodes
        .iter()
        .filter(|node| node["spec"]["unschedulable"] == true)
        .map(|node| objects::name(node).to_owned());
    Ok(names.collect())
}

#[test]
fn drains_respect_both_budgets_and_a_blocked_one_is_named() -> Result<()> {
    let lab = Lab::with_nodes(3)?;
    let watch = NodeWatch::start(&lab.api);
    start_workload_with_a_budget(&lab)?;

    a_reboot_evicts_every_pod(&lab)?;
    a_blocked_drain_is_named_and_ends_with_its_revision(&lab)?;
    an_administrators_cordon_uses_up_budget_and_stays(&lab)?;

    let seen = watch.seen();
    assert_eq!(seen.most_cordoned, 1);
    assert_eq!(seen.ever_cordoned.len(), 3);
    assert_eq!(seen.early_cordons, Vec::<String>::new());
    Ok(())
}

fn start_workload_with_a_budget(lab: &Lab) -> Result<()> {
    let labels = json!({"app": "web"});
    let template = json!({
        "metadata": {"labels": labels},
        "spec": {"containers": [{"name": "web", "image": "web"}]},
    });
    let deployment = json!({
        "metadata": {"name": "web"},
        "spec": {"replicas": 6, "selector": {"matchLabels": labels}, "template": template},
    });
    let budget = json!({
        "metadata": {"name": "web-budget"},
        "spec": {"maxUnavailable": 1, "selector": {"matchLabels": labels}},
    });

    lab.api.create("default/deployments", &deployment)?;
    lab.api.create("default/poddisruptionbudgets", &budget)?;
    wait_until("the pods", || {
        Ok(lab.api.get("default/deployments", "web")?["status"]["readyReplicas"] == 6)
    })
}

fn allow_unavailable_pods(lab: &Lab, count: u32) -> Result<()> {
    let patch = json!({"spec": {"maxUnavailable": count}});
    lab.api
        .patch("default/poddisruptionbudgets", "web-budget", &patch)?;
    Ok(())
}

/// Or a node without any might stage first, and have its turn.
fn put_a_pod_on_every_node(lab: &Lab) -> Result<()> {
    for node in lab.nodes() {
        let name = format!("web-on-{}", node.name);
        let labels = json!({"app": "web", "node": node.name});
        let pod = json!({"nodeName": node.name, "containers": [{"name": "web", "image": "web"}]});
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let spec = json!({"selector": {"matchLabels": labels}, "template": template});

        let replica_set = json!({"metadata": {"name": name}, "spec": spec});
        lab.api.create("default/replicasets", &replica_set)?;
        wait_until("its pod", || {
            Ok(lab.api.get("default/replicasets", &name)?["status"]["readyReplicas"] == 1)
        })?;
    }
    Ok(())
}

fn remove_pods_of_nodes(lab: &Lab) -> Result<()> {
    for node in lab.nodes() {
        let name = format!("web-on-{}", node.name);
        lab.api.delete("default/replicasets", &name)?;
    }
    Ok(())
}

fn pod_names(lab: &Lab) -> Result<Vec<Value>> {
    let pods = lab.api.list("default/pods")?;
    let names = pods.iter().map(|pod| pod["metadata"]["name"].clone());
    Ok(names.collect())
}

fn a_reboot_evicts_every_pod(lab: &Lab) -> Result<()> {
    let pods_before = pod_names(lab)?;

    lab.take_over(json!({}))?;

    let pods_after = pod_names(lab)?;
    assert!(
        pods_after.iter().all(|name| !pods_before.contains(name)),
        "a pod was left on a node that rebooted"
    );
    Ok(())
}

fn a_blocked_drain_is_named_and_ends_with_its_revision(lab: &Lab) -> Result<()> {
    allow_unavailable_pods(lab, 0)?;
    put_a_pod_on_every_node(lab)?;

    lab.write_files("50-a", &[("/etc/a", "1")])?;
    let message = lab.expect("InProgress", "web-budget")?;
    assert_has(&message, "pod default/web-");

    wait_until(
        "one node to be protected, and the rest to repel pods",
        || {
            let nodes = json!(lab.api.list("nodes")?).to_string();
            let protected = nodes.matches(r#""karpenter.sh/do-not-disrupt":"true""#);
            let tainted = nodes.matches(r#""key":"laminate.dev/drained-soon""#);

            Ok((protected.count(), tainted.count()) == (1, 2))
        },
    )?;

    lab.api.delete("machineconfigs", "50-a")?;
    lab.settle("worker")?;
    assert_eq!(cordoned_nodes(lab)?, Vec::<String>::new());
    remove_pods_of_nodes(lab)
}

/// It stays through a restart of the controller too.
fn an_administrators_cordon_uses_up_budget_and_stays(lab: &Lab) -> Result<()> {
    allow_unavailable_pods(lab, 6)?;
    lab.plane.kubectl(&["cordon", "node-2"]).run()?;

    lab.write_files("50-a", &[("/etc/a", "2")])?;
    lab.expect("InProgress", "maxUnavailable is 1, used by node-2")?;
    assert_eq!(lab.nodes()[1].text("/etc/a"), None);

    lab.controller.restart()?;
    let two_nodes = json!({"spec": {"maxUnavailable": "67%"}});
    lab.api.patch("machineconfigpools", "worker", &two_nodes)?;
    lab.settle("worker")?;
    assert_eq!(cordoned_nodes(lab)?, ["node-2"]);
    Ok(())
}

#[test]
fn a_bad_revision_costs_one_node_and_the_pool_comes_back_by_itself() -> Result<()> {
    let lab = Lab::with_nodes(3)?;
    lab.take_over(json!({"rollout": {"healthyUnits": ["kubelet.service", "chronyd.service"]}}))?;
    let watch = NodeWatch::start(&lab.api);
    let good_image = lab.history()?[0]["image"].clone();

    a_masked_unit_is_rolled_back(&lab, &watch, &good_image, "chronyd.service")?;
    // Without its kubelet a node has no daemon, and the host's guard must bring it back.
    a_masked_unit_is_rolled_back(&lab, &watch, &good_image, "kubelet.service")?;
    a_halted_rollout_ends_with_the_bad_config(&lab, &good_image)
}

fn a_masked_unit_is_rolled_back(
    lab: &Lab,
    watch: &NodeWatch,
    good_image: &Value,
    unit: &str,
) -> Result<()> {
    lab.api.apply("machineconfigs", &config_that_masks(unit))?;

    let message = lab.expect("RevisionDegraded", &format!("{unit} is masked"))?;
    assert_has(&message, "The pool went back");
    wait_until("the rollback", || {
        Ok(lab.history()?[0]["outcome"] == "Succeeded" && cordoned_nodes(lab)?.is_empty())
    })?;

    let history = lab.history()?;
    assert_eq!(history[0]["image"], *good_image);
    assert_eq!(history[1]["outcome"], "Failed");
    let bad_image = history[1]["image"].as_str().unwrap();
    assert_eq!(watch.seen().permitted[bad_image].len(), 1);

    for node in lab.nodes() {
        let mask = node.path(&format!("/etc/systemd/system/{unit}"));
        assert!(!mask.is_symlink());
    }
    Ok(())
}

fn a_halted_rollout_ends_with_the_bad_config(lab: &Lab, good_image: &Value) -> Result<()> {
    lab.configure(json!({"rollout": {"onFailure": "Halt"}}))?;
    lab.laminate(&["resume", "worker"]).run()?;
    lab.expect("RevisionDegraded", "The rollout is halted")?;

    lab.api.delete("machineconfigs", "90-bad")?;
    lab.settle("worker")?;

    assert_eq!(lab.history()?[0]["image"], *good_image);
    assert_eq!(cordoned_nodes(lab)?.len(), 0);
    Ok(())
}

#[test]
fn pause_windows_and_the_canary_hold_disruption_but_not_staging_or_a_joining_node() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    lab.take_over(json!({}))?;

    a_paused_pool_still_stages(&lab)?;
    // A staged image does not become active by accident.
    lab.nodes()[0].reboot(true)?;

    a_closed_window_holds_every_node(&lab)?;
    a_joining_node_does_not_wait(&lab)?;
    the_last_node_waits_for_the_canaries_to_soak(&lab)
}

fn count_updated_nodes(lab: &Lab) -> usize {
    let nodes = lab.nodes();
    let updated = nodes.iter().filter(|node| node.text("/etc/a").is_some());
    updated.count()
}

fn a_paused_pool_still_stages(lab: &Lab) -> Result<()> {
    set_paused(lab, true)?;

    lab.write_files("50-a", &[("/etc/a", "1")])?;

    lab.expect("InProgress", "paused")?;
    let image = lab.history()?[0]["image"].clone();
    let staged_image = |node: &str| lab.annotation(node, "laminate.dev/stagedImage");
    wait_until("staging", || {
        Ok(staged_image("node-1")? == image && staged_image("node-2")? == image)
    })
}

fn a_closed_window_holds_every_node(lab: &Lab) -> Result<()> {
    let another_day = tools::command("date")
        .args(["-u", "+%a", "-d", "+3 days"])
        .env("LC_ALL", "C")
        .run()?;
    lab.configure(json!({
        "rollout": {
            "windows": [{"days": [another_day], "start": "01:00", "end": "02:00"}],
            "canary": {"nodes": 2, "soak": "1h"},
        },
    }))?;
    lab.expect("InProgress", "paused")?;

    set_paused(lab, false)?;

    lab.expect("InProgress", "maintenance window")?;
    assert_eq!(count_updated_nodes(lab), 0);
    Ok(())
}

fn a_joining_node_does_not_wait(lab: &Lab) -> Result<()> {
    let taint = json!({"key": "laminate.dev/unconfigured", "effect": "NoSchedule"});
    let mut joining = kubelet::node("node-3");
    joining["spec"] = json!({"taints": [taint]});

    lab.add_node(&joining)?;

    wait_until("the taint to go", || {
        let node = lab.api.get("nodes", "node-3")?;
        Ok(!node["spec"].to_string().contains("unconfigured"))
    })?;
    assert_eq!(count_updated_nodes(lab), 1);
    Ok(())
}

fn the_last_node_waits_for_the_canaries_to_soak(lab: &Lab) -> Result<()> {
    lab.configure(json!({"rollout": {"windows": null}}))?;
    wait_until("the canaries", || {
        let revision = lab.api.get("poolrevisions", "worker-2")?;
        Ok(revision["status"]["soakingSince"].is_string())
    })?;
    lab.expect("InProgress", "canary")?;
    assert_eq!(count_updated_nodes(lab), 2);

    lab.configure(json!({"rollout": {"canary": {"soak": "1s"}}}))?;
    lab.settle("worker")?;
    assert_eq!(count_updated_nodes(lab), 3);
    Ok(())
}

#[test]
fn a_pool_leaves_as_it_is_or_as_it_was() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    fs::write(node.path("/etc/chrony.conf"), "from Ignition")?;
    let original_command_line = node.text("/proc/cmdline").unwrap();

    let files = [("/etc/chrony.conf", "ours"), ("/usr/local/bin/x", "ours")];
    let mut config = files_config("50-a", "worker", &files);
    config["spec"]["kernelArguments"] = json!(["a=1"]);
    lab.api.apply("machineconfigs", &config)?;
    lab.take_over(json!({}))?;

    disable_leaves_the_node_as_it_is(&lab, node)?;
    the_files_are_the_owners_again(node)?;

    set_paused(&lab, false)?;
    lab.laminate(&["enable", "worker"]).run()?;
    roll_out(&lab, &config)?;

    restore_leaves_the_node_as_it_was(&lab, node, &original_command_line)
}

fn disable_leaves_the_node_as_it_is(lab: &Lab, node: &Machine) -> Result<()> {
    set_paused(lab, true)?;
    lab.write_files("60-b", &[("/etc/b", "never")])?;
    lab.expect("InProgress", "paused")?;

    lab.laminate(&["disable", "worker", "--timeout", "150s"])
        .run()?;

    let metadata = lab.api.get("nodes", "node-1")?["metadata"].clone();
    let marks = format!("{} {}", metadata["annotations"], metadata["labels"]);
    assert!(!marks.contains("laminate"), "{marks}");
    assert!(!marks.contains("machineconfiguration"), "{marks}");
    assert!(node.sysroot.staged().is_none());

    let pool = || lab.api.get("machineconfigpools", "worker");
    assert!(pool()?["metadata"]["finalizers"].is_null());
    assert_eq!(node.text("/etc/chrony.conf").as_deref(), Some("ours"));
    assert!(!holds(&pool()?, "Updating"));
    Ok(())
}

fn the_files_are_the_owners_again(node: &Machine) -> Result<()> {
    fs::write(node.path("/etc/chrony.conf"), "by hand")?;

    node.reboot(true)?;

    assert_eq!(node.text("/etc/chrony.conf").as_deref(), Some("by hand"));
    fs::write(node.path("/etc/chrony.conf"), "ours")?;
    Ok(())
}

fn restore_leaves_the_node_as_it_was(
    lab: &Lab,
    node: &Machine,
    original_command_line: &str,
) -> Result<()> {
    lab.laminate(&["disable", "worker", "--restore", "--timeout", "150s"])
        .run()?;

    assert_eq!(node.text("/etc/chrony.conf").unwrap(), "from Ignition");
    assert_eq!(node.text("/usr/local/bin/x"), None);
    assert_eq!(node.text("/etc/b"), None);
    assert_eq!(
        without_ostree_argument(&node.text("/proc/cmdline").unwrap()),
        without_ostree_argument(original_command_line)
    );
    assert_eq!(cordoned_nodes(lab)?.len(), 0);

    assert!(node.text("/usr/lib/laminate/record.json").is_none());
    let guard_unit = node.text("/etc/systemd/system/laminate-guard.service");
    assert!(guard_unit.is_none());
    Ok(())
}

#[test]
fn a_revision_of_an_empty_pool_is_judged_by_its_first_node() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    let config = config_that_masks("chronyd.service");
    lab.api.apply("machineconfigs", &config)?;
    lab.take_over(json!({"rollout": {"healthyUnits": ["chronyd.service"]}}))?;
    assert_eq!(lab.history()?[0]["outcome"], "Succeeded");

    lab.add_node(&kubelet::node("node-1"))?;

    lab.expect("RevisionDegraded", "chronyd.service is masked")?;
    wait_until("its outcome", || {
        Ok(lab.history()?[0]["outcome"] == "Failed")
    })
}
