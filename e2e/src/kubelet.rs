//! What a kubelet tells the API server, for nodes that have none.

use anyhow::Result;
use serde_json::{Value, json};

use crate::objects::name;
use crate::{Api, Run, api, tools};

/// A Node with the labels of a worker.
pub fn node(name: &str) -> Value {
    let labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "node-role.kubernetes.io/worker": ""});
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}})
}

fn now() -> Result<String> {
    tools::command("date")
        .args(["-u", "+%Y-%m-%dT%H:%M:%S.%6NZ"])
        .run()
}

pub fn report(api: &Api, node: &str, boot_id: &str, is_ready: bool) -> Result<()> {
    let (room, now) = (json!({"cpu": "8", "memory": "16Gi", "pods": "110"}), now()?);
    let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "Unknown" }, "reason": "Lab", "lastHeartbeatTime": now, "lastTransitionTime": now});
    let status = json!({"capacity": room, "allocatable": room, "conditions": [ready], "nodeInfo": {"bootID": boot_id, "kubeletVersion": "lab"}});
    api.patch(
        "nodes",
        &format!("{node}/status"),
        &json!({"status": status}),
    )
    .map(drop)
}

pub fn heartbeat(api: &Api, node: &str) -> Result<()> {
    let spec = json!({"holderIdentity": node, "leaseDurationSeconds": 40, "renewTime": now()?});
    api.apply(
        "kube-node-lease/leases",
        &json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": node}, "spec": spec}),
    )
    .map(drop)
}

/// Makes a pod Running and Ready, without which an eviction ignores its budget, and ends one that is deleted.
pub fn tend_pod(api: &Api, pod: &Value) -> Result<()> {
    let pods = format!(
        "{}/pods",
        pod["metadata"]["namespace"].as_str().unwrap_or_default()
    );
    if pod["metadata"]["deletionTimestamp"].is_string() {
        api.request(
            "DELETE",
            &api::path(&pods, name(pod)),
            Some(&json!({"gracePeriodSeconds": 0})),
        )?;
    } else if pod["status"]["phase"] == "Pending"
        || (pod["status"]["phase"] == "Running" && !crate::holds(pod, "Ready"))
    {
        let now = now()?;
        let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
        api.patch(
            &pods,
            &format!("{}/status", name(pod)),
            &json!({"status": {"phase": "Running", "conditions": conditions}}),
        )?;
    }
    Ok(())
}
