//! A node's labels and the pools' selectors → the pool that answers for the node.
//!
//! A node that changes pool changes image, so one whose pool is in doubt is left as it is.

use std::collections::BTreeSet;

use jiff::Timestamp;
use kube::ResourceExt;

use super::rollout;
use super::rollout::node::NodeView;
use super::rollout::node_plan::NodePlan;
use super::rollout::standstill;
use crate::api::names;
use crate::api::parsed::Parsed;
use crate::api::pool::MachineConfigPool;

#[derive(Clone, Debug, PartialEq)]
pub enum Membership {
    Pool(String),
    /// It has laminate's marks and no layered pool, and so is let go.
    Orphan,
    /// Several custom pools select it.
    Contested(Vec<String>),
    /// Its own pool may be one that cannot be read, or one that will be made again.
    InDoubt {
        /// The pool that would have it otherwise.
        rival: Option<String>,
        problem: String,
    },
    None,
}

/// Whether the controller keeps tasks for the pool: it is layered, or still leaving.
pub fn is_active(pool: &MachineConfigPool, has_override: bool) -> bool {
    pool.is_held() || pool.wants_restore() || has_override
}

/// The pools that are gone or going, and have not been forgotten. `settings` are the names of the
/// LayeredPools.
pub fn deleted(
    pools: &[Parsed<MachineConfigPool>],
    mut settings: BTreeSet<String>,
) -> BTreeSet<String> {
    for pool in staying(pools) {
        settings.remove(&pool.name_any());
    }
    settings
}

pub fn of(
    node: &NodeView,
    pools: &[Parsed<MachineConfigPool>],
    active: &BTreeSet<String>,
    deleted: &BTreeSet<String>,
) -> Membership {
    let last_pool = node.labels.get(names::POOL).map(String::as_str);

    if let Some(gone) = last_pool.filter(|pool| deleted.contains(*pool))
        && let Some(heir) = heir(node, gone, pools, active, deleted)
    {
        return Membership::InDoubt {
            rival: Some(heir.to_owned()),
            problem: format!(
                "its pool {gone} was deleted; make that again, or run `laminate forget {gone}` to \
                 move the node to pool {heir}"
            ),
        };
    }

    let primary = match node.primary_pool(pools.iter().map(|pool| pool.object.as_ref())) {
        Ok(primary) => primary,
        Err(rivals) => {
            return Membership::Contested(rivals.into_iter().map(str::to_owned).collect());
        }
    };

    // A selector that cannot be read may select any node. So each stays in the pool that it had.
    let unknown = pools
        .iter()
        .find(|pool| pool.problem.is_some() && pool.object.spec.node_selector.is_none());
    if let Some(unknown) = unknown
        && (primary.is_none() || last_pool != primary)
    {
        let name = unknown.object.name_any();
        if last_pool == Some(&name) && active.contains(&name) {
            return Membership::Pool(name);
        }

        return Membership::InDoubt {
            rival: primary.map(str::to_owned),
            problem: unknown.problem.clone().unwrap_or_default(),
        };
    }

    match primary {
        Some(pool) if active.contains(pool) => Membership::Pool(pool.to_owned()),
        _ if node.is_marked() => Membership::Orphan,
        _ => Membership::None,
    }
}

/// What is done with a node that no pool manages: it is let go, or else ends the turn that it has.
pub fn plan_unmanaged(node: &NodeView, membership: &Membership, now: Timestamp) -> NodePlan {
    match membership {
        Membership::Orphan => rollout::release_orphan(node, now),
        _ => standstill::hold(node),
    }
}

/// The layered pool that would give the node another image, now that its own is `gone`.
fn heir<'a>(
    node: &NodeView,
    gone: &str,
    pools: &'a [Parsed<MachineConfigPool>],
    active: &BTreeSet<String>,
    deleted: &BTreeSet<String>,
) -> Option<&'a str> {
    const WORKER: &str = "worker";

    match node.primary_pool(staying(pools)).ok()? {
        Some(primary) => active.contains(primary).then_some(primary),
        // Nodes of custom pools are workers too, and that pool may be the first to come back.
        None => (gone != WORKER && deleted.contains(WORKER)).then_some(WORKER),
    }
}

fn staying(pools: &[Parsed<MachineConfigPool>]) -> impl Iterator<Item = &MachineConfigPool> {
    let pools = pools.iter().map(|pool| pool.object.as_ref());

    pools.filter(|pool| pool.metadata.deletion_timestamp.is_none())
}

impl Membership {
    /// Whether it may have laminate's marks, and has no pool's task to look after them.
    pub fn is_unmanaged(&self) -> bool {
        !matches!(self, Self::Pool(_) | Self::None)
    }

    /// The pools whose status depends on it.
    pub fn pools(&self) -> &[String] {
        match self {
            Self::Pool(pool) => std::slice::from_ref(pool),
            Self::Contested(pools) => pools,
            Self::InDoubt { rival, .. } => rival.as_slice(),
            Self::Orphan | Self::None => &[],
        }
    }

    /// Why no pool manages the node, although one selects it.
    pub fn warning(&self, node: &str) -> Option<String> {
        match self {
            Self::Contested(pools) => Some(format!(
                "Node {node} matches the pools {}, so none manages it; change its labels",
                pools.join(" and ")
            )),
            Self::InDoubt { problem, .. } => {
                Some(format!("Node {node} is left as it is, since {problem}"))
            }
            Self::Pool(_) | Self::Orphan | Self::None => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Beside a layered `worker`, which selects the node too.
    fn membership(infra_spec: Value, last_pool: Option<&str>) -> Membership {
        let worker_spec = json!({"nodeSelector": {"matchLabels": {"worker": ""}}});
        let pools = [("worker", worker_spec), ("infra", infra_spec)].map(|(name, spec)| {
            let object = json!({"metadata": {"name": name}, "spec": spec});
            MachineConfigPool::parse(serde_json::from_value(object).unwrap())
        });

        let mut node = NodeView::default();
        node.labels
            .extend(["worker", "infra"].map(|role| (role.into(), String::new())));
        node.labels
            .extend(last_pool.map(|pool| (names::POOL.into(), pool.into())));

        of(
            &node,
            &pools,
            &["worker".to_owned()].into(),
            &BTreeSet::new(),
        )
    }

    #[test]
    fn a_node_of_a_deleted_pool_goes_to_no_other_until_that_is_forgotten() {
        let spec = json!({"nodeSelector": {"matchLabels": {"worker": ""}}});
        let worker = json!({"metadata": {"name": "worker"}, "spec": spec});
        let pools = [MachineConfigPool::parse(
            serde_json::from_value(worker).unwrap(),
        )];
        let names = |names: &[&str]| names.iter().map(ToString::to_string).collect();

        let mut node = NodeView::default();
        node.labels.insert("worker".into(), String::new());
        node.labels.insert(names::POOL.into(), "infra".into());
        let with = |active, settings| of(&node, &pools, &active, &deleted(&pools, settings));

        let held = with(names(&["worker"]), names(&["worker", "infra"]));
        assert!(held.warning("a").unwrap().contains("laminate forget infra"));

        let forgotten = with(names(&["worker"]), names(&["worker"]));
        assert_eq!(forgotten, Membership::Pool("worker".into()));
        assert_eq!(with(names(&[]), names(&["infra"])), Membership::Orphan);

        let both = names(&["worker", "infra"]);
        assert!(of(&node, &[], &names(&[]), &both).warning("a").is_some());
    }

    #[test]
    fn a_pool_with_one_unreadable_field_keeps_its_nodes_from_worker() {
        let spec =
            json!({"nodeSelector": {"matchLabels": {"infra": ""}}, "osImageStream": "rhel-9"});

        assert_eq!(membership(spec, None), Membership::None);
    }

    #[test]
    fn an_unreadable_selector_lets_no_node_change_pool_and_is_named() {
        let operator = json!({"matchExpressions": [{"key": "infra", "operator": "Is"}]});

        for selector in [json!("infra"), operator] {
            let spec = json!({"nodeSelector": selector});

            let warning = membership(spec.clone(), None).warning("a").unwrap();
            assert!(
                warning.contains("infra cannot be read: spec.nodeSelector"),
                "{warning}"
            );
            assert!(matches!(
                membership(spec.clone(), Some("infra")),
                Membership::InDoubt { .. }
            ));
            assert_eq!(
                membership(spec, Some("worker")),
                Membership::Pool("worker".into())
            );
        }
    }

    #[test]
    fn a_marked_node_whose_pool_is_not_layered_is_let_go() {
        let spec = json!({"nodeSelector": {"matchLabels": {"infra": ""}}});

        assert_eq!(membership(spec, Some("worker")), Membership::Orphan);
    }
}
