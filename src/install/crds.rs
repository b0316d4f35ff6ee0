//! The CustomResourceDefinitions of an installation.
//!
//! laminate's own kinds come from their Rust types. The mirrored ones stand in for OpenShift's
//! streams and builds, on clusters without them.

use anyhow::Result;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::node_config::NodeConfig;
use crate::api::revision::PoolRevision;

pub fn own() -> Result<Vec<Value>> {
    let mut layered = serde_json::to_value(LayeredPool::crd())?;

    // Flux takes an object without a status for healthy.
    let schema = &mut layered["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    schema["properties"]["status"]["default"] = json!({"observedGeneration": 0});

    Ok(vec![
        layered,
        serde_json::to_value(PoolRevision::crd())?,
        node_config()?,
    ])
}

/// One that does not say whom it is for would hold up the NodeConfigs of every pool.
fn node_config() -> Result<Value> {
    let mut crd = serde_json::to_value(NodeConfig::crd())?;
    let schema = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];

    schema["properties"]["spec"]["x-kubernetes-validations"] = json!([{
        "rule": "has(self.nodeSelector) || (has(self.nodeNames) && size(self.nodeNames) > 0)",
        "message": "it is for no node; give it nodeNames or nodeSelector",
    }]);
    Ok(crd)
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

/// Whether `new` has every version and field of `old`. Any other change would prune what users have
/// stored, as after a rollback of the release.
pub fn keeps_fields(old: &Value, new: &Value) -> bool {
    let versions = |crd: &'_ Value| {
        crd["spec"]["versions"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    };
    let new_versions = versions(new);

    versions(old).iter().all(|old| {
        let new = new_versions.iter().find(|new| new["name"] == old["name"]);
        new.is_some_and(|new| {
            covers(
                &old["schema"]["openAPIV3Schema"],
                &new["schema"]["openAPIV3Schema"],
            )
        })
    })
}

fn covers(old: &Value, new: &Value) -> bool {
    if !old.is_object() {
        return true;
    }

    let mut properties = old["properties"].as_object().into_iter().flatten();
    new.is_object()
        && properties.all(|(name, schema)| covers(schema, &new["properties"][name]))
        && covers(&old["items"], &new["items"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crd_is_not_replaced_by_one_with_fewer_fields() {
        let newer = own().unwrap().remove(0);
        let mut older = newer.clone();
        let fields = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties";
        let context = older.pointer_mut(&format!("{fields}/buildContext/items/properties"));
        context.unwrap().as_object_mut().unwrap().remove("path");

        assert!(keeps_fields(&older, &newer));
        assert!(!keeps_fields(&newer, &older));
    }
}
