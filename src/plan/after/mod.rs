//! `spec.rollout.after`: whether an earlier pool has tried what this one is about to take.
//!
//! ```text
//! edit       what an image changes for this pool, and which part of that the earlier one shares
//! standing   how far the earlier pool has got with that part
//! queue      which image is the target, when edits come faster than they soak
//! ```
//!
//! The two pools have different images and numbers. They are compared by what their revisions were
//! made of, so it does not matter which of them finishes its image first.

mod edit;
pub mod queue;
pub mod standing;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use self::standing::{Judge, Standing};
use super::history::History;
use super::probe::answers::Asking;
use super::probe::{self, Occasion, Question, Reply};
use super::rollout::node::NodeView;
use crate::api::condition::holding;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool};
use crate::api::pool::{self, MachineConfigPool};
use crate::api::probe::Role;
use crate::api::revision::{EarlierTrial, Objected, PoolRevision};
use crate::api::span::Span;
use crate::api::wait::{MAKING_IMAGE, Wait};

/// How long the last look at the earlier pool's checks serves a pool that has yet to begin.
const RECHECK_LIFE: Span = Span::seconds(5 * 60);

/// What `after.pool` names.
#[derive(Clone)]
pub enum Earlier {
    /// It does not exist, is not layered, or cannot be read.
    Missing,
    /// The pools that lead back to one of themselves.
    Circle(Vec<String>),
    Found(EarlierPool),
}

#[derive(Clone)]
pub struct EarlierPool {
    pub pool: Arc<MachineConfigPool>,
    pub layered: Arc<LayeredPool>,
    pub history: History,
    pub nodes: Vec<Arc<NodeView>>,
    /// Whether its status was written from its inputs as they are now.
    pub is_status_current: bool,
}

/// What `after` makes of the target.
#[derive(Default)]
pub struct Clearance {
    pub wait: Option<Wait>,
    /// To keep in the target's status.
    pub trial: Option<EarlierTrial>,
}

/// `after_of` gives the pool that a pool comes after.
pub fn circle(pool: &str, after_of: impl Fn(&str) -> Option<String>) -> Option<Vec<String>> {
    let mut chain = vec![pool.to_owned()];

    loop {
        let next = after_of(chain.last()?)?;
        let is_repeated = chain.contains(&next);

        chain.push(next);
        if is_repeated {
            return Some(chain);
        }
    }
}

/// `has_begun` tells whether any node has set out for the target. From then on, only what speaks
/// against the edit itself stops the pool.
pub fn clearance(
    judge: &Judge<'_>,
    target: &PoolRevision,
    has_begun: bool,
    asking: &mut Asking,
) -> Clearance {
    let (standing, mut trial) = judge.of_target(target);
    let waits_for = |why: String| Wait::After {
        pool: judge.after.pool.clone(),
        why,
    };

    let wait = match standing {
        Standing::Blocked(why) | Standing::Rejected(why) => Some(waits_for(why)),
        _ if has_begun => None,
        Standing::Untried(why) | Standing::Trying(why) => Some(waits_for(why)),
        Standing::Soaking { why, until } => {
            asking.wake_by(until);
            Some(waits_for(why))
        }
        Standing::Soaked { at, drains } => {
            recheck(judge, at, drains, &mut trial, asking).map(waits_for)
        }
        Standing::Exempt => None,
    };

    Clearance { wait, trial }
}

impl EarlierPool {
    /// Why its history may lack an edit that has been made.
    pub fn why_behind(&self) -> Option<&'static str> {
        let status = self.layered.status.as_ref();
        let conditions = status.map_or(&[][..], |status| &status.conditions);

        let has_fault = [pool::RENDER_DEGRADED, pool::IMAGE_BUILD_DEGRADED]
            .iter()
            .any(|kind| holding(conditions, kind).is_some());
        if has_fault {
            return Some("it is degraded, and may not have taken in its edits");
        }

        self.is_making_image()
            .then_some("it is still making its image")
    }

    pub fn is_making_image(&self) -> bool {
        let status = self.layered.status.as_ref();
        let progress = status.and_then(|status| holding(&status.conditions, IN_PROGRESS));

        !self.is_status_current
            || progress.is_some_and(|progress| MAKING_IMAGE.contains(&progress.reason.as_str()))
    }

    /// What keeps it from vouching for any edit.
    fn obstacle(&self) -> Option<String> {
        let name = self.pool.name_any();

        if self.pool.spec.paused {
            return Some("it is paused".to_owned());
        }
        if let Some(pin) = self.layered.spec.pinned_revision {
            return Some(format!(
                "it is pinned to revision {pin}; run `laminate resume {name}`"
            ));
        }
        if self.nodes.iter().all(|node| node.hold.is_some()) {
            return Some("it has no node that could try an edit".to_owned());
        }

        None
    }
}

/// Asks the earlier pool's `prometheus` checks about its nodes. An objection begins the soak anew.
fn recheck(
    judge: &Judge<'_>,
    soaked_at: Timestamp,
    drains: bool,
    trial: &mut Option<EarlierTrial>,
    asking: &mut Asking,
) -> Option<String> {
    let Earlier::Found(earlier) = judge.earlier else {
        return None;
    };
    let occasion = Occasion {
        drains,
        is_going_back: false,
    };
    let not_before = soaked_at.max(RECHECK_LIFE.before(judge.now));
    let mut why = None;

    for check in occasion.rechecks(&earlier.layered.spec.rollout) {
        let title = probe::title(Role::Check, &check.probe);
        let nodes = earlier.nodes.iter();

        // One that is in its turn for a later edit is judged there.
        for node in nodes.filter(|node| node.hold.is_none() && !node.is_moving()) {
            let question = Question::of(&check.probe, &node.name);

            match question.and_then(|question| asking.once_since(question, not_before)) {
                Some(Reply::Quiet) => {}
                Some(Reply::Objects(objection)) => {
                    let message = format!("its {title} objected to {}", objection.subject);
                    let pause = judge.after.soak.max(check.quiet_for());

                    trial.as_mut()?.objected = Some(Objected {
                        message: message.clone(),
                        at: judge.now,
                        until: pause.max(Span::seconds(1)).after(judge.now),
                    });
                    return Some(message);
                }
                Some(Reply::Refused(silence) | Reply::Unavailable(silence)) => {
                    why = Some(format!("its {title} has no answer: {silence}"));
                }
                None => drop(why.get_or_insert_with(|| format!("its {title} is asked again"))),
            }
        }
    }

    why
}
