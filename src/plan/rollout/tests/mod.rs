//! Who goes when, one case at a time, in the cluster of `plan::simulation`.
//!
//! Every pool starts on image 10. Image 11 is a live change, 20 takes a reboot, and 29 fails.

mod ahead;
mod content;
mod steering;

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::node::Health;
use super::*;
use crate::api::names;
use crate::api::revision::Outcome;
use crate::api::rollout::Canary;
use crate::api::span::Span;
use crate::plan::simulation::{Cluster, Machine, goal};

/// Runs the rollout to its end. Returns each set of nodes that were cordoned together.
fn turns(cluster: &mut Cluster) -> Vec<Vec<usize>> {
    let mut turns = Vec::new();

    for _ in 0..100 {
        cluster.round();
        turns.push(cluster.cordoned());
    }

    turns.retain(|nodes| !nodes.is_empty());
    turns.dedup();
    turns
}

fn control_plane(nodes: usize) -> Cluster {
    let mut cluster = Cluster::running(nodes);
    cluster.pool.spec.max_unavailable = Some(IntOrString::Int(3));

    for machine in &mut cluster.machines {
        machine.label(names::CONTROL_PLANE_ROLES[0], "");
    }
    cluster
}

fn with_canary() -> Cluster {
    let mut cluster = Cluster::running(3);
    cluster.rollout().canary = Some(Canary {
        nodes: 1,
        soak: Span::seconds(3600),
    });

    cluster
}

fn outcome(cluster: &Cluster, revision: usize) -> Outcome {
    cluster.revisions[revision - 1].outcome()
}

fn is_applying(machine: &Machine) -> bool {
    machine.journal.attempt.is_some()
}

#[test]
fn zones_go_one_after_another_and_the_controllers_node_last() {
    let mut cluster = Cluster::running(4);
    cluster.own_node = Some("node-1".into());
    for (machine, zone) in cluster.machines.iter_mut().zip(["b", "a", "a", "b"]) {
        machine.label("topology.kubernetes.io/zone", zone);
    }

    assert_eq!(turns(cluster.edit(20)), [[2], [0], [3], [1]]);
}

#[test]
fn a_live_change_cordons_and_reboots_nothing() {
    let mut cluster = Cluster::running(3);

    assert!(turns(cluster.edit(11)).is_empty());
    assert_eq!(cluster.images(), [11; 3]);
    assert!(cluster.machines.iter().all(|machine| machine.boots == 1));
}

#[test]
fn a_broken_node_goes_first_although_it_uses_up_the_budget() {
    let mut cluster = Cluster::running(3);
    cluster.machines[2].health = Health::NotReady;

    assert_eq!(turns(cluster.edit(20)), [[2]]);
    assert!(
        cluster.waits_for().contains("used by node-2"),
        "{}",
        cluster.waits_for()
    );
}

#[test]
fn a_pool_under_pressure_or_cordoned_by_hand_still_goes_one_node_at_a_time() {
    let troubles: [fn(&mut Machine); 2] = [
        |machine| machine.health = Health::Impaired,
        |machine| machine.is_unschedulable = true,
    ];

    for trouble in troubles {
        let mut cluster = Cluster::running(3);
        cluster.machines.iter_mut().for_each(trouble);

        assert_eq!(turns(cluster.edit(20)), [[0], [1], [2]]);
    }
}

#[test]
fn a_pool_under_pressure_stops_at_a_node_that_does_not_come_back() {
    let mut cluster = Cluster::running(3);
    for machine in &mut cluster.machines {
        machine.health = Health::Impaired;
    }

    cluster
        .edit(20)
        .run_until(|cluster| is_applying(&cluster.machines[0]));
    cluster.machines[0].is_off = true;

    assert_eq!(cluster.wait(100_000).settle().images(), [10; 3]);
}

#[test]
fn a_node_that_never_returns_is_named_and_holds_the_pool_until_it_is_deleted() {
    let mut cluster = Cluster::running(3);
    cluster.rollout().node_timeout = Span::seconds(100);
    cluster
        .edit(20)
        .run_until(|cluster| is_applying(&cluster.machines[0]));
    cluster.machines[0].is_off = true;

    // It has one timeout to pass, a minute to say that it has not, and one to reboot back.
    cluster.wait(259).settle();
    assert_eq!(cluster.fault(), "");

    cluster.wait(2).settle();
    assert!(
        cluster.fault().contains("node-0: has not come back"),
        "{}",
        cluster.fault()
    );
    assert_eq!(cluster.images(), [10; 3]);

    cluster.machines.remove(0);
    assert_eq!(cluster.settle().images(), [20; 2]);
}

#[test]
fn one_failure_condemns_a_revision_that_no_node_has_passed() {
    let mut cluster = Cluster::running(3);

    assert_eq!(turns(cluster.edit(29)), [[0]]);
    assert_eq!(outcome(&cluster, 2), Outcome::Failed);
    assert!(
        cluster.fault().starts_with("RolledBack"),
        "{}",
        cluster.fault()
    );
}

#[test]
fn after_a_pass_it_takes_the_threshold_and_the_first_failure_does_not_block_the_second() {
    for (failing, expected, images) in [
        (vec![1], Outcome::RollingOut, [20, 10, 20, 20]),
        (vec![1, 2], Outcome::Failed, [10; 4]),
    ] {
        let mut cluster = Cluster::running(4);
        for index in failing {
            cluster.machines[index].fails_checks = true;
        }
        cluster.edit(20).settle();

        assert_eq!(outcome(&cluster, 2), expected);
        assert_eq!(cluster.images(), images);
    }
}

#[test]
fn nodes_that_join_and_fail_do_not_condemn_a_finished_revision() {
    let mut cluster = Cluster::running(1);
    cluster.edit(20).settle();

    for name in ["new-0", "new-1"] {
        let mut machine = Machine::new(name);
        machine.fails_checks = true;
        cluster.machines.push(machine);
    }

    assert_eq!(cluster.settle().images(), [20, 0, 0]);
    assert_eq!(outcome(&cluster, 2), Outcome::Succeeded);
}

#[test]
fn a_control_plane_goes_one_node_at_a_time_whatever_the_budget() {
    assert_eq!(turns(control_plane(3).edit(20)), [[0], [1], [2]]);
}

#[test]
fn a_drained_control_plane_node_does_not_reboot_if_another_has_gone_down_meanwhile() {
    let mut cluster = control_plane(3);
    cluster
        .edit(20)
        .run_until(|cluster| cluster.cordoned() == [0]);
    cluster.machines[2].is_off = true;

    assert_eq!(cluster.settle().images(), [10; 3]);
    assert!(
        cluster.waits_for().contains("node-2"),
        "{}",
        cluster.waits_for()
    );
}

#[test]
fn control_plane_nodes_of_other_pools_count_too() {
    let mut cluster = control_plane(1);
    cluster.other_control_plane.push(Arc::new(NodeView {
        name: "elsewhere".into(),
        health: Health::NotReady,
        ..NodeView::default()
    }));

    assert!(turns(cluster.edit(20)).is_empty());
    assert!(
        cluster.waits_for().contains("elsewhere"),
        "{}",
        cluster.waits_for()
    );
}

#[test]
fn only_the_first_node_is_on_trial() {
    let mut cluster = Cluster::running(2);
    cluster.edit(11);

    for (index, is_trial) in [(0, true), (1, false)] {
        cluster.run_until(|cluster| is_applying(&cluster.machines[index]));

        assert_eq!(cluster.machines[index].view().written().is_trial, is_trial);
    }
}

#[test]
fn the_rest_wait_out_the_soak_also_across_a_restart() {
    let mut cluster = with_canary();
    cluster.edit(20).settle();

    assert_eq!(
        cluster.restart_controller().wait(3599).settle().images(),
        [20, 10, 10]
    );
    assert_eq!(cluster.wait(1).settle().images(), [20; 3]);
}

#[test]
fn a_canary_that_turns_unhealthy_in_its_soak_fails_the_revision() {
    for health in [Health::Impaired, Health::NotReady, Health::Silent] {
        let mut cluster = with_canary();
        cluster.edit(20).settle();
        cluster.machines[0].health = health;
        cluster.settle().wait(3600).settle();

        assert_eq!(outcome(&cluster, 2), Outcome::Failed, "{health:?}");
        assert_eq!(cluster.images()[1..], [10, 10]);
    }
}

#[test]
fn a_canary_that_was_under_pressure_before_is_named_and_fails_nothing() {
    let mut cluster = with_canary();
    cluster.machines[1].health = Health::Impaired;
    cluster.edit(20).settle().wait(10_000).settle();

    assert_eq!(outcome(&cluster, 2), Outcome::RollingOut);
    assert!(
        cluster.waits_for().contains("canary node-1"),
        "{}",
        cluster.waits_for()
    );
}

#[test]
fn a_node_whose_daemon_does_not_answer_is_named_after_the_timeout() {
    let mut cluster = Cluster::new(1);
    cluster.edit(10).pass();
    cluster.wait(901).pass();

    assert!(
        cluster
            .waits_for()
            .contains("node-0: waiting for laminate's daemon")
    );
}

#[test]
fn a_failing_download_keeps_its_slot_until_the_timeout_and_then_gives_way() {
    let mut cluster = Cluster::running(3);
    cluster.rollout().max_staging = IntOrString::Int(1);
    cluster.machines[0].cannot_pull = true;

    assert_eq!(cluster.edit(11).settle().images(), [10; 3]);
    assert_eq!(cluster.wait(901).settle().images(), [10, 11, 11]);
}

#[test]
fn a_node_whose_daemon_is_newer_is_left_as_it_is_and_named() {
    let mut cluster = Cluster::running(1);
    let annotations = &mut cluster.machines[0].annotations;
    annotations.insert(names::REPORT.into(), r#"{"version": 2}"#.into());

    cluster.edit(20).pass();

    assert_eq!(cluster.machines[0].view().written().stage, Some(goal(10)));
    assert!(
        cluster.waits_for().starts_with("NewerDaemon"),
        "{}",
        cluster.waits_for()
    );
}

#[test]
fn a_pause_lifts_the_cordon_of_a_node_that_has_not_begun() {
    let mut cluster = Cluster::running(2);
    cluster.undrainable.insert("node-0".into());
    cluster.edit(20).settle();
    assert!(
        cluster.waits_for().starts_with("DrainBlocked"),
        "{}",
        cluster.waits_for()
    );

    cluster.pool.spec.paused = true;

    assert!(!cluster.settle().machines[0].is_unschedulable);
}

#[test]
fn a_node_that_someone_has_cordoned_goes_last() {
    let mut cluster = Cluster::running(3);
    cluster.machines[0].is_unschedulable = true;

    assert!(turns(cluster.edit(20)).is_empty());
    assert!(cluster.waits_for().contains("used by node-0"));

    cluster.pool.spec.max_unavailable = Some(IntOrString::Int(2));
    assert_eq!(turns(&mut cluster), [[1], [2], [0]]);
}

#[test]
fn a_paused_pool_says_so_while_its_nodes_download() {
    let mut cluster = Cluster::running(1);
    cluster.pool.spec.paused = true;

    cluster.edit(20).pass();

    assert!(cluster.waits_for().starts_with("Paused: nodes download"));
}

#[test]
fn a_node_is_protected_for_its_turn_and_keeps_what_others_set() {
    let [autoscaler, karpenter, _] = names::PROTECTIONS;
    let mut cluster = Cluster::running(1);
    let annotations = &mut cluster.machines[0].annotations;
    annotations.insert(karpenter.into(), "false".into());

    cluster
        .edit(20)
        .run_until(|cluster| cluster.cordoned() == [0]);
    let machine = &cluster.machines[0];
    assert_eq!(machine.annotations[autoscaler], "true");
    assert_eq!(machine.annotations[karpenter], "false");
    assert_eq!(machine.labels[names::NO_REMEDIATION], "true");

    let node = cluster.settle().machines[0].view();
    assert_eq!(node.protections, [karpenter].into());
    assert!(node.own_protections.is_empty());
}

#[test]
fn pods_are_kept_off_nodes_that_wait_for_a_drain_until_the_pool_is_paused_or_done() {
    let tainted = |cluster: &Cluster| -> Vec<bool> {
        let machines = cluster.machines.iter();
        machines.map(|machine| !machine.taints.is_empty()).collect()
    };
    let mut cluster = Cluster::running(3);
    cluster.undrainable.insert("node-0".into());

    assert_eq!(tainted(cluster.edit(20).settle()), [false, true, true]);

    cluster.pool.spec.paused = true;
    assert_eq!(tainted(cluster.settle()), [false; 3]);

    cluster.pool.spec.paused = false;
    cluster.undrainable.clear();
    assert_eq!(tainted(cluster.settle()), [false; 3]);
    assert_eq!(cluster.images(), [20; 3]);
}
