//! A target, a pool's nodes and the time → what each node is told next.
//!
//! ```text
//! progress    where each node stands, from its annotations
//! canary      which nodes go first, and how their soak is going
//! limits      what holds for the whole pool: pause, windows, budget, a failed revision
//! downloads   which nodes may download
//! turns       which staged nodes may go, and why the others wait
//! node_plan   all that → one node's order, cordon and message
//! patch       that → a write to the Node
//! hints       the part of that write which is for the scheduler and autoscalers
//! ```
//!
//! Nothing is remembered between passes: every fact is on a Node or a PoolRevision.

mod canary;
mod downloads;
pub mod facts;
mod hints;
mod limits;
pub mod node;
pub mod node_plan;
pub mod patch;
mod progress;
#[cfg(test)]
mod tests;
mod turns;
pub mod windows;

use std::collections::BTreeMap;

use jiff::Timestamp;

use self::facts::{RolloutFacts, Soak, Target};
use self::limits::Limits;
pub use self::limits::check;
use self::node::{Health, NodeView};
use self::node_plan::{NodePlan, Planner};
use self::progress::Member;
use crate::api::node::Order;
use crate::api::rollout::{NodeState, RolloutSpec};
use crate::api::wait::Wait;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In the order of the nodes given.
    pub nodes: Vec<NodePlan>,
    /// What the rollout as a whole waits for. `None` once it is complete.
    pub wait: Option<Wait>,
    /// Why the revision is bad, if it is.
    pub failure: Option<String>,
    pub soak: Soak,
    /// When time alone could change this plan.
    pub wake_at: Option<Timestamp>,
}

/// Moves the nodes towards the target.
pub fn decide(facts: &RolloutFacts<'_>, target: &Target, nodes: &[&NodeView]) -> Plan {
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|index| rank(nodes[*index], facts));
    let members: Vec<Member<'_>> = order
        .iter()
        .map(|index| Member::new(nodes[*index], &target.goal, facts))
        .collect();

    let canary = canary::follow(facts, target, &members);
    let limits = Limits::new(facts, target, &members, &canary);
    let mut planner = Planner::new(facts, target, &members, &limits);

    let mut planned: Vec<(usize, NodePlan)> = order
        .into_iter()
        .zip(&members)
        .map(|(index, member)| (index, planner.plan(member)))
        .collect();
    let waits = planned.iter().filter_map(|(_, plan)| plan.wait.clone());
    let first_wait = waits.rev().max_by_key(Wait::priority);
    let first_wait = first_wait.or(facts.is_paused.then_some(Wait::PausedDownloads));

    planned.sort_by_key(|(index, _)| *index);
    let planned: Vec<NodePlan> = planned.into_iter().map(|(_, plan)| plan).collect();

    Plan {
        wait: overall_wait(nodes, &planned, first_wait).or(canary.wait),
        wake_at: next_time(facts, nodes, [canary.wake_at, limits.wake_at]),
        nodes: planned,
        failure: limits.failure,
        soak: canary.soak,
    }
}

/// Lets the nodes go as they are.
pub fn release(facts: &RolloutFacts<'_>, nodes: &[&NodeView]) -> Plan {
    let planned: Vec<NodePlan> = nodes
        .iter()
        .map(|node| node_plan::release(node, facts))
        .collect();

    Plan {
        wait: overall_wait(nodes, &planned, None),
        wake_at: next_time(facts, nodes, []),
        nodes: planned,
        ..Plan::default()
    }
}

/// Lets go of a node that is in no layered pool, and so has no settings but the defaults.
pub fn release_orphan(node: &NodeView, now: Timestamp) -> NodePlan {
    let facts = RolloutFacts {
        spec: &RolloutSpec::default(),
        is_paused: false,
        max_unavailable: None,
        order: &Order::default(),
        own_node: None,
        other_control_plane: &[],
        drains: &BTreeMap::new(),
        now,
    };

    node_plan::release(node, &facts)
}

/// For when the target or the settings are in doubt: turns under way end, and none begins.
pub fn hold(nodes: &[&NodeView]) -> Plan {
    Plan {
        nodes: nodes.iter().map(|node| node_plan::hold(node)).collect(),
        ..Plan::default()
    }
}

/// Joining and broken nodes first; then zone by zone, oldest first; then those that someone has
/// cordoned; the controller's own last.
fn rank<'a>(node: &'a NodeView, facts: &RolloutFacts<'_>) -> impl Ord + use<'a> {
    let is_broken = matches!(node.health, Health::NotReady | Health::Impaired);
    let is_urgent = node.is_unconfigured || is_broken || node.has_failed();
    let is_own = facts.own_node == Some(&node.name);

    (
        !is_urgent,
        is_own,
        node.is_set_aside(),
        node.zone().is_none(),
        node.zone(),
        node.created,
        &node.name,
    )
}

fn overall_wait(
    nodes: &[&NodeView],
    planned: &[NodePlan],
    first_wait: Option<Wait>,
) -> Option<Wait> {
    let done = planned.iter().filter(|plan| plan.is_done).count();
    if done == nodes.len() {
        return None;
    }

    let progress = Wait::Progress {
        done,
        total: nodes.len(),
    };
    let is_moving = |plan: &NodePlan| {
        !plan.is_done && matches!(plan.state, NodeState::Installing | NodeState::Uninstalling)
    };

    let mut waits = Vec::from_iter(first_wait);
    if planned.iter().any(is_moving) {
        waits.push(progress.clone());
    }
    if let Some((node, plan)) = nodes
        .iter()
        .zip(planned)
        .find(|(_, plan)| plan.state.is_failed())
    {
        waits.push(Wait::NodeFailed {
            node: node.name.clone(),
            message: plan.message.clone(),
        });
    }

    Some(
        waits
            .into_iter()
            .max_by_key(Wait::priority)
            .unwrap_or(progress),
    )
}

fn next_time<const N: usize>(
    facts: &RolloutFacts<'_>,
    nodes: &[&NodeView],
    others: [Option<Timestamp>; N],
) -> Option<Timestamp> {
    let of_nodes = nodes
        .iter()
        .flat_map(|node| [progress::deadline(node, facts), progress::due(node, facts)]);

    of_nodes
        .chain(others)
        .flatten()
        .filter(|time| *time >= facts.now)
        .min()
}
