//! The decision against tables of objects, and the watches against a scripted API server.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use kube::api::PartialObjectMeta;
use kube::client::Body;
use kube::core::DeserializeGuard;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client};
use serde_json::{Value, json};

use super::decision::{Decision, Facts, Outcome, decide};
use super::watch::{Event, Tasks};
use crate::api::condition::Condition;
use crate::api::machine_config::{self, MachineConfig};
use crate::api::pool::MachineConfigPool;
use crate::api::{describe, names};
use crate::plan::inputs;

/// One pool's objects. A null one does not exist.
struct Objects {
    pool: Value,
    layered: Value,
    config: Value,
    build_inputs: &'static str,
    node_configs: Option<&'static str>,
}

type Change = fn(&mut Objects);

impl Objects {
    fn at_rest() -> Self {
        let pool = json!({
            "metadata": {
                "name": "worker",
                "labels": {names::LAYERED: ""},
                "finalizers": [names::FINALIZER],
            },
            "spec": {"machineConfigSelector": {"matchLabels": {"role": "worker"}}},
        });
        let mut layered = json!({
            "metadata": {"name": "worker", "generation": 1},
            "spec": {},
            "status": {
                "observedBuildInputs": "builds",
                "revision": 7,
                "nodes": {"total": 2},
                "conditions": [Condition::new("InProgress", false, "UpToDate", "")],
            },
        });
        let config = json!({
            "metadata": {"uid": "a", "generation": 1, "labels": {"role": "worker"}},
        });

        let configs = inputs::of_configs(&parse(&pool), &[parse::<MachineConfig>(&config)]);
        let observed = inputs::fingerprint(&parse(&pool), &parse(&layered), &configs);
        layered["status"]["observedInputs"] = json!(observed);

        Self {
            pool,
            layered,
            config,
            build_inputs: "builds",
            node_configs: Some(""),
        }
    }

    fn decide_after(changes: &[Change]) -> Decision {
        let mut objects = Self::at_rest();
        for change in changes {
            change(&mut objects);
        }

        decide(&Facts {
            name: "worker",
            pool: parse(&objects.pool),
            layered: parse(&objects.layered),
            configs: &[parse(&objects.config)],
            build_inputs: objects.build_inputs.to_owned(),
            node_configs: objects.node_configs.map(str::to_owned),
        })
    }

    fn add_condition(&mut self, kind: &str, reason: &str, message: &str) {
        let conditions = self.layered["status"]["conditions"].as_array_mut().unwrap();
        conditions.retain(|condition| condition["type"] != kind);
        conditions.push(json!(Condition::new(kind, true, reason, message)));
    }
}

fn parse<T: serde::de::DeserializeOwned>(object: &Value) -> T {
    serde_json::from_str(&object.to_string()).unwrap()
}

fn lines(decision: &Decision) -> Vec<String> {
    let all = decision.lines.iter();
    all.map(|line| format!("{}: {}", line.subject, line.message))
        .collect()
}

fn rolling_out(objects: &mut Objects) {
    objects.add_condition("InProgress", "RollingOut", "1 of 2");

    let nodes = &mut objects.layered["status"]["nodes"];
    nodes["installing"] = json!(["a"]);
    nodes["messages"] = json!({"a": "draining"});
}

fn drifted(objects: &mut Objects) {
    objects.add_condition("Degraded", "NodesFailed", "a: drifted");
}

fn node_failed(objects: &mut Objects) {
    objects.add_condition("Degraded", "NodesFailed", "a: failed");
    objects.layered["status"]["nodes"]["counts"] = json!({"failedToInstall": 1});
}

fn uninstall_failed(objects: &mut Objects) {
    objects.add_condition("NodeDegraded", "NodesFailed", "a: no room");
    objects.layered["status"]["nodes"]["counts"] = json!({"failedToUninstall": 1});
}

fn config_edited(objects: &mut Objects) {
    objects.config["metadata"]["generation"] = json!(2);
}

fn settings_edited(objects: &mut Objects) {
    objects.layered["metadata"]["generation"] = json!(2);
}

fn build_started(objects: &mut Objects) {
    objects.build_inputs = "other";
}

fn node_config_edited(objects: &mut Objects) {
    objects.node_configs = Some("other");
}

fn just_enabled(objects: &mut Objects) {
    objects.layered["status"]["conditions"][0]["reason"] = json!("NotLayered");
}

fn disabled(objects: &mut Objects) {
    objects.pool["metadata"]["labels"] = json!({});
}

fn restoring(objects: &mut Objects) {
    objects.pool["metadata"]["annotations"] = json!({names::RESTORE: "true"});
}

fn finalized(objects: &mut Objects) {
    objects.pool["metadata"]["finalizers"] = json!([]);
}

fn no_pool(objects: &mut Objects) {
    objects.pool = Value::Null;
}

fn no_settings(objects: &mut Objects) {
    objects.layered = Value::Null;
}

fn no_status(objects: &mut Objects) {
    objects.layered["status"] = Value::Null;
}

fn settings_missed(objects: &mut Objects) {
    let fault = Condition::new("Degraded", true, "SettingsMissing", "create it again");
    objects.pool["status"] = json!({"conditions": [fault]});
}

fn bad_pool(objects: &mut Objects) {
    objects.pool["spec"]["paused"] = json!("maybe");
}

fn bad_settings(objects: &mut Objects) {
    objects.layered["spec"]["settle"] = json!("soon");
}

#[test]
fn a_pool_rests_when_its_status_is_current_or_it_is_not_managed() {
    let done = "worker: revision 7 is on 2 nodes";
    let unmanaged = "worker: not managed by laminate";
    let cases: [(&[Change], &str); 5] = [
        (&[], done),
        (&[settings_missed], done),
        (&[no_pool], unmanaged),
        (&[disabled, finalized], unmanaged),
        (&[disabled, finalized, bad_settings], unmanaged),
    ];

    for (index, (changes, line)) in cases.into_iter().enumerate() {
        let decision = Objects::decide_after(changes);

        assert_eq!(decision.outcome, Outcome::AtRest, "case {index}");
        assert_eq!(lines(&decision), [line], "case {index}");
        assert_eq!(decision.warning, None, "case {index}");
    }
}

#[test]
fn a_pool_waits_while_it_moves_or_its_status_is_behind() {
    let behind = &["worker: waiting for the controller"];
    let moving = &["worker/a: draining", "worker: 1 of 2"];
    let cases: [(&[Change], &[&str]); 15] = [
        (&[no_settings], behind),
        (&[no_status], behind),
        (&[config_edited], behind),
        (&[settings_edited], behind),
        (&[build_started], behind),
        (&[node_config_edited], behind),
        (&[just_enabled], behind),
        (&[node_failed, config_edited], behind),
        (&[rolling_out], moving),
        (&[rolling_out, drifted], moving),
        (&[rolling_out, node_failed, config_edited], moving),
        (&[disabled, rolling_out], moving),
        (&[disabled], &[]),
        (&[disabled, uninstall_failed], &[]),
        (&[disabled, finalized, restoring], &[]),
    ];

    for (index, (changes, expected)) in cases.into_iter().enumerate() {
        let decision = Objects::decide_after(changes);

        assert_eq!(decision.outcome, Outcome::Waiting, "case {index}");
        assert_eq!(lines(&decision), expected, "case {index}");
    }
}

#[test]
fn a_pool_fails_when_waiting_cannot_help() {
    let cases: [(&[Change], &str); 6] = [
        (&[drifted], "pool worker is degraded: a: drifted"),
        (
            &[rolling_out, node_failed],
            "pool worker is degraded: a: failed",
        ),
        (
            &[no_settings, settings_missed],
            "pool worker is degraded: create it again",
        ),
        (
            &[disabled, restoring, uninstall_failed],
            "pool worker cannot be restored: a: no room",
        ),
        (&[bad_pool], "MachineConfigPool worker cannot be read: "),
        (&[bad_settings], "LayeredPool worker cannot be read: "),
    ];

    for (changes, expected) in cases {
        let outcome = Objects::decide_after(changes).outcome;

        let Outcome::Failed(why) = outcome else {
            panic!("{outcome:?} instead of {expected:?}");
        };
        assert!(why.starts_with(expected), "{why}");
    }
}

#[test]
fn a_pool_without_nodes_rests_with_a_warning() {
    let emptied: Change = |objects| objects.layered["status"]["nodes"]["total"] = json!(0);

    let decision = Objects::decide_after(&[emptied]);

    assert_eq!(decision.outcome, Outcome::AtRest);
    assert!(decision.warning.unwrap().contains("selects no node"));
}

/// Each request's query and `Accept` header.
type Requests = Arc<Mutex<Vec<String>>>;

/// Gives these answers in order, each after a moment, and then stays silent.
fn scripted(answers: Vec<(u16, Value)>) -> (Client, Requests) {
    let requests = Requests::default();
    let seen = Arc::clone(&requests);
    let mut answers = answers.into_iter();

    let service = tower::service_fn(move |request: http::Request<Body>| {
        let accept = request.headers().get("accept");
        seen.lock()
            .unwrap()
            .push(format!("{} {accept:?}", request.uri()));
        let answer = answers.next();

        async move {
            let Some((status, body)) = answer else {
                return std::future::pending().await;
            };
            tokio::time::sleep(Duration::from_millis(5)).await;

            let body = Body::from(format!("{body}\n").into_bytes());
            let response = http::Response::builder().status(status).body(body);
            Ok::<_, Infallible>(response.unwrap())
        }
    });

    (Client::new(service, "laminate"), requests)
}

fn pool_at(version: &str, spec: Value) -> Value {
    json!({"metadata": {"name": "worker", "resourceVersion": version}, "spec": spec})
}

fn list_of(object: Value) -> (u16, Value) {
    let list = json!({"metadata": {"resourceVersion": "1"}, "items": [object]});
    (200, list)
}

fn status(code: u16) -> Value {
    json!({"kind": "Status", "status": "Failure", "code": code, "message": "no", "reason": "No"})
}

#[tokio::test]
async fn a_watch_tells_of_changes_and_lists_again_after_an_outage_or_expiry() {
    let paused = pool_at("2", json!({"paused": true}));
    let (client, requests) = scripted(vec![
        list_of(pool_at("1", json!({}))),
        (200, json!({"type": "MODIFIED", "object": paused})),
        (503, status(503)),
        list_of(pool_at("3", json!({"paused": "maybe"}))),
        (200, json!({"type": "ERROR", "object": status(410)})),
        list_of(pool_at("4", json!({}))),
    ]);
    let mut tasks = Tasks::new();
    let pools: Store<DeserializeGuard<MachineConfigPool>> = tasks.watch(Api::all(client), ());

    let mut seen = Vec::new();
    for _ in 0..5 {
        let event = tasks.next().await.unwrap();
        let pool = pools.get(&ObjectRef::new("worker")).unwrap();

        seen.push(match (event, &pool.0) {
            (Event::Outage, _) => "outage",
            (Event::Changed, Err(_)) => "unreadable",
            (Event::Changed, Ok(pool)) if pool.spec.paused => "paused",
            (Event::Changed, Ok(_)) => "running",
        });
    }
    let quiet = tokio::time::timeout(Duration::from_millis(300), tasks.next()).await;

    assert_eq!(
        seen,
        ["running", "paused", "outage", "unreadable", "running"]
    );
    assert!(quiet.is_err());
    assert_eq!(requests.lock().unwrap().len(), 7);
}

#[tokio::test]
async fn a_watch_starts_from_a_consistent_list_of_metadata_and_fails_when_refused() {
    let (client, requests) = scripted(vec![(403, status(403))]);
    let resource = machine_config::resource();
    let api: Api<PartialObjectMeta<MachineConfig>> = Api::all_with(client, &resource);
    let mut tasks = Tasks::new();
    tasks.watch(api, resource);

    let error = tasks.next().await.err().unwrap();

    assert_eq!(describe(&error), "watching MachineConfigs: no");
    let list = requests.lock().unwrap()[0].clone();
    assert!(!list.contains("resourceVersion"), "{list}");
    assert!(list.contains("PartialObjectMetadata"), "{list}");
}
