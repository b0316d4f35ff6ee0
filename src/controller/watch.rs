//! The kinds that the controller watches, and which task each change wakes.
//!
//! Users' kinds are watched untyped and parsed one by one, so that a bad object spoils only itself.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use kube::api::DynamicObject;

use super::wakeups::Wakeups;
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::node_config::{self, NodeConfig};
use crate::api::parsed::Parsed;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::{PoolRevision, UnreadableRevision};
use crate::api::{lock, names};
use crate::build::catalog::{Catalog, Kinds};
use crate::cluster::Cluster;
use crate::cluster::cache::{Cache, Changed};
use crate::cluster::nodes::{self, SlimNode};
use crate::plan::probe::jobs::TurnJob;
use crate::plan::probe::template;
use crate::plan::rollout::node::NodeView;

const MCO_API: &str = "machineconfiguration.openshift.io/v1";
const OWN_API: &str = "laminate.dev/v1alpha1";

pub type StoredRevision = Result<Arc<PoolRevision>, UnreadableRevision>;

pub struct Caches {
    pub configs: Arc<Cache<MachineConfig>>,
    pub node_configs: Arc<Cache<Parsed<NodeConfig>>>,
    pub pools: Arc<Cache<Parsed<MachineConfigPool>>>,
    pub layered: Arc<Cache<Parsed<LayeredPool>>>,
    pub revisions: Arc<Cache<StoredRevision>>,
    pub nodes: Arc<Cache<NodeView, SlimNode>>,
    /// `None` for a Job that is not a gate's or a check's.
    pub jobs: Arc<Cache<Option<Arc<TurnJob>>, Job>>,
}

impl Caches {
    pub async fn start(cluster: &Cluster, wakeups: &Arc<Wakeups>) -> Result<Self> {
        let (configs, node_configs, pools, layered, revisions, nodes, jobs) = tokio::try_join!(
            untyped(
                cluster,
                MCO_API,
                "MachineConfig",
                without_rendered_spec,
                on(wakeups, config_changed)
            ),
            untyped(
                cluster,
                OWN_API,
                node_config::KIND,
                NodeConfig::parse,
                on(wakeups, config_changed)
            ),
            untyped(
                cluster,
                MCO_API,
                "MachineConfigPool",
                MachineConfigPool::parse,
                on(wakeups, pool_changed)
            ),
            untyped(
                cluster,
                OWN_API,
                "LayeredPool",
                LayeredPool::parse,
                on(wakeups, settings_changed)
            ),
            untyped(
                cluster,
                OWN_API,
                "PoolRevision",
                parse_revision,
                on(wakeups, revision_changed)
            ),
            Cache::start(cluster.all(), "Node", nodes::view, on_node_change(wakeups)),
            Cache::start(
                cluster.own(),
                "Job",
                |job| template::read(job).map(Arc::new),
                on(wakeups, job_changed)
            ),
        )?;

        Ok(Self {
            configs,
            node_configs,
            pools,
            layered,
            revisions,
            nodes,
            jobs,
        })
    }
}

pub async fn catalog(cluster: &Cluster, wakeups: &Arc<Wakeups>) -> Result<Catalog> {
    let wakeups = Arc::clone(wakeups);
    let changed = move |pool: &str| {
        wakeups.importer.notify_one();
        wakeups.upkeep.notify_one();

        match pool {
            "" => wakeups.all_image_tasks(),
            pool => wakeups.of(pool).image.notify_one(),
        }
    };

    Catalog::start(Kinds::detect(cluster).await?, Arc::new(changed)).await
}

pub fn pool_of(revision: &StoredRevision) -> &str {
    match revision {
        Ok(revision) => &revision.spec.pool,
        Err(unreadable) => &unreadable.pool,
    }
}

fn config_changed<T>(wakeups: &Wakeups, _: &T) {
    wakeups.config_epoch.fetch_add(1, Ordering::SeqCst);
    wakeups.all_image_tasks();
}

fn pool_changed(wakeups: &Wakeups, pool: &Parsed<MachineConfigPool>) {
    wakeups.supervisor.notify_one();
    wakeups.both_tasks(&pool.object.name_any());
}

fn settings_changed(wakeups: &Wakeups, layered: &Parsed<LayeredPool>) {
    wakeups.supervisor.notify_one();
    wakeups.upkeep.notify_one();
    wakeups.both_tasks(&layered.object.name_any());
}

fn revision_changed(wakeups: &Wakeups, revision: &StoredRevision) {
    wakeups.upkeep.notify_one();
    wakeups.both_tasks(pool_of(revision));
}

fn on_node_change(wakeups: &Arc<Wakeups>) -> Changed<NodeView> {
    let wakeups = Arc::clone(wakeups);

    Box::new(move |old, new| {
        let name = new.or(old).map(|node| node.name.clone());
        lock(&wakeups.changed_nodes).extend(name);

        if new.is_some_and(|new| old.is_none_or(|old| old.labels_key != new.labels_key)) {
            wakeups.has_relabelled.store(true, Ordering::SeqCst);
        }
        wakeups.supervisor.notify_one();
    })
}

fn job_changed(wakeups: &Wakeups, job: &Option<Arc<TurnJob>>) {
    if let Some(job) = job {
        wakeups.of(&job.record.pool).rollout.notify_one();
    }
}

fn on<T: 'static>(wakeups: &Arc<Wakeups>, changed: fn(&Wakeups, &T)) -> Changed<T> {
    let wakeups = Arc::clone(wakeups);

    Box::new(move |old, new| {
        if let Some(object) = new.or(old) {
            changed(&wakeups, object);
        }
    })
}

async fn untyped<T: PartialEq + Send + Sync + 'static>(
    cluster: &Cluster,
    api_version: &str,
    kind: &str,
    parse: fn(DynamicObject) -> T,
    changed: Changed<T>,
) -> Result<Arc<Cache<T>>> {
    Cache::start(
        cluster.dynamic(api_version, kind, None),
        kind,
        parse,
        changed,
    )
    .await
}

fn parse_revision(object: DynamicObject) -> StoredRevision {
    PoolRevision::parse(object).map(Arc::new)
}

/// Rendered configs are large, many, and never read back, apart from the image that they name.
fn without_rendered_spec(mut config: MachineConfig) -> MachineConfig {
    let is_rendered = config.name_any().starts_with("rendered-")
        && !config.owner_references().is_empty()
        && !config.labels().contains_key(names::ROLE);

    if is_rendered && let Some(ignition) = config.data.pointer_mut("/spec/config") {
        ignition.take();
    }
    config
}
