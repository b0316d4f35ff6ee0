//! NodeConfig: content for single nodes, on top of their pool's.
//!
//! `plan::content` works out each node's share of these. The doc comments become the CRD's.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use kube::api::DynamicObject;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::parsed::{Parsed, field_or_default};

pub const API_VERSION: &str = "laminate.dev/v1alpha1";
pub const KIND: &str = "NodeConfig";

/// Files, kernel arguments and secrets for some nodes of layered pools. It needs `nodeNames`,
/// `nodeSelector` or both, and a node must match all that it has.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "laminate.dev",
    version = "v1alpha1",
    kind = "NodeConfig",
    shortname = "nc",
    category = "laminate",
    doc = "Content for single nodes, on top of their pool's.",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Nodes","type":"string","jsonPath":".spec.nodeNames"}"#,
    printcolumn = r#"{"name":"Selector","type":"string","jsonPath":".spec.nodeSelector.matchLabels"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeConfigSpec {
    /// The nodes that it is for. Secret content in `config` or `templates` needs these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub node_names: Vec<String>,
    /// The labels of the nodes that it is for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// An Ignition config, as in a MachineConfig.
    #[serde(skip_serializing_if = "Value::is_null")]
    #[schemars(schema_with = "any_object")]
    pub config: Value,
    /// These follow the pool's own.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernel_arguments: Vec<String>,
    /// By the name of a node: the text that its templates see as `values`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub values: BTreeMap<String, BTreeMap<String, String>>,
    /// Files whose text is worked out for each node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub templates: Vec<Template>,
    /// Files that stay out of the image, and that only their own node can read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<SecretFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template {
    /// Where the file goes on the node.
    pub path: String,
    /// The default is 0644.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    /// Jinja, which sees `node.name`, `node.labels` and `values`. An undefined name is an error.
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SecretFile {
    /// Where the file goes on the node, beneath /etc or /var.
    pub path: String,
    /// The default is 0600.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<u32>,
    /// A Secret in laminate's namespace. Each node gets the entry that has its name.
    pub secret: String,
}

impl NodeConfig {
    pub fn parse(object: DynamicObject) -> Parsed<Self> {
        let spec = field_or_default(&object, KIND, "spec");
        let with = |spec: NodeConfigSpec| Self {
            metadata: object.metadata,
            spec,
        };

        match spec {
            Ok(spec) => Parsed::whole(with(spec)),
            Err(problem) => Parsed::salvaged(with(NodeConfigSpec::default()), problem),
        }
    }
}

fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
