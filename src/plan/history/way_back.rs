//! A history → the revisions that a pool or a node can go back to, or is going back to.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::History;
use crate::api::revision::{Outcome, PoolRevision, Trigger};
use crate::plan::rollout::node::NodeView;

impl History {
    /// Where a rollback from `from` leads: the good revision before it with another image.
    /// From an entry that is itself a move, that is counted from the revision it moved to, so
    /// repeated rollbacks go ever further back. A held revision was first run by that move.
    pub fn previous_good(&self, from: &PoolRevision) -> Option<&PoolRevision> {
        let is_first_run = |moved_to: u64| {
            let is_held = self.find(moved_to).is_some_and(|origin| origin.spec.held);
            is_held && from.spec.trigger == Trigger::Resume
        };
        let start = match from.spec.restores {
            Some(moved_to) if from.spec.trigger.is_move() && !is_first_run(moved_to) => moved_to,
            _ => from.number(),
        };

        self.good_before(start, from)
    }

    /// Where the pool returns to if its target fails: what it last ran well.
    pub fn last_good(&self) -> Option<&PoolRevision> {
        let target = self.target()?;

        self.good_before(target.number(), target)
    }

    /// The same, among revisions that some node has run. An empty pool succeeds with anything.
    pub fn last_tried(&self) -> Option<&PoolRevision> {
        let target = self.target()?;
        let mut good = self.last_good()?;

        while !is_proven(good) {
            good = self.good_before(good.number(), target)?;
        }
        Some(good)
    }

    /// The revisions that single nodes were left on, or have gone back to.
    pub fn ways_back(&self, nodes: &[Arc<NodeView>]) -> impl Iterator<Item = &PoolRevision> {
        let numbers: BTreeSet<u64> = nodes.iter().filter_map(|node| node.way_back()).collect();

        numbers.into_iter().filter_map(|number| self.find(number))
    }

    /// The revision that the pool is going back to, or is pinned to and has yet to set out for.
    pub fn rollback_under_way(&self, pin: Option<u64>) -> Option<&PoolRevision> {
        let target = self.target()?;
        let pinned = pin.and_then(|pin| self.find(pin));
        if pinned.is_some_and(|pinned| pinned.identity() != target.identity()) {
            return pinned;
        }

        let is_open = target.outcome() == Outcome::RollingOut && target.passed_at().is_none();
        let restored = self.find(target.spec.restores?).unwrap_or(target);
        (is_open && target.spec.trigger.is_going_back()).then_some(restored)
    }

    /// The last revision below this number that a node has passed on, and that has not failed.
    pub fn last_proven_before(&self, number: u64) -> Option<&PoolRevision> {
        self.newest_first().find(|revision| {
            revision.number() < number
                && revision.outcome() != Outcome::Failed
                && is_proven(revision)
        })
    }

    /// Whether the pool has run this image well, and is on it or was sent back to it.
    pub fn is_return(&self, revision: &PoolRevision) -> bool {
        if revision.outcome() == Outcome::Succeeded {
            return is_proven(revision);
        }

        match revision.spec.trigger {
            Trigger::AutomaticRollback => true,
            Trigger::Rollback => self
                .with_image(revision.identity())
                .any(|other| is_good(other) && is_proven(other)),
            _ => false,
        }
    }

    /// An image of another mode is no way back: one for the MCO has no configs in it.
    fn good_before(&self, number: u64, from: &PoolRevision) -> Option<&PoolRevision> {
        let mut earlier = self
            .newest_first()
            .filter(|revision| revision.number() < number);

        earlier.find(|revision| {
            let has_failed_since = self
                .failures_of(revision.identity())
                .any(|failed| failed > revision.number());
            let suits = from.mode().is_none_or(|mode| revision.suits(mode));

            revision.identity() != from.identity()
                && is_good(revision)
                && suits
                && !has_failed_since
        })
    }
}

pub(super) fn is_proven(revision: &PoolRevision) -> bool {
    revision.status_or_default().proven
}

/// A pool with one dead machine never finishes a rollout, yet needs somewhere to return to.
pub(super) fn is_good(revision: &PoolRevision) -> bool {
    match revision.outcome() {
        Outcome::Succeeded => true,
        Outcome::Superseded | Outcome::RollingOut => revision.status_or_default().widespread,
        Outcome::Failed | Outcome::Held => false,
    }
}
