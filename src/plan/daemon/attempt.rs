//! An attempt's phase and what the host shows → the next step of applying it, or of undoing it.
//!
//! ```text
//! Writing ─ live ──────────────► Checking ─ healthy ─► done
//!    └──── reboot ─► Rebooting ──────┘  └─ not in time ─► Undoing ─► (Returning) ─► as before
//! ```
//!
//! Every phase can be run again from its start, and what to do next is told from the journal, the
//! boot ID and the booted deployment alone. The daemon and the host's guard both drive this.

use super::journal::{Attempt, Journal, MAX_TRIES, Phase, RecordedFailure};
use crate::api::node::FailureKind;
use crate::config::kernel_arguments;
use crate::plan::disruption::Step;
use crate::plan::host::Status;

#[derive(Debug, PartialEq)]
pub enum AttemptStep<'a> {
    /// Writes the files of a live change, and takes these steps.
    ApplyLive(&'a [Step]),
    PrepareReboot,
    /// The caller reboots the host.
    Reboot,
    /// Looks at what has booted, for [`after_boot`].
    InspectBoot,
    /// Nothing is done on the host; the journal moves to this phase.
    Enter(Phase),
    /// The caller judges the node's health.
    Check,
    Undo {
        failure: Option<&'a RecordedFailure>,
        is_same_boot: bool,
    },
    /// The node is back on its old deployment.
    FinishReturn(Option<&'a RecordedFailure>),
}

pub struct BootFacts<'a> {
    pub status: &'a Status,
    pub command_line: &'a [String],
    /// What ostree said if it could not finish the deployment at the last shutdown. It is asked
    /// only of a node that is still on its old one.
    pub finalisation_failure: &'a dyn Fn() -> Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Boot {
    /// The new image has booted, and is to be checked.
    Arrived,
    Astray(Phase),
}

pub fn next<'a>(attempt: &'a Attempt, boot_id: &str) -> AttemptStep<'a> {
    let is_same_boot = attempt.boot_id == boot_id;

    match (&attempt.phase, &attempt.steps) {
        (Phase::Undoing(failure), _) => AttemptStep::Undo {
            failure: failure.as_ref(),
            is_same_boot,
        },
        (Phase::Returning(failure), _) if !is_same_boot => {
            AttemptStep::FinishReturn(failure.as_ref())
        }
        _ if !is_same_boot => in_a_new_boot(attempt),
        (Phase::Writing, Some(steps)) => match &attempt.procedure {
            Some(procedure) if procedure.is_loading_module() => {
                AttemptStep::Enter(Phase::Undoing(None))
            }
            Some(procedure) => AttemptStep::ApplyLive(&procedure.steps),
            None => AttemptStep::ApplyLive(steps),
        },
        (Phase::Writing, None) => AttemptStep::PrepareReboot,
        (Phase::Rebooting | Phase::Returning(_), _) => AttemptStep::Reboot,
        (Phase::Checking, _) => AttemptStep::Check,
    }
}

fn in_a_new_boot(attempt: &Attempt) -> AttemptStep<'_> {
    if attempt.boots >= MAX_TRIES {
        let message = "the node kept rebooting before it was healthy";
        return AttemptStep::Enter(attempt.undoing(FailureKind::Check, message));
    }
    if attempt.steps.is_none() {
        return AttemptStep::InspectBoot;
    }

    // A live change that was written whole has now had a boot as well. Any other was cut short.
    match attempt.phase {
        Phase::Checking => AttemptStep::Enter(Phase::Checking),
        _ => AttemptStep::Enter(Phase::Undoing(None)),
    }
}

pub fn after_boot(journal: &Journal, attempt: &Attempt, facts: &BootFacts<'_>) -> Boot {
    let status = facts.status;
    let failed = |kind: FailureKind, message: &str| Boot::Astray(attempt.undoing(kind, message));

    let old = journal
        .current
        .as_ref()
        .map_or(&[][..], |current| &current.kernel_arguments);
    let has_arguments =
        kernel_arguments::satisfied(facts.command_line, old, &attempt.to.kernel_arguments);
    if status.booted.checksum == attempt.to.checksum && has_arguments {
        return Boot::Arrived;
    }

    if status.booted != attempt.from {
        return failed(
            FailureKind::Host,
            "the node booted without the image or the kernel arguments that were staged",
        );
    }
    if status.is_displaced {
        return failed(
            FailureKind::Check,
            "the image did not boot, and the bootloader fell back",
        );
    }
    if attempt.phase == Phase::Checking {
        return failed(
            FailureKind::Check,
            "the host's own checks, or a person, rolled the image back",
        );
    }

    match (facts.finalisation_failure)() {
        Some(reason) => failed(
            FailureKind::Host,
            &format!("the node came back on its old image: {reason}"),
        ),
        None => Boot::Astray(Phase::Undoing(None)),
    }
}

/// Whether services that have started with these paths wrong need a boot to be right.
pub fn needs_boot(put_back: &[String]) -> bool {
    put_back.iter().any(|path| path.starts_with("/etc/"))
}
