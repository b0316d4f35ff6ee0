//! Gates, checks, `order` and holds, one case at a time, in the cluster of `plan::simulation`.
//!
//! Every pool starts on image 10. Image 11 is a live change and 20 takes a reboot. Images 18 and 28
//! leave a node Ready, and fire an alert.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{outcome, turns};
use crate::api::names;
use crate::api::probe::Role;
use crate::api::revision::Outcome;
use crate::plan::mode::Mco;
use crate::plan::probe::Question;
use crate::plan::rollout::node::Health;
use crate::plan::simulation::{Cluster, job, pods, query};

fn steered(nodes: usize, settings: Value) -> Cluster {
    let mut cluster = Cluster::running(nodes);
    cluster.steer(settings).settle();

    cluster
}

fn with_noout(nodes: usize) -> Cluster {
    steered(
        nodes,
        json!({"gates": [job("set")], "checks": [job("unset")]}),
    )
}

/// Each Job so far, as `probe node`.
fn started(cluster: &Cluster) -> Vec<String> {
    let started = cluster.probes.started.iter();

    started
        .map(|job| format!("{} {}", job.probe, job.node))
        .collect()
}

#[track_caller]
fn assert_says(text: String, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in {text:?}");
}

#[test]
fn a_gate_delays_every_turn_names_what_it_saw_and_fails_nothing() {
    let mut cluster = steered(2, json!({"gates": [query("quiet", "all")]}));
    cluster.probes.is_alert_firing = true;

    cluster.edit(20).live(3000);
    assert_eq!(cluster.images(), [10; 2]);
    assert_eq!(
        cluster.waits_for(),
        "WaitingForGate: waiting for gate quiet: ALERTS{}"
    );
    assert_eq!(outcome(&cluster, 2), Outcome::RollingOut);

    cluster.probes.is_alert_firing = false;
    assert_eq!(cluster.live(60).images(), [20; 2]);
}

#[test]
fn a_gate_that_closes_during_a_drain_stops_only_the_next_node() {
    let mut cluster = steered(2, json!({"gates": [query("quiet", "all")]}));

    cluster
        .edit(20)
        .run_until(|cluster| cluster.cordoned() == [0]);
    cluster.probes.is_alert_firing = true;

    assert_eq!(cluster.live(60).images(), [20, 10]);
}

#[test]
fn a_query_without_the_node_is_asked_once_a_pass() {
    let probes = json!({"gates": [query("quiet", "all")], "checks": [query("errors", "all")]});
    let mut cluster = steered(20, probes);
    cluster.edit(11);

    for _ in 0..200 {
        cluster.probes.asked.clear();
        cluster.wait(5).round();

        assert!(
            cluster.probes.asked.len() <= 1,
            "{:?}",
            cluster.probes.asked
        );
    }
    assert!(cluster.is_ready());
}

#[test]
fn nodes_that_a_gate_turns_away_hold_up_no_other_even_of_another_zone() {
    let mut cluster = steered(40, json!({"gates": [pods("training")]}));
    for (index, machine) in cluster.machines.iter_mut().enumerate() {
        let zone = if index == 39 { "b" } else { "a" };
        machine.label("topology.kubernetes.io/zone", zone);
    }
    cluster.probes.busy = (0..39).map(|index| format!("node-{index}")).collect();

    cluster
        .edit(20)
        .run_until(|cluster| cluster.images()[39] == 20);

    assert_eq!(cluster.images()[..39], [10; 39]);
    let asked = cluster.probes.asked.iter();
    let about_pods = asked.filter(|question| matches!(question, Question::Pods { .. }));
    assert!(about_pods.count() < 2 * 40);
}

#[test]
fn only_drain_leaves_live_changes_alone_and_broken_nodes_skip_gates() {
    let mut gate = query("quiet", "all");
    gate["only"] = json!("Drain");
    let mut cluster = steered(2, json!({"gates": [gate]}));
    cluster.probes.is_alert_firing = true;

    assert_eq!(cluster.edit(11).live(60).images(), [11; 2]);

    cluster.machines[1].health = Health::NotReady;
    assert_eq!(cluster.edit(20).live(60).images(), [11, 20]);
}

#[test]
fn no_answer_opens_no_gate_and_neither_passes_nor_fails_a_check() {
    let mut cluster = steered(2, json!({"checks": [query("errors", "$node")]}));

    cluster
        .edit(20)
        .run_until(|cluster| cluster.images()[0] == 20);
    cluster.probes.is_prometheus_down = true;

    assert_eq!(cluster.live(5000).images(), [20, 10]);
    assert_says(cluster.waits_for(), "check errors has no answer");
    assert_eq!(outcome(&cluster, 2), Outcome::RollingOut);

    cluster.probes.is_prometheus_down = false;
    assert!(cluster.live(300).is_ready());
}

#[test]
fn a_node_is_uncordoned_for_its_check_and_keeps_its_place_until_it_has_been_quiet() {
    let mut cluster = steered(2, json!({"checks": [query("errors", "$node")]}));

    assert_eq!(turns(cluster.edit(20)), [[0]]);
    assert_eq!(cluster.cordoned(), [0; 0]);
    assert_says(cluster.waits_for(), "it must be quiet for 1m");

    // An objection begins the quiet time anew, and so does a restart.
    cluster.live(50).probes.is_alert_firing = true;
    cluster.live(10).probes.is_alert_firing = false;
    cluster.live(50).restart_controller();
    assert_eq!(cluster.live(50).images(), [20, 10]);

    assert_eq!(cluster.live(30).images(), [20, 20]);
}

#[test]
fn a_failed_check_rolls_back_past_the_gate_that_it_has_closed() {
    for image in [18, 28] {
        let probes =
            json!({"gates": [query("quiet", "all")], "checks": [query("errors", "$node")]});
        let mut cluster = steered(3, probes);

        assert_eq!(cluster.edit(image).live(800).images(), [image, 10, 10]);
        assert_eq!(cluster.live(200).images(), [10; 3]);

        assert_eq!(
            cluster.revisions[1].status_or_default().message,
            "node-0: check errors failed: ALERTS{}, with the value 1"
        );
        assert_says(cluster.fault(), "RolledBack");
        assert!(!cluster.machines[0].annotations.contains_key(names::TURN));
    }
}

#[test]
fn a_node_that_fails_a_check_goes_back_even_if_the_pool_does_not() {
    let mut cluster = steered(3, json!({"checks": [job("smoke")], "onFailure": "Halt"}));
    cluster.probes.failing.insert("smoke".into());

    cluster
        .edit(20)
        .run_until(|cluster| !cluster.fault().is_empty());
    cluster.probes.failing.clear();

    assert_eq!(cluster.restart_controller().live(60).images(), [10; 3]);
    assert_says(
        cluster.fault(),
        "Halted: revision 2 failed: node-0: check smoke failed",
    );

    cluster.resume();
    assert!(cluster.live(60).is_ready());
    assert_eq!(cluster.images(), [20; 3]);
}

#[test]
fn one_failed_check_after_a_pass_is_below_the_threshold() {
    let mut cluster = steered(3, json!({"checks": [pods("drained")]}));
    cluster.probes.busy.insert("node-1".into());

    assert_eq!(cluster.edit(20).live(2000).images(), [20, 10, 20]);
    assert_says(cluster.fault(), "node-1: check drained failed");
    assert_eq!(outcome(&cluster, 2), Outcome::RollingOut);
}

#[test]
fn a_node_with_nowhere_to_go_back_to_is_checked_again_after_a_resume() {
    let mut cluster = Cluster::new(1);
    cluster.steer(json!({"checks": [job("smoke")]}));
    cluster.probes.failing.insert("smoke".into());

    assert_eq!(cluster.edit(10).live(60).images(), [10]);
    assert_says(cluster.fault(), "Halted");

    cluster.resume().live(60);
    assert_says(cluster.fault(), "Halted: revision 2");

    cluster.probes.failing.clear();
    assert!(cluster.resume().live(60).is_ready());
    assert_eq!(started(&cluster), ["smoke node-0"; 3]);
}

#[test]
fn a_fix_reaches_the_node_under_check_at_once_and_no_other_goes_before_it() {
    for (bad, fix) in [(18, 11), (28, 20)] {
        let mut cluster = steered(2, json!({"checks": [query("errors", "$node")]}));
        cluster.edit(bad).live(30);

        assert_eq!(cluster.edit(fix).live(30).images(), [fix, 10]);
        assert!(cluster.live(200).is_ready());
    }
}

#[test]
fn of_many_nodes_under_check_only_one_tries_the_next_edit() {
    let checks = json!([query("errors", "$node")]);
    let mut cluster = steered(4, json!({"checks": checks, "maxLive": 3}));
    assert_eq!(cluster.edit(11).live(90).images(), [11; 4]);

    let images = cluster.edit(18).live(20).images();

    assert_eq!(images.iter().filter(|image| **image == 18).count(), 1);
}

#[test]
fn a_check_that_objects_at_the_end_of_the_canarys_soak_fails_the_revision() {
    let canary = json!({"nodes": 1, "soak": "10m"});
    let checks = json!([query("errors", "$node"), job("smoke")]);
    let mut cluster = steered(2, json!({"canary": canary, "checks": checks}));

    cluster.edit(20).live(300).probes.is_alert_firing = true;
    assert_eq!(cluster.live(1000).images(), [20, 10]);
    assert_eq!(started(&cluster), ["smoke node-0"]);

    assert_eq!(cluster.live(400).images(), [10; 2]);
    assert_eq!(outcome(&cluster, 2), Outcome::Failed);
}

#[test]
fn jobs_run_once_a_turn_around_the_drain_and_old_ones_are_collected() {
    let mut cluster = with_noout(8);
    cluster.edit(20);

    while !cluster.is_ready() || cluster.images() != [20; 8] {
        cluster.restart_controller().wait(1).round();
        cluster.round();
    }

    let turn = |node| [format!("set node-{node}"), format!("unset node-{node}")];
    assert_eq!(started(&cluster), Vec::from_iter((0..8).flat_map(turn)));
    assert_eq!(cluster.settle().probes.jobs.len(), 10);
}

#[test]
fn a_checks_job_is_owed_however_the_turn_ends() {
    let endings: [fn(&mut Cluster); 7] = [
        |cluster| cluster.pool.spec.paused = true,
        |cluster| cluster.machines[0].hold(),
        |cluster| drop(cluster.machines.remove(0)),
        |cluster| _ = cluster.edit(10),
        |cluster| cluster.machines[0].fails_checks = true,
        |cluster| cluster.pool.labels_mut().clear(),
        |cluster| cluster.rollout().checks.clear(),
    ];

    for end in endings {
        let mut cluster = with_noout(1);
        cluster.probes.hanging.insert("set".into());
        cluster.edit(20).live(10);

        end(&mut cluster);
        assert_eq!(started(cluster.live(10)), ["set node-0"]);

        cluster.probes.hanging.clear();
        assert_eq!(started(cluster.live(10)), ["set node-0", "unset node-0"]);
    }
}

#[test]
fn an_undoing_job_that_fails_is_named() {
    let mut cluster = with_noout(2);
    cluster.probes.failing.insert("unset".into());
    cluster.undrainable.insert("node-0".into());

    cluster.edit(20).live(10).pool.spec.paused = true;

    assert_says(cluster.live(10).warnings(), "node-0 may not be undone");

    cluster.probes.failing.clear();
    cluster.machines[0].hold();
    cluster.pool.spec.paused = false;
    assert_eq!(cluster.live(10).images(), [10, 20]);
    assert_says(cluster.warnings(), "node-0 may not be undone");
}

#[test]
fn a_failed_gate_job_ends_the_turn_and_the_pool_backs_off() {
    let mut cluster = with_noout(2);
    cluster.probes.failing.insert("set".into());

    assert_eq!(
        started(cluster.edit(20).settle()),
        ["set node-0", "unset node-0"]
    );
    assert_says(cluster.waits_for(), "gate set: for node-0, Job gate-set-");

    // After pauses of 10, 20, 40 and 80 seconds, and the nodes take turns.
    for _ in 0..20 {
        cluster.live(10);
    }
    let gates = cluster.probes.started.iter();
    let gates = gates.filter(|job| job.role == Role::Gate);
    let nodes: Vec<&str> = gates.map(|job| &job.node[5..]).collect();
    assert_eq!(nodes, ["0", "1", "0", "1", "0"]);
    assert_eq!(cluster.fault(), "");

    cluster.probes.failing.clear();
    assert!(cluster.live(300).is_ready());
}

#[test]
fn a_gate_is_asked_again_after_the_job_and_what_was_prepared_is_undone_in_the_end() {
    let gates = json!([job("set"), query("quiet", "all")]);
    let mut cluster = steered(1, json!({"gates": gates, "checks": [job("unset")]}));

    cluster
        .edit(20)
        .run_until(|cluster| !started(cluster).is_empty());
    cluster.probes.is_alert_firing = true;

    assert_eq!(started(cluster.live(800)), ["set node-0"]);
    assert_eq!(started(cluster.live(800)), ["set node-0", "unset node-0"]);
    assert_eq!(cluster.images(), [10]);
}

#[test]
fn a_prepared_node_is_not_cordoned_once_another_has_gone_down() {
    let mut cluster = with_noout(2);
    cluster.probes.hanging.insert("set".into());

    cluster.edit(20).live(10).machines[1].is_off = true;
    cluster.probes.hanging.clear();

    assert!(turns(&mut cluster).is_empty());
}

#[test]
fn a_mistake_is_reported_at_rest_and_no_turn_begins_that_it_could_not_check() {
    let mut cluster = steered(1, json!({"checks": [job("missing")]}));

    assert_eq!(
        cluster.fault(),
        "InvalidSettings: LayeredPool worker: spec.rollout.checks[missing]: CronJob missing does \
         not exist"
    );
    assert_eq!(cluster.edit(20).live(60).images(), [10]);
}

#[test]
fn groups_finish_in_order_with_the_canary_and_even_the_controllers_node_at_the_front() {
    let order = json!([{"matchLabels": {"tier": "test"}}, {"matchLabels": {"tier": "b"}}]);
    let mut cluster = steered(4, json!({"order": order, "canary": {"nodes": 1}}));
    cluster.pool.spec.max_unavailable = Some(IntOrString::Int(4));
    cluster.own_node = Some("node-3".into());
    for (machine, tier) in cluster.machines.iter_mut().zip(["c", "b", "b", "test"]) {
        machine.label("tier", tier);
    }

    assert_eq!(turns(cluster.edit(20)), [vec![3], vec![1, 2], vec![0]]);
    assert_eq!(
        cluster.revisions[1].status_or_default().canaries,
        ["node-3"]
    );
}

#[test]
fn a_dead_node_of_an_earlier_group_holds_the_later_ones_until_it_is_held() {
    let mut cluster = steered(2, json!({"order": [{"matchLabels": {"tier": "test"}}]}));
    cluster.machines[1].label("tier", "test");
    cluster.machines[1].is_off = true;

    assert_eq!(cluster.edit(11).live(3000).images(), [10; 2]);

    cluster.machines[1].hold();
    assert_eq!(cluster.live(10).images(), [11, 10]);
    assert_eq!(cluster.edit(20).live(10).images(), [20, 10]);
}

#[test]
fn a_held_node_downloads_is_named_and_is_no_canary() {
    let mut cluster = steered(2, json!({"canary": {"nodes": 2, "soak": "1m"}}));
    cluster.machines[0].hold();

    assert_eq!(cluster.edit(20).live(100).images(), [10, 20]);
    assert!(cluster.machines[0].journal.staged.is_some());
    assert_eq!(cluster.waits_for(), "Held: node-0 is held: new disk");

    cluster.machines[0].annotations.remove(names::HOLD);
    assert!(cluster.live(10).is_ready());
}

#[test]
fn a_hold_calls_off_a_drain() {
    let mut cluster = Cluster::running(2);
    cluster.undrainable.insert("node-0".into());

    cluster.edit(20).settle().machines[0].hold();

    assert_eq!(cluster.settle().images(), [10, 20]);
    assert_eq!(cluster.cordoned(), [0; 0]);
}

#[test]
fn a_hurried_rollback_skips_the_window_and_keeps_holds_and_pods_gates() {
    let mut cluster = Cluster::running(3);
    cluster.edit(20).settle();
    let windows = json!([{"start": "12:00", "end": "13:00"}]);
    cluster.steer(json!({"windows": windows, "gates": [pods("training")]}));
    cluster.machines[0].hold();
    cluster.probes.busy.insert("node-1".into());

    cluster.spec().pinned_revision = Some(1);
    assert_eq!(cluster.live(60).images(), [20; 3]);

    let annotations = cluster.layered.as_mut().unwrap().annotations_mut();
    annotations.insert(names::ROLLBACK_NOW.into(), "1".into());
    assert_eq!(cluster.live(60).images(), [20, 20, 10]);
}

#[test]
fn beside_an_mco_each_setting_that_has_no_effect_is_named() {
    let mut cluster = Cluster::new(1);
    cluster.mco = Mco::Present {
        evidence: "its DaemonSet".into(),
        release: Default::default(),
    };
    cluster.steer(json!({"gates": [pods("training")], "after": {"pool": "staging"}}));
    cluster.machines[0].hold();

    let warnings = cluster.settle().warnings();

    for name in ["rollout.gates", "rollout.after", names::HOLD] {
        assert_says(warnings.clone(), &format!("{name} has no effect"));
    }
    assert!(!warnings.contains("checks"));
}
