//! A target, a pool's nodes and the time → what each node is told next.
//!
//! ```text
//! order       which nodes go before which
//! progress    where each node is headed and where it stands, from its annotations
//! canary      which nodes go first, and how their soak is going
//! limits      what holds for the whole pool: pause, windows, budget, a failed revision
//! downloads   which nodes may download
//! turns       which staged nodes may go, and why the others wait
//! budget      the part of that which is `maxUnavailable`
//! quorum      the part which is for the control plane
//! ahead       a live turn that is given with the download
//! gates       whether the gates let such a node go
//! checks      how the checks judge a node that has arrived
//! probing     what those two ask, and which Jobs they start
//! own_content what a node's own content adds to all this
//! planner     all that → one node's order, cordon and message: its `node_plan`
//! standstill  the same, for a pool that is leaving or on hold
//! patch       that → a write to the Node
//! hints       the part of that write which is for the scheduler and autoscalers
//! forecast    what `laminate plan` says of all this
//! ```
//!
//! Nothing is remembered between passes: every verdict is on a Node, a Job or a PoolRevision.

mod ahead;
mod budget;
mod canary;
mod checks;
mod downloads;
pub mod facts;
pub mod forecast;
mod gates;
mod hints;
mod limits;
pub mod node;
pub mod node_plan;
mod order;
mod own_content;
pub mod patch;
mod planner;
mod probing;
mod progress;
mod quorum;
pub mod standstill;
#[cfg(test)]
mod tests;
mod turns;
pub mod windows;

use std::collections::BTreeMap;

use jiff::Timestamp;

use self::facts::{RolloutFacts, Soak, Target};
use self::limits::Limits;
pub use self::limits::check;
use self::node::NodeView;
use self::node_plan::NodePlan;
use self::order::Groups;
use self::planner::Planner;
use self::probing::Probing;
use self::progress::Member;
use crate::api::node::Order;
use crate::api::rollout::{NodeState, RolloutSpec};
use crate::api::wait::Wait;
use crate::plan::content::route::Route;
use crate::plan::probe::Question;
use crate::plan::probe::answers::Answers;
use crate::plan::probe::jobs::{JobOrder, Jobs};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In the order of the nodes given.
    pub nodes: Vec<NodePlan>,
    /// What the rollout as a whole waits for. `None` once it is complete.
    pub wait: Option<Wait>,
    /// Why the revision is bad, if it is.
    pub failure: Option<String>,
    pub soak: Soak,
    /// Whether only nodes that are held keep it from being complete.
    pub lacks_only_held: bool,
    /// What to ask before deciding again.
    pub questions: Vec<Question>,
    pub jobs: Vec<JobOrder>,
    /// What to make before deciding again.
    pub variants: Vec<VariantOrder>,
    /// When time alone could change this plan.
    pub wake_at: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub struct VariantOrder {
    /// See [`Leg::key`](crate::plan::content::route::Leg::key).
    pub key: String,
    pub revision: u64,
    /// One of the nodes that it is for.
    pub node: NodeView,
}

/// Moves the nodes towards the target. Each has its route.
pub fn decide(
    facts: &RolloutFacts<'_>,
    target: &Target,
    nodes: &[&NodeView],
    routes: &[Route<'_>],
) -> Plan {
    let groups = Groups::new(facts.spec);
    let groups: Vec<usize> = nodes.iter().map(|node| groups.of(node)).collect();

    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|index| order::rank(nodes[*index], groups[*index], facts));
    let members: Vec<Member<'_>> = order
        .iter()
        .map(|index| {
            Member::new(
                nodes[*index],
                groups[*index],
                &routes[*index],
                target,
                facts,
            )
        })
        .collect();

    let mut probing = Probing::new(facts, target);
    let canary = canary::follow(&members, &mut probing);
    let limits = Limits::new(facts, target, &members, &canary);
    let mut planner = Planner::new(&members, &limits, &canary.doubted, probing);

    let mut planned: Vec<(usize, NodePlan)> = order
        .into_iter()
        .zip(&members)
        .map(|(index, member)| (index, planner.plan(member)))
        .collect();
    let waits = planned.iter().filter_map(|(_, plan)| plan.wait.as_ref());
    let (held, waits): (Vec<&Wait>, Vec<&Wait>) =
        waits.partition(|wait| matches!(wait, Wait::Held { .. }));
    let done = planned.iter().filter(|(_, plan)| plan.is_done).count();
    let are_others_done = done + held.len() == nodes.len();

    let first_wait = waits.into_iter().rev().max_by_key(|wait| wait.priority());
    let first_wait = if are_others_done {
        canary.wait.as_ref().or(held.first().copied()).cloned()
    } else {
        let paused = facts.is_paused.then_some(Wait::PausedDownloads);
        first_wait.cloned().or(paused).or(target.after.clone())
    };
    let lacks_only_held = are_others_done && !held.is_empty() && canary.wait.is_none();

    let variants = planner.to_make;
    let Probing { asking, starts, .. } = planner.probing;
    let (questions, ask_at) = asking.finish();

    planned.sort_by_key(|(index, _)| *index);
    let planned: Vec<NodePlan> = planned.into_iter().map(|(_, plan)| plan).collect();

    Plan {
        wait: overall_wait(nodes, &planned, first_wait).or(canary.wait),
        wake_at: next_time(facts, nodes, [canary.wake_at, limits.wake_at, ask_at]),
        nodes: planned,
        failure: limits.failure,
        soak: canary.soak,
        lacks_only_held,
        questions,
        jobs: starts,
        variants,
    }
}

/// Lets the nodes go as they are.
pub fn release(facts: &RolloutFacts<'_>, nodes: &[&NodeView]) -> Plan {
    let planned: Vec<NodePlan> = nodes
        .iter()
        .map(|node| standstill::release(node, facts))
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
        answers: &Answers::default(),
        jobs: &Jobs::default(),
        now,
    };

    standstill::release(node, &facts)
}

/// For when the target or the settings are in doubt: turns under way end, and none begins.
pub fn hold(nodes: &[&NodeView]) -> Plan {
    Plan {
        nodes: nodes.iter().map(|node| standstill::hold(node)).collect(),
        ..Plan::default()
    }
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
    let of_nodes = nodes.iter().flat_map(|node| {
        [
            progress::deadline(node, facts),
            progress::due(node, facts),
            ahead::deadline(node),
        ]
    });

    of_nodes
        .chain(others)
        .flatten()
        .filter(|time| *time >= facts.now)
        .min()
}
