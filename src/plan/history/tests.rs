//! Histories as the controller would keep them, and what is decided from each.

use jiff::Timestamp;

use super::entry::Entry;
use super::*;
use crate::api::disruption::Disruption;
use crate::api::fault::FaultReason;
use crate::api::reference::ImageRef;
use crate::api::revision::{ImageMode, MCO_REBOOTS, RevisionSpec, RevisionStatus};

pub fn product(image: u64) -> BuiltImage {
    BuiltImage {
        rendered_config: format!("rendered-worker-{image}"),
        rendered_image: Some(ImageRef::numbered(1000 + image)),
        base: Some(ImageRef::numbered(0)),
        lower: Some(ImageRef::numbered(0)),
        ..BuiltImage::external(ImageRef::numbered(image))
    }
}

/// A pool whose history is kept as the controller keeps it. Revision N is made at second N.
pub struct Pool {
    pub history: History,
    newest: Option<BuiltImage>,
    pub steering: Steering<'static>,
}

impl Pool {
    /// A pool that has run each of these images in turn.
    pub fn that_ran(images: impl IntoIterator<Item = u64>) -> Self {
        let steering = Steering {
            pin: None,
            resume: None,
            on_failure: OnFailure::Rollback,
        };
        let mut pool = Self {
            history: History::default(),
            newest: None,
            steering,
        };
        for image in images {
            pool.build(image).finish(Outcome::Succeeded);
        }
        pool
    }

    pub fn build(&mut self, image: u64) -> &mut Self {
        self.newest = Some(product(image));
        self.settle()
    }

    pub fn pin(&mut self, pin: Option<u64>) -> &mut Self {
        self.steering.pin = pin;
        self.settle()
    }

    fn resume(&mut self, token: &'static str) -> &mut Self {
        self.steering.resume = Some(token);
        self.pin(None)
    }

    pub fn finish(&mut self, outcome: Outcome) -> &mut Self {
        let failed_under = self.steering.resume.map(str::to_owned);
        self.set_status(RevisionStatus {
            outcome,
            failed_under,
            ..Default::default()
        })
    }

    fn set_status(&mut self, status: RevisionStatus) -> &mut Self {
        let target = self
            .history
            .0
            .iter_mut()
            .rfind(|revision| !revision.spec.held)
            .unwrap();
        Arc::make_mut(target).status = Some(status);
        self.settle()
    }

    fn settle(&mut self) -> &mut Self {
        for _ in 0..3 {
            let newest = self.newest.as_ref().map(|product| Newest {
                product,
                retriggered: false,
            });
            let Some(entry) = self.history.next(newest, self.steering) else {
                return self;
            };
            let revision = self.history.last_number() + 1;
            let spec = RevisionSpec {
                pool: "worker".into(),
                revision,
                created_at: Timestamp::from_second(revision as i64).unwrap(),
                trigger: entry.trigger,
                cause: entry.cause,
                restores: entry.restores,
                summary: String::new(),
                disruption: Disruption::Live,
                disruption_reason: String::new(),
                held: entry.held,
                product: entry.product,
            };
            self.history.0.push(Arc::new(PoolRevision::new("", spec)));
        }
        panic!("the history keeps growing: {:#?}", self.history);
    }

    #[track_caller]
    fn assert_target(&self, revision: u64, image: u64, trigger: Trigger) {
        let target = self.history.target().unwrap();
        assert_eq!((target.number(), target.spec.trigger), (revision, trigger));
        assert_eq!(*target.image(), ImageRef::numbered(image));
    }

    fn fault(&self) -> Option<FaultReason> {
        let fault = self.history.fault("worker", self.steering)?;

        Some(fault.reason)
    }

    fn roll_back(&mut self) -> Option<u64> {
        let good = self
            .history
            .previous_good(self.history.target().unwrap())?
            .number();
        self.pin(Some(good)).finish(Outcome::Succeeded);
        Some(good)
    }
}

#[test]
fn a_return_to_an_earlier_image_is_a_new_entry() {
    let pool = Pool::that_ran([1, 2, 2, 1]);
    pool.assert_target(3, 1, Trigger::Config);
    assert_eq!(pool.history.target().unwrap().spec.restores, Some(1));
}

#[test]
fn broken_inputs_leave_the_target_alone() {
    let mut pool = Pool::that_ran([1]);
    pool.newest = None;
    pool.settle().assert_target(1, 1, Trigger::TakeOver);
}

#[test]
fn repeated_rollbacks_step_further_back_and_resume_returns() {
    let mut pool = Pool::that_ran([1, 2, 3]);
    assert_eq!(
        [pool.roll_back(), pool.roll_back(), pool.roll_back()],
        [Some(2), Some(1), None]
    );
    pool.assert_target(5, 1, Trigger::Rollback);
    pool.resume("a").assert_target(6, 3, Trigger::Resume);
}

#[test]
fn edits_while_pinned_are_held_until_the_pin_goes() {
    let mut pool = Pool::that_ran([1, 2]);
    pool.pin(Some(1))
        .build(3)
        .assert_target(3, 1, Trigger::Rollback);
    assert_eq!(
        pool.history.latest_built().unwrap().outcome(),
        Outcome::Held
    );
    pool.pin(None).assert_target(5, 3, Trigger::Resume);
}

#[test]
fn pinning_the_target_adds_nothing() {
    Pool::that_ran([1, 2])
        .pin(Some(2))
        .assert_target(2, 2, Trigger::Config);
}

#[test]
fn an_unknown_pin_holds_the_pool_and_says_so() {
    let mut pool = Pool::that_ran([1, 2]);
    pool.pin(Some(9))
        .build(3)
        .assert_target(2, 2, Trigger::Config);
    assert_eq!(pool.fault(), Some(FaultReason::UnknownRevision));
    pool.history.0.remove(0);
    assert!(
        pool.history
            .get("worker", 1)
            .unwrap_err()
            .to_string()
            .contains("collected")
    );
}

#[test]
fn a_failed_revision_is_left_until_it_is_resumed_or_replaced() {
    let mut pool = Pool::that_ran([1]);
    pool.build(2)
        .finish(Outcome::Failed)
        .finish(Outcome::Succeeded);
    pool.assert_target(3, 1, Trigger::AutomaticRollback);
    assert_eq!(
        (pool.fault(), pool.history.retry_token(pool.steering)),
        (Some(FaultReason::RolledBack), None)
    );

    pool.resume("a").assert_target(4, 2, Trigger::Resume);
    pool.finish(Outcome::Failed)
        .assert_target(5, 1, Trigger::AutomaticRollback);
    pool.build(3).assert_target(6, 3, Trigger::Config);
    assert_eq!(pool.fault(), None);
}

#[test]
fn editing_back_to_a_failed_image_lets_nodes_try_it() {
    let mut pool = Pool::that_ran([1]);
    pool.build(2)
        .finish(Outcome::Failed)
        .build(3)
        .finish(Outcome::Succeeded);
    let before = pool.history.retry_token(pool.steering);
    pool.build(2).assert_target(5, 2, Trigger::Config);
    assert_ne!(pool.history.retry_token(pool.steering), before);
}

#[test]
fn the_pool_halts_when_told_to_or_with_nowhere_to_go() {
    let mut told = Pool::that_ran([1]);
    told.steering.on_failure = OnFailure::Halt;
    told.build(2)
        .finish(Outcome::Failed)
        .assert_target(2, 2, Trigger::Config);
    assert_eq!(told.fault(), Some(FaultReason::Halted));
    told.resume("a").assert_target(3, 2, Trigger::Resume);

    let mut first = Pool::that_ran([]);
    assert_eq!(
        first.build(1).finish(Outcome::Failed).fault(),
        Some(FaultReason::Halted)
    );
}

#[test]
fn a_failed_way_back_does_not_walk_through_the_history() {
    let mut pool = Pool::that_ran([1, 2]);
    pool.build(3)
        .finish(Outcome::Failed)
        .finish(Outcome::Failed)
        .assert_target(4, 2, Trigger::AutomaticRollback);
    assert_eq!(pool.fault(), Some(FaultReason::Halted));
}

#[test]
fn a_revision_that_most_nodes_ran_is_good_though_it_never_finished() {
    let mut pool = Pool::that_ran([1]);
    pool.build(2).set_status(RevisionStatus {
        outcome: Outcome::Superseded,
        widespread: true,
        ..Default::default()
    });
    pool.build(3).finish(Outcome::Superseded);
    pool.build(4)
        .finish(Outcome::Failed)
        .assert_target(5, 2, Trigger::AutomaticRollback);
}

#[test]
fn an_image_that_has_failed_since_is_not_good() {
    let mut pool = Pool::that_ran([1, 2, 3]);
    pool.build(2)
        .finish(Outcome::Failed)
        .finish(Outcome::Succeeded);
    assert_eq!(pool.roll_back(), Some(1));
}

#[test]
fn no_rollback_leads_to_an_image_that_was_made_for_the_mco() {
    let mut pool = Pool::that_ran([1]);
    pool.newest = Some(BuiltImage {
        mode: Some(ImageMode::MachineConfig),
        ..product(2)
    });
    pool.settle().finish(Outcome::Succeeded);

    pool.build(3).finish(Outcome::Failed);

    pool.assert_target(4, 1, Trigger::AutomaticRollback);
}

#[test]
fn the_mode_of_a_revision_that_does_not_say_is_told_from_its_reason() {
    let mut revision = Pool::that_ran([1]).history.target().unwrap().clone();
    assert_eq!(revision.mode(), Some(ImageMode::DaemonSet));

    revision.spec.disruption_reason = MCO_REBOOTS.into();
    assert_eq!(revision.mode(), Some(ImageMode::MachineConfig));

    let moved = Entry::move_to(&revision, Trigger::Rollback, String::new());
    assert_eq!(moved.product.mode, Some(ImageMode::MachineConfig));
}

#[test]
fn a_pin_that_goes_without_a_resume_is_not_called_one() {
    let cause = |resume| {
        let mut pool = Pool::that_ran(1..=2);
        pool.pin(Some(1)).finish(Outcome::Succeeded);
        pool.steering.resume = resume;

        pool.pin(None).history.target().unwrap().spec.cause.clone()
    };

    let removed = "spec.pinnedRevision removed: back to revision 2";
    assert_eq!(cause(None), removed);
    assert_eq!(cause(Some("1970-01-01T00:00:01Z-7")), removed);
    assert_eq!(
        cause(Some("1970-01-01T00:00:09Z-7")),
        "resumed with revision 2"
    );
}
