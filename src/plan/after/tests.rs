//! A pool that comes after another, in the cluster of `plan::simulation`.
//!
//! Both start on image 10, and the soak is an hour. An edit to image N sets the MachineConfig
//! `shared` to N. Images that end in 8 fire an alert, and those that end in 9 fail on the node.

use serde_json::json;

use super::circle;
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, Source};
use crate::plan::rollout::node::Health;
use crate::plan::simulation::{Cluster, Machine, query};

const SOAK: i64 = 3600;

fn production() -> Cluster {
    let mut cluster = Cluster::running(2);
    cluster.come_after(Cluster::named("staging", 2), "1h");
    cluster.edit_both(10).live(SOAK + 60);
    assert!(cluster.is_ready(), "{:#?}", cluster.layered);

    cluster
}

fn product(cluster: &mut Cluster) -> &mut BuiltImage {
    cluster.newest.as_mut().unwrap()
}

/// An edit of a config that only this pool selects, on top of what it has.
fn edit_own(cluster: &mut Cluster, image: u64) -> &mut Cluster {
    let product = product(cluster);
    product.image = ImageRef::numbered(image);
    product.sources.truncate(1);
    product.sources.push(Source {
        name: "own".to_owned(),
        fingerprint: image.to_string(),
    });

    cluster
}

#[track_caller]
fn assert_waits(cluster: &Cluster, expected: &str) {
    let wait = cluster.waits_for();

    assert!(wait.starts_with("WaitingForPool"), "{wait}");
    assert!(wait.contains(expected), "{wait}");
}

#[test]
fn an_edit_is_downloaded_at_once_and_waits_until_it_has_soaked() {
    let mut cluster = production();

    assert_eq!(cluster.edit_both(20).live(SOAK - 10).images(), [10; 2]);
    assert!(
        cluster
            .machines
            .iter()
            .all(|node| node.journal.staged.is_some())
    );
    assert_waits(&cluster, "its revision 2 soaks until");

    assert_eq!(cluster.live(60).images(), [20; 2]);
    assert!(cluster.is_ready());
}

#[test]
fn the_pool_that_finishes_its_image_first_still_waits() {
    // An edited config, a new one, and one that is deleted.
    let edits: [fn(&mut Cluster); 3] = [
        |cluster| _ = cluster.edit(20),
        |cluster| _ = edit_own(cluster, 20),
        |cluster| product(cluster.edit(20)).sources.clear(),
    ];

    for edit in edits {
        let mut cluster = production();
        cluster.earlier().is_image_behind = true;

        edit(&mut cluster);
        assert_eq!(cluster.live(2 * SOAK).images(), [10; 2]);

        edit(cluster.earlier());
        cluster.earlier().is_image_behind = false;
        assert_eq!(cluster.live(SOAK - 10).images(), [10; 2]);
        assert_eq!(cluster.live(60).images(), [20; 2]);
    }
}

#[test]
fn what_the_earlier_pool_ran_long_ago_is_no_trial_of_an_edit_back_to_it() {
    let mut cluster = production();
    cluster.edit_both(20).live(2 * SOAK);

    assert_eq!(cluster.edit(10).live(2 * SOAK).images(), [20; 2]);
    assert_waits(
        &cluster,
        "has not taken in the edit of MachineConfig shared",
    );
}

#[test]
fn an_edit_that_only_the_later_pool_selects_waits_for_no_soak() {
    let mut cluster = production();
    cluster.earlier().edit(10);
    edit_own(cluster.earlier(), 12)
        .newest
        .as_mut()
        .unwrap()
        .sources[1]
        .name = "theirs".into();
    cluster.live(10);

    assert_eq!(edit_own(&mut cluster, 11).live(10).images(), [11; 2]);

    // But it carries no shared edit past the soak.
    cluster.edit_both(20).live(60);
    assert_eq!(
        edit_own(&mut cluster, 21).live(SOAK - 100).images(),
        [11; 2]
    );
    assert_eq!(cluster.live(200).images(), [21; 2]);
}

#[test]
fn a_new_base_waits_unless_the_pools_have_never_had_one_in_common() {
    let rebase = |cluster: &mut Cluster, image, base| {
        let product = product(cluster);
        product.image = ImageRef::numbered(image);
        product.base = Some(ImageRef::numbered(base));
        product.lower.clone_from(&product.base);
    };
    let mut cluster = production();

    rebase(&mut cluster, 20, 1);
    assert_waits(cluster.live(2 * SOAK), "has not taken in the base sha256:");
    rebase(cluster.earlier(), 20, 1);
    assert_eq!(cluster.live(SOAK + 60).images(), [20; 2]);

    let after = cluster.rollout().after.take();
    rebase(&mut cluster, 30, 2);
    cluster.live(10).rollout().after = after;
    rebase(&mut cluster, 40, 3);
    assert_eq!(cluster.live(10).images(), [40; 2]);
}

#[test]
fn a_build_that_cannot_be_compared_waits_for_the_earlier_pools_own() {
    let build = |cluster: &mut Cluster, lower| {
        product(cluster).image = ImageRef::numbered(20);
        product(cluster).lower = Some(ImageRef::numbered(lower));
    };
    let mut cluster = production();

    build(&mut cluster, 1);
    build(cluster.earlier(), 2);

    assert_eq!(cluster.live(SOAK - 10).images(), [10; 2]);
    assert_eq!(cluster.live(60).images(), [20; 2]);
}

#[test]
fn an_edit_that_fails_there_never_starts_here_and_its_correction_does() {
    for bad in [18, 29] {
        let mut cluster = production();
        let checks = json!([query("errors", "$node")]);
        cluster.earlier().steer(json!({"checks": checks}));

        cluster.edit_both(bad).live(3 * SOAK);
        assert_eq!(cluster.earlier().images(), [10; 2]);
        assert!(cluster.machines.iter().all(|node| node.boots == 1));
        assert_waits(&cluster, "its revision 2 failed with this edit");

        assert_eq!(cluster.edit_both(11).live(SOAK + 300).images(), [11; 2]);
    }
}

#[test]
fn an_edit_that_is_undone_during_the_soak_never_starts() {
    let mut cluster = production();
    cluster.edit_both(20).live(600);

    cluster.edit_both(10).live(2 * SOAK);

    assert!(cluster.machines.iter().all(|node| node.boots == 1));
    assert!(cluster.is_ready());
}

#[test]
fn steady_edits_do_not_starve_it_even_if_the_earlier_history_is_short() {
    let mut cluster = production();
    let mut seen = Vec::new();

    for image in [11, 12, 13, 14, 15, 16, 17, 20, 21] {
        cluster.edit_both(image).live(SOAK / 3 + 10);
        seen.push(cluster.images()[1]);

        let revisions = &mut cluster.earlier().revisions;
        revisions.drain(..revisions.len().saturating_sub(2));
    }

    assert_eq!(seen, [10, 10, 11, 11, 13, 13, 15, 15, 17]);
    assert_eq!(cluster.live(2 * SOAK).images(), [21; 2]);
    assert!(cluster.is_ready());
}

#[test]
fn a_rollback_after_held_edits_returns_to_the_last_that_ran() {
    let mut cluster = production();
    for image in [11, 12, 13] {
        cluster.edit_both(image).live(600);
    }
    cluster.live(2 * SOAK);

    let history = cluster.history();
    let back = history.previous_good(history.target().unwrap()).unwrap();

    assert_eq!(cluster.images(), [13; 2]);
    assert_eq!(*back.image(), ImageRef::numbered(11));
}

#[test]
fn the_soak_begins_anew_when_a_node_there_is_unwell_or_a_check_objects_at_its_end() {
    let mut cluster = production();
    let checks = json!([query("errors", "$node")]);
    cluster.earlier().steer(json!({"checks": checks}));

    cluster.edit_both(11).live(SOAK / 2).earlier().machines[0].health = Health::NotReady;
    assert_waits(cluster.live(10), "not all of its nodes are well");
    cluster.earlier().machines[0].health = Health::Good;

    cluster.live(SOAK - 60).probes.is_alert_firing = true;
    assert_waits(cluster.live(120), "its check errors objected to ALERTS{}");
    cluster.probes.is_alert_firing = false;

    assert_eq!(
        cluster.restart_controller().live(SOAK - 120).images(),
        [10; 2]
    );
    assert_eq!(cluster.live(120).images(), [11; 2]);
}

#[test]
fn an_edit_that_made_trouble_there_is_not_cleared_by_its_correction() {
    let troubles: [fn(&mut Cluster, bool); 2] = [
        |cluster, is_so| cluster.probes.is_alert_firing = is_so,
        |cluster, is_so| cluster.earlier().machines[1].is_off = is_so,
    ];

    for trouble in troubles {
        let mut cluster = production();
        let checks = json!([query("errors", "$node")]);
        cluster.earlier().steer(json!({"checks": checks}));

        trouble(cluster.edit_both(20).live(600), true);
        cluster.live(SOAK).edit_both(11);
        trouble(&mut cluster, false);

        assert_eq!(cluster.live(2 * SOAK).images(), [11; 2]);
        assert!(cluster.machines.iter().all(|node| node.boots == 1));
    }
}

#[test]
fn a_config_that_the_earlier_pool_drops_after_failing_or_trying_it_stays_out() {
    for image in [29, 20] {
        let mut cluster = production();
        edit_own(cluster.earlier(), image);
        edit_own(&mut cluster, image).live(600);

        cluster.earlier().edit(10);

        assert_eq!(cluster.live(2 * SOAK).images(), [10; 2]);
        assert!(cluster.machines.iter().all(|node| node.boots == 1));
    }
}

#[test]
fn a_held_edit_that_is_undone_is_not_revived() {
    let mut cluster = production();
    cluster.edit_both(11).live(600);
    edit_own(&mut cluster, 20).live(10).edit(11).live(600);

    cluster.edit_both(12).live(2 * SOAK);

    assert_eq!(cluster.images(), [12; 2]);
    assert!(cluster.machines.iter().all(|node| node.boots == 1));
}

#[test]
fn a_node_that_joins_an_empty_pool_gets_nothing_that_no_node_has_run() {
    let mut cluster = production();
    cluster.machines.clear();
    cluster.edit_both(29).live(60).edit_both(20).live(60);

    let mut joining = Machine::new("node-2");
    joining.taint(names::UNCONFIGURED_TAINTS[0]);
    cluster.machines.push(joining);

    assert_eq!(cluster.live(60).images(), [10]);
}

#[test]
fn a_held_node_there_does_not_hold_this_pool_up() {
    let mut cluster = production();
    cluster.earlier().machines[0].hold();

    assert_eq!(cluster.edit_both(20).live(SOAK + 60).images(), [20; 2]);
}

#[test]
fn an_earlier_pool_that_can_vouch_for_nothing_holds_and_is_named() {
    type Trouble = fn(&mut Cluster);
    let troubles: [(Trouble, &str); 4] = [
        (|cluster| cluster.earlier = None, "no such layered pool"),
        (
            |cluster| cluster.earlier().pool.spec.paused = true,
            "it is paused",
        ),
        (
            |cluster| cluster.earlier().spec().pinned_revision = Some(1),
            "pinned to revision 1",
        ),
        (
            |cluster| cluster.earlier().machines.clear(),
            "it has no node",
        ),
    ];

    for (trouble, expected) in troubles {
        let mut cluster = production();
        trouble(&mut cluster);
        assert!(cluster.settle().warnings().contains(expected));

        assert_eq!(edit_own(&mut cluster, 11).live(2 * SOAK).images(), [10; 2]);
        assert_waits(&cluster, expected);
    }
}

#[test]
fn a_rollback_skips_it() {
    let mut cluster = production();
    cluster.edit_both(20).live(SOAK + 60);

    cluster.earlier().pool.spec.paused = true;
    cluster.spec().pinned_revision = Some(1);

    assert_eq!(cluster.live(10).images(), [10; 2]);
}

#[test]
fn a_node_that_joins_during_the_soak_takes_the_last_good_image() {
    let mut cluster = production();
    cluster.edit_both(20).live(60);

    let mut joining = Machine::new("node-2");
    joining.taint(names::UNCONFIGURED_TAINTS[0]);
    cluster.machines.push(joining);

    assert_eq!(cluster.live(60).images(), [10; 3]);
    assert!(cluster.machines[2].taints.is_empty());
    assert_eq!(cluster.live(SOAK).images(), [20; 3]);
}

#[test]
fn a_circle_is_found_from_inside_and_from_behind() {
    let after_of = |pool: &str| {
        let pairs = [("a", "b"), ("b", "a"), ("c", "a"), ("d", "e")];
        let (_, earlier) = pairs.into_iter().find(|(later, _)| *later == pool)?;
        Some(earlier.to_owned())
    };

    assert_eq!(circle("a", after_of).unwrap(), ["a", "b", "a"]);
    assert_eq!(circle("c", after_of).unwrap(), ["c", "a", "b", "a"]);
    assert_eq!(circle("d", after_of), None);
}
