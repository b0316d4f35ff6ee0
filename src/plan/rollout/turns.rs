//! Whether a node that has staged the target may go now, and if not, what it waits for.
//!
//! This is where a node's turn is decided. Nodes ask one after another, in the rollout's order, and
//! each turn that is given uses up a share of the pool's `limits`.

use std::sync::Arc;

use super::facts::RolloutFacts;
use super::limits::Limits;
use super::node::{CordonOwner, Health, NodeView};
use super::progress::{self, Member, NodeProgress};
use crate::api::disruption::Disruption;
use crate::api::node::FailureKind;
use crate::api::some_of;
use crate::api::wait::Wait;

pub struct Turns<'a> {
    facts: &'a RolloutFacts<'a>,
    limits: &'a Limits,
    /// The nodes that count against `maxUnavailable`.
    unavailable: Vec<&'a str>,
    /// A node that is cordoned for its turn, and has not been given up for lost.
    draining: Option<&'a str>,
    /// One that has been.
    lost: Option<&'a str>,
    live_left: usize,
    /// A node whose host could not make the change. The next may be no better off.
    host_failure: Option<&'a str>,
    canaries_left: Option<usize>,
    /// Of all pools, since they share the quorum.
    control_plane: Vec<&'a NodeView>,
    control_plane_moving: Vec<&'a str>,
    /// The zone whose turn it is, if any node is still to go.
    zone: Option<Option<&'a str>>,
    /// Whether any node but the controller's own is still to go.
    are_others_pending: bool,
    /// Whether a node that nobody has cordoned is still to go, or is in its turn.
    are_serving_pending: bool,
}

impl<'a> Turns<'a> {
    pub fn new(facts: &'a RolloutFacts<'a>, members: &[Member<'a>], limits: &'a Limits) -> Self {
        let in_turn = nodes_where(members, Member::is_in_turn);
        let (drained, live): (Vec<&NodeView>, Vec<&NodeView>) =
            in_turn.iter().partition(|node| node.cordon.is_some());

        let cordoned = nodes_where(members, |member| member.node.cordon.is_some());
        let (lost, draining): (Vec<&NodeView>, Vec<&NodeView>) = cordoned
            .iter()
            .partition(|node| progress::is_overdue(node, facts));

        let mut pending = nodes_where(members, |member| is_pending(member, facts));
        pending.retain(|node| facts.own_node != Some(&node.name));
        let is_present =
            |node: &&&NodeView| !node.written().is_drained || !progress::is_absent(node, facts);
        let leader = drained.iter().find(is_present).or(pending.first());

        let host_failures = nodes_where(members, |member| {
            member.failure(FailureKind::Host).is_some()
        });

        let others = facts.other_control_plane.iter().map(Arc::as_ref);
        let mut control_plane = nodes_where(members, |member| member.node.is_control_plane());
        control_plane.extend(others.clone());

        let mut moving = nodes_where(members, |member| {
            member.is_in_turn() || member.node.cordon.is_some()
        });
        moving.retain(|node| node.is_control_plane());
        moving.extend(others.filter(|node| node.is_moving()));

        Self {
            facts,
            limits,
            unavailable: names(&nodes_where(members, uses_budget)),
            draining: names(&draining).first().copied(),
            lost: names(&lost).first().copied(),
            live_left: limits.max_live.saturating_sub(live.len()),
            host_failure: names(&host_failures).first().copied(),
            canaries_left: limits.canary.as_ref().map(|(left, _)| *left),
            control_plane,
            control_plane_moving: names(&moving),
            zone: leader.map(|node| node.zone()),
            are_others_pending: !pending.is_empty(),
            are_serving_pending: pending.iter().chain(&draining).any(|node| is_serving(node)),
        }
    }

    /// Whether a node that is already being drained may carry on.
    pub fn keep(&self, node: &NodeView) -> Result<(), Wait> {
        unless(&self.limits.stop)?;
        if node.is_unconfigured {
            return Ok(());
        }

        unless(&self.limits.closed)?;

        // Asked at every pass, since another member may go down during a long drain.
        self.check_quorum(node)
    }

    /// Gives the node its turn, if it may have one.
    ///
    /// A new condition goes among the `check_` calls, since the `take_` calls use up a share. One
    /// that must also call off a drain goes in [`Self::keep`].
    pub fn take(&mut self, node: &'a NodeView, disruption: Disruption) -> Result<(), Wait> {
        if node.health == Health::Silent {
            return Err(Wait::Kubelet {
                node: node.name.clone(),
            });
        }
        if disruption == Disruption::None || node.is_unconfigured {
            return unless(&self.limits.stop);
        }

        self.keep(node)?;
        self.check_canary(node)?;
        self.check_own_node(node)?;

        if disruption.needs_drain() {
            self.check_set_aside(node)?;
            self.take_budget(node)?;
        } else {
            self.take_live()?;
        }

        if node.is_ready() {
            self.canaries_left = self.canaries_left.map(|left| left.saturating_sub(1));
        }
        if node.is_control_plane() {
            self.control_plane_moving.push(&node.name);
        }
        Ok(())
    }

    /// A node that is not Ready serves nothing, and may be waiting for just this fix.
    fn check_canary(&self, node: &NodeView) -> Result<(), Wait> {
        match &self.limits.canary {
            Some((_, wait)) if self.canaries_left == Some(0) && node.is_ready() => {
                Err(wait.clone())
            }
            _ => Ok(()),
        }
    }

    fn check_own_node(&self, node: &NodeView) -> Result<(), Wait> {
        let is_own = self.facts.own_node == Some(&node.name);
        if is_own && self.are_others_pending && !node.is_down() {
            return Err(Wait::ControllerGoesLast);
        }

        Ok(())
    }

    /// Someone may be at work on such a node, so it is not the one that an image is tried on.
    fn check_set_aside(&self, node: &NodeView) -> Result<(), Wait> {
        if node.is_set_aside() && self.are_serving_pending {
            return Err(Wait::SetAside);
        }

        Ok(())
    }

    /// An unhealthy member may still hold a vote in etcd, so even it goes alone. The worst off go
    /// first.
    fn check_quorum(&self, node: &NodeView) -> Result<(), Wait> {
        if !node.is_control_plane() {
            return Ok(());
        }

        let is_worse_off = |other: &&&NodeView| node.is_ready() && other.health > node.health;
        let worse_off = self
            .control_plane
            .iter()
            .filter(is_worse_off)
            .map(|other| other.name.as_str());
        let mut obstacles = self.control_plane_moving.iter().copied().chain(worse_off);

        match obstacles.find(|other| *other != node.name) {
            Some(other) => Err(Wait::ControlPlane {
                node: other.to_owned(),
            }),
            None => Ok(()),
        }
    }

    fn take_budget(&mut self, node: &'a NodeView) -> Result<(), Wait> {
        if self.unavailable.contains(&node.name.as_str()) {
            self.check_node_that_is_down(node)?;
        } else {
            self.check_node_that_is_up(node)?;
            self.unavailable.push(&node.name);
            self.zone = Some(node.zone());
        }

        self.draining = Some(&node.name);
        Ok(())
    }

    /// It counts against the budget already. But a cordoned or impaired node still runs pods, and a
    /// whole pool may be so at once.
    fn check_node_that_is_down(&self, node: &NodeView) -> Result<(), Wait> {
        let is_within_budget = self.unavailable.len() <= self.limits.max_unavailable;
        let has_nothing_to_lose = !node.is_ready() && self.limits.is_proven;

        // The image may be why a node has not come back, so no further pods are put at risk.
        let ahead = self.draining.or(self.lost.filter(|_| node.is_ready()));

        match ahead {
            Some(other) if !is_within_budget && !has_nothing_to_lose => Err(Wait::OneAtATime {
                node: other.to_owned(),
            }),
            _ => Ok(()),
        }
    }

    fn check_node_that_is_up(&self, node: &NodeView) -> Result<(), Wait> {
        let limit = self.limits.max_unavailable;
        if self.unavailable.len() >= limit {
            return Err(Wait::Budget {
                limit,
                used_by: some_of(&self.unavailable, 3),
            });
        }

        match self.zone {
            Some(zone) if zone != node.zone() && !node.has_failed() => {
                Err(Wait::Zone(zone.map(str::to_owned)))
            }
            _ => Ok(()),
        }
    }

    fn take_live(&mut self) -> Result<(), Wait> {
        if let Some(node) = self.host_failure {
            return Err(Wait::LiveFailure {
                node: node.to_owned(),
            });
        }

        self.live_left = self.live_left.checked_sub(1).ok_or(Wait::LiveLimit)?;
        Ok(())
    }
}

/// A cordon that this pass lifts still counts, so that the next is placed only after it is gone. A
/// node that failed its check and came back well does not, or no second node could ever be tried.
fn uses_budget(member: &Member<'_>) -> bool {
    let node = member.node;
    let is_out =
        node.is_down() || node.cordon.is_some() || member.failure(FailureKind::Host).is_some();

    is_out && !node.is_unconfigured
}

/// Whether it takes pods, or would but for its turn.
fn is_serving(node: &NodeView) -> bool {
    !node.is_unschedulable || node.cordon == Some(CordonOwner::Ours)
}

/// Whether it is still to go, and can be expected to.
fn is_pending(member: &Member<'_>, facts: &RolloutFacts<'_>) -> bool {
    match member.progress {
        NodeProgress::Done | NodeProgress::Failed(_) | NodeProgress::Unreadable => false,
        NodeProgress::Staged(_) => member.node.health != Health::Silent,
        _ => !progress::is_absent(member.node, facts),
    }
}

fn nodes_where<'a>(
    members: &[Member<'a>],
    is_wanted: impl Fn(&Member<'a>) -> bool,
) -> Vec<&'a NodeView> {
    members
        .iter()
        .filter(|member| is_wanted(member))
        .map(|member| member.node)
        .collect()
}

fn names<'a>(nodes: &[&'a NodeView]) -> Vec<&'a str> {
    nodes.iter().map(|node| node.name.as_str()).collect()
}

fn unless(wait: &Option<Wait>) -> Result<(), Wait> {
    wait.clone().map_or(Ok(()), Err)
}
