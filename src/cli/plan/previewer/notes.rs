//! What a preview says besides the change: why nodes may not get it, or not yet.

use std::collections::BTreeMap;

use kube::ResourceExt;

use super::proposal::Proposal;
use crate::api::some_of;
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::rollout::node::NodeView;

pub fn of(proposal: &Proposal<'_>, report: &BuildReport, is_mcos: bool) -> Vec<String> {
    let pool = proposal.pool.name_any();
    let mut notes = node_notes(&proposal.nodes, &report.packages);

    if matches!(report.outcome, BuildOutcome::External(_)) {
        notes.push(
            "the pool follows an image built elsewhere, so its MachineConfigs are not applied"
                .to_owned(),
        );
    }
    if let Some(pin) = proposal.layered.spec.pinned_revision {
        notes.push(format!(
            "the pool is pinned to revision {pin}, so nodes move only after \
                `laminate resume {pool}`"
        ));
    }
    if let Some(failed) = proposal.rolled_back() {
        let first = proposal.history.latest_built().unwrap_or(failed);
        notes.push(format!(
            "revision {} ({}) failed, so that change is in the configs and not on the nodes; \
                 unless it is undone, it goes out with the next edit",
            failed.number(),
            first.spec.cause
        ));
    }
    if let Some(fault) = proposal.build_fault() {
        notes.push(format!(
            "while its build fails, only later edits go out, on the last good build: {}",
            fault.lines().next().unwrap_or_default()
        ));
    }
    if proposal.pool.spec.paused {
        notes.push("the pool is paused".to_owned());
    }
    if is_mcos {
        notes.push(
            "the MCO applies MachineConfigs here; this shows only the base, packages \
                and Dockerfile"
                .to_owned(),
        );
    }
    notes.extend(report.fault.clone());
    if let Some(base) = &report.waiting_base {
        notes.push(format!(
            "the base {base} waits for `laminate approve {pool}`"
        ));
    }

    notes
}

/// Names the packages that nodes have layered, and that neither the image nor `packages` has.
fn node_notes(nodes: &[&NodeView], packages: &[String]) -> Vec<String> {
    let mut lacking: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
    for node in nodes {
        let Some(report) = &node.annotations.report else {
            continue;
        };
        let missing = report
            .missing_packages
            .iter()
            .filter(|name| !packages.contains(name));

        lacking
            .entry(missing.map(String::as_str).collect())
            .or_default()
            .push(&node.name);
    }
    lacking.remove(&Vec::new());

    let note = |(packages, nodes): (Vec<&str>, Vec<&str>)| {
        format!(
            "{} will refuse an image without the packages layered there; add {} to spec.packages",
            some_of(&nodes, 3),
            packages.join(", ")
        )
    };
    lacking.into_iter().map(note).collect()
}
