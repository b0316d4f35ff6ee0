//! The steps of a pool whose nodes laminate's daemon changes.
//!
//! This joins the history to `plan::rollout`, which decides for the nodes themselves.

use std::time::Duration;

use jiff::Timestamp;

use super::facts::{PoolFacts, Purpose, StepKind};
use super::step::{PoolPlan, PoolStep};
use super::{Decision, edits, first, hold, routes, steering};
use crate::api::disruption::Disruption;
use crate::api::layered_pool::{IN_PROGRESS, READY};
use crate::api::node::{Goal, Order, PROTOCOL_VERSION};
use crate::api::reference::ImageRef;
use crate::api::revision::{EarlierTrial, Outcome, PoolRevision};
use crate::api::wait::Wait;
use crate::api::{condition, names, time_between};
use crate::plan::content::route::{self, Route, Stop, Stops};
use crate::plan::handover;
use crate::plan::history::outcome::{self, Progress};
use crate::plan::probe::answers::Asking;
use crate::plan::probe::jobs::JobEdit;
use crate::plan::probe::{Question, trial};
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

    let next_trial = try_probes(facts)?;
    let Some(revision) = facts.history().target() else {
        return Ok(PoolPlan {
            wake_at: next_trial,
            ..PoolPlan::default()
        });
    };

    let Some(stops) = routes::stops(facts, revision)? else {
        return Ok(hold(facts, None));
    };
    let nodes = facts.views();
    let routes = route::all(&stops, &facts.content.variants, &nodes);

    let mut asking = Asking::new(&facts.answers, facts.now);
    let clearance = steering::clearance(facts, revision, &routes, &mut asking);
    let (questions, next_look) = asking.finish();
    ask(facts, Purpose::Earlier, questions)?;

    let order = order(facts);
    let mut plan = rollout::decide(
        &rollout_facts(facts, &order),
        &target(facts, revision, clearance.wait),
        &nodes,
        &routes,
    );
    let next_batch = make_variants(facts, &mut plan)?;
    ask(facts, Purpose::Turns, std::mem::take(&mut plan.questions))?;

    let status = outcome::of_target(
        revision,
        progress(&plan, &routes, clearance.trial),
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

    let times = [plan.wake_at, next_trial, next_look, next_batch];
    plan.wake_at = times.into_iter().flatten().min();
    if steering::has_queue(facts) {
        plan.wait.get_or_insert(Wait::LaterEdit);
    }

    Ok(PoolPlan {
        outcomes: other,
        ..for_nodes(facts, plan, order)
    })
}

/// Restores the nodes if that was asked for, releases them, and then lets the pool go.
pub fn leave(facts: &PoolFacts) -> Decision {
    withdraw_override(facts)?;

    let pool = facts.pool();
    let order = order(facts);
    let rollout_facts = rollout_facts(facts, &order);
    let mut plan = if pool.wants_restore() {
        let original = Stops::only(Stop {
            goal: Goal::Original,
            revision: None,
            shares: None,
        });
        let nodes = facts.views();
        let routes = route::all(&original, &facts.content.variants, &nodes);

        rollout::decide(&rollout_facts, &Target::original(), &nodes, &routes)
    } else {
        rollout::release(&rollout_facts, &facts.views())
    };
    ask(facts, Purpose::Turns, std::mem::take(&mut plan.questions))?;

    // The pool's tasks end with its finalizer, and nobody would start those Jobs then.
    let indebted = facts.jobs.indebted();
    if let Some(job) = indebted {
        let job = job.name.clone();
        plan.wait.get_or_insert(Wait::Undoing { job });
    }

    let is_held = pool.has_finalizer() || pool.wants_restore();
    let are_nodes_free = facts.nodes.iter().all(|node| !node.is_marked());
    if is_held && are_nodes_free && indebted.is_none() && has_last_status(facts) {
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

    Ok(for_nodes(facts, plan, order))
}

/// Returns when to go on, if one batch was not enough. After an error, the pass's back-off says when.
fn make_variants(facts: &PoolFacts, plan: &mut Plan) -> Decision<Option<Timestamp>> {
    let orders = std::mem::take(&mut plan.variants);
    if orders.is_empty() {
        return Ok(None);
    }

    first(facts, Some(PoolStep::MakeVariants(orders)))?;
    Ok(facts.errors().next().is_none().then_some(facts.now))
}

/// Returns when the next trial is due.
fn try_probes(facts: &PoolFacts) -> Decision<Option<Timestamp>> {
    let is_going_back = facts.history().target().is_some_and(|target| {
        target.spec.trigger.is_going_back() && target.outcome() == Outcome::RollingOut
    });

    let mut asking = Asking::new(&facts.answers, facts.now);
    let spec = &facts.layered.spec.rollout;
    trial::keep_up(spec, is_going_back, &facts.answers, &mut asking);

    let (questions, due) = asking.finish();
    ask(facts, Purpose::Trial, questions)?;
    Ok(due)
}

/// What is left to ask after that waits for the next pass.
fn ask(facts: &PoolFacts, purpose: Purpose, questions: Vec<Question>) -> Decision<()> {
    let step = (!questions.is_empty()).then_some(PoolStep::Ask(purpose, questions));

    first(facts, step)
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
        answers: &facts.answers,
        jobs: &facts.jobs,
        now: facts.now,
    }
}

fn target(facts: &PoolFacts, revision: &PoolRevision, after: Option<Wait>) -> Target {
    let status = revision.status_or_default();
    let image = revision.image();

    let barred = match status.outcome {
        Outcome::Failed => Some(Wait::RevisionFailed),
        _ if facts.is_lost(image) => Some(Wait::ImageMissing(image.clone())),
        _ => None,
    };

    Target {
        goal: Goal::Image(image.clone()),
        drains: revision.spec.disruption.needs_drain(),
        // A daemon must first answer that it knows globs.
        is_live: revision.spec.disruption == Disruption::Live
            && !facts.layered.spec.disruption.has_globs(),
        is_going_back: revision.spec.trigger.is_going_back(),
        is_hurried: steering::is_hurried(facts, revision),
        has_secrets: revision.spec.product.secrets.is_some(),
        is_proven: status.proven,
        is_return: facts.history().is_return(revision),
        can_fail: outcome::is_open(revision, facts.nodes.len()),
        soak: outcome::soak(&status),
        barred,
        after,
    }
}

/// Only the nodes that the revision changes can speak for it.
fn progress(plan: &Plan, routes: &[Route<'_>], earlier: Option<EarlierTrial>) -> Progress {
    let both = plan.nodes.iter().zip(routes);
    let affected = both.filter(|(_, route)| route.is_affected);

    Progress {
        done: affected.clone().filter(|(node, _)| node.is_done).count(),
        total: affected.count(),
        is_complete: plan.wait.is_none(),
        failure: plan.failure.clone(),
        soak: plan.soak.clone(),
        lacks_only_held: plan.lacks_only_held,
        earlier,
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

fn for_nodes(facts: &PoolFacts, plan: Plan, order: Order) -> PoolPlan {
    let starts = plan.jobs.into_iter().map(JobEdit::Start);

    PoolPlan {
        jobs: starts
            .chain(facts.jobs.upkeep(&facts.layered.spec.rollout))
            .collect(),
        nodes: Some(plan.nodes),
        order: Some(order),
        wait: plan.wait,
        wake_at: plan.wake_at,
        ..PoolPlan::default()
    }
}
