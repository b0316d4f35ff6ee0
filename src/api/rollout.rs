//! The rollout's part of a LayeredPool: its settings and its status.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::span::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutSpec {
    /// Units that must be active for a node to pass its check.
    pub healthy_units: Vec<String>,
    /// How long a node has to pass its check, from the end of its drain.
    pub node_timeout: Span,
    /// How many failed nodes condemn a revision that one node has passed.
    #[schemars(range(min = 1))]
    pub failure_threshold: u32,
    pub on_failure: OnFailure,
}

impl Default for RolloutSpec {
    fn default() -> Self {
        Self {
            healthy_units: vec!["kubelet.service".to_owned()],
            node_timeout: Span::seconds(15 * 60),
            failure_threshold: 2,
            on_failure: OnFailure::Rollback,
        }
    }
}

/// Whether a bad revision returns the pool to its last good one, or only stops the rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnFailure {
    Rollback,
    Halt,
}

/// Where the pool's nodes stand.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodesStatus {
    pub total: u32,
}
