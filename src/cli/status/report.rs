//! What `status` says of a pool and its nodes. The fields are the JSON that scripts read.

use kube::ResourceExt;
use serde::Serialize;

use crate::api::condition::{Condition, holding};
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolStatus, READY};
use crate::api::pool::{self, MachineConfigPool};
use crate::api::reference::ImageRef;
use crate::api::rollout::{NodeState, NodesWaiting};
use crate::api::wait::Wait;
use crate::api::{names, stream};
use crate::cli::pools;
use crate::plan::rollout::node::NodeView;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolReport {
    pub pool: String,
    pub layered: bool,
    pub ready: bool,
    pub degraded: bool,
    pub state: String,
    pub message: String,
    pub mode: String,
    pub mode_reason: String,
    pub revision: Option<u64>,
    pub image: Option<ImageRef>,
    pub pinned_revision: Option<u64>,
    pub base: Option<ImageRef>,
    pub waiting_base: Option<ImageRef>,
    pub total: u32,
    pub installed: u32,
    pub waits: Vec<NodesWaiting>,
    pub warnings: Vec<String>,
    pub conditions: Vec<Condition>,
    pub nodes: Vec<NodeReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub name: String,
    pub state: String,
    pub current_image: Option<ImageRef>,
    /// That image, if it has content of the node's own.
    pub variant: Option<ImageRef>,
    /// The reason, if it is held.
    pub hold: Option<String>,
    pub message: String,
}

impl PoolReport {
    pub fn new(
        pool: &MachineConfigPool,
        layered: Option<LayeredPool>,
        nodes: Vec<NodeView>,
    ) -> Self {
        let missing_settings = match layered {
            Some(_) => None,
            None => pools::settings_missing(pool),
        };
        let pinned_revision = layered
            .as_ref()
            .and_then(|found| found.spec.pinned_revision);
        let status = layered.and_then(|found| found.status).unwrap_or_default();

        let state = match missing_settings {
            Some(fault) => fault.clone(),
            None => progress(pool, &status),
        };
        let fault = missing_settings.or(holding(&status.conditions, pool::DEGRADED));
        let nodes = nodes.into_iter().map(|node| NodeReport::new(node, &status));

        Self {
            nodes: nodes.collect(),
            pool: pool.name_any(),
            layered: pool.is_layered(),
            ready: holding(&status.conditions, READY).is_some(),
            degraded: fault.is_some(),
            pinned_revision,
            installed: status.nodes.count(NodeState::Installed),
            total: status.nodes.total,
            waits: status.nodes.waits,
            state: state.reason,
            message: state.message,
            mode: status.mode,
            mode_reason: status.mode_reason,
            revision: status.revision,
            image: status.image,
            base: status.base,
            waiting_base: status.waiting_base,
            warnings: status.warnings,
            conditions: status.conditions,
        }
    }
}

impl NodeReport {
    fn new(node: NodeView, status: &LayeredPoolStatus) -> Self {
        let state = state_of(&node, status).to_owned();
        let message = status.nodes.messages.get(&node.name).cloned();
        let message = message.unwrap_or(node.annotations.reason);

        let held = node.hold.clone().map(|reason| Wait::Held {
            node: node.name.clone(),
            reason,
        });
        let message = match held {
            Some(held) if message.is_empty() => held.to_string(),
            _ => message,
        };

        let current_image = node.annotations.current_image;

        Self {
            name: node.name,
            state,
            variant: current_image.clone().filter(stream::is_variant),
            current_image,
            hold: node.hold,
            message,
        }
    }
}

/// A node in the queue for a live change is not relabelled until it has its turn.
fn state_of<'a>(node: &'a NodeView, status: &LayeredPoolStatus) -> &'a str {
    let label = node.labels.get(names::STATE_LABEL);
    let label = label.map_or("", String::as_str);

    let is_behind = node.own_content().is_none() && node.annotations.current_image != status.image;
    let has_queue = status.nodes.count(NodeState::WaitingToInstall) > 0;

    if label == NodeState::Installed.as_str() && is_behind && has_queue {
        return NodeState::WaitingToInstall.as_str();
    }
    label
}

/// The `InProgress` condition, or one in its place where the controller has written none.
fn progress(pool: &MachineConfigPool, status: &LayeredPoolStatus) -> Condition {
    if let Some(written) = status.conditions.iter().find(|one| one.kind == IN_PROGRESS) {
        return written.clone();
    }

    if pool.is_held() {
        let message = "waiting for the controller; see `laminate doctor`";
        return Condition::new(IN_PROGRESS, true, "Pending", message);
    }

    let name = pool.name_any();
    let message = format!("run `laminate enable {name}` to hand it to laminate");
    Condition::new(IN_PROGRESS, false, "NotLayered", &message)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cli::status::text::for_people;

    fn pool_that_misses_its_settings() -> MachineConfigPool {
        let fault = Condition::new("Degraded", true, "SettingsMissing", "create it\nagain");
        let pool = json!({
            "metadata": {"name": "worker", "labels": {names::LAYERED: ""}},
            "spec": {},
            "status": {"conditions": [fault]},
        });

        serde_json::from_value(pool).unwrap()
    }

    #[test]
    fn missing_settings_are_shown_with_the_controllers_message() {
        let report = PoolReport::new(&pool_that_misses_its_settings(), None, Vec::new());

        assert!(report.degraded);
        assert_eq!(report.state, "SettingsMissing");
        assert!(for_people(&[report]).ends_with("\nworker: create it\n  again\n"));
    }

    #[test]
    fn settings_that_are_back_are_no_longer_missing() {
        let layered = LayeredPool::new("worker", Default::default());

        let report = PoolReport::new(&pool_that_misses_its_settings(), Some(layered), Vec::new());

        assert!(!report.degraded);
        assert_eq!(report.state, "Pending");
    }
}
