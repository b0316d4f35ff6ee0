//! What the controller does when one of its objects is missing, unreadable or refused.
//!
//! The pools are those of `plan::simulation`, at rest on image 10. Image 20 takes a reboot.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

use super::*;
use crate::api::error::ErrorKind;
use crate::api::layered_pool::{IN_PROGRESS, READY};
use crate::api::revision::{ImageMode, Trigger};
use crate::api::{condition, names};
use crate::plan::history::saved::{self, SaveStep};
use crate::plan::image_task::ImageState;
use crate::plan::mode::Mco;
use crate::plan::simulation::Cluster;

fn finish(facts: &PoolFacts) -> PoolPlan {
    match next(facts) {
        Next::Finish(plan) => *plan,
        Next::Step(step) => panic!("{step:?}"),
    }
}

#[track_caller]
fn assert_holds(cluster: &mut Cluster, said: &str) {
    let revisions = cluster.revisions.len();
    let images = cluster.images();
    cluster.settle();

    assert_eq!(cluster.images(), images);
    assert_eq!(cluster.revisions.len(), revisions);

    let status = format!("{} {}", cluster.fault(), cluster.waits_for());
    assert!(status.contains(said), "{status}");
}

#[test]
fn a_restart_of_everything_writes_nothing() {
    let mut cluster = Cluster::running(3);
    let writes = cluster.writes;

    cluster.restart_controller().wait(100_000);
    cluster
        .machines
        .iter_mut()
        .for_each(|machine| machine.restart_daemon());

    assert_eq!(cluster.settle().writes, writes);
}

#[test]
fn a_new_pool_gets_default_settings_and_no_node_is_marked_without_the_finalizer() {
    let mut cluster = Cluster::new(1);
    cluster.layered = None;
    let facts = cluster.edit(10).observe(Vec::new());
    assert!(matches!(next(&facts), Next::Step(PoolStep::CreateSettings)));

    cluster.pass();
    assert_eq!(cluster.revisions.len(), 1);

    cluster.pool.finalizers_mut().clear();
    let refused = (
        StepKind::EditPool,
        Some(ErrorKind::Refused.error("forbidden")),
    );
    assert!(finish(&cluster.observe(vec![refused])).is_on_hold);
}

#[test]
fn a_refused_look_for_the_mco_changes_nothing() {
    let mut cluster = Cluster::running(2);
    cluster.mco = Mco::Forbidden("ControllerConfig".into());

    assert_holds(cluster.edit(20), "Undecided");

    cluster.mco = Mco::Absent;
    assert_eq!(cluster.settle().images(), [20; 2]);
}

#[test]
fn a_pool_is_not_ready_between_the_end_of_a_hold_and_its_image() {
    type Hold = fn(&mut Cluster);
    let holds: [(Hold, &str); 2] = [
        (
            |cluster| cluster.mco = Mco::Forbidden("ControllerConfig".into()),
            "Undecided",
        ),
        (
            |cluster| cluster.has_cluster_key = false,
            "ClusterKeyMissing",
        ),
    ];
    let reason = |facts: &PoolFacts| {
        let conditions = status::of(facts, &finish(facts), None).layered.conditions;
        let ready = conditions.into_iter().find(|found| found.kind == READY);

        ready.unwrap().reason
    };

    for (hold, said) in holds {
        let mut cluster = Cluster::running(1);
        let mut after = cluster.observe(Vec::new());

        hold(&mut cluster);
        let mut during = cluster.observe(Vec::new());

        let held = ImageState::default().holding(Some(during.inputs.clone()));
        during.image = Arc::new(held);
        after.image = Arc::clone(&during.image);

        assert_eq!(reason(&during), said);
        assert_eq!(reason(&after), "Publishing");
    }
}

#[test]
fn deleted_settings_are_put_back_by_a_controller_that_saw_them() {
    let mut cluster = Cluster::running(1);
    cluster.spec().secret_paths = vec!["/etc/key".into()];
    cluster.settle().layered = None;

    assert_eq!(cluster.settle().spec().secret_paths, ["/etc/key"]);
}

#[test]
fn settings_that_were_deleted_before_a_restart_are_asked_for_and_not_guessed() {
    let mut cluster = Cluster::running(1);
    cluster.layered = None;

    assert_holds(cluster.restart_controller().edit(20), "SettingsMissing");
    assert!(cluster.layered.is_none());
}

#[test]
fn a_missing_cluster_key_holds_the_pool() {
    let mut cluster = Cluster::running(1);
    cluster.has_cluster_key = false;

    assert_holds(cluster.edit(20), "ClusterKeyMissing");
}

#[test]
fn a_deleted_target_is_made_again_under_a_new_number_and_moves_no_node() {
    let mut cluster = Cluster::running(2);
    cluster.edit(20).settle().revisions.pop();
    cluster.restart_controller().settle();

    assert_eq!(cluster.history().target().unwrap().number(), 3);
    assert!(cluster.machines.iter().all(|machine| machine.boots == 2));
}

#[test]
fn a_deleted_target_that_cannot_be_made_again_does_not_send_nodes_back() {
    let mut cluster = Cluster::running(2);
    cluster.edit(20).settle().revisions.pop();
    cluster.newest = None;

    assert_holds(cluster.restart_controller(), "RevisionMissing");
}

#[test]
fn a_deleted_pinned_revision_does_not_send_nodes_back() {
    let mut cluster = Cluster::running(2);
    cluster.edit(20).settle().spec().pinned_revision = Some(2);
    cluster.settle().revisions.pop();

    assert_eq!(cluster.settle().images(), [20; 2]);
    assert!(
        cluster.fault().starts_with("RevisionMissing"),
        "{}",
        cluster.fault()
    );
}

#[test]
fn a_deleted_failure_is_remembered_by_its_node() {
    let mut cluster = Cluster::running(2);
    cluster.edit(29).settle().revisions.remove(1);
    let boots = |cluster: &Cluster| Vec::from_iter(cluster.machines.iter().map(|node| node.boots));
    let before = boots(&cluster);

    assert_eq!(boots(cluster.settle()), before);
    assert!(
        cluster.fault().starts_with("RolledBack"),
        "{}",
        cluster.fault()
    );
}

#[test]
fn a_restore_does_not_go_by_default_settings() {
    let mut cluster = Cluster::running(1);
    cluster.pool.labels_mut().clear();
    cluster
        .pool
        .annotations_mut()
        .insert(names::RESTORE.into(), String::new());
    cluster.layered = None;

    assert_holds(cluster.restart_controller(), "SettingsMissing");
}

#[test]
fn an_unreadable_object_holds_the_pool_and_is_named() {
    let spoilers: [fn(&mut PoolFacts, Option<String>); 3] = [
        |facts, problem| facts.objects.pool.problem = problem,
        |facts, problem| facts.objects.settings.as_mut().unwrap().problem = problem,
        |facts, problem| facts.objects.unreadable_revision = problem,
    ];

    for spoil in spoilers {
        let mut facts = Cluster::running(1).edit(20).observe(Vec::new());
        spoil(&mut facts, Some("spec.field".into()));

        let plan = finish(&facts);
        assert!(plan.is_on_hold);
        assert!(plan.fault.unwrap().message.contains("spec.field"));
    }
}

#[test]
fn a_revision_that_cannot_be_stored_is_a_fault_unless_the_cause_will_pass() {
    for (kind, reason) in [
        (ErrorKind::Refused, Some(FaultReason::RevisionNotRecorded)),
        (ErrorKind::Outage, None),
    ] {
        let mut cluster = Cluster::running(1);
        let Next::Step(step) = next(&cluster.edit(20).observe(Vec::new())) else {
            panic!("the edit makes no revision");
        };

        let facts = cluster.observe(vec![(step.kind(), Some(kind.error("too large")))]);
        let plan = finish(&facts);

        assert!(plan.is_on_hold);
        assert_eq!(plan.fault.map(|fault| fault.reason), reason);
    }
}

#[test]
fn a_hold_lets_a_reboot_finish_and_calls_off_a_drain() {
    let mut cluster = Cluster::running(2);
    cluster.pool.spec.max_unavailable = Some(IntOrString::Int(2));
    cluster.undrainable.insert("node-1".into());
    cluster
        .edit(20)
        .run_until(|cluster| cluster.machines[0].journal.attempt.is_some());

    cluster.has_cluster_key = false;

    assert_eq!(cluster.settle().images(), [20, 10]);
    assert!(cluster.cordoned().is_empty());
}

#[test]
fn a_pass_that_failed_never_reports_ready() {
    let mut cluster = Cluster::running(1);
    let facts = cluster.observe(vec![(
        StepKind::Finish,
        Some(ErrorKind::Refused.error("forbidden")),
    )]);

    let conditions = status::of(&facts, &finish(&facts), None).layered.conditions;

    assert!(condition::holding(&conditions, READY).is_none());
    assert_eq!(
        condition::holding(&conditions, IN_PROGRESS)
            .unwrap()
            .message,
        "forbidden"
    );
}

#[test]
fn no_node_is_cordoned_for_an_image_that_the_registry_has_lost() {
    let mut cluster = Cluster::running(2);
    cluster.pool.spec.paused = true;
    cluster.edit(20).settle();

    cluster.is_registry_wiped = true;
    cluster.pool.spec.paused = false;

    assert_holds(&mut cluster, "ImageMissing");
}

#[test]
fn an_image_that_was_made_for_the_mco_is_not_given_to_a_daemon() {
    let mut cluster = Cluster::running(1);
    cluster.revisions[0].spec.product.mode = Some(ImageMode::MachineConfig);
    cluster.newest = None;

    assert_holds(&mut cluster, "WrongMode");
}

#[test]
fn a_failed_revision_stays_failed_until_the_pool_is_resumed() {
    let mut cluster = Cluster::running(1);
    cluster.machines[0].fails_checks = true;
    cluster.edit(20).settle().machines[0].fails_checks = false;
    assert_holds(cluster.restart_controller(), "RolledBack");

    let layered = cluster.layered.as_mut().unwrap();
    layered
        .annotations_mut()
        .insert(names::RESUME.into(), "1".into());

    assert_eq!(cluster.settle().images(), [20]);
    assert_eq!(
        cluster.revisions.last().unwrap().spec.trigger,
        Trigger::Resume
    );
}

#[test]
fn a_pool_that_loses_its_label_lets_its_nodes_go_as_they_are() {
    let mut cluster = Cluster::running(2);
    cluster.pool.labels_mut().clear();

    assert_eq!(cluster.settle().images(), [10; 2]);
    assert!(!cluster.pool.has_finalizer());
    assert!(
        cluster
            .machines
            .iter()
            .all(|machine| !machine.view().is_marked())
    );
}

#[test]
fn a_restore_is_not_called_done_while_nobody_can_do_it() {
    let mut cluster = Cluster::running(1);
    cluster.pool.labels_mut().clear();
    cluster
        .pool
        .annotations_mut()
        .insert(names::RESTORE.into(), String::new());
    cluster.mco = Mco::Present {
        evidence: "its Lease exists".into(),
        release: Default::default(),
    };

    assert_holds(&mut cluster, "WaitingToRestore");
    assert!(cluster.pool.wants_restore());
}

/// As a restore leaves them: under a new UID, and with no status.
fn restore(cluster: &mut Cluster) {
    for revision in &mut cluster.revisions {
        if let Some(SaveStep::Save(patch)) = saved::next(revision) {
            let annotations = patch["metadata"]["annotations"].clone();
            revision.metadata.annotations = serde_json::from_value(annotations).unwrap();
        }
        assert_eq!(saved::next(revision), None);

        revision.status = None;
        assert!(matches!(saved::next(revision), Some(SaveStep::PutBack(_))));
    }

    cluster.pool.metadata.uid = Some("new".into());
    cluster.pool.status = None;
    cluster.layered.as_mut().unwrap().status = None;
    cluster.restart_controller();
}

#[test]
fn a_restored_history_still_bars_the_image_that_failed() {
    let mut cluster = Cluster::running(2);
    cluster.edit(29).settle();
    let boots = cluster.machines[0].boots;

    restore(&mut cluster);

    assert_holds(&mut cluster, "RolledBack");
    assert_eq!(cluster.machines[0].boots, boots);
}

#[test]
fn a_restored_pool_holds_until_its_history_and_its_inputs_are_back() {
    let mut cluster = Cluster::running(2);
    restore(cluster.edit(20).settle());

    let last = cluster.revisions.pop().unwrap();
    assert_holds(cluster.edit(30), "without PoolRevision worker-2");

    cluster.revisions.push(last);
    assert_holds(&mut cluster, "without the inputs that made revision 2");

    assert!(cluster.edit(20).settle().is_ready());
    assert_eq!(cluster.edit(30).settle().images(), [30; 2]);
}

#[test]
fn a_restored_pool_goes_on_without_them_when_it_is_told_to() {
    let mut cluster = Cluster::running(1);
    restore(&mut cluster);
    assert_holds(cluster.edit(20), "RestoreIncomplete");

    cluster.pool.annotations_mut().remove(names::CHECKPOINT);

    assert_eq!(cluster.settle().images(), [20]);
}

#[test]
fn a_pool_that_has_left_says_so_in_both_statuses() {
    let mut cluster = Cluster::running(2);
    cluster.pool.labels_mut().clear();
    let annotations = cluster.pool.annotations_mut();
    annotations.insert(names::RESTORE.into(), "true".into());

    cluster.run_until(|cluster| !cluster.pool.has_finalizer());

    let status = cluster.pool.status.as_ref().unwrap();
    assert_eq!(status.unavailable_machine_count, 0);
    assert_eq!(status.configuration, cluster.pool.spec.configuration);
    assert_eq!(status.configuration.name, "");
    assert_eq!(cluster.waits_for(), "");
}
