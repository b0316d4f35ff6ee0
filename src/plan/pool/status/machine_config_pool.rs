//! The findings → the MachineConfigPool's status.

use super::findings::Findings;
use crate::api::condition::{self, Condition};
use crate::api::pool::{self, PoolStatus};
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::edits;

/// `None` if it stands, or is not laminate's to write.
pub fn changed_status(findings: &Findings<'_>) -> Option<PoolStatus> {
    let facts = findings.facts;
    let pool = facts.pool();

    let has_business = pool.is_layered() || findings.rollout_wait.is_some() || findings.is_on_hold;
    if facts.mode.updater != NodeUpdater::Daemon || !has_business {
        return None;
    }

    let counts = &findings.nodes.counts;
    let has_arrived = findings.rollout_wait.is_none()
        && !findings.is_on_hold
        && counts.updated_machine_count == counts.machine_count;
    let arrived = if has_arrived {
        facts.history().target()
    } else {
        None
    };
    let is_updated = arrived.is_some() && findings.wait.is_none();

    let (reason, message) = match &findings.wait {
        Some(wait) => (wait.reason(), wait.to_string()),
        None if is_updated => ("UpToDate", "every node runs the pool's image".to_owned()),
        None => ("Degraded", String::new()),
    };
    let is_updating = findings.wait.is_some() && !pool.spec.paused;

    let mut conditions = findings.shared_conditions();
    conditions.push(Condition::new(pool::UPDATED, is_updated, reason, &message));
    conditions.push(Condition::new(
        pool::UPDATING,
        is_updating,
        reason,
        &message,
    ));

    let old = pool.status.clone().unwrap_or_default();
    let status = PoolStatus {
        observed_generation: pool.metadata.generation.unwrap_or(0),
        conditions: condition::merge(&old.conditions, conditions, facts.now),
        configuration: arrived.map_or(old.configuration, edits::configuration),
        ..counts.clone()
    };

    (pool.status.as_ref() != Some(&status)).then_some(status)
}
