//! Lets the control plane's nodes go one at a time, so that etcd keeps its quorum.

use std::sync::Arc;

use super::facts::RolloutFacts;
use super::node::NodeView;
use super::progress::{Member, nodes_where};
use crate::api::wait::Wait;

pub struct Quorum<'a> {
    /// Of all pools, since they share the quorum.
    control_plane: Vec<&'a NodeView>,
    moving: Vec<&'a str>,
}

impl<'a> Quorum<'a> {
    pub fn new(facts: &'a RolloutFacts<'a>, members: &[Member<'a>]) -> Self {
        let others = facts.other_control_plane.iter().map(Arc::as_ref);
        let mut control_plane = nodes_where(members, |member| member.node.is_control_plane());
        control_plane.extend(others.clone());

        let mut moving = nodes_where(members, |member| {
            member.is_in_turn() || member.node.cordon.is_some() || member.node.turns.open.is_some()
        });
        moving.retain(|node| node.is_control_plane());
        moving.extend(others.filter(|node| node.is_moving()));

        Self {
            control_plane,
            moving: moving.iter().map(|node| node.name.as_str()).collect(),
        }
    }

    /// An unhealthy member may still hold a vote in etcd, so even it goes alone. The worst off go
    /// first.
    pub fn check(&self, node: &NodeView) -> Result<(), Wait> {
        if !node.is_control_plane() {
            return Ok(());
        }

        let is_worse_off = |other: &&&NodeView| node.is_ready() && other.health > node.health;
        let worse_off = self
            .control_plane
            .iter()
            .filter(is_worse_off)
            .map(|other| other.name.as_str());
        let mut obstacles = self.moving.iter().copied().chain(worse_off);

        match obstacles.find(|other| *other != node.name) {
            Some(other) => Err(Wait::ControlPlane {
                node: other.to_owned(),
            }),
            None => Ok(()),
        }
    }

    pub fn take(&mut self, node: &'a NodeView) {
        if node.is_control_plane() {
            self.moving.push(&node.name);
        }
    }
}
