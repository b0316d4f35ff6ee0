//! A Node's annotations and the node's journal → what its daemon does next.
//!
//! ```text
//! Download ─► Offer ─► (the controller permits) ─► FollowAttempt ─► Restage ─► WatchFiles
//! fast_path,  turn                                 attempt, turn    staging    drift
//! staging
//! ```
//!
//! The daemon takes one step, reads its Node again, and asks again. So no step is taken on a
//! permission that has been withdrawn. The lower lines name the modules that decide within each
//! step. The host's `guard` shares `attempt` and the `journal`, and has no Node to read.

pub mod attempt;
pub mod drift;
pub mod fast_path;
pub mod first_boot;
pub mod guard;
pub mod joining;
pub mod journal;
pub mod report;
pub mod staging;
#[cfg(test)]
pub mod tests;
pub mod turn;

use std::time::Duration;

use self::journal::{Journal, Revision, Staged};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec, NodeSettings};
use crate::api::node::{Goal, Leave, NodeAnnotations, Order};

pub struct NodeFacts<'a, 'journal> {
    pub annotations: &'a NodeAnnotations,
    pub journal: &'journal Journal,
    pub boot_id: &'a str,
    /// Whether the daemon has the settings that the order names, or has just failed to find them.
    pub has_settings: bool,
    /// Whether it is time to see to it that the current revision boots next.
    pub is_restage_due: bool,
    pub has_released: bool,
    /// Whether this pass has written its report.
    pub has_reported: bool,
    /// How long a failed download of a goal has yet to wait.
    pub download_wait: &'a dyn Fn(&Goal) -> Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum NodeStep<'a> {
    /// Nothing is to be done until the Node changes.
    Idle,
    /// The order is of a later release.
    AwaitUpgrade,
    /// Writes the report now, ahead of a step that may take long.
    Report,
    /// Brings the journal up to date with the order.
    TakeOrder,
    LoadSettings,
    AwaitRetry(Duration),
    Download(Goal),
    /// Says what this takes, and begins if that is permitted.
    Offer(&'a Staged),
    FollowAttempt,
    /// Makes the current revision the one that boots next.
    Restage,
    WatchFiles,
    Release,
}

pub fn next<'a>(facts: &NodeFacts<'_, 'a>) -> NodeStep<'a> {
    let journal = facts.journal;

    // With no order that it can read, the daemon begins nothing, and sees through what it has
    // begun.
    let Some(order) = &facts.annotations.order else {
        return match journal.attempt {
            Some(_) => NodeStep::FollowAttempt,
            None if facts.annotations.is_order_unreadable => NodeStep::AwaitUpgrade,
            None => NodeStep::Idle,
        };
    };

    let is_leaving = order.leave == Some(Leave::Release);
    if is_leaving && facts.has_released {
        return NodeStep::Idle;
    }
    if journal.is_behind(order) {
        return NodeStep::TakeOrder;
    }
    if journal.attempt.is_some() {
        return NodeStep::FollowAttempt;
    }
    if is_leaving {
        return NodeStep::Release;
    }
    if !facts.has_settings {
        return NodeStep::LoadSettings;
    }

    let mut step = match open_goal(facts) {
        Some(goal) => towards(facts, order, goal),
        None => NodeStep::WatchFiles,
    };
    if facts.is_restage_due && leaves_room_to_restage(facts, order, &step) {
        step = NodeStep::Restage;
    }

    // Either may wait for the host's tool, and the pool's rollback must not wait for that.
    let has_news = match step {
        NodeStep::Download(_) => report::is_overdue(facts.annotations, journal),
        NodeStep::Restage => {
            report::is_overdue(facts.annotations, journal) || !report::answers(facts.annotations)
        }
        _ => false,
    };
    if has_news && !facts.has_reported {
        return NodeStep::Report;
    }

    step
}

/// The settings that an order names, if they can be told. A pool that is leaving may have no
/// LayeredPool, and its controller then goes by the defaults.
pub fn settings_for(order: &Order, layered: Option<&LayeredPool>) -> Option<NodeSettings> {
    if let Some(layered) = layered {
        return Some(layered.spec.node_settings());
    }

    let defaults = LayeredPoolSpec::default().node_settings();
    (defaults.fingerprint() == order.settings).then_some(defaults)
}

/// A later revision's deployment is never replaced, and a node's turn is never kept waiting.
fn leaves_room_to_restage(facts: &NodeFacts<'_, '_>, order: &Order, step: &NodeStep<'_>) -> bool {
    match step {
        NodeStep::WatchFiles => facts.journal.original.is_some(),
        NodeStep::AwaitRetry(_) => {
            let current = facts.journal.managed();

            current.is_some_and(Revision::is_layer_only) && !order.drained
        }
        NodeStep::Offer(staged) => {
            let revision = &staged.revision;
            let has_turn = facts.annotations.desired_goal().as_ref() == Some(&revision.goal);

            revision.is_layer_only() && !has_turn && !order.drained
        }
        _ => false,
    }
}

/// The goal that is asked for, unless the node is on it or has failed on it.
fn open_goal(facts: &NodeFacts<'_, '_>) -> Option<Goal> {
    let journal = facts.journal;
    let goal = facts.annotations.asked_goal()?;

    let has_never_left = goal == Goal::Original && journal.current.is_none();
    let has_arrived = has_never_left || journal.current_goal() == Some(&goal);

    (!has_arrived && journal.failure_of(&goal).is_none()).then_some(goal)
}

fn towards<'a>(facts: &NodeFacts<'_, 'a>, order: &Order, goal: Goal) -> NodeStep<'a> {
    if let Some(staged) = &facts.journal.staged
        && staged.boot_id == facts.boot_id
        && staged.revision.goal == goal
    {
        return NodeStep::Offer(staged);
    }

    // It is cordoned for another goal, and is uncordoned once it has reported.
    if order.drained && facts.annotations.desired_goal().as_ref() != Some(&goal) {
        return NodeStep::Idle;
    }

    match (facts.download_wait)(&goal) {
        Some(wait) => NodeStep::AwaitRetry(wait),
        None => NodeStep::Download(goal),
    }
}
