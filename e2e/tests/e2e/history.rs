//! A pool's revisions: the commands that preview, list, compare and undo them, and what happens
//! when their images are collected or lost.

use anyhow::Result;
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Run, files_config, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, live, roll_out, set_paused};

#[test]
fn edits_are_previewed_recorded_compared_undone_and_collected() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.write_files("10-base", &[("/etc/live", "overridden\n")])?;

    plan_predicts_the_take_over(&lab)?;
    plan_predicts_each_edit(&lab)?;
    plan_previews_no_edit_and_a_deletion(&lab)?;
    history_diff_and_blame_explain_the_edits(&lab)?;
    a_renamed_config_is_blamed_and_makes_no_revision(&lab)?;
    the_shell_completes_pool_names(&lab)?;
    a_rollback_uploads_nothing_and_holds_the_pool(&lab)?;
    resume_returns_to_the_configs(&lab)?;

    let history = lab.history()?;
    let oldest = history.last().unwrap();
    let newest_number = history[0]["revision"].as_u64().unwrap();
    an_old_revision_is_collected(&lab, oldest)?;
    numbering_goes_on_after_a_restart(&lab, newest_number)
}

fn plan_predicts_the_take_over(lab: &Lab) -> Result<()> {
    let plans = lab.laminate(&["plan", "worker", "-o", "json"]).json()?;
    let plan = &plans[0];
    assert_eq!(plan["takeOver"], true);
    assert_eq!(plan["nodes"]["reboot"], 1);

    lab.take_over(live(&["/etc/live"]))?;

    assert_eq!(plan["image"], lab.history()?[0]["image"]);
    Ok(())
}

fn plan_predicts_each_edit(lab: &Lab) -> Result<()> {
    let node = &lab.nodes()[0];

    for (name, path, text, reboots) in [
        ("50-a", "/etc/live", "one\n", 0),
        ("50-a", "/etc/live", "two\n", 0),
        ("60-b", "/etc/cold", "x", 1),
    ] {
        let config = files_config(name, "worker", &[(path, text)]);
        let boots_before = node.boots();

        let outcome = lab
            .laminate(&["plan", "worker", "-f", "-", "-o", "json"])
            .arg("--detailed-exitcode")
            .outcome_with(config.to_string().as_bytes())?;
        let plans: Value = serde_json::from_str(&outcome.stdout)?;
        let plan = &plans[0];
        assert_eq!(outcome.code, Some(2));
        assert_eq!(plan["nodes"]["reboot"], reboots);
        assert_eq!(plan["nodes"]["live"], 1 - reboots);
        assert_has(plan["reason"].as_str().unwrap(), path);

        roll_out(lab, &config)?;
        assert_eq!(node.boots() - boots_before, reboots);
        assert_eq!(lab.history()?[0]["image"], plan["image"]);
    }
    Ok(())
}

fn plan_previews_no_edit_and_a_deletion(lab: &Lab) -> Result<()> {
    lab.laminate(&["plan", "worker", "--detailed-exitcode"])
        .run()?;

    let mut plan = lab.laminate(&["plan", "worker", "--delete", "60-b"]);
    assert_has(&plan.run()?, "removed /etc/cold");
    Ok(())
}

fn blame_live_file(lab: &Lab) -> Result<Value> {
    lab.laminate(&["blame", "worker", "/etc/live", "-o", "json"])
        .json()
}

fn history_diff_and_blame_explain_the_edits(lab: &Lab) -> Result<()> {
    let history = lab.history()?;
    let causes: Vec<Value> = history.iter().map(|entry| entry["cause"].clone()).collect();
    assert_eq!(
        causes,
        ["added 60-b", "edited 50-a", "added 50-a", "pool taken over"]
    );

    let diff = lab.laminate(&["diff", "worker", "2", "3"]).run()?;
    assert_has(&diff, "-one\n+two");

    let blame = blame_live_file(lab)?;
    assert_eq!(blame["machineConfig"], "50-a");
    assert_eq!(blame["overrides"], json!(["10-base"]));
    assert_eq!(blame["revision"], 3);
    Ok(())
}

fn a_renamed_config_is_blamed_and_makes_no_revision(lab: &Lab) -> Result<()> {
    lab.write_files("20-renamed", &[("/etc/live", "overridden\n")])?;
    lab.api.delete("machineconfigs", "10-base")?;

    wait_until("the new name", || {
        Ok(blame_live_file(lab)?["overrides"] == json!(["20-renamed"]))
    })?;
    assert_eq!(lab.history()?.len(), 4);
    Ok(())
}

fn the_shell_completes_pool_names(lab: &Lab) -> Result<()> {
    let completions = lab
        .laminate(&["--", "laminate", "history", "w"])
        .env("COMPLETE", "fish")
        .run()?;

    assert_has(&completions, "worker");
    Ok(())
}

fn count_uploads(lab: &Lab) -> usize {
    let requests = lab.registry.requests();
    let uploads = requests.iter().filter(|request| request.method == "POST");
    uploads.count()
}

fn a_rollback_uploads_nothing_and_holds_the_pool(lab: &Lab) -> Result<()> {
    let node = &lab.nodes()[0];
    let uploads_before = count_uploads(lab);

    for expected in ["two\n", "one\n"] {
        lab.laminate(&["rollback", "worker", "--wait"]).run()?;
        assert_eq!(node.text("/etc/live").unwrap(), expected);
        assert_eq!(node.text("/etc/cold"), None);
    }

    lab.api.delete("machineconfigs", "60-b")?;
    lab.settle("worker")?;
    assert_eq!(lab.history()?[0]["outcome"], "Held");
    assert_eq!(node.text("/etc/live").unwrap(), "one\n");
    assert_eq!(count_uploads(lab), uploads_before);

    let mut to_unknown = lab.laminate(&["rollback", "worker", "--to", "99"]);
    assert_has(&to_unknown.refusal()?, "no revision 99");
    Ok(())
}

fn resume_returns_to_the_configs(lab: &Lab) -> Result<()> {
    lab.laminate(&["resume", "worker", "--wait"]).run()?;

    assert_eq!(lab.nodes()[0].text("/etc/live").unwrap(), "two\n");
    assert_eq!(lab.api.list("builds")?.len(), 0);
    Ok(())
}

fn an_old_revision_is_collected(lab: &Lab, oldest: &Value) -> Result<()> {
    lab.configure(json!({"retention": {"revisions": 1}}))?;
    wait_until("revision 1 to be collected", || {
        Ok(lab.api.find("poolrevisions", "worker-1")?.is_none())
    })?;

    let image = oldest["image"].as_str().unwrap();
    lab.registry.crane(&["manifest", image]).refusal()?;
    lab.registry.crane(&["manifest", &lab.base.pinned]).run()?;

    let rendered = oldest["renderedConfig"].as_str().unwrap();
    assert!(lab.api.find("machineconfigs", rendered)?.is_none());
    let stream = lab.api.get("imagestreams", "worker-rendered-config")?;
    assert!(!stream.to_string().contains(rendered));
    Ok(())
}

fn numbering_goes_on_after_a_restart(lab: &Lab, newest_number: u64) -> Result<()> {
    lab.controller.restart()?;

    let config = files_config("50-a", "worker", &[("/etc/live", "three")]);
    roll_out(lab, &config)?;

    assert_eq!(lab.history()?[0]["revision"], newest_number + 1);
    Ok(())
}

#[test]
fn an_image_deleted_from_the_registry_is_made_again_before_any_cordon() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.take_over(json!({}))?;

    the_newest_image_is_made_again(&lab)?;
    an_older_image_is_made_again(&lab)
}

fn the_newest_image_is_made_again(lab: &Lab) -> Result<()> {
    set_paused(lab, true)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.expect("InProgress", "paused")?;
    let watch = NodeWatch::start(&lab.api);
    let image = lab.history()?[0]["image"].as_str().unwrap().to_owned();

    lab.controller.stop()?;
    lab.registry.crane(&["delete", &image]).run()?;
    set_paused(lab, false)?;
    lab.controller.start()?;

    wait_until("the cordon", || Ok(!watch.seen().ever_cordoned.is_empty()))?;
    lab.registry.crane(&["manifest", &image]).run()?;
    lab.settle("worker")
}

/// From its stored config, although its MachineConfigs are gone.
fn an_older_image_is_made_again(lab: &Lab) -> Result<()> {
    let image = lab.history()?[1]["image"].as_str().unwrap().to_owned();
    lab.registry.crane(&["delete", &image]).run()?;

    lab.laminate(&["rollback", "worker"]).run()?;

    wait_until("the rollback", || {
        Ok(lab.annotation("node-1", "mco/currentImage")? == image)
    })
}
