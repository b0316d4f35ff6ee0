//! A node's turn, as its daemon sees it: what to offer, when to begin, and when the check is over.
//!
//! `plan::disruption` says what a change takes, and `plan::health` how the node is. This weighs
//! both against the controller's order and the clock.

use std::time::Duration;

use jiff::Timestamp;

use super::journal::{Attempt, Phase, Staged};
use crate::api::disruption::Disruption;
use crate::api::node::{Failure, FailureKind, Goal, NodeAnnotations};
use crate::api::span::Span;
use crate::plan::disruption::{Procedure, Step, Verdict};
use crate::plan::health::{Baseline, Severity, Symptom};
use crate::plan::host::{Deployment, Files};
use crate::plan::kubelet::KUBELET;

/// After a slow boot or an API outage, a node still gets this long to turn Ready.
const LEAST_CHECK: Duration = Duration::from_secs(120);
const LEAST_UNWANTED_CHECK: Duration = Duration::from_secs(20);

/// The pool's `healthyUnits`, as this host has them.
#[derive(Default)]
pub struct HealthyUnits {
    /// `None` on a distribution that laminate does not know. The Node's condition then speaks for
    /// it.
    pub kubelet: Option<&'static str>,
    pub names: Vec<String>,
    /// Those that neither the host nor the staged image has.
    pub unknown: Vec<String>,
}

/// What the node will do, and must then meet.
pub struct Terms {
    pub verdict: Verdict,
    pub units: HealthyUnits,
    /// greenboot's unit, if a reboot is to wait for its verdict too.
    pub boot_check: Option<&'static str>,
    pub timeout: Span,
    pub baseline: Baseline,
}

/// The host just before an attempt.
pub struct Start {
    pub booted: Deployment,
    pub command_line: Vec<String>,
    pub boot_id: String,
    /// Every path that the attempt may touch.
    pub files: Files,
    pub now: Timestamp,
}

pub struct CheckFacts<'a> {
    pub attempt: &'a Attempt,
    pub annotations: &'a NodeAnnotations,
    /// For how long the API server has answered, within this attempt.
    pub connected_for: Duration,
    pub now: Timestamp,
}

#[derive(Debug, PartialEq)]
pub enum CheckOutcome {
    Passed,
    /// It may still come right.
    Waiting(Symptom),
    Failed(Symptom),
}

impl HealthyUnits {
    /// The original image never had the units that came with the pool's.
    pub fn for_goal(mut self, goal: &Goal) -> Self {
        if *goal == Goal::Original {
            self.names
                .retain(|unit| Some(unit.as_str()) == self.kubelet);
            self.unknown.clear();
        }
        self
    }
}

/// What could only fail, after a drain. The node goes on by itself once it is put right. `full` is
/// a directory whose file system lacks the room.
pub fn refusal(goal: &Goal, units: &HealthyUnits, full: Option<&str>) -> Option<Failure> {
    let message = if units.unknown.is_empty() {
        format!(
            "the file system of {} is full; make room, and the node goes on by itself",
            full?
        )
    } else {
        format!(
            "spec.rollout.healthyUnits names {}, which neither this host nor the image has; \
             correct the name",
            units.unknown.join(", ")
        )
    };

    Some(Failure {
        goal: goal.clone(),
        kind: FailureKind::Refused,
        message,
    })
}

/// Whether the controller allows this much for the goal.
pub fn may_begin(annotations: &NodeAnnotations, goal: &Goal, disruption: Disruption) -> bool {
    let is_permitted = annotations.desired_goal().as_ref() == Some(goal);
    let is_drained = annotations
        .order
        .as_ref()
        .is_some_and(|order| order.drained);

    is_permitted && (is_drained || !disruption.needs_drain())
}

/// A step may keep the daemon silent for minutes, and the controller gives a turn that is not
/// answered to another node.
pub fn must_answer_first(annotations: &NodeAnnotations, goal: &Goal, verdict: &Verdict) -> bool {
    let Goal::Image(image) = goal else {
        return false;
    };

    !verdict.steps.is_empty() && annotations.staged_image.as_ref() != Some(image)
}

pub fn reloads_crio(verdict: &Verdict) -> bool {
    let mut units = verdict.steps.iter().filter_map(Step::unit);

    units.any(|unit| unit == "crio.service")
}

pub fn attempt(staged: &Staged, terms: Terms, start: Start) -> Attempt {
    let mut healthy_units = terms.units.names;
    let mut steps: Option<Vec<_>> = None;

    if terms.verdict.disruption == Disruption::Reboot {
        healthy_units.extend(terms.boot_check.map(str::to_owned));
    } else {
        let kubelet = terms.units.kubelet.unwrap_or(KUBELET);
        steps = Some(
            terms
                .verdict
                .steps
                .into_iter()
                .map(|step| step.renamed(KUBELET, kubelet))
                .collect(),
        );
    }

    let procedure = steps.as_deref().and_then(Procedure::of);
    if let Some(procedure) = &procedure {
        steps = Some(procedure.for_earlier_releases());
    }

    Attempt {
        to: staged.revision.clone(),
        undo: start.files,
        steps,
        procedure,
        from: start.booted,
        from_command_line: start.command_line,
        phase: Phase::Writing,
        boot_id: start.boot_id,
        deadline: terms.timeout.after(start.now),
        timeout: terms.timeout,
        healthy_units,
        baseline: terms.baseline,
        boots: 0,
    }
}

/// `symptom` is the judgement of `plan::health`.
pub fn check(facts: &CheckFacts<'_>, symptom: Option<Symptom>) -> CheckOutcome {
    let Some(symptom) = symptom else {
        return CheckOutcome::Passed;
    };
    let attempt = facts.attempt;

    // Once something else is asked for, an unhealthy node does not sit out its whole deadline.
    let is_unwanted = facts
        .annotations
        .goal_to_stage()
        .is_some_and(|asked| asked != attempt.to.goal);
    let is_cut_short = is_unwanted && symptom.severity == Severity::Unwell;

    let least = if is_cut_short {
        LEAST_UNWANTED_CHECK
    } else {
        LEAST_CHECK
    };
    let has_had_time = facts.connected_for > least.min(attempt.timeout.duration());
    let is_late = has_had_time && (is_cut_short || facts.now > attempt.deadline);

    if symptom.severity == Severity::Final || is_late {
        return CheckOutcome::Failed(symptom);
    }
    CheckOutcome::Waiting(symptom)
}
