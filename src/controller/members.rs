//! An index of which nodes are in which pool, as `plan::membership` decides.
//!
//! It is kept up node by node, so that a pool's pass costs only its own size.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::ResourceExt;

use super::wakeups::Wakeups;
use crate::api::lock;
use crate::api::parsed::Parsed;
use crate::api::pool::MachineConfigPool;
use crate::cluster::cache::Cache;
use crate::cluster::nodes::SlimNode;
use crate::plan::membership::{self, Membership};
use crate::plan::rollout::node::NodeView;

type Nodes = Cache<NodeView, SlimNode>;

#[derive(Default)]
pub struct Members(Mutex<Index>);

#[derive(Default)]
struct Index {
    rules: Rules,
    by_node: HashMap<String, Membership>,
    by_pool: HashMap<String, BTreeSet<String>>,
    unmanaged: BTreeSet<String>,
    /// By pool, and then by node: why the pool does not manage a node that it selects.
    warnings: HashMap<String, BTreeMap<String, String>>,
    /// Each pool and architecture that have been seen together. A new pair may need a build.
    architectures: BTreeSet<(String, Option<String>)>,
}

/// All that membership depends on, besides the node. When this changes, every node is looked at
/// again.
#[derive(Default, PartialEq)]
struct Rules {
    /// Each pool's name, node selector and problem.
    pools: Vec<(String, Option<LabelSelector>, Option<String>)>,
    active: BTreeSet<String>,
    deleted: BTreeSet<String>,
}

impl Members {
    pub fn update(
        &self,
        pools: &[Parsed<MachineConfigPool>],
        active: BTreeSet<String>,
        deleted: BTreeSet<String>,
        nodes: &Nodes,
        wakeups: &Wakeups,
    ) {
        let mut changed = std::mem::take(&mut *lock(&wakeups.changed_nodes));
        let mut index = lock(&self.0);

        let rules = Rules::new(pools, active, deleted);
        if rules != index.rules {
            changed.extend(nodes.all().iter().map(|node| node.name.clone()));
            index.rules = rules;
        }

        for name in changed {
            if let Some(before) = index.remove(&name) {
                wake(wakeups, &before);
            }

            let Some(node) = nodes.get(&name) else {
                continue;
            };
            let now = membership::of(&node, pools, &index.rules.active, &index.rules.deleted);
            wake(wakeups, &now);

            if let Membership::Pool(pool) = &now
                && index
                    .architectures
                    .insert((pool.clone(), node.architecture().map(str::to_owned)))
            {
                wakeups.of(pool).image.notify_one();
            }
            index.insert(name, now);
        }
    }

    pub fn of(&self, pool: &str, nodes: &Nodes) -> Vec<Arc<NodeView>> {
        let names = lock(&self.0).by_pool.get(pool).cloned().unwrap_or_default();

        names.iter().filter_map(|name| nodes.get(name)).collect()
    }

    /// The nodes of the other layered pools.
    pub fn elsewhere(&self, pool: &str) -> BTreeSet<String> {
        let index = lock(&self.0);
        let others = index.by_pool.iter().filter(|(other, _)| *other != pool);

        others.flat_map(|(_, nodes)| nodes).cloned().collect()
    }

    pub fn unmanaged(&self) -> Vec<(String, Membership)> {
        let index = lock(&self.0);
        let with_membership =
            |name: &String| Some((name.clone(), index.by_node.get(name)?.clone()));

        index.unmanaged.iter().filter_map(with_membership).collect()
    }

    pub fn warnings(&self, pool: &str) -> Vec<String> {
        let index = lock(&self.0);

        index
            .warnings
            .get(pool)
            .into_iter()
            .flat_map(BTreeMap::values)
            .cloned()
            .collect()
    }
}

impl Rules {
    fn new(
        pools: &[Parsed<MachineConfigPool>],
        active: BTreeSet<String>,
        deleted: BTreeSet<String>,
    ) -> Self {
        let pools = pools.iter().map(|Parsed { object, problem }| {
            (
                object.name_any(),
                object.spec.node_selector.clone(),
                problem.clone(),
            )
        });

        Self {
            pools: pools.collect(),
            active,
            deleted,
        }
    }
}

impl Index {
    fn insert(&mut self, node: String, membership: Membership) {
        if let Membership::Pool(pool) = &membership {
            self.by_pool
                .entry(pool.clone())
                .or_default()
                .insert(node.clone());
        }
        if membership.is_unmanaged() {
            self.unmanaged.insert(node.clone());
        }
        if let Some(warning) = membership.warning(&node) {
            for pool in membership.pools() {
                self.warnings
                    .entry(pool.clone())
                    .or_default()
                    .insert(node.clone(), warning.clone());
            }
        }

        self.by_node.insert(node, membership);
    }

    fn remove(&mut self, node: &str) -> Option<Membership> {
        let membership = self.by_node.remove(node)?;

        self.unmanaged.remove(node);
        for pool in membership.pools() {
            self.by_pool.entry(pool.clone()).or_default().remove(node);
            self.warnings.entry(pool.clone()).or_default().remove(node);
        }

        Some(membership)
    }
}

fn wake(wakeups: &Wakeups, membership: &Membership) {
    for pool in membership.pools() {
        wakeups.of(pool).rollout.notify_one();
    }

    if membership.is_unmanaged() {
        wakeups.unmanaged.notify_one();
    }
}
