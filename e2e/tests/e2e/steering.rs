//! Gates, checks, holds and pools in order, against a real Prometheus and the real Job controller.
//!
//! No container runs in a lab, so a test ends each Job's pod. `make e2e-cluster` runs them.

use std::fs;

use anyhow::{Context, Result};
use laminate_e2e::objects::{self, text};
use laminate_e2e::prometheus::{self, Prometheus, SERVICE_CONFIG};
use laminate_e2e::{Lab, Run, files_config, scrape, story, wait_for, wait_until};
use serde_json::{Value, json};

use crate::{assert_has, doctor_says, live};

const ALERTS: &str = r#"ALERTS{severity="critical"}"#;

fn steer(lab: &Lab, rollout: Value) -> Result<()> {
    lab.configure(json!({"rollout": rollout}))
}

fn contents(lab: &Lab) -> Vec<String> {
    let nodes = lab.nodes();
    let contents = nodes.iter().map(|node| node.text("/etc/a"));

    contents.map(Option::unwrap_or_default).collect()
}

#[test]
fn a_bad_edit_stops_in_staging_and_its_correction_brings_the_very_build_that_was_tried()
-> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let _prometheus = story::staging::tell(&lab, &|_| {})?;

    let patch =
        |pool: &str, spec: Value| lab.api.patch("layeredpools", pool, &json!({"spec": spec}));
    patch(
        "staging",
        json!({"rollout": {"checks": null, "nodeTimeout": "15m"}}),
    )?;
    lab.write_files("50-web", &[(SERVICE_CONFIG, "workers 8\n")])?;

    // Both get it at once, as from one commit.
    lab.controller.kill();
    let dockerfile = json!({"dockerfile": "RUN cat /proc/sys/kernel/random/uuid >/usr/share/id"});
    patch("worker", dockerfile.clone())?;
    patch("staging", dockerfile)?;
    lab.controller.start()?;
    lab.settle("worker")?;

    let ids: Vec<Option<String>> = lab
        .nodes()
        .iter()
        .map(|node| node.text("/usr/share/id"))
        .collect();
    assert!(
        ids[0].is_some() && ids.iter().all(|id| *id == ids[0]),
        "{ids:?}"
    );
    assert_eq!(lab.api.list("builds")?.len(), 1);

    patch("staging", json!({"rollout": {"after": {"pool": "worker"}}}))?;
    lab.expect(
        "ConfigWarnings",
        "in a circle, worker after staging after worker",
    )?;
    Ok(())
}

#[test]
fn gates_checks_and_holds_steer_a_pool() -> Result<()> {
    let lab = Lab::with_nodes(2)?;
    lab.take_over(live(&["/etc/a"]))?;
    let prometheus = Prometheus::start_secured(&lab)?;

    each_mistake_is_reported_when_it_is_applied(&lab, &prometheus)?;
    an_alert_or_no_answer_holds_the_rollout(&lab, &prometheus)?;
    a_pod_and_a_hold_keep_their_nodes_out(&lab)?;
    a_hurried_rollback_skips_the_window_and_the_alert(&lab, &prometheus)?;
    jobs_are_started_once_and_owed_even_for_a_node_that_is_deleted(&lab)
}

fn set_secret(lab: &Lab, entries: Value) -> Result<()> {
    let secret = objects::secret("prometheus", entries);

    lab.api.apply("secrets", &secret).map(drop)
}

fn each_mistake_is_reported_when_it_is_applied(lab: &Lab, prometheus: &Prometheus) -> Result<()> {
    let ask = |query: &str| steer(lab, json!({"gates": [prometheus.probe("quiet", query)]}));

    ask("ALERTS{")?;
    lab.expect(
        "Degraded",
        "gates[quiet]: Secret laminate/prometheus does not exist",
    )?;

    set_secret(
        lab,
        json!({"username": prometheus::USER, "password": "guess"}),
    )?;
    lab.expect("Degraded", "put its CA in `secret`")?;

    let authority = fs::read_to_string(prometheus.authority.as_ref().context("it has no TLS")?)?;
    set_secret(lab, json!({"ca.crt": authority}))?;
    lab.expect("Degraded", "the server answers 401")?;

    // As `echo` and a file leave it.
    set_secret(
        lab,
        json!({"password": format!("{}\n", prometheus::PASSWORD)}),
    )?;
    lab.expect("Degraded", "rejects the query: invalid parameter")?;

    ask("1")?;
    lab.expect("Degraded", "returns one value, and no series")?;

    ask("vector(123456789)[200m:100ms]")?;
    lab.expect("ConfigWarnings", "the answer is over 1 MiB")?;

    steer(
        lab,
        json!({"gates": [{"name": "ceph", "job": {"cronJob": "nope"}}]}),
    )?;
    lab.expect(
        "Degraded",
        "gates[ceph]: CronJob laminate/nope does not exist",
    )?;
    assert_eq!(
        doctor_says(lab, "pool worker gate ceph", "does not exist")?["ok"],
        false
    );

    ask(ALERTS)?;
    lab.settle("worker")?;
    doctor_says(lab, "pool worker gate quiet", "quiet for node-1").map(drop)
}

fn an_alert_or_no_answer_holds_the_rollout(lab: &Lab, prometheus: &Prometheus) -> Result<()> {
    prometheus.set_outage(true)?;
    lab.write_files("50-a", &[("/etc/a", "1")])?;

    lab.expect(
        "InProgress",
        r#"waiting for gate quiet: ALERTS{alertname="WebErrors""#,
    )?;
    doctor_says(lab, "pool worker gate quiet", "objects for node-1")?;
    wait_until("the metric", || {
        let series = r#"laminate_pool_waiting_nodes{pool="worker",reason="WaitingForGate"} 2"#;
        Ok(scrape(&lab.metrics)?.contains(series))
    })?;

    prometheus.process.kill();
    lab.expect("InProgress", "gate quiet has no answer")?;
    assert_eq!(contents(lab), ["", ""]);

    prometheus.process.start()?;
    prometheus.set_outage(false)?;
    let mut watch = lab.laminate(&["status", "--watch", "--wait", "--timeout", "150s"]);
    assert_has(
        &watch.run()?,
        "worker  revision 2  [########################]  2 of 2",
    );

    assert!(!scrape(&lab.metrics)?.contains("WaitingForGate"));
    assert!(!lab.logs().contains(prometheus::PASSWORD));
    Ok(())
}

fn a_pod_and_a_hold_keep_their_nodes_out(lab: &Lab) -> Result<()> {
    let labels = json!({"app": "trainer"});
    let spec = json!({"nodeName": "node-1", "containers": [{"name": "a", "image": "a"}]});
    let pod = json!({"metadata": {"name": "trainer", "labels": labels}, "spec": spec});
    lab.api.create("default/pods", &pod)?;
    steer(
        lab,
        json!({"gates": [{"name": "training", "pods": {"matchLabels": labels}}]}),
    )?;

    let misspelt = lab.laminate(&["hold", "node-1", "node-9"]).refusal()?;
    assert_has(&misspelt, "there is no Node node-9");
    lab.laminate(&["hold", "node-2", "--reason", "new disk"])
        .run()?;

    let edit = files_config("50-a", "worker", &[("/etc/a", "2")]);
    let file = lab.sandbox.write("edit.json", edit.to_string())?;
    let plan = lab.laminate(&["plan", "worker", "-f"]).arg(file).run()?;
    assert_has(&plan, "node-1 would wait for gate training");
    assert_has(&plan, "node-2 would wait for `laminate release` (new disk)");

    lab.api.apply("machineconfigs", &edit)?;
    lab.expect("InProgress", "pod default/trainer runs on node-1")?;
    lab.api.delete("default/pods", "trainer")?;
    lab.expect("InProgress", "node-2 is held: new disk")?;
    assert_eq!(contents(lab), ["2", "1"]);

    lab.laminate(&["release", "node-2"]).run()?;
    lab.settle("worker")
}

fn a_hurried_rollback_skips_the_window_and_the_alert(
    lab: &Lab,
    prometheus: &Prometheus,
) -> Result<()> {
    let mut date = laminate_e2e::tools::command("date");
    let closed_day = date
        .args(["-u", "-d", "+3 days", "+%a"])
        .env("LC_ALL", "C")
        .run()?;
    let windows = json!([{"days": [closed_day], "start": "01:00", "end": "02:00"}]);
    steer(
        lab,
        json!({"windows": windows, "gates": [prometheus.probe("quiet", ALERTS)]}),
    )?;
    prometheus.set_outage(true)?;

    lab.laminate(&["rollback", "worker"]).run()?;
    lab.expect("InProgress", "maintenance window")?;

    lab.laminate(&["rollback", "worker", "--now"]).run()?;
    lab.settle("worker")?;
    assert_eq!(contents(lab), ["1", "1"]);

    steer(lab, json!({"windows": null, "gates": null}))
}

fn jobs_are_started_once_and_owed_even_for_a_node_that_is_deleted(lab: &Lab) -> Result<()> {
    for name in ["set", "unset"] {
        let mut cron_job = objects::cron_job(name, "unused", "true");
        // The scheduler might choose the node that is deleted.
        cron_job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["nodeName"] = json!("node-2");
        lab.plane.apply(cron_job)?;
    }
    let job = |name: &str| json!([{"name": name, "job": {"cronJob": name}}]);
    let order = json!([{"matchLabels": {"kubernetes.io/hostname": "node-2"}}]);
    steer(
        lab,
        json!({"gates": job("set"), "checks": job("unset"), "order": order}),
    )?;
    lab.laminate(&["resume", "worker"]).run()?;

    lab.expect("InProgress", "preparing node-2 for gate set: Job gate-set-")?;
    lab.controller.restart()?;
    end_pod(lab, "gate-set", "node-2")?;

    lab.expect(
        "InProgress",
        "waiting for check unset on node-2: Job check-unset-",
    )?;
    assert_eq!(contents(lab), ["1", "2"]);
    lab.controller.kill();
    end_pod(lab, "check-unset", "node-2")?;
    lab.controller.start()?;

    lab.expect("InProgress", "preparing node-1 for gate set: Job gate-set-")?;
    lab.nodes()[0].daemon.kill();
    lab.api.delete("nodes", "node-1")?;
    end_pod(lab, "gate-set", "node-1")?;
    end_pod(lab, "check-unset", "node-1")?;

    lab.settle("worker")?;
    let mut creations = lab.plane.calls()?;
    creations.retain(|call| call.verb == "create" && call.resource == "jobs" && call.status == 201);
    assert_eq!(creations.len(), 4);
    Ok(())
}

/// Waits for the running pod of this Job for this node, and lets it succeed.
fn end_pod(lab: &Lab, job: &str, node: &str) -> Result<()> {
    let is_wanted = |pod: &Value| {
        let variable = &pod["spec"]["containers"][0]["env"][0];

        objects::name(pod).starts_with(job)
            && (text(&variable["name"]), text(&variable["value"])) == ("LAMINATE_NODE", node)
            && pod["status"]["phase"] == "Running"
    };
    let pod = wait_for(&format!("a pod of {job} for {node}"), || {
        let pods = lab.api.list("pods")?;
        pods.into_iter().find(is_wanted).context("there is none")
    })?;

    let succeeded = json!({"status": {"phase": "Succeeded"}});
    let status = format!("{}/status", objects::name(&pod));
    lab.api.patch("pods", &status, &succeeded).map(drop)
}
