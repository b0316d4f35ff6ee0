//! Which nodes may download, so that no more than `maxStaging` pull at once.
//!
//! A node whose download has failed keeps trying, and so keeps its slot. After `nodeTimeout` it
//! gives that up to a node that is waiting, and joins the end of the queue.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::ahead;
use super::facts::{RolloutFacts, Target};
use super::node::{Health, NodeView};
use super::progress::{self, Course, Member, NodeProgress};
use crate::api::node::FailureKind;

#[derive(Default)]
pub struct Downloads<'a> {
    /// Nodes that are asked to stage in this pass.
    pub starting: BTreeSet<&'a str>,
    /// Nodes whose order to stage is taken back.
    pub requeued: BTreeSet<&'a str>,
    /// Whether some download has lately begun, so that the queue is not stuck.
    pub is_moving: bool,
}

pub fn share_out<'a>(
    facts: &RolloutFacts<'_>,
    target: &Target,
    members: &[Member<'a>],
    max_staging: usize,
) -> Downloads<'a> {
    let mut downloads = Downloads::default();
    let (forward, others): (Vec<&Member<'a>>, Vec<&Member<'a>>) = members
        .iter()
        .filter(|member| member.progress == NodeProgress::Unasked)
        .partition(|member| member.course == Course::Forward);

    // They are few, and nothing that is wrong with the target concerns them.
    let others = others.iter().filter(|member| !lacks_key(member, target));
    let others = others.map(|member| member.node.name.as_str());
    downloads.starting.extend(others);

    if target.barred.is_some() {
        return downloads;
    }

    let with_keys = forward.iter().filter(|member| !lacks_key(member, target));
    let mut queue: Vec<&NodeView> = with_keys.map(|member| member.node).collect();
    queue.sort_by_key(|node| queued_since(node));

    let mut under_way = members.iter().filter(|member| holds_slot(member, facts));
    let mut slots = max_staging.saturating_sub(under_way.clone().count());
    let mut left_waiting = 0;

    for node in queue {
        // A broken node may be waiting for just this fix, and a quiet one downloads nothing.
        let skips_queue = node.is_unconfigured || !node.is_ready();
        if slots == 0 && !skips_queue {
            left_waiting += 1;
            continue;
        }

        downloads.starting.insert(&node.name);
        if node.health != Health::Silent {
            slots = slots.saturating_sub(1);
        }
    }

    downloads.is_moving =
        !downloads.starting.is_empty() || under_way.any(|member| has_just_begun(member, facts));

    // Their slots are free in the next pass, once that is written.
    let retrying = members
        .iter()
        .filter(|member| member.failure(FailureKind::Pull).is_some());
    let late = retrying.filter(|member| progress::is_late(member.node, facts));
    downloads.requeued.extend(
        late.take(left_waiting)
            .map(|member| member.node.name.as_str()),
    );

    downloads
}

/// Whether the node's daemon has yet to say whom to grant secrets to, or that it knows variants.
pub fn lacks_key(member: &Member<'_>, target: &Target) -> bool {
    let needs_report = target.has_secrets || member.leg.key.is_some();

    needs_report && member.node.annotations.report.is_none()
}

/// When the node was sent to the end of the queue, if it was.
pub fn queued_since(node: &NodeView) -> Option<Timestamp> {
    let written = node.written();
    if written.stage != node.annotations.current_goal() {
        return None;
    }

    written.since
}

fn holds_slot(member: &Member<'_>, facts: &RolloutFacts<'_>) -> bool {
    if member.failure(FailureKind::Pull).is_some() {
        return member.node.health != Health::Silent;
    }

    let is_downloading = match member.progress {
        NodeProgress::Staging => true,
        NodeProgress::Applying => ahead::is_unanswered(member.node),
        _ => false,
    };

    is_downloading && !progress::is_absent(member.node, facts)
}

fn has_just_begun(member: &Member<'_>, facts: &RolloutFacts<'_>) -> bool {
    let since = member.node.written().since;

    since.is_some_and(|since| facts.now < ahead::TIME_TO_ANSWER.after(since))
}
