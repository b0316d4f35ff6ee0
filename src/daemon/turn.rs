//! A node's turn: offering what is staged, beginning once the controller permits, and checking the result.
//!
//! `attempt` changes the host, and `plan::health` judges it. This joins both to the cluster.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use tokio::task::block_in_place;

use super::attempt::{self, Next, Terms};
use super::health::{self, HealthyUnits};
use super::journal::{Attempt, Journal, LockedJournal, Staged};
use super::pass::Seen;
use super::{Daemon, Pause, adoption, staging};
use crate::api::disruption::Disruption;
use crate::api::node::{BootFallback, Failure, FailureKind, Goal, NodeAnnotations, Prepared};
use crate::api::some_of;
use crate::host::backend::Backend;
use crate::host::boot_fallback::GREENBOOT_UNIT;
use crate::host::tree;
use crate::plan::disruption::{Rules, Verdict};
use crate::plan::health::{Fault, Severity, Watch};
use crate::plan::kubelet::KUBELET;

/// After a slow boot or an API outage, a node still gets this long to turn Ready.
const LEAST_CHECK: Duration = Duration::from_secs(120);
const LEAST_UNWANTED_CHECK: Duration = Duration::from_secs(20);
/// Nothing tells the daemon that room has been made.
const REFUSAL_POLL: Duration = Duration::from_secs(5);
const HEALTH_POLL: Duration = Duration::from_millis(500);

impl Daemon {
    /// Says what the staged goal takes, and starts on it if the controller allows that much.
    pub(super) async fn offer(
        &mut self,
        seen: &Seen<'_>,
        journal: &Journal,
        staged: &Staged,
    ) -> Result<Pause> {
        let goal = &staged.revision.goal;
        let mut units = block_in_place(|| {
            health::healthy_units(&self.host, &self.settings.healthy_units, staged)
        })?;

        // The original image never had the units that came with the pool's.
        if *goal == Goal::Original {
            units
                .names
                .retain(|unit| Some(unit.as_str()) == units.kubelet);
            units.unknown.clear();
        }

        let full = block_in_place(|| self.host.without_room(&staged.revision.wanted()))?;
        self.findings.missing_packages.clear();
        self.findings.obstacle = refusal(goal, &units, full.as_deref());
        if self.findings.obstacle.is_some() {
            return Ok(match self.watch_files(seen, journal).await? {
                Pause::Idle => Pause::For(REFUSAL_POLL),
                sooner => sooner,
            });
        }

        let rules = Rules::or_defaults(&self.settings.disruption);
        let verdict = block_in_place(|| staging::verdict(&self.host, journal, staged, &rules))?;
        self.findings.prepared = Some(Prepared {
            goal: goal.clone(),
            disruption: verdict.disruption,
            reason: verdict.reason.clone(),
            settings: self.settings_token.clone(),
        });

        let is_permitted = seen.annotations.desired_goal().as_ref() == Some(goal);
        let lacks_drain = verdict.disruption.needs_drain() && !seen.order.drained;
        if !is_permitted || lacks_drain {
            return self.watch_files(seen, journal).await;
        }

        let terms = self.terms(seen, staged, &verdict, units).await?;
        self.begin(seen, journal, staged, &verdict, terms)?;
        Ok(Pause::None)
    }

    pub(super) async fn follow_attempt(
        &mut self,
        exchange: &NodeAnnotations,
        backend: &dyn Backend,
    ) -> Result<Pause> {
        self.is_settled = false;
        let (next, journal) = block_in_place(|| {
            let mut open = LockedJournal::new(&self.host)?;
            anyhow::Ok((attempt::advance(&mut open, backend)?, open.journal))
        })?;

        let attempt = match (next, journal.attempt) {
            (Next::Reboot, _) => {
                self.findings.activity = Some("rebooting".to_owned());
                return Ok(Pause::Reboot);
            }
            (Next::Check, Some(attempt)) => attempt,
            _ => return Ok(Pause::None),
        };

        let observed = health::observe(
            &self.cluster,
            &self.host,
            &attempt,
            &self.name,
            self.started.elapsed(),
        )
        .await?;
        let fault = self.watch.judge(&attempt.check(), &observed);
        if let Some(fault) = fault
            .as_ref()
            .filter(|fault| self.may_wait(exchange, &attempt, fault))
        {
            self.findings.activity = Some(format!("checking: {}", fault.message));
            return Ok(Pause::For(HEALTH_POLL));
        }

        block_in_place(|| self.conclude(&attempt, fault))?;
        Ok(Pause::None)
    }

    async fn terms(
        &self,
        seen: &Seen<'_>,
        staged: &Staged,
        verdict: &Verdict,
        units: HealthyUnits,
    ) -> Result<Terms> {
        let changing = block_in_place(|| self.host.differing(&staged.revision.wanted()))?;
        let baseline =
            health::baseline(&self.cluster, seen.node, seen.order.trial, &changing).await?;
        let mut terms = Terms {
            steps: None,
            timeout: self.settings.node_timeout,
            healthy_units: units.names,
            baseline,
        };

        if verdict.disruption != Disruption::Reboot {
            let kubelet = units.kubelet.unwrap_or(KUBELET);
            terms.steps = Some(
                verdict
                    .steps
                    .iter()
                    .map(|step| step.clone().renamed(KUBELET, kubelet))
                    .collect(),
            );
        } else if self.keeps_greenboot(staged)? {
            terms.healthy_units.push(GREENBOOT_UNIT.to_owned());
        }

        Ok(terms)
    }

    fn keeps_greenboot(&self, staged: &Staged) -> Result<bool> {
        if self.findings.boot_fallback != Some(BootFallback::Greenboot) {
            return Ok(false);
        }
        let Some(next) = &staged.deployment else {
            return Ok(true);
        };

        tree::has_unit_file(&next.tree(&self.host)?, GREENBOOT_UNIT)
    }

    fn begin(
        &mut self,
        seen: &Seen<'_>,
        journal: &Journal,
        staged: &Staged,
        verdict: &Verdict,
        terms: Terms,
    ) -> Result<()> {
        let replaced = match &journal.current {
            Some(current) => self.host.differing(&current.files)?,
            None => Vec::new(),
        };

        let has_begun = block_in_place(|| {
            let mut open = LockedJournal::new(&self.host)?;
            let status = seen.backend.status(&self.host)?;
            if status.staged != staged.deployment {
                // Someone else has staged or cleaned up since.
                open.journal.staged = None;
                return open.save().map(|()| false);
            }

            // An earlier release may have staged this, and left its own guard.
            adoption::install_guard(&self.host)?;

            tracing::info!(
                "applying {}: {:?}, as {}",
                staged.revision.goal,
                verdict.disruption,
                verdict.reason
            );
            attempt::begin(&mut open, &status, staged.clone(), terms).map(|()| true)
        })?;

        if has_begun && !replaced.is_empty() {
            self.event(
                seen.node,
                "LocalChangesReplaced",
                &format!("replacing local changes to {}", some_of(&replaced, 10)),
            );
        }
        self.findings.drifted.clear();
        self.watch = Watch::default();
        self.connected = Instant::now();
        Ok(())
    }

    fn may_wait(&self, exchange: &NodeAnnotations, attempt: &Attempt, fault: &Fault) -> bool {
        // Once something else is asked for, an unhealthy node does not sit out its whole deadline.
        let is_unwanted = exchange
            .goal_to_stage()
            .is_some_and(|asked| asked != attempt.to.goal);
        let is_cut_short = is_unwanted && fault.severity == Severity::Unwell;

        let least = if is_cut_short {
            LEAST_UNWANTED_CHECK
        } else {
            LEAST_CHECK
        };
        let has_had_time = self.connected.elapsed() > least.min(attempt.timeout.duration());
        let is_late = has_had_time && (is_cut_short || Timestamp::now() > attempt.deadline);

        fault.severity != Severity::Final && !is_late
    }

    fn conclude(&mut self, attempt: &Attempt, fault: Option<Fault>) -> Result<()> {
        let mut open = LockedJournal::new(&self.host)?;
        if open.journal.attempt.as_ref() != Some(attempt) {
            // The guard has turned it round meanwhile.
            return Ok(());
        }

        if let Some(fault) = fault {
            return attempt::fail(
                &mut open,
                &health::explain(&self.host, attempt, &fault),
                false,
            );
        }

        attempt::confirm(&mut open)?;
        self.metrics.applied.inc();
        self.mismatch = None;
        // From here a clean reboot starts the image whose files the node now has.
        self.is_settled = attempt.steps.is_none() || self.host.unlock_staged().is_ok();
        Ok(())
    }
}

/// What could only fail, after a drain. The node goes on by itself once it is put right.
fn refusal(goal: &Goal, units: &HealthyUnits, full: Option<&str>) -> Option<Failure> {
    let message = if !units.unknown.is_empty() {
        format!(
            "spec.rollout.healthyUnits names {}, which neither this host nor the image has; correct the name",
            units.unknown.join(", ")
        )
    } else {
        format!(
            "the file system of {} is full; make room, and the node goes on by itself",
            full?
        )
    };

    Some(Failure {
        goal: goal.clone(),
        kind: FailureKind::Refused,
        message,
    })
}
