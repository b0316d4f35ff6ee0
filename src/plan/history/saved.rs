//! Keeps a copy of how a revision ended in one of its annotations.
//!
//! A restored object has no status, and a history without its failures would roll a bad image out
//! again. [`PoolRevision::known_status`] reads the copy until the status is put back.

use kube::ResourceExt;
use serde_json::{Value, json};

use crate::api::names::SAVED_STATUS;
use crate::api::revision::{Outcome, PoolRevision};

/// Each with a merge patch.
#[derive(Debug, PartialEq)]
pub enum SaveStep {
    /// Of the metadata.
    Save(Value),
    /// Of the status.
    PutBack(Value),
}

pub fn next(revision: &PoolRevision) -> Option<SaveStep> {
    let Some(status) = &revision.status else {
        let patch = json!({
            "metadata": {"resourceVersion": revision.resource_version()},
            "status": revision.saved_status()?,
        });
        return Some(SaveStep::PutBack(patch));
    };

    // A rollout that is under way is worked out again from its nodes.
    let ended = (status.outcome != Outcome::RollingOut).then_some(status);
    if ended == revision.saved_status().as_ref() {
        return None;
    }

    let copy = ended.map(|status| json!(status).to_string());
    let patch = json!({"metadata": {"annotations": {SAVED_STATUS: copy}}});
    Some(SaveStep::Save(patch))
}
