//! One look at the Node and the host, and the next step towards what the controller asks.

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::task::block_in_place;

use super::journal::{Journal, LockedJournal};
use super::{DOWNLOAD_LIMIT, Daemon, Pause, adoption, attempt, credentials, staging};
use crate::api::node::{Failure, FailureKind, Goal, Leave, NodeAnnotations, Order};
use crate::api::{describe, names};
use crate::host::backend::{Backend, Busy, MissingPackages, Refused};

const MCO_STATE: &str = "/etc/machine-config-daemon/currentconfig";

/// What one pass works from.
pub(super) struct Seen<'a> {
    pub node: &'a Node,
    pub annotations: &'a NodeAnnotations,
    pub order: &'a Order,
    pub backend: &'a dyn Backend,
}

impl Daemon {
    pub(super) async fn step(&mut self, seen: &Seen<'_>) -> Result<Pause> {
        self.findings.prepared = None;
        self.findings.activity = None;
        if self.findings.released {
            return Ok(Pause::Idle);
        }

        let journal = self.heed(seen)?;
        if journal.attempt.is_some() {
            return self.follow_attempt(seen.annotations, seen.backend).await;
        }
        if seen.order.leave == Some(Leave::Release) {
            block_in_place(|| adoption::release(LockedJournal::new(&self.host)?, seen.backend))?;
            tracing::info!("released");
            // Its file may have gone with the journal.
            self.key = None;
            self.findings.released = true;
            return Ok(Pause::Idle);
        }

        self.load_settings(seen.order).await?;
        let is_open = |goal: &Goal| {
            let has_arrived = journal.current_goal() == Some(goal)
                || (*goal == Goal::Original && journal.current.is_none());
            !has_arrived && journal.failure_of(goal).is_none()
        };
        let boot_id = self.host.boot_id()?;
        let staged = journal
            .staged
            .as_ref()
            .filter(|staged| staged.boot_id == boot_id);
        let goal = seen
            .annotations
            .goal_to_stage()
            .or(seen.annotations.desired_goal())
            .filter(is_open);
        match (goal, staged) {
            (Some(goal), Some(staged)) if staged.revision.goal == goal => {
                self.offer(seen, &journal, staged).await
            }
            // It is cordoned for another goal, and is uncordoned once it has reported.
            (Some(goal), _)
                if seen.order.drained
                    && seen.annotations.desired_goal().as_ref() != Some(&goal) =>
            {
                Ok(Pause::Idle)
            }
            (Some(goal), _) => self.download(seen, goal).await,
            (None, _) => self.rest(seen, &journal).await,
        }
    }

    /// Acts on a new retry token, and clears a revision of blame that an API outage earned it.
    fn heed(&mut self, seen: &Seen<'_>) -> Result<Journal> {
        let journal = Journal::read(&self.host)?;
        let is_doubtful = journal
            .failures
            .iter()
            .any(|setback| setback.doubtful_after.is_some());
        let is_taken_back = journal.is_released && seen.order.leave != Some(Leave::Release);
        if journal.retry == seen.order.retry && !is_doubtful && !is_taken_back {
            return Ok(journal);
        }
        let mut open = block_in_place(|| LockedJournal::new(&self.host))?;
        open.journal.is_released &= !is_taken_back;
        if open.journal.retry != seen.order.retry {
            (open.journal.retry, open.journal.interrupted) = (seen.order.retry.clone(), None);
            open.journal.failures.clear();
            self.backoff.reset();
        }
        for mut setback in std::mem::take(&mut open.journal.failures) {
            if setback
                .doubtful_after
                .take()
                .is_some_and(|time| time < Timestamp::now())
            {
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
        let asked = (
            goal.clone(),
            seen.order.secrets.clone(),
            seen.node.annotations().contains_key(names::ADOPT),
        );
        if let Some(wait) = self.backoff.remaining(&asked) {
            self.findings.activity = self.waiting_for.clone();
            return Ok(Pause::For(wait));
        }
        tracing::info!("staging {goal}");
        self.heartbeat.next_within(DOWNLOAD_LIMIT);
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
            let missing = error.downcast_ref::<MissingPackages>();
            self.findings.missing_packages =
                missing.map(|missing| missing.0.clone()).unwrap_or_default();

            let is_refusal = error.is::<Refused>() || missing.is_some();
            let kind = if is_refusal {
                FailureKind::Refused
            } else {
                FailureKind::Pull
            };
            (self.findings.obstacle, self.waiting_for) = (
                Some(Failure {
                    goal,
                    kind,
                    message,
                }),
                None,
            );
            self.metrics.failed_stagings.inc();
        }
        self.findings.activity = self.waiting_for.clone();
        Ok(Pause::For(self.backoff.fail(asked)))
    }

    async fn stage(&self, seen: &Seen<'_>, goal: &Goal) -> Result<()> {
        let is_mcos = Journal::read(&self.host)?.original.is_none()
            && self.host.root.find(MCO_STATE)?.is_some();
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
            credentials::access(&self.cluster, &self.host, goal),
            credentials::secrets(&self.cluster, seen.order, key)
        )?;
        block_in_place(|| {
            staging::stage(
                &mut LockedJournal::new(&self.host)?,
                seen.backend,
                goal,
                &access,
                &secrets,
            )
        })
    }
}
