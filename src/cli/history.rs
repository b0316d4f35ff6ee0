//! `laminate history`

use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::output::{self, BAD, BUSY, GOOD, OutputArgs, paint};
use super::pools::PoolArg;
use crate::api::revision::{Outcome, PoolRevision};
use crate::cluster::ClusterArgs;

/// List a pool's revisions, newest first
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate history worker\n  laminate history worker -o json | jq -r '.[0].image'"
)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    #[command(flatten)]
    output: OutputArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let history = pool.history().await?;
    let (target, now) = (history.target().map(PoolRevision::number), Timestamp::now());
    if target.is_none() {
        output::progress(&pool.has_no_revision());
    }
    let entries: Vec<Value> = history
        .newest_first()
        .map(|revision| entry(revision, target))
        .collect();
    let rows = history.newest_first().map(|revision| {
        let (spec, outcome) = (&revision.spec, revision.outcome());
        let style = match outcome {
            Outcome::Succeeded => GOOD,
            Outcome::Failed => BAD,
            _ => BUSY,
        };
        let number = format!(
            "{}{}",
            spec.revision,
            if Some(spec.revision) == target {
                " *"
            } else {
                ""
            }
        );
        let (age, image) = (
            crate::api::span::age(spec.created_at, now),
            revision.image().short().to_owned(),
        );
        vec![
            number,
            age,
            image,
            paint(style, &format!("{outcome:?}")),
            format!("{:?}", spec.disruption),
            spec.cause.clone(),
            spec.summary.clone(),
        ]
    });
    args.output.report(&entries, || {
        output::table(
            &[
                "REVISION",
                "AGE",
                "IMAGE",
                "OUTCOME",
                "DISRUPTION",
                "CAUSE",
                "CHANGES",
            ],
            rows.collect(),
        )
    })?;
    Ok(ExitCode::SUCCESS)
}

fn entry(revision: &PoolRevision, target: Option<u64>) -> Value {
    let (spec, product, status) = (
        &revision.spec,
        &revision.spec.product,
        revision.status.clone().unwrap_or_default(),
    );
    json!({
        "revision": spec.revision,
        "current": Some(spec.revision) == target,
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
        "sources": product.sources.iter().map(|source| &source.name).collect::<Vec<_>>(),
        "summary": spec.summary,
        "disruption": spec.disruption,
        "disruptionReason": spec.disruption_reason,
        "restores": spec.restores,
    })
}
