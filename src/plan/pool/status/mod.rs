//! What a pass found and did → the status of the LayeredPool and of the MachineConfigPool.
//!
//! Every condition, and every event about one, is made here and nowhere else. So no error of either
//! task can end in the log alone.

mod events;
mod faults;
mod findings;
mod layered_pool;
mod machine_config_pool;
mod nodes;
mod waits;

use std::time::Duration;

pub use self::faults::FAULT_CONDITIONS;
use self::findings::Findings;
use super::facts::PoolFacts;
use super::step::PoolPlan;
use crate::api::event::Event;
use crate::api::fault::Fault;
use crate::api::layered_pool::LayeredPoolStatus;
use crate::api::pool::PoolStatus;
use crate::api::rollout::NodesStatus;

/// A status that differs only in counts and wording is written this seldom, for each node.
const PAUSE_PER_NODE: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Statuses {
    /// What the pool's metrics show, whether it is written or not.
    pub layered: LayeredPoolStatus,
    pub drifted_nodes: usize,
    pub writes_layered: bool,
    /// The MachineConfigPool's, if it is to be written.
    pub pool: Option<PoolStatus>,
    /// To send once the statuses are written.
    pub events: Vec<Event>,
    /// When to look again, whatever the watches say.
    pub again_in: Option<Duration>,
}

/// `since_written` is how long ago this process last wrote the LayeredPool's status.
pub fn of(facts: &PoolFacts, plan: &PoolPlan, since_written: Option<Duration>) -> Statuses {
    let findings = Findings::new(facts, plan);
    let old = facts.layered.status.clone().unwrap_or_default();

    let mut statuses = Statuses {
        layered: layered_pool::status(&findings, &old),
        drifted_nodes: findings.nodes.drifted,
        writes_layered: false,
        pool: None,
        events: Vec::new(),
        again_in: findings
            .rollout_wait
            .as_ref()
            .map(|_| super::by_daemon::LOOKUP_LIFE),
    };

    if findings.is_too_early(plan, &old) {
        return statuses;
    }

    let least_pause = PAUSE_PER_NODE * statuses.layered.nodes.total;
    let pause_left = since_written.and_then(|since| least_pause.checked_sub(since));
    if pause_left.is_some() && gist(&statuses.layered) == gist(&old) {
        statuses.again_in = pause_left;
        return statuses;
    }

    statuses.pool = machine_config_pool::changed_status(&findings);

    if facts.objects.settings.is_none() {
        // There is no status to compare with. An event that repeats is dropped as it is sent.
        let event = |fault: &Fault| Event::warning(&fault.reason.name(), &fault.message);
        statuses.events.extend(plan.fault.as_ref().map(event));
    } else if statuses.layered != old {
        statuses.writes_layered = true;
        statuses.events = events::between(&old, &statuses.layered, findings.wait.as_ref());
    }

    statuses
}

/// A status without its counts and wording.
fn gist(status: &LayeredPoolStatus) -> LayeredPoolStatus {
    let mut gist = LayeredPoolStatus {
        nodes: NodesStatus::default(),
        ..status.clone()
    };

    for condition in &mut gist.conditions {
        condition.message.clear();
    }
    gist
}
