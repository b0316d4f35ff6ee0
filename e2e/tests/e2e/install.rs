//! laminate as a part of a cluster: installing, checking and removing it, running it beside a
//! Machine Config Operator, and the packagings under `manifests/`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use laminate_e2e::{
    ControlPlane, Lab, Run, Sandbox, objects, require, role, scrape, tools, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::assert_has;

/// The MachineConfig by which laminate hands its image to an MCO.
const OVERRIDE: &str = "zz-laminate-worker";
const MCO_LEASES: &str = "openshift-machine-config-operator/leases";

fn manifest(path: &str) -> PathBuf {
    tools::repository().join("manifests").join(path)
}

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

#[test]
fn beside_an_mco_laminate_writes_one_machine_config_and_no_node() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let namespace = json!({"metadata": {"name": "openshift-machine-config-operator"}});
    lab.api.create("namespaces", &namespace)?;
    let lease = json!({"metadata": {"name": "machine-config"}});
    lab.api.create(MCO_LEASES, &lease)?;

    daemon_set_mode_is_refused(&lab)?;
    an_override_that_another_pool_would_select_is_refused(&lab)?;
    the_override_follows_the_revisions(&lab)?;
    no_node_or_pool_was_written(&lab)?;

    // The pinned image has no configs in it, so it must not go to the daemon.
    lab.api.delete(MCO_LEASES, "machine-config")?;
    lab.expect("Degraded", "was not made for mode DaemonSet")?;
    lab.api.get("machineconfigs", OVERRIDE)?;

    lab.laminate(&["resume", "worker"]).run()?;
    wait_until("the override to go", || {
        Ok(lab.api.find("machineconfigs", OVERRIDE)?.is_none())
    })
}

fn daemon_set_mode_is_refused(lab: &Lab) -> Result<()> {
    let refusal = lab
        .laminate(&["install", "--mode", "DaemonSet"])
        .refusal()?;

    assert_has(&refusal, "would fight the live Machine Config Operator");
    Ok(())
}

fn an_override_that_another_pool_would_select_is_refused(lab: &Lab) -> Result<()> {
    let both_roles = json!({
        "key": "machineconfiguration.openshift.io/role",
        "operator": "In",
        "values": ["worker", "infra"],
    });
    let mut infra = objects::pool("infra");
    infra["spec"]["machineConfigSelector"] = json!({"matchExpressions": [both_roles]});
    lab.api.create("machineconfigpools", &infra)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;

    lab.laminate(&["enable", "worker"]).run()?;

    lab.expect("Degraded", "pool infra, which is not layered")?;
    lab.api.delete("machineconfigpools", "infra")
}

/// Waits until this revision is the newest and the override names its image, which is returned.
fn wait_for_override(lab: &Lab, revision: u64) -> Result<Value> {
    wait_for("the override", || {
        let newest = lab.history()?.remove(0);
        let config = lab.api.get("machineconfigs", OVERRIDE)?;

        ensure!(newest["revision"] == revision);
        ensure!(config["spec"] == json!({"osImageURL": newest["image"]}));
        Ok(newest["image"].clone())
    })
}

fn the_override_follows_the_revisions(lab: &Lab) -> Result<()> {
    let first_image = wait_for_override(lab, 1)?;

    lab.write_files("50-a", &[("/etc/a", "2")])?;
    lab.set_dockerfile("RUN touch /usr/share/a")?;
    assert_ne!(wait_for_override(lab, 2)?, first_image);

    lab.laminate(&["rollback", "worker", "--to", "1"]).run()?;
    assert_eq!(wait_for_override(lab, 3)?, first_image);

    let status = lab.laminate(&["status", "worker"]).run()?;
    let mode = "mode MachineConfig, as a live Machine Config Operator";
    assert_has(&status, mode);
    assert_eq!(lab.api.list("machineconfigs")?.len(), 2);
    Ok(())
}

fn no_node_or_pool_was_written(lab: &Lab) -> Result<()> {
    let calls = lab.plane.calls()?;
    let forbidden = calls
        .iter()
        .filter(|call| call.is_write())
        .filter(|call| call.resource == "nodes" || call.resource.starts_with("machineconfigpools"));

    assert_eq!(forbidden.count(), 0);
    Ok(())
}

#[test]
fn every_packaging_is_accepted_by_its_tool_and_by_the_api_server() -> Result<()> {
    let sandbox = Sandbox::new()?;
    let printed = sandbox.laminate(&["install", "--dry-run"])?.run()?;
    assert!(!printed.contains("name: machineconfigs.machineconfiguration"));
    assert!(!printed.contains("kind: APIService"));

    let plane = ControlPlane::start(&sandbox)?;
    plane
        .kubectl(&["apply", "--server-side", "-f", "-"])
        .run_with(printed.as_bytes())?;

    kustomize_gives_the_same_objects(&plane)?;
    only_the_daemon_needs_a_privileged_namespace(&plane)?;
    under_olm_the_controller_creates_what_the_bundle_cannot(&plane)?;
    the_helm_chart_passes_its_settings_on()
}

fn kustomize_gives_the_same_objects(plane: &ControlPlane) -> Result<()> {
    plane
        .kubectl(&["diff", "--server-side", "-k"])
        .arg(manifest("kustomize/base"))
        .run()?;

    plane
        .kubectl(&["apply", "--server-side", "-k"])
        .arg(manifest("kustomize/oc-api"))
        .run()?;
    Ok(())
}

fn only_the_daemon_needs_a_privileged_namespace(plane: &ControlPlane) -> Result<()> {
    let api = &plane.api;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    let namespace = json!({"metadata": {"name": "strict", "labels": labels}});
    api.create("namespaces", &namespace)?;

    for (kind, name, expected_code) in [
        ("deployments", "laminate-controller", 201),
        ("deployments", "laminate-apiserver", 201),
        ("daemonsets", "laminate-daemon", 403),
    ] {
        let account = json!({"metadata": {"name": name}});
        api.create("strict/serviceaccounts", &account)?;
        let workload = api.get(kind, name)?;
        let pod = json!({"metadata": {"name": name}, "spec": workload["spec"]["template"]["spec"]});

        let (code, _) = api.request("POST", "/api/v1/namespaces/strict/pods", Some(&pod))?;

        assert_eq!(code, expected_code, "{name}");
    }
    Ok(())
}

fn under_olm_the_controller_creates_what_the_bundle_cannot(plane: &ControlPlane) -> Result<()> {
    let kinds = "daemonset,validatingadmissionpolicy,validatingadmissionpolicybinding";
    plane.kubectl(&["delete", kinds, "laminate-daemon"]).run()?;
    grant_the_bundles_permissions(plane)?;

    let daemon_image = ["--daemon-image", "image"];
    let controller = role(plane, "controller", "controller", &daemon_image)?;

    controller.wait_for("it makes the DaemonSet and the pool's CRD", || {
        let daemon_set = plane.api.get("daemonsets", "laminate-daemon");
        let pools = plane.api.get("machineconfigpools", "");
        daemon_set.and(pools)
    })?;
    controller.kill();
    Ok(())
}

/// Replaces the controller's rules by those of the ClusterServiceVersion.
fn grant_the_bundles_permissions(plane: &ControlPlane) -> Result<()> {
    let path = manifest("olm/manifests/laminate.clusterserviceversion.yaml");
    let yaml = fs::read_to_string(path)?;
    // kubectl serves only to turn YAML into JSON.
    let converted = plane
        .kubectl(&["label", "--local", "-f", "-", "a=b", "-o", "json"])
        .run_with(yaml.as_bytes())?;
    let csv: Value = serde_json::from_str(&converted)?;

    for (kind, field) in [
        ("role", "permissions"),
        ("clusterrole", "clusterPermissions"),
    ] {
        let patch = json!({"rules": csv["spec"]["install"]["spec"][field][0]["rules"]});
        plane
            .kubectl(&["patch", kind, "laminate-controller", "--type=merge"])
            .args(["-p", &patch.to_string()])
            .run()?;
    }
    Ok(())
}

fn the_helm_chart_passes_its_settings_on() -> Result<()> {
    let plane = ControlPlane::start(&Sandbox::new()?)?;
    let chart = manifest("helm/laminate");
    plane
        .command("helm", &["lint", "--strict"])
        .arg(&chart)
        .run()?;

    let settings = "settings.ocApi=true,settings.registry.pullSecret=pull";
    plane
        .command("helm", &["install", "laminate", "-n", "os"])
        .args(["--create-namespace", "--set", settings])
        .arg(&chart)
        .run()?;

    let doctor = plane
        .command(tools::laminate()?, &["doctor", "-n", "os"])
        .outcome()?;
    assert_has(&doctor.stdout, "Secret os/pull does not exist");

    let daemon_role = plane
        .kubectl(&["get", "role", "laminate-daemon", "-n", "os", "-o", "yaml"])
        .run()?;
    assert_has(&daemon_role, "- pull\n");
    Ok(())
}
