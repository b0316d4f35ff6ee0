//! One node's plan when there is no target to move it to: its pool is leaving, or is on hold.

use super::facts::RolloutFacts;
use super::node::{Health, NodeView, Wanted};
use super::node_plan::{NodePlan, own_words};
use super::progress;
use crate::api::rollout::NodeState;

/// The daemon finishes what it has begun and says so; then every mark goes.
pub fn release(node: &NodeView, facts: &RolloutFacts<'_>) -> NodePlan {
    let written = node.written();
    let since = match written.since {
        Some(since) if written.release => since,
        _ => facts.now,
    };

    let wanted = Wanted {
        stage: None,
        desired: None,
        withdrawn: None,
        since: Some(since),
        release: true,
        ..written
    };
    let plan = NodePlan::new(
        wanted,
        NodeState::Uninstalling,
        "waiting for its daemon to finish",
    );

    if is_free(node, facts) {
        return NodePlan {
            wanted: None,
            is_done: true,
            ..plan
        };
    }
    plan
}

/// Whether nothing more can be expected of the node's daemon.
fn is_free(node: &NodeView, facts: &RolloutFacts<'_>) -> bool {
    let annotations = &node.annotations;
    let has_daemon = annotations.report.is_some() || annotations.is_report_unreadable;
    if annotations.order.is_none() || !has_daemon {
        return true;
    }

    let is_idle = node.cordon.is_none() && annotations.desired_image == annotations.current_image;
    if is_idle && node.health == Health::Silent {
        return true;
    }

    let has_released = annotations
        .report
        .as_ref()
        .is_some_and(|report| report.released);
    node.written().release && (has_released || progress::is_overdue(node, facts))
}

/// A node that is applying carries on. Any other loses its cordon, and gets no permission.
pub fn hold(node: &NodeView) -> NodePlan {
    let written = node.written();
    let order = node.annotations.order.clone().unwrap_or_default();

    let is_busy = written.release
        || node.annotations.is_report_unreadable
        || progress::is_applying(node, &order);
    if is_busy {
        return NodePlan::new(written, NodeState::Installing, own_words(node, "applying"));
    }

    let idle = Wanted::idle(node, written.stage.clone());
    let has_passed = node.turns.open.is_none() && node.turns.failed_check.is_none();
    if has_passed && written.stage.is_some() && written.stage == node.annotations.current_goal() {
        return NodePlan::new(idle, NodeState::Installed, "");
    }

    NodePlan::new(
        idle,
        NodeState::WaitingToInstall,
        "waiting, since the pool is on hold",
    )
}
