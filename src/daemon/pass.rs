//! One look at the Node and the host, and the next step towards what the controller asks.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::task::block_in_place;

use super::attempt::{self, Next};
use super::journal::{Journal, Open, Staged};
use super::{Daemon, Pause, adoption, health, staging, supplies};
use crate::api::node::{Exchange, Failure, FailureKind, Goal, Leave, Order, Prepared};
use crate::api::{describe, names};
use crate::host::backend::{Backend, Busy, Refused};
use crate::plan::disruption::Rules;

const MCO_STATE: &str = "/etc/machine-config-daemon/currentconfig";
/// After a slow boot or an API outage, a node still gets this long to turn Ready.
const LEAST_CHECK: Duration = Duration::from_secs(120);
const LEAST_UNWANTED_CHECK: Duration = Duration::from_secs(20);
const HEALTH_POLL: Duration = Duration::from_millis(500);

/// What one pass works from.
pub(super) struct Seen<'a> {
    pub node: &'a Node,
    pub exchange: &'a Exchange,
    pub order: &'a Order,
    pub backend: &'a dyn Backend,
}

impl Daemon {
    pub(super) async fn step(&mut self, seen: &Seen<'_>) -> Result<Pause> {
        self.findings.prepared = None;
        self.findings.activity = None;
        let journal = self.heed(seen)?;
        if journal.attempt.is_some() {
            return self.follow_attempt(seen).await;
        }
        if seen.order.leave == Some(Leave::Release) {
            if !self.findings.released {
                block_in_place(|| adoption::release(&mut Open::new(&self.host)?, seen.backend))?;
            }
            self.findings.released = true;
            return Ok(Pause::Idle);
        }
        self.findings.released = false;
        self.load_settings(seen.order).await?;
        let is_open = |goal: &Goal| {
            let has_arrived =
                journal.current_goal() == Some(goal) || (*goal == Goal::Original && journal.current.is_none());
            !has_arrived && journal.failure_of(goal).is_none()
        };
        let boot_id = self.host.boot_id()?;
        let staged = journal.staged.as_ref().filter(|staged| staged.boot_id == boot_id);
        let goal = seen.exchange.goal_to_stage().or(seen.exchange.desired_goal()).filter(is_open);
        match (goal, staged) {
            (Some(goal), Some(staged)) if staged.revision.goal == goal => self.offer(seen, &journal, staged).await,
            // It is cordoned for another goal, and is uncordoned once it has reported.
            (Some(goal), _) if seen.order.drained && seen.exchange.desired_goal().as_ref() != Some(&goal) => {
                Ok(Pause::Idle)
            }
            (Some(goal), _) => self.download(seen, goal).await,
            (None, _) => self.rest(seen, &journal).await,
        }
    }

    /// Acts on a new retry token, and clears a revision of blame that an API outage earned it.
    fn heed(&mut self, seen: &Seen<'_>) -> Result<Journal> {
        let journal = Journal::read(&self.host)?;
        let is_doubtful = journal.failures.iter().any(|setback| setback.doubtful_after.is_some());
        let is_taken_back = journal.is_released && seen.order.leave != Some(Leave::Release);
        if journal.retry == seen.order.retry && !is_doubtful && !is_taken_back {
            return Ok(journal);
        }
        let mut open = block_in_place(|| Open::new(&self.host))?;
        open.journal.is_released &= !is_taken_back;
        if open.journal.retry != seen.order.retry {
            (open.journal.retry, open.journal.interrupted) = (seen.order.retry.clone(), None);
            open.journal.failures.clear();
            self.backoff.reset();
        }
        for mut setback in std::mem::take(&mut open.journal.failures) {
            if setback.doubtful_after.take().is_some_and(|time| time < Timestamp::now()) {
                if attempt::count_interruption(&mut open, &setback.failure.goal) {
                    continue;
                }
                setback.failure.kind = FailureKind::Host;
            }
            open.journal.failures.push(setback);
        }
        open.save()?;
        Ok(open.journal)
    }

    async fn download(&mut self, seen: &Seen<'_>, goal: Goal) -> Result<Pause> {
        let asked = (goal.clone(), seen.order.secrets.clone(), seen.node.annotations().contains_key(names::ADOPT));
        if let Some(wait) = self.backoff.remaining(&asked) {
            self.findings.activity = self.waiting_for.clone();
            return Ok(Pause::For(wait));
        }
        tracing::info!("staging {goal}");
        self.is_settled = false;
        let Err(error) = self.stage(seen, &goal).await else {
            (self.findings.obstacle, self.waiting_for) = (None, None);
            self.backoff.reset();
            return Ok(Pause::None);
        };
        let message = describe(&error);
        tracing::warn!("staging {goal}: {message}");
        // An API outage or a busy tool is no fault of the node or the image.
        if error.is::<Busy>() || crate::cluster::is_outage(&error) {
            self.waiting_for = Some(message);
        } else {
            let kind = if error.is::<Refused>() { FailureKind::Refused } else { FailureKind::Pull };
            (self.findings.obstacle, self.waiting_for) = (Some(Failure { goal, kind, message }), None);
            self.metrics.failed_stagings.inc();
        }
        self.findings.activity = self.waiting_for.clone();
        Ok(Pause::For(self.backoff.fail(asked)))
    }

    async fn stage(&self, seen: &Seen<'_>, goal: &Goal) -> Result<()> {
        let is_mcos = Journal::read(&self.host)?.original.is_none() && self.host.root.find(MCO_STATE)?.is_some();
        anyhow::ensure!(
            !is_mcos || seen.node.annotations().contains_key(names::ADOPT),
            Refused(format!(
                "{MCO_STATE} shows that an MCO has managed this host; if none does now, run `kubectl annotate node {} {}=true`",
                self.name,
                names::ADOPT
            ))
        );
        let key = self.key.as_ref().context("the node has no key")?;
        let (access, secrets) = tokio::try_join!(
            supplies::access(&self.cluster, &self.host, goal),
            supplies::secrets(&self.cluster, seen.order, key)
        )?;
        block_in_place(|| staging::stage(&mut Open::new(&self.host)?, seen.backend, goal, &access, &secrets))
    }

    /// Says what the staged goal takes, and starts on it if the controller allows that much.
    async fn offer(&mut self, seen: &Seen<'_>, journal: &Journal, staged: &Staged) -> Result<Pause> {
        let rules = Rules::or_defaults(&self.settings.disruption);
        let verdict = block_in_place(|| staging::verdict(&self.host, journal, staged, &rules))?;
        let (goal, reason) = (staged.revision.goal.clone(), verdict.reason.clone());
        self.findings.prepared =
            Some(Prepared { goal, disruption: verdict.disruption, reason, settings: self.settings.fingerprint() });
        if seen.exchange.desired_goal().as_ref() != Some(&staged.revision.goal)
            || (verdict.disruption.needs_drain() && !seen.order.drained)
        {
            return self.watch_files(seen, journal).await;
        }
        let replaced = match &journal.current {
            Some(current) => self.host.differing(&current.files)?,
            None => Vec::new(),
        };
        let began = block_in_place(|| {
            let (mut open, status) = (Open::new(&self.host)?, seen.backend.status(&self.host)?);
            if status.staged != staged.deployment {
                // Someone else has staged or cleaned up since.
                open.journal.staged = None;
                return open.save().map(|()| false);
            }
            tracing::info!("applying {}: {:?}, as {}", staged.revision.goal, verdict.disruption, verdict.reason);
            attempt::begin(&mut open, &status, staged.clone(), verdict, &self.settings).map(|()| true)
        })?;
        if began && !replaced.is_empty() {
            self.event(
                seen.node,
                "LocalChangesReplaced",
                &format!("replacing local changes to {}", crate::api::some_of(&replaced, 10)),
            );
        }
        self.findings.drifted.clear();
        self.probation = health::Probation::default();
        self.connected = std::time::Instant::now();
        Ok(Pause::None)
    }

    async fn follow_attempt(&mut self, seen: &Seen<'_>) -> Result<Pause> {
        self.is_settled = false;
        let (next, journal) = block_in_place(|| {
            let mut open = Open::new(&self.host)?;
            anyhow::Ok((attempt::advance(&mut open, seen.backend)?, open.journal))
        })?;
        let attempt = match (next, journal.attempt) {
            (Next::Reboot, _) => {
                self.findings.activity = Some("rebooting".to_owned());
                return Ok(Pause::Reboot);
            }
            (Next::Check, Some(attempt)) => attempt,
            _ => return Ok(Pause::None),
        };
        let node = self.cluster.all::<Node>().get(&self.name).await.context("reading the Node")?;
        let fault = match block_in_place(|| health::fault(&self.host, &attempt, &node))? {
            None => self.probation.fault(&self.cluster, &self.host, &attempt, &self.name).await?,
            fault => fault,
        };
        // Once something else is asked for, an unhealthy node does not sit out its whole deadline.
        let is_unwanted = seen.exchange.goal_to_stage().is_some_and(|asked| asked != attempt.to.goal);
        let least = attempt.timeout.duration().min(if is_unwanted { LEAST_UNWANTED_CHECK } else { LEAST_CHECK });
        let is_late = (is_unwanted || Timestamp::now() > attempt.deadline) && self.connected.elapsed() > least;
        if let Some(fault) = fault.as_ref().filter(|fault| !fault.is_final && !is_late) {
            self.findings.activity = Some(format!("checking: {}", fault.message));
            return Ok(Pause::For(HEALTH_POLL));
        }
        block_in_place(|| {
            let mut open = Open::new(&self.host)?;
            match fault {
                // The guard has turned it round meanwhile.
                _ if open.journal.attempt.as_ref() != Some(&attempt) => Ok(()),
                Some(fault) => attempt::fail(&mut open, &fault.message, false),
                None => {
                    attempt::confirm(&mut open)?;
                    self.metrics.applied.inc();
                    self.mismatch = None;
                    // From here a clean reboot starts the image whose files the node now has.
                    self.is_settled = attempt.steps.is_none() || self.host.unlock_staged().is_ok();
                    Ok(())
                }
            }
        })?;
        Ok(Pause::None)
    }
}
