//! `laminate disable`

use std::process::ExitCode;

use anyhow::{Result, ensure};
use serde_json::json;

use super::output;
use super::pools::PoolArg;
use super::wait::{self, Timeout};
use crate::api::names;
use crate::cluster::ClusterArgs;

/// Stop managing a pool, and leave its nodes running what they run
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate disable worker --restore")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// First return the nodes to the image and files that they had before laminate
    #[arg(long)]
    restore: bool,
    /// Return without waiting for the nodes
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    timeout: Timeout,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let is_mcos = pool
        .settings()
        .await?
        .and_then(|layered| layered.status)
        .is_some_and(|status| status.mode == "MachineConfig");
    let is_held = pool.object.is_held() || is_mcos;
    ensure!(
        is_held || !args.restore,
        "laminate does not manage pool {0}; to restore its nodes, run `laminate enable {0}` first",
        pool.name
    );
    let restore = args.restore.then_some("true");
    pool.patch(&json!({"metadata": {"labels": {names::LAYERED: null}, "annotations": {names::RESTORE: restore}}}))
        .await?;
    if !args.no_wait {
        wait::until_rest(
            &pool.cluster,
            std::slice::from_ref(&pool.name),
            args.timeout,
        )
        .await?;
    }
    output::print(&format!("pool {} is no longer layered\n", pool.name)).map(|()| ExitCode::SUCCESS)
}
