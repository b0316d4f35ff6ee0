//! What a person has to put right in a pool, and the conditions that show it.

use crate::api::condition::Condition;
use crate::api::describe;
use crate::api::fault::{Fault, FaultReason};
use crate::api::pool;
use crate::plan::disruption::Rules;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::pool::steering;
use crate::plan::pool::step::PoolPlan;
use crate::plan::rollout;

/// The conditions that a fault can set, in the order in which `Degraded` prefers them.
pub const FAULT_CONDITIONS: [&str; 4] = [
    pool::RENDER_DEGRADED,
    pool::IMAGE_BUILD_DEGRADED,
    pool::REVISION_DEGRADED,
    pool::NODE_DEGRADED,
];

/// In the order of [`FAULT_CONDITIONS`].
pub fn all(facts: &PoolFacts, plan: &PoolPlan, of_nodes: Option<Fault>) -> Vec<Fault> {
    let mut faults = of_pool(facts, plan);
    faults.extend(of_nodes);

    faults.sort_by_key(|fault| {
        FAULT_CONDITIONS
            .iter()
            .position(|kind| *kind == fault.reason.condition())
    });

    faults
}

/// One that holds if there is a fault.
pub fn condition(kind: &str, fault: Option<&Fault>) -> Condition {
    match fault {
        Some(fault) => Condition::new(kind, true, &fault.reason.name(), &fault.message),
        None => Condition::new(kind, false, "AsExpected", ""),
    }
}

fn of_pool(facts: &PoolFacts, plan: &PoolPlan) -> Vec<Fault> {
    let mut faults = Vec::from_iter(plan.fault.clone());
    if !facts.pool().is_layered() {
        return faults;
    }

    let image = &facts.image;
    faults.extend(
        image
            .render_fault
            .as_ref()
            .map(|why| FaultReason::RenderFailed.because(why)),
    );
    faults.extend(invalid_settings(facts).or_else(|| steering::fault(facts)));
    faults.extend(
        image
            .build_fault
            .as_ref()
            .map(|why| FaultReason::BuildFailed.because(why)),
    );
    faults.extend(lost_target(facts));
    faults.extend(facts.history().fault(&facts.name(), facts.steering()));

    faults
}

fn invalid_settings(facts: &PoolFacts) -> Option<Fault> {
    let spec = &facts.layered.spec;
    let max_unavailable = facts.pool().spec.max_unavailable.as_ref();

    let checked = Rules::new(&spec.disruption)
        .and_then(|_| rollout::check(&spec.rollout, max_unavailable, facts.now));
    let message = format!(
        "LayeredPool {}: {}",
        facts.name(),
        describe(&checked.err()?)
    );

    Some(FaultReason::InvalidSettings.because(message))
}

/// While a build runs, it may yet make the next target.
fn lost_target(facts: &PoolFacts) -> Option<Fault> {
    let (image, why) = facts.image.lost.as_ref()?;
    let is_target = facts.history().target()?.image() == image;

    (is_target && facts.image.wait.is_none()).then(|| FaultReason::ImageMissing.because(why))
}
