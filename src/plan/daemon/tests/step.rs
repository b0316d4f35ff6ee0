//! Which step the daemon takes next, and with which settings.

use std::time::Duration;

use super::{BOOT, attempt_in, failed_on_image_2, on_image_1, original, second, staged, told};
use crate::api::disruption::Disruption;
use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::node::{NodeAnnotations, Order, Report};
use crate::plan::daemon::journal::{Journal, Phase};
use crate::plan::daemon::{NodeFacts, NodeStep, next, settings_for};
use crate::plan::simulation::goal;

fn facts<'a, 'j>(annotations: &'a NodeAnnotations, journal: &'j Journal) -> NodeFacts<'a, 'j> {
    NodeFacts {
        annotations,
        journal,
        boot_id: BOOT,
        has_settings: true,
        is_restage_due: false,
        has_released: false,
        has_reported: true,
        download_wait: &|_| None,
    }
}

#[test]
fn without_a_readable_order_nothing_is_begun_and_an_attempt_is_seen_through() {
    let absent = NodeAnnotations {
        order: None,
        ..told(2, 2, true)
    };
    let unreadable = NodeAnnotations {
        is_order_unreadable: true,
        ..absent.clone()
    };
    let at_rest = on_image_1(None);
    let busy = on_image_1(Some(attempt_in(Phase::Checking, Disruption::Live)));

    assert_eq!(next(&facts(&absent, &at_rest)), NodeStep::Idle);
    assert_eq!(next(&facts(&unreadable, &at_rest)), NodeStep::AwaitUpgrade);
    assert_eq!(next(&facts(&absent, &busy)), NodeStep::FollowAttempt);
    assert_eq!(next(&facts(&unreadable, &busy)), NodeStep::FollowAttempt);
}

#[test]
fn only_what_was_staged_in_this_boot_is_offered() {
    let annotations = told(2, 1, false);

    for (image, boot, is_offered) in [(2, BOOT, true), (2, "earlier", false), (3, BOOT, false)] {
        let staged = staged(&goal(image), boot);
        let journal = Journal {
            staged: Some(staged.clone()),
            ..on_image_1(None)
        };
        let expected = if is_offered {
            NodeStep::Offer(&staged)
        } else {
            NodeStep::Download(goal(2))
        };

        assert_eq!(next(&facts(&annotations, &journal)), expected);
    }
}

#[test]
fn a_download_waits_for_the_settings_the_back_off_and_an_overdue_report() {
    let (annotations, journal) = (told(2, 1, false), on_image_1(None));
    let usual = || facts(&annotations, &journal);
    let pause = Duration::from_secs(7);

    assert_eq!(
        next(&NodeFacts {
            has_settings: false,
            ..usual()
        }),
        NodeStep::LoadSettings
    );
    assert_eq!(
        next(&NodeFacts {
            has_reported: false,
            ..usual()
        }),
        NodeStep::Report
    );
    assert_eq!(
        next(&NodeFacts {
            download_wait: &|_| Some(pause),
            ..usual()
        }),
        NodeStep::AwaitRetry(pause)
    );
}

#[test]
fn a_node_says_that_it_is_back_before_it_stages_its_revision_again() {
    let mut annotations = told(1, 1, false);
    annotations.report = Some(Report {
        at_rest_for: Some(goal(2)),
        ..Report::default()
    });

    let mut journal = on_image_1(None);
    journal.original = Some(original());

    let step = |has_reported| {
        next(&NodeFacts {
            is_restage_due: true,
            has_reported,
            ..facts(&annotations, &journal)
        })
    };

    assert_eq!(
        [step(false), step(true)],
        [NodeStep::Report, NodeStep::Restage]
    );
}

#[test]
fn restaging_spares_a_later_deployment_and_waits_for_a_turn_to_end() {
    for (is_layer_only, desired, is_restaged) in
        [(true, 1, true), (true, 2, false), (false, 1, false)]
    {
        let mut later = staged(&goal(2), BOOT);
        if is_layer_only {
            later.revision.checksum.clear();
        }
        let journal = Journal {
            staged: Some(later),
            ..on_image_1(None)
        };

        let step = next(&NodeFacts {
            is_restage_due: true,
            ..facts(&told(2, desired, false), &journal)
        });

        assert_eq!(step == NodeStep::Restage, is_restaged, "{step:?}");
    }
}

#[test]
fn a_later_goal_that_cannot_be_downloaded_does_not_keep_the_host_behind() {
    let mut journal = on_image_1(None);
    journal.current.as_mut().unwrap().checksum.clear();

    let step = next(&NodeFacts {
        is_restage_due: true,
        download_wait: &|_| Some(Duration::from_secs(4)),
        ..facts(&told(2, 1, false), &journal)
    });

    assert_eq!(step, NodeStep::Restage);
}

#[test]
fn a_node_that_is_drained_for_another_goal_downloads_nothing() {
    assert_eq!(
        next(&facts(&told(3, 2, true), &on_image_1(None))),
        NodeStep::Idle
    );
}

#[test]
fn a_failed_goal_is_tried_again_only_with_a_new_token() {
    let mut journal = failed_on_image_2(None);
    let mut annotations = told(2, 1, false);
    assert_eq!(next(&facts(&annotations, &journal)), NodeStep::WatchFiles);

    annotations.order.as_mut().unwrap().retry = Some("again".into());
    assert_eq!(next(&facts(&annotations, &journal)), NodeStep::TakeOrder);

    journal.take_order(annotations.order.as_ref().unwrap(), second(1));
    assert_eq!(
        next(&facts(&annotations, &journal)),
        NodeStep::Download(goal(2))
    );
}

#[test]
fn missing_settings_are_the_defaults_only_if_the_order_says_so() {
    let order = |settings: String| Order {
        settings,
        ..Order::default()
    };
    let defaults = LayeredPoolSpec::default().node_settings().fingerprint();

    assert!(settings_for(&order(defaults), None).is_some());
    assert!(settings_for(&order("other".into()), None).is_none());
}
