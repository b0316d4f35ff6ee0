//! `laminate resume`: undoes `rollback`.
//!
//! It clears the LayeredPool's pin, and sets an annotation whose new value asks for a retry.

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
    let name = &pool.name;
    // Fails if laminate does not manage the pool.
    pool.layered().await?;

    let patch = json!({
        "metadata": {"annotations": {names::RESUME: super::token(), names::ROLLBACK_NOW: null}},
        "spec": {"pinnedRevision": null},
    });
    pool.patch_settings(&patch).await?;
    output::print(&format!("pool {name} follows its configs\n"))?;

    args.wait.follow(&pool.cluster, name).await?;
    Ok(ExitCode::SUCCESS)
}
