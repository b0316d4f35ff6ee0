//! Where one node stands towards a goal, from its annotations alone.

use jiff::Timestamp;

use super::RolloutFacts;
use super::node::{Health, NodeView};
use crate::api::disruption::Disruption;
use crate::api::node::{Failure, FailureKind, Goal, Report};
use crate::api::span::Span;

const TIME_TO_REPORT: Span = Span::seconds(60);

#[derive(Clone, Debug, PartialEq)]
pub enum NodeProgress<'a> {
    Done,
    /// It has a permission, for this goal or an earlier one, that it may be using.
    Applying,
    Failed(&'a Failure),
    /// It has downloaded the goal.
    Ready(Disruption),
    Staging,
    Unasked,
}

impl NodeProgress<'_> {
    /// A failed pull or a refusal has left the node as it was, and costs the pool nothing.
    pub fn is_setback(&self) -> bool {
        matches!(self, Self::Failed(failure) if matches!(failure.kind, FailureKind::Check | FailureKind::Host))
    }
}

pub fn of<'a>(node: &'a NodeView, goal: &Goal, situation: &RolloutFacts<'_>) -> NodeProgress<'a> {
    let exchange = &node.annotations;
    let (written, current) = (node.written(), exchange.current_goal());
    // A report from before the last retry tells of failures that have been forgiven.
    let report: Option<&Report> = exchange
        .report
        .as_ref()
        .filter(|report| report.retry == situation.order.retry);
    let at_rest =
        report.filter(|report| report.at_rest_for.is_some() && report.at_rest_for == written.stage);
    let failure = at_rest.and_then(|report| report.failure.as_ref());
    let prepared = at_rest.and_then(|report| report.prepared.as_ref());
    if written.desired.is_some() && written.desired != current {
        let lacks_drain = prepared
            .is_some_and(|prepared| prepared.disruption.needs_drain() && !written.is_drained);
        let has_stopped = at_rest.is_some()
            && (written.desired != written.stage || failure.is_some() || lacks_drain);
        if !has_stopped {
            return NodeProgress::Applying;
        }
    }
    match (failure, prepared) {
        _ if current.as_ref() == Some(goal) => NodeProgress::Done,
        _ if written.stage.as_ref() != Some(goal) => NodeProgress::Unasked,
        (Some(failure), _) => NodeProgress::Failed(failure),
        (_, Some(prepared)) if prepared.settings == situation.order.settings => {
            NodeProgress::Ready(prepared.disruption)
        }
        _ => NodeProgress::Staging,
    }
}

/// When the node gives up on what it was last asked to do, and starts back.
pub fn deadline(node: &NodeView, situation: &RolloutFacts<'_>) -> Option<Timestamp> {
    Some(
        situation
            .spec
            .node_timeout
            .after(node.annotations.order.as_ref()?.since?),
    )
}

/// When it should have come back and said so.
pub fn due(node: &NodeView, situation: &RolloutFacts<'_>) -> Option<Timestamp> {
    let timeout = situation.spec.node_timeout;
    let mut due = timeout
        .min(TIME_TO_REPORT)
        .after(deadline(node, situation)?);

    // The way back is a reboot too, and `nodeTimeout` is what its owner allows for one.
    if node.written().is_drained {
        due = timeout.after(due);
    }

    Some(due)
}

/// Whether the rest of the pool should stop waiting for this node.
pub fn is_absent(node: &NodeView, situation: &RolloutFacts<'_>) -> bool {
    node.health == Health::Silent || due(node, situation).is_some_and(|due| due < situation.now)
}
