//! A pool's nodes and their plans → the lists, counts and warnings of its status.
//!
//! The counts are those of the MCO's own pool status, so that its users' scripts keep working.

use std::collections::BTreeMap;

use super::waits;
use crate::api::condition;
use crate::api::fault::{Fault, FaultReason};
use crate::api::node::State;
use crate::api::pool::{self, PoolStatus};
use crate::api::rollout::{NodeState, NodesStatus};
use crate::api::some_of;
use crate::api::wait::Wait;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::pool::step::PoolPlan;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::node_plan::NodePlan;

#[derive(Default)]
pub struct NodeSummary {
    pub lists: NodesStatus,
    /// Only its counts are set.
    pub counts: PoolStatus,
    pub drifted: usize,
    /// Nodes that run the target, and are not well.
    pub unwell: Vec<String>,
    /// Whether a later pool may go by this one. `None` if no node was looked at.
    pub are_well: Option<bool>,
    pub fault: Option<Fault>,
    /// For a node that is done, and whose Node does not show that yet.
    pub wait: Option<Wait>,
    pub warnings: Vec<String>,
}

pub fn summarise(facts: &PoolFacts, plan: &PoolPlan) -> NodeSummary {
    match (&plan.nodes, facts.mode.updater) {
        (Some(planned), _) => of_plans(facts, planned),
        (None, NodeUpdater::Daemon) => before_first_image(facts),
        (None, NodeUpdater::Mco) if facts.pool().is_layered() => as_the_mco_counts(facts),
        // Nothing has looked at the nodes, so what was last said of them stands.
        (None, NodeUpdater::Undecided) => NodeSummary {
            lists: facts.layered.status.clone().unwrap_or_default().nodes,
            ..NodeSummary::default()
        },
        (None, _) => NodeSummary {
            lists: NodesStatus::new(std::iter::empty()),
            ..NodeSummary::default()
        },
    }
}

fn of_plans(facts: &PoolFacts, planned: &[NodePlan]) -> NodeSummary {
    let both = facts.views().into_iter().zip(planned);
    let managed: Vec<(&NodeView, &NodePlan)> =
        both.filter(|(_, plan)| plan.wanted.is_some()).collect();

    let lines = managed
        .iter()
        .map(|(node, plan)| (node.name.as_str(), plan.state, plan.message.as_str()));
    let mut summary = NodeSummary {
        lists: NodesStatus::new(lines),
        warnings: warnings(facts),
        are_well: Some(
            managed
                .iter()
                .all(|(node, plan)| waits::is_well(node, plan)),
        ),
        ..NodeSummary::default()
    };
    waits::add(&mut summary.lists, &managed);

    let mut faults = Vec::new();
    for (node, plan) in managed {
        faults.extend(summary.add(node, plan));
    }

    summary.counts.machine_count = saturated(facts.nodes.len());
    summary.counts.degraded_machine_count = saturated(faults.len());
    if !faults.is_empty() {
        summary.fault = Some(FaultReason::NodesFailed.because(some_of(&faults, 3)));
    }

    summary
}

impl NodeSummary {
    /// Counts the node, and returns what is wrong with it.
    fn add(&mut self, node: &NodeView, plan: &NodePlan) -> Option<String> {
        let annotations = &node.annotations;
        let is_installed = plan.state == NodeState::Installed;
        let has_drifted = annotations
            .report
            .as_ref()
            .is_some_and(|report| !report.drifted.is_empty());

        // Done in every way: the daemon agrees, and is not merely about to.
        let is_updated = is_installed
            && annotations.state == Some(State::Done)
            && annotations.desired_image == annotations.current_image;

        self.counts.updated_machine_count += u32::from(is_updated);
        self.counts.ready_machine_count += u32::from(is_updated && !node.is_down());
        self.counts.unavailable_machine_count += u32::from(node.is_down());
        self.drifted += usize::from(has_drifted);
        if is_installed && node.trouble().is_some() {
            self.unwell.push(node.name.clone());
        }

        if plan.state.is_failed() {
            return Some(format!("{}: {}", node.name, plan.message));
        }
        if has_drifted {
            return Some(format!("{}: {}", node.name, annotations.reason));
        }

        let is_finishing = !is_updated || node.cordon.is_some() || node.is_unconfigured;
        if plan.is_done && is_finishing && self.wait.is_none() {
            self.wait = Some(Wait::Finishing {
                node: node.name.clone(),
            });
        }
        None
    }
}

fn warnings(facts: &PoolFacts) -> Vec<String> {
    if facts.nodes.is_empty() && facts.pool().is_layered() {
        return vec![pool::no_nodes(&facts.name())];
    }

    let mut nodes_by_warning: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in &facts.nodes {
        let report = node.annotations.report.iter();
        let of_daemon = report.flat_map(|report| &report.warnings);
        let of_content = node.own_content().into_iter().flat_map(|own| &own.warnings);

        for warning in of_daemon.chain(of_content) {
            nodes_by_warning
                .entry(warning)
                .or_default()
                .push(&node.name);
        }
    }

    let line =
        |(warning, nodes): (&str, Vec<&str>)| format!("Node {}: {warning}", some_of(&nodes, 3));
    nodes_by_warning.into_iter().map(line).collect()
}

fn before_first_image(facts: &PoolFacts) -> NodeSummary {
    const MESSAGE: &str = "waiting for the pool's first image";

    let lines = facts
        .nodes
        .iter()
        .map(|node| (node.name.as_str(), NodeState::WaitingToInstall, MESSAGE));
    let down = facts.nodes.iter().filter(|node| node.is_down()).count();
    let counts = PoolStatus {
        machine_count: saturated(facts.nodes.len()),
        unavailable_machine_count: saturated(down),
        ..PoolStatus::default()
    };

    NodeSummary {
        lists: NodesStatus::new(lines),
        counts,
        ..NodeSummary::default()
    }
}

fn as_the_mco_counts(facts: &PoolFacts) -> NodeSummary {
    let theirs = facts.pool().status.clone().unwrap_or_default();
    let finished = theirs
        .updated_machine_count
        .saturating_add(theirs.degraded_machine_count);
    let counts = [
        (NodeState::Installed, theirs.updated_machine_count),
        (NodeState::FailedToInstall, theirs.degraded_machine_count),
        (
            NodeState::WaitingToInstall,
            theirs.machine_count.saturating_sub(finished),
        ),
    ];

    let mut lists = NodesStatus::new(std::iter::empty());
    lists.total = theirs.machine_count;
    lists
        .counts
        .extend(counts.map(|(state, count)| (state.as_str().to_owned(), count)));

    let degraded = condition::holding(&theirs.conditions, pool::DEGRADED);
    let fault = degraded.map(|degraded| {
        FaultReason::NodesFailed.because(format!("the MCO reports: {}", degraded.message))
    });

    NodeSummary {
        lists,
        fault,
        ..NodeSummary::default()
    }
}

fn saturated(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
