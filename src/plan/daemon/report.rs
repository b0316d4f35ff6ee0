//! What the node knows → the annotations that it shows.
//!
//! These are all that the controller learns of a node. `api::node` has the protocol.

use std::collections::BTreeMap;

use super::journal::Journal;
use crate::api::node::{
    BootFallback, Failure, FailureKind, Goal, Leave, NodeAnnotations, PROTOCOL_VERSION, Prepared,
    Report, State,
};
use crate::api::{clip, names, some_of};

/// The MCO's limit.
const REASON_LIMIT: usize = 2000;
const LISTED_PATHS: usize = 10;
const PATH_LIMIT: usize = 200;

/// By name. `None` removes an annotation.
pub type Changes = BTreeMap<&'static str, Option<String>>;

/// What a pass found beyond the journal.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub backend: String,
    pub public_key: String,
    pub grant_version: Option<u32>,
    pub variant_version: Option<u32>,
    pub boot_fallback: Option<BootFallback>,
    pub prepared: Option<Prepared>,
    /// A failure that the daemon keeps trying to get past.
    pub obstacle: Option<Failure>,
    /// The cause of that failure, if it is the host's layered packages.
    pub missing_packages: Vec<String>,
    pub drifted: Vec<String>,
    /// Why the current revision is not the one that boots next.
    pub restaging_error: Option<String>,
    /// What the node is doing or waiting for.
    pub activity: Option<String>,
    pub released: bool,
}

/// The annotations to write on a Node that has these.
pub fn changes(
    on_node: &BTreeMap<String, String>,
    journal: &Journal,
    findings: &Findings,
) -> Changes {
    let annotations = NodeAnnotations::read(on_node);

    // A Node with no order is not laminate's. And once it is released, the controller removes the
    // annotations, which must stay away.
    let has_order = annotations.order.is_some() || annotations.is_order_unreadable;
    let has_told_release = findings.released
        && annotations
            .report
            .as_ref()
            .is_some_and(|report| report.released);
    if !has_order || has_told_release {
        return Changes::new();
    }

    let mut changes = all(&annotations, journal, findings);
    changes.retain(|name, value| on_node.get(*name) != value.as_ref());
    changes
}

/// Whether the controller still waits to hear that the daemon is there, or how an attempt ended.
pub fn is_overdue(annotations: &NodeAnnotations, journal: &Journal) -> bool {
    let Some(report) = &annotations.report else {
        return true;
    };
    let has_failed = annotations
        .asked_goal()
        .is_some_and(|asked| journal.failure_of(&asked).is_some());

    report.at_rest_for.is_none() || (has_failed && report.failure.is_none())
}

/// Whether the report on the Node is about the goal that is asked for now.
pub fn answers(annotations: &NodeAnnotations) -> bool {
    let report = annotations.report.as_ref();

    report.is_some_and(|report| report.at_rest_for == annotations.asked_goal())
}

impl Findings {
    /// For a host that has none of the tools: it refuses every goal, and has nothing to release.
    pub fn refuse_host(&mut self, annotations: &NodeAnnotations) {
        const UNSUPPORTED: &str = "unsupported host: it has not booted with rpm-ostree, bootc or \
            ostree; reinstall it, or take it out of the pool";

        let refused = |goal: Goal| Failure {
            goal,
            kind: FailureKind::Refused,
            message: UNSUPPORTED.to_owned(),
        };
        self.obstacle = annotations.goal_to_stage().map(refused);
        self.released = annotations
            .order
            .as_ref()
            .is_some_and(|order| order.leave == Some(Leave::Release));
    }
}

fn all(annotations: &NodeAnnotations, journal: &Journal, findings: &Findings) -> Changes {
    let asked = annotations.asked_goal();
    let current = journal.current_goal();

    let failure = failure(asked.as_ref(), journal, findings);
    let (state, reason) = state(annotations, journal, findings, failure.as_ref());

    let prepared = findings.prepared.as_ref().map(|prepared| &prepared.goal);
    let attempted = journal.attempt.as_ref().map(|attempt| &attempt.to.goal);
    let arrived = if asked.as_ref() == current {
        current
    } else {
        None
    };

    Changes::from([
        (names::CURRENT_IMAGE, image(current)),
        (
            names::STAGED_IMAGE,
            image(prepared.or(attempted).or(arrived)),
        ),
        (names::STATE, state.map(|state| state.as_str().to_owned())),
        (names::REASON, reason),
        (
            names::REPORT,
            serde_json::to_string(&report(asked, journal, findings, failure)).ok(),
        ),
    ])
}

/// Why the node is not on the goal that is asked for, with the cure.
fn failure(asked: Option<&Goal>, journal: &Journal, findings: &Findings) -> Option<Failure> {
    const CURE: &str = "; mend the host, then run `laminate repair` on it";

    let asked = asked.filter(|asked| Some(*asked) != journal.current_goal())?;
    let obstacle = findings
        .obstacle
        .as_ref()
        .filter(|obstacle| obstacle.goal == *asked);
    let failure = journal.failure_of(asked).or(obstacle)?;

    let message = match failure.kind {
        FailureKind::Host => clip(&failure.message, REASON_LIMIT - CURE.len()) + CURE,
        _ => clip(&failure.message, REASON_LIMIT),
    };
    Some(Failure {
        message,
        ..failure.clone()
    })
}

/// The MCO's state and reason.
fn state(
    annotations: &NodeAnnotations,
    journal: &Journal,
    findings: &Findings,
    failure: Option<&Failure>,
) -> (Option<State>, Option<String>) {
    let current = journal.current_goal();
    let working = (Some(State::Working), findings.activity.clone());

    if journal.attempt.is_some() {
        return working;
    }
    if let Some(failure) = failure {
        return (Some(State::Degraded), Some(failure.message.clone()));
    }
    if annotations
        .desired_goal()
        .is_some_and(|desired| Some(&desired) != current)
    {
        return working;
    }
    if !findings.drifted.is_empty() {
        let reason = format!(
            "changed on the node: {}; run `laminate repair`",
            some_of(&findings.drifted, LISTED_PATHS)
        );
        return (Some(State::Degraded), Some(clip(&reason, REASON_LIMIT)));
    }

    (current.map(|_| State::Done), findings.activity.clone())
}

fn report(
    asked: Option<Goal>,
    journal: &Journal,
    findings: &Findings,
    failure: Option<Failure>,
) -> Report {
    let is_at_rest = journal.attempt.is_none();
    let has_never_left = is_at_rest && journal.current.is_none() && asked == Some(Goal::Original);
    let warnings = journal.current.iter().flat_map(|current| &current.warnings);

    let mut report = Report {
        version: PROTOCOL_VERSION,
        backend: findings.backend.clone(),
        public_key: findings.public_key.clone(),
        grant_version: findings.grant_version,
        variant_version: findings.variant_version,
        boot_fallback: findings.boot_fallback,
        prepared: findings.prepared.clone(),
        drifted: findings
            .drifted
            .iter()
            .take(LISTED_PATHS)
            .map(|path| clip(path, PATH_LIMIT))
            .collect(),
        released: findings.released,
        has_failed: journal.has_failed,
        retry: journal.retry.clone(),
        repaired: journal.repaired.clone(),
        holds: journal.held_images(),
        warnings: warnings
            .chain(&findings.restaging_error)
            .map(|warning| clip(warning, REASON_LIMIT))
            .collect(),
        restored: has_never_left || journal.current_goal() == Some(&Goal::Original),
        ..Report::default()
    };

    if failure.is_some() {
        report
            .missing_packages
            .clone_from(&findings.missing_packages);
    }
    if is_at_rest {
        report.failure = failure;
        report.at_rest_for = asked;
    }

    report
}

fn image(goal: Option<&Goal>) -> Option<String> {
    match goal? {
        Goal::Image(image) => Some(image.to_string()),
        Goal::Original => None,
    }
}
