//! Nodes as the controller reads and writes them.

use std::borrow::Cow;
use std::collections::BTreeMap;

use k8s_openapi::ClusterResourceScope;
use k8s_openapi::api::core::v1::Taint;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::api::names;
use crate::api::node::NodeAnnotations;
use crate::api::reference::ImageRef;
use crate::plan::rollout::NodePlan;
use crate::plan::rollout::node::{CordonOwner, Health, NodeView};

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

pub fn view(node: SlimNode) -> NodeView {
    let SlimNode {
        metadata,
        spec,
        status,
    } = node;
    let annotations = metadata.annotations.unwrap_or_default();
    let condition = |kind: &str| {
        status
            .conditions
            .iter()
            .find(|condition| condition.r#type == kind)
            .map(|condition| condition.status.as_str())
    };
    let health = match (
        condition("Ready"),
        condition("DiskPressure"),
        condition("NetworkUnavailable"),
    ) {
        (Some("Unknown"), ..) => Health::Silent,
        (Some("False"), ..) | (_, Some("True"), _) | (.., Some("True")) => Health::Bad,
        _ => Health::Good,
    };
    NodeView {
        name: metadata.name.unwrap_or_default(),
        labels: metadata.labels.unwrap_or_default(),
        created: metadata
            .creation_timestamp
            .map(|time| time.0)
            .unwrap_or_default(),
        health,
        is_unschedulable: spec.unschedulable,
        turn: annotations.get(names::CORDONED).map(|value| {
            if value == "kept" {
                CordonOwner::Theirs
            } else {
                CordonOwner::Ours
            }
        }),
        is_unconfigured: spec
            .taints
            .iter()
            .any(|taint| taint.key == names::UNCONFIGURED_TAINT),
        names_a_config: [names::DESIRED_CONFIG, names::CURRENT_CONFIG]
            .iter()
            .any(|name| annotations.contains_key(*name)),
        annotations: NodeAnnotations::read(&annotations),
    }
}

/// Whether laminate has left anything on the node. The MCO's annotations alone do not say so.
pub fn is_marked(node: &NodeView) -> bool {
    node.annotations.order.is_some()
        || node.annotations.report.is_some()
        || node.turn.is_some()
        || node.labels.contains_key(names::POOL)
}

/// The merge patch that brings the node to its plan, if it is not there. `next` is `None` to remove every mark.
pub fn patch(node: &NodeView, plan: &NodePlan, next: Option<&NodeAnnotations>) -> Option<Value> {
    let (mut annotations, mut labels) = (Map::new(), Map::new());
    let (old, order) = (&node.annotations, next.and_then(|next| next.order.as_ref()));
    let mut set = |name: &str, is_changed: bool, value: Option<String>| {
        annotations.extend(is_changed.then(|| (name.to_owned(), json!(value))))
    };
    let image = |image: &Option<ImageRef>| image.as_ref().map(ImageRef::to_string);
    match next {
        Some(next) => {
            set(
                names::ORDER,
                old.order != next.order,
                serde_json::to_string(&order).ok(),
            );
            set(
                names::STAGE_IMAGE,
                old.stage_image != next.stage_image,
                image(&next.stage_image),
            );
            set(
                names::DESIRED_IMAGE,
                old.desired_image != next.desired_image,
                image(&next.desired_image),
            );
            [names::DESIRED_CONFIG, names::CURRENT_CONFIG]
                .into_iter()
                .for_each(|name| set(name, plan.is_done && node.names_a_config, None));
        }
        None => names::NODE_ANNOTATIONS
            .into_iter()
            .for_each(|name| set(name, is_marked(node), None)),
    }
    let turn = plan.wanted.as_ref().and_then(|wanted| wanted.turn);
    set(
        names::CORDONED,
        turn != node.turn,
        turn.map(|turn| {
            if turn == CordonOwner::Ours {
                "true"
            } else {
                "kept"
            }
            .to_owned()
        }),
    );
    for (name, value) in [
        (names::POOL, order.map(|order| order.pool.as_str())),
        (names::STATE_LABEL, next.map(|_| plan.place.as_str())),
    ] {
        labels.extend(
            (node.labels.get(name).map(String::as_str) != value)
                .then(|| (name.to_owned(), json!(value))),
        );
    }
    let is_unschedulable =
        turn.is_some() || (node.is_unschedulable && node.turn != Some(CordonOwner::Ours));
    if annotations.is_empty() && labels.is_empty() && is_unschedulable == node.is_unschedulable {
        return None;
    }
    let mut patch = json!({"metadata": {"annotations": annotations, "labels": labels}});
    if is_unschedulable != node.is_unschedulable {
        patch["spec"] = json!({"unschedulable": is_unschedulable.then_some(true)});
    }
    Some(patch)
}
