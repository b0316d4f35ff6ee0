//! The role that turns MachineConfigs into images and moves pools onto them.
//!
//! Each layered pool has two tasks. Its pipeline makes the newest image; its steward keeps the
//! history, moves the nodes and writes the status. Neither waits for the other.

mod collect;
mod context;
mod drain;
mod fleet;
mod leader;
pub mod mco;
mod members;
mod metrics;
mod pipeline;
mod publish;
pub mod revisions;
mod status;
mod steward;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::context::Context;
use self::leader::Leadership;
use crate::api::{describe, lock, names};
use crate::build::append::cache::CacheArgs;
use crate::cluster::server::{Probes, stop_requested};
use crate::cluster::{Cluster, parse_settings};
use crate::install;

/// How soon a new MCO, a rotated Secret or a changed setting is noticed.
const SURVEY: Duration = Duration::from_secs(3);
const AFTER_ERROR: Duration = Duration::from_secs(2);

pub struct Options {
    pub identity: String,
    pub own_node: Option<String>,
    pub cache: CacheArgs,
    /// The image of the DaemonSet to keep, where the installer could not create one.
    pub daemon_image: Option<String>,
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

async fn lead(cluster: Cluster, options: Options, probes: Probes) -> Result<()> {
    if let Some(image) = &options.daemon_image {
        install::ensure_operands(&cluster, image).await?;
    }
    install::ensure_machine_config_crds(&cluster).await?;
    let shared = Context::start(cluster, options, &probes).await?;
    let mut tasks = JoinSet::new();
    tasks.spawn(supervise(Arc::clone(&shared)));
    tasks.spawn(fleet::release_strays(Arc::clone(&shared)));
    tasks.spawn(import(Arc::clone(&shared)));
    tasks.spawn(survey(shared));
    tasks.join_next().await.unwrap_or(Ok(Ok(())))?
}

/// Keeps two tasks for each pool that is layered or still leaving, and each node in its pool.
async fn supervise(shared: Arc<Context>) -> Result<()> {
    let mut running: HashMap<(String, Option<String>), [AbortOnDropHandle<()>; 2]> = HashMap::new();
    loop {
        let pools: Vec<_> = shared
            .pools
            .all()
            .into_iter()
            .filter_map(|pool| pool.as_ref().clone().ok())
            .collect();
        let is_active = |pool: &&Arc<crate::api::pool::MachineConfigPool>| {
            pool.is_held()
                || pool.annotations().contains_key(names::RESTORE)
                || shared.has_override(&pool.name_any())
        };
        let active: Vec<(String, Option<String>)> = pools
            .iter()
            .filter(is_active)
            .map(|pool| (pool.name_any(), pool.uid()))
            .collect();
        shared.members.update(
            &pools,
            active.iter().map(|(name, _)| name.clone()).collect(),
            &shared.nodes,
            &shared.signals,
        );
        for ((name, _), _) in running.extract_if(|key, _| !active.contains(key)) {
            shared.metrics.forget(&name);
            lock(&shared.made).remove(&name);
        }
        for key in active {
            let name = key.0.clone();
            let tasks = running.entry(key).or_insert_with(|| {
                let pipeline = tokio::spawn(pipeline::run(Arc::clone(&shared), name.clone()));
                [
                    pipeline,
                    tokio::spawn(steward::run(Arc::clone(&shared), name.clone())),
                ]
                .map(AbortOnDropHandle::new)
            });
            if tasks.iter().any(AbortOnDropHandle::is_finished) {
                return Err(anyhow!("a task of pool {name} ended"));
            }
        }
        let _ = timeout(SURVEY, shared.signals.supervisor.notified()).await;
    }
}

async fn import(shared: Arc<Context>) -> Result<()> {
    loop {
        let imported = shared
            .builder
            .import()
            .await
            .inspect_err(|error| tracing::warn!("importing tags: {}", describe(error)));
        let interval = shared
            .builder
            .settings
            .builds
            .base_poll_interval
            .duration()
            .max(Duration::from_secs(1));
        if timeout(
            if imported.is_ok() {
                interval
            } else {
                AFTER_ERROR
            },
            shared.signals.importer.notified(),
        )
        .await
        .is_err()
        {
            shared.signals.all_pipelines();
        }
    }
}

/// Looks at what is not watched. Ends when the settings have changed, so that the next process starts from them.
async fn survey(shared: Arc<Context>) -> Result<()> {
    loop {
        sleep(SURVEY).await;
        shared.look_for_mco().await;
        if let Err(error) = shared.refresh_secrets().await {
            tracing::warn!("{}", describe(&error));
        }
        match shared
            .cluster
            .own::<ConfigMap>()
            .get_opt(names::SETTINGS_CONFIG_MAP)
            .await
        {
            Ok(Some(found)) => match parse_settings(&found) {
                Ok(settings) if settings != shared.builder.settings => {
                    tracing::info!("the settings have changed; restarting");
                    return Ok(());
                }
                Ok(_) => {}
                Err(error) => {
                    tracing::warn!("the edited settings are ignored: {}", describe(&error))
                }
            },
            Ok(None) => install::ensure_settings(&shared.cluster, &shared.builder.settings)
                .await
                .unwrap_or_else(|error| tracing::warn!("{}", describe(&error))),
            Err(error) => tracing::debug!("reading the settings: {error}"),
        }
    }
}
