use anyhow::Result;
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Run, kubelet, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, ignition, roll_out};

fn masking(unit: &str) -> Value {
    ignition(
        "90-bad",
        json!({"systemd": {"units": [{"name": unit, "mask": true}]}}),
    )
}

fn cordoned(lab: &Lab) -> Result<Vec<String>> {
    let nodes = lab
        .api
        .list("nodes")?
        .into_iter()
        .filter(|node| node["spec"]["unschedulable"] == true);
    Ok(nodes
        .map(|node| laminate_e2e::objects::name(&node).to_owned())
        .collect())
}

#[test]
fn drains_respect_both_budgets_and_a_blocked_one_is_named() -> Result<()> {
    let lab = Lab::with_nodes(3)?;
    let (watch, labels) = (NodeWatch::start(&lab.api), json!({"app": "web"}));
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "web", "image": "web"}]}});
    lab.api.create("default/deployments", &json!({"metadata": {"name": "web"}, "spec": {"replicas": 6, "selector": {"matchLabels": labels}, "template": template}}))?;
    lab.api.create("default/poddisruptionbudgets", &json!({"metadata": {"name": "web-budget"}, "spec": {"maxUnavailable": 1, "selector": {"matchLabels": labels}}}))?;
    wait_until("the pods", || {
        Ok(lab.api.get("default/deployments", "web")?["status"]["readyReplicas"] == 6)
    })?;
    let names = || {
        anyhow::Ok(
            lab.api
                .list("default/pods")?
                .iter()
                .map(|pod| pod["metadata"]["name"].clone())
                .collect::<Vec<_>>(),
        )
    };
    let first = names()?;
    lab.take_over(json!({}))?;
    assert!(
        names()?.iter().all(|name| !first.contains(name)),
        "a pod was left on a node that rebooted"
    );

    let allow = |count: u32| {
        lab.api.patch(
            "default/poddisruptionbudgets",
            "web-budget",
            &json!({"spec": {"maxUnavailable": count}}),
        )
    };
    allow(0)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    assert_has(&lab.expect("InProgress", "web-budget")?, "pod default/web-");
    lab.api.delete("machineconfigs", "50-a")?;
    lab.settle("worker")?;
    assert_eq!(cordoned(&lab)?, [""; 0]);

    // An administrator's cordon uses up budget and stays, through a restart of the controller.
    allow(6)?;
    lab.plane.kubectl(&["cordon", "node-2"]).run()?;
    lab.write_files("50-a", &[("/etc/a", "2")])?;
    wait_until("node-2", || Ok(lab.nodes()[1].text("/etc/a").is_some()))?;
    lab.expect("InProgress", "maxUnavailable is 1, used by node-2")?;
    lab.controller.restart()?;
    lab.api.patch(
        "machineconfigpools",
        "worker",
        &json!({"spec": {"maxUnavailable": "67%"}}),
    )?;
    lab.settle("worker")?;
    assert_eq!(cordoned(&lab)?, ["node-2"]);
    let seen = watch.seen();
    assert_eq!(
        (
            seen.most_cordoned,
            seen.ever_cordoned.len(),
            seen.early_cordons
        ),
        (1, 3, vec![])
    );
    Ok(())
}

#[test]
fn a_bad_revision_costs_one_node_and_the_pool_comes_back_by_itself() -> Result<()> {
    let lab = Lab::with_nodes(3)?;
    lab.take_over(json!({"rollout": {"healthyUnits": ["kubelet.service", "chronyd.service"]}}))?;
    let (watch, good) = (
        NodeWatch::start(&lab.api),
        lab.history()?[0]["image"].clone(),
    );
    // Without its kubelet a node has no daemon, and the host's guard must bring it back.
    for unit in ["chronyd.service", "kubelet.service"] {
        lab.api.apply("machineconfigs", &masking(unit))?;
        assert_has(
            &lab.expect("RevisionDegraded", &format!("{unit} is masked"))?,
            "The pool went back",
        );
        wait_until("the rollback", || {
            Ok(lab.history()?[0]["outcome"] == "Succeeded" && cordoned(&lab)?.is_empty())
        })?;
        let history = lab.history()?;
        assert_eq!(
            (&history[0]["image"], &history[1]["outcome"]),
            (&good, &json!("Failed"))
        );
        assert_eq!(
            watch.seen().permitted[history[1]["image"].as_str().unwrap()].len(),
            1
        );
        assert!(lab.nodes().iter().all(|node| {
            !node
                .path(&format!("/etc/systemd/system/{unit}"))
                .is_symlink()
        }));
    }
    lab.configure(json!({"rollout": {"onFailure": "Halt"}}))?;
    lab.laminate(&["resume", "worker"]).run()?;
    lab.expect("RevisionDegraded", "The rollout is halted")?;
    lab.api.delete("machineconfigs", "90-bad")?;
    lab.settle("worker")?;
    assert_eq!(
        (&lab.history()?[0]["image"], cordoned(&lab)?.len()),
        (&good, 0)
    );
    Ok(())
}

#[test]
fn pause_windows_and_the_canary_hold_disruption_but_not_staging_or_a_joining_node() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    lab.take_over(json!({}))?;
    let pause = |paused: bool| {
        lab.api.patch(
            "machineconfigpools",
            "worker",
            &json!({"spec": {"paused": paused}}),
        )
    };
    let have_it = || {
        lab.nodes()
            .iter()
            .filter(|node| node.text("/etc/a").is_some())
            .count()
    };
    pause(true)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.expect("InProgress", "paused")?;
    let image = lab.history()?[0]["image"].clone();
    wait_until("staging", || {
        Ok(
            lab.annotation("node-1", "laminate.dev/stagedImage")? == image
                && lab.annotation("node-2", "laminate.dev/stagedImage")? == image,
        )
    })?;
    // A staged image does not become active by accident.
    lab.nodes()[0].reboot(true)?;

    let later = laminate_e2e::tools::command("date")
        .args(["-u", "+%a", "-d", "+3 days"])
        .env("LC_ALL", "C")
        .run()?;
    lab.configure(json!({"rollout": {"windows": [{"days": [later], "start": "01:00", "end": "02:00"}], "canary": {"nodes": 2, "soak": "1h"}}}))?;
    lab.expect("InProgress", "paused")?;
    pause(false)?;
    lab.expect("InProgress", "maintenance window")?;
    assert_eq!(have_it(), 0);

    let mut joining = kubelet::node("node-3");
    joining["spec"] =
        json!({"taints": [{"key": "laminate.dev/unconfigured", "effect": "NoSchedule"}]});
    lab.add_node(&joining)?;
    wait_until("the taint to go", || {
        Ok(!lab.api.get("nodes", "node-3")?["spec"]
            .to_string()
            .contains("unconfigured"))
    })?;
    assert_eq!(have_it(), 1);

    lab.configure(json!({"rollout": {"windows": null}}))?;
    wait_until("the canaries", || {
        Ok(lab.api.get("poolrevisions", "worker-2")?["status"]["soakingSince"].is_string())
    })?;
    lab.expect("InProgress", "canary")?;
    assert_eq!(have_it(), 2);
    lab.configure(json!({"rollout": {"canary": {"soak": "1s"}}}))?;
    lab.settle("worker")?;
    assert_eq!(have_it(), 3);
    Ok(())
}

#[test]
fn a_pool_leaves_as_it_is_or_as_it_was() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    std::fs::write(node.path("/etc/chrony.conf"), "from Ignition")?;
    let line = node.text("/proc/cmdline");
    let mut config = laminate_e2e::files_config(
        "50-a",
        "worker",
        &[("/etc/chrony.conf", "ours"), ("/usr/local/bin/x", "ours")],
    );
    config["spec"]["kernelArguments"] = json!(["a=1"]);
    lab.api.apply("machineconfigs", &config)?;
    lab.take_over(json!({}))?;

    lab.api.patch(
        "machineconfigpools",
        "worker",
        &json!({"spec": {"paused": true}}),
    )?;
    lab.write_files("60-b", &[("/etc/b", "never")])?;
    lab.expect("InProgress", "paused")?;
    lab.laminate(&["disable", "worker", "--timeout", "150s"])
        .run()?;
    let metadata = lab.api.get("nodes", "node-1")?["metadata"].clone();
    let marks = format!("{} {}", metadata["annotations"], metadata["labels"]);
    assert!(
        !marks.contains("laminate")
            && !marks.contains("machineconfiguration")
            && node.sysroot.staged().is_none(),
        "{marks}"
    );
    assert!(lab.api.get("machineconfigpools", "worker")?["metadata"]["finalizers"].is_null());
    assert_eq!(node.text("/etc/chrony.conf").as_deref(), Some("ours"));
    assert!(!laminate_e2e::holds(
        &lab.api.get("machineconfigpools", "worker")?,
        "Updating"
    ));
    // Its files are its owner's again.
    std::fs::write(node.path("/etc/chrony.conf"), "by hand")?;
    node.reboot(true)?;
    assert_eq!(node.text("/etc/chrony.conf").as_deref(), Some("by hand"));
    std::fs::write(node.path("/etc/chrony.conf"), "ours")?;

    lab.api.patch(
        "machineconfigpools",
        "worker",
        &json!({"spec": {"paused": false}}),
    )?;
    lab.laminate(&["enable", "worker"]).run()?;
    roll_out(&lab, &config)?;
    lab.laminate(&["disable", "worker", "--restore", "--timeout", "150s"])
        .run()?;
    assert_eq!(
        (
            node.text("/etc/chrony.conf").as_deref(),
            node.text("/usr/local/bin/x"),
            node.text("/etc/b")
        ),
        (Some("from Ignition"), None, None)
    );
    let arguments = |line: Option<String>| {
        line.unwrap()
            .split_whitespace()
            .filter(|word| !word.starts_with("ostree="))
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(
        (arguments(node.text("/proc/cmdline")), cordoned(&lab)?.len()),
        (arguments(line), 0)
    );
    assert!(
        node.text("/usr/lib/laminate/record.json").is_none()
            && node
                .text("/etc/systemd/system/laminate-guard.service")
                .is_none()
    );
    Ok(())
}

#[test]
fn a_revision_of_an_empty_pool_is_judged_by_its_first_node() -> Result<()> {
    let lab = Lab::with_nodes(0)?;
    lab.api
        .apply("machineconfigs", &masking("chronyd.service"))?;
    lab.take_over(json!({"rollout": {"healthyUnits": ["chronyd.service"]}}))?;
    assert_eq!(lab.history()?[0]["outcome"], "Succeeded");
    lab.add_node(&kubelet::node("node-1"))?;
    lab.expect("RevisionDegraded", "chronyd.service is masked")?;
    wait_until("its outcome", || {
        Ok(lab.history()?[0]["outcome"] == "Failed")
    })
}
