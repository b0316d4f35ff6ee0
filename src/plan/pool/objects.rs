//! The objects that say what a pool should run, and whether they can all be believed.
//!
//! With one of them missing or unreadable, defaults would publish secrets or move nodes. So both of
//! the pool's tasks hold, and the status asks for the object.

use kube::ResourceExt;

use super::checkpoint;
use crate::api::fault::{Fault, FaultReason};
use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::parsed::Parsed;
use crate::api::pool::MachineConfigPool;
use crate::plan::history::History;

#[derive(Clone)]
pub struct PoolObjects {
    pub pool: Parsed<MachineConfigPool>,
    pub settings: Option<Parsed<LayeredPool>>,
    pub history: History,
    /// Why one of the pool's revisions is not in `history`.
    pub unreadable_revision: Option<String>,
    pub has_cluster_key: bool,
    /// See [`super::name::problem`].
    pub name_problem: Option<String>,
}

impl PoolObjects {
    /// Why the pool must hold, if it must.
    pub fn obstacle(&self) -> Option<Fault> {
        let settings_problem = self
            .settings
            .as_ref()
            .and_then(|settings| settings.problem.as_ref());
        if let Some(problem) = self.pool.problem.as_ref().or(settings_problem) {
            return Some(FaultReason::InvalidSettings.because(problem));
        }

        if self.lacks_settings() && self.has_past() {
            return Some(settings_missing(&self.pool.object.name_any()));
        }

        // A pool that is leaving needs no image.
        if !self.pool.object.is_layered() {
            return None;
        }

        // One that runs already only gets a warning.
        if let Some(problem) = &self.name_problem
            && self.history.target().is_none()
        {
            return Some(FaultReason::InvalidSettings.because(problem));
        }

        if let Some(problem) = &self.unreadable_revision {
            let message = format!("{problem}, or upgrade laminate if a later release wrote it");
            return Some(FaultReason::UnreadableRevision.because(message));
        }
        if !self.has_cluster_key {
            return Some(cluster_key_missing());
        }

        checkpoint::check_history(&self.pool.object, &self.history)
    }

    /// A restore reboots nodes, and so needs the windows and timeouts as a rollout does.
    pub fn lacks_settings(&self) -> bool {
        let pool = &self.pool.object;
        let is_deleted = pool.metadata.deletion_timestamp.is_some();
        let is_restoring = pool.wants_restore() && pool.has_finalizer() && !is_deleted;

        self.settings.is_none() && (pool.is_layered() || is_restoring)
    }

    /// Whether the pool has had settings, which may have been other than the defaults.
    pub fn has_past(&self) -> bool {
        let has_revision = self.history.last_number() > 0 || self.unreadable_revision.is_some();

        has_revision || self.pool.object.has_finalizer()
    }
}

fn settings_missing(pool: &str) -> Fault {
    FaultReason::SettingsMissing.because(format!(
        "LayeredPool {pool} is missing, and with it the pool's secretPaths, base and pin; apply it \
         again, with an empty spec if the defaults are right"
    ))
}

fn cluster_key_missing() -> Fault {
    FaultReason::ClusterKeyMissing.because(format!(
        "Secret {} is missing, and images name their secrets by it; restore it from a backup, or \
         create it with 32 random bytes in key.v1, which gives each pool with secrets or a \
         buildContext a new revision",
        names::CLUSTER_KEY_SECRET
    ))
}
