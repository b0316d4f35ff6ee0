//! Seeded configs on a base and a node that have things of their own, against what Ignition's
//! `ignition-apply` and `systemctl --root` make of the same tree.
//!
//! `cases` has the tree and draws the configs, `reference` runs the two tools, and `listing` reads a
//! tree. Every difference that is allowed here is in the table of `docs/configs.md`.

mod cases;
mod listing;
mod reference;

use std::fs;

use anyhow::Result;
use laminate_e2e::node::Machine;
use laminate_e2e::{Lab, Random, Run, machine_config};
use serde_json::json;

use self::listing::Listing;
use self::reference::Reference;
use crate::{assert_has, ignition, live, roll_out, wait_for_reason};

const SEEDS: u64 = 12;

#[test]
fn a_config_does_what_ignition_and_systemctl_do_and_its_removal_leaves_what_was_there() -> Result<()>
{
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let mut settings = live(&["/"]);
    settings["baseImage"] = json!(cases::push_base(&lab)?);
    lab.take_over(settings)?;
    cases::furnish(node)?;

    let reference = Reference::new(&lab.sandbox)?;
    let mut differences = Vec::new();
    for seed in 0..SEEDS {
        differences.extend(compare(&lab, node, &reference, seed)?);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));

    a_clash_with_the_nodes_own_files_is_refused_before_any_drain(&lab, node)?;
    a_unit_with_a_restart_rule_can_be_deleted(&lab, node)
}

/// Returns the differences, after the config that made them.
fn compare(lab: &Lab, node: &Machine, reference: &Reference, seed: u64) -> Result<Vec<String>> {
    let config = cases::draw(&mut Random(seed));
    let before = Listing::of(&node.root)?;
    let mut expected = reference.apply(&node.root, &cases::with_defaults(&config))?;
    expected.give_new_directories_to_their_users(&before, &config);

    roll_out(
        lab,
        &machine_config("50-case", "worker", json!({"config": config})),
    )?;
    let mut differences = Listing::of(&node.root)?.differences_from(&expected);

    lab.api.delete("machineconfigs", "50-case")?;
    lab.settle("worker")?;
    let leftovers = Listing::of(&node.root)?.differences_from(&before);
    differences.extend(leftovers.iter().map(|line| format!("once removed: {line}")));

    if !differences.is_empty() {
        differences.insert(0, format!("seed {seed}: {config}"));
    }
    Ok(differences)
}

fn a_clash_with_the_nodes_own_files_is_refused_before_any_drain(
    lab: &Lab,
    node: &Machine,
) -> Result<()> {
    let boots = node.boots();
    lab.configure(live(&[]))?;

    lab.write_files("50-a", &[("/etc/site/own.conf/x", "")])?;
    wait_for_reason(lab, "/etc/site/own.conf is a link or a file on this node")?;

    let link = json!({"path": "/etc/site/own.d", "target": "/run/site"});
    lab.api.apply(
        "machineconfigs",
        &ignition("50-a", json!({"storage": {"links": [link]}})),
    )?;
    wait_for_reason(lab, "holds /etc/site/own.d/kept")?;
    assert_eq!(node.boots(), boots);

    fs::remove_dir_all(node.path("/etc/site/own.d"))?;
    lab.laminate(&["repair", "node-1"]).run()?;
    laminate_e2e::wait_until("the link", || Ok(node.path("/etc/site/own.d").is_symlink()))?;
    lab.settle("worker")
}

fn a_unit_with_a_restart_rule_can_be_deleted(lab: &Lab, node: &Machine) -> Result<()> {
    let boots = node.boots();
    let restart = |unit: &str| {
        let action = json!({"type": "Restart", "restart": {"serviceName": unit}});
        let rule = json!({"name": "bar.service", "actions": [action]});
        lab.configure(json!({"disruption": {"units": [rule]}}))
    };
    let unit = json!({"name": "bar.service", "contents": "[Service]\nExecStart=/bin/true\n"});
    let config = ignition("60-bar", json!({"systemd": {"units": [unit]}}));

    restart("typo.service")?;
    let plan = lab
        .laminate(&["plan", "worker", "-f", "-"])
        .outcome_with(config.to_string().as_bytes())?;
    assert_has(
        &plan.stderr,
        "restart typo.service, which the image does not have",
    );

    restart("bar.service")?;
    roll_out(lab, &config)?;
    lab.api.delete("machineconfigs", "60-bar")?;
    lab.settle("worker")?;

    assert_eq!(node.text("/etc/systemd/system/bar.service"), None);
    assert_eq!(node.boots(), boots);
    Ok(())
}
