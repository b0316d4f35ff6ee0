//! What a pass has decided for one node: its order, its cordon and its line in the status.

use super::node::{CordonOwner, NodeView, Wanted};
use super::own_content::OwnPlan;
use crate::api::rollout::NodeState;
use crate::api::turn::TurnRecord;
use crate::api::wait::Wait;

#[derive(Clone, Debug, PartialEq)]
pub struct NodePlan {
    /// `None` removes all of laminate's marks.
    pub wanted: Option<Wanted>,
    pub state: NodeState,
    pub message: String,
    /// What keeps it from its turn, or from ending it.
    pub wait: Option<Wait>,
    pub evict: bool,
    /// Whether only its place in the line keeps it from being drained.
    pub is_drained_soon: bool,
    /// Whether its state will change again too soon to be worth a write of its own.
    pub is_passing: bool,
    /// `None` leaves the node's record as it is.
    pub turns: Option<TurnRecord>,
    /// `None` leaves what the node's order has of its own content.
    pub own: Option<Box<OwnPlan>>,
    /// The revision whose image, or whose variant, the node is asked to stage.
    pub staged_revision: Option<u64>,
    /// Whether it runs where it was headed, though the pool's checks may not have passed it yet.
    pub has_arrived: bool,
    pub is_done: bool,
}

impl NodePlan {
    pub(super) fn new(wanted: Wanted, state: NodeState, message: impl Into<String>) -> Self {
        Self {
            wanted: Some(wanted),
            state,
            message: message.into(),
            wait: None,
            evict: false,
            is_drained_soon: false,
            is_passing: false,
            turns: None,
            own: None,
            staged_revision: None,
            has_arrived: false,
            is_done: false,
        }
    }

    /// The cordon that the node is to have.
    pub fn cordon(&self) -> Option<CordonOwner> {
        self.wanted.as_ref()?.cordon
    }
}

/// What the node's daemon says that it is doing.
pub(super) fn own_words<'a>(node: &'a NodeView, otherwise: &'a str) -> &'a str {
    match node.annotations.reason.as_str() {
        "" => otherwise,
        reason => reason,
    }
}
