//! What commands read of pools, and the one argument that most of them share.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams};
use serde_json::Value;

use super::{completions, output, transfers};
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::PoolRevision;
use crate::api::{describe, names};
use crate::build::append::cache::CacheArgs;
use crate::build::append::{Appender, FACTS_REPOSITORY};
use crate::cluster::{Cluster, ClusterArgs, unless};
use crate::plan::history::History;
use crate::registry::Registry;
use crate::registry::access::{Access, AccessArgs};

#[derive(clap::Args)]
pub struct PoolArg {
    /// A MachineConfigPool
    #[arg(value_name = "POOL", add = completions::pools())]
    pub pool: String,
}

/// For commands that read images.
#[derive(clap::Args)]
pub struct ImageArgs {
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    access: AccessArgs,
}

/// A pool that exists.
pub struct Pool {
    pub cluster: Cluster,
    pub name: String,
    pub object: MachineConfigPool,
}

impl PoolArg {
    pub async fn open(&self, cluster: &ClusterArgs) -> Result<Pool> {
        Pool::open(cluster.connect().await?, &self.pool).await
    }
}

pub async fn all(cluster: &Cluster) -> Result<Vec<MachineConfigPool>> {
    let listed = unless(
        404,
        cluster
            .all::<MachineConfigPool>()
            .list(&ListParams::default())
            .await,
    )
    .context("listing MachineConfigPools")?;
    Ok(listed
        .context("the cluster has no MachineConfigPools; run `laminate install`")?
        .items)
}

impl Pool {
    pub async fn open(cluster: Cluster, name: &str) -> Result<Self> {
        let mut pools = all(&cluster).await?;
        let Some(index) = pools.iter().position(|pool| pool.name_any() == name) else {
            let names: Vec<String> = pools.iter().map(ResourceExt::name_any).collect();
            bail!(
                "there is no MachineConfigPool {name:?}; {}",
                if names.is_empty() {
                    "create one".to_owned()
                } else {
                    format!("the pools are {}", names.join(", "))
                }
            );
        };
        Ok(Self {
            cluster,
            name: name.to_owned(),
            object: pools.swap_remove(index),
        })
    }

    pub async fn settings(&self) -> Result<Option<LayeredPool>> {
        unless(404, self.cluster.all::<LayeredPool>().get(&self.name).await)
            .with_context(|| format!("reading LayeredPool {}", self.name))
    }

    /// The settings of a pool that laminate manages.
    pub async fn layered(&self) -> Result<LayeredPool> {
        let found = self.settings().await?.filter(|_| self.object.is_layered());
        found.with_context(|| {
            format!(
                "laminate does not manage pool {0}; run `laminate enable {0}`",
                self.name
            )
        })
    }

    pub async fn history(&self) -> Result<History> {
        let ours = ListParams::default().labels(&format!("{}={}", names::POOL, self.name));
        let revisions = self
            .cluster
            .all::<PoolRevision>()
            .list(&ours)
            .await
            .context("listing PoolRevisions")?;
        Ok(History::new(
            revisions.items.into_iter().map(Arc::new).collect(),
        ))
    }

    pub fn has_no_revision(&self) -> String {
        format!(
            "pool {0} has no revision yet; see `laminate status {0}`",
            self.name
        )
    }

    pub async fn patch(&self, patch: &Value) -> Result<()> {
        let patched = self
            .cluster
            .all::<MachineConfigPool>()
            .patch(&self.name, &PatchParams::default(), &Patch::Merge(patch))
            .await;
        patched
            .map(drop)
            .with_context(|| format!("updating MachineConfigPool {}", self.name))
    }

    pub async fn patch_settings(&self, patch: &Value) -> Result<()> {
        let patched = self
            .cluster
            .all::<LayeredPool>()
            .patch(&self.name, &PatchParams::default(), &Patch::Merge(patch))
            .await;
        patched
            .map(drop)
            .with_context(|| format!("updating LayeredPool {}", self.name))
    }
}

impl ImageArgs {
    /// With the cluster's logins where the user may read them, and then the user's own.
    pub async fn appender(&self, cluster: &Cluster) -> Result<Appender> {
        let settings = cluster.settings().await?;
        let registry = &settings.registry;
        let mut access = cluster
            .access(&settings, &[&registry.pull_secret, &registry.push_secret])
            .await
            .unwrap_or_else(|error| {
                output::warning(&format!("{}; using your own logins", describe(&error)));
                Access {
                    insecure: registry.insecure.clone(),
                    ..Access::default()
                }
            });
        // The cluster's proxy is not this machine's.
        access.proxy.clear();
        self.access.add_to(&mut access)?;
        let appender = Appender::new(
            Registry::new(access, transfers::progress()),
            self.cache.open(),
        );
        Ok(match registry.repository_of(FACTS_REPOSITORY).parse() {
            Ok(facts) => appender.with_shared_facts(facts, false),
            Err(_) => appender,
        })
    }
}
