//! What a rollout tells the scheduler, autoscalers and health checkers, through the Node.
//!
//! `patch` adds these to its write. Whatever someone else has set stays as they set it.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Taint;

use super::node::NodeView;
use super::node_plan::NodePlan;
use super::patch::NodePatch;
use crate::api::names;

/// A drained node looks unneeded to an autoscaler, and a rebooting one looks dead.
pub fn protect_during_turn(node: &NodeView, plan: &NodePlan, patch: &mut NodePatch) {
    let is_in_turn = plan.cordon().is_some();
    let mut ours = Vec::new();

    for key in names::PROTECTIONS {
        let is_set = node.protections.contains(key);
        let is_ours = node.own_protections.contains(key);
        let changes = match key {
            names::NO_REMEDIATION => &mut patch.labels,
            _ => &mut patch.annotations,
        };

        if is_in_turn && !is_set {
            changes.insert(key, Some("true".to_owned()));
        } else if !is_in_turn && is_set && is_ours {
            changes.insert(key, None);
        }
        if is_in_turn && (is_ours || !is_set) {
            ours.push(key);
        }
    }

    if BTreeSet::from_iter(ours.iter().copied()) != node.own_protections {
        let list = (!ours.is_empty()).then(|| ours.join(","));
        patch.annotations.insert(names::PROTECTED, list);
        patch.needs_same_version = true;
    }
}

/// All of the Node's taints, if they are to change.
pub fn taints(node: &NodeView, plan: &NodePlan) -> Option<Vec<Taint>> {
    let is_configured = plan.has_arrived && plan.wanted.is_some();

    let mut taints = node.taints.clone();
    taints.retain(|taint| match taint.key.as_str() {
        names::WAITING_TAINT => plan.is_drained_soon,
        key => !(is_configured && names::UNCONFIGURED_TAINTS.contains(&key)),
    });

    let has_waiting = taints.iter().any(|taint| taint.key == names::WAITING_TAINT);
    if plan.is_drained_soon && !has_waiting {
        taints.push(Taint {
            key: names::WAITING_TAINT.to_owned(),
            effect: "PreferNoSchedule".to_owned(),
            ..Taint::default()
        });
    }

    (taints != node.taints).then_some(taints)
}
