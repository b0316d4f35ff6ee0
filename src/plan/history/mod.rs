//! A history and the newest image → the next entry, and the target.
//!
//! A pool's PoolRevisions are a log. An entry is added for every new image, and for every move
//! to an older one. The target is the last entry that is not held, so a restarted controller
//! finds it without building anything.
//!
//! An image here is an [`Identity`]: the same image with other NodeConfigs counts as another.

pub mod cause;
pub mod entry;
mod good;
pub mod outcome;
pub mod saved;
#[cfg(test)]
pub mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use self::entry::Entry;
use super::rollout::node::NodeView;
use crate::api::fault::{Fault, FaultReason};
use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, Identity, Outcome, PoolRevision, Trigger};
use crate::api::rollout::OnFailure;

/// One pool's revisions, oldest first.
#[derive(Clone, Debug, Default)]
pub struct History(Vec<Arc<PoolRevision>>);

/// What the administrator has asked of the history.
#[derive(Clone, Copy, Debug)]
pub struct Steering<'a> {
    pub pin: Option<u64>,
    /// The LayeredPool's resume annotation.
    pub resume: Option<&'a str>,
    pub on_failure: OnFailure,
}

/// The image that the pool's inputs make now.
#[derive(Clone, Copy, Debug)]
pub struct Newest<'a> {
    pub product: &'a BuiltImage,
    pub retriggered: bool,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "pool {pool} has no revision {number}{known}; `laminate history {pool}` lists those that it has"
)]
pub struct UnknownRevision {
    pool: String,
    number: u64,
    known: &'static str,
}

impl<'a> Steering<'a> {
    pub fn of(layered: &'a LayeredPool) -> Self {
        Self {
            pin: layered.spec.pinned_revision,
            resume: layered.annotations().get(names::RESUME).map(String::as_str),
            on_failure: layered.spec.rollout.on_failure,
        }
    }

    /// `laminate resume` writes the time and its process ID. A value of a user's own is believed.
    fn was_resumed_since(&self, since: Timestamp) -> bool {
        let Some(token) = self.resume else {
            return false;
        };
        let time = token
            .rsplit_once('-')
            .map(|(time, _)| time.parse::<Timestamp>());

        !matches!(time, Some(Ok(time)) if time < since)
    }
}

impl History {
    pub fn new(mut revisions: Vec<Arc<PoolRevision>>) -> Self {
        revisions.sort_by_key(|revision| revision.number());

        Self(revisions)
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &PoolRevision> + Clone {
        self.0.iter().rev().map(Arc::as_ref)
    }

    pub fn last_number(&self) -> u64 {
        self.0.last().map_or(0, |revision| revision.number())
    }

    pub fn get(&self, pool: &str, number: u64) -> Result<&PoolRevision, UnknownRevision> {
        let was_collected = (1..self.last_number()).contains(&number);
        let known = if was_collected {
            " any more: it was collected"
        } else {
            ""
        };

        self.find(number).ok_or_else(|| UnknownRevision {
            pool: pool.to_owned(),
            number,
            known,
        })
    }

    /// The revision that nodes should run.
    pub fn target(&self) -> Option<&PoolRevision> {
        self.newest_first().find(|revision| !revision.spec.held)
    }

    /// The last image that was made from the pool's inputs.
    pub fn latest_built(&self) -> Option<&PoolRevision> {
        self.newest_first()
            .find(|revision| !revision.spec.trigger.is_move())
    }

    /// The newest revision whose image is this rendered config on this lower image.
    pub fn made_of(
        &self,
        repository: &str,
        lower: &ImageRef,
        rendered_config: &str,
    ) -> Option<&PoolRevision> {
        let mut built = self
            .newest_first()
            .filter(|revision| !revision.spec.trigger.is_move());

        built.find(|revision| {
            let product = &revision.spec.product;
            let has_lower = product
                .lower
                .as_ref()
                .is_some_and(|own| own.digest() == lower.digest());

            has_lower
                && product.rendered_config == rendered_config
                && product.image.repository() == repository
        })
    }

    /// The last time that the latest built image was rolled out.
    pub fn latest_attempt(&self) -> Option<&PoolRevision> {
        let built = self.latest_built()?;
        let mut since = self
            .newest_first()
            .take_while(|revision| revision.number() >= built.number());

        since.find(|revision| !revision.spec.held && revision.identity() == built.identity())
    }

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

    /// The held images that are newer than any that the pool has gone forward to, newest first.
    pub fn queued(&self) -> Vec<&PoolRevision> {
        let target = self.target().map(PoolRevision::identity);
        if self.latest_built().map(PoolRevision::identity) == target {
            return Vec::new();
        }

        let origin = |revision: &PoolRevision| match revision.spec.trigger {
            _ if revision.spec.held => None,
            Trigger::Rollback | Trigger::AutomaticRollback => None,
            Trigger::Resume => revision.spec.restores,
            _ => Some(revision.number()),
        };
        let reached = self.newest_first().filter_map(origin).max();

        let newer = self
            .newest_first()
            .filter(|revision| revision.spec.held && Some(revision.number()) > reached);

        // An edit back to the target undoes all that was held before it.
        newer
            .take_while(|held| Some(held.identity()) != target)
            .collect()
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

    /// The entry that the history lacks, if any. Add it and ask again.
    pub fn next(&self, newest: Option<Newest<'_>>, steering: Steering<'_>) -> Option<Entry> {
        let latest_image = self.latest_built().map(PoolRevision::identity);
        if let Some(newest) = newest
            && latest_image != Some(newest.product.identity())
        {
            return Some(self.entry_for(newest, steering.pin.is_some()));
        }

        if let Some(pin) = steering.pin {
            let cause = format!("rollback to revision {pin}");
            return self.move_to(self.find(pin)?, Trigger::Rollback, cause, steering);
        }

        if self.barring_failure(steering).is_none() {
            let built = self.latest_built()?;
            let cause = self.cause_of_return(built, steering);
            return self.move_to(built, Trigger::Resume, cause, steering);
        }

        self.automatic_rollback(steering)
    }

    /// What a person has to put right, once [`Self::next`] has nothing to add.
    pub fn fault(&self, pool: &str, steering: Steering<'_>) -> Option<Fault> {
        if let Some(Err(unknown)) = steering.pin.map(|pin| self.get(pool, pin)) {
            let message = format!("LayeredPool {pool}: spec.pinnedRevision: {unknown}");
            return Some(FaultReason::UnknownRevision.because(message));
        }

        let target = self.target()?;
        if target.outcome() == Outcome::Failed {
            return Some(FaultReason::Halted.because(failure(target, "The rollout is halted")));
        }
        if steering.pin.is_some() {
            return None;
        }

        let failed = self.barring_failure(steering)?;
        let back = target.spec.restores.unwrap_or(target.number());
        let then = format!("The pool went back to the image of revision {back}");

        Some(FaultReason::RolledBack.because(failure(failed, &then)))
    }

    /// The failed revision of the pool's present inputs, if the pool has gone back from it.
    pub fn rolled_back(&self, steering: Steering<'_>) -> Option<&PoolRevision> {
        let failed = self.barring_failure(steering)?;

        (self.target()?.identity() != failed.identity()).then_some(failed)
    }

    /// Changes whenever nodes should try again an image that failed on them: on a resume, and
    /// when the pool is sent to an image that it had given up on.
    pub fn retry_token(&self, steering: Steering<'_>) -> Option<String> {
        let failed_before = |revision: &&PoolRevision| {
            let mut failures = self.failures_of(revision.identity());
            !revision.spec.held && failures.any(|number| number < revision.number())
        };

        match self.newest_first().find(failed_before) {
            Some(second_try) => Some(format!(
                "{}#{}",
                steering.resume.unwrap_or_default(),
                second_try.number()
            )),
            None => steering.resume.map(str::to_owned),
        }
    }

    fn find(&self, number: u64) -> Option<&PoolRevision> {
        self.newest_first()
            .find(|revision| revision.number() == number)
    }

    fn with_image<'a>(&'a self, image: Identity<'_>) -> impl Iterator<Item = &'a PoolRevision> {
        self.newest_first()
            .filter(move |revision| revision.identity() == image)
    }

    /// The numbers of the revisions in which this image failed.
    fn failures_of(&self, image: Identity<'_>) -> impl Iterator<Item = u64> {
        let failed = self
            .with_image(image)
            .filter(|revision| revision.outcome() == Outcome::Failed);

        failed.map(PoolRevision::number)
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

    /// The failed attempt at the latest built image, while it bars another.
    fn barring_failure(&self, steering: Steering<'_>) -> Option<&PoolRevision> {
        let attempt = self.latest_attempt()?;
        let bars = attempt.outcome() == Outcome::Failed && !may_retry(attempt, steering);

        bars.then_some(attempt)
    }

    /// `kubectl replace` drops a pin as `laminate resume` does, and people must be able to tell.
    fn cause_of_return(&self, built: &PoolRevision, steering: Steering<'_>) -> String {
        let number = built.number();
        let pinned = self
            .target()
            .filter(|target| target.spec.trigger == Trigger::Rollback || built.spec.held);

        match pinned {
            Some(pinned) if !steering.was_resumed_since(pinned.spec.created_at) => {
                format!("spec.pinnedRevision removed: back to revision {number}")
            }
            _ => format!("resumed with revision {number}"),
        }
    }

    fn entry_for(&self, newest: Newest<'_>, held: bool) -> Entry {
        let previous = self.latest_built().map(|built| &built.spec.product);
        let (trigger, cause) = cause::of(previous, newest);
        let first_with_image = self.with_image(newest.product.identity()).last();

        Entry {
            trigger,
            cause,
            restores: first_with_image.map(PoolRevision::number),
            held,
            product: newest.product.clone(),
        }
    }

    /// `None` if the pool is on that image already.
    fn move_to(
        &self,
        revision: &PoolRevision,
        trigger: Trigger,
        cause: String,
        steering: Steering<'_>,
    ) -> Option<Entry> {
        if let Some(target) = self.target()
            && target.identity() == revision.identity()
            && !may_retry(target, steering)
        {
            return None;
        }

        Some(Entry::move_to(revision, trigger, cause))
    }

    pub fn automatic_rollback(&self, steering: Steering<'_>) -> Option<Entry> {
        let failed = self.target()?;
        if failed.outcome() != Outcome::Failed || steering.on_failure != OnFailure::Rollback {
            return None;
        }

        // When the way back fails too, the fault is unlikely to be in the images.
        if failed.spec.trigger == Trigger::AutomaticRollback {
            return None;
        }

        let good = self.last_good()?;
        let cause = format!(
            "automatic rollback to revision {}: revision {} failed",
            good.number(),
            failed.number()
        );

        Some(Entry::move_to(good, Trigger::AutomaticRollback, cause))
    }
}

fn failure(revision: &PoolRevision, then: &str) -> String {
    let why = revision.status_or_default().message;

    format!(
        "revision {} failed: {}. {then}; correct the config, or try again with `laminate resume \
         {}`",
        revision.number(),
        why.trim_end_matches('.'),
        revision.spec.pool
    )
}

fn is_proven(revision: &PoolRevision) -> bool {
    revision.status_or_default().proven
}

/// A pool with one dead machine never finishes a rollout, yet needs somewhere to return to.
fn is_good(revision: &PoolRevision) -> bool {
    match revision.outcome() {
        Outcome::Succeeded => true,
        Outcome::Superseded | Outcome::RollingOut => revision.status_or_default().widespread,
        Outcome::Failed | Outcome::Held => false,
    }
}

/// Whether the revision failed, and the pool has been resumed since.
fn may_retry(revision: &PoolRevision, steering: Steering<'_>) -> bool {
    let status = revision.status_or_default();
    let is_resumed = steering.resume.is_some() && status.failed_under.as_deref() != steering.resume;

    status.outcome == Outcome::Failed && is_resumed
}
