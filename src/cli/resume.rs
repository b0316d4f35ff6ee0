//! `laminate resume`

use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;

use super::output;
use super::pools::PoolArg;
use super::wait::WaitArgs;
use crate::api::names;
use crate::cluster::ClusterArgs;

/// Follow the configs again: unpin, and retry what has failed
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate resume worker --wait")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    #[command(flatten)]
    wait: WaitArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    pool.layered().await?;
    pool.patch_settings(
        &json!({"metadata": {"annotations": {names::RESUME: super::token()}}, "spec": {"pinnedRevision": null}}),
    )
    .await?;
    output::print(&format!("pool {} follows its configs\n", pool.name))?;
    args.wait
        .follow(&pool.cluster, &pool.name)
        .await
        .map(|()| ExitCode::SUCCESS)
}
