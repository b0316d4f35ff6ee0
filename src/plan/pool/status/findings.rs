//! What a pass found and did → the waits, faults and warnings that both statuses are made from.

use super::faults::{self, FAULT_CONDITIONS};
use super::nodes::{self, NodeSummary};
use crate::api::condition::Condition;
use crate::api::error::StepError;
use crate::api::fault::Fault;
use crate::api::layered_pool::LayeredPoolStatus;
use crate::api::pool;
use crate::api::wait::Wait;
use crate::plan::image_task::ImageState;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::pool::steering;
use crate::plan::pool::step::PoolPlan;
use crate::plan::{handover, release};

pub struct Findings<'a> {
    pub facts: &'a PoolFacts,
    pub is_on_hold: bool,
    pub nodes: NodeSummary,
    /// What the nodes wait for, or the pass.
    pub rollout_wait: Option<Wait>,
    /// That, unless the image comes first.
    pub wait: Option<Wait>,
    /// In the order of [`FAULT_CONDITIONS`].
    pub faults: Vec<Fault>,
    pub warnings: Vec<String>,
}

impl<'a> Findings<'a> {
    pub fn new(facts: &'a PoolFacts, plan: &PoolPlan) -> Self {
        let nodes = nodes::summarise(facts, plan);

        let rollout_wait = rollout_wait(facts, plan, &nodes);
        let faults = faults::all(facts, plan, nodes.fault.clone());

        let warnings = [
            &facts.membership_warnings[..],
            facts.objects.name_problem.as_slice(),
            &facts.image.warnings,
            facts.image.upkeep_warning.as_slice(),
            off_release(facts).as_slice(),
            &steering::warnings(facts),
            &nodes.warnings,
        ]
        .concat();

        Self {
            facts,
            is_on_hold: plan.is_on_hold,
            wait: image_wait(facts, plan).or(rollout_wait.clone()),
            rollout_wait,
            nodes,
            faults,
            warnings,
        }
    }

    /// Just after a start the image task has said nothing, and what the last controller wrote
    /// stands.
    pub fn is_too_early(&self, plan: &PoolPlan, old: &LayeredPoolStatus) -> bool {
        let has_news = self.rollout_wait.is_some() || plan.fault.is_some();
        let is_silent = *self.facts.image == ImageState::default();

        is_silent && !has_news && self.facts.pool().is_layered() && !old.conditions.is_empty()
    }

    /// The `Degraded` family and the warnings, which both objects carry.
    pub fn shared_conditions(&self) -> Vec<Condition> {
        let of_kind = |kind: &str| {
            let fault = self
                .faults
                .iter()
                .find(|fault| fault.reason.condition() == kind);
            faults::condition(kind, fault)
        };

        let mut conditions = Vec::from(FAULT_CONDITIONS.map(of_kind));
        conditions.push(faults::condition(pool::DEGRADED, self.faults.first()));
        conditions.push(match self.warnings.join("\n").as_str() {
            "" => faults::condition(pool::CONFIG_WARNINGS, None),
            warnings => Condition::new(pool::CONFIG_WARNINGS, true, "Warnings", warnings),
        });

        conditions
    }
}

pub fn off_release(facts: &PoolFacts) -> Option<String> {
    let has_override = facts
        .mco
        .existing
        .as_deref()
        .is_some_and(handover::is_override);
    if facts.mode.updater != NodeUpdater::Mco || !has_override {
        return None;
    }

    let base = facts.history().target()?.spec.product.base.as_ref();
    release::mismatch(facts.pool(), &facts.mco.pools, &facts.mode.release, base)
}

/// A pass that failed has not seen that all is well. A conflict is too short to mention, unless
/// nothing else would be said.
fn rollout_wait(facts: &PoolFacts, plan: &PoolPlan, nodes: &NodeSummary) -> Option<Wait> {
    let errors = || facts.errors().map(|(_, error)| error);
    let retrying = |error: &StepError| Wait::Retrying(error.message.clone());
    let lasting = errors().find(|error| !error.kind.is_passing());

    let waits = [
        lasting.map(retrying),
        plan.wait.clone(),
        nodes.wait.clone(),
        errors().next().map(retrying),
    ];
    waits.into_iter().flatten().next()
}

fn image_wait(facts: &PoolFacts, plan: &PoolPlan) -> Option<Wait> {
    let is_making_images = facts.pool().is_layered() && facts.mode.updater.image_mode().is_some();
    if !is_making_images || facts.objects.obstacle().is_some() {
        return None;
    }

    let is_first =
        facts.history().target().is_none() && facts.image.observed.is_none() && !plan.is_on_hold;
    facts
        .image
        .wait
        .clone()
        .or(is_first.then_some(Wait::FirstImage))
}
