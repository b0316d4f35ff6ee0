//! laminate as a part of a cluster: installing, checking and removing it.

use std::fs;

use anyhow::Result;
use laminate_e2e::{Lab, Run, objects, require, role, scrape, tools, wait_for, wait_until};
use serde_json::json;

use crate::{assert_has, manifest};

#[test]
fn install_checks_first_repeats_harmlessly_and_uninstall_leaves_what_is_the_users() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    let generations_before = installed_generations(&lab)?;

    install_refuses_what_does_not_exist(&lab)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.take_over(json!({}))?;

    let again = lab.laminate(&["install"]).outcome()?;
    assert_has(&again.stderr, "DaemonSet laminate-daemon has rolled out");
    assert_eq!(installed_generations(&lab)?, generations_before);
    wait_for("a clean bill", || lab.laminate(&["doctor"]).run())?;

    a_dry_run_on_the_server_shows_an_upgrade(&lab)?;
    assert_eq!(installed_generations(&lab)?, generations_before);

    the_alerts_and_the_dashboard_use_real_metrics(&lab)?;
    leadership_follows_the_lease(&lab)?;
    doctor_names_a_missing_object(&lab)?;
    uninstall_leaves_the_configs_and_the_nodes_files(&lab)
}

fn installed_generations(lab: &Lab) -> Result<String> {
    let generations = "jsonpath={.items[*].metadata.generation}";
    lab.plane
        .kubectl(&["get", "deploy,ds,cm,roles", "-o", generations])
        .run()
}

fn install_refuses_what_does_not_exist(lab: &Lab) -> Result<()> {
    let refusal = lab
        .laminate(&["install", "--push-secret", "missing"])
        .refusal()?;
    assert_has(&refusal, "Secret laminate/missing does not exist");

    let no_base = lab.registry.reference("none");
    let refusal = lab.laminate(&["install", "--base", &no_base]).refusal()?;
    assert_has(&refusal, "--base");
    Ok(())
}

fn a_dry_run_on_the_server_shows_an_upgrade(lab: &Lab) -> Result<()> {
    let dry_run = |args: &[&str]| lab.laminate(&[&["install", "--dry-run=server"], args].concat());
    assert_eq!(dry_run(&[]).run()?, "No changes.");

    lab.api.create(
        "secrets",
        &objects::login_secret("own", "example.com", "YTpi"),
    )?;
    let upgrade = [
        "--image=example.com/laminate:2",
        "--image-pull-secret=own",
        "--oc-api",
    ];
    let shown = dry_run(&upgrade).run()?;
    assert_has(&shown, "DaemonSet laminate-daemon would be changed");
    assert_has(&shown, "Deployment laminate-apiserver would be created");
    for added in ["example.com/laminate:2", "- name: own"] {
        let lines = shown
            .lines()
            .filter(|line| line.starts_with('+') && line.contains(added));
        assert_eq!(lines.count(), 2, "{shown}");
    }

    let changes = dry_run(&upgrade).args(["-o", "json"]).json()?;
    assert_eq!(changes[0]["name"], "laminate-settings");
    Ok(())
}

fn the_alerts_and_the_dashboard_use_real_metrics(lab: &Lab) -> Result<()> {
    let metrics = scrape(&lab.metrics)?;
    let installed = "laminate_pool_nodes{pool=\"worker\",state=\"installed\"} 2";
    assert_has(&metrics, installed);

    let alerts = manifest("monitoring/alerts.yaml");
    tools::command("promtool")
        .args(["check", "rules"])
        .arg(&alerts)
        .run()?;

    let mut queries = fs::read_to_string(alerts)?;
    queries += &fs::read_to_string(manifest("monitoring/dashboard.json"))?;
    for word in queries.split(|c: char| !c.is_ascii_lowercase() && c != '_') {
        if word.starts_with("laminate_") && !word.starts_with("laminate_builds") {
            assert_has(&metrics, word);
        }
    }
    Ok(())
}

/// A leader that loses its Lease stops, and another takes over from one that stops.
fn leadership_follows_the_lease(lab: &Lab) -> Result<()> {
    let starts = lab.controller.starts();
    let taken = json!({"spec": {"holderIdentity": "other"}});
    lab.api.patch("leases", "laminate-controller", &taken)?;
    let has_restarted = || Ok(lab.controller.starts() > starts);
    wait_until("the leader to stop", has_restarted)?;

    let identity = ["--identity", "other"];
    let standby = role(&lab.plane, "standby", "controller", &identity)?;
    standby.wait_for("the standby leads", || {
        require(standby.log().contains("leading"), "not yet")
    })?;

    assert!(standby.stop()?.success());
    wait_until("the first to lead again", || {
        let lease = lab.api.get("leases", "laminate-controller")?;
        Ok(lease["spec"]["holderIdentity"] == "lab")
    })
}

fn doctor_names_a_missing_object(lab: &Lab) -> Result<()> {
    let kind = "validatingadmissionpolicybinding";
    lab.plane
        .kubectl(&["delete", kind, "laminate-daemon"])
        .run()?;

    let doctor = lab.laminate(&["doctor"]).outcome()?;

    assert_has(
        &doctor.stdout,
        "missing: ValidatingAdmissionPolicyBinding laminate-daemon; run `laminate install`",
    );
    Ok(())
}

fn uninstall_leaves_the_configs_and_the_nodes_files(lab: &Lab) -> Result<()> {
    let refusal = lab.laminate(&["uninstall", "-n", "other"]).refusal()?;
    assert_has(&refusal, "add `-n laminate`");
    let refusal = lab.laminate(&["uninstall"]).refusal()?;
    assert_has(&refusal, "--leave-nodes");

    lab.laminate(&["uninstall", "--leave-nodes"]).run()?;

    lab.api.get("machineconfigs", "50-a")?;
    let pool = lab.api.get("machineconfigpools", "worker")?;
    assert!(pool["metadata"]["finalizers"].is_null());
    assert!(lab.nodes()[0].text("/etc/a").is_some());
    wait_until("the namespace to go", || {
        Ok(lab.api.find("namespaces", "laminate")?.is_none())
    })
}
