//! `laminate disable`: removes a pool's label, and waits until the controller has let it go.
//!
//! `--restore` is an annotation, set in the same write.

use std::process::ExitCode;

use anyhow::{Result, bail};
use serde_json::json;

use super::output;
use super::pools::PoolArg;
use super::wait::{self, Timeout};
use crate::api::names;
use crate::cluster::ClusterArgs;
use crate::plan::handover;
use crate::plan::mode::NodeUpdater;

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
    let name = &pool.name;

    // Where the MCO changes the nodes, the pool has no finalizer of laminate's to go by.
    let status = pool.settings().await?.and_then(|layered| layered.status);
    let is_updated_by_mco = status.is_some_and(|status| status.mode == NodeUpdater::Mco.mode());
    let is_managed = pool.object.is_held() || is_updated_by_mco;
    if args.restore && !is_managed {
        bail!(
            "laminate does not manage pool {name}; to restore its nodes, run \
             `laminate enable {name}` first"
        );
    }

    let restore = if args.restore { Some("true") } else { None };
    let unlabel = json!({"metadata": {
        "labels": {names::LAYERED: null},
        "annotations": {names::RESTORE: restore},
    }});
    pool.patch(&unlabel).await?;

    if !args.no_wait {
        wait::until_rest(&pool.cluster, std::slice::from_ref(name), args.timeout).await?;
    }

    if is_updated_by_mco && !args.restore {
        output::warning(&handover::left_behind(&handover::name(name)));
    }

    output::print(&format!("pool {name} is no longer layered\n"))?;
    Ok(ExitCode::SUCCESS)
}
