//! The resources that are served. Clients learn them from `list`, and `route` looks each request
//! up in the same table.

use serde_json::{Value, json};

pub const BUILD: &str = "build.openshift.io";
pub const IMAGE: &str = "image.openshift.io";
const ALL_VERBS: &[&str] = &[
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
    short_names: &'static [&'static str],
    pub verbs: &'static [&'static str],
}

/// Tags are only read: where writing them is not allowed, `oc tag` edits the stream instead.
pub static RESOURCES: [Resource; 7] = [
    Resource {
        group: BUILD,
        name: "buildconfigs",
        kind: "BuildConfig",
        short_names: &["bc"],
        verbs: ALL_VERBS,
    },
    Resource {
        group: BUILD,
        name: "buildconfigs/instantiate",
        kind: "BuildRequest",
        short_names: &[],
        verbs: &["create"],
    },
    Resource {
        group: BUILD,
        name: "builds",
        kind: "Build",
        short_names: &[],
        verbs: ALL_VERBS,
    },
    Resource {
        group: BUILD,
        name: "builds/clone",
        kind: "BuildRequest",
        short_names: &[],
        verbs: &["create"],
    },
    Resource {
        group: BUILD,
        name: "builds/log",
        kind: "BuildLog",
        short_names: &[],
        verbs: &["get"],
    },
    Resource {
        group: IMAGE,
        name: "imagestreams",
        kind: "ImageStream",
        short_names: &["is"],
        verbs: ALL_VERBS,
    },
    Resource {
        group: IMAGE,
        name: "imagestreamtags",
        kind: "ImageStreamTag",
        short_names: &["istag"],
        verbs: &["get", "list"],
    },
];

/// The answer to `GET /apis/GROUP/v1`.
pub fn list(group: &str) -> Value {
    let resources: Vec<Value> = RESOURCES
        .iter()
        .filter(|resource| resource.group == group)
        .map(describe)
        .collect();

    json!({
        "kind": "APIResourceList",
        "apiVersion": "v1",
        "groupVersion": format!("{group}/v1"),
        "resources": resources,
    })
}

fn describe(resource: &Resource) -> Value {
    let is_subresource = resource.name.contains('/');
    let singular_name = if is_subresource {
        String::new()
    } else {
        resource.kind.to_lowercase()
    };

    json!({
        "name": resource.name,
        "singularName": singular_name,
        "namespaced": true,
        "kind": resource.kind,
        "verbs": resource.verbs,
        "shortNames": resource.short_names,
    })
}
