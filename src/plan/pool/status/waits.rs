//! The nodes' plans → what they wait for in sum, how fast they go, and since when all are well.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::api::rollout::{NodeState, NodesStatus, NodesWaiting, Pace};
use crate::api::{clip, time_between};
use crate::plan::rollout::node::{Health, NodeView};
use crate::plan::rollout::node_plan::NodePlan;

/// A status lists only the first nodes of each state. So it also gets a count for each reason, and
/// the messages of nodes that wait for something other than most do.
pub fn add(lists: &mut NodesStatus, nodes: &[(&NodeView, &NodePlan)]) {
    let mut by_reason: BTreeMap<&str, Vec<(&NodeView, &NodePlan)>> = BTreeMap::new();
    for &(node, plan) in nodes {
        if let Some(wait) = &plan.wait {
            by_reason
                .entry(wait.reason())
                .or_default()
                .push((node, plan));
        }
    }

    let mut groups = Vec::from_iter(by_reason);
    groups.sort_by_key(|(_, nodes)| std::cmp::Reverse(nodes.len()));
    let message = |plan: &NodePlan| clip(&plan.message, NodesStatus::MESSAGE_LIMIT);

    for (reason, nodes) in &groups {
        lists.waits.push(NodesWaiting {
            reason: (*reason).to_owned(),
            count: nodes.len().try_into().unwrap_or(u32::MAX),
            message: message(nodes[0].1),
        });
    }

    let rarest_first = groups.iter().skip(1).rev().flat_map(|(_, nodes)| nodes);
    for (node, plan) in rarest_first.take(NodesStatus::LISTED) {
        lists.messages.insert(node.name.clone(), message(plan));
    }
}

/// `None` once no node is left to go.
pub fn pace(
    old: Option<&Pace>,
    revision: u64,
    lists: &NodesStatus,
    now: Timestamp,
) -> Option<Pace> {
    let is_busy = lists.count(NodeState::Installing) > 0;
    if !is_busy && lists.count(NodeState::WaitingToInstall) == 0 {
        return None;
    }

    let mut pace = match old {
        Some(old) if old.revision == revision => old.clone(),
        _ => Pace {
            revision,
            done_at_start: lists.count(NodeState::Installed),
            ..Pace::default()
        },
    };

    if is_busy {
        pace.busy_since.get_or_insert(now);
    } else if let Some(since) = pace.busy_since.take() {
        let spent = time_between(since, now).as_millis();
        pace.busy_milliseconds += u64::try_from(spent).unwrap_or(0);
    }
    Some(pace)
}

/// Whether the node gives a later pool no reason to doubt this one. A node may be down in its turn,
/// before its first, and while it is held.
pub fn is_well(node: &NodeView, plan: &NodePlan) -> bool {
    if node.hold.is_some() {
        return true;
    }
    if plan.state.is_failed() {
        return false;
    }

    let is_excused = node.is_moving() || node.annotations.current_image.is_none();
    is_excused || node.health == Health::Good
}
