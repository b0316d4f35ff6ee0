//! Where one node stands towards a goal, from its annotations alone.
//!
//! The rest of `rollout` decides from this, and never from the annotations themselves.

use jiff::Timestamp;

use super::facts::{RolloutFacts, Target};
use super::node::{Health, NodeView};
use crate::api::disruption::Disruption;
use crate::api::layered_pool::answer_to;
use crate::api::node::{Failure, FailureKind, Goal, Order, Report};
use crate::api::span::Span;
use crate::api::turn::{FailedCheck, FailedGate, Turn, TurnPhase};
use crate::plan::content::route::{Leg, Readiness, Route};

const TIME_TO_REPORT: Span = Span::seconds(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NodeProgress<'a> {
    Unasked,
    Staging,
    /// It has downloaded the goal, which takes this much disruption.
    Staged(Disruption),
    /// It has a permission, for this goal or an earlier one, that it may be using.
    Applying,
    /// It runs the goal, and the pool's checks have not passed it yet.
    Checking,
    Done,
    Failed(&'a Failure),
    /// Its daemon is of a later release.
    Unreadable,
    /// Its variant cannot be made, for this reason. It keeps what it runs.
    Impossible(&'a str),
}

/// Where a node is headed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Course<'a> {
    /// To the pool's target.
    Forward,
    /// It has failed a check on the target, and leaves that if it has somewhere to go.
    Back(&'a FailedCheck),
    /// It has just joined, and takes the last good image while the target waits for another pool.
    Meanwhile,
}

/// A node of the pool, and where it stands.
pub struct Member<'a> {
    pub node: &'a NodeView,
    /// Its place in `spec.rollout.order`.
    pub group: usize,
    pub course: Course<'a>,
    pub route: &'a Route<'a>,
    /// The part of the route that its course takes, and that part's goal.
    pub leg: &'a Leg<'a>,
    pub goal: &'a Goal,
    /// Towards `goal`.
    pub progress: NodeProgress<'a>,
}

impl<'a> Member<'a> {
    pub fn new(
        node: &'a NodeView,
        group: usize,
        route: &'a Route<'a>,
        target: &Target,
        facts: &RolloutFacts<'_>,
    ) -> Self {
        let (course, leg) = course(node, route, target, facts.order);
        let mut member = Self {
            node,
            group,
            course,
            route,
            leg,
            goal: &leg.goal,
            progress: of(node, leg, facts.order),
        };

        let is_in_check = member.arrived_turn(facts).is_some();
        if member.progress == NodeProgress::Done && (is_in_check || member.is_forgiven()) {
            member.progress = NodeProgress::Checking;
        }
        member
    }

    /// Whether it has passed on the pool's target.
    pub fn is_done(&self) -> bool {
        self.progress == NodeProgress::Done && self.course == Course::Forward
    }

    /// Whether it has passed on the target, and that says something about the revision.
    pub fn is_proof(&self) -> bool {
        self.is_done() && self.route.is_affected
    }

    /// Whether it is headed for the last good revision, and not for the target.
    pub fn is_on_detour(&self) -> bool {
        self.leg.revision != self.route.forward.revision
    }

    /// Whether the rest of the pool goes on as if it were not there.
    pub fn is_left_out(&self) -> bool {
        self.is_held() || matches!(self.progress, NodeProgress::Impossible(_))
    }

    /// Whether it is being prepared or drained, is applying, or is being checked.
    pub fn is_in_turn(&self) -> bool {
        match self.progress {
            NodeProgress::Applying | NodeProgress::Checking => true,
            NodeProgress::Staged(_) => {
                self.node.cordon.is_some() || self.turn_in(TurnPhase::Preparing).is_some()
            }
            NodeProgress::Unreadable => self.node.is_moving(),
            _ => false,
        }
    }

    /// Whether only its daemon knows how far it has got.
    pub fn is_out_of_sight(&self) -> bool {
        matches!(
            self.progress,
            NodeProgress::Applying | NodeProgress::Unreadable
        )
    }

    /// Whether an administrator holds it, and it has no turn to finish.
    pub fn is_held(&self) -> bool {
        let is_finishing = self.is_out_of_sight() || self.progress == NodeProgress::Checking;

        self.node.hold.is_some() && !is_finishing
    }

    /// Its open turn, if that is for its goal and in this phase.
    pub fn turn_in(&self, phase: TurnPhase) -> Option<&'a Turn> {
        let turn = self.node.turns.open.as_deref()?;

        (turn.goal == *self.goal && turn.phase == phase).then_some(turn)
    }

    /// Its open turn, if that is this pool's and has got the node where it was going.
    pub fn arrived_turn(&self, facts: &RolloutFacts<'_>) -> Option<&'a Turn> {
        let turn = self.node.turns.open.as_deref()?;
        let has_arrived = self.node.annotations.current_goal().as_ref() == Some(&turn.goal);

        (has_arrived && turn.pool == facts.order.pool).then_some(turn)
    }

    pub fn failure(&self, kind: FailureKind) -> Option<&'a Failure> {
        match self.progress {
            NodeProgress::Failed(failure) if failure.kind == kind => Some(failure),
            _ => None,
        }
    }

    /// What its own check or one of the pool's has against the target.
    pub fn failed_check(&self) -> Option<&'a str> {
        match self.course {
            Course::Forward => Some(&self.failure(FailureKind::Check)?.message),
            Course::Back(failed) => Some(&failed.message),
            Course::Meanwhile => None,
        }
    }

    pub fn failed_gate(&self) -> Option<&'a FailedGate> {
        let failed = self.node.turns.failed_gate.as_deref()?;

        (failed.goal == *self.goal).then_some(failed)
    }

    /// Whether it has failed a check on the target, and may now try again.
    fn is_forgiven(&self) -> bool {
        let failed = self.node.turns.failed_check.as_ref();

        self.course == Course::Forward && failed.is_some_and(|failed| failed.goal == *self.goal)
    }
}

fn course<'a>(
    node: &'a NodeView,
    route: &'a Route<'a>,
    target: &Target,
    order: &Order,
) -> (Course<'a>, &'a Leg<'a>) {
    let forward = &route.forward;

    let failed = node.turns.failed_check.as_deref();

    if let Some(failed) = failed
        && forward.is_known()
        && failed.goal == *forward.goal
        && failed.retry == order.retry
    {
        let back = route.back.as_ref().filter(|_| failed.back_to.is_some());
        return (Course::Back(failed), back.unwrap_or(forward));
    }

    // The target has nothing for it, and it still runs what it failed on.
    let runs = node.annotations.current_goal();
    let is_stranded = matches!(forward.readiness, Readiness::Impossible(_))
        && failed
            .is_some_and(|failed| failed.back_to.is_some() && runs.as_ref() == Some(&failed.goal));
    let is_early = node.is_unconfigured && target.after.is_some();

    match &route.back {
        Some(back) if is_stranded || is_early => (Course::Meanwhile, back),
        _ => (Course::Forward, forward),
    }
}

fn of<'a>(node: &'a NodeView, leg: &Leg<'a>, order: &Order) -> NodeProgress<'a> {
    let goal = leg.goal.as_ref();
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
    match leg.readiness {
        Readiness::Impossible(why) => return NodeProgress::Impossible(why),
        Readiness::Unmade => return NodeProgress::Unasked,
        Readiness::Ready | Readiness::Known => {}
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
        }) if prepared.settings == answer_to(&order.settings) => {
            NodeProgress::Staged(prepared.disruption)
        }
        _ => NodeProgress::Staging,
    }
}

/// Whether the node has a permission, and has not said that it will leave that unused.
pub fn is_applying(node: &NodeView, order: &Order) -> bool {
    let Some(permitted) = node.permitted() else {
        return false;
    };
    let Some(report) = current_report(node, order) else {
        return true;
    };

    let written = node.written();
    let stands_still = report.prepared.as_ref().is_some_and(|prepared| {
        let lacks_drain = prepared.disruption.needs_drain() && !written.is_drained;
        lacks_drain || written.withdrawn.is_some()
    });

    written.stage == Some(permitted) && report.failure.is_none() && !stands_still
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

pub fn nodes_where<'a>(
    members: &[Member<'a>],
    is_wanted: impl Fn(&Member<'a>) -> bool,
) -> Vec<&'a NodeView> {
    members
        .iter()
        .filter(|member| is_wanted(member))
        .map(|member| member.node)
        .collect()
}
