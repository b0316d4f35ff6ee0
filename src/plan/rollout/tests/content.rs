//! Nodes with content of their own, in the cluster of `plan::simulation`.
//!
//! Every pool starts on image 10. A node whose own content is N runs the pool's image plus N. So 1
//! is a live change, 8 on image 10 fires an alert, and 9 on images 10 and 20 fails on the node.

use serde_json::json;

use super::outcome;
use crate::api::names;
use crate::api::revision::Outcome;
use crate::plan::simulation::{Cluster, query};

#[test]
fn an_edit_of_one_nodes_content_writes_to_that_node_alone_and_rolls_back() {
    let mut cluster = Cluster::running(3);
    assert_eq!(cluster.edit_own(&[1, 2, 0]).settle().images(), [11, 12, 10]);
    let writes = |cluster: &Cluster| Vec::from_iter(cluster.machines.iter().map(|it| it.patches));
    let before = writes(&cluster);

    cluster.restart_controller().edit_own(&[1, 3, 0]).settle();
    assert!(cluster.is_ready());
    assert_eq!(cluster.images(), [11, 13, 10]);

    cluster.spec().pinned_revision = Some(2);
    assert_eq!(cluster.restart_controller().settle().images(), [11, 12, 10]);

    let after = writes(&cluster);
    assert_eq!((after[0], after[2]), (before[0], before[2]));
    assert_eq!(cluster.variants_made, 4);
}

#[test]
fn variants_are_made_as_nodes_come_up_for_staging_and_alike_nodes_share_one() {
    let mut cluster = Cluster::running(4);
    cluster.steer(json!({"maxStaging": 1}));

    cluster.edit_own(&[1, 2, 2, 2]).pass();
    assert_eq!(cluster.variants_made, 1);

    assert_eq!(cluster.settle().images(), [11, 12, 12, 12]);
    assert_eq!(cluster.variants_made, 2);
}

#[test]
fn a_node_whose_variant_cannot_be_made_keeps_what_it_runs_and_the_others_go_on() {
    let mut cluster = Cluster::running(3);
    cluster.steer(json!({"canary": {"nodes": 1}}));
    cluster.edit_own(&[1, 1, 1]).settle();

    cluster.edit(20).edit_own(&[-1, 1, 1]).settle();

    assert_eq!(cluster.images(), [11, 21, 21]);
    assert!(cluster.fault().contains("node-0: a value is missing"));
}

#[test]
fn a_daemon_that_knows_no_variants_is_never_given_one() {
    let mut cluster = Cluster::new(2);
    cluster.machines[0].is_old = true;
    cluster.edit(10).settle();

    assert_eq!(cluster.edit_own(&[1, 1]).settle().images(), [10, 11]);
    assert!(cluster.fault().contains("node-0: its daemon is too old"));

    cluster.machines[0].is_old = false;
    assert_eq!(cluster.settle().images(), [11, 11]);
}

#[test]
fn one_wrong_address_does_not_roll_back_a_fix_for_the_pool_nor_the_next() {
    let mut cluster = Cluster::running(3);

    cluster.edit(20).edit_own(&[9, 0, 1]).settle();
    assert_eq!(cluster.images(), [10, 20, 21]);
    assert!(cluster.fault().starts_with("NodesFailed: node-0"));

    cluster.edit(30).edit_own(&[9, 0, 1]).settle();
    assert_eq!(cluster.images(), [10, 30, 31]);
}

#[test]
fn a_bad_image_is_still_condemned_by_a_node_whose_content_has_passed_before() {
    let mut cluster = Cluster::running(3);
    cluster.edit_own(&[1, 1, 1]).settle();

    cluster.edit(28).edit_own(&[1, 1, 1]).settle();

    assert_eq!(outcome(&cluster, 3), Outcome::Failed);
    assert_eq!(cluster.images(), [11; 3]);
    assert_eq!(
        Vec::from_iter(cluster.machines.iter().map(|it| it.boots)),
        [3, 1, 1]
    );
}

#[test]
fn a_template_that_is_wrong_everywhere_reaches_one_node_or_with_a_fix_for_the_pool_two() {
    let has_failed = |cluster: &Cluster| {
        let machines = cluster.machines.iter();
        machines
            .filter(|machine| machine.journal.has_failed)
            .count()
    };
    let mut cluster = Cluster::running(6);
    cluster.steer(json!({"maxLive": "100%"}));

    cluster.edit_own(&[0, 9, 9, 9, 9, 9]).settle();
    assert_eq!(
        (has_failed(&cluster), outcome(&cluster, 2)),
        (1, Outcome::Failed)
    );

    cluster.edit(20).edit_own(&[0, 9, 9, 9, 9, 9]).settle();
    assert_eq!(cluster.images(), [20, 10, 10, 10, 10, 10]);
    assert_eq!(has_failed(&cluster), 2);
}

#[test]
fn the_canary_of_an_edit_is_a_node_that_it_changes() {
    let mut cluster = Cluster::running(3);
    cluster.steer(json!({"canary": {"nodes": 1, "soak": "1h"}}));

    assert_eq!(
        cluster.edit_own(&[0, 1, 1]).live(600).images(),
        [10, 11, 10]
    );
    assert_eq!(cluster.live(3600).images(), [10, 11, 11]);
}

#[test]
fn a_node_that_fails_a_check_goes_back_to_its_last_good_variant() {
    let mut cluster = Cluster::running(2);
    cluster.edit_own(&[1, 0]).settle();
    cluster.steer(json!({"checks": [query("errors", "$node")]}));

    cluster
        .edit(20)
        .edit_own(&[8, 0])
        .live(600)
        .restart_controller();

    assert_eq!(cluster.live(600).images(), [11, 20]);
    assert!(cluster.fault().contains("node-0: check errors failed"));
}

#[test]
fn a_node_that_is_rid_of_its_content_runs_the_pools_image_and_keeps_no_trace() {
    let mut cluster = Cluster::running(1);
    let plain = cluster.machines[0].annotations[names::ORDER].clone();

    cluster.edit_own(&[1]).settle().edit(10).settle();

    assert_eq!(cluster.images(), [10]);
    assert_eq!(cluster.machines[0].annotations[names::ORDER], plain);
}

#[test]
fn while_the_targets_content_cannot_be_read_no_node_loses_its_own() {
    let mut cluster = Cluster::running(1);
    cluster.edit_own(&[1]).settle();

    cluster.is_registry_wiped = true;

    assert_eq!(cluster.restart_controller().settle().images(), [11]);
    assert!(cluster.waits_for().starts_with("Retrying"));
}

#[test]
fn a_node_that_has_gone_back_stays_there_when_the_revision_that_it_failed_on_becomes_good() {
    let mut cluster = Cluster::running(3);
    cluster.edit_own(&[1, 1, 1]).settle();
    cluster.steer(json!({"checks": [query("errors", "$node")]}));

    assert_eq!(
        cluster.edit_own(&[2, 2, 8]).live(2400).images(),
        [12, 12, 11]
    );
    assert_eq!(
        cluster.edit_own(&[3, 2, 8]).live(2400).images(),
        [13, 12, 11]
    );
}

#[test]
fn a_node_goes_back_past_a_revision_that_had_nothing_for_it() {
    let mut cluster = Cluster::running(3);
    cluster.steer(json!({"checks": [query("errors", "$node")]}));

    assert_eq!(
        cluster.edit_own(&[1, 1, -1]).live(2400).images(),
        [11, 11, 10]
    );
    assert_eq!(
        cluster.edit_own(&[1, 1, 8]).live(2400).images(),
        [11, 11, 10]
    );
    assert_eq!(outcome(&cluster, 3), Outcome::Failed);
}

#[test]
fn a_node_from_another_pool_keeps_its_content_until_the_target_has_some_for_it() {
    let mut cluster = Cluster::running(2);
    cluster.newcomers.insert("node-1".to_owned());

    assert_eq!(cluster.edit(20).settle().images(), [20, 10]);
    assert_eq!(cluster.edit_own(&[0, 1]).settle().images(), [20, 21]);
}
