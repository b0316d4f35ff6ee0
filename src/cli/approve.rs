//! `laminate approve`

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde_json::json;

use super::output;
use super::pools::PoolArg;
use super::wait::WaitArgs;
use crate::api::names;
use crate::cluster::ClusterArgs;

/// Accept the base that waits under `baseUpdates: Manual`
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate approve worker --wait")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    #[command(flatten)]
    wait: WaitArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let waiting = pool
        .layered()
        .await?
        .status
        .and_then(|status| status.waiting_base);
    let base = waiting.with_context(|| {
        format!(
            "no base waits for approval in pool {0}; `laminate status {0}` shows one that does",
            pool.name
        )
    })?;
    pool.patch_settings(
        &json!({"metadata": {"annotations": {names::APPROVED_BASE: base.digest()}}}),
    )
    .await?;
    output::print(&format!("pool {} may use the base {base}\n", pool.name))?;
    args.wait
        .follow(&pool.cluster, &pool.name)
        .await
        .map(|()| ExitCode::SUCCESS)
}
