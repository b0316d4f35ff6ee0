//! What a kubelet tells the API server, for nodes that have none.
//!
//! A lab node is Ready, renews its Lease and has running pods only because the lab calls these.
//! No container ever runs on it.

use anyhow::Result;
use serde_json::{Value, json};

use crate::objects::{items, name, text};
use crate::{Api, Run, api, holds, tools};

/// A Node with the labels of a worker.
pub fn node(name: &str) -> Value {
    let labels = json!({
        "kubernetes.io/hostname": name,
        "kubernetes.io/os": "linux",
        "node-role.kubernetes.io/worker": "",
    });

    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
    })
}

/// The status after a boot. It replaces all of the Node's conditions.
pub fn report(api: &Api, node: &str, boot_id: &str, is_ready: bool) -> Result<()> {
    let ready = if is_ready { "True" } else { "Unknown" };
    let room = json!({"cpu": "8", "memory": "16Gi", "pods": "110"});
    let status = json!({
        "capacity": room,
        "allocatable": room,
        "conditions": [node_condition("Ready", ready)?],
        "nodeInfo": {"bootID": boot_id, "kubeletVersion": "lab"},
    });

    let patch = json!({"status": status});
    api.patch("nodes", &format!("{node}/status"), &patch)?;
    Ok(())
}

/// Sets one condition, such as `DiskPressure`. Fails if the Node is written to meanwhile.
pub fn set_condition(api: &Api, node: &str, kind: &str, status: &str) -> Result<()> {
    let found = api.get("nodes", node)?;

    let mut conditions = items(&found["status"]["conditions"]).to_vec();
    conditions.retain(|condition| condition["type"] != kind);
    conditions.push(node_condition(kind, status)?);

    let patch = json!({
        "metadata": {"resourceVersion": found["metadata"]["resourceVersion"]},
        "status": {"conditions": conditions},
    });
    api.patch("nodes", &format!("{node}/status"), &patch)?;
    Ok(())
}

pub fn heartbeat(api: &Api, node: &str) -> Result<()> {
    let lease = json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": node},
        "spec": {"holderIdentity": node, "leaseDurationSeconds": 40, "renewTime": now()?},
    });

    api.apply("kube-node-lease/leases", &lease)?;
    Ok(())
}

/// Ends a pod that is deleted, and makes any other Running and Ready. An eviction ignores the
/// budget of a pod that is not.
pub fn tend_pod(api: &Api, pod: &Value) -> Result<()> {
    let pods = format!("{}/pods", text(&pod["metadata"]["namespace"]));

    if pod["metadata"]["deletionTimestamp"].is_string() {
        let at_once = json!({"gracePeriodSeconds": 0});
        api.request("DELETE", &api::path(&pods, name(pod)), Some(&at_once))?;
        return Ok(());
    }

    let is_starting = match text(&pod["status"]["phase"]) {
        "Pending" => true,
        "Running" => !holds(pod, "Ready"),
        _ => false,
    };
    if is_starting {
        let patch = json!({"status": running_status()?});
        api.patch(&pods, &format!("{}/status", name(pod)), &patch)?;
    }
    Ok(())
}

fn running_status() -> Result<Value> {
    let now = now()?;
    let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));

    Ok(json!({"phase": "Running", "conditions": conditions}))
}

fn node_condition(kind: &str, status: &str) -> Result<Value> {
    let now = now()?;

    Ok(json!({
        "type": kind,
        "status": status,
        "reason": "Lab",
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    }))
}

fn now() -> Result<String> {
    let mut date = tools::command("date");

    date.args(["-u", "+%Y-%m-%dT%H:%M:%S.%6NZ"]).run()
}
