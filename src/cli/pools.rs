//! How commands find, read and change pools, and the argument that names one.
//!
//! Each pool is parsed by itself, so that a malformed one spoils no command about another.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kube::ResourceExt;
use kube::api::{ListParams, Patch};
use kube::core::DeserializeGuard;
use kube::core::error_boundary::InvalidObject;
use serde_json::Value;

use super::completions;
use super::output;
use crate::api::condition::{Condition, holding};
use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::pool::{self, MachineConfigPool};
use crate::api::revision::PoolRevision;
use crate::cluster::nodes::{self, SlimNode};
use crate::cluster::{Cluster, ClusterArgs, patch_params, unless};
use crate::plan::history::History;
use crate::plan::rollout::node::NodeView;

#[derive(clap::Args)]
pub struct PoolArg {
    /// A MachineConfigPool
    #[arg(value_name = "POOL", add = completions::pools())]
    pub pool: String,
}

/// A pool that exists.
pub struct Pool {
    pub cluster: Cluster,
    pub name: String,
    pub object: MachineConfigPool,
}

/// The cluster's MachineConfigPools.
#[derive(Default)]
pub struct PoolList {
    pub readable: Vec<MachineConfigPool>,
    pub unreadable: Vec<InvalidObject>,
}

/// An object exists, and cannot be parsed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(String);

impl PoolArg {
    pub async fn open(&self, cluster: &ClusterArgs) -> Result<Pool> {
        Pool::open(cluster.connect().await?, &self.pool).await
    }
}

/// The pools that can be parsed. The others are named in a warning.
pub async fn all(cluster: &Cluster) -> Result<Vec<MachineConfigPool>> {
    let list = PoolList::read(cluster).await?;
    list.warn_of_unreadable();

    Ok(list.readable)
}

/// Of every pool, and of none.
pub async fn all_nodes(cluster: &Cluster) -> Result<Vec<NodeView>> {
    list_nodes(cluster, &ListParams::default()).await
}

async fn list_nodes(cluster: &Cluster, params: &ListParams) -> Result<Vec<NodeView>> {
    let listed = cluster.all::<SlimNode>().list(params).await;
    let listed = listed.context("listing Nodes")?;

    Ok(listed.into_iter().map(nodes::view).collect())
}

impl PoolList {
    pub async fn read(cluster: &Cluster) -> Result<Self> {
        let api = cluster.all::<DeserializeGuard<MachineConfigPool>>();
        let listed = unless(404, api.list(&ListParams::default()).await)
            .context("listing MachineConfigPools")?
            .context("the cluster has no MachineConfigPools; run `laminate install`")?;

        Ok(Self::new(listed.items))
    }

    fn new(pools: Vec<DeserializeGuard<MachineConfigPool>>) -> Self {
        let mut list = Self::default();
        for DeserializeGuard(parsed) in pools {
            match parsed {
                Ok(pool) => list.readable.push(pool),
                Err(invalid) => list.unreadable.push(invalid),
            }
        }
        list
    }

    pub fn warn_of_unreadable(&self) {
        for invalid in &self.unreadable {
            output::warning_once(&cannot_be_read("MachineConfigPool", invalid));
        }
    }

    /// The unreadable pools that laminate manages, with nothing but their metadata.
    pub fn held_unreadable(&self) -> Vec<MachineConfigPool> {
        let bare = self.unreadable.iter().map(|invalid| MachineConfigPool {
            metadata: invalid.metadata.clone(),
            ..MachineConfigPool::default()
        });

        bare.filter(MachineConfigPool::is_held).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.readable.iter().map(ResourceExt::name_any).collect()
    }

    fn get(&self, name: &str) -> Result<&MachineConfigPool> {
        if let Some(pool) = self.readable.iter().find(|pool| pool.name_any() == name) {
            return Ok(pool);
        }

        for invalid in &self.unreadable {
            if invalid.metadata.name.as_deref() == Some(name) {
                bail!(Unreadable(cannot_be_read("MachineConfigPool", invalid)));
            }
        }

        let advice = if self.readable.is_empty() {
            "create one".to_owned()
        } else {
            format!("the pools are {}", self.names().join(", "))
        };
        bail!("there is no MachineConfigPool {name:?}; {advice}")
    }
}

pub fn cannot_be_read(kind: &str, invalid: &InvalidObject) -> String {
    let name = invalid.metadata.name.as_deref().unwrap_or_default();

    format!("{kind} {name} cannot be read: {}", invalid.error)
}

/// With no LayeredPool to write to, the controller says on the pool itself that it misses one.
pub fn settings_missing(pool: &MachineConfigPool) -> Option<&Condition> {
    if !pool.is_layered() {
        return None;
    }

    let conditions = &pool.status.as_ref()?.conditions;
    holding(conditions, pool::DEGRADED).filter(|fault| fault.reason == "SettingsMissing")
}

impl Pool {
    pub fn new(cluster: &Cluster, object: MachineConfigPool) -> Self {
        Self {
            cluster: cluster.clone(),
            name: object.name_any(),
            object,
        }
    }

    pub async fn open(cluster: Cluster, name: &str) -> Result<Self> {
        let list = PoolList::read(&cluster).await?;
        let object = list.get(name)?.clone();
        list.warn_of_unreadable();

        Ok(Self::new(&cluster, object))
    }

    /// The LayeredPool, whether or not laminate manages the pool. May fail with [`Unreadable`].
    pub async fn settings(&self) -> Result<Option<LayeredPool>> {
        let api = self.cluster.all::<DeserializeGuard<LayeredPool>>();
        let found = unless(404, api.get(&self.name).await)
            .with_context(|| format!("reading LayeredPool {}", self.name))?;

        match found {
            None => Ok(None),
            Some(DeserializeGuard(Ok(layered))) => Ok(Some(layered)),
            Some(DeserializeGuard(Err(invalid))) => {
                bail!(Unreadable(cannot_be_read("LayeredPool", &invalid)))
            }
        }
    }

    /// The settings of a pool that laminate manages.
    pub async fn layered(&self) -> Result<LayeredPool> {
        let name = &self.name;

        match self.settings().await? {
            Some(layered) if self.object.is_layered() => Ok(layered),
            _ => bail!("laminate does not manage pool {name}; run `laminate enable {name}`"),
        }
    }

    /// Selects the pool's PoolRevisions and Nodes.
    fn label_selector(&self) -> ListParams {
        // The API server would refuse a value that no label can have.
        let selector = if names::is_pool_name(&self.name) {
            format!("{}={}", names::POOL, self.name)
        } else {
            format!("{0},!{0}", names::POOL)
        };

        ListParams::default().labels(&selector)
    }

    pub async fn history(&self) -> Result<History> {
        let api = self.cluster.all::<PoolRevision>();
        let listed = api.list(&self.label_selector()).await;
        let revisions = listed.context("listing PoolRevisions")?;

        Ok(History::new(revisions.into_iter().map(Arc::new).collect()))
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        list_nodes(&self.cluster, &self.label_selector()).await
    }

    pub fn has_no_revision(&self) -> String {
        let name = &self.name;

        format!("pool {name} has no revision yet; see `laminate status {name}`")
    }

    /// A JSON merge patch of the MachineConfigPool.
    pub async fn patch(&self, patch: &Value) -> Result<()> {
        let api = self.cluster.all::<DeserializeGuard<MachineConfigPool>>();
        api.patch(&self.name, &patch_params(), &Patch::Merge(patch))
            .await
            .with_context(|| format!("updating MachineConfigPool {}", self.name))?;

        Ok(())
    }

    /// A JSON merge patch of the LayeredPool.
    pub async fn patch_settings(&self, patch: &Value) -> Result<()> {
        let api = self.cluster.all::<LayeredPool>();
        api.patch(&self.name, &patch_params(), &Patch::Merge(patch))
            .await
            .with_context(|| format!("updating LayeredPool {}", self.name))?;

        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_malformed_pool_spoils_only_itself() {
        let pools = json!([
            {"metadata": {"name": "idle"}, "spec": {"paused": 1}},
            {"metadata": {"name": "infra", "labels": {names::LAYERED: ""}}, "spec": {"paused": 1}},
            {"metadata": {"name": "worker"}, "spec": {"maxUnavailable": 2}},
        ]);

        let list = PoolList::new(serde_json::from_value(pools).unwrap());

        assert_eq!(list.names(), ["worker"]);
        assert!(list.get("worker").is_ok());
        assert!(list.get("infra").unwrap_err().is::<Unreadable>());
        assert!(!list.get("absent").unwrap_err().is::<Unreadable>());

        let held = list.held_unreadable();
        assert_eq!(held.len(), 1);
        assert_eq!(held[0].name_any(), "infra");
    }

    #[test]
    fn a_whole_layered_pool_is_parsed_as_without_the_guard() {
        let layered = json!({
            "apiVersion": "laminate.dev/v1alpha1",
            "kind": "LayeredPool",
            "metadata": {"name": "worker", "creationTimestamp": "2026-01-01T00:00:00Z"},
            "spec": {
                "baseUpdates": "Manual",
                "pinnedRevision": 2,
                "rollout": {"canary": {"soak": "1m"}, "maxLive": "25%", "maxStaging": 3},
                "disruption": {"files": [{
                    "path": "/etc/chrony.conf",
                    "actions": [{"type": "Restart", "restart": {"serviceName": "chronyd.service"}}],
                }]},
            },
            "status": {
                "image": crate::api::reference::ImageRef::numbered(1),
                "base": null,
                "conditions": [{"type": "Ready", "lastTransitionTime": "2026-01-01T00:00:00Z"}],
            },
        });
        let text = layered.to_string();

        let guarded: DeserializeGuard<LayeredPool> = serde_json::from_str(&text).unwrap();
        let plain: LayeredPool = serde_json::from_str(&text).unwrap();

        assert_eq!(guarded.0.unwrap(), plain);
    }
}
