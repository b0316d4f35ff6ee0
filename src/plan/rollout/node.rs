//! What a rollout needs to know of a Node, and the part of it that the controller writes.
//!
//! `cluster::nodes` makes a [`NodeView`] of each Node, and keeps nothing else of it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;

use crate::api::node::{Goal, Leave, NodeAnnotations, OwnContent, is_control_plane};
use crate::api::pool::{MachineConfigPool, selects};
use crate::api::reference::ImageRef;
use crate::api::turn::TurnRecord;
use crate::api::{clip, names};

const ZONE: &str = "topology.kubernetes.io/zone";
const HOLD_LIMIT: usize = 200;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Changes when [`Self::users_labels`] do.
    pub labels_key: u64,
    pub created: Timestamp,
    pub health: Health,
    pub is_unschedulable: bool,
    /// Set while the node is in a turn that drains it.
    pub cordon: Option<CordonOwner>,
    /// Whether it has just joined, and takes no pods until it runs the pool's image.
    pub is_unconfigured: bool,
    /// Whether it still has the MCO's `desiredConfig` or `currentConfig`.
    pub names_a_config: bool,
    pub taints: Vec<Taint>,
    /// Which of [`names::PROTECTIONS`] it has, and which of those laminate has set.
    pub protections: BTreeSet<&'static str>,
    pub own_protections: BTreeSet<&'static str>,
    pub annotations: NodeAnnotations,
    /// Why an administrator keeps it from having a turn.
    pub hold: Option<String>,
    pub turns: TurnRecord,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    #[default]
    Good,
    /// It is Ready and runs pods, but is short of disk or network.
    Impaired,
    /// By its kubelet's own word.
    NotReady,
    /// Its kubelet has gone quiet.
    Silent,
}

/// Whose cordon a node is drained under.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CordonOwner {
    Ours,
    /// An administrator's, which stays afterwards.
    Theirs,
}

/// What the controller wants on a Node that is under its management.
#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    /// What it is to download.
    pub stage: Option<Goal>,
    /// What it may run.
    pub desired: Option<Goal>,
    /// What it was permitted until that was taken back, and may be applying all the same.
    pub withdrawn: Option<Goal>,
    pub is_drained: bool,
    /// Whether no node had passed on `desired` when it was permitted.
    pub is_trial: bool,
    /// When it was last asked for something that it has not finished.
    pub since: Option<Timestamp>,
    pub cordon: Option<CordonOwner>,
    pub release: bool,
}

impl CordonOwner {
    /// From the value of [`names::CORDONED`].
    pub fn parse(value: &str) -> Self {
        if value == Self::Theirs.as_str() {
            Self::Theirs
        } else {
            Self::Ours
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ours => "true",
            Self::Theirs => "kept",
        }
    }
}

impl NodeView {
    /// Fills in all that a Node's labels and annotations say.
    pub fn new(labels: BTreeMap<String, String>, annotations: &BTreeMap<String, String>) -> Self {
        let has = |key: &&str| annotations.contains_key(*key) || labels.contains_key(*key);
        let protected = annotations.get(names::PROTECTED).map_or("", String::as_str);
        let is_listed = |key: &&str| protected.split(',').any(|listed| listed == *key);

        let mut hasher = DefaultHasher::new();
        for label in labels.iter().filter(|(key, _)| is_users_label(key)) {
            label.hash(&mut hasher);
        }

        Self {
            labels_key: hasher.finish(),
            cordon: annotations
                .get(names::CORDONED)
                .map(|value| CordonOwner::parse(value)),
            names_a_config: [names::DESIRED_CONFIG, names::CURRENT_CONFIG]
                .iter()
                .any(has),
            protections: names::PROTECTIONS.into_iter().filter(has).collect(),
            own_protections: names::PROTECTIONS.into_iter().filter(is_listed).collect(),
            annotations: NodeAnnotations::read(annotations),
            hold: annotations
                .get(names::HOLD)
                .map(|reason| clip(reason, HOLD_LIMIT)),
            turns: annotations
                .get(names::TURN)
                .map_or_else(TurnRecord::default, |text| TurnRecord::read(text)),
            labels,
            ..Self::default()
        }
    }

    /// Whether someone has cordoned it although it is well.
    pub fn is_set_aside(&self) -> bool {
        let is_theirs = self.is_unschedulable && self.cordon.is_none();

        is_theirs && self.health == Health::Good && !self.has_failed()
    }

    /// All but those that a rollout sets, on which a node's content must not depend.
    pub fn users_labels(&self) -> BTreeMap<String, String> {
        let mut labels = self.labels.clone();
        labels.retain(|key, _| is_users_label(key));

        labels
    }

    pub fn own_content(&self) -> Option<&OwnContent> {
        self.annotations.order.as_ref()?.own.as_deref()
    }

    pub fn known_variant(&self, key: &str) -> Option<&ImageRef> {
        self.own_content()?.variants.get(key)
    }

    /// Its own last good revision, where the pool's may be one that it failed on or never got.
    pub fn way_back(&self) -> Option<u64> {
        let failed = self.turns.failed_check.as_ref();

        failed
            .and_then(|failed| failed.back_to)
            .or_else(|| self.own_content()?.left_on)
    }

    /// The key of the content that it last passed its checks with.
    pub fn passed_share(&self) -> Option<&str> {
        self.own_content()?.passed.as_deref()
    }

    pub fn zone(&self) -> Option<&str> {
        self.labels.get(ZONE).map(String::as_str)
    }

    pub fn architecture(&self) -> Option<&str> {
        self.labels.get("kubernetes.io/arch").map(String::as_str)
    }

    pub fn is_control_plane(&self) -> bool {
        is_control_plane(&self.labels)
    }

    pub fn is_ready(&self) -> bool {
        self.health <= Health::Impaired
    }

    /// Whether its kubelet says that something is wrong, which a new image may cure.
    pub fn is_broken(&self) -> bool {
        matches!(self.health, Health::NotReady | Health::Impaired)
    }

    /// A node that serves nothing may be the very thing that a gate sees.
    pub fn skips_gates(&self) -> bool {
        !self.is_ready() || self.is_unconfigured
    }

    /// Whether workloads cannot count on it.
    pub fn is_down(&self) -> bool {
        self.health != Health::Good || self.is_unschedulable
    }

    /// Why workloads cannot count on it, a cordon aside.
    pub fn trouble(&self) -> Option<&'static str> {
        match self.health {
            Health::Good => None,
            Health::Impaired => Some("it is short of disk or network"),
            Health::NotReady => Some("it is not Ready"),
            Health::Silent => Some("it is not Ready, and its kubelet does not report"),
        }
    }

    /// Whether the last revision that it tried failed on it.
    pub fn has_failed(&self) -> bool {
        let report = self.annotations.report.as_ref();

        report.is_some_and(|report| report.has_failed) || self.turns.failed_check.is_some()
    }

    /// Whether it has a turn open, is cordoned for one, or has a permission that it may be using.
    pub fn is_moving(&self) -> bool {
        self.turns.open.is_some() || self.cordon.is_some() || self.permitted().is_some()
    }

    /// The goal that it is or was allowed to apply, unless it runs that.
    pub fn permitted(&self) -> Option<Goal> {
        let withdrawn = self.annotations.order.as_ref()?.withdrawn.clone();
        let permitted = withdrawn.or_else(|| self.annotations.desired_goal());

        permitted.filter(|goal| Some(goal) != self.annotations.current_goal().as_ref())
    }

    /// See [`Report::at_rest_for`](crate::api::node::Report::at_rest_for).
    pub fn at_rest_for(&self) -> Option<&Goal> {
        self.annotations.report.as_ref()?.at_rest_for.as_ref()
    }

    /// Whether it runs the goal, or its turn for it has begun.
    pub fn has_set_out_for(&self, goal: &Goal) -> bool {
        let annotations = &self.annotations;
        let is_goal = |other: Option<Goal>| other.as_ref() == Some(goal);

        let is_staged = is_goal(annotations.staged_image.clone().map(Goal::Image));
        let is_being_drained = self.cordon.is_some() && !self.written().is_drained && is_staged;
        let open = self.turns.open.as_ref();

        is_goal(annotations.current_goal())
            || is_goal(self.permitted())
            || is_being_drained
            || open.is_some_and(|turn| turn.goal == *goal)
    }

    /// Whether its open turn is one that drains it. `None` if it has none.
    pub fn open_turn_drains(&self) -> Option<bool> {
        self.turns.open.as_ref().map(|turn| turn.drains)
    }

    pub fn is_in_draining_turn(&self) -> bool {
        self.cordon.is_some() || self.open_turn_drains() == Some(true)
    }

    /// Whether laminate has left anything on the node. The MCO's annotations alone do not say so.
    pub fn is_marked(&self) -> bool {
        self.annotations.order.is_some()
            || self.annotations.report.is_some()
            || self.cordon.is_some()
            || self.labels.contains_key(names::POOL)
    }

    /// Whose the cordon is, if the node is drained now.
    pub fn cordon_for_turn(&self) -> CordonOwner {
        if !self.is_unschedulable {
            return CordonOwner::Ours;
        }

        self.cordon.unwrap_or(CordonOwner::Theirs)
    }

    /// What the controller has written so far.
    pub fn written(&self) -> Wanted {
        let order = self.annotations.order.as_ref();

        Wanted {
            stage: self.annotations.goal_to_stage(),
            desired: self.annotations.desired_goal(),
            withdrawn: order.and_then(|order| order.withdrawn.clone()),
            is_drained: order.is_some_and(|order| order.drained),
            is_trial: order.is_some_and(|order| order.trial),
            since: order.and_then(|order| order.since),
            cordon: self.cordon,
            release: order.is_some_and(|order| order.leave == Some(Leave::Release)),
        }
    }

    /// The pool that the node counts in, by the MCO's rules. `Err` lists the custom pools that
    /// compete for it.
    pub fn primary_pool<'a>(
        &self,
        pools: impl Iterator<Item = &'a MachineConfigPool>,
    ) -> Result<Option<&'a str>, Vec<&'a str>> {
        if self
            .labels
            .get("kubernetes.io/os")
            .is_some_and(|os| os == "windows")
        {
            return Ok(None);
        }

        let matching = pools.filter(|pool| selects(pool.spec.node_selector.as_ref(), &self.labels));
        let names = matching.filter_map(|pool| pool.metadata.name.as_deref());
        let (standard, custom): (Vec<&str>, Vec<&str>) =
            names.partition(|name| matches!(*name, "master" | "worker"));

        if custom.len() > 1 {
            return Err(custom);
        }
        if standard.contains(&"master") {
            return Ok(Some("master"));
        }

        Ok(custom.first().or(standard.first()).copied())
    }
}

impl Wanted {
    /// No cordon, and no permission beyond what the node runs.
    pub fn idle(node: &NodeView, stage: Option<Goal>) -> Self {
        Self {
            stage,
            desired: node.annotations.current_goal(),
            withdrawn: None,
            is_drained: false,
            is_trial: false,
            since: None,
            cordon: None,
            release: false,
        }
    }
}

fn is_users_label(key: &str) -> bool {
    ![names::POOL, names::STATE_LABEL, names::NO_REMEDIATION].contains(&key)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pool(name: &str) -> MachineConfigPool {
        let spec = json!({"nodeSelector": {"matchLabels": {name: ""}}});

        serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    }

    #[test]
    fn master_beats_one_custom_pool_which_beats_worker_and_two_are_reported() {
        let pools = ["a", "b", "master", "worker"].map(pool);
        let of = |roles: &[&str]| {
            let labels = roles
                .iter()
                .map(|role| (role.to_string(), String::new()))
                .collect();
            NodeView {
                labels,
                ..NodeView::default()
            }
            .primary_pool(pools.iter())
        };

        assert_eq!(of(&["worker", "a"]), Ok(Some("a")));
        assert_eq!(of(&["worker", "a", "master"]), Ok(Some("master")));
        assert_eq!(of(&["a", "b", "master"]), Err(vec!["a", "b"]));
        assert_eq!(of(&[]), Ok(None));
    }
}
