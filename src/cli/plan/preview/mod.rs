//! What `plan` says of one pool. Its fields are the JSON that scripts read.
//!
//! `text` and `markdown` put it in words.

pub mod markdown;
pub mod node_groups;
mod text;

use serde::Serialize;

use self::node_groups::NodeGroups;
use crate::api::disruption::Disruption;
use crate::api::reference::ImageRef;
use crate::cli::changes::Changes;
use crate::plan::disruption::Verdict;

pub const BUILD_REBOOTS: &str = "a container build changes the system";

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Preview {
    pub pool: String,
    /// Whether the pool would get a new revision.
    pub changed: bool,
    pub take_over: bool,
    /// The BuildConfig of the first container build that would run.
    pub build: Option<String>,
    /// Unknown until that build has run.
    pub image: Option<ImageRef>,
    pub disruption: Disruption,
    pub reason: String,
    pub actions: Vec<String>,
    /// What only a node can tell. One on which any of these holds drains and reboots instead.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<String>,
    /// Whether `builtIn: Extended` could spare the reboot.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub live_if_extended: bool,
    pub nodes: NodeCounts,
    /// Of the nodes with content of their own. `nodes` counts them too.
    #[serde(skip_serializing_if = "NodeGroups::is_empty")]
    pub node_groups: NodeGroups,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
    #[serde(flatten)]
    pub changes: Changes,
}

#[derive(Default, Serialize)]
pub struct NodeCounts {
    pub unchanged: usize,
    pub live: usize,
    pub drain: usize,
    pub reboot: usize,
}

impl Preview {
    /// The caller fills in what neither of these says.
    pub fn new(pool: String, verdict: Verdict, changes: Changes) -> Self {
        Self {
            pool,
            changed: false,
            take_over: false,
            build: None,
            image: None,
            disruption: verdict.disruption,
            unless: verdict.conditions(),
            live_if_extended: verdict.is_live_if_extended,
            reason: verdict.reason,
            actions: verdict.steps.iter().map(ToString::to_string).collect(),
            nodes: NodeCounts::default(),
            node_groups: NodeGroups::default(),
            notes: Vec::new(),
            warnings: Vec::new(),
            changes,
        }
    }

    /// The preview then costs what its worst node does.
    pub fn add_groups(&mut self, groups: NodeGroups) {
        if let Some(worst) = groups.worst()
            && worst.disruption > self.disruption
        {
            self.disruption = worst.disruption;
            self.reason.clone_from(&worst.reason);
            self.actions.clone_from(&worst.actions);
            self.live_if_extended = true;
        }

        for group in groups.iter() {
            self.live_if_extended &=
                group.disruption != Disruption::Reboot || group.live_if_extended;
            for condition in &group.unless {
                if !self.unless.contains(condition) {
                    self.unless.push(condition.clone());
                }
            }
        }
        if self.disruption == Disruption::Reboot {
            self.unless.clear();
        } else {
            self.live_if_extended = false;
        }

        self.warnings.extend(groups.warnings());
        self.node_groups = groups;
    }
}

impl NodeCounts {
    pub fn add(&mut self, disruption: Disruption, count: usize) {
        match disruption {
            Disruption::None => self.unchanged += count,
            Disruption::Live => self.live += count,
            Disruption::Drain => self.drain += count,
            Disruption::Reboot => self.reboot += count,
        }
    }
}
