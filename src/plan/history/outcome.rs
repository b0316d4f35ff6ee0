//! How far a rollout has got → the status of its revision.
//!
//! The status is all that the controller remembers of a rollout besides the Nodes.

use jiff::Timestamp;

use super::History;
use crate::api::event::Event;
use crate::api::revision::{EarlierTrial, Outcome, PoolRevision, RevisionStatus};
use crate::plan::rollout::facts::Soak;

/// What a pass has seen of the target's rollout.
#[derive(Default)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
    /// Whether nothing is left to wait for, not even a soak.
    pub is_complete: bool,
    pub lacks_only_held: bool,
    pub failure: Option<String>,
    pub soak: Soak,
    pub earlier: Option<EarlierTrial>,
}

/// A status to write.
#[derive(Clone, Debug, PartialEq)]
pub struct StatusEdit {
    pub revision: u64,
    pub created_at: Timestamp,
    pub status: RevisionStatus,
}

impl StatusEdit {
    /// The event for a rollout that this ends.
    pub fn ending(&self) -> Option<Event> {
        let number = self.revision;

        match self.status.outcome {
            Outcome::Succeeded => Some(Event::normal(
                "RolloutComplete",
                format!("every node runs revision {number}"),
            )),
            Outcome::Failed => Some(Event::warning(
                "RevisionFailed",
                format!("revision {number} failed on {}", self.status.message),
            )),
            Outcome::RollingOut | Outcome::Superseded | Outcome::Held => None,
        }
    }
}

/// Whether the nodes can still make the target succeed or fail.
pub fn is_open(revision: &PoolRevision, nodes: usize) -> bool {
    let status = revision.status_or_default();

    // What succeeded in an empty pool is tried when the first node joins.
    let is_untried = status.outcome == Outcome::Succeeded && !status.proven && nodes > 0;

    // One that was superseded is the target again if the revision after it is deleted.
    matches!(status.outcome, Outcome::RollingOut | Outcome::Superseded) || is_untried
}

pub fn soak(status: &RevisionStatus) -> Soak {
    Soak {
        canaries: status.canaries.clone(),
        since: status.soaking_since,
        down_since: status.canary_down_since,
        is_over: status.soaked,
    }
}

/// `None` if the target's status stands. `resume` is the LayeredPool's resume annotation.
pub fn of_target(
    target: &PoolRevision,
    progress: Progress,
    resume: Option<&str>,
    now: Timestamp,
) -> Option<StatusEdit> {
    if !is_open(target, progress.total) {
        return None;
    }

    let old = target.status_or_default();
    let mut status = RevisionStatus {
        proven: old.proven || progress.done > 0,
        widespread: old.widespread || progress.done > progress.total / 2,
        canaries: progress.soak.canaries,
        soaking_since: progress.soak.since,
        canary_down_since: progress.soak.down_since,
        soaked: progress.soak.is_over,
        only_held_since: old.only_held_since,
        earlier: progress.earlier,
        ..RevisionStatus::default()
    };

    if progress.lacks_only_held && status.proven {
        status.only_held_since.get_or_insert(now);
    }

    if let Some(why) = progress.failure {
        status.outcome = Outcome::Failed;
        status.message = why;
        status.failed_under = resume.map(str::to_owned);
        status.finished_at = Some(now);
    } else if progress.is_complete {
        status.outcome = Outcome::Succeeded;
        status.finished_at = Some(now);
    }

    edit(target, status)
}

/// Closes the revisions that the pool has left behind.
pub fn of_others(history: &History, now: Timestamp) -> Vec<StatusEdit> {
    let target = history.target().map(PoolRevision::number);
    let others = history
        .newest_first()
        .filter(|revision| Some(revision.number()) != target);

    let close = |revision: &PoolRevision| {
        let mut status = revision.status_or_default();

        match revision.outcome() {
            Outcome::Held => status.outcome = Outcome::Held,
            Outcome::RollingOut => {
                status.outcome = Outcome::Superseded;
                status.finished_at = Some(now);
            }
            Outcome::Succeeded | Outcome::Superseded | Outcome::Failed => return None,
        }

        edit(revision, status)
    };

    others.filter_map(close).collect()
}

fn edit(revision: &PoolRevision, status: RevisionStatus) -> Option<StatusEdit> {
    if revision.known_status().as_ref() == Some(&status) {
        return None;
    }

    Some(StatusEdit {
        revision: revision.number(),
        created_at: revision.spec.created_at,
        status,
    })
}
