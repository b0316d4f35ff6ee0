use anyhow::Result;
use laminate_e2e::{ControlPlane, Lab, Run, Sandbox, objects, tools, wait_for, wait_until};
use serde_json::{Value, json};

use crate::assert_has;

const OVERRIDE: &str = "zz-laminate-worker";

#[test]
fn install_checks_first_repeats_harmlessly_and_uninstall_leaves_what_is_the_users() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    let versions = || {
        lab.plane
            .kubectl(&[
                "get",
                "deploy,ds,cm,roles",
                "-o",
                "jsonpath={.items[*].metadata.generation}",
            ])
            .run()
    };
    let before = versions()?;
    assert_has(
        &lab.laminate(&["install", "--push-secret", "missing"])
            .refusal()?,
        "Secret laminate/missing does not exist",
    );
    assert_has(
        &lab.laminate(&["install", "--base", &lab.registry.reference("none")])
            .refusal()?,
        "--base",
    );
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.take_over(json!({}))?;
    assert_has(
        &lab.laminate(&["install"]).outcome()?.stderr,
        "DaemonSet laminate-daemon has rolled out",
    );
    assert_eq!(versions()?, before);
    wait_for("a clean bill", || lab.laminate(&["doctor"]).run())?;

    let metrics = laminate_e2e::scrape(&lab.metrics)?;
    assert_has(
        &metrics,
        "laminate_pool_nodes{pool=\"worker\",state=\"installed\"} 2",
    );
    let monitoring = tools::repository().join("manifests/monitoring");
    tools::command("promtool")
        .args(["check", "rules"])
        .arg(monitoring.join("alerts.yaml"))
        .run()?;
    let used = std::fs::read_to_string(monitoring.join("alerts.yaml"))?
        + &std::fs::read_to_string(monitoring.join("dashboard.json"))?;
    for name in used
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("laminate_") && !word.starts_with("laminate_builds"))
    {
        assert_has(&metrics, name);
    }

    // A leader that loses its Lease stops, and another takes over from one that stops.
    let starts = lab.controller.starts();
    lab.api.patch(
        "leases",
        "laminate-controller",
        &json!({"spec": {"holderIdentity": "other"}}),
    )?;
    wait_until(
        "the leader to stop",
        || Ok(lab.controller.starts() > starts),
    )?;
    let standby = laminate_e2e::role(
        &lab.plane,
        "standby",
        "controller",
        &["--identity", "other"],
    )?;
    standby.wait_for("the standby leads", || {
        laminate_e2e::require(standby.log().contains("leading"), "not yet")
    })?;
    assert!(standby.stop()?.success());
    wait_until("the first to lead again", || {
        Ok(lab.api.get("leases", "laminate-controller")?["spec"]["holderIdentity"] == "lab")
    })?;

    lab.plane
        .kubectl(&[
            "delete",
            "validatingadmissionpolicybinding",
            "laminate-daemon",
        ])
        .run()?;
    assert_has(
        &lab.laminate(&["doctor"]).outcome()?.stdout,
        "missing: ValidatingAdmissionPolicyBinding laminate-daemon; run `laminate install`",
    );
    assert_has(
        &lab.laminate(&["uninstall", "-n", "other"]).refusal()?,
        "add `-n laminate`",
    );
    assert_has(&lab.laminate(&["uninstall"]).refusal()?, "--leave-nodes");
    lab.laminate(&["uninstall", "--leave-nodes"]).run()?;
    lab.api.get("machineconfigs", "50-a")?;
    assert!(
        lab.api.get("machineconfigpools", "worker")?["metadata"]["finalizers"].is_null()
            && lab.nodes()[0].text("/etc/a").is_some()
    );
    wait_until("the namespace to go", || {
        Ok(lab.api.find("namespaces", "laminate")?.is_none())
    })
}

#[test]
fn beside_an_mco_laminate_writes_one_machine_config_and_no_node() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    lab.api.create(
        "namespaces",
        &json!({"metadata": {"name": "openshift-machine-config-operator"}}),
    )?;
    lab.api.create(
        "openshift-machine-config-operator/leases",
        &json!({"metadata": {"name": "machine-config"}}),
    )?;
    assert_has(
        &lab.laminate(&["install", "--mode", "DaemonSet"])
            .refusal()?,
        "would fight the live Machine Config Operator",
    );
    let mut infra = objects::pool("infra");
    infra["spec"]["machineConfigSelector"] = json!({"matchExpressions": [{"key": "machineconfiguration.openshift.io/role", "operator": "In", "values": ["worker", "infra"]}]});
    lab.api.create("machineconfigpools", &infra)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;
    lab.laminate(&["enable", "worker"]).run()?;
    lab.expect("Degraded", "pool infra, which is not layered")?;
    lab.api.delete("machineconfigpools", "infra")?;

    let published = |revision: u64| {
        wait_for("the override", || {
            let (newest, config): (Value, _) = (
                lab.history()?.remove(0),
                lab.api.get("machineconfigs", OVERRIDE)?,
            );
            anyhow::ensure!(
                newest["revision"] == revision
                    && config["spec"] == json!({"osImageURL": newest["image"]})
            );
            Ok(newest["image"].clone())
        })
    };
    let first = published(1)?;
    lab.write_files("50-a", &[("/etc/a", "2")])?;
    lab.set_dockerfile("RUN touch /usr/share/a")?;
    assert_ne!(published(2)?, first);
    lab.laminate(&["rollback", "worker", "--to", "1"]).run()?;
    assert_eq!(published(3)?, first);
    assert_has(
        &lab.laminate(&["status", "worker"]).run()?,
        "mode MachineConfig, as a live Machine Config Operator",
    );
    assert_eq!(lab.api.list("machineconfigs")?.len(), 2);
    let forbidden = |call: &laminate_e2e::control_plane::Call| {
        call.is_write()
            && (call.resource == "nodes" || call.resource.starts_with("machineconfigpools"))
    };
    assert_eq!(
        lab.plane
            .calls()?
            .iter()
            .filter(|call| forbidden(call))
            .count(),
        0
    );

    lab.api
        .delete("openshift-machine-config-operator/leases", "machine-config")?;
    wait_until("the override to go", || {
        Ok(lab.api.find("machineconfigs", OVERRIDE)?.is_none())
    })
}

#[test]
fn every_packaging_is_accepted_by_its_tool_and_by_the_api_server() -> Result<()> {
    let (sandbox, manifests) = (Sandbox::new()?, tools::repository().join("manifests"));
    let printed = sandbox.laminate(&["install", "--dry-run"])?.run()?;
    assert!(
        !printed.contains("name: machineconfigs.machineconfiguration")
            && !printed.contains("kind: APIService")
    );
    let plane = ControlPlane::start(&sandbox)?;
    plane
        .kubectl(&["apply", "--server-side", "-f", "-"])
        .run_with(printed.as_bytes())?;
    plane
        .kubectl(&["diff", "--server-side", "-k"])
        .arg(manifests.join("kustomize/base"))
        .run()?;
    plane
        .kubectl(&["apply", "--server-side", "-k"])
        .arg(manifests.join("kustomize/oc-api"))
        .run()?;

    let restricted = json!({"metadata": {"name": "strict", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}});
    plane.api.create("namespaces", &restricted)?;
    for (kind, name, code) in [
        ("deployments", "laminate-controller", 201),
        ("deployments", "laminate-apiserver", 201),
        ("daemonsets", "laminate-daemon", 403),
    ] {
        plane.api.create(
            "strict/serviceaccounts",
            &json!({"metadata": {"name": name}}),
        )?;
        let pod = json!({"metadata": {"name": name}, "spec": plane.api.get(kind, name)?["spec"]["template"]["spec"]});
        assert_eq!(
            plane
                .api
                .request("POST", "/api/v1/namespaces/strict/pods", Some(&pod))?
                .0,
            code,
            "{name}"
        );
    }

    // Under OLM the controller has the bundle's permissions, and creates what the bundle cannot.
    plane
        .kubectl(&[
            "delete",
            "daemonset,validatingadmissionpolicy,validatingadmissionpolicybinding",
            "laminate-daemon",
        ])
        .run()?;
    let csv = std::fs::read_to_string(
        manifests.join("olm/manifests/laminate.clusterserviceversion.yaml"),
    )?;
    let csv: Value = serde_json::from_str(
        &plane
            .kubectl(&["label", "--local", "-f", "-", "a=b", "-o", "json"])
            .run_with(csv.as_bytes())?,
    )?;
    for (kind, field) in [
        ("role", "permissions"),
        ("clusterrole", "clusterPermissions"),
    ] {
        let rules = json!({"rules": csv["spec"]["install"]["spec"][field][0]["rules"]});
        plane
            .kubectl(&[
                "patch",
                kind,
                "laminate-controller",
                "--type=merge",
                "-p",
                &rules.to_string(),
            ])
            .run()?;
    }
    let controller = laminate_e2e::role(
        &plane,
        "controller",
        "controller",
        &["--daemon-image", "image"],
    )?;
    controller.wait_for("it makes the DaemonSet and the pool's CRD", || {
        plane
            .api
            .get("daemonsets", "laminate-daemon")
            .and(plane.api.get("machineconfigpools", ""))
    })?;
    controller.kill();

    let (other, chart) = (
        ControlPlane::start(&Sandbox::new()?)?,
        manifests.join("helm/laminate"),
    );
    other
        .command("helm", &["lint", "--strict"])
        .arg(&chart)
        .run()?;
    other
        .command(
            "helm",
            &[
                "install",
                "laminate",
                "-n",
                "os",
                "--create-namespace",
                "--set",
                "settings.ocApi=true,settings.registry.pullSecret=pull",
            ],
        )
        .arg(&chart)
        .run()?;
    assert_has(
        &other
            .command(tools::laminate()?, &["doctor", "-n", "os"])
            .outcome()?
            .stdout,
        "Secret os/pull does not exist",
    );
    assert_has(
        &other
            .kubectl(&["get", "role", "laminate-daemon", "-n", "os", "-o", "yaml"])
            .run()?,
        "- pull\n",
    );
    Ok(())
}
