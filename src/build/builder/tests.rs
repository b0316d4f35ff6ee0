//! The OpenShift client, held to recordings of the real servers.

use serde_json::{Value, json};

use crate::api::build::{self, Build, BuildConfig};
use crate::api::reference::ImageRef;
use crate::api::stream::Stream;
use crate::build::catalog;

fn recorded(name: &str) -> Option<Value> {
    let path = format!(
        "{}/../shared/recordings/openshift/{name}.json",
        env!("CARGO_MANIFEST_DIR")
    );
    let text = std::fs::read_to_string(&path)
        .inspect_err(|_| eprintln!("skipped: {path} does not exist"))
        .ok()?;
    Some(serde_json::from_str(&text).unwrap())
}

fn object(value: &Value) -> kube::api::DynamicObject {
    serde_json::from_value(value.clone()).unwrap()
}

#[test]
fn a_streams_history_is_newest_first_and_a_failed_import_has_none() {
    let Some(stream) = recorded("imagestream") else {
        return;
    };
    let stream = Stream(object(&stream));
    let history: Vec<ImageRef> = stream.history("latest").collect();
    assert_eq!(
        (history[0].repository(), history[1].repository()),
        ("registry.example:5000/bb", "registry.example:5000/pause")
    );
    assert_eq!(stream.newest("bad"), None);
    assert_eq!(stream.find(history[1].digest()).as_ref(), Some(&history[1]));
}

#[test]
fn finished_builds_are_read_without_the_fields_that_a_builder_may_leave_out() {
    let Some(failed) = recorded("build-failed") else {
        return;
    };
    let (failed, complete) = (
        Build(object(&failed)),
        Build(object(&recorded("build-complete").unwrap())),
    );
    assert!(
        failed.is_finished()
            && !failed.may_pass()
            && failed.failure().contains("building at STEP \"RUN false\"")
    );
    assert_eq!(
        (failed.number(), complete.phase(), complete.digest()),
        (7, "Complete", None)
    );
}

#[test]
fn our_builds_and_requests_have_openshifts_shape() {
    let Some(exchange) = recorded("instantiate-build-arg-no-cache") else {
        return;
    };
    let config = BuildConfig(object(
        &recorded("buildconfig-create").unwrap()["response"]["body"],
    ));
    let (request, theirs) = (&exchange["request"]["body"], &exchange["response"]["body"]);
    let ours = config.instantiate(2, request);
    for pointer in [
        "/apiVersion",
        "/metadata/name",
        "/metadata/annotations",
        "/spec/source",
        "/spec/output",
        "/spec/triggeredBy",
        "/status/phase",
        "/status/config",
    ]
    .into_iter()
    .chain([
        "/spec/strategy/dockerStrategy/buildArgs",
        "/spec/strategy/dockerStrategy/noCache",
    ]) {
        assert_eq!(ours.pointer(pointer), theirs.pointer(pointer), "{pointer}");
    }
    assert_eq!(
        ours["metadata"]["labels"][build::CONFIG_NAME],
        theirs["metadata"]["labels"][build::CONFIG_NAME]
    );
    let sent = catalog::native_request(&config, &json!({}));
    assert_eq!(
        [
            &sent["kind"],
            &sent["apiVersion"],
            &sent["metadata"]["name"]
        ],
        [
            &request["kind"],
            &request["apiVersion"],
            &request["metadata"]["name"]
        ]
    );
    assert_eq!(sent["lastVersion"], 0);
}

#[test]
fn a_mapping_is_the_one_that_openshift_accepted() {
    let Some(exchange) = recorded("imagestreammapping") else {
        return;
    };
    let body = &exchange["request"]["body"];
    let image = body["image"]["dockerImageReference"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(&catalog::mapping("os", "mapped", &image), body);
    object(&exchange["response"]["body"]);
}
