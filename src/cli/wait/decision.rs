//! Whether one pool is at rest, still moving or failed, from its objects alone.
//!
//! A status counts only if its fingerprints match the inputs. Otherwise it may describe the pool
//! as it was before the edit that the command follows.

use std::sync::Arc;

use kube::ResourceExt;
use kube::core::DeserializeGuard;

use crate::api::condition::{Condition, holding};
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolStatus};
use crate::api::machine_config::MachineConfig;
use crate::api::pool::{self, MachineConfigPool};
use crate::api::rollout::NodeState;
use crate::api::{count, names};
use crate::cli::pools::{cannot_be_read, settings_missing};
use crate::plan::inputs;

const WAITING_FOR_CONTROLLER: &str = "waiting for the controller";

pub struct Facts<'a> {
    pub name: &'a str,
    pub pool: Option<Arc<DeserializeGuard<MachineConfigPool>>>,
    pub layered: Option<Arc<DeserializeGuard<LayeredPool>>>,
    /// All of the cluster's. Only their metadata is read.
    pub configs: &'a [MachineConfig],
    /// The fingerprint of the pool's BuildConfigs, streams and Builds.
    pub build_inputs: String,
    /// That of all NodeConfigs, or `None` for a user who cannot read them.
    pub node_configs: Option<String>,
}

#[derive(Debug, PartialEq)]
pub struct Decision {
    pub outcome: Outcome,
    pub lines: Vec<Line>,
    pub warning: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    AtRest,
    Waiting,
    Failed(String),
}

/// A line of progress.
#[derive(Debug, PartialEq)]
pub struct Line {
    /// `POOL` or `POOL/NODE`.
    pub subject: String,
    pub message: String,
}

impl Line {
    pub fn new(subject: &str, message: &str) -> Self {
        Self {
            subject: subject.to_owned(),
            message: message.to_owned(),
        }
    }
}

impl Decision {
    fn new(outcome: Outcome, lines: Vec<Line>) -> Self {
        Self {
            outcome,
            lines,
            warning: None,
        }
    }

    fn failed(why: String) -> Self {
        Self::new(Outcome::Failed(why), Vec::new())
    }

    fn unmanaged(name: &str) -> Self {
        let line = Line::new(name, "not managed by laminate");
        Self::new(Outcome::AtRest, vec![line])
    }

    fn waiting_for_controller(name: &str) -> Self {
        let line = Line::new(name, WAITING_FOR_CONTROLLER);
        Self::new(Outcome::Waiting, vec![line])
    }
}

pub fn decide(facts: &Facts) -> Decision {
    let name = facts.name;

    let pool = match facts.pool.as_deref() {
        Some(DeserializeGuard(Ok(pool))) => pool,
        Some(DeserializeGuard(Err(invalid))) => {
            return Decision::failed(cannot_be_read("MachineConfigPool", invalid));
        }
        None => return Decision::unmanaged(name),
    };
    if !pool.is_held() && !wants_restore(pool) {
        return Decision::unmanaged(name);
    }

    let layered = match facts.layered.as_deref() {
        Some(DeserializeGuard(Ok(layered))) => layered,
        Some(DeserializeGuard(Err(invalid))) => {
            return Decision::failed(cannot_be_read("LayeredPool", invalid));
        }
        None => return without_settings(name, pool),
    };
    let Some(status) = &layered.status else {
        return Decision::waiting_for_controller(name);
    };

    if pool.is_layered() {
        while_layered(name, status, is_current(facts, pool, layered, status))
    } else {
        while_leaving(name, pool, status)
    }
}

fn without_settings(name: &str, pool: &MachineConfigPool) -> Decision {
    match settings_missing(pool) {
        Some(fault) => Decision::failed(degraded(name, &fault.message)),
        None => Decision::waiting_for_controller(name),
    }
}

/// Such a pool comes to rest when the controller takes its finalizer and annotation off.
fn while_leaving(name: &str, pool: &MachineConfigPool, status: &LayeredPoolStatus) -> Decision {
    if wants_restore(pool) && status.nodes.count(NodeState::FailedToUninstall) > 0 {
        let fault = holding(&status.conditions, pool::NODE_DEGRADED);
        let why = fault.map_or("", |fault| &fault.message);
        return Decision::failed(format!("pool {name} cannot be restored: {why}"));
    }

    Decision::new(Outcome::Waiting, progress_lines(name, status))
}

fn while_layered(name: &str, status: &LayeredPoolStatus, is_current: bool) -> Decision {
    let is_busy = holding(&status.conditions, IN_PROGRESS).is_some();
    let lines = progress_lines(name, status);

    if is_current && let Some(fault) = fault(status, is_busy) {
        return Decision::new(Outcome::Failed(degraded(name, &fault.message)), lines);
    }
    if is_busy {
        return Decision::new(Outcome::Waiting, lines);
    }
    if !is_current {
        return Decision::waiting_for_controller(name);
    }

    at_rest(name, status)
}

fn at_rest(name: &str, status: &LayeredPoolStatus) -> Decision {
    let revision = status.revision.unwrap_or(0);
    let nodes = count(status.nodes.total as usize, "node");
    let line = Line::new(name, &format!("revision {revision} is on {nodes}"));

    let mut decision = Decision::new(Outcome::AtRest, vec![line]);
    if status.nodes.total == 0 {
        decision.warning = Some(pool::no_nodes(name));
    }
    decision
}

/// Whether the controller wrote this status from the inputs as they are now.
fn is_current(
    facts: &Facts,
    pool: &MachineConfigPool,
    layered: &LayeredPool,
    status: &LayeredPoolStatus,
) -> bool {
    let is_from_before_enabling = status
        .conditions
        .iter()
        .any(|condition| condition.kind == IN_PROGRESS && condition.reason == "NotLayered");
    if is_from_before_enabling {
        return false;
    }

    let configs = inputs::of_configs(pool, facts.configs);
    let node_configs = facts.node_configs.as_ref();

    status.observed_inputs == inputs::fingerprint(pool, layered, &configs)
        && status.observed_build_inputs == facts.build_inputs
        && node_configs.is_none_or(|now| *now == status.observed_node_configs)
}

/// A line for each node that is changing, then one for the pool. None while nothing is under way.
fn progress_lines(name: &str, status: &LayeredPoolStatus) -> Vec<Line> {
    let Some(progress) = holding(&status.conditions, IN_PROGRESS) else {
        return Vec::new();
    };

    let nodes = &status.nodes;
    let mut lines = Vec::new();
    for node in nodes.installing.iter().chain(&nodes.uninstalling) {
        let message = nodes.messages.get(node).map_or("", String::as_str);
        lines.push(Line::new(&format!("{name}/{node}"), message));
    }

    lines.push(Line::new(name, &progress.message));
    lines
}

/// Drift alone fails nothing while a rollout, which puts it right, is under way.
fn fault(status: &LayeredPoolStatus, is_busy: bool) -> Option<&Condition> {
    let degraded = holding(&status.conditions, pool::DEGRADED)?;

    let failed_nodes = status.nodes.count(NodeState::FailedToInstall);
    let is_drift = degraded.reason == "NodesFailed" && failed_nodes == 0;
    if is_drift && is_busy {
        return None;
    }

    Some(degraded)
}

fn wants_restore(pool: &MachineConfigPool) -> bool {
    pool.annotations().contains_key(names::RESTORE)
}

fn degraded(name: &str, why: &str) -> String {
    format!("pool {name} is degraded: {why}")
}
