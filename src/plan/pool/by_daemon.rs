//! The steps of a pool whose nodes laminate's daemon changes.
//!
//! This joins the history to `plan::rollout`, which decides for the nodes themselves.

use std::time::Duration;

use super::facts::{PoolFacts, StepKind};
use super::step::{PoolPlan, PoolStep};
use super::{Decision, edits, first, hold};
use crate::api::layered_pool::{IN_PROGRESS, READY};
use crate::api::node::{Goal, Order, PROTOCOL_VERSION};
use crate::api::reference::ImageRef;
use crate::api::revision::{Outcome, PoolRevision};
use crate::api::wait::Wait;
use crate::api::{condition, names, time_between};
use crate::plan::handover;
use crate::plan::history::outcome::{self, Progress};
use crate::plan::rollout::facts::{RolloutFacts, Target};
use crate::plan::rollout::{self, Plan};

/// How long the registry's word that it has the target is believed, while nodes still need it.
pub const LOOKUP_LIFE: Duration = Duration::from_secs(3);

pub fn roll_out(facts: &PoolFacts) -> Decision {
    withdraw_override(facts)?;

    // The finalizer goes on before any node is marked.
    first(facts, edits::show_target(facts))?;
    if !facts.pool().has_finalizer() {
        return Ok(hold(facts, None));
    }

    let Some(revision) = facts.history().target() else {
        return Ok(PoolPlan::default());
    };
    let order = order(facts);
    let plan = rollout::decide(
        &rollout_facts(facts, &order),
        &target(facts, revision),
        &facts.views(),
    );

    let status = outcome::of_target(
        revision,
        progress(&plan),
        facts.steering().resume,
        facts.now,
    );
    let (failed, other): (Vec<_>, Vec<_>) = status
        .into_iter()
        .partition(|edit| edit.status.outcome == Outcome::Failed);
    let failed = failed.into_iter().next().map(Box::new);
    first(facts, failed.map(PoolStep::FailRevision))?;

    if needs_lookup(facts, revision.image(), &plan) {
        first(
            facts,
            Some(PoolStep::LookForImage(revision.image().clone())),
        )?;
    }

    Ok(PoolPlan {
        outcomes: other,
        ..for_nodes(plan, order)
    })
}

/// Restores the nodes if that was asked for, releases them, and then lets the pool go.
pub fn leave(facts: &PoolFacts) -> Decision {
    withdraw_override(facts)?;

    let pool = facts.pool();
    let order = order(facts);
    let rollout_facts = rollout_facts(facts, &order);
    let plan = if pool.wants_restore() {
        rollout::decide(&rollout_facts, &Target::original(), &facts.views())
    } else {
        rollout::release(&rollout_facts, &facts.views())
    };

    let is_held = pool.has_finalizer() || pool.wants_restore();
    let are_nodes_free = facts.nodes.iter().all(|node| !node.is_marked());
    if is_held && are_nodes_free && has_last_status(facts) {
        first(facts, Some(edits::clear_conditions(facts)))?;

        if facts.errors().next().is_none() {
            let annotations = [
                names::NEWEST_IMAGE,
                names::NEWEST_IMAGE_CONFIG,
                names::RESTORE,
                names::CHECKPOINT,
            ];
            first(facts, edits::let_go(pool, &annotations))?;
        }
    }

    Ok(for_nodes(plan, order))
}

/// The pool's tasks end with its finalizer, so the LayeredPool must have had its last word by then.
fn has_last_status(facts: &PoolFacts) -> bool {
    let Some(status) = &facts.layered.status else {
        return true;
    };

    let is_stale = |kind: &str| condition::holding(&status.conditions, kind).is_some();
    !is_stale(IN_PROGRESS) && !is_stale(READY)
}

fn withdraw_override(facts: &PoolFacts) -> Decision<()> {
    let edit = handover::withdraw(facts.mco.existing.as_deref());

    first(facts, edit.map(PoolStep::EditOverride))
}

fn order(facts: &PoolFacts) -> Order {
    Order {
        version: PROTOCOL_VERSION,
        pool: facts.name(),
        settings: facts.layered.spec.node_settings().fingerprint(),
        retry: facts.history().retry_token(facts.steering()),
        ..Order::default()
    }
}

fn rollout_facts<'a>(facts: &'a PoolFacts, order: &'a Order) -> RolloutFacts<'a> {
    RolloutFacts {
        spec: &facts.layered.spec.rollout,
        is_paused: facts.pool().spec.paused,
        max_unavailable: facts.pool().spec.max_unavailable.as_ref(),
        order,
        own_node: facts.own_node.as_deref(),
        other_control_plane: &facts.other_control_plane,
        drains: &facts.drains,
        now: facts.now,
    }
}

fn target(facts: &PoolFacts, revision: &PoolRevision) -> Target {
    let status = revision.status_or_default();
    let image = revision.image();

    let barred = match status.outcome {
        Outcome::Failed => Some(Wait::RevisionFailed),
        _ if facts.is_lost(image) => Some(Wait::ImageMissing(image.clone())),
        _ => None,
    };

    Target {
        goal: Goal::Image(image.clone()),
        has_secrets: revision.spec.product.secrets.is_some(),
        is_proven: status.proven,
        is_return: facts.history().is_return(revision),
        can_fail: outcome::is_open(revision, facts.nodes.len()),
        soak: outcome::soak(&status),
        barred,
    }
}

fn progress(plan: &Plan) -> Progress {
    Progress {
        done: plan.nodes.iter().filter(|node| node.is_done).count(),
        total: plan.nodes.len(),
        is_complete: plan.wait.is_none(),
        failure: plan.failure.clone(),
        soak: plan.soak.clone(),
    }
}

/// No node is cordoned for an image that the next could not download.
fn needs_lookup(facts: &PoolFacts, image: &ImageRef, plan: &Plan) -> bool {
    if plan.nodes.iter().all(|node| node.is_done) || facts.has_tried(StepKind::LookForImage) {
        return false;
    }

    let mut planned = facts.nodes.iter().zip(&plan.nodes);
    let places_cordon = planned.any(|(node, plan)| plan.evict && node.cordon.is_none());

    let is_known = facts.image_lookup.as_ref().is_some_and(|lookup| {
        let is_recent = time_between(lookup.at, facts.now) < LOOKUP_LIFE;
        lookup.image == *image && !lookup.is_lost && is_recent
    });

    places_cordon || !is_known
}

fn for_nodes(plan: Plan, order: Order) -> PoolPlan {
    PoolPlan {
        nodes: Some(plan.nodes),
        order: Some(order),
        wait: plan.wait,
        wake_at: plan.wake_at,
        ..PoolPlan::default()
    }
}
