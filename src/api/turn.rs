//! What the controller remembers of a node's gates and checks: on the Node, and on each Job.
//!
//! Both are the annotation `laminate.dev/turn.v1`, which no daemon reads. A Node's record is written
//! together with its cordon or its permission, so the two never disagree. A pool without gate Jobs
//! and without checks has none.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::node::Goal;
use super::probe::Role;

/// On a Node. Its parts are boxed, since most nodes of a fleet have none of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TurnRecord {
    /// While there is one, the node keeps its place in the budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open: Option<Box<Turn>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_check: Option<Box<FailedCheck>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_gate: Option<Box<FailedGate>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    /// The turn's Jobs are named after this, so that none can be started twice.
    pub id: String,
    pub pool: String,
    pub goal: Goal,
    /// The number of the goal's revision. The original image has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    pub drains: bool,
    pub phase: TurnPhase,
    /// When the phase began.
    pub since: Timestamp,
    /// The gates or checks of this phase that have passed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub passed: BTreeSet<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TurnPhase {
    /// The gates' Jobs run. The node is not touched yet.
    Preparing,
    /// The node is being drained, or is applying.
    Moving,
    /// It runs the goal and takes pods again, and the checks are asked.
    Checking,
}

/// It stands while the pool's target is `goal`, and no retry is asked for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedCheck {
    pub goal: Goal,
    /// The order's `retry` when the check failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry: Option<String>,
    /// The revision that the node goes back to meanwhile, if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub back_to: Option<u64>,
    /// Which check, and what it saw.
    pub message: String,
}

/// A gate's Job that failed, and so ended a turn towards `goal`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FailedGate {
    pub goal: Goal,
    pub gate: String,
    pub message: String,
    /// How many of the node's turns have ended so.
    pub tries: u32,
    /// When the back-off ends.
    pub until: Timestamp,
}

/// On a Job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct JobRecord {
    /// The [`Turn::id`].
    pub turn: String,
    pub pool: String,
    pub node: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revision: Option<u64>,
    pub role: Role,
    /// The name of the gate or check.
    pub probe: String,
    /// On a gate's Job: the checks whose Jobs have yet to be started. The debt is kept here and not
    /// on the Node, which may be deleted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owed: Vec<OwedCheck>,
    /// On a check's Job: whether the turn had ended without it, so that it judges nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub only_undoes: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OwedCheck {
    pub name: String,
    pub cron_job: String,
}

impl TurnRecord {
    /// A record that someone has garbled counts as none. What its turn owes is still on its Jobs.
    pub fn read(text: &str) -> Self {
        serde_json::from_str(text).unwrap_or_default()
    }

    /// `None` if there is nothing to remember.
    pub fn to_annotation(&self) -> Option<String> {
        if *self == Self::default() {
            return None;
        }

        serde_json::to_string(self).ok()
    }
}

impl Turn {
    pub fn enter(&self, phase: TurnPhase, now: Timestamp) -> Self {
        if self.phase == phase {
            return self.clone();
        }

        Self {
            phase,
            since: now,
            passed: BTreeSet::new(),
            ..self.clone()
        }
    }
}
