//! The end-to-end tests: the real binary against real servers. They are one program, so that they
//! run side by side. Each module covers a subject, and this file has what they share.
//!
//! A lab is slow to start, so many tests take one lab through several steps. Each step is a
//! function below its test, and starts from what the step before it left.

mod adoption;
mod bases;
mod builds;
mod built;
mod configs;
mod corpus;
mod crashes;
mod differential;
mod disruption;
mod everyday;
mod fast_path;
mod files;
mod health;
mod history;
mod host;
mod install;
mod mco;
mod networks;
mod new_machines;
mod packages;
mod packagings;
mod per_node;
mod previews;
mod registries;
mod rollouts;
mod security;
mod services;
mod steering;
mod tutorial;
mod upgrades;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use laminate_e2e::{Lab, Layer, Run, data_url, holds, machine_config, tools, wait_for, wait_until};
use serde_json::{Value, json};

/// A worker's MachineConfig with these Ignition sections.
fn ignition(name: &str, mut config: Value) -> Value {
    config["ignition"] = json!({"version": "3.4.0"});
    machine_config(name, "worker", json!({"config": config}))
}

/// An entry of Ignition's `storage.files`.
fn file(path: &str, text: &str, mode: u32) -> Value {
    json!({"path": path, "mode": mode, "contents": {"source": data_url(text)}})
}

/// Settings under which changes to these paths need no action.
fn live(paths: &[&str]) -> Value {
    let rules: Vec<Value> = paths
        .iter()
        .map(|path| json!({"path": path, "actions": [{"type": "None"}]}))
        .collect();
    json!({"disruption": {"files": rules}})
}

/// Applies a MachineConfig, and waits for the pool.
fn roll_out(lab: &Lab, config: &Value) -> Result<()> {
    lab.api.apply("machineconfigs", config)?;
    lab.settle("worker")
}

fn set_paused(lab: &Lab, is_paused: bool) -> Result<()> {
    let patch = json!({"spec": {"paused": is_paused}});
    lab.api.patch("machineconfigpools", "worker", &patch)?;
    Ok(())
}

/// Merges these into a Node's annotations. A null removes one.
fn annotate(lab: &Lab, node: &str, annotations: Value) -> Result<()> {
    let patch = json!({"metadata": {"annotations": annotations}});
    lab.api.patch("nodes", node, &patch)?;
    Ok(())
}

/// Waits until the reason that node-1's daemon gives has these words.
fn wait_for_reason(lab: &Lab, words: &str) -> Result<()> {
    wait_until(words, || {
        let reason = lab.annotation("node-1", "mco/reason")?;
        Ok(reason.contains(words))
    })
}

/// A kernel command line without `ostree=`, which differs for each deployment.
fn without_ostree_argument(command_line: &str) -> String {
    let arguments: Vec<&str> = command_line
        .split_whitespace()
        .filter(|word| !word.starts_with("ostree="))
        .collect();
    arguments.join(" ")
}

/// Waits until a finding of `laminate doctor worker` has these words, and returns it.
fn doctor_says(lab: &Lab, check: &str, words: &str) -> Result<Value> {
    let is_wanted = |finding: &&Value| {
        finding["check"] == check && finding["message"].to_string().contains(words)
    };

    wait_for(words, || {
        let mut doctor = lab.laminate(&["doctor", "worker", "-o", "json"]);
        let findings: Vec<Value> = serde_json::from_str(&doctor.outcome()?.stdout)?;
        let found = findings.iter().find(is_wanted);
        found.cloned().ok_or(anyhow!("{findings:?}"))
    })
}

/// Pushes the lab's base with a file that tells it from others, and returns it by digest.
fn push_marked_base(lab: &Lab, mark: &str, tag: &str) -> Result<String> {
    let layer = Layer::default().file("/usr/share/mark", 0o644, mark);
    lab.registry.push_layer(&lab.base.pinned, &layer, tag)
}

#[track_caller]
fn settle_on_mark(lab: &Lab, mark: &str) -> Result<()> {
    lab.settle("worker")?;

    let found = lab.nodes()[0].text("/usr/share/mark");
    assert_eq!(found.unwrap_or_default(), mark);
    Ok(())
}

fn manifest(path: &str) -> PathBuf {
    tools::repository().join("manifests").join(path)
}

#[track_caller]
fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

#[test]
fn the_demos_story_holds_and_a_pool_at_rest_is_not_written_to() -> Result<()> {
    let lab = Lab::with_nodes(3)?;

    laminate_e2e::story::tell(&lab, &|_| {})?;

    the_pool_and_its_nodes_report_the_image(&lab)?;
    the_pool_has_its_streams(&lab)?;
    restarted_processes_write_nothing(&lab)
}

fn the_pool_and_its_nodes_report_the_image(lab: &Lab) -> Result<()> {
    let pool = lab.api.get("machineconfigpools", "worker")?;
    let configuration = &pool["spec"]["configuration"];
    assert_eq!(configuration["kind"], "Image");
    assert_eq!(pool["status"]["readyMachineCount"], json!(3));
    assert!(holds(&pool, "Updated"));
    assert_eq!(pool["status"]["configuration"], *configuration);

    let current_image = lab.annotation("node-1", "mco/currentImage")?;
    assert_eq!(current_image, configuration["name"]);
    assert_eq!(lab.annotation("node-1", "mco/state")?, "Done");
    Ok(())
}

fn the_pool_has_its_streams(lab: &Lab) -> Result<()> {
    let streams = lab.api.list("imagestreams")?;
    let labelled = streams
        .iter()
        .filter(|stream| stream["metadata"]["labels"]["laminate.dev/pool"] == "worker");

    assert_eq!(labelled.count(), 6);
    Ok(())
}

/// They look at everything anew, and find nothing to do.
fn restarted_processes_write_nothing(lab: &Lab) -> Result<()> {
    let calls_before = lab.plane.calls()?.len();

    lab.controller.restart()?;
    lab.nodes()[0].daemon.restart()?;
    wait_until("the controller to renew its Lease a few times", || {
        let calls = lab.plane.calls()?;
        let renewals = calls[calls_before..]
            .iter()
            .filter(|call| call.is_write() && call.resource == "leases");
        Ok(renewals.count() > 3)
    })?;

    let mut writes = lab.plane.calls()?.split_off(calls_before);
    writes.retain(|call| call.is_write() && call.resource != "leases");
    assert!(writes.is_empty(), "{writes:#?}");
    Ok(())
}
