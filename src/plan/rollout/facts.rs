//! What a rollout is decided from, besides its nodes.
//!
//! `plan::pool` gathers these from the pool, its LayeredPool and its target revision.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::node::NodeView;
use crate::api::node::{Goal, Order};
use crate::api::rollout::RolloutSpec;
use crate::api::wait::Wait;
use crate::plan::drain::Drain;

pub struct RolloutFacts<'a> {
    pub spec: &'a RolloutSpec,
    pub is_paused: bool,
    pub max_unavailable: Option<&'a IntOrString>,
    /// The parts of an order that are the same for every node.
    pub order: &'a Order,
    /// Where the controller runs.
    pub own_node: Option<&'a str>,
    /// The control-plane nodes that are in other pools, or in none. They share the quorum.
    pub other_control_plane: &'a [Arc<NodeView>],
    pub drains: &'a BTreeMap<String, Drain>,
    pub now: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Target {
    pub goal: Goal,
    /// A node must have published its key before it can be given these.
    pub has_secrets: bool,
    /// Whether any node has passed its check on it.
    pub is_proven: bool,
    /// A return to an image that the pool has run needs no canary.
    pub is_return: bool,
    /// Once its rollout has ended, a node that fails on it harms only itself.
    pub can_fail: bool,
    pub soak: Soak,
    /// Why no further node may take it.
    pub barred: Option<Wait>,
}

/// How far the canary has got. It is kept in the revision's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Soak {
    pub canaries: Vec<String>,
    /// Since when all of them have run the revision, and been healthy.
    pub since: Option<Timestamp>,
    /// Since when one that had passed has been unhealthy.
    pub down_since: Option<Timestamp>,
    pub is_over: bool,
}

impl Target {
    /// What each node ran before laminate.
    pub fn original() -> Self {
        Self {
            goal: Goal::Original,
            has_secrets: false,
            is_proven: true,
            is_return: true,
            can_fail: true,
            soak: Soak::default(),
            barred: None,
        }
    }
}
