//! Live turns that are given ahead of the download, in the cluster of `plan::simulation`.
//!
//! Every pool starts on image 10, and 11 is a live change.

use serde_json::json;

use crate::api::names;
use crate::plan::rollout::node::Health;
use crate::plan::simulation::{Cluster, Machine, goal, pods};

fn pool(nodes: usize) -> Cluster {
    let mut cluster = Cluster::running(nodes);
    cluster
        .steer(json!({"maxStaging": 1, "maxLive": 4}))
        .settle();

    cluster
}

fn is_ahead(machine: &Machine) -> bool {
    let annotations = machine.view().annotations;

    annotations.desired_goal() == Some(goal(11))
        && annotations.staged_image != annotations.desired_image
}

fn ever_goes_ahead(cluster: &mut Cluster) -> bool {
    (0..40).any(|_| {
        cluster.pass();
        let is_any_ahead = cluster.machines.iter().any(is_ahead);

        cluster.round();
        is_any_ahead
    })
}

/// With the index of a node that has just been permitted, and whose daemon is down.
fn with_node_ahead() -> (Cluster, usize) {
    let mut cluster = pool(6);
    let last = cluster.machines.len() - 1;
    cluster.machines[last].is_daemon_down = true;

    cluster
        .edit(11)
        .run_until(|cluster| is_ahead(&cluster.machines[last]));
    (cluster, last)
}

#[test]
fn once_a_node_has_passed_the_controller_writes_twice_to_each_of_the_rest() {
    let mut cluster = pool(8);
    cluster.machines[7].patches = 0;

    assert_eq!(cluster.edit(11).settle().images(), [11; 8]);
    assert_eq!(cluster.machines[7].patches, 2);
}

#[test]
fn a_pool_of_one_goes_ahead_at_once() {
    let mut cluster = pool(1);

    cluster.edit(11).pass();

    assert!(is_ahead(&cluster.machines[0]));
    assert!(cluster.machines[0].view().written().is_trial);
}

#[test]
fn nothing_goes_ahead_of_a_probe_a_canary_or_the_last_place() {
    assert!(ever_goes_ahead(pool(6).edit(11)));

    for settings in [
        json!({"gates": [pods("training")]}),
        json!({"checks": [pods("training")]}),
        json!({"canary": {"nodes": 6, "soak": "1h"}}),
        json!({"maxLive": 1}),
    ] {
        let mut cluster = pool(6);
        cluster.steer(settings.clone()).edit(11);

        assert!(!ever_goes_ahead(&mut cluster), "{settings}");
    }
}

#[test]
fn a_node_that_finds_it_needs_a_reboot_is_drained_first() {
    let (mut cluster, index) = with_node_ahead();
    cluster.machines[index].needs_reboot = true;
    cluster.machines[index].is_daemon_down = false;

    cluster.run_until(|cluster| cluster.cordoned() == [index]);
    assert_eq!(cluster.machines[index].view().permitted(), None);

    assert_eq!(cluster.settle().images(), [11; 6]);
}

#[test]
fn a_hold_or_a_pause_takes_back_a_permission_that_the_daemon_has_not_seen() {
    let stops: [fn(&mut Cluster, usize); 2] = [
        |cluster, index| cluster.machines[index].hold(),
        |cluster, _| cluster.pool.spec.paused = true,
    ];

    for stop in stops {
        let (mut cluster, index) = with_node_ahead();
        stop(&mut cluster, index);
        cluster.pass();
        cluster.machines[index].is_daemon_down = false;

        assert_eq!(cluster.settle().images()[index], 10);
        assert_eq!(cluster.machines[index].view().permitted(), None);
    }
}

#[test]
fn a_daemon_that_is_down_loses_its_place_and_is_named() {
    let (mut cluster, index) = with_node_ahead();
    let written = |cluster: &mut Cluster| cluster.settle().machines[index].view().written();

    assert_eq!(written(cluster.wait(29)).desired, Some(goal(11)));
    assert_eq!(written(cluster.wait(1)).desired, Some(goal(10)));
    assert_eq!(written(cluster.wait(179)).withdrawn, Some(goal(11)));
    assert_eq!(written(cluster.wait(1)).withdrawn, None);

    cluster.wait(1000).settle();
    assert!(cluster.waits_for().contains("node-5"));
    assert_eq!(cluster.fault(), "");
    assert_eq!(cluster.edit(12).settle().images(), [12, 12, 12, 12, 12, 10]);
}

#[test]
fn a_node_that_falls_silent_keeps_its_place() {
    let (mut cluster, index) = with_node_ahead();
    cluster.machines[index].health = Health::Silent;

    cluster.wait(30).settle().wait(1000).settle();

    assert_eq!(cluster.machines[index].view().permitted(), Some(goal(11)));
    assert!(cluster.fault().contains("node-5: has not come back"));
}

#[test]
fn an_undone_edit_is_not_finished_while_a_node_may_be_applying_it() {
    let (mut cluster, index) = with_node_ahead();

    assert!(!cluster.settle().edit(10).settle().is_ready());

    cluster.machines[index].is_daemon_down = false;
    assert_eq!(cluster.settle().images(), [10; 6]);
    assert!(cluster.is_ready());
}

#[test]
fn nodes_in_the_queue_are_relabelled_only_once_it_is_stuck() {
    let mut cluster = pool(3);
    cluster.machines[0].cannot_pull = true;
    let label =
        |cluster: &mut Cluster| cluster.settle().machines[2].labels[names::STATE_LABEL].clone();

    assert_eq!(label(cluster.edit(11)), "installed");
    assert_eq!(label(cluster.wait(30)), "waitingToInstall");
}
