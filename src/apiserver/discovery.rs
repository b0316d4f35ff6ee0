//! The resources that are served.

use serde_json::{Value, json};

pub const BUILD: &str = "build.openshift.io";
pub const IMAGE: &str = "image.openshift.io";
const ALL: &[&str] = &[
    "create",
    "delete",
    "deletecollection",
    "get",
    "list",
    "patch",
    "update",
    "watch",
];

pub struct Resource {
    pub group: &'static str,
    /// With its subresource, if it is one.
    pub name: &'static str,
    pub kind: &'static str,
    short: &'static [&'static str],
    pub verbs: &'static [&'static str],
}

/// Tags are only read: where writing them is not allowed, `oc tag` edits the stream instead.
pub static RESOURCES: [Resource; 7] = [
    Resource {
        group: BUILD,
        name: "buildconfigs",
        kind: "BuildConfig",
        short: &["bc"],
        verbs: ALL,
    },
    Resource {
        group: BUILD,
        name: "buildconfigs/instantiate",
        kind: "BuildRequest",
        short: &[],
        verbs: &["create"],
    },
    Resource {
        group: BUILD,
        name: "builds",
        kind: "Build",
        short: &[],
        verbs: ALL,
    },
    Resource {
        group: BUILD,
        name: "builds/clone",
        kind: "BuildRequest",
        short: &[],
        verbs: &["create"],
    },
    Resource {
        group: BUILD,
        name: "builds/log",
        kind: "BuildLog",
        short: &[],
        verbs: &["get"],
    },
    Resource {
        group: IMAGE,
        name: "imagestreams",
        kind: "ImageStream",
        short: &["is"],
        verbs: ALL,
    },
    Resource {
        group: IMAGE,
        name: "imagestreamtags",
        kind: "ImageStreamTag",
        short: &["istag"],
        verbs: &["get", "list"],
    },
];

pub fn list(group: &str) -> Value {
    let describe = |resource: &Resource| {
        let singular = if resource.name.contains('/') {
            String::new()
        } else {
            resource.kind.to_lowercase()
        };
        json!({"name": resource.name, "singularName": singular, "namespaced": true, "kind": resource.kind, "verbs": resource.verbs, "shortNames": resource.short})
    };
    let resources: Vec<Value> = RESOURCES
        .iter()
        .filter(|resource| resource.group == group)
        .map(describe)
        .collect();
    json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": format!("{group}/v1"), "resources": resources})
}
