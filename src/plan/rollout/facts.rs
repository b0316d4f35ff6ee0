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
use crate::plan::probe::answers::Answers;
use crate::plan::probe::jobs::Jobs;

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
    pub answers: &'a Answers,
    pub jobs: &'a Jobs,
    pub now: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Target {
    /// The pool's image. A node's own goal is in its `Route`.
    pub goal: Goal,
    /// Whether it took a drain to get here from the previous target.
    pub drains: bool,
    /// Whether that was a live change. A change of nothing is neither.
    pub is_live: bool,
    /// A node must have published its key before it can be given these.
    pub has_secrets: bool,
    /// Whether any node has passed its check on it.
    pub is_proven: bool,
    /// A return to an image that the pool has run needs no canary.
    pub is_return: bool,
    /// Whether it is a rollback, which Prometheus is not asked about.
    pub is_going_back: bool,
    /// Whether it is a rollback that skips windows and the canary.
    pub is_hurried: bool,
    /// Once its rollout has ended, a node that fails on it harms only itself.
    pub can_fail: bool,
    pub soak: Soak,
    /// Why no further node may take it.
    pub barred: Option<Wait>,
    /// What the earlier pool has yet to do. Nodes download meanwhile.
    pub after: Option<Wait>,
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
            drains: true,
            is_live: false,
            has_secrets: false,
            is_proven: true,
            is_return: true,
            is_going_back: true,
            is_hurried: false,
            can_fail: true,
            soak: Soak::default(),
            barred: None,
            after: None,
        }
    }
}
