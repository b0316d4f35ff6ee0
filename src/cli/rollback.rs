//! `laminate rollback`

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;

use super::output;
use super::pools::PoolArg;
use super::wait::WaitArgs;
use crate::api::revision::Outcome;
use crate::cluster::ClusterArgs;

/// Pin a pool to an earlier revision, with no build
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate rollback worker           Step back one good revision; repeat to go further\n  laminate rollback worker --to 7"
)]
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
    let (layered, history) = tokio::try_join!(pool.layered(), pool.history())?;
    let revision = match args.to {
        Some(number) => history.get(&pool.name, number)?,
        None => {
            // From the pin, since the controller may not have acted on it yet.
            let pinned = layered
                .spec
                .pinned_revision
                .and_then(|pin| history.get(&pool.name, pin).ok());
            let from = pinned
                .or(history.target())
                .with_context(|| pool.has_no_revision())?;
            let cure = format!("choose one from `laminate history {}` with --to", pool.name);
            history.previous_good(from).with_context(|| {
                format!(
                    "pool {} has no good revision before {}; {cure}",
                    pool.name,
                    from.number()
                )
            })?
        }
    };
    if revision.outcome() == Outcome::Failed {
        output::warning(&format!(
            "revision {} failed when it was rolled out",
            revision.number()
        ));
    }
    pool.patch_settings(&json!({"spec": {"pinnedRevision": revision.number()}}))
        .await?;
    let (name, number, image) = (&pool.name, revision.number(), revision.image().short());
    output::print(&format!(
        "pool {name} is pinned to revision {number} ({image}); `laminate resume {name}` follows the configs again\n"
    ))?;
    args.wait
        .follow(&pool.cluster, name)
        .await
        .map(|()| ExitCode::SUCCESS)
}
