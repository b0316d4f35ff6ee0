//! An entry that a history lacks → the PoolRevision to create.
//!
//! [`History::next`](super::History::next) says which entry. The controller opens the images, so
//! that the revision can say what changes.

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::{
    BuiltImage, ImageMode, MCO_REBOOTS, PoolRevision, RevisionSpec, Trigger,
};
use crate::api::{names, whole_seconds};
use crate::plan::diff::Snapshot;
use crate::plan::disruption::{self, Rules, Verdict};
use crate::plan::{changes, packages};

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub trigger: Trigger,
    pub cause: String,
    pub restores: Option<u64>,
    pub held: bool,
    pub product: BuiltImage,
}

pub struct EntryFacts<'a> {
    pub pool: &'a MachineConfigPool,
    pub layered: &'a LayeredPool,
    pub number: u64,
    pub mode: Option<ImageMode>,
    /// The image of the pool's target and the entry's, or why they could not be opened.
    pub images: Result<(Snapshot, Snapshot), String>,
    pub now: Timestamp,
}

impl Entry {
    /// Points the pool at the image of an earlier revision.
    pub fn move_to(revision: &PoolRevision, trigger: Trigger, cause: String) -> Self {
        let product = BuiltImage {
            mode: revision.mode(),
            ..revision.spec.product.clone()
        };

        Self {
            trigger,
            cause,
            restores: Some(revision.number()),
            held: false,
            product,
        }
    }

    pub fn into_revision(self, facts: &EntryFacts<'_>) -> PoolRevision {
        let pool = facts.pool.name_any();
        let (summary, verdict) = compare(facts);

        let spec = RevisionSpec {
            pool: pool.clone(),
            revision: facts.number,
            created_at: whole_seconds(facts.now),
            trigger: self.trigger,
            cause: self.cause,
            restores: self.restores,
            summary,
            disruption: verdict.disruption,
            disruption_reason: verdict.reason,
            held: self.held,
            product: self.product,
        };

        let mut revision = PoolRevision::new(&PoolRevision::name_for(&pool, facts.number), spec);
        revision
            .labels_mut()
            .insert(names::MANAGED_BY.to_owned(), names::MANAGER.to_owned());
        revision.labels_mut().insert(names::POOL.to_owned(), pool);

        revision
    }
}

/// This is for people. Each node decides for itself, so an unreadable image holds nothing up.
fn compare(facts: &EntryFacts<'_>) -> (String, Verdict) {
    let summary = match &facts.images {
        Ok((old, new)) => changes::summary(old.record(), new.record(), packages::summary(old, new)),
        Err(_) => "unknown".to_owned(),
    };

    let verdict = match &facts.images {
        _ if facts.mode == Some(ImageMode::MachineConfig) => Verdict::reboot(MCO_REBOOTS),
        Ok((old, new)) => disruption::between(
            old,
            new,
            &Rules::or_defaults(&facts.layered.spec.disruption),
        ),
        Err(error) => Verdict::reboot(format!("the images could not be compared: {error}")),
    };

    (summary, verdict)
}
