//! What a failed download counts as, and what is made to boot next.

use super::{BOOT, deployment, staged};
use crate::api::node::FailureKind;
use crate::plan::daemon::staging::{self, Cause, Restaging, StagingError};
use crate::plan::host::{Layering, Status};
use crate::plan::simulation::goal;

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
