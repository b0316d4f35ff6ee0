//! Carries a rollout's plan out on the Nodes. It chooses nothing.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::context::Context;
use super::members::STRAYS;
use crate::api::node::{Goal, Order, PROTOCOL_VERSION};
use crate::api::revision::BuiltImage;
use crate::api::rollout::RolloutSpec;
use crate::api::{describe, names};
use crate::cluster::nodes;
use crate::plan::mode::NodeUpdater;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::{self, NodePlan, Plan, RolloutFacts};

const PARALLEL_WRITES: usize = 16;
/// Of all pools together, since each write under way has a connection of its own.
static WRITERS: Semaphore = Semaphore::const_new(2 * PARALLEL_WRITES);

/// Tries every node, and returns the first error.
pub async fn carry_out(
    shared: &Context,
    nodes: &[Arc<NodeView>],
    plan: &Plan,
    order: &Order,
    target: Option<&BuiltImage>,
) -> Result<()> {
    // Each write is made only when its turn comes, as a whole fleet's would take tens of megabytes.
    let writes = nodes.iter().zip(&plan.nodes).filter_map(|(node, planned)| {
        let patch = patch(shared, node, planned, order, target);
        (patch.is_some() || (node.is_unconfigured && planned.is_done && planned.wanted.is_some()))
            .then(|| write(shared, node, planned, patch).boxed())
    });
    let outcomes: Vec<Result<()>> = stream::iter(writes)
        .buffer_unordered(PARALLEL_WRITES)
        .collect()
        .boxed()
        .await;
    outcomes.into_iter().collect()
}

fn patch(
    shared: &Context,
    node: &NodeView,
    plan: &NodePlan,
    order: &Order,
    target: Option<&BuiltImage>,
) -> Option<Value> {
    let next = plan.wanted.as_ref().map(|wanted| {
        let held = node
            .annotations
            .order
            .as_ref()
            .and_then(|order| order.secrets.clone());
        let recipient = node
            .annotations
            .report
            .as_ref()
            .map_or("", |report| &report.public_key);
        let secrets = match target.filter(
            |target| matches!(&wanted.stage, Some(Goal::Image(image)) if *image == target.image),
        ) {
            None => held,
            Some(target) => target.secrets.as_ref().and_then(|name| {
                let is_right = |grant: &crate::api::node::Grant| {
                    grant.config_map == *name && grant.recipient == recipient
                };
                held.filter(is_right)
                    .or_else(|| shared.key.grant(name, recipient).ok())
            }),
        };
        wanted.exchange(
            &node.annotations,
            &Order {
                secrets,
                ..order.clone()
            },
        )
    });
    nodes::patch(node, plan, next.as_ref())
}

async fn write(
    shared: &Context,
    node: &NodeView,
    plan: &NodePlan,
    patch: Option<Value>,
) -> Result<()> {
    let _permit = WRITERS.acquire().await?;
    let mut patch = patch.unwrap_or_else(|| json!({}));
    let turn = plan.wanted.as_ref().and_then(|wanted| wanted.turn);
    // A cordon or a permission is given only to the node as it was seen: an administrator may have cordoned it since.
    if turn != node.turn
        || plan
            .wanted
            .as_ref()
            .is_some_and(|wanted| wanted.desired != node.written().desired)
    {
        let Some((version, _)) = shared
            .nodes
            .versioned(&node.name)
            .filter(|(_, now)| **now == *node)
        else {
            return Ok(());
        };
        patch["metadata"]["resourceVersion"] = json!(version);
    }
    if node.is_unconfigured && plan.is_done && plan.wanted.is_some() {
        let whole = shared
            .cluster
            .all::<Node>()
            .get(&node.name)
            .await
            .with_context(|| format!("reading Node {}", node.name))?;
        let mut taints = whole.spec.and_then(|spec| spec.taints).unwrap_or_default();
        taints.retain(|taint| taint.key != names::UNCONFIGURED_TAINT);
        patch["spec"]["taints"] = json!(taints);
        if patch["metadata"]["resourceVersion"].is_null() {
            patch["metadata"]["resourceVersion"] = json!(whole.metadata.resource_version);
        }
    }
    shared.nodes.patch(&node.name, &patch).await?;
    announce(shared, node, plan);
    Ok(())
}

/// A live change gets no event of its own for each node, which in a large pool would double the writes.
fn announce(shared: &Context, node: &NodeView, plan: &NodePlan) {
    let (kind, name) = (Some("Node".to_owned()), Some(node.name.clone()));
    // Kubelets give a Node's name as its UID in events, and `kubectl describe` looks for that.
    let about = ObjectReference {
        api_version: Some("v1".to_owned()),
        kind,
        uid: name.clone(),
        name,
        ..ObjectReference::default()
    };
    let (before, wanted) = (node.written(), plan.wanted.as_ref());
    if plan.place.is_failed()
        && node
            .labels
            .get(names::STATE_LABEL)
            .is_none_or(|place| place != plan.place.as_str())
    {
        shared.events.warning(&about, "UpdateFailed", &plan.message);
    }
    match (before.turn, wanted.and_then(|wanted| wanted.turn)) {
        (None, Some(_)) => shared.events.normal(
            &about,
            "Draining",
            "the image is staged, and the node's turn has come",
        ),
        (Some(_), Some(_))
            if !before.is_drained && wanted.is_some_and(|wanted| wanted.is_drained) =>
        {
            shared.events.normal(
                &about,
                "Drained",
                "the node is drained, and may apply the image",
            );
        }
        (Some(_), None) if plan.is_done => {
            shared
                .events
                .normal(&about, "Updated", "the node has passed its check")
        }
        (Some(_), None) => shared.events.normal(&about, "TurnEnded", &plan.message),
        _ => {}
    }
}

/// Lets go of nodes that have laminate's marks and no layered pool.
pub async fn release_strays(shared: Arc<Context>) -> Result<()> {
    let (spec, drains) = (RolloutSpec::default(), Default::default());
    loop {
        let mut pause = Duration::from_secs(60);
        for node in shared
            .members
            .of(STRAYS, &shared.nodes)
            .into_iter()
            .filter(|_| shared.choice().updater == NodeUpdater::Daemon)
        {
            let order = node.annotations.order.clone().unwrap_or(Order {
                version: PROTOCOL_VERSION,
                ..Order::default()
            });
            let situation = RolloutFacts {
                target: None,
                spec: &spec,
                is_paused: false,
                max_unavailable: None,
                order: &order,
                own_node: None,
                other_control_plane: &[],
                drains: &drains,
                now: Timestamp::now(),
            };
            let plan = rollout::decide(&situation, &[&node]);
            if let Err(error) = carry_out(&shared, &[node], &plan, &order, None).await {
                tracing::warn!("{}", describe(&error));
                pause = super::AFTER_ERROR;
            }
        }
        let _ = tokio::time::timeout(pause, shared.signals.strays.notified()).await;
    }
}
