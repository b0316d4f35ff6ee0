//! The end-to-end tests: the real binary against real servers. One program, so that they run side by side.

mod adoption;
mod builds;
mod built;
mod configs;
mod corpus;
mod crashes;
mod health;
mod history;
mod host;
mod install;
mod registries;
mod rollouts;
mod security;
mod upgrades;

use anyhow::Result;
use laminate_e2e::{Lab, data_url, machine_config};
use serde_json::{Value, json};

/// A worker's MachineConfig with these Ignition sections.
fn ignition(name: &str, mut config: Value) -> Value {
    config["ignition"] = json!({"version": "3.4.0"});
    machine_config(name, "worker", json!({"config": config}))
}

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

#[track_caller]
fn assert_has(text: &str, words: &str) {
    assert!(text.contains(words), "{words:?} is not in:\n{text}");
}

#[test]
fn the_demos_story_holds_and_a_pool_at_rest_is_not_written_to() -> Result<()> {
    let lab = Lab::with_nodes(3)?;
    laminate_e2e::story::tell(&lab, &|_| {})?;
    let pool = lab.api.get("machineconfigpools", "worker")?;
    assert_eq!(
        (
            &pool["spec"]["configuration"]["kind"],
            &pool["status"]["readyMachineCount"]
        ),
        (&json!("Image"), &json!(3))
    );
    assert!(
        laminate_e2e::holds(&pool, "Updated")
            && pool["status"]["configuration"] == pool["spec"]["configuration"]
    );
    assert_eq!(
        lab.annotation("node-1", "mco/currentImage")?,
        pool["spec"]["configuration"]["name"]
    );
    assert_eq!(lab.annotation("node-1", "mco/state")?, "Done");
    let streams = lab.api.list("imagestreams")?;
    assert_eq!(
        streams
            .iter()
            .filter(|stream| stream["metadata"]["ownerReferences"][0]["name"] == "worker")
            .count(),
        6
    );

    // Restarted processes look at everything anew, and find nothing to do.
    let before = lab.plane.calls()?.len();
    lab.controller.restart()?;
    lab.nodes()[0].daemon.restart()?;
    laminate_e2e::wait_until("the controller to renew its Lease a few times", || {
        Ok(lab.plane.calls()?[before..]
            .iter()
            .filter(|call| call.is_write() && call.resource == "leases")
            .count()
            > 3)
    })?;
    let writes: Vec<_> = lab
        .plane
        .calls()?
        .split_off(before)
        .into_iter()
        .filter(|call| call.is_write() && call.resource != "leases")
        .collect();
    assert!(writes.is_empty(), "{writes:#?}");
    Ok(())
}
