//! How far the earlier pool has got with an edit.
//!
//! An edit has soaked when the earlier pool finished a revision with it, has not undone it, and has
//! been well for `soak` since. Later edits there do not begin the soak anew, or steady edits would
//! keep the later pool waiting for ever.

use jiff::Timestamp;

use super::edit::{self, Edit};
use super::{Earlier, EarlierPool};
use crate::api::revision::{BuiltImage, EarlierTrial, Outcome, PoolRevision};
use crate::api::rollout::After;
use crate::plan::history::History;

pub struct Judge<'a> {
    pub after: &'a After,
    pub earlier: &'a Earlier,
    /// The later pool's.
    pub history: &'a History,
    /// What the later pool's inputs make, as far as that is known.
    pub newest: Option<&'a BuiltImage>,
    pub is_newest_current: bool,
    pub now: Timestamp,
}

/// Each text completes "waiting for pool staging: …".
#[derive(Debug, PartialEq)]
pub enum Standing {
    /// The earlier pool can vouch for nothing.
    Blocked(String),
    /// The edit failed there, or was undone.
    Rejected(String),
    /// It has not taken the edit in, and may never.
    Untried(String),
    /// It is rolling the edit out, or has finished and is not well.
    Trying(String),
    Soaking {
        why: String,
        until: Timestamp,
    },
    Soaked {
        at: Timestamp,
        /// Whether the edit drained the earlier pool's nodes.
        drains: bool,
    },
    /// Nothing that changes is the earlier pool's to try.
    Exempt,
}

impl Standing {
    pub fn is_clear(&self) -> bool {
        matches!(self, Self::Soaked { .. } | Self::Exempt)
    }

    /// Whether time alone can be expected to clear it.
    pub fn is_promising(&self) -> bool {
        self.is_clear() || matches!(self, Self::Trying(_) | Self::Soaking { .. })
    }
}

impl Judge<'_> {
    /// With what to remember of it.
    pub fn of_target(&self, target: &PoolRevision) -> (Standing, Option<EarlierTrial>) {
        let remembered = target.status_or_default().earlier;
        let remembered = remembered.filter(|trial| trial.pool == self.after.pool);

        self.judge(&target.spec.product, target.number(), remembered)
    }

    /// Of an image that would follow the target.
    pub fn of_image(&self, image: &BuiltImage) -> Standing {
        self.judge(image, u64::MAX, None).0
    }

    fn judge(
        &self,
        image: &BuiltImage,
        number: u64,
        remembered: Option<EarlierTrial>,
    ) -> (Standing, Option<EarlierTrial>) {
        let earlier = match self.earlier_pool() {
            Ok(earlier) => earlier,
            Err(why) => return (Standing::Blocked(why), remembered),
        };

        let ran = self.history.last_proven_before(number);
        let ran = ran.map(|revision| &revision.spec.product);
        let edit = edit::between(ran, image, self.newest.unwrap_or(image), &earlier.history);

        let trial = match find_trial(&edit, earlier, remembered.as_ref()) {
            Ok(trial) => trial,
            Err(standing) => return (standing, remembered),
        };
        let is_replaced = !earlier.history.target().is_some_and(|now| edit.is_in(now));
        let standing = match &trial {
            Some(trial) if is_replaced && self.had_trouble_since(trial, earlier) => {
                Standing::Untried("it had trouble after this edit, and has replaced it".to_owned())
            }
            Some(trial) => self.soak(trial, earlier),
            None => Standing::Exempt,
        };

        let is_own_behind = (!self.is_newest_current).then_some("this pool's inputs are changing");
        match earlier.why_behind().or(is_own_behind) {
            Some(why) if edit.rests_on_absence && standing.is_clear() => {
                (Standing::Untried(why.to_owned()), trial)
            }
            _ => (standing, trial),
        }
    }

    /// `Err` says why it can vouch for nothing.
    pub fn earlier_pool(&self) -> Result<&EarlierPool, String> {
        match self.earlier {
            Earlier::Missing => {
                Err("there is no such layered pool; correct spec.rollout.after.pool".to_owned())
            }
            Earlier::Circle(pools) => Err(format!(
                "the pools are in a circle, {}; remove one spec.rollout.after",
                pools.join(" after ")
            )),
            Earlier::Found(earlier) => earlier.obstacle().map_or(Ok(earlier), Err),
        }
    }

    /// The later edit may be the very cure, so being well with that says nothing for this one.
    fn had_trouble_since(&self, trial: &EarlierTrial, earlier: &EarlierPool) -> bool {
        let status = earlier.layered.status.as_ref();
        let well_since = status.and_then(|status| status.well_since);

        let of_target = self.history.target().map(PoolRevision::status_or_default);
        let objected = of_target.and_then(|status| status.earlier?.objected);

        well_since.is_none_or(|since| since > trial.passed_at)
            || objected.is_some_and(|objected| objected.at > trial.passed_at)
    }

    fn soak(&self, trial: &EarlierTrial, earlier: &EarlierPool) -> Standing {
        let revision = trial.revision;
        let status = earlier.layered.status.as_ref();
        let Some(well_since) = status.and_then(|status| status.well_since) else {
            return Standing::Trying("not all of its nodes are well".to_owned());
        };

        let until = self.after.soak.after(trial.passed_at.max(well_since));
        if let Some(objected) = trial.objected.as_ref().filter(|one| one.until > self.now) {
            return Standing::Soaking {
                why: format!(
                    "{}, so it soaks again until {:.0}",
                    objected.message, objected.until
                ),
                until: objected.until,
            };
        }
        if until > self.now {
            return Standing::Soaking {
                why: format!("its revision {revision} soaks until {until:.0}"),
                until,
            };
        }

        let objected_until = trial.objected.as_ref().map(|objected| objected.until);
        Standing::Soaked {
            at: objected_until.map_or(until, |objected_until| objected_until.max(until)),
            drains: trial.drains,
        }
    }
}

/// The earlier pool's revision that passed with the edit. `None` if there is nothing to try.
fn find_trial(
    edit: &Edit<'_>,
    earlier: &EarlierPool,
    remembered: Option<&EarlierTrial>,
) -> Result<Option<EarlierTrial>, Standing> {
    let undone = || Standing::Rejected("it has undone this edit".to_owned());
    if edit.is_empty() {
        return remembered.map_or(Ok(None), |_| Err(undone()));
    }

    let rolled_out = || earlier.history.newest_first().filter(|one| !one.spec.held);
    let is_against = |revision: &&PoolRevision| {
        let has_failed = revision.outcome() == Outcome::Failed && edit.is_in(revision);
        has_failed || edit.is_lacking_in(revision)
    };

    // Whatever came before the last word against the edit says nothing for it.
    let against = rolled_out()
        .find(is_against)
        .map_or(0, PoolRevision::number);
    let mut with_edit = rolled_out().filter(|one| one.number() > against && edit.is_in(one));

    // Retention may have collected that revision since.
    if let Some(trial) = remembered.filter(|trial| trial.revision > against) {
        return Ok(Some(trial.clone()));
    }
    if let Some(trial) = with_edit.clone().filter_map(trial_of).last() {
        return Ok(Some(trial));
    }

    if let Some(open) = with_edit.find(|one| one.outcome() == Outcome::RollingOut) {
        let number = open.number();
        return Err(Standing::Trying(format!(
            "it is rolling out its revision {number}"
        )));
    }

    let newest = earlier.history.latest_built();
    let last_with_edit = rolled_out().find(|one| edit.is_in(one));
    Err(match last_with_edit {
        Some(failed) if failed.outcome() == Outcome::Failed => Standing::Rejected(format!(
            "its revision {} failed with this edit; correct the config",
            failed.number()
        )),
        _ if remembered.is_some() => undone(),
        _ if newest.is_some_and(|newest| edit.is_in(newest)) => {
            Standing::Untried("none of its nodes has passed with this edit".to_owned())
        }
        _ => Standing::Untried(format!(
            "it has not taken in {}",
            edit.first_missing(newest)
        )),
    })
}

fn trial_of(revision: &PoolRevision) -> Option<EarlierTrial> {
    Some(EarlierTrial {
        pool: revision.spec.pool.clone(),
        revision: revision.number(),
        passed_at: revision.passed_at()?,
        drains: revision.spec.disruption.needs_drain(),
        objected: None,
    })
}
