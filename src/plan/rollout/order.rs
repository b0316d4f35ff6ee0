//! Which nodes go before which.
//!
//! The groups of `spec.rollout.order` bind: one finishes before the next begins. Within a group,
//! the rank only says who asks first.

use kube::core::{Selector, SelectorExt};

use super::facts::RolloutFacts;
use super::node::NodeView;
use crate::api::rollout::RolloutSpec;

/// `spec.rollout.order`. A selector that is not valid stops the rollout, and is left out here.
pub struct Groups(Vec<Selector>);

impl Groups {
    pub fn new(spec: &RolloutSpec) -> Self {
        let selectors = spec.order.iter().cloned().map(Selector::try_from);

        Self(selectors.filter_map(Result::ok).collect())
    }

    /// The first group that selects the node, or else one after the last.
    pub fn of(&self, node: &NodeView) -> usize {
        let mut selectors = self.0.iter();
        let found = selectors.position(|selector| selector.matches(&node.labels));

        found.unwrap_or(self.0.len())
    }
}

/// Joining and broken nodes first; then group by group. In a group: zone by zone, oldest first;
/// then those that someone has cordoned; then the controller's own. A node whose gate Job has
/// failed lets the others try.
pub fn rank<'a>(node: &'a NodeView, group: usize, facts: &RolloutFacts<'_>) -> impl Ord + use<'a> {
    let is_urgent = node.is_unconfigured || node.is_broken() || node.has_failed();
    let is_own = facts.own_node == Some(&node.name);
    let failed_gate = node.turns.failed_gate.as_ref();

    (
        !is_urgent,
        group,
        is_own,
        node.is_set_aside(),
        failed_gate.map_or(0, |failed| failed.tries),
        node.zone().is_none(),
        node.zone(),
        node.created,
        &node.name,
    )
}
