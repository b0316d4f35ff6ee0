//! One pool's objects, image and nodes → the controller's next step.
//!
//! A pass asks [`next`], takes the step, observes again, and so on until it gets a plan. The order
//! of the code is the order of the writes: the settings, the history, the pool's finalizer, and
//! only then the nodes. A step that fails is not tried again in that pass, and holds up only what
//! depends on it. So every pass ends with a plan, and `status` always has something to say.

mod by_daemon;
mod by_mco;
mod checkpoint;
mod edits;
pub mod facts;
pub mod name;
pub mod objects;
mod routes;
pub mod status;
mod steering;
pub mod step;
#[cfg(test)]
mod tests;

use self::facts::{PoolFacts, StepKind};
use self::step::{Next, PoolPlan, PoolStep};
use super::history::outcome;
use super::mode::NodeUpdater;
use super::rollout;
use crate::api::fault::{Fault, FaultReason};
use crate::api::revision::PoolRevision;
use crate::api::wait::Wait;

/// A plan, or the step that must come first. That is no error: `Err` only lets `?` return it.
type Decision<T = PoolPlan> = Result<T, PoolStep>;

pub fn next(facts: &PoolFacts) -> Next {
    match decide(facts) {
        Ok(plan) => Next::Finish(Box::new(plan)),
        Err(step) => Next::Step(step),
    }
}

/// The nodes to keep draining once the plan is written. `is_cordoned` tells how that went.
pub fn drains<'a>(
    facts: &'a PoolFacts,
    plan: &PoolPlan,
    is_cordoned: impl Fn(&str) -> bool,
) -> Vec<&'a str> {
    let planned = facts.nodes.iter().zip(plan.nodes.iter().flatten());

    // A drain that has finished stands until the permission that follows it is seen on the Node.
    let in_drain = planned.filter(|(node, plan)| {
        plan.evict || (plan.cordon().is_some() && !node.written().is_drained)
    });

    in_drain
        .map(|(node, _)| node.name.as_str())
        .filter(|name| is_cordoned(name))
        .collect()
}

fn decide(facts: &PoolFacts) -> Decision {
    first(facts, edits::create_settings(facts))?;

    if let Some(fault) = facts.objects.obstacle() {
        return Ok(hold(facts, Some(fault)));
    }

    let is_layered = facts.pool().is_layered();
    match facts.mode.updater {
        NodeUpdater::Undecided => Ok(PoolPlan::waiting(Wait::Undecided(facts.mode.why.clone()))),
        NodeUpdater::Daemon if !is_layered => by_daemon::leave(facts),
        NodeUpdater::Mco | NodeUpdater::Nobody if !is_layered => by_mco::leave(facts),
        NodeUpdater::Nobody => {
            let fault = Some(FaultReason::Refused.because(&facts.mode.why));
            Ok(PoolPlan {
                fault,
                ..PoolPlan::default()
            })
        }
        NodeUpdater::Daemon | NodeUpdater::Mco => follow_history(facts),
    }
}

fn follow_history(facts: &PoolFacts) -> Decision {
    if facts.objects.settings.is_none() {
        return Ok(hold(facts, None));
    }

    // The image that stands in for a failed build says nothing of the inputs.
    let is_of_inputs = facts.is_image_current() && facts.image.build_fault.is_none();
    let newest = facts.newest().filter(|_| is_of_inputs);
    let newest = newest.map(|newest| newest.product);
    if facts.mode.updater == NodeUpdater::Daemon
        && let Some(doubt) = checkpoint::check_inputs(facts.pool(), facts.history(), newest)
    {
        return Ok(hold_in_doubt(facts, doubt));
    }

    if let Some(entry) = steering::next_entry(facts) {
        first(facts, Some(PoolStep::AddRevision(Box::new(entry))))?;
        return Ok(hold_for_history(facts));
    }
    for step in edits::update_sources(facts) {
        first(facts, Some(step))?;
    }

    if let Some(doubt) = doubt_about_target(facts) {
        return Ok(hold_in_doubt(facts, doubt));
    }

    let mut plan = match facts.mode.updater {
        NodeUpdater::Daemon => by_daemon::roll_out(facts)?,
        _ => by_mco::hand_over(facts)?,
    };
    plan.outcomes
        .extend(outcome::of_others(facts.history(), facts.now));

    Ok(plan)
}

/// Puts the step before all else, unless this pass has tried it.
fn first(facts: &PoolFacts, step: Option<PoolStep>) -> Decision<()> {
    match step {
        Some(step) if !facts.has_tried(step.kind()) => Err(step),
        _ => Ok(()),
    }
}

/// Turns under way end, and none begins.
fn hold(facts: &PoolFacts, fault: Option<Fault>) -> PoolPlan {
    let mut plan = PoolPlan {
        fault,
        is_on_hold: true,
        ..PoolPlan::default()
    };

    if facts.mode.updater == NodeUpdater::Daemon {
        plan.nodes = Some(rollout::hold(&facts.views()).nodes);
    }
    plan
}

/// Until the image task has come to rest, it may yet bring a target that needs nobody's help.
fn hold_in_doubt(facts: &PoolFacts, doubt: Fault) -> PoolPlan {
    if facts.is_image_current() {
        return hold(facts, Some(doubt));
    }

    PoolPlan {
        wait: Some(Wait::Publishing),
        ..hold(facts, None)
    }
}

/// The history lacks an entry, and so its target is out of date.
fn hold_for_history(facts: &PoolFacts) -> PoolPlan {
    let failure = facts
        .errors()
        .find(|(kind, _)| matches!(kind, StepKind::AddRevision(_)));

    match failure {
        Some((_, error)) if error.kind.is_passing() => hold(facts, None),
        Some((_, error)) => hold(
            facts,
            Some(FaultReason::RevisionNotRecorded.because(&error.message)),
        ),
        // Another edit came during this pass.
        None => PoolPlan {
            wait: Some(Wait::Publishing),
            wake_at: Some(facts.now),
            ..hold(facts, None)
        },
    }
}

/// Why the last entry of the history is not what nodes should be given.
fn doubt_about_target(facts: &PoolFacts) -> Option<Fault> {
    let pool = facts.name();
    let target = facts.history().target();

    let remembered = facts
        .layered
        .status
        .as_ref()
        .and_then(|status| status.revision);

    // With the pinned revision or the newest image to go by, the history has been put right
    // already.
    let is_unchecked = match facts.steering().pin {
        Some(pin) => facts.history().get(&pool, pin).is_err(),
        None => facts.newest().is_none(),
    };
    if is_unchecked && remembered > target.map(PoolRevision::number) {
        return Some(FaultReason::RevisionMissing.because(format!(
            "PoolRevision {}, the pool's target, is missing; restore it, correct the pool's \
             inputs, or run `laminate rollback {pool} --to N`",
            PoolRevision::name_for(&pool, remembered?)
        )));
    }

    let target = target?;
    if target.suits(facts.mode.updater.image_mode()?) {
        return None;
    }

    Some(FaultReason::WrongMode.because(format!(
        "revision {} was not made for mode {}, which the pool is in now; correct the pool's \
         inputs, or run `laminate resume {pool}` if it is pinned",
        target.number(),
        facts.mode.updater.mode()
    )))
}
