//! What all of the controller's tasks share: clients, caches and the few things that are polled.
//!
//! It knows of no task.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::Result;
use kube::ResourceExt;
use tokio::sync::Semaphore;

use super::contents::Contents;
use super::members::Members;
use super::metrics::Metrics;
use super::wakeups::Wakeups;
use super::watch::{self, Caches};
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::PoolRevision;
use crate::api::settings::Settings;
use crate::api::stream::FACTS_REPOSITORY;
use crate::api::{describe, lock, names};
use crate::build::append::Appender;
use crate::build::append::cache::CacheArgs;
use crate::build::backend;
use crate::build::builder::Builder;
use crate::build::catalog::Catalog;
use crate::build::workspace::Workspace;
use crate::cluster::events::Events;
use crate::cluster::node_secrets::NodeSecrets;
use crate::cluster::probes::Prober;
use crate::cluster::sealing::ClusterKey;
use crate::cluster::server::Probes;
use crate::cluster::{Cluster, mco};
use crate::plan::cluster_key::{self, KeyStep};
use crate::plan::history::History;
use crate::plan::inputs::{self, ObservedInputs};
use crate::plan::mode::{self, ModeChoice, NodeUpdater};
use crate::plan::pool::name as pool_name;
use crate::plan::pool::objects::PoolObjects;
use crate::registry::{Registry, logged_progress};

/// How many pools make an image at once. Each has several connections open while it does.
const PARALLEL_IMAGES: usize = 6;

pub struct Context {
    pub cluster: Cluster,
    /// Where the controller runs.
    pub own_node: Option<String>,
    pub caches: Caches,
    pub members: Members,
    pub builder: Builder,
    pub image_slots: Semaphore,
    pub wakeups: Arc<Wakeups>,
    pub events: Events,
    pub metrics: Arc<Metrics>,
    pub probes: Probes,
    pub prober: Prober,
    pub contents: Contents,
    pub node_secrets: NodeSecrets,
    /// `None` while its Secret is missing and this process has never seen it.
    key: Mutex<Option<ClusterKey>>,
    mode: Mutex<ModeChoice>,
    /// When the last look for an MCO began. It is held during a look.
    looked_for_mco: tokio::sync::Mutex<Instant>,
}

impl Context {
    pub async fn start(
        cluster: Cluster,
        own_node: Option<String>,
        cache: &CacheArgs,
        probes: Probes,
    ) -> Result<Arc<Self>> {
        let settings = cluster.settings().await?;
        let wakeups = Arc::new(Wakeups::default());
        let metrics = Metrics::register(&probes).await;

        let (caches, catalog) = tokio::try_join!(
            Caches::start(&cluster, &wakeups),
            watch::catalog(&cluster, &wakeups)
        )?;
        let looked_for_mco = Instant::now();
        let mode = mode::choose(settings.mode, &mco::look(&cluster).await);

        let context = Self {
            events: Events::new(&cluster, names::CONTROLLER),
            builder: builder(catalog, settings, cache, &metrics),
            members: Members::default(),
            prober: Prober::default(),
            contents: Contents::default(),
            node_secrets: NodeSecrets::default(),
            image_slots: Semaphore::new(PARALLEL_IMAGES),
            key: Mutex::default(),
            mode: Mutex::new(mode),
            looked_for_mco: looked_for_mco.into(),
            cluster,
            own_node,
            caches,
            wakeups,
            metrics,
            probes,
        };
        context.refresh_key().await?;

        // A missing Secret is reported on each pool, by its image task.
        let _ = context.refresh_logins().await;
        Ok(Arc::new(context))
    }

    pub fn settings(&self) -> &Settings {
        &self.builder.workspace.settings
    }

    pub fn catalog(&self) -> &Catalog {
        &self.builder.workspace.catalog
    }

    pub fn appender(&self) -> &Appender {
        &self.builder.workspace.appender
    }

    pub fn registry(&self) -> &Registry {
        &self.appender().registry
    }

    pub fn key(&self) -> Option<ClusterKey> {
        lock(&self.key).clone()
    }

    pub fn mode(&self) -> ModeChoice {
        lock(&self.mode).clone()
    }

    /// `None` if there is no such pool.
    pub fn objects_of(&self, name: &str) -> Option<PoolObjects> {
        let pool = self.caches.pools.get(name)?;
        let settings = self.caches.layered.get(name);

        let mut stored = self.caches.revisions.all();
        stored.retain(|revision| watch::pool_of(revision) == name);
        let readable = stored
            .iter()
            .filter_map(|revision| revision.as_ref().clone().ok());
        let unreadable = stored
            .iter()
            .find_map(|revision| revision.as_ref().clone().err());

        let mut layered = self.caches.pools.all();
        layered.retain(|other| other.object.is_layered());
        let layered: Vec<String> = layered
            .iter()
            .map(|other| other.object.name_any())
            .collect();

        Some(PoolObjects {
            name_problem: pool_name::problem(name, &layered),
            pool: pool.as_ref().clone(),
            settings: settings.as_deref().cloned(),
            history: History::new(readable.collect()),
            unreadable_revision: unreadable.map(|unreadable| unreadable.problem),
            has_cluster_key: lock(&self.key).is_some(),
        })
    }

    pub fn pools(&self) -> Vec<Arc<MachineConfigPool>> {
        let stored = self.caches.pools.all();

        stored.iter().map(|pool| Arc::clone(&pool.object)).collect()
    }

    /// Those of every pool that can be read.
    pub fn all_revisions(&self) -> Vec<Arc<PoolRevision>> {
        let stored = self.caches.revisions.all();

        stored
            .iter()
            .filter_map(|revision| revision.as_ref().clone().ok())
            .collect()
    }

    pub fn inputs_of(&self, pool: &MachineConfigPool, layered: &LayeredPool) -> ObservedInputs {
        ObservedInputs {
            config_epoch: self.wakeups.config_epoch.load(Ordering::SeqCst),
            settings: inputs::of_settings(pool, layered),
            builds: self
                .catalog()
                .fingerprint(pool.metadata.name.as_deref().unwrap_or_default()),
            mode: self.mode(),
        }
    }

    pub fn node_configs_fingerprint(&self) -> String {
        let configs = self.caches.node_configs.all();

        inputs::of_node_configs(configs.iter().map(|config| &config.object.metadata))
    }

    /// Returns after a look that began after this call. Callers that come together share one.
    pub async fn look_for_mco(&self) {
        let asked = Instant::now();
        let mut last_look = self.looked_for_mco.lock().await;
        if *last_look > asked {
            return;
        }

        let began = Instant::now();
        let found = mco::look(&self.cluster).await;
        *last_look = began;

        let mut mode = lock(&self.mode);
        let chosen = mode.after(self.settings().mode, &found);
        if chosen != *mode {
            tracing::info!(mode = chosen.updater.mode(), "{}", chosen.why);
            *mode = chosen;
            self.wakeups.all_tasks();
        }
    }

    /// Takes up rotated logins and certificates.
    pub async fn refresh_logins(&self) -> Result<()> {
        let mut access = self.cluster.controller_access(self.settings()).await?;

        if self.mode().updater == NodeUpdater::Mco {
            let logins = self.cluster.openshift_logins().await?;
            access.credentials.fall_back_on(logins.unwrap_or_default());
        }

        self.registry().update(access);
        Ok(())
    }

    /// Keeps the key and its Secret alike. Says whether the controller must start again for that.
    pub async fn refresh_key(&self) -> Result<bool> {
        let stored = ClusterKey::read(&self.cluster).await?;

        match cluster_key::next(self.key(), stored, &self.all_revisions()) {
            KeyStep::Nothing => {}
            KeyStep::PutBack(known) => known.store(&self.cluster).await?,
            KeyStep::TakeUp(stored) => self.set_key(stored),
            KeyStep::Create => self.set_key(ClusterKey::read_or_create(&self.cluster).await?),
            KeyStep::Restart => return Ok(true),
        }
        Ok(false)
    }

    /// For the loops that nobody waits for.
    pub fn warn(outcome: Result<()>) {
        if let Err(error) = outcome {
            tracing::warn!("{}", describe(&error));
        }
    }

    fn set_key(&self, key: ClusterKey) {
        *lock(&self.key) = Some(key);
        self.wakeups.all_tasks();
    }
}

fn builder(
    catalog: Catalog,
    settings: Settings,
    cache: &CacheArgs,
    metrics: &Arc<Metrics>,
) -> Builder {
    let registry = Registry::new(Default::default(), logged_progress());
    let mut appender = Appender::new(registry, cache.open());
    if let Ok(facts) = settings.registry.repository_of(FACTS_REPOSITORY).parse() {
        appender = appender.with_shared_facts(facts, true);
    }

    let storage = cache
        .directory()
        .unwrap_or_else(std::env::temp_dir)
        .join("buildah");
    let metrics = Arc::clone(metrics);
    let on_finished = Box::new(move |build: &_| metrics.build_finished(build));
    let backend =
        backend::for_controller(&catalog.kinds, settings.builds.runner, storage, on_finished);

    Builder::new(
        Workspace {
            catalog,
            appender,
            settings,
        },
        backend,
    )
}
