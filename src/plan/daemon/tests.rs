//! The daemon's decisions, one case at a time. `plan::simulation` runs them in sequence.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::attempt::{AttemptStep, Boot, BootFacts};
use super::drift::{DriftFacts, DriftStep};
use super::guard::GuardStep;
use super::journal::{Attempt, MAX_TRIES, Original, Phase, Revision};
use super::report::Findings;
use super::staging::{Cause, Restaging, StagingError};
use super::turn::{CheckFacts, CheckOutcome, HealthyUnits, Start, Terms};
use super::*;
use crate::api::disruption::Disruption;
use crate::api::layered_pool::Drift;
use crate::api::names;
use crate::api::node::{FailureKind, Report};
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::plan::disruption::{Step, Verdict};
use crate::plan::health::{Baseline, Severity, Symptom};
use crate::plan::host::{Deployment, Files, Layering, Status};
use crate::plan::simulation::goal;

const BOOT: &str = "this boot";

pub fn deployment(goal: &Goal) -> Deployment {
    Deployment {
        checksum: goal.to_string(),
        ..Deployment::default()
    }
}

pub fn staged(goal: &Goal, boot_id: &str) -> Staged {
    let revision = Revision {
        goal: goal.clone(),
        checksum: goal.to_string(),
        record: None,
        kernel_arguments: Vec::new(),
        files: Files::new(),
        released: Files::new(),
        displaced: Files::new(),
        restored: Files::new(),
        built: Files::new(),
        warnings: Vec::new(),
        is_void: false,
    };

    Staged {
        revision,
        deployment: Some(deployment(goal)),
        boot_id: boot_id.to_owned(),
        needs_reboot: None,
    }
}

pub fn terms(disruption: Disruption) -> Terms {
    Terms {
        verdict: Verdict {
            disruption,
            ..Verdict::nothing()
        },
        units: HealthyUnits::default(),
        boot_check: None,
        timeout: Span::seconds(900),
        baseline: Baseline::default(),
    }
}

pub fn start(boot_id: &str) -> Start {
    Start {
        booted: deployment(&goal(1)),
        command_line: Vec::new(),
        boot_id: boot_id.to_owned(),
        files: Files::new(),
        now: second(0),
    }
}

fn original() -> Original {
    Original {
        source: None,
        command_line: Vec::new(),
        files: Files::new(),
        updaters: Vec::new(),
        origin: None,
        layered_commit: None,
        joined: None,
    }
}

fn second(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// From image 1 to image 2, begun at second 0.
fn attempt_in(phase: Phase, disruption: Disruption) -> Attempt {
    Attempt {
        phase,
        ..turn::attempt(&staged(&goal(2), BOOT), terms(disruption), start(BOOT))
    }
}

fn on_image_1(attempt: Option<Attempt>) -> Journal {
    Journal {
        current: Some(staged(&goal(1), BOOT).revision),
        attempt,
        ..Journal::empty()
    }
}

fn failed_on_image_2(doubtful_after: Option<Timestamp>) -> Journal {
    let mut journal = on_image_1(Some(attempt_in(Phase::Checking, Disruption::Live)));
    journal.fail_check("not Ready", doubtful_after);

    let Phase::Undoing(failure) = journal.attempt.clone().unwrap().phase else {
        panic!("a failed check is not undone");
    };
    journal.give_up(failure, second(0));
    journal
}

fn told(stage: u64, desired: u64, drained: bool) -> NodeAnnotations {
    NodeAnnotations {
        order: Some(Order {
            drained,
            ..Order::default()
        }),
        stage_image: Some(ImageRef::numbered(stage)),
        desired_image: Some(ImageRef::numbered(desired)),
        ..NodeAnnotations::default()
    }
}

fn facts<'a, 'j>(annotations: &'a NodeAnnotations, journal: &'j Journal) -> NodeFacts<'a, 'j> {
    NodeFacts {
        annotations,
        journal,
        boot_id: BOOT,
        has_settings: true,
        is_restage_due: false,
        has_released: false,
        has_reported: true,
        download_wait: &|_| None,
    }
}

#[test]
fn without_a_readable_order_nothing_is_begun_and_an_attempt_is_seen_through() {
    let absent = NodeAnnotations {
        order: None,
        ..told(2, 2, true)
    };
    let unreadable = NodeAnnotations {
        is_order_unreadable: true,
        ..absent.clone()
    };
    let at_rest = on_image_1(None);
    let busy = on_image_1(Some(attempt_in(Phase::Checking, Disruption::Live)));

    assert_eq!(next(&facts(&absent, &at_rest)), NodeStep::Idle);
    assert_eq!(next(&facts(&unreadable, &at_rest)), NodeStep::AwaitUpgrade);
    assert_eq!(next(&facts(&absent, &busy)), NodeStep::FollowAttempt);
    assert_eq!(next(&facts(&unreadable, &busy)), NodeStep::FollowAttempt);
}

#[test]
fn only_what_was_staged_in_this_boot_is_offered() {
    let annotations = told(2, 1, false);

    for (image, boot, is_offered) in [(2, BOOT, true), (2, "earlier", false), (3, BOOT, false)] {
        let staged = staged(&goal(image), boot);
        let journal = Journal {
            staged: Some(staged.clone()),
            ..on_image_1(None)
        };
        let expected = if is_offered {
            NodeStep::Offer(&staged)
        } else {
            NodeStep::Download(goal(2))
        };

        assert_eq!(next(&facts(&annotations, &journal)), expected);
    }
}

#[test]
fn a_download_waits_for_the_settings_the_back_off_and_an_overdue_report() {
    let (annotations, journal) = (told(2, 1, false), on_image_1(None));
    let usual = || facts(&annotations, &journal);
    let pause = Duration::from_secs(7);

    assert_eq!(
        next(&NodeFacts {
            has_settings: false,
            ..usual()
        }),
        NodeStep::LoadSettings
    );
    assert_eq!(
        next(&NodeFacts {
            has_reported: false,
            ..usual()
        }),
        NodeStep::Report
    );
    assert_eq!(
        next(&NodeFacts {
            download_wait: &|_| Some(pause),
            ..usual()
        }),
        NodeStep::AwaitRetry(pause)
    );
}

#[test]
fn a_node_says_that_it_is_back_before_it_stages_its_revision_again() {
    let mut annotations = told(1, 1, false);
    annotations.report = Some(Report {
        at_rest_for: Some(goal(2)),
        ..Report::default()
    });

    let mut journal = on_image_1(None);
    journal.original = Some(original());

    let step = |has_reported| {
        next(&NodeFacts {
            is_restage_due: true,
            has_reported,
            ..facts(&annotations, &journal)
        })
    };

    assert_eq!(
        [step(false), step(true)],
        [NodeStep::Report, NodeStep::Restage]
    );
}

#[test]
fn restaging_spares_a_later_deployment_and_waits_for_a_turn_to_end() {
    for (is_layer_only, desired, is_restaged) in
        [(true, 1, true), (true, 2, false), (false, 1, false)]
    {
        let mut later = staged(&goal(2), BOOT);
        if is_layer_only {
            later.revision.checksum.clear();
        }
        let journal = Journal {
            staged: Some(later),
            ..on_image_1(None)
        };

        let step = next(&NodeFacts {
            is_restage_due: true,
            ..facts(&told(2, desired, false), &journal)
        });

        assert_eq!(step == NodeStep::Restage, is_restaged, "{step:?}");
    }
}

#[test]
fn a_later_goal_that_cannot_be_downloaded_does_not_keep_the_host_behind() {
    let mut journal = on_image_1(None);
    journal.current.as_mut().unwrap().checksum.clear();

    let step = next(&NodeFacts {
        is_restage_due: true,
        download_wait: &|_| Some(std::time::Duration::from_secs(4)),
        ..facts(&told(2, 1, false), &journal)
    });

    assert_eq!(step, NodeStep::Restage);
}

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
fn an_undo_that_leaves_something_behind_voids_the_image_that_a_machine_came_with() {
    let mut terms = terms(Disruption::Live);
    terms.verdict.steps = vec![Step::Start("a.service".into())];
    let mut journal = Journal {
        original: Some(Original {
            joined: Some(staged(&goal(1), BOOT).revision),
            ..original()
        }),
        attempt: Some(turn::attempt(&staged(&goal(2), BOOT), terms, start(BOOT))),
        ..Journal::empty()
    };

    journal.note_undone(false);

    assert!(journal.joined().unwrap().is_void);
}

#[test]
fn a_node_that_is_drained_for_another_goal_downloads_nothing() {
    assert_eq!(
        next(&facts(&told(3, 2, true), &on_image_1(None))),
        NodeStep::Idle
    );
}

#[test]
fn a_failed_goal_is_tried_again_only_with_a_new_token() {
    let mut journal = failed_on_image_2(None);
    let mut annotations = told(2, 1, false);
    assert_eq!(next(&facts(&annotations, &journal)), NodeStep::WatchFiles);

    annotations.order.as_mut().unwrap().retry = Some("again".into());
    assert_eq!(next(&facts(&annotations, &journal)), NodeStep::TakeOrder);

    journal.take_order(annotations.order.as_ref().unwrap(), second(1));
    assert_eq!(
        next(&facts(&annotations, &journal)),
        NodeStep::Download(goal(2))
    );
}

#[test]
fn an_outage_that_outlasts_the_way_back_is_not_blamed_on_the_revision() {
    for (reconnected, is_blamed) in [(899, true), (901, false)] {
        let mut journal = failed_on_image_2(Some(second(0)));
        journal.take_order(&Order::default(), second(reconnected));

        assert_eq!(journal.failure_of(&goal(2)).is_some(), is_blamed);
    }
}

#[test]
fn attempts_that_keep_being_cut_short_become_a_fault_of_the_host() {
    let mut journal = on_image_1(None);

    for _ in 0..MAX_TRIES {
        assert_eq!(journal.failure_of(&goal(2)), None);

        journal.begin(attempt_in(Phase::Undoing(None), Disruption::Reboot));
        journal.give_up(None, second(0));
    }

    assert_eq!(
        journal.failure_of(&goal(2)).unwrap().kind,
        FailureKind::Host
    );
}

#[test]
fn missing_settings_are_the_defaults_only_if_the_order_says_so() {
    let order = |settings: String| Order {
        settings,
        ..Order::default()
    };
    let defaults = LayeredPoolSpec::default().node_settings().fingerprint();

    assert!(settings_for(&order(defaults), None).is_some());
    assert!(settings_for(&order("other".into()), None).is_none());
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

#[test]
fn a_boot_undoes_a_half_written_live_change_and_keeps_a_whole_one() {
    for (phase, after) in [
        (Phase::Writing, Phase::Undoing(None)),
        (Phase::Checking, Phase::Checking),
    ] {
        let attempt = attempt_in(phase, Disruption::Live);

        assert_eq!(
            attempt::next(&attempt, "next boot"),
            AttemptStep::Enter(after)
        );
    }
}

#[test]
fn a_change_that_is_cut_short_in_loading_a_module_is_undone_and_any_other_goes_on() {
    let steps = [Step::LoadModule("a".into()), Step::DaemonReload];
    let having_begun = |count: usize| {
        let stored = serde_json::json!({"steps": steps, "undo": vec!["nothing"; count]});
        Attempt {
            procedure: serde_json::from_value(stored).unwrap(),
            ..attempt_in(Phase::Writing, Disruption::Live)
        }
    };

    for (count, next) in [
        (0, AttemptStep::ApplyLive(&steps)),
        (1, AttemptStep::Enter(Phase::Undoing(None))),
        (2, AttemptStep::ApplyLive(&steps)),
    ] {
        assert_eq!(attempt::next(&having_begun(count), BOOT), next);
    }
}

#[test]
fn a_node_that_keeps_rebooting_gives_the_image_up() {
    let mut attempt = attempt_in(Phase::Checking, Disruption::Reboot);
    assert_eq!(
        attempt::next(&attempt, "next boot"),
        AttemptStep::InspectBoot
    );

    attempt.boots = MAX_TRIES;
    let step = attempt::next(&attempt, "next boot");
    assert!(
        matches!(step, AttemptStep::Enter(Phase::Undoing(Some(_)))),
        "{step:?}"
    );
}

#[test]
fn what_has_booted_tells_whose_fault_it_is() {
    let attempt = attempt_in(Phase::Rebooting, Disruption::Reboot);
    let after = |image, is_displaced, unfinished: Option<&str>| {
        let status = Status {
            booted: deployment(&goal(image)),
            is_displaced,
            ..Status::default()
        };
        let facts = BootFacts {
            status: &status,
            command_line: &[],
            finalisation_failure: &|| unfinished.map(str::to_owned),
        };
        attempt::after_boot(&on_image_1(None), &attempt, &facts)
    };
    let blame = |boot| match boot {
        Boot::Astray(Phase::Undoing(recorded)) => recorded.map(|recorded| recorded.failure.kind),
        other => panic!("{other:?}"),
    };

    assert_eq!(after(2, false, None), Boot::Arrived);
    assert_eq!(blame(after(1, true, None)), Some(FailureKind::Check));
    assert_eq!(
        blame(after(1, false, Some("/boot is full"))),
        Some(FailureKind::Host)
    );
    assert_eq!(blame(after(3, false, None)), Some(FailureKind::Host));
    assert_eq!(blame(after(1, false, None)), None);
}

#[test]
fn the_guard_goes_by_its_own_clock_where_the_hosts_is_wrong() {
    let attempt = attempt_in(Phase::Checking, Disruption::Reboot);

    for (watched_for, now, expected) in [
        (1, 1, GuardStep::Wait),
        (60, 1_000_000, GuardStep::LookAtUnits),
        (130, 901, GuardStep::Act),
        (906, -1_000_000, GuardStep::Act),
    ] {
        assert_eq!(
            guard::next(&attempt, Duration::from_secs(watched_for), second(now)),
            expected
        );
    }
}

#[test]
fn the_guard_leaves_a_released_node_alone() {
    let mut journal = on_image_1(None);
    assert!(guard::revision_to_keep(&journal).is_some());

    journal.is_released = true;
    assert_eq!(guard::revision_to_keep(&journal), None);
}

#[test]
fn drift_is_repaired_when_asked_or_set_to_and_never_in_a_tight_loop() {
    let journal = on_image_1(None);
    let step = |setting, requested, since: Option<u64>| {
        drift::next(DriftFacts {
            journal: &journal,
            setting,
            differing: vec!["/etc/a".into()],
            mismatch: None,
            requested,
            is_forced: false,
            since_last_repair: since.map(Duration::from_secs),
        })
    };
    let report = |again_in: Option<u64>| DriftStep::Report {
        drifted: vec!["/etc/a".into()],
        again_in: again_in.map(Duration::from_secs),
    };

    assert_eq!(step(Drift::Report, None, None), report(None));
    assert_eq!(
        step(Drift::Report, Some("1"), None),
        DriftStep::Repair { is_asked: true }
    );
    assert_eq!(
        step(Drift::Repair, None, None),
        DriftStep::Repair { is_asked: false }
    );
    assert_eq!(step(Drift::Repair, None, Some(1)), report(Some(4)));
}

#[test]
fn an_outage_during_a_download_is_no_failure() {
    let kind = |cause| {
        let error = StagingError {
            cause,
            message: String::new(),
        };
        error.failure(goal(2)).map(|failure| failure.kind)
    };

    assert_eq!(kind(Cause::Passing), None);
    assert_eq!(kind(Cause::Pull), Some(FailureKind::Pull));
    assert_eq!(
        kind(Cause::MissingPackages(Vec::new())),
        Some(FailureKind::Refused)
    );
}

#[test]
fn what_boots_next_is_made_the_current_revision_unless_a_person_has_layered() {
    let current = staged(&goal(2), BOOT).revision;

    for (booted, staged, is_layered, expected) in [
        (2, None, false, Restaging::Nothing),
        (2, Some(3), false, Restaging::Discard),
        (1, Some(2), false, Restaging::Unlock),
        (1, Some(3), false, Restaging::Stage),
        (1, None, false, Restaging::Stage),
        (1, Some(3), true, Restaging::Nothing),
    ] {
        let status = Status {
            booted: deployment(&goal(booted)),
            staged: staged.map(|image| deployment(&goal(image))),
            layering: is_layered.then(Layering::default),
            ..Status::default()
        };

        assert_eq!(staging::restaging(&status, Some(&current)), expected);
    }
}

#[test]
fn a_failure_is_reported_once_and_only_on_a_node_with_an_order() {
    let journal = failed_on_image_2(None);
    let findings = Findings::default();

    let mut on_node = BTreeMap::from([(names::STAGE_IMAGE.to_owned(), goal(2).to_string())]);
    assert!(report::changes(&on_node, &journal, &findings).is_empty());

    on_node.insert(names::ORDER.to_owned(), "{}".to_owned());
    for (name, value) in report::changes(&on_node, &journal, &findings) {
        on_node.insert(name.to_owned(), value.unwrap());
    }

    let report: Report = serde_json::from_str(&on_node[names::REPORT]).unwrap();
    assert_eq!(report.failure.unwrap().kind, FailureKind::Check);
    assert_eq!(on_node[names::STATE], "Degraded");
    assert!(report::changes(&on_node, &journal, &findings).is_empty());
}
