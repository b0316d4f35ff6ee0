//! The CustomResourceDefinitions of an installation.
//!
//! laminate's own kinds come from their Rust types. The mirrored ones stand in for OpenShift's
//! streams and builds, on clusters without them.

use anyhow::Result;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::revision::PoolRevision;

pub fn own() -> Result<Vec<Value>> {
    let mut layered = serde_json::to_value(LayeredPool::crd())?;

    // Flux takes an object without a status for healthy.
    let schema = &mut layered["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    schema["properties"]["status"]["default"] = json!({"observedGeneration": 0});

    Ok(vec![layered, serde_json::to_value(PoolRevision::crd())?])
}

pub fn mirrored() -> Vec<Value> {
    let stream_columns = vec![
        column("Repository", ".status.dockerImageRepository"),
        column(
            "Latest",
            ".status.tags[?(@.tag==\"latest\")].items[0].image",
        ),
    ];
    let config_columns = vec![column("Latest", ".status.lastVersion")];
    let build_columns = vec![
        column("Phase", ".status.phase"),
        column("Reason", ".status.reason"),
    ];

    vec![
        mirrored_crd("ImageStream", stream_columns),
        mirrored_crd("BuildConfig", config_columns),
        mirrored_crd("Build", build_columns),
    ]
}

/// A column of `kubectl get`.
fn column(name: &str, path: &str) -> Value {
    json!({"name": name, "type": "string", "jsonPath": path})
}

/// As on OpenShift, these have no status subresource: `oc cancel-build` writes the status with the
/// object.
fn mirrored_crd(kind: &str, mut columns: Vec<Value>) -> Value {
    let singular = kind.to_lowercase();
    let plural = format!("{singular}s");
    columns.push(json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}));

    let any_object = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({
        "type": "object",
        "description": format!("OpenShift's {kind}, for clusters without it."),
        "properties": {"spec": any_object, "status": any_object},
    });

    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{}", names::GROUP)},
        "spec": {
            "group": names::GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": plural,
                "singular": singular,
                "categories": ["laminate"],
            },
            "versions": [{
                "name": "v1alpha1",
                "served": true,
                "storage": true,
                "additionalPrinterColumns": columns,
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}
