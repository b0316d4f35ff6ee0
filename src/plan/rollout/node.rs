//! What a rollout needs to know of a Node, and the part of it that the controller writes.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::api::node::{Goal, Leave, NodeAnnotations, Order, is_control_plane};
use crate::api::pool::{MachineConfigPool, selects};

const ZONE: &str = "topology.kubernetes.io/zone";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeView {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub created: Timestamp,
    pub health: Health,
    pub is_unschedulable: bool,
    pub turn: Option<CordonOwner>,
    pub is_unconfigured: bool,
    /// Whether it still has the MCO's `desiredConfig` or `currentConfig`.
    pub names_a_config: bool,
    pub annotations: NodeAnnotations,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    #[default]
    Good,
    /// Not Ready, or short of disk or network, by its kubelet's own word.
    Bad,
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
    pub stage: Option<Goal>,
    pub desired: Option<Goal>,
    pub is_drained: bool,
    /// Whether no node had passed on `desired` when it was permitted.
    pub is_trial: bool,
    pub since: Option<Timestamp>,
    pub turn: Option<CordonOwner>,
    pub release: bool,
}

impl NodeView {
    pub fn zone(&self) -> Option<&str> {
        self.labels.get(ZONE).map(String::as_str)
    }

    pub fn architecture(&self) -> Option<&str> {
        self.labels.get("kubernetes.io/arch").map(String::as_str)
    }

    pub fn is_control_plane(&self) -> bool {
        is_control_plane(&self.labels)
    }

    /// Whether workloads cannot count on it.
    pub fn is_down(&self) -> bool {
        self.health != Health::Good || self.is_unschedulable
    }

    /// Why workloads cannot count on it, a cordon aside.
    pub fn trouble(&self) -> Option<&'static str> {
        match self.health {
            Health::Good => None,
            Health::Bad => Some("it is not Ready, or is short of disk or network"),
            Health::Silent => Some("it is not Ready, and its kubelet does not report"),
        }
    }

    /// Whether it has a turn, or a permission that it may be using.
    pub fn is_moving(&self) -> bool {
        let desired = self.annotations.desired_goal();

        self.turn.is_some() || (desired.is_some() && desired != self.annotations.current_goal())
    }

    /// What the controller has written so far.
    pub fn written(&self) -> Wanted {
        let order = self.annotations.order.as_ref();
        Wanted {
            stage: self.annotations.goal_to_stage(),
            desired: self.annotations.desired_goal(),
            is_drained: order.is_some_and(|order| order.drained),
            is_trial: order.is_some_and(|order| order.trial),
            since: order.and_then(|order| order.since),
            turn: self.turn,
            release: order.is_some_and(|order| order.leave == Some(Leave::Release)),
        }
    }

    /// The pool that the node counts in, by the MCO's rules. `Err` lists custom pools that compete for it.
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
        let (standard, custom): (Vec<&str>, Vec<&str>) = matching
            .filter_map(|pool| pool.metadata.name.as_deref())
            .partition(|name| matches!(*name, "master" | "worker"));
        match custom[..] {
            [_, _, ..] => Err(custom),
            _ if standard.contains(&"master") => Ok(Some("master")),
            _ => Ok(custom.first().or(standard.first()).copied()),
        }
    }
}

impl Wanted {
    /// `template` has the parts of the order that are the same for the whole pool.
    pub fn exchange(&self, old: &NodeAnnotations, template: &Order) -> NodeAnnotations {
        let image = |goal: &Option<Goal>| match goal {
            Some(Goal::Image(image)) => Some(image.clone()),
            _ => None,
        };
        let leave = match (&self.stage, &self.desired) {
            _ if self.release => Some(Leave::Release),
            (_, Some(Goal::Original)) if self.stage == Some(Goal::Original) => {
                Some(Leave::ApplyOriginal)
            }
            (Some(Goal::Original), _) => Some(Leave::StageOriginal),
            _ => None,
        };
        let order = Order {
            drained: self.is_drained,
            trial: self.is_trial,
            since: self.since,
            leave,
            ..template.clone()
        };
        let desired_image = if self.release {
            old.desired_image.clone()
        } else {
            image(&self.desired)
        };
        NodeAnnotations {
            order: Some(order),
            stage_image: image(&self.stage),
            desired_image,
            ..old.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn master_beats_one_custom_pool_which_beats_worker_and_two_are_reported() {
        let pool = |name: &str| json!({"metadata": {"name": name}, "spec": {"nodeSelector": {"matchLabels": {name: ""}}}});
        let pools: Vec<MachineConfigPool> = ["a", "b", "master", "worker"]
            .map(|name| serde_json::from_value(pool(name)).unwrap())
            .into();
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
