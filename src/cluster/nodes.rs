//! Reading Nodes, as the controller and the commands do.
//!
//! A fleet's Nodes are large, so each is cut down as it is parsed, and kept only as a [`NodeView`].

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::ClusterResourceScope;
use k8s_openapi::api::core::v1::Taint;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};

use crate::api::names;
use crate::plan::rollout::node::{Health, NodeView};

/// A Node without its lists of images and field owners, which are nine tenths of its size.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SlimNode {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
struct Status {
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Slim {
        name: Option<String>,
        resource_version: Option<String>,
        creation_timestamp: Option<Time>,
        labels: Option<BTreeMap<String, String>>,
        annotations: Option<BTreeMap<String, String>>,
    }

    let Slim {
        name,
        resource_version,
        creation_timestamp,
        labels,
        annotations,
    } = Slim::deserialize(deserializer)?;

    Ok(ObjectMeta {
        name,
        resource_version,
        creation_timestamp,
        labels,
        annotations,
        ..ObjectMeta::default()
    })
}

impl Resource for SlimNode {
    type DynamicType = ();
    type Scope = ClusterResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Node".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "nodes".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl Status {
    fn health(&self) -> Health {
        let is_impaired = ["DiskPressure", "NetworkUnavailable"]
            .iter()
            .any(|kind| self.condition(kind) == Some("True"));

        match self.condition("Ready") {
            Some("Unknown") => Health::Silent,
            Some("False") => Health::NotReady,
            _ if is_impaired => Health::Impaired,
            _ => Health::Good,
        }
    }

    fn condition(&self, kind: &str) -> Option<&str> {
        let condition = self
            .conditions
            .iter()
            .find(|condition| condition.r#type == kind)?;

        Some(&condition.status)
    }
}

pub fn view(node: SlimNode) -> NodeView {
    let SlimNode {
        metadata,
        spec,
        status,
    } = node;
    let labels = metadata.labels.unwrap_or_default();
    let annotations = metadata.annotations.unwrap_or_default();
    let is_startup_taint = |taint: &Taint| names::UNCONFIGURED_TAINTS.contains(&taint.key.as_str());

    NodeView {
        name: metadata.name.unwrap_or_default(),
        created: metadata
            .creation_timestamp
            .map(|time| time.0)
            .unwrap_or_default(),
        health: status.health(),
        is_unschedulable: spec.unschedulable,
        is_unconfigured: spec.taints.iter().any(is_startup_taint),
        taints: spec.taints,
        ..NodeView::new(labels, &annotations)
    }
}
