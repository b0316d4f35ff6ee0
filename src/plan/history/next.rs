//! A history, the newest image and the steering → the entry to add, or the fault to report.

use jiff::Timestamp;

use super::entry::Entry;
use super::{History, Newest, Steering, cause};
use crate::api::fault::{Fault, FaultReason};
use crate::api::revision::{Outcome, PoolRevision, Trigger};
use crate::api::rollout::OnFailure;

impl Steering<'_> {
    /// `laminate resume` writes the time and its process ID. A value of a user's own is believed.
    fn was_resumed_since(&self, since: Timestamp) -> bool {
        let Some(token) = self.resume else {
            return false;
        };
        let time = token
            .rsplit_once('-')
            .map(|(time, _)| time.parse::<Timestamp>());

        !matches!(time, Some(Ok(time)) if time < since)
    }
}

impl History {
    /// The entry that the history lacks, if any. Add it and ask again.
    pub fn next(&self, newest: Option<Newest<'_>>, steering: Steering<'_>) -> Option<Entry> {
        let latest_image = self.latest_built().map(PoolRevision::identity);
        if let Some(newest) = newest
            && latest_image != Some(newest.product.identity())
        {
            return Some(self.entry_for(newest, steering.pin.is_some()));
        }

        if let Some(pin) = steering.pin {
            let cause = format!("rollback to revision {pin}");
            return self.move_to(self.find(pin)?, Trigger::Rollback, cause, steering);
        }

        if self.barring_failure(steering).is_none() {
            let built = self.latest_built()?;
            let cause = self.cause_of_return(built, steering);
            return self.move_to(built, Trigger::Resume, cause, steering);
        }

        self.automatic_rollback(steering)
    }

    /// What a person has to put right, once [`Self::next`] has nothing to add.
    pub fn fault(&self, pool: &str, steering: Steering<'_>) -> Option<Fault> {
        if let Some(Err(unknown)) = steering.pin.map(|pin| self.get(pool, pin)) {
            let message = format!("LayeredPool {pool}: spec.pinnedRevision: {unknown}");
            return Some(FaultReason::UnknownRevision.because(message));
        }

        let target = self.target()?;
        if target.outcome() == Outcome::Failed {
            return Some(FaultReason::Halted.because(failure(target, "The rollout is halted")));
        }
        if steering.pin.is_some() {
            return None;
        }

        let failed = self.barring_failure(steering)?;
        let back = target.spec.restores.unwrap_or(target.number());
        let then = format!("The pool went back to the image of revision {back}");

        Some(FaultReason::RolledBack.because(failure(failed, &then)))
    }

    /// The failed revision of the pool's present inputs, if the pool has gone back from it.
    pub fn rolled_back(&self, steering: Steering<'_>) -> Option<&PoolRevision> {
        let failed = self.barring_failure(steering)?;

        (self.target()?.identity() != failed.identity()).then_some(failed)
    }

    /// Changes whenever nodes should try again an image that failed on them: on a resume, and
    /// when the pool is sent to an image that it had given up on.
    pub fn retry_token(&self, steering: Steering<'_>) -> Option<String> {
        let failed_before = |revision: &&PoolRevision| {
            let mut failures = self.failures_of(revision.identity());
            !revision.spec.held && failures.any(|number| number < revision.number())
        };

        match self.newest_first().find(failed_before) {
            Some(second_try) => Some(format!(
                "{}#{}",
                steering.resume.unwrap_or_default(),
                second_try.number()
            )),
            None => steering.resume.map(str::to_owned),
        }
    }

    pub fn automatic_rollback(&self, steering: Steering<'_>) -> Option<Entry> {
        let failed = self.target()?;
        if failed.outcome() != Outcome::Failed || steering.on_failure != OnFailure::Rollback {
            return None;
        }

        // When the way back fails too, the fault is unlikely to be in the images.
        if failed.spec.trigger == Trigger::AutomaticRollback {
            return None;
        }

        let good = self.last_good()?;
        let cause = format!(
            "automatic rollback to revision {}: revision {} failed",
            good.number(),
            failed.number()
        );

        Some(Entry::move_to(good, Trigger::AutomaticRollback, cause))
    }

    /// The failed attempt at the latest built image, while it bars another.
    fn barring_failure(&self, steering: Steering<'_>) -> Option<&PoolRevision> {
        let attempt = self.latest_attempt()?;
        let bars = attempt.outcome() == Outcome::Failed && !may_retry(attempt, steering);

        bars.then_some(attempt)
    }

    /// `kubectl replace` drops a pin as `laminate resume` does, and people must be able to tell.
    fn cause_of_return(&self, built: &PoolRevision, steering: Steering<'_>) -> String {
        let number = built.number();
        let pinned = self
            .target()
            .filter(|target| target.spec.trigger == Trigger::Rollback || built.spec.held);

        match pinned {
            Some(pinned) if !steering.was_resumed_since(pinned.spec.created_at) => {
                format!("spec.pinnedRevision removed: back to revision {number}")
            }
            _ => format!("resumed with revision {number}"),
        }
    }

    fn entry_for(&self, newest: Newest<'_>, held: bool) -> Entry {
        let previous = self.latest_built().map(|built| &built.spec.product);
        let (trigger, cause) = cause::of(previous, newest);
        let first_with_image = self.with_image(newest.product.identity()).last();

        Entry {
            trigger,
            cause,
            restores: first_with_image.map(PoolRevision::number),
            held,
            product: newest.product.clone(),
        }
    }

    /// `None` if the pool is on that image already.
    fn move_to(
        &self,
        revision: &PoolRevision,
        trigger: Trigger,
        cause: String,
        steering: Steering<'_>,
    ) -> Option<Entry> {
        if let Some(target) = self.target()
            && target.identity() == revision.identity()
            && !may_retry(target, steering)
        {
            return None;
        }

        Some(Entry::move_to(revision, trigger, cause))
    }
}

fn failure(revision: &PoolRevision, then: &str) -> String {
    let why = revision.status_or_default().message;

    format!(
        "revision {} failed: {}. {then}; correct the config, or try again with `laminate resume \
         {}`",
        revision.number(),
        why.trim_end_matches('.'),
        revision.spec.pool
    )
}

/// Whether the revision failed, and the pool has been resumed since.
fn may_retry(revision: &PoolRevision, steering: Steering<'_>) -> bool {
    let status = revision.status_or_default();
    let is_resumed = steering.resume.is_some() && status.failed_under.as_deref() != steering.resume;

    status.outcome == Outcome::Failed && is_resumed
}
