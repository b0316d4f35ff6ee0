//! `laminate rollback`: chooses a revision, and pins it in the LayeredPool.
//!
//! The controller moves the nodes, and `resume` clears the pin.

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;

use super::output;
use super::pools::{Pool, PoolArg};
use super::wait::WaitArgs;
use crate::api::names;
use crate::api::revision::{Outcome, PoolRevision};
use crate::cluster::ClusterArgs;
use crate::plan::history::History;

const EXAMPLES: &str = "\
Examples:
  laminate rollback worker           Step back one good revision; repeat to go further
  laminate rollback worker --to 7
  laminate rollback worker --now     Do not wait for a window or a canary";

/// Pin a pool to an earlier revision, with no build
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// The revision to pin [default: the previous good one]
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    /// Skip windows and the canary. A rollback that is under way is hurried, and goes no further back
    #[arg(long)]
    now: bool,
    #[command(flatten)]
    wait: WaitArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let name = &pool.name;
    let (layered, history) = tokio::try_join!(pool.layered(), pool.history())?;

    let pin = layered.spec.pinned_revision;
    let to_hurry = history.rollback_under_way(pin).filter(|_| args.now);

    let revision = match (args.to, to_hurry) {
        (Some(number), _) => history.get(name, number)?,
        (None, Some(revision)) => revision,
        (None, None) => previous_good(&pool, &history, pin)?,
    };
    let number = revision.number();
    if revision.outcome() == Outcome::Failed {
        output::warning(&format!("revision {number} failed when it was rolled out"));
    }

    let hurried = args.now.then(|| number.to_string());
    let patch = json!({
        "metadata": {"annotations": {names::ROLLBACK_NOW: hurried}},
        "spec": {"pinnedRevision": number},
    });
    pool.patch_settings(&patch).await?;
    output::print(&format!(
        "pool {name} is pinned to revision {number} ({}); `laminate resume {name}` follows the \
         configs again\n",
        revision.image().short()
    ))?;

    args.wait.follow(&pool.cluster, name).await?;
    Ok(ExitCode::SUCCESS)
}

/// Counts from the pin if there is one, since the controller may not have acted on it yet.
fn previous_good<'a>(
    pool: &Pool,
    history: &'a History,
    pin: Option<u64>,
) -> Result<&'a PoolRevision> {
    let name = &pool.name;
    let pinned = pin.and_then(|pin| history.get(name, pin).ok());
    let current = pinned
        .or(history.target())
        .with_context(|| pool.has_no_revision())?;

    history.previous_good(current).with_context(|| {
        format!(
            "pool {name} has no good revision before {}; choose one from \
             `laminate history {name}` with --to",
            current.number()
        )
    })
}
