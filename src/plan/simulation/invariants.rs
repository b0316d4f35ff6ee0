//! What must hold after every pass of the controller, whatever has gone wrong around it.
//!
//! `machine` has one more: no node reboots under its pods.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::Machine;
use super::probes::Probes;
use crate::api::probe::Role;
use crate::api::revision::Outcome;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::facts::PoolFacts;
use crate::plan::probe::jobs::JobState;
use crate::plan::rollout::node::NodeView;

/// `facts` are what the pass saw, and `machines` what it has left.
pub fn check_pass(facts: &PoolFacts, machines: &[Machine], probes: &Probes) {
    let nodes: Vec<NodeView> = machines.iter().map(Machine::view).collect();

    for (before, after) in facts.nodes.iter().zip(&nodes) {
        if before.is_unschedulable && before.cordon.is_none() {
            assert!(
                after.is_unschedulable,
                "{} lost an administrator's cordon",
                after.name
            );
        }

        let is_cordoned = before.cordon.is_none() && after.cordon.is_some();
        if is_cordoned {
            check_cordon(facts, before, &nodes);
        }

        let desired = after.annotations.desired_goal();
        let is_permitted = desired.is_some()
            && desired != before.annotations.desired_goal()
            && desired != after.annotations.current_goal();
        if is_cordoned || is_permitted {
            check_turn(facts, after, &nodes);
        }
        if is_permitted && after.annotations.stage_image != before.annotations.stage_image {
            check_place_ahead(facts, after, &nodes);
        }
        if is_cordoned || (is_permitted && before.cordon.is_none()) {
            check_gates(facts, after, probes);
        }
    }
}

fn check_cordon(facts: &PoolFacts, node: &NodeView, nodes: &[NodeView]) {
    let report = node.annotations.report.as_ref();
    let prepared = report.and_then(|report| report.prepared.as_ref());
    assert_eq!(
        prepared.map(|prepared| prepared.goal.clone()),
        node.annotations.goal_to_stage(),
        "{} was cordoned before it had staged",
        node.name
    );

    let budget = match facts.pool().spec.max_unavailable {
        Some(IntOrString::Int(budget)) => budget as usize,
        _ => 1,
    };
    let down = nodes.iter().filter(|node| {
        let is_down = node.is_down() && node.hold.is_none();
        is_down || node.cordon.is_some() || node.open_turn_drains() == Some(true)
    });
    assert!(
        node.is_down() || down.count() <= budget,
        "{} was cordoned over the budget",
        node.name
    );

    // A cordon that this pass lifts counts too, since the two writes may land in either order.
    let cordons = facts.nodes.iter().filter(|node| node.cordon.is_some());
    assert!(
        !node.is_ready() || cordons.count() < budget,
        "{} was cordoned too soon",
        node.name
    );
}

/// For a node that is permitted an image as it is asked to download that.
fn check_place_ahead(facts: &PoolFacts, node: &NodeView, nodes: &[NodeView]) {
    let name = &node.name;
    if nodes.len() == 1 {
        return;
    }

    let runs_it =
        |other: &NodeView| other.annotations.current_image == node.annotations.stage_image;
    let target = facts.history().target().unwrap();
    let is_proven = target.status_or_default().proven
        || target.content_id().is_some()
        || nodes.iter().any(runs_it);
    assert!(is_proven, "{name} tries a revision before it has staged");

    if let IntOrString::Int(most) = facts.layered.spec.rollout.max_live {
        let unanswered = nodes.iter().filter(|other| {
            let has_answered = other.at_rest_for() != other.annotations.current_goal().as_ref();
            other.permitted().is_some() && !has_answered
        });
        assert!(
            unanswered.count() < most as usize,
            "{name} takes the last place before it has staged"
        );
    }
}

fn check_turn(facts: &PoolFacts, node: &NodeView, nodes: &[NodeView]) {
    let name = &node.name;
    let objects = &facts.objects;

    assert_eq!(
        facts.mode.updater,
        NodeUpdater::Daemon,
        "{name} goes, and there may be an MCO"
    );
    assert!(!facts.pool().spec.paused, "{name} goes in a paused pool");
    assert_eq!(node.hold, None, "{name} goes, and is held");

    if facts.pool().is_layered() {
        assert!(
            objects.settings.is_some() && objects.has_cluster_key,
            "{name} goes on defaults"
        );

        let target = facts.history().target().unwrap();
        let stage = node.annotations.stage_image.as_ref();

        if stage == Some(target.image()) {
            assert_ne!(
                target.outcome(),
                Outcome::Failed,
                "{name} is given a failed revision"
            );
        } else {
            let may_stray = node.turns.failed_check.is_some()
                || node.is_unconfigured
                || target.content_id().is_some();
            assert!(may_stray, "{name} is given another image than the target");
        }
    }

    let in_turn = nodes
        .iter()
        .filter(|node| node.is_control_plane() && node.is_moving());
    assert!(
        !node.is_control_plane() || in_turn.count() == 1,
        "{name} endangers the quorum"
    );
}

/// For a node that is disturbed from this pass on.
fn check_gates(facts: &PoolFacts, node: &NodeView, probes: &Probes) {
    let name = &node.name;
    if !node.is_ready() || node.is_unconfigured {
        return;
    }

    let target = facts
        .history()
        .target()
        .filter(|_| facts.pool().is_layered());
    let is_going_back = target.is_none_or(|target| {
        let is_other = node.annotations.stage_image.as_ref() != Some(target.image());

        target.spec.trigger.is_going_back() || (is_other && node.turns.failed_check.is_some())
    });

    let gates = facts.layered.spec.rollout.gates.iter();
    for gate in gates.filter(|gate| gate.only.is_none() || node.cordon.is_some()) {
        let is_closed = if gate.prometheus.is_some() {
            !is_going_back && (probes.is_alert_firing || probes.is_prometheus_down)
        } else if gate.pods.is_some() {
            probes.busy.contains(name)
        } else {
            let turn = node.turns.open.as_ref().map(|turn| &turn.id);
            !probes.jobs.iter().any(|(_, job)| {
                let is_its = Some(&job.record.turn) == turn && job.record.role == Role::Gate;
                is_its && job.state == JobState::Succeeded
            })
        };

        assert!(!is_closed, "{name} goes past gate {}", gate.name);
    }
}
