//! The nodes that have content of their own, grouped by what a change would do to them.
//!
//! `previewer` fills the groups in with a cluster, and `compare` without.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::api::disruption::Disruption;
use crate::api::some_of;
use crate::plan::diff::Diff;
use crate::plan::disruption::Verdict;

const NAMED: usize = 5;

#[derive(Default)]
pub struct NodesPreview {
    pub groups: NodeGroups,
    /// The first node whose own content changes, with all that changes for it.
    pub first: Option<(String, Diff)>,
    pub warnings: BTreeSet<String>,
}

#[derive(Default, Serialize)]
pub struct NodeGroups(Vec<NodeGroup>);

#[derive(Serialize)]
pub struct NodeGroup {
    pub nodes: Vec<String>,
    pub disruption: Disruption,
    pub reason: String,
    pub actions: Vec<String>,
    /// As in the pool's preview.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unless: Vec<String>,
    #[serde(skip)]
    pub live_if_extended: bool,
    /// Whether their content is at fault. They then keep what they run, and `reason` says why.
    pub fails: bool,
}

impl NodeGroups {
    /// `fate` is the verdict on its change, or why its image cannot be made.
    pub fn add(&mut self, node: &str, fate: Result<Verdict, String>) {
        let fails = fate.is_err();
        let verdict = fate.unwrap_or_else(|reason| Verdict {
            reason,
            ..Verdict::nothing()
        });
        let actions: Vec<String> = verdict.steps.iter().map(ToString::to_string).collect();
        let unless = verdict.conditions();

        let is_alike = |group: &&mut NodeGroup| {
            group.fails == fails
                && group.disruption == verdict.disruption
                && group.reason == verdict.reason
                && group.actions == actions
                && group.unless == unless
                && group.live_if_extended == verdict.is_live_if_extended
        };
        match self.0.iter_mut().find(is_alike) {
            Some(group) => group.nodes.push(node.to_owned()),
            None => self.0.push(NodeGroup {
                nodes: vec![node.to_owned()],
                disruption: verdict.disruption,
                reason: verdict.reason,
                actions,
                unless,
                live_if_extended: verdict.is_live_if_extended,
                fails,
            }),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &NodeGroup> {
        self.0.iter()
    }

    pub fn worst(&self) -> Option<&NodeGroup> {
        let applied = self.iter().filter(|group| !group.fails);

        applied.max_by_key(|group| group.disruption)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let failing = self.iter().filter(|group| group.fails);

        failing.map(|group| format!("{}: {}", group.names(), group.reason))
    }
}

impl NodeGroup {
    pub fn names(&self) -> String {
        some_of(&self.nodes, NAMED)
    }
}

/// For a preview whose pool has no changes of its own to show.
pub fn note_on_shown(node: &str) -> String {
    format!("the changes shown are those of {node}; --node shows another's")
}
