//! A live turn that is given ahead of the download, in the write that asks for it.
//!
//! That saves two writes for each node. The daemon still judges the change, and begins none that needs
//! a drain. But nothing shows that it is running. So a permission that it does not answer is withdrawn,
//! and the node keeps its place only for as long as it might still be using that.

use jiff::Timestamp;

use super::node::{Health, NodeView, Wanted};
use super::probing::Probing;
use super::progress::{Course, Member};
use crate::api::node::Goal;
use crate::api::span::Span;

/// A config layer downloads in far less.
pub const TIME_TO_ANSWER: Span = Span::seconds(30);
/// An earlier release's daemon is silent while it restarts a unit, and systemd allows 90 s each to stop
/// and to start one. This one answers before it takes any step.
const TIME_TO_ACT: Span = Span::seconds(180);

/// Whether the change is expected to be live on this node, and nothing but the daemon will judge it.
pub fn suits(member: &Member<'_>, probing: &Probing<'_>) -> bool {
    let node = member.node;
    let spec = probing.facts.spec;

    let occasion = probing.occasion(member, false);
    let is_probed = occasion.gates(spec).next().is_some() || occasion.checks(spec).next().is_some();

    let is_ordinary = member.course == Course::Forward
        && node.health == Health::Good
        && !node.is_unconfigured
        && !node.is_control_plane();

    probing.target.is_live
        && !is_probed
        && is_ordinary
        && is_at_rest(node, &probing.facts.order.pool)
}

/// Whether the node has or had a permission for an image that it has not said it has.
pub fn is_unanswered(node: &NodeView) -> bool {
    if !node.is_moving() || node.turns.open.is_some() || node.written().is_drained {
        return false;
    }

    match node.permitted() {
        Some(Goal::Image(image)) => node.annotations.staged_image != Some(image),
        _ => false,
    }
}

/// When an unanswered permission is withdrawn, or a withdrawn one is forgotten.
pub fn deadline(node: &NodeView) -> Option<Timestamp> {
    if !is_unanswered(node) {
        return None;
    }

    let written = node.written();
    let patience = match written.withdrawn {
        Some(_) => TIME_TO_ACT,
        None => TIME_TO_ANSWER,
    };
    Some(patience.after(written.since?))
}

/// What becomes of an unanswered permission. `may_begin` is whether the pool's rules still allow the
/// turn.
pub fn follow(member: &Member<'_>, wanted: Wanted, may_begin: bool, now: Timestamp) -> Wanted {
    let node = member.node;
    let written = node.written();
    let is_late = deadline(node).is_some_and(|deadline| deadline <= now);

    // The node's last report would pass for an answer about the image that it ran then.
    let is_called_back = node.at_rest_for() == Some(member.goal);
    let stage = if is_called_back {
        written.stage
    } else {
        wanted.stage.clone()
    };
    let is_wanted = may_begin && written.desired.as_ref() == Some(member.goal);

    match written.withdrawn {
        // The change itself may have silenced a node that is not Ready.
        Some(_) if is_late && node.is_ready() => Wanted {
            since: written.since,
            ..Wanted::idle(node, stage)
        },
        None if is_late || !is_wanted => Wanted {
            withdrawn: written.desired,
            since: Some(now),
            ..Wanted::idle(node, stage)
        },
        _ => Wanted { stage, ..wanted },
    }
}

/// Whether it has done all that this pool has asked of it, and its daemon has said so.
fn is_at_rest(node: &NodeView, pool: &str) -> bool {
    let annotations = &node.annotations;
    let Some(runs) = annotations.current_goal() else {
        return false;
    };

    let order = annotations.order.as_ref();
    let is_of_pool = order.is_some_and(|order| order.pool == pool);
    let has_answered =
        annotations.goal_to_stage().as_ref() == Some(&runs) && node.at_rest_for() == Some(&runs);

    is_of_pool && has_answered && !node.is_moving() && !node.has_failed()
}
