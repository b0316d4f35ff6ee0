//! When a turn may begin, and when its check is over.

use std::time::Duration;

use super::{attempt_in, second, told};
use crate::api::disruption::Disruption;
use crate::api::node::NodeAnnotations;
use crate::api::reference::ImageRef;
use crate::plan::daemon::journal::Phase;
use crate::plan::daemon::turn::{self, CheckFacts, CheckOutcome, HealthyUnits};
use crate::plan::disruption::{Step, Verdict};
use crate::plan::health::{Severity, Symptom};
use crate::plan::simulation::goal;

#[test]
fn a_turn_is_answered_before_any_step_is_taken() {
    let restarting = Verdict {
        steps: vec![Step::Restart("a.service".into())],
        ..Verdict::nothing()
    };
    let unanswered = told(2, 2, false);
    let answered = NodeAnnotations {
        staged_image: Some(ImageRef::numbered(2)),
        ..told(2, 2, false)
    };

    assert!(turn::must_answer_first(&unanswered, &goal(2), &restarting));
    assert!(!turn::must_answer_first(&answered, &goal(2), &restarting));
    assert!(!turn::must_answer_first(
        &unanswered,
        &goal(2),
        &Verdict::nothing()
    ));
}

#[test]
fn only_a_step_on_its_unit_reloads_crio() {
    for (step, expected) in [
        (Step::ReloadIfPresent("crio.service".into()), true),
        (Step::Restart("crio.service".into()), true),
        (Step::Restart("a.service".into()), false),
        (Step::DaemonReload, false),
    ] {
        let verdict = Verdict {
            steps: vec![Step::DaemonReload, step],
            ..Verdict::nothing()
        };

        assert_eq!(
            turn::reloads_crio(&verdict),
            expected,
            "{:?}",
            verdict.steps
        );
    }
}

#[test]
fn a_change_needs_its_own_permission_and_a_disruptive_one_a_drain() {
    for (desired, drained, disruption, expected) in [
        (2, false, Disruption::Live, true),
        (1, true, Disruption::Live, false),
        (2, false, Disruption::Drain, false),
        (2, false, Disruption::Reboot, false),
        (2, true, Disruption::Reboot, true),
    ] {
        assert_eq!(
            turn::may_begin(&told(2, desired, drained), &goal(2), disruption),
            expected
        );
    }
}

#[test]
fn an_unknown_unit_or_a_full_disk_is_refused_before_the_drain() {
    let misspelt = HealthyUnits {
        unknown: vec!["kublet.service".into()],
        ..HealthyUnits::default()
    };
    let refusal = |units, full| turn::refusal(&goal(2), units, full).map(|failure| failure.message);
    let known = HealthyUnits::default();

    assert!(refusal(&misspelt, None).unwrap().contains("kublet.service"));
    assert!(
        refusal(&known, Some("/var"))
            .unwrap()
            .contains("/var is full")
    );
    assert_eq!(refusal(&known, None), None);
}

#[test]
fn a_check_fails_at_once_if_hopeless_and_else_only_after_a_fair_time() {
    let attempt = attempt_in(Phase::Checking, Disruption::Reboot);

    for (severity, asked, connected_for, now, has_failed) in [
        (Severity::Final, 2, 0, 0, true),
        (Severity::Unwell, 2, 800, 800, false),
        (Severity::Unwell, 2, 901, 901, true),
        // The API server has only just come back.
        (Severity::Unwell, 2, 5, 5000, false),
        // The pool has moved on.
        (Severity::Unwell, 3, 21, 21, true),
        (Severity::Watching, 3, 21, 21, false),
    ] {
        let facts = CheckFacts {
            attempt: &attempt,
            annotations: &told(asked, 2, true),
            connected_for: Duration::from_secs(connected_for),
            now: second(now),
        };
        let symptom = Symptom {
            severity,
            message: String::new(),
            unit: None,
        };

        let outcome = turn::check(&facts, Some(symptom));
        assert_eq!(
            matches!(outcome, CheckOutcome::Failed(_)),
            has_failed,
            "{severity:?} at {now}"
        );
    }
}
