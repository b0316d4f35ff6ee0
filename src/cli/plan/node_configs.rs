//! The cluster's NodeConfigs as they would be, with those among the user's files applied.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::ResourceExt;
use kube::api::ListParams;

use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::node_config::{self, NodeConfig};
use crate::api::parsed::Parsed;
use crate::api::some_of;
use crate::cli::input::node_files;
use crate::cluster::node_secrets::NodeSecrets;
use crate::cluster::{Cluster, refusal};
use crate::config::files::Objects;
use crate::plan::content::Content;
use crate::plan::content::share::Index;
use crate::plan::content::update::{self, Sources};
use crate::plan::rollout::node::NodeView;

pub struct NodeConfigs {
    all: Vec<Arc<Parsed<NodeConfig>>>,
    /// Those among the files.
    given: Content,
    /// The cluster's that they replace.
    replaced: Content,
    /// Whether the user's role does not let the cluster's be read.
    pub is_forbidden: bool,
}

impl NodeConfigs {
    pub async fn read(cluster: &Cluster, given: &Objects) -> Result<Self> {
        let given = node_files::node_configs(given)?;
        let listed = list(cluster).await?;
        let is_forbidden = listed.is_none();

        let mut all = listed.unwrap_or_default();
        let replaced = all.extract_if(.., |stored| given.contains_key(&stored.object.name_any()));

        let replaced = specs(replaced);
        all.extend(given.values().cloned());

        Ok(Self {
            all,
            given: specs(given.into_values()),
            replaced,
            is_forbidden,
        })
    }

    /// Whether the files say anything of one of these nodes.
    pub fn is_given_for(&self, nodes: &[&NodeView]) -> bool {
        [&self.given, &self.replaced].into_iter().any(|content| {
            let index = Index::new(content);
            nodes.iter().any(|node| !index.configs_of(node).is_empty())
        })
    }

    /// All that concerns these nodes, with the entries of the cluster's Secrets.
    pub async fn content(
        &self,
        cluster: &Cluster,
        spec: &LayeredPoolSpec,
        nodes: &[&NodeView],
    ) -> Result<Content> {
        let names: BTreeSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
        let is_elsewhere = |node: &str| !names.contains(node);

        let mut content = update::gather(&Sources {
            configs: &self.all,
            secret_paths: &spec.secret_paths,
            is_elsewhere: &is_elsewhere,
        })?;

        let secret_names = content.secret_names();
        let secrets = NodeSecrets::default().read(cluster, &secret_names).await?;
        content.secrets = secrets.entries(&is_elsewhere);
        Ok(content)
    }

    /// Of what those among the files say about none of the cluster's nodes.
    pub fn warnings(&self, nodes: &[NodeView]) -> Vec<String> {
        let names: BTreeSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
        let mut warnings = Vec::from_iter(self.given.slips(|node| names.contains(node)));

        let unused = Index::new(&self.given).unused(nodes.iter());
        if !unused.is_empty() {
            warnings.push(format!(
                "NodeConfig {} selects no node; check its nodeNames and nodeSelector",
                some_of(&unused, 3)
            ));
        }
        warnings
    }
}

/// `None` for a role that may not. A cluster with an earlier release has none.
async fn list(cluster: &Cluster) -> Result<Option<Vec<Arc<Parsed<NodeConfig>>>>> {
    let api = cluster.dynamic(node_config::API_VERSION, node_config::KIND, None);

    let listed = match api.list(&ListParams::default()).await {
        Err(error) if refusal(&error) == Some(403) => return Ok(None),
        Err(error) if refusal(&error) == Some(404) => return Ok(Some(Vec::new())),
        listed => listed.context("listing NodeConfigs")?,
    };

    let configs = listed.into_iter().map(NodeConfig::parse);
    Ok(Some(configs.map(Arc::new).collect()))
}

fn specs(configs: impl Iterator<Item = Arc<Parsed<NodeConfig>>>) -> Content {
    let configs = configs.map(|parsed| (parsed.object.name_any(), parsed.object.spec.clone()));

    Content {
        configs: configs.collect(),
        ..Content::default()
    }
}
