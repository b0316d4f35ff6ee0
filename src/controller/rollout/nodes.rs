//! Sends the patches of `plan::rollout::patch` to the Nodes.
//!
//! Nodes with laminate's marks and no layered pool have no rollout task, so a loop here lets them
//! go.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, ObjectReference};
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tracing::Instrument;

use crate::api::node::Report;
use crate::api::{describe, names};
use crate::cluster::backoff::Backoff;
use crate::controller::context::Context;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::pool::step::PoolPlan;
use crate::plan::rollout;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::node_plan::NodePlan;
use crate::plan::rollout::patch::{self, NodePatch, Orders};

const PARALLEL_WRITES: usize = 16;
/// Of all pools together, since each write under way has a connection of its own.
static WRITERS: Semaphore = Semaphore::const_new(2 * PARALLEL_WRITES);

const ORPHAN_RESYNC: Duration = Duration::from_secs(60);

pub async fn write_pool(context: &Context, facts: &PoolFacts, plan: &PoolPlan) -> Result<()> {
    let Some(planned) = &plan.nodes else {
        return Ok(());
    };

    let key = context.key();
    let grant = |config_map: &str, report: &Report| key.as_ref()?.grant(config_map, report).ok();

    write_all(context, &facts.nodes, planned, plan.orders(facts, &grant)).await
}

pub async fn release_orphans(context: Arc<Context>) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_secs(1), ORPHAN_RESYNC);

    loop {
        let pause = match release_once(&context).await {
            Ok(()) => {
                backoff.reset();
                ORPHAN_RESYNC
            }
            Err(error) => {
                tracing::warn!("{}", describe(&error));
                backoff.fail(())
            }
        };

        let _ = tokio::time::timeout(pause, context.wakeups.orphans.notified()).await;
    }
}

async fn release_once(context: &Context) -> Result<()> {
    if context.mode().updater != NodeUpdater::Daemon {
        return Ok(());
    }

    let nodes = context.members.orphans(&context.caches.nodes);
    let planned: Vec<NodePlan> = nodes
        .iter()
        .map(|node| rollout::release_orphan(node, Timestamp::now()))
        .collect();
    let orders = Orders {
        template: None,
        image: None,
        grant: &|_, _| None,
    };

    write_all(context, &nodes, &planned, orders).await
}

/// Tries every node, and returns the first error.
async fn write_all(
    context: &Context,
    nodes: &[Arc<NodeView>],
    planned: &[NodePlan],
    orders: Orders<'_>,
) -> Result<()> {
    // Each patch is made only when it is sent, as a whole fleet's would take tens of megabytes.
    let writes = nodes.iter().zip(planned).filter_map(|(node, plan)| {
        let patch = patch::of(node, plan, orders)?;
        let span = tracing::info_span!("node", node = node.name);

        Some(write(context, node, plan, patch).instrument(span).boxed())
    });

    let outcomes: Vec<Result<()>> = stream::iter(writes)
        .buffer_unordered(PARALLEL_WRITES)
        .collect()
        .boxed()
        .await;
    outcomes.into_iter().collect()
}

async fn write(
    context: &Context,
    node: &NodeView,
    plan: &NodePlan,
    patch: NodePatch,
) -> Result<()> {
    let _permit = WRITERS.acquire().await?;
    let mut body = merge_patch(&patch);

    if patch.removes_taint {
        let whole = context.cluster.all::<Node>().get(&node.name).await;
        remove_taint(
            &mut body,
            whole.with_context(|| format!("reading Node {}", node.name))?,
        );
    }

    if patch.needs_same_version {
        match context.caches.nodes.versioned(&node.name) {
            Some((version, now)) if *now == *node => {
                body["metadata"]["resourceVersion"] = json!(version)
            }
            // It has changed since it was planned for, and that brings the next pass.
            _ => return Ok(()),
        }
    }

    context.caches.nodes.patch(&node.name, &body).await?;

    for event in patch::events(node, plan) {
        context.events.send(&reference(&node.name), &event);
    }
    Ok(())
}

fn merge_patch(patch: &NodePatch) -> Value {
    let mut body = json!({"metadata": {"annotations": patch.annotations, "labels": patch.labels}});

    if let Some(is_unschedulable) = patch.unschedulable {
        body["spec"] = json!({"unschedulable": is_unschedulable.then_some(true)});
    }
    body
}

/// The list is written whole, and so only to the Node as it was read.
fn remove_taint(body: &mut Value, node: Node) {
    let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
    taints.retain(|taint| taint.key != names::UNCONFIGURED_TAINT);

    body["spec"]["taints"] = json!(taints);
    body["metadata"]["resourceVersion"] = json!(node.metadata.resource_version);
}

/// Kubelets give a Node's name as its UID in events, and `kubectl describe` looks for that.
fn reference(node: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".to_owned()),
        kind: Some("Node".to_owned()),
        name: Some(node.to_owned()),
        uid: Some(node.to_owned()),
        ..ObjectReference::default()
    }
}
