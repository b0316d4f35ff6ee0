//! When the host's guard acts.

use std::time::Duration;

use super::{attempt_in, on_image_1, second};
use crate::api::disruption::Disruption;
use crate::plan::daemon::guard::{self, GuardStep};
use crate::plan::daemon::journal::Phase;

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
