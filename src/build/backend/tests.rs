//! The OpenShift back end, held to recordings of the real servers.
//!
//! The recordings lie beside the checkout. Without them these tests show as ignored.

use serde_json::{Value, json};

use super::openshift;
use crate::api::build::tests::read;
use crate::api::build::{self, Build, BuildConfig, BuildRequest, Phase};
use crate::api::reference::ImageRef;
use crate::api::stream::Stream;

fn recorded(name: &str) -> Value {
    let path = format!(
        "{}/../shared/recordings/openshift/{name}.json",
        env!("CARGO_MANIFEST_DIR")
    );

    serde_json::from_str(&std::fs::read_to_string(path).unwrap()).unwrap()
}

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared")]
fn a_streams_history_is_newest_first_and_a_failed_import_has_none() {
    let stream: Stream = read(recorded("imagestream"));

    let history: Vec<ImageRef> = stream.history("latest").collect();

    assert_eq!(stream.problem, None);
    assert_eq!(history[0].repository(), "registry.example:5000/bb");
    assert_eq!(history[1].repository(), "registry.example:5000/pause");
    assert_eq!(stream.newest("bad"), None);
    assert_eq!(stream.find(history[1].digest()).as_ref(), Some(&history[1]));
}

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared")]
fn finished_builds_are_read_without_the_fields_that_a_builder_may_leave_out() {
    let failed: Build = read(recorded("build-failed"));
    let complete: Build = read(recorded("build-complete"));

    assert_eq!(failed.phase(), Phase::Failed);
    assert_eq!(failed.number(), 7);
    assert!(!failed.may_pass());
    assert!(failed.failure().contains("building at STEP \"RUN false\""));

    assert_eq!(complete.phase(), Phase::Complete);
    assert_eq!(complete.digest(), None);
}

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared")]
fn our_builds_and_requests_have_openshifts_shape() {
    let exchange = recorded("instantiate-build-arg-no-cache");
    let config: BuildConfig = read(recorded("buildconfig-create")["response"]["body"].take());
    let their_request = &exchange["request"]["body"];
    let their_build = &exchange["response"]["body"];
    let request: BuildRequest = serde_json::from_value(their_request.clone()).unwrap();

    let our_build = config.instantiate(2, &request);
    for pointer in [
        "/apiVersion",
        "/metadata/name",
        "/metadata/annotations",
        "/metadata/labels/openshift.io~1build-config.name",
        "/spec/source",
        "/spec/output",
        "/spec/triggeredBy",
        "/spec/strategy/dockerStrategy/buildArgs",
        "/spec/strategy/dockerStrategy/noCache",
        "/status/phase",
        "/status/config",
    ] {
        assert_eq!(
            our_build.pointer(pointer),
            their_build.pointer(pointer),
            "{pointer}"
        );
    }

    let our_request = openshift::request_body(&config, &request);
    for pointer in [
        "/kind",
        "/apiVersion",
        "/metadata/name",
        "/dockerStrategyOptions",
    ] {
        assert_eq!(
            our_request.pointer(pointer),
            their_request.pointer(pointer),
            "{pointer}"
        );
    }
    assert_eq!(our_request["lastVersion"], 0);
}

#[test]
#[cfg_attr(not(has_shared_data), ignore = "needs ../shared")]
fn a_mapping_is_the_one_that_openshift_accepted() {
    let exchange = recorded("imagestreammapping");
    let body = &exchange["request"]["body"];
    let image = body["image"]["dockerImageReference"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();

    assert_eq!(&openshift::mapping("os", "mapped", &image), body);
    read::<kube::api::DynamicObject>(exchange["response"]["body"].clone());
}

#[test]
fn a_build_that_someone_else_started_counts_only_if_it_has_the_current_dockerfile() {
    let source = json!({"dockerfile": "FROM configs\nRUN a\n"});
    let started: Build = read(json!({"metadata": {}, "spec": {"source": source}}));
    let patch = |current| openshift::adoption(&started, Some(current), "these").unwrap();

    assert_eq!(
        patch("FROM configs\nRUN a")["metadata"]["annotations"][build::INPUTS],
        "these"
    );
    assert_eq!(patch("FROM configs\nRUN b")["status"]["cancelled"], true);
}
