//! `laminate enable`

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
    pool.cluster.settings().await?;
    if args.paused {
        pool.patch(&json!({"spec": {"paused": true}})).await?;
    }
    if !pool.object.is_layered() {
        pool.patch(&json!({"metadata": {"labels": {names::LAYERED: ""}, "annotations": {names::RESTORE: null}}}))
            .await?;
    }
    output::print(&format!("pool {} is layered\n", pool.name))?;
    if args.paused {
        let name = &pool.name;
        output::progress(&format!(
            "it is paused; after `laminate doctor {name}`, go on with `kubectl patch mcp {name} --type=merge -p '{{\"spec\":{{\"paused\":false}}}}'`"
        ));
    }
    args.wait
        .follow(&pool.cluster, &pool.name)
        .await
        .map(|()| ExitCode::SUCCESS)
}
