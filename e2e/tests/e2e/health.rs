//! The daemon's check after a change: a node passes only on evidence that is newer than the change.

use anyhow::Result;
use laminate_e2e::{Lab, Run};
use serde_json::json;

use crate::{assert_has, wait_for_reason};

#[test]
fn a_live_change_after_which_the_node_turns_not_ready_is_undone_with_the_kubelets_words()
-> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let restart = json!({"type": "Restart", "restart": {"serviceName": "chronyd.service"}});
    lab.take_over(json!({"disruption": {"files": [{"path": "/etc/a", "actions": [restart]}]}}))?;

    lab.write_files("50-a", &[("/etc/a", "1")])?;
    wait_for_reason(&lab, "chronyd.service has not run steadily for 45 s")?;
    let down = json!({"type": "Ready", "status": "False", "message": "container runtime is down"});
    let patch = json!({"status": {"conditions": [down]}});
    lab.api.patch("nodes", "node-1/status", &patch)?;

    let words = "the Node turned NotReady: container runtime is down";
    lab.expect("RevisionDegraded", words)?;
    assert_eq!(node.text("/etc/a"), None);
    assert_eq!(node.boots(), 2);
    assert_has(&node.daemon.log(), "has passed its check");
    assert_has(&node.daemon.log(), ": the Node turned NotReady");
    Ok(())
}

#[test]
fn a_control_plane_node_is_not_done_until_its_etcd_is_back() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let mirror_pod = json!({
        "metadata": {"name": "etcd-node-1", "annotations": {"kubernetes.io/config.mirror": "hash"}},
        "spec": {"nodeName": "node-1", "containers": [{"name": "etcd", "image": "etcd"}]},
    });
    lab.api.create("kube-system/pods", &mirror_pod)?;
    report_etcd_running(&lab, "containerd://before")?;
    let role = "node-role.kubernetes.io/control-plane=";
    lab.plane
        .kubectl(&["label", "node", "node-1", role])
        .run()?;

    lab.laminate(&["enable", "worker"]).run()?;
    wait_for_reason(&lab, "the static pod etcd-node-1 is not Ready")?;
    assert_eq!(lab.nodes()[0].boots(), 2);

    report_etcd_running(&lab, "containerd://after")?;
    lab.settle("worker")
}

/// Writes the pod's status, as a kubelet would.
fn report_etcd_running(lab: &Lab, container_id: &str) -> Result<()> {
    let container = json!({
        "name": "etcd",
        "image": "etcd",
        "imageID": "",
        "ready": true,
        "restartCount": 0,
        "containerID": container_id,
    });
    let patch = json!({
        "status": {
            "phase": "Running",
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [container],
        },
    });

    lab.api
        .patch("kube-system/pods", "etcd-node-1/status", &patch)?;
    Ok(())
}
