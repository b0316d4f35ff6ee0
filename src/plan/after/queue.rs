//! Which image is the later pool's target, when edits come faster than they soak.
//!
//! A target that is on its way through the earlier pool keeps its place, and newer images are held
//! behind it. The pool moves on to the newest of them that has soaked, or to the newest of all once
//! the target has ended or has no prospect.

use super::standing::Judge;
use crate::api::revision::{Outcome, PoolRevision, Trigger};
use crate::plan::history::entry::Entry;
use crate::plan::history::{Newest, Steering};

/// In place of [`History::next`](crate::plan::history::History::next).
pub fn next_entry(
    judge: &Judge<'_>,
    newest: Option<Newest<'_>>,
    steering: Steering<'_>,
) -> Option<Entry> {
    let history = judge.history;
    let proposed = history.next(newest, steering);
    if steering.pin.is_some() {
        return proposed;
    }

    if let Some(entry) = proposed.as_ref().filter(|entry| !entry.trigger.is_move()) {
        let held = keeps_place(judge) && !judge.of_image(&entry.product).is_clear();
        return proposed.map(|entry| Entry { held, ..entry });
    }

    let queued = history.queued();
    let Some(latest) = queued.first() else {
        return proposed;
    };
    if let Some(rollback) = history.automatic_rollback(steering) {
        return Some(rollback);
    }

    let is_clear = |revision: &&&PoolRevision| judge.of_image(&revision.spec.product).is_clear();
    let next = match queued.iter().find(is_clear) {
        Some(soaked) => soaked,
        None if keeps_place(judge) => return None,
        None => latest,
    };

    let cause = format!(
        "revision {}, which was held back for pool {}",
        next.number(),
        judge.after.pool
    );
    Some(Entry::move_to(next, Trigger::Resume, cause))
}

fn keeps_place(judge: &Judge<'_>) -> bool {
    let Some(target) = judge.history.target() else {
        return false;
    };
    if target.outcome() != Outcome::RollingOut || target.passed_at().is_some() {
        return false;
    }

    target.spec.trigger.is_going_back() || judge.of_target(target).0.is_promising()
}
