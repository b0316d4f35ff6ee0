//! The pods on a node → what a drain does with each, and how far it has got.
//!
//! `rollout` decides which nodes are drained, and `controller::rollout::drain` evicts.

use std::collections::BTreeSet;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::api::{names, some_of};

#[derive(Clone, Debug, PartialEq)]
pub enum Drain {
    /// With what it waits for, if that may be long.
    Evicting(Option<String>),
    Finished,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodAction {
    Evict,
    /// Nothing would make it again. The eviction is only tried, to learn of any other obstacle.
    Spare,
    /// It is on its way out.
    Await,
    /// It should have gone by now.
    Overdue,
}

#[derive(Clone, Copy)]
pub struct DrainFacts<'a> {
    /// The UIDs of the pods that were on the node when its drain began.
    pub first_pods: &'a BTreeSet<String>,
    pub own_namespace: &'a str,
    pub force: bool,
    pub nodes_in_cluster: usize,
    pub now: Timestamp,
}

/// `None` for a pod that stays.
pub fn action(pod: &Pod, facts: DrainFacts<'_>) -> Option<PodAction> {
    // In a cluster of one node, evicted pods would have nowhere to go.
    if facts.nodes_in_cluster <= 1 || may_stay(pod, facts.own_namespace) {
        return None;
    }

    // One that came despite the cordon would be replaced on this node, again and again.
    if pod
        .uid()
        .is_some_and(|uid| !facts.first_pods.contains(&uid))
    {
        return None;
    }

    let has_controller = pod
        .owner_references()
        .iter()
        .any(|owner| owner.controller == Some(true));

    Some(match &pod.metadata.deletion_timestamp {
        Some(deadline) if deadline.0 < facts.now => PodAction::Overdue,
        Some(_) => PodAction::Await,
        None if has_controller || facts.force => PodAction::Evict,
        None => PodAction::Spare,
    })
}

/// `obstacles` has an entry for each pod that must go: what keeps it, if anything does.
pub fn progress(obstacles: Vec<Option<String>>) -> Drain {
    if obstacles.is_empty() {
        return Drain::Finished;
    }

    let obstacles: Vec<String> = obstacles.into_iter().flatten().collect();
    if obstacles.is_empty() {
        return Drain::Evicting(None);
    }

    Drain::Evicting(Some(some_of(&obstacles, 2)))
}

fn may_stay(pod: &Pod, own_namespace: &str) -> bool {
    let phase = pod
        .status
        .as_ref()
        .and_then(|status| status.phase.as_deref());
    let is_over = matches!(phase, Some("Succeeded" | "Failed"));

    let is_static = pod
        .annotations()
        .contains_key("kubernetes.io/config.mirror");
    let is_daemon = pod
        .owner_references()
        .iter()
        .any(|owner| owner.kind == "DaemonSet");

    // The rollout depends on these two, which may have no other node, and come back with this one.
    let component = names::label(&pod.metadata, names::COMPONENT);
    let is_ours = pod.metadata.namespace.as_deref() == Some(own_namespace);
    let is_needed = is_ours && matches!(component, Some("controller" | "registry"));

    is_over || is_static || is_daemon || is_needed
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const FACTS: DrainFacts<'_> = DrainFacts {
        first_pods: &BTreeSet::new(),
        own_namespace: "laminate",
        force: false,
        nodes_in_cluster: 2,
        now: Timestamp::UNIX_EPOCH,
    };

    fn pod(metadata: Value) -> Pod {
        serde_json::from_value(json!({"metadata": metadata})).unwrap()
    }

    fn owned_by(kind: &str) -> Value {
        let owner =
            json!({"apiVersion": "", "kind": kind, "name": "", "uid": "", "controller": true});

        json!({"ownerReferences": [owner]})
    }

    #[test]
    fn only_pods_that_come_back_elsewhere_are_evicted() {
        let controller_in =
            |namespace| json!({"namespace": namespace, "labels": {names::COMPONENT: "controller"}});

        for (metadata, expected) in [
            (owned_by("ReplicaSet"), Some(PodAction::Evict)),
            (owned_by("DaemonSet"), None),
            (controller_in("laminate"), None),
            (controller_in("other"), Some(PodAction::Spare)),
            (
                json!({"deletionTimestamp": "1969-01-01T00:00:00Z"}),
                Some(PodAction::Overdue),
            ),
            (
                json!({"deletionTimestamp": "1971-01-01T00:00:00Z"}),
                Some(PodAction::Await),
            ),
        ] {
            assert_eq!(
                action(&pod(metadata.clone()), FACTS),
                expected,
                "{metadata}"
            );
        }
    }

    #[test]
    fn force_evicts_a_bare_pod_and_a_lone_node_is_not_drained() {
        let forced = DrainFacts {
            force: true,
            ..FACTS
        };
        let alone = DrainFacts {
            nodes_in_cluster: 1,
            ..forced
        };

        assert_eq!(action(&pod(json!({})), forced), Some(PodAction::Evict));
        assert_eq!(action(&pod(json!({})), alone), None);
    }

    #[test]
    fn a_replacement_that_lands_on_the_cordoned_node_stays() {
        let facts = DrainFacts {
            first_pods: &["old".to_owned()].into(),
            ..FACTS
        };

        assert!(action(&pod(json!({"uid": "old"})), facts).is_some());
        assert_eq!(action(&pod(json!({"uid": "new"})), facts), None);
    }

    #[test]
    fn a_drain_is_finished_only_when_no_pod_is_left() {
        assert_eq!(progress(vec![]), Drain::Finished);
        assert_eq!(progress(vec![None]), Drain::Evicting(None));
        assert_eq!(
            progress(vec![None, Some("a".into())]),
            Drain::Evicting(Some("a".into()))
        );
    }
}
