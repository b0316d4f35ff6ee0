//! The cluster as it would be with the user's files applied, and which pools that touches.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::{Value, json};

use super::node_configs::NodeConfigs;
use super::preview::Preview;
use super::previewer::{Previewer, Proposal};
use super::{Args, apply};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::machine_config::{self, MachineConfig};
use crate::api::pool::{MachineConfigPool, selects};
use crate::api::revision::BuiltImage;
use crate::api::{build, names, stream};
use crate::build::render::input_of;
use crate::cli::pools::{self, Pool};
use crate::cli::viewer::no_such_node;
use crate::cluster::Cluster;
use crate::config::Input;
use crate::config::files::Objects;
use crate::plan::build::recipe;
use crate::plan::mode::{ModeChoice, NodeUpdater};
use crate::plan::release::{self, McoBase};
use crate::plan::rollout::node::NodeView;

pub struct Proposed<'a> {
    args: &'a Args,
    cluster: Cluster,
    given: Objects,
    stored: Vec<Arc<MachineConfig>>,
    configs_before: Vec<Input>,
    configs: Vec<Input>,
    node_configs: NodeConfigs,
    /// The one that was asked for comes first.
    pools: Vec<MachineConfigPool>,
    nodes: Vec<NodeView>,
}

impl<'a> Proposed<'a> {
    pub async fn read(args: &'a Args, cluster: &Cluster, given: Objects) -> Result<Self> {
        let (node_configs, stored, mut pools, nodes) = tokio::try_join!(
            NodeConfigs::read(cluster, &given),
            list_configs(cluster),
            pools::all(cluster),
            pools::all_nodes(cluster)
        )?;

        for pool in &mut pools {
            let object = find(&given, "MachineConfigPool", &pool.name_any());
            pool.spec = apply::spec(&pool.spec, pool.annotations(), object)?;
        }
        pools.extend(apply::new_pools(&given, &pools)?);
        pools.sort_by_key(|pool| pool.name_any() != args.pool.pool);

        let configs_before: Vec<Input> = stored.iter().map(|config| input_of(config)).collect();
        let configs = apply::configs(&configs_before, &given.configs, &args.delete)?;
        Ok(Self {
            args,
            cluster: cluster.clone(),
            given,
            stored,
            configs_before,
            configs,
            node_configs,
            pools,
            nodes,
        })
    }

    pub fn previewed_pools(&self) -> impl Iterator<Item = &MachineConfigPool> {
        self.pools.iter().filter(|pool| self.is_previewed(pool))
    }

    fn is_asked_for(&self, pool: &MachineConfigPool) -> bool {
        pool.name_any() == self.args.pool.pool
    }

    fn is_touched(&self, pool: &MachineConfigPool) -> bool {
        let name = pool.name_any();

        is_new(pool)
            || selected(pool, &self.configs) != selected(pool, &self.configs_before)
            || self.node_configs.is_given_for(&self.members(&name))
            || self.dockerfile(&name).is_some()
            || find(&self.given, "LayeredPool", &name).is_some()
    }

    fn is_previewed(&self, pool: &MachineConfigPool) -> bool {
        let wants_others = self.args.node.is_none();

        self.is_asked_for(pool) || (wants_others && pool.is_layered() && self.is_touched(pool))
    }

    fn members(&self, pool: &str) -> Vec<&NodeView> {
        let is_member = |node: &&NodeView| node.primary_pool(self.pools.iter()) == Ok(Some(pool));

        self.nodes.iter().filter(is_member).collect()
    }

    fn dockerfile(&self, pool: &str) -> Option<&str> {
        let config = find(
            &self.given,
            "BuildConfig",
            &build::config_name(pool, stream::CUSTOM),
        )?;

        config["spec"]["source"]["dockerfile"].as_str()
    }

    pub async fn preview(
        &self,
        previewer: &Previewer,
        pool: &MachineConfigPool,
    ) -> Result<Preview> {
        let name = pool.name_any();
        let stored = Pool::new(&self.cluster, pool.clone());

        let layered = stored.settings().await?;
        let mut layered =
            layered.unwrap_or_else(|| LayeredPool::new(&name, LayeredPoolSpec::default()));
        layered.spec = apply::spec(
            &layered.spec,
            layered.annotations(),
            find(&self.given, "LayeredPool", &name),
        )?;
        if self.is_asked_for(pool) && self.args.base.is_some() {
            layered.spec.base_image.clone_from(&self.args.base);
        }

        let mut nodes = self.members(&name);
        let architectures =
            recipe::architectures(&layered.spec, nodes.iter().copied(), self.nodes.iter());

        if let Some(wanted) = &self.args.node {
            nodes.retain(|node| node.name == *wanted);
            ensure!(!nodes.is_empty(), no_such_node(&name, wanted));
        }

        let history = stored.history().await?;
        let has_content = history
            .latest_built()
            .and_then(|built| built.content_id())
            .is_some();
        ensure!(
            !(has_content && self.node_configs.is_forbidden),
            "pool {name} has per-node content; give your role the right to list NodeConfigs"
        );
        let content = self
            .node_configs
            .content(&self.cluster, &layered.spec, &nodes);

        let proposal = Proposal {
            pool,
            inputs: selected(pool, &self.configs),
            dockerfile: self.dockerfile(&name),
            content: Arc::new(content.await?),
            is_of_one_node: self.args.node.is_some(),
            architectures: &architectures,
            history,
            elsewhere: self.images_of_other_pools(pool).await?,
            mco_base: self.mco_base(&previewer.mode, pool)?,
            layered,
            nodes,
        };
        let mut preview = previewer.preview(&proposal).await?;

        if is_new(pool) {
            let note = "the cluster has no such pool yet; its nodes come from other pools";
            preview.notes.insert(0, note.to_owned());
        }
        Ok(preview)
    }

    /// For a new pool, whose nodes run those.
    async fn images_of_other_pools(&self, pool: &MachineConfigPool) -> Result<Vec<BuiltImage>> {
        let mut images = Vec::new();
        if !is_new(pool) {
            return Ok(images);
        }

        for other in self.pools.iter().filter(|other| other.is_layered()) {
            let history = Pool::new(&self.cluster, other.clone()).history().await?;
            let revisions = history.newest_first();
            images.extend(revisions.map(|revision| revision.spec.product.clone()));
        }
        Ok(images)
    }

    fn mco_base(&self, mode: &ModeChoice, pool: &MachineConfigPool) -> Result<Option<McoBase>> {
        if mode.updater != NodeUpdater::Mco {
            return Ok(None);
        }

        let pools: Vec<Arc<MachineConfigPool>> = self.pools.iter().cloned().map(Arc::new).collect();
        let configs: Vec<Arc<MachineConfig>> = self
            .configs
            .iter()
            .map(|input| Arc::new(self.object_of(input)))
            .collect();

        release::base_of(pool, &pools, &configs, &mode.release).map_err(anyhow::Error::msg)
    }

    /// With the annotations that it has in the cluster.
    fn object_of(&self, input: &Input) -> MachineConfig {
        let stored = self
            .stored
            .iter()
            .find(|config| config.name_any() == input.name);

        let mut object = MachineConfig::new(&input.name, &machine_config::resource());
        object.metadata.labels = Some(input.labels.clone());
        object.metadata.annotations = stored.map(|stored| stored.annotations().clone());
        object.data(json!({"spec": input.spec}))
    }

    /// Of what the files would not bring about.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.given.warnings.clone();

        for config in &self.given.configs {
            if !self.pools.iter().any(|pool| is_selected(pool, config)) {
                warnings.push(format!(
                    "{}: no pool selects it; label it {}: {}",
                    config.title(),
                    names::ROLE,
                    self.args.pool.pool
                ));
            }
        }

        warnings.extend(self.node_configs.warnings(&self.nodes));

        for pool in &self.pools {
            if !self.is_asked_for(pool) && !pool.is_layered() && self.is_touched(pool) {
                warnings.push(format!(
                    "pool {} selects these configs too, and is not layered",
                    pool.name_any()
                ));
            }
        }

        warnings
    }
}

async fn list_configs(cluster: &Cluster) -> Result<Vec<Arc<MachineConfig>>> {
    let configs = cluster.dynamic(
        "machineconfiguration.openshift.io/v1",
        "MachineConfig",
        None,
    );
    let listed = configs
        .list(&ListParams::default())
        .await
        .context("listing MachineConfigs")?;

    let inputs = listed
        .into_iter()
        .filter(|config| !config.labels().contains_key(names::GENERATED));
    Ok(inputs.map(Arc::new).collect())
}

/// The last such object among the files.
fn find<'a>(given: &'a Objects, kind: &str, name: &str) -> Option<&'a Value> {
    given.find(kind, name).map(|found| &found.object)
}

/// Whether it exists only among the files.
fn is_new(pool: &MachineConfigPool) -> bool {
    pool.uid().is_none()
}

fn is_selected(pool: &MachineConfigPool, config: &Input) -> bool {
    selects(pool.spec.machine_config_selector.as_ref(), &config.labels)
}

fn selected(pool: &MachineConfigPool, configs: &[Input]) -> Vec<Input> {
    configs
        .iter()
        .filter(|config| is_selected(pool, config))
        .cloned()
        .collect()
}
