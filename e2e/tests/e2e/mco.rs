//! Beside a Machine Config Operator. None runs here: the tests make the objects that mark one.

use anyhow::{Result, ensure};
use laminate_e2e::objects::{self, login_secret, text};
use laminate_e2e::quirks::{PULL_LOGIN, PUSH_LOGIN, Quirks, Service};
use laminate_e2e::{Lab, Run, holds, machine_config, scrape, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, push_marked_base};

/// The MachineConfig by which laminate hands its image to an MCO.
const OVERRIDE: &str = "zz-laminate-worker";
const MCO_LEASES: &str = "openshift-machine-config-operator/leases";
const MCO_GROUP: &str = "machineconfiguration.openshift.io";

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
        let newest = lab.history()?.first().cloned().unwrap_or_default();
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
fn beside_an_mco_the_base_is_the_releases_or_the_users_and_the_mco_must_be_able_to_pull()
-> Result<()> {
    let lab = Lab::with_nodes(0)?;
    let of_release = Quirks::start(&lab.registry, Service::Zot)?;
    let own = Quirks::start(&lab.registry, Service::Zot)?;
    let base = lab
        .base
        .pinned
        .replace(&lab.registry.host, &of_release.host);
    declare_release(&lab, &base)?;

    lab.api.create(
        "namespaces",
        &json!({"metadata": {"name": "openshift-config"}}),
    )?;
    set_global_logins(&lab, &[&of_release.host])?;
    lab.api
        .create("secrets", &login_secret("push", &own.host, PUSH_LOGIN))?;
    let registry = json!({"repository": format!("{}/laminate", own.host), "pushSecret": "push"});
    lab.change_settings(&json!({"registry": registry}))?;

    lab.laminate(&["enable", "worker"]).run()?;
    lab.expect("ImageBuildDegraded", "Secret openshift-config/pull-secret")?;
    assert_eq!(lab.api.find("machineconfigs", OVERRIDE)?, None);

    set_global_logins(&lab, &[&of_release.host, &own.host])?;
    wait_for_override(&lab, 1)?;
    assert_eq!(base_in_use(&lab)?, base);

    a_users_os_image_is_the_base(&lab)?;

    let disabled = lab
        .laminate(&["disable", "worker", "--no-wait"])
        .outcome()?;
    assert_has(&disabled.stderr, "even through cluster upgrades");
    Ok(())
}

fn a_users_os_image_is_the_base(lab: &Lab) -> Result<()> {
    assert!(!holds(
        &lab.api.get("layeredpools", "worker")?,
        "OffRelease"
    ));
    let users = push_marked_base(lab, "users", &lab.registry.reference("os/users:1"))?;

    let config = machine_config("60-os", "worker", json!({"osImageURL": users}));
    lab.api.create("machineconfigs", &config)?;

    wait_for_override(lab, 2)?;
    assert_eq!(base_in_use(lab)?, users);
    lab.expect("OffRelease", "a cluster upgrade completes")?;
    assert_has(
        &scrape(&lab.metrics)?,
        "laminate_pool_off_release{pool=\"worker\"} 1",
    );

    let plans = lab.laminate(&["plan", "worker", "-o", "json"]).json()?;
    assert_eq!(plans[0]["changed"], false);
    Ok(())
}

fn base_in_use(lab: &Lab) -> Result<String> {
    let mut revisions = lab.api.list("poolrevisions")?;

    Ok(text(&revisions.pop().unwrap()["spec"]["base"]).to_owned())
}

fn set_global_logins(lab: &Lab, hosts: &[&str]) -> Result<()> {
    let mut logins = json!({});
    for host in hosts {
        logins["auths"][host] = json!({"auth": PULL_LOGIN});
    }

    let mut secret = login_secret("pull-secret", "", "");
    secret["stringData"][".dockerconfigjson"] = json!(logins.to_string());
    lab.api.apply("openshift-config/secrets", &secret)?;
    Ok(())
}

/// A ControllerConfig, with no more of its kind than laminate reads.
fn declare_release(lab: &Lab, base: &str) -> Result<()> {
    let crd = objects::schemaless_crd(MCO_GROUP, "ControllerConfig", "Cluster");
    lab.api.create("customresourcedefinitions", &crd)?;

    let config = json!({
        "apiVersion": format!("{MCO_GROUP}/v1"),
        "kind": "ControllerConfig",
        "metadata": {"name": "machine-config-controller"},
        "spec": {"baseOSContainerImage": base},
    });
    wait_for("the kind", || lab.plane.apply(&config))
}
