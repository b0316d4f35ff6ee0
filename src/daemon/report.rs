//! What the node knows → the annotations that it shows.

use std::collections::BTreeMap;

use super::journal::Journal;
use crate::api::node::{
    BootFallback, Failure, FailureKind, Goal, NodeAnnotations, PROTOCOL_VERSION, Prepared, Report,
    State,
};
use crate::api::{clip, names, some_of};

/// The MCO's limit.
const REASON_LIMIT: usize = 2000;
const LISTED_PATHS: usize = 10;

/// What a pass found beyond the journal.
#[derive(Clone, Debug, Default)]
pub struct Findings {
    pub backend: String,
    pub public_key: String,
    pub boot_fallback: Option<BootFallback>,
    pub prepared: Option<Prepared>,
    /// A failure that the daemon keeps trying to get past.
    pub obstacle: Option<Failure>,
    /// The cause of that failure, if it is the host's layered packages.
    pub missing_packages: Vec<String>,
    pub drifted: Vec<String>,
    /// What the node is doing or waiting for.
    pub activity: Option<String>,
    pub released: bool,
}

/// `None` removes an annotation.
pub fn annotations(
    exchange: &NodeAnnotations,
    journal: &Journal,
    findings: &Findings,
) -> BTreeMap<&'static str, Option<String>> {
    let asked = exchange.goal_to_stage().or(exchange.desired_goal());
    let current = journal.current_goal();
    let failure = asked
        .as_ref()
        .filter(|asked| Some(*asked) != current)
        .and_then(|asked| {
            journal.failure_of(asked).or(findings
                .obstacle
                .as_ref()
                .filter(|obstacle| obstacle.goal == *asked))
        });
    let failure = failure.map(|failure| Failure {
        message: with_cure(failure),
        ..failure.clone()
    });
    let is_behind = exchange
        .desired_goal()
        .is_some_and(|desired| Some(&desired) != current);
    let (state, reason) = match (&failure, &findings.activity) {
        _ if journal.attempt.is_some() => (Some(State::Working), findings.activity.clone()),
        (Some(failure), _) => (Some(State::Degraded), Some(failure.message.clone())),
        (None, activity) if is_behind => (Some(State::Working), activity.clone()),
        _ if !findings.drifted.is_empty() => {
            let reason = format!(
                "changed on the node: {}; run `laminate repair`",
                some_of(&findings.drifted, LISTED_PATHS)
            );
            (Some(State::Degraded), Some(clip(&reason, REASON_LIMIT)))
        }
        (None, activity) => (current.map(|_| State::Done), activity.clone()),
    };
    let image = |goal: Option<&Goal>| {
        goal.filter(|goal| **goal != Goal::Original)
            .map(Goal::to_string)
    };
    let report = Report {
        version: PROTOCOL_VERSION,
        backend: findings.backend.clone(),
        public_key: findings.public_key.clone(),
        prepared: findings.prepared.clone(),
        missing_packages: if failure.is_some() {
            findings.missing_packages.clone()
        } else {
            Vec::new()
        },
        failure: failure.filter(|_| journal.attempt.is_none()),
        at_rest_for: asked.clone().filter(|_| journal.attempt.is_none()),
        has_failed: journal.has_failed,
        retry: journal.retry.clone(),
        drifted: findings
            .drifted
            .iter()
            .take(LISTED_PATHS)
            .map(|path| clip(path, 200))
            .collect(),
        repaired: journal.repaired.clone(),
        holds: journal.holds.clone(),
        boot_fallback: findings.boot_fallback,
        warnings: journal
            .current
            .iter()
            .flat_map(|current| &current.warnings)
            .map(|warning| clip(warning, REASON_LIMIT))
            .collect(),
        restored: current == Some(&Goal::Original)
            || (journal.current.is_none()
                && journal.attempt.is_none()
                && asked == Some(Goal::Original)),
        released: findings.released,
    };
    let staged = findings
        .prepared
        .as_ref()
        .map(|prepared| &prepared.goal)
        .or(journal.attempt.as_ref().map(|attempt| &attempt.to.goal));
    [
        (names::CURRENT_IMAGE, image(current)),
        (
            names::STAGED_IMAGE,
            image(staged.or(current.filter(|_| asked.as_ref() == current))),
        ),
        (names::STATE, state.map(|state| state.as_str().to_owned())),
        (names::REASON, reason),
        (names::REPORT, serde_json::to_string(&report).ok()),
    ]
    .into()
}

fn with_cure(failure: &Failure) -> String {
    const CURE: &str = "; mend the host, then run `laminate repair` on it";

    match failure.kind {
        FailureKind::Host => clip(&failure.message, REASON_LIMIT - CURE.len()) + CURE,
        _ => clip(&failure.message, REASON_LIMIT),
    }
}
