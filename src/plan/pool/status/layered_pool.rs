//! The findings → the LayeredPool's status.

use super::faults;
use super::findings::{Findings, off_release};
use super::waits;
use crate::api::condition::{self, Condition};
use crate::api::layered_pool::{
    IN_PROGRESS, LayeredPoolStatus, OFF_RELEASE, READY, RECONCILING, STALLED,
};
use crate::api::rollout::NodesStatus;
use crate::api::{clip, some_of};
use crate::plan::inputs;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::edits::{NOT_LAYERED, NOT_MANAGED};

const LISTED_WARNINGS: usize = 50;
const WARNING_LIMIT: usize = 1000;

pub fn status(findings: &Findings<'_>, old: &LayeredPoolStatus) -> LayeredPoolStatus {
    let facts = findings.facts;
    let target = facts.history().target();

    let (reason, message) = headline(findings);
    let is_at_rest = findings.wait.is_none() && findings.faults.is_empty() && !findings.is_on_hold;
    let is_ready = is_at_rest && facts.pool().is_layered() && target.is_some();

    let mut conditions = findings.shared_conditions();
    conditions.push(Condition::new(
        IN_PROGRESS,
        findings.wait.is_some(),
        &reason,
        &message,
    ));
    conditions.push(Condition::new(READY, is_ready, &reason, &message));
    conditions.extend(kstatus_conditions(findings, &reason, &message));
    conditions.extend(release_condition(findings, old));

    let mut status = LayeredPoolStatus {
        mode: facts.mode.updater.mode().to_owned(),
        mode_reason: facts.mode.why.clone(),
        last_revision: facts.highest_number(),
        base: facts.image.base.clone(),
        waiting_base: facts.image.waiting_base.clone(),
        warnings: listed_warnings(findings),
        nodes: findings.nodes.lists.clone(),
        conditions: condition::merge(&old.conditions, conditions, facts.now),
        ..old.clone()
    };

    if !facts.pool().is_layered() && findings.wait.is_none() && !findings.is_on_hold {
        status.nodes = NodesStatus::default();
    }

    if !findings.is_on_hold && facts.mode.updater != NodeUpdater::Undecided {
        status.revision = target.map(|target| target.number());
        status.image = target.map(|target| target.image().clone());
    }

    if let Some(are_well) = findings.nodes.are_well {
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

/// The reason and the message of `InProgress` and `Ready`.
fn headline(findings: &Findings<'_>) -> (String, String) {
    let pool = findings.facts.name();
    let said = |reason: &str, message: String| (reason.to_owned(), message);

    if let Some(wait) = &findings.wait {
        return said(wait.reason(), wait.to_string());
    }
    if !findings.facts.pool().is_layered() {
        return said(NOT_LAYERED, NOT_MANAGED.to_owned());
    }
    if let Some(fault) = findings.faults.first() {
        return said(&fault.reason.name(), fault.message.clone());
    }
    if let Some(pin) = findings.facts.layered.spec.pinned_revision {
        let message = format!(
            "pinned to revision {pin}, so edits build but do not roll out; run `laminate \
             resume {pool}`"
        );
        return said("Pinned", message);
    }
    if let Some(base) = &findings.facts.image.waiting_base {
        return said(
            "WaitingForApproval",
            format!("the base {base} waits for `laminate approve {pool}`"),
        );
    }

    let mut message = "every node runs the newest revision".to_owned();
    let target = findings.facts.history().target();
    if target.is_some_and(|target| target.spec.product.is_external()) {
        message += ", an image built elsewhere, which no edit of a MachineConfig changes";
    }
    if !findings.nodes.unwell.is_empty() {
        message += &format!("; not healthy: {}", some_of(&findings.nodes.unwell, 3));
    }
    said("UpToDate", message)
}

/// A pool that was never beside an MCO does not have it.
fn release_condition(findings: &Findings<'_>, old: &LayeredPoolStatus) -> Option<Condition> {
    if let Some(why) = off_release(findings.facts) {
        return Some(Condition::new(OFF_RELEASE, true, "OtherBase", &why));
    }

    let was_shown = old
        .conditions
        .iter()
        .any(|condition| condition.kind == OFF_RELEASE);
    was_shown.then(|| Condition::new(OFF_RELEASE, false, "AsExpected", ""))
}

/// A fault counts even while the pool moves, as in an automatic rollback.
fn kstatus_conditions(findings: &Findings<'_>, reason: &str, message: &str) -> [Condition; 2] {
    let stalled = faults::condition(STALLED, findings.faults.first());
    let is_reconciling = findings.wait.is_some() && !stalled.holds();

    [
        Condition::new(RECONCILING, is_reconciling, reason, message),
        stalled,
    ]
}

fn listed_warnings(findings: &Findings<'_>) -> Vec<String> {
    let listed = findings.warnings.iter().take(LISTED_WARNINGS);
    let mut listed: Vec<String> = listed.map(|warning| clip(warning, WARNING_LIMIT)).collect();

    let more = findings.warnings.len() - listed.len();
    if more > 0 {
        listed.push(format!("{more} more; `laminate render` lists them"));
    }
    listed
}
