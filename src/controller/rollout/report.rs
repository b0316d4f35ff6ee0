//! Writes the statuses that `plan::pool::status` made, and sends their events.
//!
//! The pool's comes first, so that whoever waits on the LayeredPool then finds both in step.

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;

use super::execute::announce;
use crate::cluster;
use crate::controller::context::Context;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::pool::status::Statuses;

pub async fn write(context: &Context, facts: &PoolFacts, statuses: &Statuses) -> Result<()> {
    let name = facts.name();
    context
        .metrics
        .show(&name, &statuses.layered, statuses.drifted_nodes);

    let of_pool = write_pool(context, facts, statuses).await;
    if is_conflict(&of_pool) {
        return of_pool;
    }

    if statuses.writes_layered {
        context
            .caches
            .layered
            .set_status(&name, &statuses.layered)
            .await?;
    }
    for event in &statuses.events {
        announce(context, facts, event);
    }

    of_pool
}

async fn write_pool(context: &Context, facts: &PoolFacts, statuses: &Statuses) -> Result<()> {
    let Some(status) = &statuses.pool else {
        return Ok(());
    };

    // Others may have added conditions, and the list is written whole.
    let version = facts.pool().resource_version();
    let patch = json!({"metadata": {"resourceVersion": version}, "status": status});

    context
        .caches
        .pools
        .patch_status(&facts.name(), &patch)
        .await
        .map(drop)
}

/// The pool has changed, and so both statuses are out of date.
fn is_conflict(outcome: &Result<()>) -> bool {
    outcome.as_ref().is_err_and(cluster::is_conflict)
}
