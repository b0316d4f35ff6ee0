//! A history and the newest image → the next entry, and the target.
//!
//! A pool's PoolRevisions are a log. An entry is added for every new image, and for every move
//! to an older one. The target is the last entry that is not held, so a restarted controller
//! finds it without building anything.

pub mod cause;
#[cfg(test)]
pub mod tests;

use std::sync::Arc;

use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, Outcome, PoolRevision, Trigger};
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

/// An entry to add.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub trigger: Trigger,
    pub cause: String,
    pub restores: Option<u64>,
    pub held: bool,
    pub product: BuiltImage,
}

/// Why the pool is not following its inputs or its pin.
#[derive(Clone, Debug, PartialEq)]
pub struct Trouble {
    pub reason: &'static str,
    pub message: String,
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

impl History {
    pub fn new(mut revisions: Vec<Arc<PoolRevision>>) -> Self {
        revisions.sort_by_key(|revision| revision.number());
        Self(revisions)
    }

    pub fn newest_first(&self) -> impl Iterator<Item = &PoolRevision> {
        self.0.iter().rev().map(Arc::as_ref)
    }

    pub fn last_number(&self) -> u64 {
        self.0.last().map_or(0, |revision| revision.number())
    }

    pub fn get(&self, pool: &str, number: u64) -> Result<&PoolRevision, UnknownRevision> {
        self.find(number).ok_or_else(|| {
            let known = if (1..self.last_number()).contains(&number) {
                " any more: it was collected"
            } else {
                ""
            };
            UnknownRevision {
                pool: pool.to_owned(),
                number,
                known,
            }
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
        self.newest_first()
            .take_while(|revision| revision.number() >= built.number())
            .find(|revision| !revision.spec.held && revision.image() == built.image())
    }

    /// Where a rollback from `from` leads: the good revision before it with another image.
    /// From an entry that is itself a move, that is counted from the revision it moved to, so
    /// repeated rollbacks go ever further back.
    pub fn previous_good(&self, from: &PoolRevision) -> Option<&PoolRevision> {
        let moved_to = from.spec.restores.filter(|_| from.spec.trigger.is_move());
        self.good_before(moved_to.unwrap_or(from.number()), from)
    }

    /// Where the pool returns to if its target fails: what it last ran well.
    pub fn last_good(&self) -> Option<&PoolRevision> {
        let target = self.target()?;
        self.good_before(target.number(), target)
    }

    /// Whether the pool has run this image well, and is on it or was sent back to it.
    pub fn is_return(&self, revision: &PoolRevision) -> bool {
        let is_proven =
            |revision: &PoolRevision| revision.status.as_ref().is_some_and(|status| status.proven);
        let ran_well = || {
            self.newest_first().any(|other| {
                other.image() == revision.image() && is_good(other) && is_proven(other)
            })
        };
        match revision.spec.trigger {
            _ if revision.outcome() == Outcome::Succeeded => is_proven(revision),
            Trigger::AutomaticRollback => true,
            Trigger::Rollback => ran_well(),
            _ => false,
        }
    }

    /// The entry that the history lacks, if any. Add it and ask again.
    pub fn next(&self, newest: Option<Newest<'_>>, steering: Steering<'_>) -> Option<Entry> {
        if let Some(newest) = newest
            && self
                .latest_built()
                .is_none_or(|built| *built.image() != newest.product.image)
        {
            return Some(self.built(newest, steering.pin.is_some()));
        }
        let target = self.target();
        let on_target = |revision: &PoolRevision| {
            target.is_some_and(|target| {
                target.image() == revision.image() && !may_retry(target, steering)
            })
        };
        if let Some(pin) = steering.pin {
            let pinned = self.find(pin).filter(|pinned| !on_target(pinned))?;
            return Some(move_to(
                pinned,
                Trigger::Rollback,
                format!("rollback to revision {pin}"),
            ));
        }
        if self.condemned(steering).is_none() {
            let built = self.latest_built().filter(|built| !on_target(built))?;
            return Some(move_to(
                built,
                Trigger::Resume,
                format!("resumed with revision {}", built.number()),
            ));
        }
        // When the way back fails too, the fault is unlikely to be in the images.
        let failed = target.filter(|target| {
            target.outcome() == Outcome::Failed && target.spec.trigger != Trigger::AutomaticRollback
        })?;
        let good = self
            .last_good()
            .filter(|_| steering.on_failure == OnFailure::Rollback)?;
        let cause = format!(
            "automatic rollback to revision {}: revision {} failed",
            good.number(),
            failed.number()
        );
        Some(move_to(good, Trigger::AutomaticRollback, cause))
    }

    /// What a person has to put right, once [`Self::next`] has nothing to add.
    pub fn trouble(&self, pool: &str, steering: Steering<'_>) -> Option<Trouble> {
        if let Some(Err(unknown)) = steering.pin.map(|pin| self.get(pool, pin)) {
            let message = format!("LayeredPool {pool}: spec.pinnedRevision: {unknown}");
            return Some(Trouble {
                reason: "UnknownRevision",
                message,
            });
        }
        let target = self.target()?;
        let (reason, failed, then) = if target.outcome() == Outcome::Failed {
            ("Halted", target, "The rollout is halted".to_owned())
        } else {
            let failed = self
                .condemned(steering)
                .filter(|_| steering.pin.is_none())?;
            let back = target.spec.restores.unwrap_or(target.number());
            (
                "RolledBack",
                failed,
                format!("The pool went back to the image of revision {back}"),
            )
        };
        let why = failed
            .status
            .as_ref()
            .map_or("", |status| status.message.trim_end_matches('.'));
        let message = format!(
            "revision {} failed: {why}. {then}; correct the config, or try again with `laminate resume {pool}`",
            failed.number()
        );
        Some(Trouble { reason, message })
    }

    /// Changes whenever nodes should try again an image that failed on them: on a resume, and
    /// when the pool is sent to an image that it had given up on.
    pub fn retry_token(&self, steering: Steering<'_>) -> Option<String> {
        let second_try = self.newest_first().find(|revision| {
            !revision.spec.held
                && self.newest_first().any(|earlier| {
                    earlier.number() < revision.number()
                        && earlier.image() == revision.image()
                        && earlier.outcome() == Outcome::Failed
                })
        });
        match (steering.resume, second_try) {
            (resume, Some(revision)) => Some(format!(
                "{}#{}",
                resume.unwrap_or_default(),
                revision.number()
            )),
            (resume, None) => resume.map(str::to_owned),
        }
    }

    fn find(&self, number: u64) -> Option<&PoolRevision> {
        self.newest_first()
            .find(|revision| revision.number() == number)
    }

    fn good_before(&self, number: u64, other_than: &PoolRevision) -> Option<&PoolRevision> {
        let failed_since = |good: &PoolRevision| {
            self.newest_first()
                .take_while(|later| later.number() > good.number())
                .any(|later| later.image() == good.image() && later.outcome() == Outcome::Failed)
        };
        self.newest_first()
            .filter(|revision| revision.number() < number && revision.image() != other_than.image())
            .find(|revision| is_good(revision) && !failed_since(revision))
    }

    /// The failed attempt at the latest built image, while it bars another.
    fn condemned(&self, steering: Steering<'_>) -> Option<&PoolRevision> {
        self.latest_attempt()
            .filter(|attempt| attempt.outcome() == Outcome::Failed && !may_retry(attempt, steering))
    }

    fn built(&self, newest: Newest<'_>, held: bool) -> Entry {
        let (trigger, cause) =
            cause::of(self.latest_built().map(|built| &built.spec.product), newest);
        let same = self
            .newest_first()
            .filter(|earlier| *earlier.image() == newest.product.image)
            .last();
        Entry {
            trigger,
            cause,
            restores: same.map(PoolRevision::number),
            held,
            product: newest.product.clone(),
        }
    }
}

/// A pool with one dead machine never finishes a rollout, yet needs somewhere to return to.
fn is_good(revision: &PoolRevision) -> bool {
    match revision.outcome() {
        Outcome::Succeeded => true,
        Outcome::Superseded | Outcome::RollingOut => revision
            .status
            .as_ref()
            .is_some_and(|status| status.widespread),
        Outcome::Failed | Outcome::Held => false,
    }
}

/// Whether the revision failed, and the pool has been resumed since.
fn may_retry(revision: &PoolRevision, steering: Steering<'_>) -> bool {
    let status = revision
        .status
        .as_ref()
        .filter(|status| status.outcome == Outcome::Failed);
    status.is_some_and(|status| {
        steering.resume.is_some() && status.failed_under.as_deref() != steering.resume
    })
}

fn move_to(revision: &PoolRevision, trigger: Trigger, cause: String) -> Entry {
    Entry {
        trigger,
        cause,
        restores: Some(revision.number()),
        held: false,
        product: revision.spec.product.clone(),
    }
}
