//! How an attempt goes on after a boot or an interruption.

use super::{BOOT, attempt_in, deployment, on_image_1};
use crate::api::disruption::Disruption;
use crate::api::node::FailureKind;
use crate::plan::daemon::attempt::{self, AttemptStep, Boot, BootFacts};
use crate::plan::daemon::journal::{Attempt, MAX_TRIES, Phase};
use crate::plan::disruption::Step;
use crate::plan::host::Status;
use crate::plan::simulation::goal;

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
