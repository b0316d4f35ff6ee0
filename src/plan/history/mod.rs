//! A pool's history, and the target that it names. `next` adds to it, and `way_back` looks back.
//!
//! A pool's PoolRevisions are a log. An entry is added for every new image, and for every move
//! to an older one. The target is the last entry that is not held, so a restarted controller
//! finds it without building anything.
//!
//! An image here is an [`Identity`]: the same image with other NodeConfigs counts as another.

pub mod cause;
pub mod entry;
mod good;
mod next;
pub mod outcome;
pub mod saved;
#[cfg(test)]
pub mod tests;
mod way_back;

use std::sync::Arc;

use kube::ResourceExt;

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
}
