//! Joins a pool's facts to `plan::after` and `plan::probe`, and names the settings of a rollout
//! that cannot be honoured.

use kube::ResourceExt;

use super::facts::PoolFacts;
use crate::api::fault::{Fault, FaultReason};
use crate::api::revision::{Outcome, PoolRevision};
use crate::api::{names, some_of};
use crate::plan::after::standing::Judge;
use crate::plan::after::{self, Clearance, queue};
use crate::plan::content::route::Route;
use crate::plan::history::entry::Entry;
use crate::plan::mode::NodeUpdater;
use crate::plan::probe::answers::Asking;
use crate::plan::probe::trial;

/// The entry that the history lacks, if any.
pub fn next_entry(facts: &PoolFacts) -> Option<Entry> {
    match judge(facts) {
        Some(judge) => queue::next_entry(&judge, facts.newest(), facts.steering()),
        None => facts.history().next(facts.newest(), facts.steering()),
    }
}

/// A node that joins a pool whose rollout has ended waits for no other pool.
pub fn clearance(
    facts: &PoolFacts,
    target: &PoolRevision,
    routes: &[Route<'_>],
    asking: &mut Asking,
) -> Clearance {
    let has_passed = target.outcome() == Outcome::Succeeded && target.status_or_default().proven;
    let is_exempt = has_passed || target.spec.trigger.is_going_back();
    let Some(judge) = judge(facts).filter(|_| !is_exempt) else {
        return Clearance::default();
    };

    let has_begun = facts.nodes.iter().zip(routes).any(|(node, route)| {
        let forward = &route.forward;
        route.is_affected && forward.is_known() && node.has_set_out_for(&forward.goal)
    });

    after::clearance(&judge, target, has_begun, asking)
}

/// Whether a later edit waits behind the target.
pub fn has_queue(facts: &PoolFacts) -> bool {
    let is_queueing = judge(facts).is_some() && facts.steering().pin.is_none();

    is_queueing && !facts.history().queued().is_empty()
}

/// Whether `laminate rollback --now` has pinned the pool.
pub fn is_hurried(facts: &PoolFacts, target: &PoolRevision) -> bool {
    let hurried = facts.layered.annotations().get(names::ROLLBACK_NOW);
    let hurried = hurried.and_then(|pin| pin.parse().ok());

    target.spec.trigger.is_going_back() && hurried.is_some() && hurried == facts.steering().pin
}

/// A gate or check that can never be answered as it is written.
pub fn fault(facts: &PoolFacts) -> Option<Fault> {
    let failures = trial::failures(&facts.layered.spec.rollout, &facts.answers);
    let mistake = failures.iter().find(|failure| failure.is_mistake)?;

    Some(FaultReason::InvalidSettings.because(mistake.message(&facts.name())))
}

pub fn warnings(facts: &PoolFacts) -> Vec<String> {
    if !facts.pool().is_layered() {
        return Vec::new();
    }
    if facts.mode.updater == NodeUpdater::Mco {
        return not_honoured(facts);
    }

    let mut failures = trial::failures(&facts.layered.spec.rollout, &facts.answers);
    failures.retain(|failure| !failure.is_mistake);
    let silent = failures
        .iter()
        .map(|failure| failure.message(&facts.name()));

    // At rest nothing waits, so the status would not name it until the next edit.
    let obstacle = judge(facts).and_then(|judge| {
        let why = judge.earlier_pool().err()?;
        Some(format!(
            "LayeredPool {}: spec.rollout.after: no edit gets past pool {}: {why}",
            facts.name(),
            judge.after.pool
        ))
    });

    silent.chain(obstacle).chain(facts.jobs.warning()).collect()
}

/// Beside an MCO, a MachineConfig goes straight to the nodes, and the MCO chooses which and when.
fn not_honoured(facts: &PoolFacts) -> Vec<String> {
    const WHY: &str = "since the MCO moves the nodes; pause the pool to hold them";

    let spec = &facts.layered.spec.rollout;
    let settings = [
        ("after", spec.after.is_some()),
        ("order", !spec.order.is_empty()),
        ("gates", !spec.gates.is_empty()),
        ("checks", !spec.checks.is_empty()),
        ("canary", spec.canary.is_some()),
        ("windows", !spec.windows.is_empty()),
    ];

    let mut warnings = Vec::new();
    for (field, _) in settings.iter().filter(|(_, is_set)| *is_set) {
        warnings.push(format!(
            "LayeredPool {}: spec.rollout.{field} has no effect, {WHY}",
            facts.name()
        ));
    }

    let held = facts.nodes.iter().filter(|node| node.hold.is_some());
    let held: Vec<&String> = held.map(|node| &node.name).collect();
    if !held.is_empty() {
        warnings.push(format!(
            "Node {}: {} has no effect, {WHY}",
            some_of(&held, 3),
            names::HOLD
        ));
    }

    warnings
}

fn judge(facts: &PoolFacts) -> Option<Judge<'_>> {
    if facts.mode.updater != NodeUpdater::Daemon {
        return None;
    }

    let latest_built = facts.history().latest_built();
    let newest = facts.newest().map(|newest| newest.product);

    Some(Judge {
        after: facts.layered.spec.rollout.after.as_ref()?,
        earlier: facts.earlier.as_ref()?,
        history: facts.history(),
        newest: newest.or(latest_built.map(|built| &built.spec.product)),
        is_newest_current: facts.is_image_current(),
        now: facts.now,
    })
}
