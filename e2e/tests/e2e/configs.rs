//! MachineConfigs and the pools that select them: how far a bad config reaches, and what becomes
//! of a node that changes pool.

use anyhow::Result;
use laminate_e2e::{Lab, Run, files_config, holds, objects, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, file, ignition, live, roll_out};

#[test]
fn a_bad_config_stops_its_own_pool_alone_until_it_is_corrected() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.write_files("50-a", &[("/etc/a", "good")])?;
    lab.take_over(live(&["/etc/a"]))?;
    let good_image = lab.annotation("node-1", "mco/desiredImage")?;

    a_bad_mode_degrades_the_pool(&lab)?;
    other_pools_are_not_affected(&lab)?;
    assert_eq!(lab.annotation("node-1", "mco/desiredImage")?, good_image);

    a_corrected_config_rolls_out(&lab)?;
    a_node_that_changes_pool_takes_its_image(&lab)?;
    a_node_in_two_custom_pools_is_reported(&lab)?;
    a_deleted_pool_releases_its_node(&lab)
}

fn a_bad_mode_degrades_the_pool(lab: &Lab) -> Result<()> {
    let decimal_mode = file("/etc/a", "bad", 644);
    let config = ignition("50-a", json!({"storage": {"files": [decimal_mode]}}));
    lab.api.apply("machineconfigs", &config)?;

    let refusal = lab.laminate(&["status", "worker", "--wait"]).refusal()?;
    let words = "MachineConfig 50-a: spec.config.storage.files[0] (/etc/a): mode";
    assert_has(&refusal, words);

    let pool = lab.api.get("machineconfigpools", "worker")?;
    assert!(holds(&pool, "RenderDegraded"));

    let names_the_config = |event: &Value| {
        event["reason"] == "RenderDegraded" && event["message"].to_string().contains("50-a")
    };
    wait_until("an event", || {
        let events = lab.api.list("default/events")?;
        Ok(events.iter().any(names_the_config))
    })
}

fn other_pools_are_not_affected(lab: &Lab) -> Result<()> {
    for name in ["infra", "idle"] {
        lab.api.create("machineconfigpools", &objects::pool(name))?;
        let config = files_config(name, name, &[("/etc/b", name)]);
        lab.api.create("machineconfigs", &config)?;
    }

    lab.laminate(&["enable", "infra", "--wait"]).run()?;

    assert!(lab.api.find("layeredpools", "idle")?.is_none());
    assert!(lab.api.get("machineconfigpools", "idle")?["status"].is_null());
    Ok(())
}

fn a_corrected_config_rolls_out(lab: &Lab) -> Result<()> {
    let storage = json!({
        "files": [file("/etc/a", "better", 0o644)],
        "filesystems": [{"device": "/dev/b"}],
    });

    roll_out(lab, &ignition("50-a", json!({"storage": storage})))?;

    assert_eq!(lab.nodes()[0].text("/etc/a").as_deref(), Some("better"));
    let words = "storage.filesystems: an image cannot carry";
    lab.expect("ConfigWarnings", words)?;
    Ok(())
}

fn add_role(lab: &Lab, role: &str) -> Result<()> {
    let label = format!("node-role.kubernetes.io/{role}");
    let patch = json!({"metadata": {"labels": {label: ""}}});
    lab.api.patch("nodes", "node-1", &patch)?;
    Ok(())
}

fn a_node_that_changes_pool_takes_its_image(lab: &Lab) -> Result<()> {
    add_role(lab, "infra")?;

    let infra = lab.api.get("layeredpools", "infra")?;
    wait_until("the move", || {
        Ok(lab.annotation("node-1", "mco/currentImage")? == infra["status"]["image"])
    })?;

    let node = &lab.nodes()[0];
    assert_eq!(node.text("/etc/a"), None);
    assert_eq!(node.text("/etc/b").as_deref(), Some("infra"));
    Ok(())
}

fn a_node_in_two_custom_pools_is_reported(lab: &Lab) -> Result<()> {
    add_role(lab, "idle")?;

    wait_until("the report", || {
        let infra = lab.api.get("layeredpools", "infra")?;
        let warnings = infra["status"]["warnings"].to_string();
        Ok(warnings.contains("node-1 matches the pools idle and infra"))
    })
}

fn a_deleted_pool_releases_its_node(lab: &Lab) -> Result<()> {
    lab.api.delete("machineconfigpools", "infra")?;

    wait_until("the pool and its marks to go", || {
        let is_gone = lab.api.find("machineconfigpools", "infra")?.is_none();
        Ok(is_gone && lab.annotation("node-1", "laminate.dev/order")?.is_empty())
    })
}
