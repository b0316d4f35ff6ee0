//! The step that stages a goal: it gets the logins and secrets, and fetches the config layer or has
//! the host's tool download the image.
//!
//! A failure changes nothing on the node, and is tried again after a back-off.

use anyhow::{Context, Result, bail};
use tokio::task::block_in_place;

use super::journal::LockedJournal;
use super::state::{DOWNLOAD_LIMIT, Daemon, DownloadTry, Observed, Pause};
use super::{credentials, staging};
use crate::api::describe;
use crate::api::node::Goal;
use crate::cluster::is_outage;
use crate::host::backend::{Busy, MissingPackages, Refused};
use crate::plan::daemon::staging::{Cause, MCO_STATE, StagingError, mco_refusal};

impl Daemon {
    pub(super) async fn download(&mut self, observed: &Observed<'_>, goal: Goal) -> Pause {
        tracing::info!("staging {goal}");
        self.heartbeat.next_within(DOWNLOAD_LIMIT);

        let attempt = observed.download_try(&goal);
        match self.stage(observed, &goal, &attempt).await {
            Ok(()) => {
                self.findings.obstacle = None;
                self.download_obstacle = None;
                self.download_backoff.reset();
                Pause::None
            }
            Err(error) => {
                self.note_failure(goal, classify(&error));
                Pause::For(self.download_backoff.fail(attempt))
            }
        }
    }

    async fn stage(
        &mut self,
        observed: &Observed<'_>,
        goal: &Goal,
        attempt: &DownloadTry,
    ) -> Result<()> {
        let has_mco_state = self.host.root.find(MCO_STATE)?.is_some();
        if let Some(why) = mco_refusal(
            &self.name,
            observed.journal,
            has_mco_state,
            attempt.may_adopt,
        ) {
            bail!(Refused(why));
        }

        let key = self.key.as_ref().context("the node has no key")?;
        let (access, mut secrets) = tokio::try_join!(
            credentials::access(&self.cluster, &self.host, goal),
            credentials::secrets(&self.cluster, attempt.grant.as_ref(), key)
        )?;
        if let Some(own) = &attempt.own_secrets {
            secrets.extend(key.open_own(own)?);
        }

        if let Goal::Image(image) = goal
            && observed.journal.managed().is_some()
            && self.needs_deployment.as_ref() != Some(goal)
        {
            match self.stage_layers(observed, image, &access, &secrets).await {
                Ok(()) => return Ok(()),
                Err(error) => tracing::info!("the host's tool stages it: {}", describe(&error)),
            }
        }

        // What that brings is about to be replaced, and is looked at again if this goal is dropped.
        let _ = self.join_restaging().await;
        self.restager.look_now();

        block_in_place(|| {
            let mut locked = LockedJournal::new(&self.host)?;
            staging::stage(&mut locked, observed.backend, goal, &access, &secrets)
        })
    }

    fn note_failure(&mut self, goal: Goal, error: StagingError) {
        tracing::warn!("staging {goal}: {}", error.message);

        let Some(failure) = error.failure(goal) else {
            self.findings.activity = Some(error.message.clone());
            self.download_obstacle = Some(error.message);
            return;
        };

        self.findings.obstacle = Some(failure);
        self.findings.missing_packages = match error.cause {
            Cause::MissingPackages(packages) => packages,
            _ => Vec::new(),
        };
        self.download_obstacle = None;
        self.metrics.failed_stagings.inc();
    }
}

fn classify(error: &anyhow::Error) -> StagingError {
    let cause = if error.is::<Busy>() || is_outage(error) {
        Cause::Passing
    } else if let Some(MissingPackages(packages)) = error.downcast_ref() {
        Cause::MissingPackages(packages.clone())
    } else if error.is::<Refused>() {
        Cause::Refused
    } else {
        Cause::Pull
    };

    StagingError {
        cause,
        message: describe(error),
    }
}
