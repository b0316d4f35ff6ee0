//! `laminate enable`: sets the label on which the controller takes a pool over.
//!
//! `disable` is its reverse.

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::output;
use super::pools::PoolArg;
use super::wait::WaitArgs;
use crate::api::names;
use crate::cluster::ClusterArgs;

/// Hand a pool to laminate
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate plan worker && laminate enable worker --wait")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Pause the pool too, so that nodes only download, and `laminate doctor` can judge them first
    #[arg(long, conflicts_with = "wait")]
    paused: bool,
    #[command(flatten)]
    wait: WaitArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let name = &pool.name;
    // Fails if laminate is not installed.
    pool.cluster.settings().await?;

    // Before the label, so that no node starts in between.
    if args.paused {
        pool.patch(&json!({"spec": {"paused": true}})).await?;
    }
    if !pool.object.is_layered() {
        let label = json!({"metadata": {
            "labels": {names::LAYERED: ""},
            "annotations": {names::RESTORE: null},
        }});
        pool.patch(&label).await?;
    }

    output::print(&format!("pool {name} is layered\n"))?;
    if args.paused {
        let unpause = json!({"spec": {"paused": false}});
        output::progress(&format!(
            "it is paused; after `laminate doctor {name}`, go on with \
             `kubectl patch mcp {name} --type=merge -p '{unpause}'`"
        ));
    }

    args.wait.follow(&pool.cluster, name).await?;
    Ok(ExitCode::SUCCESS)
}
