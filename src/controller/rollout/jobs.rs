//! Starts, settles and deletes the Jobs of gates and checks, as `plan::probe::jobs` says.
//!
//! Each write goes through the cache, so the next pass sees it without waiting for the watch.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, anyhow};
use futures::{FutureExt, StreamExt, stream};
use k8s_openapi::api::batch::v1::CronJob;
use serde_json::json;

use crate::api::{describe, names};
use crate::controller::context::Context;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::probe::jobs::JobEdit;
use crate::plan::probe::template;

const PARALLEL_WRITES: usize = 8;

/// By name, each read once for a pass.
type CronJobs<'a> = BTreeMap<&'a str, Result<CronJob, String>>;

/// Tries every edit, and returns the first error.
pub async fn write(context: &Context, facts: &PoolFacts, edits: &[JobEdit]) -> Result<()> {
    let mut cron_jobs = CronJobs::new();
    for edit in edits {
        if let JobEdit::Start(order) = edit
            && !cron_jobs.contains_key(order.cron_job.as_str())
        {
            let found = context.cluster.named(&order.cron_job).await;
            cron_jobs.insert(&order.cron_job, found.map_err(|error| describe(&error)));
        }
    }

    let writes: Vec<_> = edits
        .iter()
        .map(|edit| write_one(context, facts, edit, &cron_jobs).boxed())
        .collect();
    let outcomes = stream::iter(writes).buffer_unordered(PARALLEL_WRITES);
    let outcomes: Vec<Result<()>> = outcomes.collect().boxed().await;

    outcomes.into_iter().collect()
}

async fn write_one(
    context: &Context,
    facts: &PoolFacts,
    edit: &JobEdit,
    cron_jobs: &CronJobs<'_>,
) -> Result<()> {
    let jobs = &context.caches.jobs;

    match edit {
        JobEdit::Start(order) => {
            let start = async {
                let cron_job = cron_jobs[order.cron_job.as_str()].as_ref();
                let cron_job = cron_job.map_err(|why| anyhow!("{why}"))?;
                let timeout = facts.layered.spec.rollout.node_timeout;

                jobs.create(&template::job(cron_job, order, timeout)?).await
            };

            let record = &order.record;
            let role = record.role.as_str();
            let started = start.await.map(drop);
            started.with_context(|| format!("starting {role} {} for {}", record.probe, record.node))
        }
        JobEdit::Settle(name, record) => {
            let record = serde_json::to_string(record)?;
            let patch = json!({
                "metadata": {"annotations": {names::TURN: record}},
                "spec": {"ttlSecondsAfterFinished": template::LIFE_SECONDS},
            });

            jobs.patch(name, &patch).await.map(drop)
        }
        JobEdit::Delete(name) => jobs.delete(name).await,
    }
}
