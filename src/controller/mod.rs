//! The role that turns MachineConfigs into images, and moves pools onto them.
//!
//! ```text
//! watch ─► caches ─► image task ───── ImageState ────► rollout task ─► Nodes, statuses
//!                    (renders, builds, pushes)         (keeps the history, gives turns)
//! ```
//!
//! Each layered pool has those two tasks, and neither waits for the other. Both observe, ask
//! `plan`, carry out the answer and report. Nothing in this module chooses.

mod contents;
mod context;
mod earlier;
mod errors;
mod image;
mod leader;
mod members;
pub mod metrics;
mod poll;
mod rollout;
mod supervisor;
mod upkeep;
mod wakeups;
mod watch;

use std::sync::Arc;

use anyhow::Result;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use self::context::Context;
use self::leader::Leadership;
use crate::build::append::cache::CacheArgs;
use crate::cluster::Cluster;
use crate::cluster::server::{Probes, stop_requested};
use crate::install;

pub struct Options {
    pub identity: String,
    pub own_node: Option<String>,
    pub cache: CacheArgs,
    /// The image of the DaemonSet to keep, where the installer could not create one.
    pub daemon_image: Option<String>,
    pub upgrades_crds: bool,
}

/// Returns when asked to stop or when the settings change, and fails when it loses the Lease.
pub async fn run(cluster: Cluster, options: Options, probes: Probes) -> Result<()> {
    let mut stop = std::pin::pin!(stop_requested());

    // A standby is ready, or a rolling upgrade would never replace the leader.
    probes.set_ready(true);
    let mut leadership = tokio::select! {
        leadership = Leadership::acquire(&cluster, &options.identity) => leadership,
        () = &mut stop => return Ok(()),
    };

    tracing::info!("leading");
    let mut work = AbortOnDropHandle::new(tokio::spawn(lead(cluster, options, probes)));
    let outcome = tokio::select! {
        error = leadership.lost() => return Err(error),
        ended = &mut work => ended.unwrap_or_else(|panic| Err(panic.into())),
        () = stop => Ok(()),
    };

    drop(work);
    leadership.release().await;
    outcome
}

/// Ends as soon as one of its loops does.
async fn lead(cluster: Cluster, options: Options, probes: Probes) -> Result<()> {
    if options.upgrades_crds {
        install::upgrade_crds(&cluster).await?;
    }
    if let Some(image) = &options.daemon_image {
        install::ensure_operands(&cluster, image).await?;
    }
    install::ensure_machine_config_crds(&cluster).await?;

    let context = Context::start(cluster, options.own_node, &options.cache, probes).await?;

    // Before any pool that is being deleted is let go.
    Context::warn(upkeep::pass(&context).await);

    let mut loops = JoinSet::new();
    loops.spawn(upkeep::run(Arc::clone(&context)));
    loops.spawn(supervisor::run(Arc::clone(&context)));
    loops.spawn(rollout::tend_unmanaged(Arc::clone(&context)));
    loops.spawn(poll::import_tags(Arc::clone(&context)));
    loops.spawn(poll::unwatched(context));

    loops.join_next().await.unwrap_or(Ok(Ok(())))?
}
