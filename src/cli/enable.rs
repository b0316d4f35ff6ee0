//! `laminate enable`: sets the label on which the controller takes a pool over.
//!
//! `disable` is its reverse.

use std::process::ExitCode;

use anyhow::{Result, bail};
use kube::ResourceExt;
use serde_json::json;

use super::output;
use super::pools::{Pool, PoolArg, PoolList};
use super::wait::WaitArgs;
use crate::api::names;
use crate::api::pool::MachineConfigPool;
use crate::cluster::ClusterArgs;
use crate::plan::pool::name;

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
    if !pool.object.is_layered() {
        check_name(&pool).await?;
    }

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

async fn check_name(pool: &Pool) -> Result<()> {
    let mut layered = PoolList::read(&pool.cluster).await?.readable;
    layered.retain(MachineConfigPool::is_layered);
    let layered: Vec<String> = layered.iter().map(ResourceExt::name_any).collect();

    // A pool that has run before may go on.
    match name::problem(&pool.name, &layered) {
        Some(problem) if pool.history().await?.target().is_none() => bail!(problem),
        _ => Ok(()),
    }
}
