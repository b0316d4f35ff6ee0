//! How the controller's tasks are woken.
//!
//! A wake-up carries nothing: the task looks at the caches again. `watch` says which change sends
//! which.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::api::lock;

#[derive(Default)]
pub struct Wakeups {
    pub supervisor: Notify,
    pub importer: Notify,
    pub upkeep: Notify,
    pub unmanaged: Notify,
    /// Rises with every change to a MachineConfig or NodeConfig.
    pub config_epoch: AtomicU64,
    /// Nodes whose pool the supervisor has yet to work out again.
    pub changed_nodes: Mutex<BTreeSet<String>>,
    /// Set when a node has come or been relabelled, and so may have other NodeConfigs.
    pub has_relabelled: AtomicBool,
    pools: Mutex<HashMap<String, Arc<PoolWakeups>>>,
}

#[derive(Default)]
pub struct PoolWakeups {
    pub image: Notify,
    pub rollout: Notify,
    /// Set by the rollout task when the registry has lost the target.
    pub lost_image: AtomicBool,
}

impl Wakeups {
    pub fn of(&self, pool: &str) -> Arc<PoolWakeups> {
        Arc::clone(lock(&self.pools).entry(pool.to_owned()).or_default())
    }

    pub fn both_tasks(&self, pool: &str) {
        let wakeups = self.of(pool);

        wakeups.image.notify_one();
        wakeups.rollout.notify_one();
    }

    pub fn all_image_tasks(&self) {
        for pool in lock(&self.pools).values() {
            pool.image.notify_one();
        }
    }

    pub fn all_tasks(&self) {
        for pool in lock(&self.pools).values() {
            pool.image.notify_one();
            pool.rollout.notify_one();
        }
        self.unmanaged.notify_one();
    }
}
