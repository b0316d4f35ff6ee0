//! Which staged nodes may go next, and why the others wait.

use std::sync::Arc;

use anyhow::{Result, bail};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::node::{Health, NodeView};
use super::progress::{self, NodeProgress};
use super::windows::Opening;
use super::{RolloutFacts, Target};
use crate::api::disruption::Disruption;

/// A reason for the `InProgress` condition, and the words for it.
pub type Hold = (&'static str, String);

/// Hands out turns, one node after another in the rollout's order.
pub struct Turns<'a> {
    /// Whether no node has passed on the target yet.
    pub is_trial: bool,
    situation: &'a RolloutFacts<'a>,
    /// Stops every node.
    stop: Option<Hold>,
    /// Stops all but nodes that are joining.
    closed: Option<Hold>,
    budget: usize,
    unavailable: Vec<&'a str>,
    live_left: usize,
    live_failure: Option<&'a str>,
    canaries_left: Option<usize>,
    /// Control-plane nodes that have a turn, and those that are unhealthy.
    control_plane_moving: Vec<&'a str>,
    control_plane_unwell: Vec<&'a str>,
    zone: Option<Option<&'a str>>,
    others_pending: bool,
}

/// A number, or a percentage of `total`. Never less than one, or nothing would ever move.
pub fn share(field: &str, value: &IntOrString, total: usize) -> Result<usize> {
    let count = match value {
        IntOrString::Int(count) => usize::try_from(*count).ok(),
        IntOrString::String(text) => match text.strip_suffix('%') {
            Some(percent) => percent
                .parse::<u16>()
                .ok()
                .map(|percent| total * usize::from(percent) / 100),
            None => text.parse().ok(),
        },
    };
    match count {
        Some(count) => Ok(count.max(1)),
        None => bail!(
            "{field} is {}; write a number such as 2, or a percentage such as 10%",
            serde_json::json!(value)
        ),
    }
}

impl<'a> Turns<'a> {
    pub fn new(
        situation: &'a RolloutFacts<'a>,
        target: &Target,
        nodes: &[(&'a NodeView, NodeProgress<'a>)],
        gates: &Gates,
    ) -> Self {
        let is_active = |node: &NodeView, standing: &NodeProgress<'_>| {
            *standing == NodeProgress::Applying
                || (node.turn.is_some() && matches!(standing, NodeProgress::Ready(_)))
        };
        let active = || {
            nodes
                .iter()
                .filter(|(node, standing)| is_active(node, standing))
                .map(|(node, _)| *node)
        };
        // A cordon that this pass lifts still counts, so that the next is placed only after it is gone.
        let unavailable = nodes.iter().filter(|(node, standing)| {
            !node.is_unconfigured
                && (node.is_down() || node.turn.is_some() || standing.is_setback())
        });
        let pending = || {
            let waiting = nodes.iter().filter(|(_, standing)| {
                !matches!(standing, NodeProgress::Done | NodeProgress::Failed(_))
            });
            waiting.filter(|(node, standing)| {
                matches!(standing, NodeProgress::Ready(_)) && node.health != Health::Silent
                    || !progress::is_absent(node, situation)
            })
        };
        let done = nodes
            .iter()
            .filter(|(_, standing)| *standing == NodeProgress::Done)
            .count();
        let control_plane = || nodes.iter().filter(|(node, _)| node.is_control_plane());
        let live_limit = if target.is_proven || done > 0 {
            gates.live
        } else {
            1
        };
        let present = |node: &&NodeView| {
            !progress::is_absent(node, situation)
                || node
                    .annotations
                    .order
                    .as_ref()
                    .is_none_or(|order| !order.drained)
        };
        let others = || situation.other_control_plane.iter().map(Arc::as_ref);
        Self {
            is_trial: !target.is_proven && !target.is_return && done == 0,
            situation,
            stop: gates.stop.clone(),
            closed: match gates.opening {
                Opening::ClosedUntil(time) => Some((
                    "OutsideWindow",
                    format!("waiting for the maintenance window at {time}"),
                )),
                _ => None,
            },
            budget: gates.budget,
            unavailable: unavailable.map(|(node, _)| node.name.as_str()).collect(),
            live_left: live_limit
                .saturating_sub(active().filter(|node| node.turn.is_none()).count()),
            live_failure: nodes
                .iter()
                .find(|(_, standing)| standing.is_setback())
                .map(|(node, _)| node.name.as_str()),
            canaries_left: gates
                .canaries
                .map(|canaries| canaries.saturating_sub(done + active().count())),
            control_plane_moving: control_plane()
                .filter(|(node, standing)| is_active(node, standing) || node.turn.is_some())
                .map(|(node, _)| *node)
                .chain(others().filter(|node| node.is_moving()))
                .map(|node| node.name.as_str())
                .collect(),
            control_plane_unwell: control_plane()
                .map(|(node, _)| *node)
                .chain(others())
                .filter(|node| node.health != Health::Good)
                .map(|node| node.name.as_str())
                .collect(),
            zone: active()
                .filter(|node| node.turn.is_some())
                .find(present)
                .or_else(|| {
                    pending()
                        .map(|(node, _)| *node)
                        .find(|node| Some(node.name.as_str()) != situation.own_node)
                })
                .map(NodeView::zone),
            others_pending: pending()
                .any(|(node, _)| Some(node.name.as_str()) != situation.own_node),
        }
    }

    /// Whether a node that is already being drained may carry on.
    pub fn keep(&self, node: &NodeView) -> Result<(), Hold> {
        if let Some(hold) = &self.stop {
            return Err(hold.clone());
        }
        if node.is_unconfigured {
            return Ok(());
        }
        if let Some(hold) = &self.closed {
            return Err(hold.clone());
        }

        // Asked at every pass, since another member may go down during a long drain.
        match self.control_plane_obstacle(node) {
            Some(other) => Err((
                "RollingOut",
                format!("waiting for control-plane node {other}"),
            )),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, node: &'a NodeView, disruption: Disruption) -> Result<(), Hold> {
        if node.health == Health::Silent {
            return Err((
                "NodeNotReady",
                "waiting for its kubelet to report".to_owned(),
            ));
        } else if disruption == Disruption::None || node.is_unconfigured {
            return self.stop.clone().map_or(Ok(()), Err);
        }
        self.keep(node)?;
        // A node that is down already has nothing to lose, and may be waiting for just this fix.
        let is_broken = node.health == Health::Bad;
        if self.canaries_left == Some(0) && !is_broken {
            return Err((
                "Soaking",
                "waiting for the canary to pass and soak".to_owned(),
            ));
        } else if self.situation.own_node == Some(&node.name)
            && self.others_pending
            && !is_broken
            && !node.is_down()
        {
            return Err((
                "RollingOut",
                "waiting to go last, as the controller runs here".to_owned(),
            ));
        }
        if disruption.needs_drain() {
            self.take_budget(node)
        } else {
            self.take_live()
        }?;
        self.canaries_left = self.canaries_left.map(|left| left.saturating_sub(1));
        self.control_plane_moving
            .extend(node.is_control_plane().then_some(node.name.as_str()));
        Ok(())
    }

    /// An unhealthy one may still hold a vote in etcd, so even it goes alone.
    fn control_plane_obstacle(&self, node: &NodeView) -> Option<&'a str> {
        let unwell = self
            .control_plane_unwell
            .iter()
            .filter(|_| node.health != Health::Bad);
        self.control_plane_moving
            .iter()
            .chain(unwell)
            .copied()
            .find(|other| node.is_control_plane() && *other != node.name)
    }

    fn take_budget(&mut self, node: &'a NodeView) -> Result<(), Hold> {
        if self.unavailable.contains(&node.name.as_str()) {
            return Ok(());
        } else if self.unavailable.len() >= self.budget {
            let users = crate::api::some_of(&self.unavailable, 3);
            return Err((
                "WaitingForBudget",
                format!(
                    "waiting for its turn: maxUnavailable is {}, used by {users}",
                    self.budget
                ),
            ));
        } else if let Some(zone) = self
            .zone
            .filter(|zone| *zone != node.zone() && !has_failed(node))
        {
            return Err((
                "RollingOut",
                format!("waiting for zone {}", zone.unwrap_or("(none)")),
            ));
        }
        self.unavailable.push(&node.name);
        self.zone = Some(node.zone());
        Ok(())
    }

    fn take_live(&mut self) -> Result<(), Hold> {
        if let Some(failed) = self.live_failure {
            return Err((
                "NodeFailed",
                format!("waiting, since the change failed on {failed}"),
            ));
        }
        self.live_left = self
            .live_left
            .checked_sub(1)
            .ok_or(("RollingOut", "waiting for its turn".to_owned()))?;
        Ok(())
    }
}

/// The limits that hold for the whole pool in this pass.
pub struct Gates {
    pub stop: Option<Hold>,
    pub opening: Opening,
    pub budget: usize,
    pub live: usize,
    /// While the canary has not soaked: how many nodes may take the revision.
    pub canaries: Option<usize>,
}

pub fn has_failed(node: &NodeView) -> bool {
    node.annotations
        .report
        .as_ref()
        .is_some_and(|report| report.has_failed)
}
