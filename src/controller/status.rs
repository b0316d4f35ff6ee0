//! What a pass found → the status of the LayeredPool and of the pool.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::context::Context;
use super::pipeline::{Made, Seen};
use super::revisions;
use crate::api::condition::{self, Condition};
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolStatus, READY};
use crate::api::node::State;
use crate::api::pool::{self, Configuration, MachineConfigPool, ObjectName, PoolStatus, no_nodes};
use crate::api::revision::PoolRevision;
use crate::api::rollout::{NodeState, NodesStatus};
use crate::api::{clip, describe, some_of};
use crate::plan::disruption::Rules;
use crate::plan::history::{History, Trouble};
use crate::plan::inputs;
use crate::plan::mode::{ModeChoice, NodeUpdater};
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::{self, Plan};

const LISTED_WARNINGS: usize = 50;
/// A status that differs only in counts and wording is written this seldom, for each node of the pool.
const PAUSE_PER_NODE: Duration = Duration::from_millis(10);

pub struct Summary {
    pub choice: ModeChoice,
    pub nodes: NodesStatus,
    pub waiting: Option<(&'static str, String)>,
    pub wake_at: Option<Timestamp>,
    pub node_fault: Option<String>,
    /// Why laminate will not act on this pool.
    pub refusal: Option<String>,
    name: String,
    is_layered: bool,
    made: Arc<Made>,
    /// The fingerprints of the inputs, if the pipeline has come to rest on them as they are now.
    observed: Option<(String, String)>,
    invalid: Option<String>,
    warnings: Vec<String>,
    counts: PoolStatus,
    drifted: usize,
    /// Nodes that run the target, and are not well.
    unwell: Vec<String>,
    target: Option<PoolRevision>,
    trouble: Option<Trouble>,
    last_revision: u64,
}

pub fn configuration(revision: &PoolRevision) -> Configuration {
    let source = |name: &String| ObjectName {
        api_version: "machineconfiguration.openshift.io/v1".to_owned(),
        kind: "MachineConfig".to_owned(),
        name: name.clone(),
    };
    let sources = revision
        .spec
        .product
        .sources
        .iter()
        .map(|config| source(&config.name));
    Configuration {
        kind: "Image".to_owned(),
        name: revision.image().to_string(),
        source: sources.collect(),
    }
}

impl Summary {
    pub fn new(
        shared: &Context,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        made: &Arc<Made>,
        choice: ModeChoice,
    ) -> Self {
        let (name, spec) = (pool.name_any(), &layered.spec);
        let at_rest = made
            .seen
            .as_ref()
            .filter(|seen| **seen == Seen::now(shared, pool, layered));
        let checked = Rules::new(&spec.disruption).and_then(|_| {
            rollout::check(
                &spec.rollout,
                pool.spec.max_unavailable.as_ref(),
                Timestamp::now(),
            )
        });
        Self {
            observed: at_rest.map(|seen| {
                (
                    inputs::fingerprint(pool, layered, &made.configs),
                    seen.builds.clone(),
                )
            }),
            invalid: checked
                .err()
                .map(|error| format!("LayeredPool {name}: {}", describe(&error))),
            warnings: [shared.members.warnings(&name), made.warnings.clone()].concat(),
            refusal: (choice.updater == NodeUpdater::Nobody).then(|| choice.why.clone()),
            waiting: (choice.updater == NodeUpdater::Undecided)
                .then(|| ("Undecided", choice.why.clone())),
            is_layered: pool.is_layered(),
            made: Arc::clone(made),
            nodes: NodesStatus::new(std::iter::empty()),
            counts: PoolStatus::default(),
            drifted: 0,
            unwell: Vec::new(),
            wake_at: None,
            node_fault: None,
            target: None,
            trouble: None,
            last_revision: 0,
            choice,
            name,
        }
    }

    pub fn is_acting(&self) -> bool {
        matches!(self.choice.updater, NodeUpdater::Daemon | NodeUpdater::Mco)
    }

    pub fn add_history(&mut self, history: &History, layered: &LayeredPool, last_revision: u64) {
        let trouble = history
            .trouble(&self.name, revisions::steering(layered))
            .filter(|_| self.is_layered);
        (self.target, self.trouble, self.last_revision) =
            (history.target().cloned(), trouble, last_revision);
    }

    /// A pass that was cut short has not seen that all is well, and may not have counted the nodes.
    pub fn add_error(
        &mut self,
        error: &anyhow::Error,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
    ) {
        self.waiting
            .get_or_insert_with(|| ("Retrying", describe(error)));
        if self.nodes.total == 0 {
            self.nodes = layered
                .status
                .as_ref()
                .map_or(&self.nodes, |status| &status.nodes)
                .clone();
            self.counts = pool.status.clone().unwrap_or_default();
        }
    }

    /// For a pool that has no image yet.
    pub fn add_unplanned(&mut self, nodes: &[Arc<NodeView>]) {
        self.nodes = NodesStatus::new(nodes.iter().map(|node| {
            (
                node.name.as_str(),
                NodeState::WaitingToInstall,
                "waiting for the pool's first image",
            )
        }));
        self.counts.machine_count = self.nodes.total;
        self.counts.unavailable_machine_count =
            nodes.iter().map(|node| u32::from(node.is_down())).sum();
    }

    /// As the MCO counts them.
    pub fn add_counts(&mut self, theirs: &PoolStatus) {
        self.nodes.total = theirs.machine_count;
        let waiting = theirs
            .machine_count
            .saturating_sub(theirs.updated_machine_count + theirs.degraded_machine_count);
        let counts = [
            (NodeState::Installed, theirs.updated_machine_count),
            (NodeState::FailedToInstall, theirs.degraded_machine_count),
            (NodeState::WaitingToInstall, waiting),
        ];
        self.nodes
            .counts
            .extend(counts.map(|(place, count)| (place.as_str().to_owned(), count)));
    }

    pub fn add_plan(&mut self, nodes: &[&NodeView], plan: &Plan) {
        let both = || {
            nodes
                .iter()
                .zip(&plan.nodes)
                .filter(|(_, planned)| planned.wanted.is_some())
        };
        self.nodes =
            NodesStatus::new(both().map(|(node, planned)| {
                (node.name.as_str(), planned.place, planned.message.as_str())
            }));
        (self.waiting, self.wake_at) = (plan.waiting.clone(), plan.wake_at);
        self.add_node_warnings(nodes);
        let mut faults = Vec::new();
        for (node, planned) in both() {
            if planned.is_done && node.trouble().is_some() {
                self.unwell.push(node.name.clone());
            }
            let has_drifted = node
                .annotations
                .report
                .as_ref()
                .is_some_and(|report| !report.drifted.is_empty());
            // Done in every way: the cordon is lifted and the daemon agrees, not merely about to.
            let is_updated = planned.is_done
                && node.annotations.state == Some(State::Done)
                && node.annotations.desired_image == node.annotations.current_image;
            self.counts.updated_machine_count += u32::from(is_updated);
            self.counts.ready_machine_count += u32::from(is_updated && !node.is_down());
            self.counts.unavailable_machine_count += u32::from(node.is_down());
            self.drifted += usize::from(has_drifted);
            if planned.place.is_failed() || has_drifted {
                faults.push(format!(
                    "{}: {}",
                    node.name,
                    if planned.place.is_failed() {
                        &planned.message
                    } else {
                        &node.annotations.reason
                    }
                ));
            } else if planned.is_done
                && (!is_updated || node.turn.is_some() || node.is_unconfigured)
            {
                self.waiting
                    .get_or_insert(("RollingOut", format!("finishing {}", node.name)));
            }
        }
        (
            self.counts.machine_count,
            self.counts.degraded_machine_count,
        ) = (
            nodes.len().try_into().unwrap_or(u32::MAX),
            faults.len().try_into().unwrap_or(u32::MAX),
        );
        self.node_fault = Some(some_of(&faults, 3)).filter(|_| !faults.is_empty());
    }

    fn add_node_warnings(&mut self, nodes: &[&NodeView]) {
        if nodes.is_empty() && self.is_layered {
            self.warnings.push(no_nodes(&self.name));
        }

        let mut by_warning: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for node in nodes {
            for warning in node
                .annotations
                .report
                .iter()
                .flat_map(|report| &report.warnings)
            {
                by_warning.entry(warning).or_default().push(&node.name);
            }
        }

        let lines = by_warning
            .into_iter()
            .map(|(warning, nodes)| format!("Node {}: {warning}", some_of(&nodes, 3)));
        self.warnings.extend(lines);
    }

    /// The `Degraded` family, which both objects carry.
    fn faults(&self) -> Vec<Condition> {
        let revision = self
            .trouble
            .as_ref()
            .map(|trouble| (trouble.reason, &trouble.message));
        let each: [(&str, Option<(&str, &String)>); 4] = [
            (
                pool::RENDER_DEGRADED,
                self.made
                    .render_fault
                    .as_ref()
                    .map(|why| ("RenderFailed", why))
                    .or(self.invalid.as_ref().map(|why| ("InvalidSettings", why))),
            ),
            (
                pool::IMAGE_BUILD_DEGRADED,
                self.made
                    .build_fault
                    .as_ref()
                    .map(|why| ("BuildFailed", why)),
            ),
            (
                pool::REVISION_DEGRADED,
                self.refusal
                    .as_ref()
                    .map(|why| ("Refused", why))
                    .or(revision),
            ),
            (
                pool::NODE_DEGRADED,
                self.node_fault.as_ref().map(|why| ("NodesFailed", why)),
            ),
        ];
        let each = each.map(|(kind, fault)| {
            (
                kind,
                fault.filter(|_| self.is_layered || kind == pool::NODE_DEGRADED),
            )
        });
        let (any, warnings) = (
            each.iter().find_map(|(_, fault)| *fault),
            self.warnings.join("\n"),
        );
        let all = each.into_iter().chain([
            (pool::DEGRADED, any),
            (
                pool::CONFIG_WARNINGS,
                Some(("Warnings", &warnings)).filter(|_| !warnings.is_empty()),
            ),
        ]);
        all.map(|(kind, fault)| {
            Condition::new(
                kind,
                fault.is_some(),
                fault.map_or("AsExpected", |fault| fault.0),
                fault.map_or("", |fault| fault.1),
            )
        })
        .collect()
    }

    /// What the pool is doing or waiting for.
    fn activity(&self) -> Option<(&'static str, String)> {
        let first = (self.target.is_none() && self.made.seen.is_none())
            .then(|| ("Building", "making the pool's first image".to_owned()));
        let made = self
            .made
            .busy
            .clone()
            .or(first)
            .filter(|_| self.is_layered && self.is_acting());
        made.or(self.waiting.clone())
    }

    fn layered_status(&self, layered: &LayeredPool, now: Timestamp) -> LayeredPoolStatus {
        let (old, mut conditions, activity) = (
            layered.status.clone().unwrap_or_default(),
            self.faults(),
            self.activity(),
        );
        let degraded = condition::holding(&conditions, pool::DEGRADED)
            .map(|fault| (fault.reason.clone(), fault.message.clone()));
        let (reason, message) = match (
            &activity,
            layered.spec.pinned_revision,
            &self.made.waiting_base,
        ) {
            (Some((reason, message)), ..) => ((*reason).to_owned(), message.clone()),
            _ if !self.is_layered => (
                "NotLayered".to_owned(),
                "laminate does not manage this pool".to_owned(),
            ),
            _ if degraded.is_some() => degraded.clone().unwrap_or_default(),
            (_, Some(pin), _) => (
                "Pinned".to_owned(),
                format!(
                    "pinned to revision {pin}, so edits build but do not roll out; run `laminate resume {}`",
                    self.name
                ),
            ),
            (_, _, Some(base)) => (
                "WaitingForApproval".to_owned(),
                format!("the base {base} waits for `laminate approve {}`", self.name),
            ),
            _ if !self.unwell.is_empty() => {
                let unwell = some_of(&self.unwell, 3);
                (
                    "UpToDate".to_owned(),
                    format!("every node runs the newest revision; not healthy: {unwell}"),
                )
            }
            _ => (
                "UpToDate".to_owned(),
                "every node runs the newest revision".to_owned(),
            ),
        };
        let is_ready =
            activity.is_none() && degraded.is_none() && self.is_layered && self.target.is_some();
        conditions.extend(
            [(IN_PROGRESS, activity.is_some()), (READY, is_ready)]
                .map(|(kind, holds)| Condition::new(kind, holds, &reason, &message)),
        );
        let (observed_inputs, observed_build_inputs) = self
            .observed
            .clone()
            .unwrap_or((old.observed_inputs, old.observed_build_inputs));
        let mut warnings: Vec<String> = self
            .warnings
            .iter()
            .take(LISTED_WARNINGS)
            .map(|warning| clip(warning, 1000))
            .collect();
        warnings.extend((self.warnings.len() > LISTED_WARNINGS).then(|| {
            format!(
                "{} more; `laminate render` lists them",
                self.warnings.len() - LISTED_WARNINGS
            )
        }));
        LayeredPoolStatus {
            observed_generation: if self.observed.is_some() {
                layered.metadata.generation.unwrap_or(0)
            } else {
                old.observed_generation
            },
            observed_inputs,
            observed_build_inputs,
            mode: self.choice.updater.mode().to_owned(),
            mode_reason: self.choice.why.clone(),
            revision: self.target.as_ref().map(PoolRevision::number),
            image: self.target.as_ref().map(|target| target.image().clone()),
            last_revision: self.last_revision.max(old.last_revision),
            base: self.made.base.clone(),
            waiting_base: self.made.waiting_base.clone(),
            warnings,
            nodes: self.nodes.clone(),
            conditions: condition::merge(&old.conditions, conditions, now),
        }
    }

    fn pool_status(&self, pool: &MachineConfigPool, now: Timestamp) -> PoolStatus {
        let (old, activity) = (pool.status.clone().unwrap_or_default(), self.activity());
        let arrived = self.target.as_ref().filter(|_| {
            self.waiting.is_none() && self.counts.updated_machine_count == self.counts.machine_count
        });
        let is_updated = arrived.is_some() && activity.is_none();
        let (reason, message) = activity.clone().unwrap_or(if is_updated {
            ("UpToDate", "every node runs the pool's image".to_owned())
        } else {
            ("Degraded", String::new())
        });
        let mut conditions = self.faults();
        conditions.extend(
            [
                (pool::UPDATED, is_updated),
                (pool::UPDATING, activity.is_some() && !pool.spec.paused),
            ]
            .map(|(kind, holds)| Condition::new(kind, holds, reason, &message)),
        );
        PoolStatus {
            observed_generation: pool.metadata.generation.unwrap_or(0),
            configuration: arrived.map_or(old.configuration, configuration),
            conditions: condition::merge(&old.conditions, conditions, now),
            ..self.counts.clone()
        }
    }
}

#[derive(Default)]
pub struct Reporter {
    written: Option<Instant>,
}

impl Reporter {
    /// Writes what has changed. Returns when to come back, if a small change was put off.
    pub async fn report(
        &mut self,
        shared: &Context,
        layered: &LayeredPool,
        summary: &Summary,
    ) -> Result<Option<Duration>> {
        let (name, now, old) = (
            &summary.name,
            Timestamp::now(),
            layered.status.clone().unwrap_or_default(),
        );
        let status = summary.layered_status(layered, now);
        shared.metrics.show(name, &status, summary.drifted);
        // Just after a start the pipeline has said nothing yet, and what the last controller wrote still stands.
        if *summary.made == Made::default()
            && summary.is_layered
            && !old.conditions.is_empty()
            && summary.waiting.is_none()
        {
            return Ok(None);
        }
        let gist = |status: &LayeredPoolStatus| {
            let conditions = status.conditions.iter().map(|condition| Condition {
                message: String::new(),
                ..condition.clone()
            });
            LayeredPoolStatus {
                nodes: NodesStatus::default(),
                conditions: conditions.collect(),
                ..status.clone()
            }
        };
        let pause = self
            .written
            .and_then(|at| (PAUSE_PER_NODE * summary.nodes.total).checked_sub(at.elapsed()));
        if pause.is_some() && gist(&status) == gist(&old) {
            return Ok(pause);
        }
        let Some(pool) = shared.pool(name) else {
            return Ok(None);
        };
        // The pool first: whoever waits on the LayeredPool then finds both in step.
        let pool_status = summary.pool_status(&pool, now);
        let mut outcome = Ok(());
        if summary.choice.updater == NodeUpdater::Daemon
            && (summary.is_layered || summary.waiting.is_some())
            && pool.status.as_ref() != Some(&pool_status)
        {
            outcome = shared
                .pools
                .patch_status(
                    name,
                    &json!({"metadata": {"resourceVersion": pool.resource_version()}, "status": pool_status}),
                )
                .await
                .map(drop);
        }
        if outcome
            .as_ref()
            .is_err_and(|error| error.downcast_ref().and_then(crate::cluster::refusal) == Some(409))
        {
            return outcome.map(|()| None);
        }
        if status != old && layered.metadata.uid.is_some() {
            shared.layered.set_status(name, &status).await?;
            self.written = Some(Instant::now());
            announce(shared, &pool, &old, &status);
        }
        outcome.map(|()| None)
    }
}

/// The last status of a pool that laminate lets go: nothing is under way, and no fault of laminate's stands.
pub async fn sign_off(
    shared: &Context,
    pool: &MachineConfigPool,
) -> Result<Arc<MachineConfigPool>> {
    let old = pool.status.clone().unwrap_or_default().conditions;
    let cleared = old.iter().map(|old| {
        Condition::new(
            &old.kind,
            false,
            "NotLayered",
            "laminate does not manage this pool",
        )
    });
    let conditions = condition::merge(&old, cleared.collect(), Timestamp::now());
    let patch = json!({"metadata": {"resourceVersion": pool.resource_version()}, "status": {"conditions": conditions}});
    shared.pools.patch_status(&pool.name_any(), &patch).await?;
    shared.pool(&pool.name_any()).context("the pool is gone")
}

fn announce(
    shared: &Context,
    pool: &MachineConfigPool,
    old: &LayeredPoolStatus,
    new: &LayeredPoolStatus,
) {
    let about = pool.object_ref(&());
    if old.mode != new.mode {
        shared.events.normal(
            &about,
            "ModeChosen",
            &format!("mode {}: {}", new.mode, new.mode_reason),
        );
    }
    for now in new
        .conditions
        .iter()
        .filter(|now| now.holds() && ![pool::DEGRADED, READY].contains(&now.kind.as_str()))
    {
        let before = condition::holding(&old.conditions, &now.kind);
        match now.kind.as_str() {
            IN_PROGRESS if before.is_some_and(|before| before.reason == now.reason) => {}
            IN_PROGRESS
                if [
                    "Settling",
                    "Publishing",
                    "Retrying",
                    "RollingOut",
                    "WaitingForBudget",
                ]
                .contains(&now.reason.as_str()) => {}
            IN_PROGRESS => shared.events.normal(&about, &now.reason, &now.message),
            kind if before.is_none_or(|before| before.message != now.message) => {
                shared.events.warning(&about, kind, &now.message)
            }
            _ => {}
        }
    }
}
