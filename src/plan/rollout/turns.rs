//! Whether a node that has staged the target may go now, and if not, what it waits for.
//!
//! This is where a node's turn is decided. Nodes ask one after another, in the rollout's order, and
//! each turn that is given uses up a share of the pool's `limits`. The `gates` are asked between
//! [`Turns::check`] and [`Turns::take`], so that a node which they turn away uses up nothing.

use std::sync::Arc;

use super::facts::RolloutFacts;
use super::gates;
use super::limits::Limits;
use super::node::{CordonOwner, Health, NodeView};
use super::own_content::Untried;
use super::probing::Probing;
use super::progress::{self, Course, Member, NodeProgress};
use crate::api::disruption::Disruption;
use crate::api::node::FailureKind;
use crate::api::some_of;
use crate::api::wait::Wait;

pub struct Turns<'a> {
    facts: &'a RolloutFacts<'a>,
    limits: &'a Limits,
    /// The nodes that count against `maxUnavailable`.
    unavailable: Vec<&'a str>,
    /// Those of them that still serve, and only have a place kept for their way back.
    returning: Vec<&'a str>,
    /// The nodes that are in a turn which drains them, and have not been given up for lost.
    draining: Vec<&'a str>,
    /// One that has been.
    lost: Option<&'a str>,
    live_left: usize,
    is_pool_of_one: bool,
    /// Whether some node is trying the target, and none has passed on it.
    is_trial_under_way: bool,
    /// A node whose host could not make the change. The next may be no better off.
    host_failure: Option<&'a str>,
    canaries_left: Option<usize>,
    pub untried: Untried<'a>,
    /// Of all pools, since they share the quorum.
    control_plane: Vec<&'a NodeView>,
    control_plane_moving: Vec<&'a str>,
    /// The earliest group of `order` that has not finished, with a node of it that has not.
    group: Option<(usize, &'a str)>,
    /// The zone whose turn it is, if any node is still to go.
    zone: Option<Option<&'a str>>,
    /// Whether any node but the controller's own is still to go.
    are_others_pending: bool,
    /// Whether a node that nobody has cordoned is still to go, or is in its turn.
    are_serving_pending: bool,
}

impl<'a> Turns<'a> {
    pub fn new(members: &[Member<'a>], limits: &'a Limits, probing: &Probing<'a>) -> Self {
        let facts = probing.facts;
        let drained = nodes_where(members, |member| {
            member.is_in_turn() && is_in_draining_turn(member.node)
        });
        let live = nodes_where(members, |member| {
            let has_turn = member.is_in_turn() || member.node.turns.open.is_some();
            has_turn && !is_in_draining_turn(member.node)
        });

        let cordoned = nodes_where(members, |member| is_in_draining_turn(member.node));
        let (lost, draining): (Vec<&NodeView>, Vec<&NodeView>) = cordoned
            .iter()
            .partition(|node| progress::is_overdue(node, facts));

        let unfinished = members
            .iter()
            .filter(|member| holds_up_later_groups(member, probing));
        let leading = unfinished.min_by_key(|member| member.group);

        // Within a group, nobody waits for a node that a gate keeps waiting.
        let mut pending = nodes_where(members, |member| {
            let is_leading = leading.is_some_and(|leading| leading.group == member.group);
            is_leading && is_pending(member, facts) && !is_gated(member, probing)
        });
        pending.retain(|node| facts.own_node != Some(&node.name));
        let is_present =
            |node: &&&NodeView| !node.written().is_drained || !progress::is_absent(node, facts);
        let leader = drained.iter().find(is_present).or(pending.first());

        let host_failures = nodes_where(members, |member| {
            member.failure(FailureKind::Host).is_some() && !member.is_held()
        });

        let others = facts.other_control_plane.iter().map(Arc::as_ref);
        let mut control_plane = nodes_where(members, |member| member.node.is_control_plane());
        control_plane.extend(others.clone());

        let mut moving = nodes_where(members, |member| {
            member.is_in_turn() || member.node.cordon.is_some() || member.node.turns.open.is_some()
        });
        moving.retain(|node| node.is_control_plane());
        moving.extend(others.filter(|node| node.is_moving()));

        Self {
            facts,
            limits,
            unavailable: names(&nodes_where(members, uses_budget)),
            returning: names(&nodes_where(members, |member| {
                is_on_its_way_back(member) && !is_out(member)
            })),
            draining: names(&draining),
            lost: names(&lost).first().copied(),
            live_left: limits.max_live.saturating_sub(live.len()),
            is_pool_of_one: members.len() == 1,
            is_trial_under_way: !limits.is_proven && members.iter().any(Member::is_in_turn),
            host_failure: names(&host_failures).first().copied(),
            canaries_left: limits.canary.as_ref().map(|(left, _)| *left),
            untried: Untried::new(facts, probing.target, members),
            control_plane,
            control_plane_moving: names(&moving),
            group: leading.map(|member| (member.group, member.node.name.as_str())),
            zone: leader.map(|node| node.zone()),
            are_others_pending: !pending.is_empty(),
            are_serving_pending: pending.iter().chain(&draining).any(|node| is_serving(node)),
        }
    }

    /// Whether a node that is already being drained may carry on.
    pub fn keep(&self, member: &Member<'_>) -> Result<(), Wait> {
        self.check_stops(member)?;
        if member.node.is_unconfigured {
            return Ok(());
        }

        unless(&self.limits.closed)?;

        // Asked at every pass, since another member may go down during a long drain.
        self.check_quorum(member.node)
    }

    /// The same for a node that a gate's Job is preparing. It is not cordoned yet, and so must still
    /// fit in the budget.
    pub fn keep_preparing(&self, member: &Member<'_>, drains: bool) -> Result<(), Wait> {
        check_kubelet(member.node)?;
        self.keep(member)?;

        if drains && !member.node.is_down() {
            self.check_kept_place(member.node)?;
        }
        Ok(())
    }

    /// Whether the node may have a turn, as far as the pool's own rules go.
    ///
    /// A new condition goes here. One that must also call off a drain goes in [`Self::keep`].
    pub fn check(&self, member: &Member<'_>, disruption: Disruption) -> Result<(), Wait> {
        let node = member.node;

        check_kubelet(node)?;
        if takes_no_share(node, disruption) {
            return self.check_stops(member);
        }
        self.keep(member)?;

        // A node that has failed a check waits for nobody's place in the line.
        if member.course == Course::Forward {
            self.check_canary(node)?;
            self.check_group(member)?;
            self.untried.check(member)?;
            self.check_own_node(node)?;
        }

        if disruption.needs_drain() {
            self.check_set_aside(node)?;
            self.check_budget(node)
        } else {
            self.check_live(member)
        }
    }

    /// Whether a node that has not staged yet may have a live turn. Its daemon may be down, so it gets
    /// no place that the rest of the pool would have to wait for.
    pub fn allows_ahead(&self, member: &Member<'_>) -> bool {
        let is_content_on_trial = member.route.is_untried && !self.untried.is_proven;
        let is_awaited = self.live_left <= 1 || self.limits.canary.is_some() || is_content_on_trial;

        (self.is_pool_of_one || !is_awaited) && self.check(member, Disruption::Live).is_ok()
    }

    /// Uses up the share of a node that has passed [`Self::check`].
    pub fn take(&mut self, member: &Member<'a>, disruption: Disruption) {
        let node = member.node;
        if takes_no_share(node, disruption) {
            return;
        }

        if disruption.needs_drain() {
            self.take_budget(node);
        } else if !has_live_place(node) {
            self.live_left = self.live_left.saturating_sub(1);
        }

        self.untried.take(member);
        self.is_trial_under_way = !self.limits.is_proven;
        if node.is_ready() && member.course == Course::Forward {
            self.canaries_left = self.canaries_left.map(|left| left.saturating_sub(1));
        }
        if node.is_control_plane() {
            self.control_plane_moving.push(&node.name);
        }
    }

    /// What nothing gets past.
    fn check_stops(&self, member: &Member<'_>) -> Result<(), Wait> {
        unless(&held(member.node))?;

        if member.course == Course::Forward {
            unless(&self.limits.barred)?;
        }
        unless(&self.limits.stop)
    }

    /// A broken node counts against the budget, so the earlier groups may be waiting for its fix.
    fn check_group(&self, member: &Member<'_>) -> Result<(), Wait> {
        match self.group {
            Some((group, node)) if group < member.group && !member.node.is_broken() => {
                Err(Wait::Order {
                    node: node.to_owned(),
                })
            }
            _ => Ok(()),
        }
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

    fn check_budget(&self, node: &NodeView) -> Result<(), Wait> {
        if !self.unavailable.contains(&node.name.as_str()) {
            self.check_node_that_is_up(node)
        } else if node.is_down() {
            self.check_node_that_is_down(node)
        } else {
            self.check_kept_place(node)
        }
    }

    /// For a node that counts already, and still serves. Others may have gone down since it got its
    /// place.
    fn check_kept_place(&self, node: &NodeView) -> Result<(), Wait> {
        let still_serving = self.returning.iter().filter(|other| **other != node.name);

        if self.unavailable.len() - still_serving.count() > self.limits.max_unavailable {
            return Err(self.budget_is_used());
        }
        Ok(())
    }

    fn take_budget(&mut self, node: &'a NodeView) {
        if !self.unavailable.contains(&node.name.as_str()) {
            self.unavailable.push(&node.name);
            self.zone = Some(node.zone());
        }

        self.returning.retain(|other| *other != node.name);
        self.draining.push(&node.name);
    }

    fn budget_is_used(&self) -> Wait {
        Wait::Budget {
            limit: self.limits.max_unavailable,
            used_by: some_of(&self.unavailable, 3),
        }
    }

    /// It counts against the budget already. But a cordoned or impaired node still runs pods, and a
    /// whole pool may be so at once.
    fn check_node_that_is_down(&self, node: &NodeView) -> Result<(), Wait> {
        let is_within_budget = self.unavailable.len() <= self.limits.max_unavailable;
        let has_nothing_to_lose = !node.is_ready() && self.limits.is_proven;

        // The image may be why a node has not come back, so no further pods are put at risk.
        let mut draining = self.draining.iter().copied();
        let draining = draining.find(|other| *other != node.name);
        let ahead = draining.or(self.lost.filter(|_| node.is_ready()));

        match ahead {
            Some(other) if !is_within_budget && !has_nothing_to_lose => Err(Wait::OneAtATime {
                node: other.to_owned(),
            }),
            _ => Ok(()),
        }
    }

    fn check_node_that_is_up(&self, node: &NodeView) -> Result<(), Wait> {
        if self.unavailable.len() >= self.limits.max_unavailable {
            return Err(self.budget_is_used());
        }

        match self.zone {
            Some(zone) if zone != node.zone() && !node.has_failed() => {
                Err(Wait::Zone(zone.map(str::to_owned)))
            }
            _ => Ok(()),
        }
    }

    fn check_live(&self, member: &Member<'_>) -> Result<(), Wait> {
        if let Some(node) = self.host_failure {
            return Err(Wait::LiveFailure {
                node: node.to_owned(),
            });
        }

        let may_reuse_place = has_live_place(member.node) && !self.is_trial_under_way;
        if self.live_left == 0 && !may_reuse_place {
            return Err(Wait::LiveLimit);
        }
        Ok(())
    }
}

pub fn held(node: &NodeView) -> Option<Wait> {
    Some(Wait::Held {
        reason: node.hold.clone()?,
        node: node.name.clone(),
    })
}

fn check_kubelet(node: &NodeView) -> Result<(), Wait> {
    if node.health == Health::Silent {
        return Err(Wait::Kubelet {
            node: node.name.clone(),
        });
    }

    Ok(())
}

fn takes_no_share(node: &NodeView, disruption: Disruption) -> bool {
    disruption == Disruption::None || node.is_unconfigured
}

fn is_in_draining_turn(node: &NodeView) -> bool {
    node.cordon.is_some() || node.open_turn_drains() == Some(true)
}

/// A node that is still being checked on an earlier edit goes on to the next in the same place. So
/// a fix reaches it without waiting for the check to fail.
fn has_live_place(node: &NodeView) -> bool {
    node.open_turn_drains() == Some(false)
}

fn uses_budget(member: &Member<'_>) -> bool {
    is_out(member) || is_on_its_way_back(member)
}

/// A cordon or a turn that this pass ends still counts, so that the next begins only after it is
/// gone. A node that failed a check and came back well does not, or no second node could ever be
/// tried. Nor does one that is held, which is how an administrator lets the rest go past it.
fn is_out(member: &Member<'_>) -> bool {
    let node = member.node;
    let is_unwell = node.is_down() || member.failure(FailureKind::Host).is_some();

    let is_out = is_in_draining_turn(node) || (is_unwell && !member.is_held());
    is_out && !node.is_unconfigured
}

fn is_on_its_way_back(member: &Member<'_>) -> bool {
    let has_failed = matches!(member.course, Course::Back(_));

    has_failed && member.progress != NodeProgress::Done && !member.is_held()
}

/// Going forward, a group has not been tried until all of it has passed. Going back, the later
/// groups wait only for nodes that can be expected to move.
fn holds_up_later_groups(member: &Member<'_>, probing: &Probing) -> bool {
    if probing.target.is_going_back {
        return is_pending(member, probing.facts);
    }

    !member.is_done() && !member.is_left_out()
}

fn is_gated(member: &Member<'_>, probing: &Probing) -> bool {
    let NodeProgress::Staged(disruption) = member.progress else {
        return false;
    };
    let occasion = probing.occasion(member, disruption.needs_drain());

    !member.is_in_turn() && gates::was_closed(member, occasion, probing.facts)
}

/// Whether it takes pods, or would but for its turn.
fn is_serving(node: &NodeView) -> bool {
    !node.is_unschedulable || node.cordon == Some(CordonOwner::Ours)
}

/// Whether it is still to go, and can be expected to.
fn is_pending(member: &Member<'_>, facts: &RolloutFacts<'_>) -> bool {
    match member.progress {
        _ if member.is_left_out() => false,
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
