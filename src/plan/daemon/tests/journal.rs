//! What the journal remembers of attempts that went wrong.

use super::{
    BOOT, attempt_in, failed_on_image_2, on_image_1, original, second, staged, start, terms,
};
use crate::api::disruption::Disruption;
use crate::api::node::{FailureKind, Order};
use crate::plan::daemon::journal::{Journal, MAX_TRIES, Original, Phase};
use crate::plan::daemon::turn;
use crate::plan::disruption::Step;
use crate::plan::simulation::goal;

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
