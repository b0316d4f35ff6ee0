//! Whether a node that has staged the target may go now, and if not, what it waits for.
//!
//! This is where a node's turn is decided. Nodes ask one after another, in the rollout's order, and
//! each turn that is given uses up a share of the pool's `limits`. The `gates` are asked between
//! [`Turns::check`] and [`Turns::take`], so that a node which they turn away uses up nothing.

use super::budget::Budget;
use super::facts::RolloutFacts;
use super::gates;
use super::limits::Limits;
use super::node::{CordonOwner, Health, NodeView};
use super::own_content::Untried;
use super::probing::Probing;
use super::progress::{self, Course, Member, NodeProgress, nodes_where};
use super::quorum::Quorum;
use crate::api::disruption::Disruption;
use crate::api::node::FailureKind;
use crate::api::wait::Wait;

pub struct Turns<'a> {
    facts: &'a RolloutFacts<'a>,
    limits: &'a Limits,
    budget: Budget<'a>,
    quorum: Quorum<'a>,
    live_left: usize,
    is_pool_of_one: bool,
    /// Whether some node is trying the target, and none has passed on it.
    is_trial_under_way: bool,
    /// A node whose host could not make the change. The next may be no better off.
    host_failure: Option<&'a str>,
    canaries_left: Option<usize>,
    pub untried: Untried<'a>,
    /// The earliest group of `order` that has not finished, with a node of it that has not.
    group: Option<(usize, &'a str)>,
    /// Whether any node but the controller's own is still to go.
    are_others_pending: bool,
    /// Whether a node that nobody has cordoned is still to go, or is in its turn.
    are_serving_pending: bool,
}

impl<'a> Turns<'a> {
    pub fn new(members: &[Member<'a>], limits: &'a Limits, probing: &Probing<'a>) -> Self {
        let facts = probing.facts;
        let live = nodes_where(members, |member| {
            let has_turn = member.is_in_turn() || member.node.turns.open.is_some();
            has_turn && !member.node.is_in_draining_turn()
        });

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

        let budget = Budget::new(facts, members, limits, pending.first().copied());
        let are_serving_pending = pending
            .iter()
            .chain(&budget.draining)
            .any(|node| is_serving(node));

        let host_failures = nodes_where(members, |member| {
            member.failure(FailureKind::Host).is_some() && !member.is_held()
        });

        Self {
            facts,
            limits,
            budget,
            quorum: Quorum::new(facts, members),
            live_left: limits.max_live.saturating_sub(live.len()),
            is_pool_of_one: members.len() == 1,
            is_trial_under_way: !limits.is_proven && members.iter().any(Member::is_in_turn),
            host_failure: host_failures.first().map(|node| node.name.as_str()),
            canaries_left: limits.canary.as_ref().map(|(left, _)| *left),
            untried: Untried::new(facts, probing.target, members),
            group: leading.map(|member| (member.group, member.node.name.as_str())),
            are_others_pending: !pending.is_empty(),
            are_serving_pending,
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
        self.quorum.check(member.node)
    }

    /// The same for a node that a gate's Job is preparing. It is not cordoned yet, and so must still
    /// fit in the budget.
    pub fn keep_preparing(&self, member: &Member<'_>, drains: bool) -> Result<(), Wait> {
        check_kubelet(member.node)?;
        self.keep(member)?;

        if drains && !member.node.is_down() {
            self.budget.check_kept_place(member.node)?;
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
            self.budget.check(node)
        } else {
            self.check_live(member)
        }
    }

    /// Whether a node that has not staged yet may have a live turn. Its daemon may be down, so it gets
    /// no place that the rest of the pool would have to wait for.
    pub fn allows_ahead(&self, member: &Member<'_>) -> bool {
        let is_content_on_trial = self.untried.is_on_trial(member);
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
            self.budget.take(node);
        } else if !has_live_place(node) {
            self.live_left = self.live_left.saturating_sub(1);
        }

        self.untried.take(member);
        self.is_trial_under_way = !self.limits.is_proven;
        if node.is_ready() && member.course == Course::Forward {
            self.canaries_left = self.canaries_left.map(|left| left.saturating_sub(1));
        }
        self.quorum.take(node);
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

/// A node that is still being checked on an earlier edit goes on to the next in the same place. So
/// a fix reaches it without waiting for the check to fail.
fn has_live_place(node: &NodeView) -> bool {
    node.open_turn_drains() == Some(false)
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

fn unless(wait: &Option<Wait>) -> Result<(), Wait> {
    wait.clone().map_or(Ok(()), Err)
}
