//! Which nodes count against `maxUnavailable`, and whether one more may be drained.

use super::facts::RolloutFacts;
use super::limits::Limits;
use super::node::NodeView;
use super::progress::{self, Course, Member, NodeProgress, nodes_where};
use crate::api::node::FailureKind;
use crate::api::some_of;
use crate::api::wait::Wait;

pub struct Budget<'a> {
    limits: &'a Limits,
    /// The nodes that count against `maxUnavailable`.
    unavailable: Vec<&'a str>,
    /// Those of them that still serve, and only have a place kept for their way back.
    returning: Vec<&'a str>,
    /// The nodes that are in a turn which drains them, and have not been given up for lost.
    pub draining: Vec<&'a NodeView>,
    /// One that has been.
    lost: Option<&'a str>,
    /// The zone whose turn it is, if any node is still to go.
    zone: Option<Option<&'a str>>,
}

impl<'a> Budget<'a> {
    /// `next` is the first node that is still to go. Its zone leads, unless a turn is under way.
    pub fn new(
        facts: &RolloutFacts<'_>,
        members: &[Member<'a>],
        limits: &'a Limits,
        next: Option<&'a NodeView>,
    ) -> Self {
        let cordoned = nodes_where(members, |member| member.node.is_in_draining_turn());
        let (lost, draining): (Vec<&NodeView>, Vec<&NodeView>) = cordoned
            .iter()
            .partition(|node| progress::is_overdue(node, facts));

        let drained = nodes_where(members, |member| {
            member.is_in_turn() && member.node.is_in_draining_turn()
        });
        let is_present =
            |node: &&NodeView| !node.written().is_drained || !progress::is_absent(node, facts);
        let leader = drained.into_iter().find(is_present).or(next);

        let returning = nodes_where(members, |member| {
            is_on_its_way_back(member) && !is_out(member)
        });

        Self {
            limits,
            unavailable: names(&nodes_where(members, uses_budget)),
            returning: names(&returning),
            draining,
            lost: lost.first().map(|node| node.name.as_str()),
            zone: leader.map(|node| node.zone()),
        }
    }

    pub fn check(&self, node: &NodeView) -> Result<(), Wait> {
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
    pub fn check_kept_place(&self, node: &NodeView) -> Result<(), Wait> {
        let still_serving = self.returning.iter().filter(|other| **other != node.name);

        if self.unavailable.len() - still_serving.count() > self.limits.max_unavailable {
            return Err(self.used_up());
        }
        Ok(())
    }

    pub fn take(&mut self, node: &'a NodeView) {
        if !self.unavailable.contains(&node.name.as_str()) {
            self.unavailable.push(&node.name);
            self.zone = Some(node.zone());
        }

        self.returning.retain(|other| *other != node.name);
        self.draining.push(node);
    }

    fn used_up(&self) -> Wait {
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
        let mut draining = self.draining.iter().map(|other| other.name.as_str());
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
            return Err(self.used_up());
        }

        match self.zone {
            Some(zone) if zone != node.zone() && !node.has_failed() => {
                Err(Wait::Zone(zone.map(str::to_owned)))
            }
            _ => Ok(()),
        }
    }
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

    let is_out = node.is_in_draining_turn() || (is_unwell && !member.is_held());
    is_out && !node.is_unconfigured
}

fn is_on_its_way_back(member: &Member<'_>) -> bool {
    let has_failed = matches!(member.course, Course::Back(_));

    has_failed && member.progress != NodeProgress::Done && !member.is_held()
}

fn names<'a>(nodes: &[&'a NodeView]) -> Vec<&'a str> {
    nodes.iter().map(|node| node.name.as_str()).collect()
}
