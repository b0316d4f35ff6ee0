//! A node passes only on evidence that is newer than its change.

use anyhow::Result;
use laminate_e2e::{Lab, Run, wait_until};
use serde_json::{Value, json};

use crate::assert_has;

fn is_checking(lab: &Lab, words: &str) -> Result<()> {
    wait_until(words, || {
        Ok(lab.annotation("node-1", "mco/reason")?.contains(words))
    })
}

#[test]
fn a_live_change_after_which_the_node_turns_not_ready_is_undone_with_the_kubelets_words()
-> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let node = &lab.nodes()[0];
    let restart = json!({"type": "Restart", "restart": {"serviceName": "chronyd.service"}});
    lab.take_over(json!({"disruption": {"files": [{"path": "/etc/a", "actions": [restart]}]}}))?;

    lab.write_files("50-a", &[("/etc/a", "1")])?;
    is_checking(&lab, "chronyd.service has not run steadily for 45 s")?;
    let down = json!({"type": "Ready", "status": "False", "message": "container runtime is down"});
    lab.api.patch(
        "nodes",
        "node-1/status",
        &json!({"status": {"conditions": [down]}}),
    )?;

    lab.expect(
        "RevisionDegraded",
        "the Node turned NotReady: container runtime is down",
    )?;
    assert_eq!((node.text("/etc/a"), node.boots()), (None, 2));
    assert_has(&node.daemon.log(), "has passed its check");
    assert_has(&node.daemon.log(), ": the Node turned NotReady");
    Ok(())
}

fn running(container: &str) -> Value {
    let container = json!({"name": "etcd", "image": "etcd", "imageID": "", "ready": true, "restartCount": 0, "containerID": container});

    json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [container]}})
}

#[test]
fn a_control_plane_node_is_not_done_until_its_etcd_is_back() -> Result<()> {
    let lab = Lab::with_nodes(1)?;
    let metadata =
        json!({"name": "etcd-node-1", "annotations": {"kubernetes.io/config.mirror": "hash"}});
    let spec = json!({"nodeName": "node-1", "containers": [{"name": "etcd", "image": "etcd"}]});
    lab.api.create(
        "kube-system/pods",
        &json!({"metadata": metadata, "spec": spec}),
    )?;
    lab.api.patch(
        "kube-system/pods",
        "etcd-node-1/status",
        &running("containerd://before"),
    )?;
    lab.plane
        .kubectl(&[
            "label",
            "node",
            "node-1",
            "node-role.kubernetes.io/control-plane=",
        ])
        .run()?;

    lab.laminate(&["enable", "worker"]).run()?;
    is_checking(&lab, "the static pod etcd-node-1 is not Ready")?;
    assert_eq!(lab.nodes()[0].boots(), 2);

    lab.api.patch(
        "kube-system/pods",
        "etcd-node-1/status",
        &running("containerd://after"),
    )?;
    lab.settle("worker")
}
