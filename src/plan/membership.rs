//! A node's labels and the pools' selectors → the pool that answers for the node.
//!
//! A node that changes pool changes image, so one whose pool is in doubt is left as it is.

use std::collections::BTreeSet;

use kube::ResourceExt;

use super::rollout::node::NodeView;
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
    /// A pool that cannot be read may be its own.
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

pub fn of(
    node: &NodeView,
    pools: &[Parsed<MachineConfigPool>],
    active: &BTreeSet<String>,
) -> Membership {
    let primary = match node.primary_pool(pools.iter().map(|pool| pool.object.as_ref())) {
        Ok(primary) => primary,
        Err(rivals) => {
            return Membership::Contested(rivals.into_iter().map(str::to_owned).collect());
        }
    };

    // A selector that cannot be read may select any node. So each stays in the pool that it had.
    let last_pool = node.labels.get(names::POOL).map(String::as_str);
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

impl Membership {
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

        of(&node, &pools, &["worker".to_owned()].into())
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
