//! Every format that the release stored still opens, whole. `samples/README.md` lists the samples.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::api::build::{Build, BuildConfig, Phase};
use crate::api::layered_pool::LayeredPool;
use crate::api::revision::{ImageMode, PoolRevision};
use crate::api::stream::{LATEST, Stream};
use crate::api::{build, names, settings, stream, versioned};
use crate::cluster::sealing::{ClusterKey, GRANT_VERSION, NodeKey};
use crate::cluster::{nodes, parse_settings};
use crate::config::rendered::Rendered;
use crate::image::facts::Facts;
use crate::image::record::Record;
use crate::plan::daemon::attempt::{self, AttemptStep};
use crate::plan::daemon::journal::{self, Journal};
use crate::plan::history::{History, Steering};
use crate::plan::rollout::node::NodeView;

fn bytes(name: &str) -> Vec<u8> {
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/src/released/samples");

    std::fs::read(format!("{samples}/{name}")).unwrap()
}

fn json<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&bytes(name)).unwrap()
}

fn node() -> NodeView {
    nodes::view(json("node.json"))
}

/// Writing it again would keep all that was stored. It may add fields.
#[track_caller]
fn assert_whole(stored: &Value, read: &impl Serialize) {
    let written = serde_json::to_value(read).unwrap();

    let mut lost = json_patch::diff(stored, &written).0;
    lost.retain(|change| !matches!(change, json_patch::PatchOperation::Add(_)));
    assert_eq!(lost, []);
}

#[test]
fn the_history_is_whole_and_lacks_nothing() {
    let layered = LayeredPool::parse(json("layered-pool.json"));
    assert_eq!(layered.problem, None);
    assert_whole(&json("layered-pool.json"), &*layered.object);

    let mut revisions = Vec::new();
    for number in 1..=3 {
        let name = format!("pool-revision-{number}.json");
        let revision = PoolRevision::parse(json(&name)).ok().unwrap();

        assert_whole(&json(&name), &revision);
        assert!(revision.suits(ImageMode::DaemonSet));
        revisions.push(Arc::new(revision));
    }

    let history = History::new(revisions);
    assert_eq!(history.target().unwrap().number(), 3);
    assert_eq!(history.next(None, Steering::of(&layered.object)), None);
}

#[test]
fn streams_and_builds_open() {
    let stream: Stream = stream::tests::stream(json("image-stream.json"));
    let config: BuildConfig = build::tests::read(json("build-config.json"));
    let build: Build = build::tests::read(json("build.json"));

    assert_eq!(stream.newest(LATEST), node().annotations.current_image);
    assert!(config.spec.dockerfile().contains("RUN echo built"));
    assert_eq!(build.phase(), Phase::Complete);
    assert!(stream.find(build.digest().unwrap()).is_some());
}

#[test]
fn the_settings_are_whole() {
    let config_map: ConfigMap = json("settings.json");
    let text = &config_map.data.as_ref().unwrap()[settings::KEY];

    assert_whole(
        &serde_saphyr::from_str(text).unwrap(),
        &parse_settings(&config_map).unwrap(),
    );
}

#[test]
fn the_order_and_the_report_are_whole() {
    let stored = json::<Value>("node.json")["metadata"]["annotations"].take();
    let stored: BTreeMap<String, String> = serde_json::from_value(stored).unwrap();
    let read = node().annotations;

    assert_whole(&stored[names::ORDER].parse().unwrap(), &read.order);
    assert_whole(&stored[names::REPORT].parse().unwrap(), &read.report);
}

#[test]
fn sealed_secrets_open_with_the_stored_grant_and_with_a_new_one_of_either_version() {
    let node_key = hex::decode(bytes("node-key.v1.hex").trim_ascii()).unwrap();
    let node_key = NodeKey::from_bytes(&node_key).unwrap();
    let cluster_key = ClusterKey::from_secret(&json("cluster-key.json")).unwrap();

    let annotations = node().annotations;
    let stored = annotations.order.unwrap().secrets.unwrap();
    let mut report = annotations.report.unwrap();
    let for_old_daemon = cluster_key.grant(&stored.config_map, &report).unwrap();

    report.grant_version = Some(GRANT_VERSION);
    let for_new_daemon = cluster_key.grant(&stored.config_map, &report).unwrap();
    assert_eq!(
        (for_old_daemon.version, for_new_daemon.version),
        (None, Some(GRANT_VERSION))
    );

    for grant in [stored, for_old_daemon, for_new_daemon] {
        let secrets = node_key.open(&grant, &json("sealed-secrets.json")).unwrap();

        assert_eq!(Vec::from_iter(secrets.values()), ["second-secret"]);
        assert_eq!(
            cluster_key.config_map_name("worker", &secrets),
            grant.config_map
        );
    }
}

#[test]
fn journals_are_whole_and_an_attempt_goes_on() {
    let read = |name| versioned::<Journal>(name, journal::VERSION, &bytes(name)).unwrap();

    for name in [
        "journal-at-rest.json",
        "journal-staged.json",
        "journal-attempt.json",
    ] {
        assert_whole(&json(name), &read(name));
    }

    let attempt = read("journal-attempt.json").attempt.unwrap();
    assert_eq!(
        attempt::next(&attempt, &attempt.boot_id),
        AttemptStep::Check
    );
}

#[test]
fn what_images_hold_is_whole() {
    let rendered = Rendered::parse(&bytes("rendered-config.json")).unwrap();
    assert_eq!(rendered.to_bytes(), bytes("rendered-config.json"));

    assert_whole(
        &json("record.json"),
        &Record::parse(&bytes("record.json")).unwrap(),
    );
}

/// It is only a cache, so the layer is read again.
#[test]
fn an_old_entry_of_the_layer_cache_is_not_mistaken_for_a_new_one() {
    assert!(Facts::open(bytes("facts.v1").into()).is_err());
}
