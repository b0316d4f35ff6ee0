//! `laminate history`: a pool's PoolRevisions, newest first.
//!
//! The table marks the revision that the pool is on, or is moving to, with `*`.

use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::output::{self, BAD, BUSY, GOOD, OutputArgs, paint};
use super::pools::PoolArg;
use crate::api::revision::{Outcome, PoolRevision};
use crate::api::span;
use crate::cluster::ClusterArgs;

const HEADER: [&str; 7] = [
    "REVISION",
    "AGE",
    "IMAGE",
    "OUTCOME",
    "DISRUPTION",
    "CAUSE",
    "CHANGES",
];

const EXAMPLES: &str = "\
Examples:
  laminate history worker
  laminate history worker -o json | jq -r '.[0].image'";

/// List a pool's revisions, newest first
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let history = pool.history().await?;

    let target = history.target().map(PoolRevision::number);
    if target.is_none() {
        output::progress(&pool.has_no_revision());
    }

    let now = Timestamp::now();
    let mut entries = Vec::new();
    let mut rows = Vec::new();
    let mut failures = Vec::new();
    for revision in history.newest_first() {
        let is_current = target == Some(revision.number());
        entries.push(entry(revision, is_current));
        rows.push(row(revision, is_current, now));
        failures.extend(failure(revision));
    }

    args.output.report(&entries, || {
        let gap = if failures.is_empty() { "" } else { "\n" };
        output::table(&HEADER, rows) + gap + &output::lines(&failures)
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Which node and check failed the revision, and what that saw.
fn failure(revision: &PoolRevision) -> Option<String> {
    let why = revision.status_or_default().message;

    (revision.outcome() == Outcome::Failed)
        .then(|| format!("revision {} failed on {why}", revision.number()))
}

fn row(revision: &PoolRevision, is_current: bool, now: Timestamp) -> Vec<String> {
    let spec = &revision.spec;
    let mark = if is_current { " *" } else { "" };

    let outcome = revision.outcome();
    let style = match outcome {
        Outcome::Succeeded => GOOD,
        Outcome::Failed => BAD,
        _ => BUSY,
    };

    vec![
        format!("{}{mark}", spec.revision),
        span::age(spec.created_at, now),
        revision.image().short().to_owned(),
        paint(style, &format!("{outcome:?}")),
        format!("{:?}", spec.disruption),
        spec.cause.clone(),
        spec.summary.clone(),
    ]
}

fn entry(revision: &PoolRevision, is_current: bool) -> Value {
    let spec = &revision.spec;
    let product = &spec.product;
    let status = revision.status_or_default();
    let sources: Vec<&String> = product.sources.iter().map(|source| &source.name).collect();

    json!({
        "revision": spec.revision,
        "current": is_current,
        "image": product.image,
        "renderedConfig": product.rendered_config,
        "createdAt": spec.created_at,
        "finishedAt": status.finished_at,
        "trigger": spec.trigger,
        "cause": spec.cause,
        "outcome": revision.outcome(),
        "message": status.message,
        "base": product.base,
        "packages": product.packages,
        "sources": sources,
        "summary": spec.summary,
        "disruption": spec.disruption,
        "disruptionReason": spec.disruption_reason,
        "restores": spec.restores,
    })
}
