//! What a pass found and did → the status of the LayeredPool and of the MachineConfigPool.
//!
//! Every condition, and every event about one, is made here and nowhere else. So no error of either
//! task can end in the log alone.

mod nodes;
mod waits;

use std::time::Duration;

use self::nodes::NodeSummary;
use super::edits::{self, NOT_LAYERED, NOT_MANAGED};
use super::facts::PoolFacts;
use super::steering;
use super::step::PoolPlan;
use crate::api::condition::{self, Condition};
use crate::api::event::Event;
use crate::api::fault::{Fault, FaultReason};
use crate::api::layered_pool::{
    IN_PROGRESS, LayeredPoolStatus, OFF_RELEASE, READY, RECONCILING, STALLED,
};
use crate::api::pool::{self, PoolStatus};
use crate::api::rollout::NodesStatus;
use crate::api::wait::Wait;
use crate::api::{clip, describe, some_of};
use crate::plan::disruption::Rules;
use crate::plan::image_task::ImageState;
use crate::plan::mode::NodeUpdater;
use crate::plan::{handover, inputs, release, rollout};

const LISTED_WARNINGS: usize = 50;
const WARNING_LIMIT: usize = 1000;
/// A status that differs only in counts and wording is written this seldom, for each node.
const PAUSE_PER_NODE: Duration = Duration::from_millis(10);

/// The conditions that a fault can set, in the order in which `Degraded` prefers them.
pub const FAULT_CONDITIONS: [&str; 4] = [
    pool::RENDER_DEGRADED,
    pool::IMAGE_BUILD_DEGRADED,
    pool::REVISION_DEGRADED,
    pool::NODE_DEGRADED,
];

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

/// What both statuses are made from.
struct Findings<'a> {
    facts: &'a PoolFacts,
    is_on_hold: bool,
    nodes: NodeSummary,
    /// What the nodes wait for, or the pass.
    rollout_wait: Option<Wait>,
    /// That, unless the image comes first.
    wait: Option<Wait>,
    /// In the order of [`FAULT_CONDITIONS`].
    faults: Vec<Fault>,
    warnings: Vec<String>,
}

/// `since_written` is how long ago this process last wrote the LayeredPool's status.
pub fn of(facts: &PoolFacts, plan: &PoolPlan, since_written: Option<Duration>) -> Statuses {
    let findings = Findings::new(facts, plan);
    let old = facts.layered.status.clone().unwrap_or_default();

    let mut statuses = Statuses {
        layered: findings.layered_status(&old),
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

    statuses.pool = findings.changed_pool_status();

    if facts.objects.settings.is_none() {
        // There is no status to compare with. An event that repeats is dropped as it is sent.
        let event = |fault: &Fault| Event::warning(&fault.reason.name(), &fault.message);
        statuses.events.extend(plan.fault.as_ref().map(event));
    } else if statuses.layered != old {
        statuses.writes_layered = true;
        statuses.events = findings.events(&old, &statuses.layered);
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

fn faults(facts: &PoolFacts, plan: &PoolPlan) -> Vec<Fault> {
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

fn off_release(facts: &PoolFacts) -> Option<String> {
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

impl<'a> Findings<'a> {
    fn new(facts: &'a PoolFacts, plan: &PoolPlan) -> Self {
        let nodes = nodes::summarise(facts, plan);

        // A pass that failed has not seen that all is well. A conflict is too short to mention,
        // unless nothing else would be said.
        let mut errors = facts.errors().map(|(_, error)| error);
        let retrying = |error: &crate::api::error::StepError| Wait::Retrying(error.message.clone());
        let lasting = facts
            .errors()
            .find(|(_, error)| !error.kind.is_passing())
            .map(|(_, error)| retrying(error));
        let waits = [
            lasting,
            plan.wait.clone(),
            nodes.wait.clone(),
            errors.next().map(retrying),
        ];
        let rollout_wait = waits.into_iter().flatten().next();

        let mut faults = faults(facts, plan);
        faults.extend(nodes.fault.clone());
        faults.sort_by_key(|fault| {
            FAULT_CONDITIONS
                .iter()
                .position(|kind| *kind == fault.reason.condition())
        });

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
    fn is_too_early(&self, plan: &PoolPlan, old: &LayeredPoolStatus) -> bool {
        let has_news = self.rollout_wait.is_some() || plan.fault.is_some();
        let is_silent = *self.facts.image == ImageState::default();

        is_silent && !has_news && self.facts.pool().is_layered() && !old.conditions.is_empty()
    }

    /// The `Degraded` family and the warnings, which both objects carry.
    fn shared_conditions(&self) -> Vec<Condition> {
        let of_fault = |kind: &str, fault: Option<&Fault>| match fault {
            Some(fault) => Condition::new(kind, true, &fault.reason.name(), &fault.message),
            None => Condition::new(kind, false, "AsExpected", ""),
        };
        let of_kind = |kind: &str| {
            of_fault(
                kind,
                self.faults
                    .iter()
                    .find(|fault| fault.reason.condition() == kind),
            )
        };

        let mut conditions = Vec::from(FAULT_CONDITIONS.map(of_kind));
        conditions.push(of_fault(pool::DEGRADED, self.faults.first()));
        conditions.push(match self.warnings.join("\n").as_str() {
            "" => of_fault(pool::CONFIG_WARNINGS, None),
            warnings => Condition::new(pool::CONFIG_WARNINGS, true, "Warnings", warnings),
        });

        conditions
    }

    /// The reason and the message of `InProgress` and `Ready`.
    fn headline(&self) -> (String, String) {
        let pool = self.facts.name();
        let said = |reason: &str, message: String| (reason.to_owned(), message);

        if let Some(wait) = &self.wait {
            return said(wait.reason(), wait.to_string());
        }
        if !self.facts.pool().is_layered() {
            return said(NOT_LAYERED, NOT_MANAGED.to_owned());
        }
        if let Some(fault) = self.faults.first() {
            return said(&fault.reason.name(), fault.message.clone());
        }
        if let Some(pin) = self.facts.layered.spec.pinned_revision {
            let message = format!(
                "pinned to revision {pin}, so edits build but do not roll out; run `laminate \
                 resume {pool}`"
            );
            return said("Pinned", message);
        }
        if let Some(base) = &self.facts.image.waiting_base {
            return said(
                "WaitingForApproval",
                format!("the base {base} waits for `laminate approve {pool}`"),
            );
        }

        let mut message = "every node runs the newest revision".to_owned();
        let target = self.facts.history().target();
        if target.is_some_and(|target| target.spec.product.is_external()) {
            message += ", an image built elsewhere, which no edit of a MachineConfig changes";
        }
        if !self.nodes.unwell.is_empty() {
            message += &format!("; not healthy: {}", some_of(&self.nodes.unwell, 3));
        }
        said("UpToDate", message)
    }

    fn layered_status(&self, old: &LayeredPoolStatus) -> LayeredPoolStatus {
        let facts = self.facts;
        let target = facts.history().target();

        let (reason, message) = self.headline();
        let is_at_rest = self.wait.is_none() && self.faults.is_empty() && !self.is_on_hold;
        let is_ready = is_at_rest && facts.pool().is_layered() && target.is_some();

        let mut conditions = self.shared_conditions();
        conditions.push(Condition::new(
            IN_PROGRESS,
            self.wait.is_some(),
            &reason,
            &message,
        ));
        conditions.push(Condition::new(READY, is_ready, &reason, &message));
        conditions.extend(self.kstatus_conditions(&reason, &message));
        conditions.extend(self.release_condition(old));

        let mut status = LayeredPoolStatus {
            mode: facts.mode.updater.mode().to_owned(),
            mode_reason: facts.mode.why.clone(),
            last_revision: facts.highest_number(),
            base: facts.image.base.clone(),
            waiting_base: facts.image.waiting_base.clone(),
            warnings: self.listed_warnings(),
            nodes: self.nodes.lists.clone(),
            conditions: condition::merge(&old.conditions, conditions, facts.now),
            ..old.clone()
        };

        if !facts.pool().is_layered() && self.wait.is_none() && !self.is_on_hold {
            status.nodes = NodesStatus::default();
        }

        if !self.is_on_hold && facts.mode.updater != NodeUpdater::Undecided {
            status.revision = target.map(|target| target.number());
            status.image = target.map(|target| target.image().clone());
        }

        if let Some(are_well) = self.nodes.are_well {
            let pace = old.nodes.pace.as_ref();
            let revision = status.revision.unwrap_or(0);

            status.nodes.pace = waits::pace(pace, revision, &status.nodes, facts.now);
            status.well_since = are_well.then(|| old.well_since.unwrap_or(facts.now));
        }

        if facts.is_image_current() {
            status.observed_generation = facts.layered.metadata.generation.unwrap_or(0);
            status.observed_inputs =
                inputs::fingerprint(facts.pool(), &facts.layered, &facts.image.configs);
            status
                .observed_build_inputs
                .clone_from(&facts.inputs.builds);
            status
                .observed_node_configs
                .clone_from(&facts.image.node_configs);
        }

        status
    }

    /// A pool that was never beside an MCO does not have it.
    fn release_condition(&self, old: &LayeredPoolStatus) -> Option<Condition> {
        if let Some(why) = off_release(self.facts) {
            return Some(Condition::new(OFF_RELEASE, true, "OtherBase", &why));
        }

        let was_shown = old
            .conditions
            .iter()
            .any(|condition| condition.kind == OFF_RELEASE);
        was_shown.then(|| Condition::new(OFF_RELEASE, false, "AsExpected", ""))
    }

    /// A fault counts even while the pool moves, as in an automatic rollback.
    fn kstatus_conditions(&self, reason: &str, message: &str) -> [Condition; 2] {
        let stalled = match self.faults.first() {
            Some(fault) => Condition::new(STALLED, true, &fault.reason.name(), &fault.message),
            None => Condition::new(STALLED, false, "AsExpected", ""),
        };
        let is_reconciling = self.wait.is_some() && !stalled.holds();

        [
            Condition::new(RECONCILING, is_reconciling, reason, message),
            stalled,
        ]
    }

    fn listed_warnings(&self) -> Vec<String> {
        let listed = self.warnings.iter().take(LISTED_WARNINGS);
        let mut listed: Vec<String> = listed.map(|warning| clip(warning, WARNING_LIMIT)).collect();

        let more = self.warnings.len() - listed.len();
        if more > 0 {
            listed.push(format!("{more} more; `laminate render` lists them"));
        }
        listed
    }

    /// `None` if it stands, or is not laminate's to write.
    fn changed_pool_status(&self) -> Option<PoolStatus> {
        let facts = self.facts;
        let pool = facts.pool();

        let has_business = pool.is_layered() || self.rollout_wait.is_some() || self.is_on_hold;
        if facts.mode.updater != NodeUpdater::Daemon || !has_business {
            return None;
        }

        let counts = &self.nodes.counts;
        let has_arrived = self.rollout_wait.is_none()
            && !self.is_on_hold
            && counts.updated_machine_count == counts.machine_count;
        let arrived = if has_arrived {
            facts.history().target()
        } else {
            None
        };
        let is_updated = arrived.is_some() && self.wait.is_none();

        let (reason, message) = match &self.wait {
            Some(wait) => (wait.reason(), wait.to_string()),
            None if is_updated => ("UpToDate", "every node runs the pool's image".to_owned()),
            None => ("Degraded", String::new()),
        };
        let is_updating = self.wait.is_some() && !pool.spec.paused;

        let mut conditions = self.shared_conditions();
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

    fn events(&self, old: &LayeredPoolStatus, new: &LayeredPoolStatus) -> Vec<Event> {
        let mut events = Vec::new();

        if old.mode != new.mode {
            events.push(Event::normal(
                "ModeChosen",
                format!("mode {}: {}", new.mode, new.mode_reason),
            ));
        }

        for kind in FAULT_CONDITIONS.into_iter().chain([pool::CONFIG_WARNINGS]) {
            let Some(now) = condition::holding(&new.conditions, kind) else {
                continue;
            };
            let before = condition::holding(&old.conditions, kind);

            if before.is_none_or(|before| before.message != now.message) {
                events.push(Event::warning(kind, &now.message));
            }
        }

        let last_reason =
            condition::holding(&old.conditions, IN_PROGRESS).map(|before| before.reason.as_str());
        if let Some(wait) = &self.wait
            && wait.is_news()
            && last_reason != Some(wait.reason())
        {
            events.push(Event::normal(wait.reason(), wait.to_string()));
        }

        events
    }
}
