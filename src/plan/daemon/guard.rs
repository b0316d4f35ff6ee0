//! When the host's guard takes an attempt out of the daemon's hands.
//!
//! The guard runs outside any pod and asks no server, so it acts where the daemon cannot. It then
//! drives the same `attempt` steps.

use std::time::Duration;

use jiff::Timestamp;

use super::journal::{Attempt, Journal, Phase, Revision};
use crate::api::node::Goal;

/// A daemon that is alive gives its own verdict first, and it knows more.
const GRACE: Duration = Duration::from_secs(5);
/// However late the node comes back, or however wrong its clock, it gets this long.
const LEAST_TIME: Duration = Duration::from_secs(120);

#[derive(Debug, PartialEq)]
pub enum GuardStep {
    Wait,
    /// Acts if a unit has failed for good.
    LookAtUnits,
    Act,
}

/// `watched_for` is on a clock that only goes forward, and starts anew with each boot.
pub fn next(attempt: &Attempt, watched_for: Duration, now: Timestamp) -> GuardStep {
    let waited = watched_for.saturating_sub(GRACE);
    let is_due =
        waited > attempt.timeout.duration() || (waited > LEAST_TIME && now > attempt.deadline);

    match attempt.phase {
        Phase::Undoing(_) => GuardStep::Act,
        _ if is_due => GuardStep::Act,
        Phase::Checking if !waited.is_zero() => GuardStep::LookAtUnits,
        _ => GuardStep::Wait,
    }
}

/// The revision whose files are put right at a boot. A node that was let go keeps what it has.
pub fn revision_to_keep(journal: &Journal) -> Option<&Revision> {
    let attempted = journal.attempt.as_ref().map(|attempt| &attempt.to);
    let running = attempted.or(journal.current.as_ref())?;

    (running.goal != Goal::Original && !journal.is_released).then_some(running)
}
