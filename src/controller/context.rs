//! What all of the controller's tasks see, and how they wake each other.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use kube::api::DynamicObject;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;

use super::Options;
use super::members::Members;
use super::metrics::Metrics;
use super::pipeline::Made;
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::PoolRevision;
use crate::api::{describe, lock, names};
use crate::build::append::{Appender, FACTS_REPOSITORY};
use crate::build::builder::Builder;
use crate::build::catalog::{Catalog, Kinds};
use crate::cluster::Cluster;
use crate::cluster::cache::{Cache, Changed};
use crate::cluster::events::Events;
use crate::cluster::nodes::{self, SlimNode};
use crate::cluster::sealing::ClusterKey;
use crate::cluster::server::Probes;
use crate::plan::handover;
use crate::plan::mode::{Mco, ModeChoice, NodeUpdater};
use crate::plan::rollout::node::NodeView;
use crate::registry::{Registry, logged_progress};

/// An object, or its name and why it cannot be read.
pub type Decoded<T> = Result<Arc<T>, (String, String)>;

pub struct Context {
    pub cluster: Cluster,
    pub own_node: Option<String>,
    pub key: ClusterKey,
    pub events: Events,
    pub metrics: Arc<Metrics>,
    pub builder: Builder,
    pub configs: Arc<Cache<MachineConfig>>,
    pub pools: Arc<Cache<Decoded<MachineConfigPool>>>,
    pub layered: Arc<Cache<Decoded<LayeredPool>>>,
    pub revisions: Arc<Cache<Decoded<PoolRevision>>>,
    pub nodes: Arc<Cache<NodeView, SlimNode>>,
    pub members: Members,
    pub signals: Arc<Signals>,
    /// By pool: what its pipeline last had to say.
    pub made: Mutex<HashMap<String, Arc<Made>>>,
    choice: Mutex<ModeChoice>,
}

#[derive(Default)]
pub struct Signals {
    pub supervisor: Notify,
    pub importer: Notify,
    pub strays: Notify,
    /// Rises with every change to a MachineConfig that could be an input.
    pub config_epoch: AtomicU64,
    pub changed_nodes: Mutex<BTreeSet<String>>,
    pools: Mutex<HashMap<String, Arc<PoolSignals>>>,
}

#[derive(Default)]
pub struct PoolSignals {
    pub pipeline: Notify,
    pub steward: Notify,
    /// The registry has lost an image that the pool needs.
    pub lost_image: std::sync::atomic::AtomicBool,
}

impl Signals {
    pub fn of(&self, pool: &str) -> Arc<PoolSignals> {
        Arc::clone(lock(&self.pools).entry(pool.to_owned()).or_default())
    }

    pub fn all_pipelines(&self) {
        lock(&self.pools)
            .values()
            .for_each(|pool| pool.pipeline.notify_one());
    }

    fn all_stewards(&self) {
        lock(&self.pools)
            .values()
            .for_each(|pool| pool.steward.notify_one());
    }

    fn both(&self, pool: &str) {
        let signals = self.of(pool);
        signals.pipeline.notify_one();
        signals.steward.notify_one();
    }
}

fn decode<T: DeserializeOwned>(object: DynamicObject) -> Decoded<T> {
    let name = object.name_any();
    serde_json::to_value(object)
        .and_then(serde_json::from_value)
        .map(Arc::new)
        .map_err(|error| (name, error.to_string()))
}

fn name_of<T: Resource>(object: &Decoded<T>) -> String {
    object
        .as_ref()
        .map_or_else(|(name, _)| name.clone(), |object| object.name_any())
}

impl Context {
    pub async fn start(cluster: Cluster, options: Options, probes: &Probes) -> Result<Arc<Self>> {
        let (settings, signals) = (cluster.settings().await?, Arc::new(Signals::default()));
        fn on<T>(
            signals: &Arc<Signals>,
            act: impl Fn(&Signals, &T) + Send + Sync + 'static,
        ) -> Changed<T> {
            let signals = Arc::clone(signals);
            Box::new(move |old, new| {
                new.or(old)
                    .into_iter()
                    .for_each(|object| act(&signals, object))
            })
        }
        let (theirs, ours) = (
            "machineconfiguration.openshift.io/v1",
            "laminate.dev/v1alpha1",
        );
        let on_config = on(&signals, |signals, _: &MachineConfig| {
            signals.config_epoch.fetch_add(1, Ordering::SeqCst);
            signals.all_pipelines();
        });
        let on_pool = on(&signals, |signals, pool: &Decoded<MachineConfigPool>| {
            signals.supervisor.notify_one();
            signals.both(&name_of(pool));
        });
        let on_layered = on(&signals, |signals, layered: &Decoded<LayeredPool>| {
            signals.both(&name_of(layered))
        });
        let on_revision = on(&signals, |signals, revision: &Decoded<PoolRevision>| {
            revision
                .iter()
                .for_each(|revision| signals.both(&revision.spec.pool))
        });
        let on_node = on(&signals, |signals, node: &NodeView| {
            lock(&signals.changed_nodes).insert(node.name.clone());
            signals.supervisor.notify_one();
        });
        let waker = Arc::clone(&signals);
        let on_catalog = Arc::new(move |pool: &str| {
            waker.importer.notify_one();
            if pool.is_empty() {
                waker.all_pipelines()
            } else {
                waker.of(pool).pipeline.notify_one()
            }
        });
        let (configs, pools, layered, revisions, nodes, catalog, key) = tokio::try_join!(
            Cache::start(
                cluster.dynamic(theirs, "MachineConfig", None),
                "MachineConfig",
                without_generated_spec,
                on_config
            ),
            Cache::start(
                cluster.dynamic(theirs, "MachineConfigPool", None),
                "MachineConfigPool",
                decode,
                on_pool
            ),
            Cache::start(
                cluster.dynamic(ours, "LayeredPool", None),
                "LayeredPool",
                decode,
                on_layered
            ),
            Cache::start(
                cluster.dynamic(ours, "PoolRevision", None),
                "PoolRevision",
                decode,
                on_revision
            ),
            Cache::start(cluster.all(), "Node", nodes::view, on_node),
            async { Catalog::start(Kinds::detect(&cluster).await?, on_catalog).await },
            ClusterKey::read_or_create(&cluster),
        )?;

        let mut appender = Appender::new(
            Registry::new(Default::default(), logged_progress()),
            options.cache.open(),
        );
        if let Ok(facts) = settings.registry.repository_of(FACTS_REPOSITORY).parse() {
            appender = appender.with_shared_facts(facts, true);
        }
        let metrics = Metrics::register(probes).await;
        let (counted, storage) = (
            Arc::clone(&metrics),
            options
                .cache
                .directory()
                .unwrap_or_else(std::env::temp_dir)
                .join("buildah"),
        );
        let choice =
            crate::plan::mode::choose(settings.mode, &crate::cluster::mco::look(&cluster).await)
                .into();
        let builder = Builder::new(
            catalog,
            Arc::new(appender),
            settings,
            storage,
            Box::new(move |build| counted.build_finished(build)),
        );
        let (events, own_node) = (Events::new(&cluster, names::CONTROLLER), options.own_node);
        let (members, made) = Default::default();
        let shared = Self {
            cluster,
            own_node,
            key,
            events,
            metrics,
            builder,
            configs,
            pools,
            layered,
            revisions,
            nodes,
            members,
            signals,
            made,
            choice,
        };
        // A missing Secret is reported on each pool, by its pipeline.
        let _ = shared.refresh_secrets().await;
        Ok(Arc::new(shared))
    }

    pub fn pool(&self, name: &str) -> Option<Arc<MachineConfigPool>> {
        self.pools.get(name)?.as_ref().clone().ok()
    }

    pub fn choice(&self) -> ModeChoice {
        lock(&self.choice).clone()
    }

    pub fn has_override(&self, pool: &str) -> bool {
        self.configs
            .get(&handover::name(pool))
            .is_some_and(|config| handover::is_override(&config))
    }

    /// An outage leaves the last answer standing: nothing can be written during one anyway.
    pub async fn look_for_mco(&self) {
        let found = crate::cluster::mco::look(&self.cluster).await;
        let (choice, mut known) = (
            crate::plan::mode::choose(self.builder.settings.mode, &found),
            lock(&self.choice),
        );
        if *known != choice
            && (!matches!(found, Mco::Unknown(_)) || known.updater == NodeUpdater::Undecided)
        {
            tracing::info!(mode = choice.updater.mode(), "{}", choice.why);
            *known = choice;
            self.signals.all_pipelines();
            self.signals.all_stewards();
        }
    }

    /// Takes up rotated logins and certificates, and puts back the cluster key if it was deleted.
    pub async fn refresh_secrets(&self) -> Result<()> {
        let settings = &self.builder.settings;
        if matches!(ClusterKey::read(&self.cluster).await, Ok(None)) {
            self.key
                .store(&self.cluster)
                .await
                .unwrap_or_else(|error| tracing::warn!("{}", describe(&error)));
        }
        let access = self
            .cluster
            .access(
                settings,
                &[
                    &settings.registry.push_secret,
                    &settings.registry.pull_secret,
                ],
            )
            .await?;
        self.builder.appender.registry.update(access);
        Ok(())
    }
}

/// Rendered configs are large, many, and never read back, apart from the image that they name.
fn without_generated_spec(mut config: MachineConfig) -> MachineConfig {
    if config.name_any().starts_with("rendered-")
        && !config.owner_references().is_empty()
        && !config.labels().contains_key(names::ROLE)
    {
        config.data["spec"]["config"] = serde_json::Value::Null;
    }
    config
}
