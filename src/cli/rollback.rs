//! `laminate rollback`: chooses a revision, and pins it in the LayeredPool.
//!
//! The controller moves the nodes, and `resume` clears the pin.

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;

use super::output;
use super::pools::{Pool, PoolArg};
use super::wait::WaitArgs;
use crate::api::revision::{Outcome, PoolRevision};
use crate::cluster::ClusterArgs;
use crate::plan::history::History;

const EXAMPLES: &str = "\
Examples:
  laminate rollback worker           Step back one good revision; repeat to go further
  laminate rollback worker --to 7";

/// Pin a pool to an earlier revision, with no build
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// The revision to pin [default: the previous good one]
    #[arg(long, value_name = "N")]
    to: Option<u64>,
    #[command(flatten)]
    wait: WaitArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let name = &pool.name;
    let (layered, history) = tokio::try_join!(pool.layered(), pool.history())?;

    let revision = match args.to {
        Some(number) => history.get(name, number)?,
        None => previous_good(&pool, &history, layered.spec.pinned_revision)?,
    };
    let number = revision.number();
    if revision.outcome() == Outcome::Failed {
        output::warning(&format!("revision {number} failed when it was rolled out"));
    }

    let pin = json!({"spec": {"pinnedRevision": number}});
    pool.patch_settings(&pin).await?;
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
