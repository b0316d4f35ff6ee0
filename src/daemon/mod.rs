//! The role that runs on each node: it stages, applies, checks and reports.
//!
//! Each pass reads the Node and the journal, asks `plan::daemon` for a step, takes it, and looks
//! again, until there is something to wait for. Then it reports. The host's `guard` is the same
//! program, run by systemd with no cluster.

mod adoption;
mod api_server;
mod attempt;
mod built;
mod credentials;
mod download;
mod drift;
mod examine;
mod fast_path;
pub mod first_boot;
pub mod guard;
mod guard_files;
mod health;
mod idle;
mod journal;
pub mod metrics;
mod ownership;
mod pass;
mod refusals;
mod restage;
mod rules;
mod staging;
mod state;
mod steps;
mod turn;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::sync::Notify;
use tracing::Instrument;
use tracing::field::Empty;

use self::state::Daemon;
use crate::api::describe;
use crate::cluster::backoff::Backoff;
use crate::cluster::server::Probes;
use crate::cluster::{Cluster, ClusterArgs, WATCH_SECONDS, is_outage};
use crate::host::{Host, backend};

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Short, since a node that waits to be checked has a deadline.
const LONGEST_RETRY: Duration = Duration::from_secs(15);

/// Runs until the future is dropped.
pub async fn run(cluster: &ClusterArgs, host: Host, name: String, probes: Probes) -> Result<()> {
    // A host that is not supported is left untouched.
    let backend = backend::detect(&host);
    if backend.is_some() {
        host.end_pull()?;
    }

    let cluster = api_server::connect(cluster, &host).await?;
    let wake = Arc::new(Notify::new());
    tokio::spawn(follow_node(
        cluster.clone(),
        name.clone(),
        Arc::clone(&wake),
    ));

    let mut daemon = Daemon::new(cluster, host, name, backend.as_deref(), probes, &wake).await?;
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);

    loop {
        let span = tracing::info_span!("pass", node = daemon.name, pool = Empty, revision = Empty);

        let pause = match daemon.pass(backend.as_deref()).instrument(span).await {
            Ok(pause) => {
                backoff.reset();
                pause
            }
            Err(error) => {
                tracing::warn!(node = daemon.name, "{}", describe(&error));
                if is_outage(&error) {
                    daemon.connected = Instant::now();
                }
                backoff.fail(())
            }
        };

        let _ = tokio::time::timeout(pause, wake.notified()).await;
    }
}

/// Watches this Node alone, and wakes the daemon when its annotations change. Heartbeats do not.
async fn follow_node(cluster: Cluster, name: String, wake: Arc<Notify>) {
    let only_ours = watcher::Config::default()
        .fields(&format!("metadata.name={name}"))
        .timeout(WATCH_SECONDS);
    let mut nodes = watcher(cluster.all::<Node>(), only_ours)
        .default_backoff()
        .applied_objects()
        .boxed();
    let mut last = None;

    while let Some(node) = nodes.next().await {
        let node = node.inspect_err(|error| tracing::warn!("watching the Node: {error}"));
        let now = node.ok().map(|node| node.metadata.annotations);

        if now.is_some() && now != last {
            wake.notify_one();
        }
        last = now;
    }
}
