//! Tells a pool that was restored from a backup, and whether all that it had is back.
//!
//! A restore brings objects one by one, and half of a pool's configs make a valid image. So a pool
//! carries its own UID in an annotation. Where that is not its UID, it holds until its history is
//! whole and its inputs make the image that they made before.

use kube::ResourceExt;

use crate::api::fault::{Fault, FaultReason};
use crate::api::names::{self, CHECKPOINT};
use crate::api::pool::MachineConfigPool;
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::plan::history::History;

/// The annotation's value: the pool's UID, and the number of its last revision.
pub fn of(pool: &MachineConfigPool, history: &History) -> String {
    let uid = pool.uid().unwrap_or_default();

    format!("{uid}/{}", history.last_number())
}

pub fn check_history(pool: &MachineConfigPool, history: &History) -> Option<Fault> {
    let last = last_revision_of_backup(pool)?;
    let name = PoolRevision::name_for(&pool.name_any(), last);

    (history.last_number() < last).then(|| incomplete(pool, &format!("PoolRevision {name}")))
}

/// `newest` is what the pool's inputs make now.
pub fn check_inputs(
    pool: &MachineConfigPool,
    history: &History,
    newest: Option<&BuiltImage>,
) -> Option<Fault> {
    last_revision_of_backup(pool)?;
    let built = history.latest_built()?;
    if newest.is_some_and(|newest| newest.identity() == built.identity()) {
        return None;
    }

    let number = built.number();
    let missing = format!("the inputs that made revision {number}");
    Some(incomplete(pool, &missing))
}

/// `None` unless the pool is a copy of another object.
fn last_revision_of_backup(pool: &MachineConfigPool) -> Option<u64> {
    let (uid, last) = names::annotation(&pool.metadata, CHECKPOINT)?.split_once('/')?;
    if uid == pool.uid().unwrap_or_default() {
        return None;
    }

    last.parse().ok()
}

fn incomplete(pool: &MachineConfigPool, missing: &str) -> Fault {
    let name = pool.name_any();

    FaultReason::RestoreIncomplete.because(format!(
        "pool {name} was restored without {missing}; restore the rest of the backup, or check \
         `laminate plan {name}` and go on with `kubectl annotate mcp {name} {CHECKPOINT}-`"
    ))
}
