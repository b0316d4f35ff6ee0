//! The steps of a node's turn: offering what is staged, beginning, and checking the result.
//!
//! `plan::daemon::turn` decides, `attempt` changes the host, and `health` observes it.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use tokio::task::block_in_place;

use super::attempt::{self, Next};
use super::journal::LockedJournal;
use super::state::{Daemon, Observed, Pause};
use super::{guard_files, health, staging};
use crate::api::disruption::Disruption;
use crate::api::layered_pool::answer_to;
use crate::api::node::{BootFallback, Prepared};
use crate::api::{describe, some_of};
use crate::host::boot_fallback::GREENBOOT_UNIT;
use crate::host::tree;
use crate::plan::daemon::journal::{Attempt, Staged};
use crate::plan::daemon::turn::{self, CheckFacts, CheckOutcome, HealthyUnits, Terms};
use crate::plan::disruption::{Rules, Verdict};
use crate::plan::health::{Symptom, Watch};
use crate::plan::host::Deployment;

/// Nothing tells the daemon that room has been made.
const REFUSAL_POLL: Duration = Duration::from_secs(5);
/// The pass reports before it pauses.
const AFTER_ANSWER: Duration = Duration::from_millis(10);
const HEALTH_POLL: Duration = Duration::from_millis(500);

/// What the daemon makes of a staged goal.
enum Offer {
    /// It is not permitted, or cannot be taken.
    Stands(Pause),
    Begins(Verdict, HealthyUnits),
}

impl Daemon {
    pub(super) async fn offer(
        &mut self,
        observed: &Observed<'_>,
        staged: &Staged,
    ) -> Result<Pause> {
        let (verdict, units) = match block_in_place(|| self.prepare(observed, staged))? {
            Offer::Stands(pause) => return Ok(pause),
            Offer::Begins(verdict, units) => (verdict, units),
        };

        if turn::must_answer_first(observed.annotations, &staged.revision.goal, &verdict) {
            return Ok(Pause::For(AFTER_ANSWER));
        }

        // CRI-O would keep the registry settings that are lent to the host for a pull.
        if turn::reloads_crio(&verdict) && self.restager.is_at_work() {
            if let Err(error) = self.join_restaging().await {
                tracing::warn!("staging the current revision: {}", describe(&error));
            }
            return Ok(Pause::None);
        }

        let changing = block_in_place(|| self.host.differing(&staged.revision.wanted()))?;
        let is_trial = observed
            .annotations
            .order
            .as_ref()
            .is_some_and(|order| order.trial);
        let terms = Terms {
            boot_check: self.boot_check(staged, &verdict)?,
            verdict,
            units,
            timeout: self.settings.node_timeout,
            baseline: health::baseline(&self.cluster, observed.node, is_trial, &changing).await?,
        };

        block_in_place(|| self.begin(observed, staged, terms))?;
        Ok(Pause::None)
    }

    pub(super) async fn follow_attempt(&mut self, observed: &Observed<'_>) -> Result<Pause> {
        self.restager.look_now();
        let next = block_in_place(|| {
            attempt::advance(&mut LockedJournal::new(&self.host)?, observed.backend)
        })?;

        match next {
            Next::Rest => Ok(Pause::None),
            Next::Check(attempt) => self.check(observed, &attempt).await,
            Next::Reboot => {
                self.findings.activity = Some("rebooting".to_owned());
                Ok(Pause::Reboot)
            }
        }
    }

    /// Notes for the report what the goal takes, or why it is refused.
    fn prepare(&mut self, observed: &Observed<'_>, staged: &Staged) -> Result<Offer> {
        let goal = &staged.revision.goal;
        let units =
            health::healthy_units(&self.host, &self.settings.healthy_units, staged)?.for_goal(goal);
        let full = self.host.without_room(&staged.revision.wanted())?;

        self.findings.missing_packages.clear();
        self.findings.obstacle = turn::refusal(goal, &units, full.as_deref());
        if self.findings.obstacle.is_some() {
            return Ok(Offer::Stands(match self.watch_files(observed)? {
                Pause::Idle => Pause::For(REFUSAL_POLL),
                sooner => sooner,
            }));
        }

        let rules = Rules::or_defaults(&self.settings.disruption);
        let verdict = staging::verdict(&self.host, observed.journal, staged, &rules)?;
        if verdict.disruption == Disruption::Reboot && staged.revision.is_layer_only() {
            return self
                .stage_again(staged)
                .map(|()| Offer::Stands(Pause::None));
        }

        self.findings.prepared = Some(Prepared {
            goal: goal.clone(),
            disruption: verdict.disruption,
            reason: verdict.reason.clone(),
            settings: answer_to(&self.settings_token),
        });

        if !turn::may_begin(observed.annotations, goal, verdict.disruption) {
            return self.watch_files(observed).map(Offer::Stands);
        }
        Ok(Offer::Begins(verdict, units))
    }

    /// The next step has the host's tool stage this goal.
    fn stage_again(&mut self, staged: &Staged) -> Result<()> {
        self.needs_deployment = Some(staged.revision.goal.clone());

        let mut locked = LockedJournal::new(&self.host)?;
        locked.journal.staged = None;
        locked.save()
    }

    /// The booted deployment, unless someone has staged, layered or cleaned up since the staging.
    fn booted_if_as_staged(
        &self,
        observed: &Observed<'_>,
        staged: &Staged,
    ) -> Result<Option<Deployment>> {
        if staged.revision.is_layer_only() {
            return Ok(self.booted_for_layers(observed.backend));
        }

        let status = observed.backend.status(&self.host)?;
        Ok((status.staged == staged.deployment).then_some(status.booted))
    }

    /// greenboot's unit, if the host has it and the next image keeps it.
    fn boot_check(&self, staged: &Staged, verdict: &Verdict) -> Result<Option<&'static str>> {
        let has_greenboot = self.findings.boot_fallback == Some(BootFallback::Greenboot);
        if !has_greenboot || verdict.disruption != Disruption::Reboot {
            return Ok(None);
        }

        let is_kept = match &staged.deployment {
            Some(next) => tree::has_unit_file(&next.tree(&self.host)?, GREENBOOT_UNIT)?,
            None => true,
        };
        Ok(is_kept.then_some(GREENBOOT_UNIT))
    }

    fn begin(&mut self, observed: &Observed<'_>, staged: &Staged, terms: Terms) -> Result<()> {
        let replaced = match &observed.journal.current {
            Some(current) => self.host.differing(&current.files)?,
            None => Vec::new(),
        };

        let Some(booted) = self.booted_if_as_staged(observed, staged)? else {
            return self.stage_again(staged);
        };
        let mut locked = LockedJournal::new(&self.host)?;

        // An earlier revision's deployment must not boot beneath this one's files.
        if staged.revision.is_layer_only() {
            self.restager.look_now();
            self.host.lock_staged()?;
        }

        // An earlier release may have staged this, and left its own guard.
        guard_files::install(&self.host)?;

        let Verdict {
            disruption, reason, ..
        } = &terms.verdict;
        tracing::info!(
            "applying {}: {disruption:?}, as {reason}",
            staged.revision.goal
        );
        attempt::begin(&mut locked, booted, staged, terms)?;

        if !replaced.is_empty() {
            let message = format!("replacing local changes to {}", some_of(&replaced, 10));
            self.warn(observed.node, "LocalChangesReplaced", message);
        }

        self.findings.drifted.clear();
        self.watch = Watch::default();
        self.connected = Instant::now();
        Ok(())
    }

    async fn check(&mut self, observed: &Observed<'_>, attempt: &Attempt) -> Result<Pause> {
        let seen = health::observe(
            &self.cluster,
            &self.host,
            attempt,
            &self.name,
            self.started.elapsed(),
        )
        .await?;
        let facts = CheckFacts {
            attempt,
            annotations: observed.annotations,
            connected_for: self.connected.elapsed(),
            now: Timestamp::now(),
        };

        match turn::check(&facts, self.watch.judge(&attempt.check(), &seen)) {
            CheckOutcome::Passed => block_in_place(|| self.conclude(attempt, None)),
            CheckOutcome::Failed(symptom) => {
                block_in_place(|| self.conclude(attempt, Some(symptom)))
            }
            CheckOutcome::Waiting(symptom) => {
                self.findings.activity = Some(format!("checking: {}", symptom.message));
                Ok(Pause::For(HEALTH_POLL))
            }
        }
    }

    fn conclude(&mut self, attempt: &Attempt, symptom: Option<Symptom>) -> Result<Pause> {
        let mut locked = LockedJournal::new(&self.host)?;
        if locked.journal.attempt.as_ref() != Some(attempt) {
            // The guard has turned it round meanwhile.
            return Ok(Pause::None);
        }

        if let Some(symptom) = symptom {
            locked
                .journal
                .fail_check(&health::explain(&self.host, attempt, &symptom), None);
            return locked.save().map(|()| Pause::None);
        }

        tracing::info!("{} has passed its check", attempt.to.goal);
        locked.journal.confirm();
        locked.save()?;
        locked.sweep()?;

        self.metrics.applied.inc();
        self.mismatch = None;

        if attempt.to.is_layer_only() {
            self.restager.look_after_burst();
        } else if attempt.steps.is_none() || self.host.unlock_staged().is_ok() {
            // From here a clean reboot starts the image whose files the node now has.
            self.restager.rest();
            self.findings.restaging_error = None;
        }
        Ok(Pause::None)
    }
}
