//! Which nodes are in which pool. It is kept up node by node, so that a pass costs only its own pool's size.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;

use super::context::Signals;
use crate::api::lock;
use crate::api::pool::MachineConfigPool;
use crate::cluster::cache::Cache;
use crate::cluster::nodes::SlimNode;
use crate::plan::rollout::node::NodeView;

/// The seat of nodes that have laminate's marks, and no layered pool.
pub const STRAYS: &str = "";

#[derive(Default)]
pub struct Members(Mutex<Index>);

#[derive(Default)]
struct Index {
    selectors: Vec<(String, Option<LabelSelector>)>,
    active: BTreeSet<String>,
    seats: HashMap<String, String>,
    by_pool: HashMap<String, BTreeSet<String>>,
    /// Each pool and architecture that have been seen together. A new pair may need a build.
    architectures: BTreeSet<(String, Option<String>)>,
    /// Nodes that several custom pools select, with those pools.
    contested: BTreeMap<String, Vec<String>>,
}

impl Members {
    pub fn update(
        &self,
        pools: &[Arc<MachineConfigPool>],
        active: BTreeSet<String>,
        nodes: &Cache<NodeView, SlimNode>,
        signals: &Signals,
    ) {
        let mut changed = std::mem::take(&mut *lock(&signals.changed_nodes));
        let selectors: Vec<_> = pools
            .iter()
            .map(|pool| (pool.name_any(), pool.spec.node_selector.clone()))
            .collect();
        let mut index = lock(&self.0);
        if (&selectors, &active) != (&index.selectors, &index.active) {
            changed.extend(nodes.all().iter().map(|node| node.name.clone()));
            (index.selectors, index.active) = (selectors, active);
        }
        let mut touched: BTreeSet<String> = BTreeSet::new();
        let mut with_new_architecture: BTreeSet<String> = BTreeSet::new();
        for name in changed {
            touched.extend(index.contested.remove(&name).into_iter().flatten());
            if let Some(seat) = index.seats.remove(&name) {
                index.by_pool.entry(seat.clone()).or_default().remove(&name);
                touched.insert(seat);
            }
            let Some(node) = nodes.get(&name) else {
                continue;
            };
            let primary = node
                .primary_pool(pools.iter().map(Arc::as_ref))
                .unwrap_or_else(|rivals| {
                    let rivals: Vec<String> = rivals.into_iter().map(str::to_owned).collect();
                    touched.extend(rivals.clone());
                    index.contested.insert(name.clone(), rivals);
                    None
                });
            if let Some(seat) = primary
                .filter(|pool| index.active.contains(*pool))
                .or(crate::cluster::nodes::is_marked(&node).then_some(STRAYS))
            {
                index
                    .by_pool
                    .entry(seat.to_owned())
                    .or_default()
                    .insert(name.clone());
                index.seats.insert(name, seat.to_owned());
                if index
                    .architectures
                    .insert((seat.to_owned(), node.architecture().map(str::to_owned)))
                {
                    with_new_architecture.insert(seat.to_owned());
                }
                touched.insert(seat.to_owned());
            }
        }
        for pool in touched {
            if pool == STRAYS {
                signals.strays.notify_one()
            } else {
                signals.of(&pool).steward.notify_one()
            }
        }
        for pool in with_new_architecture {
            signals.of(&pool).pipeline.notify_one();
        }
    }

    pub fn of(&self, pool: &str, nodes: &Cache<NodeView, SlimNode>) -> Vec<Arc<NodeView>> {
        let names = lock(&self.0).by_pool.get(pool).cloned().unwrap_or_default();
        names.iter().filter_map(|name| nodes.get(name)).collect()
    }

    pub fn warnings(&self, pool: &str) -> Vec<String> {
        let index = lock(&self.0);
        let ours = index
            .contested
            .iter()
            .filter(|(_, pools)| pools.iter().any(|rival| rival == pool));
        ours.map(|(node, pools)| {
            format!(
                "Node {node} matches the pools {}, so none manages it; change its labels",
                pools.join(" and ")
            )
        })
        .collect()
    }
}
