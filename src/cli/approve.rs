//! `laminate approve`: lets a pool use the base that waits.
//!
//! The approval is an annotation on the LayeredPool. It names a digest, so it covers no later base.

use std::process::ExitCode;

use anyhow::{Result, bail};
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
    let name = &pool.name;

    let status = pool.layered().await?.status;
    let Some(base) = status.and_then(|status| status.waiting_base) else {
        bail!(
            "no base waits for approval in pool {name}; `laminate status {name}` shows one that \
             does"
        );
    };

    let approval = json!({"metadata": {"annotations": {names::APPROVED_BASE: base.digest()}}});
    pool.patch_settings(&approval).await?;
    output::print(&format!("pool {name} may use the base {base}\n"))?;

    args.wait.follow(&pool.cluster, name).await?;
    Ok(ExitCode::SUCCESS)
}
