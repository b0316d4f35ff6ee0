//! Where one node stands towards a goal, from its annotations alone.
//!
//! The rest of `rollout` decides from this, and never from the annotations themselves.

use jiff::Timestamp;

use super::facts::RolloutFacts;
use super::node::{Health, NodeView};
use crate::api::disruption::Disruption;
use crate::api::node::{Failure, FailureKind, Goal, Order, Report};
use crate::api::span::Span;

const TIME_TO_REPORT: Span = Span::seconds(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeProgress<'a> {
    Unasked,
    Staging,
    /// It has downloaded the goal, which takes this much disruption.
    Staged(Disruption),
    /// It has a permission, for this goal or an earlier one, that it may be using.
    Applying,
    Done,
    Failed(&'a Failure),
    /// Its daemon is of a later release.
    Unreadable,
}

/// A node of the pool, and where it stands.
pub struct Member<'a> {
    pub node: &'a NodeView,
    pub progress: NodeProgress<'a>,
}

impl<'a> Member<'a> {
    pub fn new(node: &'a NodeView, goal: &Goal, facts: &RolloutFacts<'_>) -> Self {
        Self {
            node,
            progress: of(node, goal, facts.order),
        }
    }

    pub fn is_done(&self) -> bool {
        self.progress == NodeProgress::Done
    }

    /// Whether it is being drained, or is applying.
    pub fn is_in_turn(&self) -> bool {
        match self.progress {
            NodeProgress::Applying => true,
            NodeProgress::Staged(_) => self.node.cordon.is_some(),
            NodeProgress::Unreadable => self.node.is_moving(),
            _ => false,
        }
    }

    pub fn failure(&self, kind: FailureKind) -> Option<&'a Failure> {
        match self.progress {
            NodeProgress::Failed(failure) if failure.kind == kind => Some(failure),
            _ => None,
        }
    }
}

fn of<'a>(node: &'a NodeView, goal: &Goal, order: &Order) -> NodeProgress<'a> {
    let written = node.written();

    // A node that was restored loses its marks.
    let is_released = node.annotations.order.is_none() || written.release;
    if *goal == Goal::Original && is_released {
        return NodeProgress::Done;
    }
    if node.annotations.is_report_unreadable {
        return NodeProgress::Unreadable;
    }
    if is_applying(node, order) {
        return NodeProgress::Applying;
    }
    if node.annotations.current_goal().as_ref() == Some(goal) {
        return NodeProgress::Done;
    }
    if written.stage.as_ref() != Some(goal) {
        return NodeProgress::Unasked;
    }

    match current_report(node, order) {
        Some(Report {
            failure: Some(failure),
            ..
        }) => NodeProgress::Failed(failure),
        Some(Report {
            prepared: Some(prepared),
            ..
        }) if prepared.settings == order.settings => NodeProgress::Staged(prepared.disruption),
        _ => NodeProgress::Staging,
    }
}

/// Whether the node has a permission, and has not said that it will leave that unused.
pub fn is_applying(node: &NodeView, order: &Order) -> bool {
    let written = node.written();
    if written.desired.is_none() || written.desired == node.annotations.current_goal() {
        return false;
    }

    let Some(report) = current_report(node, order) else {
        return true;
    };
    let needs_drain = report
        .prepared
        .as_ref()
        .is_some_and(|prepared| prepared.disruption.needs_drain());
    let lacks_drain = needs_drain && !written.is_drained;

    written.desired == written.stage && report.failure.is_none() && !lacks_drain
}

/// The node's report, if it answers what the node was last asked.
fn current_report<'a>(node: &'a NodeView, order: &Order) -> Option<&'a Report> {
    let report = node.annotations.report.as_ref()?;
    let asked = node.annotations.goal_to_stage()?;

    // A report from before the last retry tells of failures that have been forgiven.
    let is_current = report.retry == order.retry && report.at_rest_for == Some(asked);
    is_current.then_some(report)
}

/// When the node gives up on what it was last asked to do, and starts back.
pub fn deadline(node: &NodeView, facts: &RolloutFacts<'_>) -> Option<Timestamp> {
    let since = node.annotations.order.as_ref()?.since?;

    Some(facts.spec.node_timeout.after(since))
}

/// When it should have come back and said so.
pub fn due(node: &NodeView, facts: &RolloutFacts<'_>) -> Option<Timestamp> {
    let timeout = facts.spec.node_timeout;
    let mut due = timeout.min(TIME_TO_REPORT).after(deadline(node, facts)?);

    // The way back is a reboot too, and `nodeTimeout` is what its owner allows for one.
    if node.written().is_drained {
        due = timeout.after(due);
    }

    Some(due)
}

pub fn is_late(node: &NodeView, facts: &RolloutFacts<'_>) -> bool {
    deadline(node, facts).is_some_and(|deadline| deadline < facts.now)
}

pub fn is_overdue(node: &NodeView, facts: &RolloutFacts<'_>) -> bool {
    due(node, facts).is_some_and(|due| due < facts.now)
}

/// Whether the rest of the pool should stop waiting for this node.
pub fn is_absent(node: &NodeView, facts: &RolloutFacts<'_>) -> bool {
    node.health == Health::Silent || is_overdue(node, facts)
}
