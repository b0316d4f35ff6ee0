use anyhow::Result;
use laminate_e2e::watch::NodeWatch;
use laminate_e2e::{Lab, Run, files_config, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, live, roll_out};

#[test]
fn edits_are_previewed_recorded_compared_undone_and_collected() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    lab.write_files("10-base", &[("/etc/live", "overridden\n")])?;
    let take_over = lab.laminate(&["plan", "worker", "-o", "json"]).json()?;
    assert_eq!(
        (&take_over[0]["takeOver"], &take_over[0]["nodes"]["reboot"]),
        (&json!(true), &json!(1))
    );
    lab.take_over(live(&["/etc/live"]))?;
    assert_eq!(take_over[0]["image"], lab.history()?[0]["image"]);

    for (name, path, text, reboots) in [
        ("50-a", "/etc/live", "one\n", 0),
        ("50-a", "/etc/live", "two\n", 0),
        ("60-b", "/etc/cold", "x", 1),
    ] {
        let (config, boots) = (files_config(name, "worker", &[(path, text)]), node.boots());
        let plan = lab
            .laminate(&[
                "plan",
                "worker",
                "-f",
                "-",
                "-o",
                "json",
                "--detailed-exitcode",
            ])
            .outcome_with(config.to_string().as_bytes())?;
        let predicted: Value = serde_json::from_str(&plan.stdout)?;
        assert_eq!(
            (
                plan.code,
                &predicted[0]["nodes"]["reboot"],
                &predicted[0]["nodes"]["live"]
            ),
            (Some(2), &json!(reboots), &json!(1 - reboots))
        );
        assert_has(predicted[0]["reason"].as_str().unwrap(), path);
        roll_out(&lab, &config)?;
        assert_eq!(
            (node.boots() - boots, &lab.history()?[0]["image"]),
            (reboots, &predicted[0]["image"])
        );
    }
    lab.laminate(&["plan", "worker", "--detailed-exitcode"])
        .run()?;
    assert_has(
        &lab.laminate(&["plan", "worker", "--delete", "60-b"])
            .run()?,
        "removed /etc/cold",
    );
    let causes: Vec<Value> = lab
        .history()?
        .iter()
        .map(|entry| entry["cause"].clone())
        .collect();
    assert_eq!(
        causes,
        ["added 60-b", "edited 50-a", "added 50-a", "pool taken over"]
    );
    assert_has(
        &lab.laminate(&["diff", "worker", "2", "3"]).run()?,
        "-one\n+two",
    );
    let blame = lab
        .laminate(&["blame", "worker", "/etc/live", "-o", "json"])
        .json()?;
    assert_eq!(
        (
            &blame["machineConfig"],
            &blame["overrides"],
            &blame["revision"]
        ),
        (&json!("50-a"), &json!(["10-base"]), &json!(3))
    );
    // A renamed config makes no revision, and is named all the same.
    lab.write_files("20-renamed", &[("/etc/live", "overridden\n")])?;
    lab.api.delete("machineconfigs", "10-base")?;
    wait_until("the new name", || {
        Ok(lab
            .laminate(&["blame", "worker", "/etc/live", "-o", "json"])
            .json()?["overrides"]
            == json!(["20-renamed"]))
    })?;
    assert_eq!(lab.history()?.len(), 4);
    assert_has(
        &lab.laminate(&["--", "laminate", "history", "w"])
            .env("COMPLETE", "fish")
            .run()?,
        "worker",
    );

    let uploads = || {
        lab.registry
            .requests()
            .iter()
            .filter(|request| request.method == "POST")
            .count()
    };
    let before = uploads();
    for expected in ["two\n", "one\n"] {
        lab.laminate(&["rollback", "worker", "--wait"]).run()?;
        assert_eq!(
            (node.text("/etc/live").unwrap(), node.text("/etc/cold")),
            (expected.into(), None)
        );
    }
    lab.api.delete("machineconfigs", "60-b")?;
    lab.settle("worker")?;
    assert_eq!(
        (
            &lab.history()?[0]["outcome"],
            node.text("/etc/live").unwrap(),
            uploads()
        ),
        (&json!("Held"), "one\n".into(), before)
    );
    assert_has(
        &lab.laminate(&["rollback", "worker", "--to", "99"])
            .refusal()?,
        "no revision 99",
    );
    lab.laminate(&["resume", "worker", "--wait"]).run()?;
    assert_eq!(
        (
            node.text("/etc/live").unwrap(),
            lab.api.list("builds")?.len()
        ),
        ("two\n".into(), 0)
    );

    let history = lab.history()?;
    let (first, last) = (
        history.last().unwrap(),
        history[0]["revision"].as_u64().unwrap(),
    );
    lab.configure(json!({"retention": {"revisions": 1}}))?;
    wait_until("revision 1 to be collected", || {
        Ok(lab.api.find("poolrevisions", "worker-1")?.is_none())
    })?;
    lab.registry
        .crane(&["manifest", first["image"].as_str().unwrap()])
        .refusal()?;
    lab.registry.crane(&["manifest", &lab.base.pinned]).run()?;
    let rendered = first["renderedConfig"].as_str().unwrap();
    assert!(
        lab.api.find("machineconfigs", rendered)?.is_none()
            && !lab
                .api
                .get("imagestreams", "worker-rendered-config")?
                .to_string()
                .contains(rendered)
    );
    lab.controller.restart()?;
    roll_out(
        &lab,
        &files_config("50-a", "worker", &[("/etc/live", "three")]),
    )?;
    assert_eq!(lab.history()?[0]["revision"], last + 1);
    Ok(())
}

#[test]
fn an_image_deleted_from_the_registry_is_made_again_before_any_cordon() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.take_over(json!({}))?;
    lab.api.patch(
        "machineconfigpools",
        "worker",
        &json!({"spec": {"paused": true}}),
    )?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.expect("InProgress", "paused")?;
    let (watch, image) = (
        NodeWatch::start(&lab.api),
        lab.history()?[0]["image"].as_str().unwrap().to_owned(),
    );
    lab.controller.stop()?;
    lab.registry.crane(&["delete", &image]).run()?;
    lab.api.patch(
        "machineconfigpools",
        "worker",
        &json!({"spec": {"paused": false}}),
    )?;
    lab.controller.start()?;
    wait_until("the cordon", || Ok(!watch.seen().ever_cordoned.is_empty()))?;
    lab.registry.crane(&["manifest", &image]).run()?;
    lab.settle("worker")?;

    // An older image is made again from its stored config, although its MachineConfigs are gone.
    let first = lab.history()?[1]["image"].as_str().unwrap().to_owned();
    lab.registry.crane(&["delete", &first]).run()?;
    lab.laminate(&["rollback", "worker"]).run()?;
    wait_until("the rollback", || {
        Ok(lab.annotation("node-1", "mco/currentImage")? == first)
    })
}
