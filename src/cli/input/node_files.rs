//! Reads the NodeConfigs and Nodes among people's files, and works out a node's config with no
//! cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use kube::ResourceExt;

use crate::api::node_config::{self, NodeConfig};
use crate::api::parsed::Parsed;
use crate::api::pool::MachineConfigPool;
use crate::api::some_of;
use crate::cluster::nodes;
use crate::config::documents;
use crate::config::files::{Objects, Other};
use crate::config::own::{self, Merged};
use crate::config::rendered::Rendered;
use crate::plan::content::share::Index;
use crate::plan::content::update::{self, Sources};
use crate::plan::content::{Content, SecretEntry};
use crate::plan::rollout::node::NodeView;

/// What one set of files says of single nodes.
pub struct NodeFiles {
    pub content: Content,
    /// By name. Those of other pools are left out.
    pub nodes: BTreeMap<String, NodeView>,
}

/// By name. Of two with one name, the later counts.
pub fn node_configs(given: &Objects) -> Result<BTreeMap<String, Arc<Parsed<NodeConfig>>>> {
    let mut configs = BTreeMap::new();

    for (name, other) in of_kind(given, node_config::API_VERSION, node_config::KIND) {
        let config = NodeConfig::new(name, other.spec()?);
        configs.insert(config.name_any(), Arc::new(Parsed::whole(config)));
    }
    Ok(configs)
}

impl NodeFiles {
    pub fn read(given: &Objects, pool: &str, secret_paths: &[String]) -> Result<Self> {
        let content = update::gather(&Sources {
            configs: &Vec::from_iter(node_configs(given)?.into_values()),
            secret_paths,
            is_elsewhere: &|_| false,
        })?;

        let mut files = Self {
            content,
            nodes: BTreeMap::new(),
        };
        files.add_nodes(members(given, pool)?);
        Ok(files)
    }

    /// Those that it does not have yet.
    pub fn add_nodes(&mut self, nodes: impl IntoIterator<Item = NodeView>) {
        for node in nodes {
            self.nodes.entry(node.name.clone()).or_insert(node);
        }

        // No Secret is read. Its name stands for each entry, so that naming another is a change.
        for secret in self.content.secret_names() {
            let entry = SecretEntry(secret.clone().into());
            let entries = self.nodes.keys().map(|node| (node.clone(), entry.clone()));

            self.content.secrets.insert(secret, entries.collect());
        }
    }

    /// The node that `--node` names.
    pub fn node(&self, name: &str) -> Result<&NodeView> {
        self.nodes.get(name).with_context(|| {
            format!(
                "--node: the files have no Node {name} of this pool; \
                 add the output of `kubectl get node {name} -o yaml`"
            )
        })
    }

    /// `index` is of `self.content`. `None` if no NodeConfig selects the node.
    pub fn merged(
        &self,
        index: &Index<'_>,
        node: &NodeView,
        of_pool: &Rendered,
        key: &[u8],
    ) -> Result<Option<Merged>> {
        let configs = index.own_configs(node)?;
        if configs.is_empty() {
            return Ok(None);
        }

        own::merge_over(of_pool, &configs, &self.content.secret_paths, key).map(Some)
    }

    /// The files may have only some of the Nodes, so a name counts as misspelt only where its
    /// NodeConfig contradicts itself.
    pub fn slips(&self) -> Option<String> {
        self.content.slips(|_| true)
    }

    /// Names the NodeConfigs that nothing can be said of.
    pub fn unchecked(&self) -> Option<String> {
        let names = Index::new(&self.content).unused(self.nodes.values());

        (!names.is_empty()).then(|| {
            format!(
                "NodeConfig {} is left out, since it selects no Node of the pool among the files; \
                 add the output of `kubectl get nodes -o yaml`",
                some_of(&names, 3)
            )
        })
    }
}

/// Without the MachineConfigPool among the files, every Node there counts as the pool's.
fn members(given: &Objects, pool: &str) -> Result<Vec<NodeView>> {
    let mut pools = Vec::new();
    let mut members = Vec::new();

    for (name, other) in of_kind(given, "v1", "Node") {
        let node = serde_json::from_value(other.object.clone());
        members.push(nodes::view(node.with_context(|| format!("Node {name}"))?));
    }

    if !members.is_empty() && given.find("MachineConfigPool", pool).is_some() {
        for (name, other) in of_kind(
            given,
            "machineconfiguration.openshift.io/v1",
            "MachineConfigPool",
        ) {
            pools.push(MachineConfigPool::new(name, other.spec()?));
        }
        members.retain(|node| node.primary_pool(pools.iter()) == Ok(Some(pool)));
    }
    Ok(members)
}

/// Each with its name. Other API groups have a Node and a NodeConfig too.
fn of_kind<'a>(
    given: &'a Objects,
    api_version: &str,
    kind: &str,
) -> impl Iterator<Item = (&'a str, &'a Other)> {
    let others = given.others.iter();
    let wanted = others.filter(move |Other { object, .. }| {
        documents::kind(object) == kind && object["apiVersion"] == api_version
    });

    wanted.map(|other| {
        let name = other.object["metadata"]["name"].as_str();
        (name.unwrap_or_default(), other)
    })
}
