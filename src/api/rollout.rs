//! The rollout's part of a LayeredPool: its settings and its status.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::probe::{Check, Probe};
use super::span::Span;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RolloutSpec {
    /// The nodes that go first, and how long they must stay healthy before the rest follow.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
    /// When nodes may be disturbed. With none, at any time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub windows: Vec<Window>,
    /// How many nodes may download at once: a number or a percentage.
    pub max_staging: IntOrString,
    /// How many nodes may take a change that needs no drain at once: a number or a percentage.
    pub max_live: IntOrString,
    /// How a node is emptied of its pods before a change that needs that.
    pub drain: DrainSpec,
    /// Units that must be active for a node to pass its check.
    pub healthy_units: Vec<String>,
    /// How long a node has to pass its check, from the end of its drain.
    pub node_timeout: Span,
    /// How many failed nodes condemn a revision that one node has passed.
    #[schemars(range(min = 1))]
    pub failure_threshold: u32,
    pub on_failure: OnFailure,
    /// The pool that must have tried an edit before this one takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<After>,
    /// Groups of nodes, each of which finishes before the next begins. Nodes in none go last.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub order: Vec<LabelSelector>,
    /// Asked before each node's turn. One that objects delays the turn.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub gates: Vec<Probe>,
    /// Asked after each node's turn. One that does not pass within `nodeTimeout` fails the node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub checks: Vec<Check>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct After {
    /// Another layered pool.
    pub pool: String,
    /// How long that pool must stay well once it has finished.
    #[serde(default)]
    pub soak: Span,
}

impl Default for RolloutSpec {
    fn default() -> Self {
        Self {
            canary: None,
            windows: Vec::new(),
            max_staging: IntOrString::Int(10),
            max_live: IntOrString::String("25%".to_owned()),
            drain: DrainSpec::default(),
            healthy_units: vec!["kubelet.service".to_owned()],
            node_timeout: Span::seconds(15 * 60),
            failure_threshold: 2,
            on_failure: OnFailure::Rollback,
            after: None,
            order: Vec::new(),
            gates: Vec::new(),
            checks: Vec::new(),
        }
    }
}

/// Whether a bad revision returns the pool to its last good one, or only stops the rollout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OnFailure {
    Rollback,
    Halt,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Canary {
    /// How many nodes go first.
    pub nodes: u32,
    /// How long they must then stay healthy, such as `10m`.
    pub soak: Span,
}

impl Default for Canary {
    fn default() -> Self {
        Self {
            nodes: 1,
            soak: Span::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which the window opens, such as `Sat`. With none, every day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub days: Vec<String>,
    /// `HH:MM`
    pub start: String,
    /// `HH:MM`. If it is not after the start, it is on the next day.
    pub end: String,
    /// An IANA name, such as `Europe/Berlin`. The default is UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DrainSpec {
    /// Also evict pods that no controller would make again.
    pub force: bool,
}

/// Where the pool's nodes stand. Each list is capped; `counts` has the full numbers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodesStatus {
    /// How many nodes the pool has.
    pub total: u32,
    /// How many nodes are in each state, also where its list is cut short.
    pub counts: BTreeMap<String, u32>,
    /// Nodes that run their target, and have passed their check.
    pub installed: Vec<String>,
    /// Nodes that are in their turn.
    pub installing: Vec<String>,
    /// Nodes that are downloading their target, or wait for a turn.
    pub waiting_to_install: Vec<String>,
    /// Nodes that have refused their target, or have failed on it.
    pub failed_to_install: Vec<String>,
    /// Nodes that are returning to their original image.
    pub uninstalling: Vec<String>,
    /// Nodes that wait for their turn to return to it.
    pub waiting_to_uninstall: Vec<String>,
    /// Nodes that could not return to it.
    pub failed_to_uninstall: Vec<String>,
    /// What each listed node is doing or waiting for.
    pub messages: BTreeMap<String, String>,
    /// What nodes wait for, the commonest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub waits: Vec<NodesWaiting>,
    /// How fast the rollout under way has gone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pace: Option<Pace>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodesWaiting {
    /// As the `InProgress` condition would give it.
    pub reason: String,
    /// How many nodes wait for this.
    pub count: u32,
    /// The message of the first of them.
    pub message: String,
}

/// Time in which no node has a turn, as in a soak or outside a window, is not counted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Pace {
    /// The revision that is being rolled out.
    pub revision: u64,
    /// How many nodes needed no turn, or had theirs before this was counted.
    pub done_at_start: u32,
    /// The time in which some node had a turn, up to `busySince`.
    pub busy_milliseconds: u64,
    /// Set while some node has a turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub busy_since: Option<Timestamp>,
}

/// A node's place in a rollout: the list that it is in, and the value of its state label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeState {
    Installed,
    Installing,
    WaitingToInstall,
    FailedToInstall,
    Uninstalling,
    WaitingToUninstall,
    FailedToUninstall,
}

impl NodeState {
    pub const ALL: [Self; 7] = [
        Self::Installed,
        Self::Installing,
        Self::WaitingToInstall,
        Self::FailedToInstall,
        Self::Uninstalling,
        Self::WaitingToUninstall,
        Self::FailedToUninstall,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Installed => "installed",
            Self::Installing => "installing",
            Self::WaitingToInstall => "waitingToInstall",
            Self::FailedToInstall => "failedToInstall",
            Self::Uninstalling => "uninstalling",
            Self::WaitingToUninstall => "waitingToUninstall",
            Self::FailedToUninstall => "failedToUninstall",
        }
    }

    pub fn is_failed(self) -> bool {
        matches!(self, Self::FailedToInstall | Self::FailedToUninstall)
    }
}

impl NodesStatus {
    pub const LISTED: usize = 50;
    pub const MESSAGE_LIMIT: usize = 600;

    pub fn new<'a>(nodes: impl Iterator<Item = (&'a str, NodeState, &'a str)>) -> Self {
        let mut status = Self {
            counts: NodeState::ALL
                .map(|place| (place.as_str().to_owned(), 0))
                .into(),
            ..Self::default()
        };
        for (name, place, message) in nodes {
            status.total += 1;
            status
                .counts
                .entry(place.as_str().to_owned())
                .and_modify(|count| *count += 1);
            let list = match place {
                NodeState::Installed => &mut status.installed,
                NodeState::Installing => &mut status.installing,
                NodeState::WaitingToInstall => &mut status.waiting_to_install,
                NodeState::FailedToInstall => &mut status.failed_to_install,
                NodeState::Uninstalling => &mut status.uninstalling,
                NodeState::WaitingToUninstall => &mut status.waiting_to_uninstall,
                NodeState::FailedToUninstall => &mut status.failed_to_uninstall,
            };
            if list.len() < Self::LISTED {
                list.push(name.to_owned());
                if !message.is_empty() {
                    status
                        .messages
                        .insert(name.to_owned(), super::clip(message, Self::MESSAGE_LIMIT));
                }
            }
        }
        status
    }

    pub fn count(&self, place: NodeState) -> u32 {
        self.counts.get(place.as_str()).copied().unwrap_or(0)
    }
}
