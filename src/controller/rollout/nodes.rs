//! Sends the patches of `plan::rollout::patch` to the Nodes.
//!
//! Nodes with laminate's marks and no layered pool have no rollout task, so a loop here looks after
//! them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::{Value, json};
use tokio::sync::Semaphore;
use tracing::Instrument;

use crate::api::describe;
use crate::api::node::Report;
use crate::cluster::backoff::Backoff;
use crate::cluster::sealing;
use crate::controller::context::Context;
use crate::plan::membership;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::pool::step::PoolPlan;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::node_plan::NodePlan;
use crate::plan::rollout::patch::{self, NodePatch, Orders};

const PARALLEL_WRITES: usize = 16;
/// Of all pools together, since each write under way has a connection of its own.
static WRITERS: Semaphore = Semaphore::const_new(2 * PARALLEL_WRITES);

const UNMANAGED_RESYNC: Duration = Duration::from_secs(60);

pub async fn write_pool(context: &Context, facts: &PoolFacts, plan: &PoolPlan) -> Result<()> {
    let Some(planned) = &plan.nodes else {
        return Ok(());
    };

    let key = context.key();
    let grant = |config_map: &str, report: &Report| key.as_ref()?.grant(config_map, report).ok();

    let orders = plan.orders(facts, &grant, &|secrets, variant, report| {
        sealing::seal_own(secrets, variant, report).ok()
    });

    write_all(context, &facts.nodes, planned, orders).await
}

pub async fn tend_unmanaged(context: Arc<Context>) -> Result<()> {
    let mut backoff = Backoff::new(Duration::from_secs(1), UNMANAGED_RESYNC);

    loop {
        let pause = match tend_once(&context).await {
            Ok(()) => {
                backoff.reset();
                UNMANAGED_RESYNC
            }
            Err(error) => {
                tracing::warn!("{}", describe(&error));
                backoff.fail(())
            }
        };

        let _ = tokio::time::timeout(pause, context.wakeups.unmanaged.notified()).await;
    }
}

async fn tend_once(context: &Context) -> Result<()> {
    if context.mode().updater != NodeUpdater::Daemon {
        return Ok(());
    }

    let mut nodes = Vec::new();
    let mut planned = Vec::new();
    for (name, membership) in context.members.unmanaged() {
        if let Some(node) = context.caches.nodes.get(&name) {
            planned.push(membership::plan_unmanaged(
                &node,
                &membership,
                Timestamp::now(),
            ));
            nodes.push(node);
        }
    }

    let orders = Orders {
        template: None,
        history: None,
        grant: &|_, _| None,
        seal: &|_, _, _| None,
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
        body["spec"]["unschedulable"] = json!(is_unschedulable.then_some(true));
    }
    if let Some(taints) = &patch.taints {
        body["spec"]["taints"] = json!(taints);
    }
    body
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
