//! The steps of a pool whose nodes are the Machine Config Operator's.
//!
//! laminate then writes one MachineConfig, which `plan::handover` makes, and touches no node.

use kube::ResourceExt;

use super::facts::PoolFacts;
use super::step::{PoolPlan, PoolStep};
use super::{Decision, edits, first};
use crate::api::fault::FaultReason;
use crate::api::names;
use crate::api::wait::Wait;
use crate::plan::handover::{self, OverrideEdit};
use crate::plan::history::outcome::{self, Progress};
use crate::plan::mode::NodeUpdater;

pub fn hand_over(facts: &PoolFacts) -> Decision {
    let Some(target) = facts.history().target() else {
        return Ok(PoolPlan::default());
    };
    let pool = facts.pool();
    let mco = &facts.mco;
    let mut plan = PoolPlan::default();

    let wanted = handover::machine_config(pool, target.image(), &mco.pools, &mco.configs);
    match wanted.and_then(|wanted| handover::edit(wanted, mco.existing.as_deref())) {
        Ok(edit) => first(facts, edit.map(PoolStep::EditOverride))?,
        Err(why) => plan.fault = Some(FaultReason::Refused.because(why)),
    }

    let has_arrived = handover::has_arrived(pool, target.image(), &mco.configs);
    if !has_arrived {
        plan.wait = Some(Wait::Mco {
            machine_config: handover::name(&pool.name_any()),
        });
    }

    // The MCO's pool counts as one node.
    let progress = Progress {
        done: usize::from(has_arrived),
        total: 1,
        is_complete: has_arrived,
        ..Progress::default()
    };
    plan.outcomes
        .extend(outcome::of_target(target, progress, None, facts.now));

    Ok(plan)
}

/// Without the label the override stays, since removing it would reboot the pool. A restore asks
/// for just that, and is marked as done only where it is.
pub fn leave(facts: &PoolFacts) -> Decision {
    let pool = facts.pool();
    if !pool.wants_restore() {
        first(facts, edits::let_go(pool, &[]))?;
        return Ok(PoolPlan::default());
    }

    let has_override = facts
        .mco
        .existing
        .as_deref()
        .is_some_and(handover::is_override);
    let are_nodes_the_daemons = facts.nodes.iter().any(|node| node.is_marked()) && !has_override;
    if facts.mode.updater != NodeUpdater::Mco || are_nodes_the_daemons {
        let why = format!(
            "the nodes cannot be restored now, as {}; to leave them as they are, run `laminate \
             disable {}`",
            facts.mode.why,
            facts.name()
        );
        return Ok(PoolPlan::waiting(Wait::Restore(why)));
    }

    if has_override {
        first(facts, Some(PoolStep::EditOverride(OverrideEdit::Delete)))?;
    } else {
        first(facts, edits::let_go(pool, &[names::RESTORE]))?;
    }

    Ok(PoolPlan::default())
}
