//! Making the current revision the one that boots next, in the background.
//!
//! A live change leaves the host's deployment behind its files. The host's tool catches up once the
//! edits pause, while the daemon goes on taking live changes. What the tool stages is locked, and is
//! unlocked only if the node still runs that revision.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::sync::{Notify, oneshot};
use tokio::task::block_in_place;

use super::journal::{self, LockedJournal};
use super::state::{DOWNLOAD_LIMIT, Daemon, Observed, Pause};
use super::{credentials, examine, guard_files};
use crate::api::describe;
use crate::api::node::Goal;
use crate::api::reference::ImageRef;
use crate::cluster::backoff::Backoff;
use crate::host::Host;
use crate::host::backend::{self, Backend, Busy, Deployment, Source, Stage, Status};
use crate::host::tree::record_in;
use crate::plan::daemon::journal::Revision;
use crate::plan::daemon::staging::{self, Restaging};
use crate::registry::access::Access;

/// Live changes that follow each other within this time share one deployment.
const BURST: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_secs(4);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

/// When to look at the host's deployments next, and the staging that is under way.
pub struct Restager {
    /// `None` while the host is known to be in step.
    due: Option<Instant>,
    work: Option<Work>,
    backoff: Backoff<()>,
    wake: Arc<Notify>,
}

struct Work {
    image: ImageRef,
    status_before: Status,
    /// The deployment that has the image.
    outcome: oneshot::Receiver<Result<Deployment>>,
}

impl Restager {
    pub fn new(wake: Arc<Notify>) -> Self {
        Self {
            due: Some(Instant::now()),
            work: None,
            backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
            wake,
        }
    }

    pub fn is_due(&self) -> bool {
        match &self.work {
            Some(work) => !work.outcome.is_empty(),
            None => self.due.is_some_and(|due| due <= Instant::now()),
        }
    }

    pub fn is_at_work(&self) -> bool {
        self.work.is_some()
    }

    pub fn status_before_work(&self) -> Option<&Status> {
        self.work.as_ref().map(|work| &work.status_before)
    }

    pub fn look_now(&mut self) {
        self.due = Some(Instant::now());
    }

    pub fn look_after_burst(&mut self) {
        self.look_in(BURST);
    }

    /// Another edit has come, so the burst goes on.
    pub fn postpone(&mut self) {
        if self.due.is_some() {
            self.look_after_burst();
        }
    }

    pub fn rest(&mut self) {
        self.due = None;
        self.backoff.reset();
    }

    fn look_in(&mut self, wait: Duration) {
        let due = Instant::now() + wait;
        self.due = Some(due);

        let wake = Arc::clone(&self.wake);
        tokio::spawn(async move {
            tokio::time::sleep_until(due.into()).await;
            wake.notify_one();
        });
    }

    fn start(&mut self, host: Host, image: ImageRef, status_before: Status, access: Access) {
        let (sender, outcome) = oneshot::channel();
        let wake = Arc::clone(&self.wake);
        let source = Source::Image(image.clone());

        tokio::spawn(async move {
            let staged = tokio::task::spawn_blocking(move || stage(&host, &source, &access)).await;

            let _ = sender.send(staged.unwrap_or_else(|error| Err(error.into())));
            wake.notify_one();
        });

        self.work = Some(Work {
            image,
            status_before,
            outcome,
        });
    }
}

impl Daemon {
    /// The files are right without it, so a failure is only a warning, and is tried again.
    pub(super) async fn restage(&mut self, observed: &Observed<'_>) -> Pause {
        if let Err(error) = self.advance_restaging(observed.backend).await {
            let warning = format!(
                "its files are current, but its tool has not staged that image: {}",
                describe(&error)
            );
            tracing::warn!("{warning}");
            self.findings.restaging_error = Some(warning);

            let wait = self.restager.backoff.fail(());
            self.restager.look_in(wait);
        }

        Pause::None
    }

    /// For a node that is let go: nothing would bring its deployment up to date afterwards. So it
    /// stays while its host has never had the image that it runs.
    pub(super) async fn restage_to_the_end(&mut self, observed: &Observed<'_>) -> Result<()> {
        self.restager.look_now();
        self.restage(observed).await;

        if self.restager.is_at_work() {
            self.restage(observed).await;
        }

        let current = journal::read(&self.host)?.current;
        match &self.findings.restaging_error {
            Some(error) if current.is_some_and(|current| current.is_layer_only()) => {
                bail!("it cannot leave yet: {error}")
            }
            _ => Ok(()),
        }
    }

    /// Waits for the staging that is under way, and notes its commit if the node still runs that
    /// image. The host's tool is free afterwards, whatever this returns.
    pub(super) async fn join_restaging(&mut self) -> Result<()> {
        let Some(work) = self.restager.work.take() else {
            return Ok(());
        };
        self.heartbeat.next_within(DOWNLOAD_LIMIT);
        let outcome = work.outcome.await?;

        block_in_place(|| {
            let mut locked = LockedJournal::new(&self.host)?;
            let current = locked.journal.current.as_mut();
            let goal = Goal::Image(work.image);
            let Some(current) = current.filter(|current| current.goal == goal) else {
                return Ok(());
            };

            let deployment = outcome?;
            let record = record_in(&deployment.tree(&self.host)?)?;
            ensure!(record == current.record, "someone has staged another");

            current.checksum = deployment.checksum;
            self.restager.look_now();
            locked.save()
        })
    }

    async fn advance_restaging(&mut self, backend: &dyn Backend) -> Result<()> {
        self.join_restaging().await?;
        if !self.restager.is_due() {
            return Ok(());
        }

        let current = journal::read(&self.host)?.current;
        let status = block_in_place(|| backend.status(&self.host))?;
        let restaging =
            block_in_place(|| self.settle_deployments(backend, &status, current.as_ref()))?;

        match (restaging, current.map(|current| current.goal)) {
            (Restaging::Stage, Some(Goal::Image(image))) => {
                let access =
                    credentials::access(&self.cluster, &self.host, &Goal::Original).await?;

                tracing::info!("staging {image} for the next boot");
                let host = self.host.try_clone()?;
                self.restager.start(host, image, status, access);
            }
            _ => {
                self.restager.rest();
                self.findings.restaging_error = None;
            }
        }
        Ok(())
    }

    /// Does all that is quick, and returns what it found to be needed. A host that someone has
    /// moved to another image is reported, and not moved back.
    fn settle_deployments(
        &mut self,
        backend: &dyn Backend,
        status: &Status,
        current: Option<&Revision>,
    ) -> Result<Restaging> {
        let host = &self.host;
        let mut locked = LockedJournal::new(host)?;

        if let Some(current) = current {
            self.mismatch = examine::mismatch(host, &status.booted, current)?;
            if self.mismatch.is_some() {
                return Ok(Restaging::Nothing);
            }
            guard_files::install(host)?;
        }

        locked.journal.forget_staged_deployment();
        locked.save()?;

        let restaging = staging::restaging(status, current);
        match restaging {
            Restaging::Nothing => {}
            Restaging::Discard => backend.discard(host)?,
            Restaging::Unlock => host.unlock_staged()?,
            Restaging::Stage => ensure!(!status.is_busy, Busy(backend.name())),
        }

        if !status.is_busy {
            host.remove_idle_lock()?;
        }
        Ok(restaging)
    }
}

fn stage(host: &Host, source: &Source, access: &Access) -> Result<Deployment> {
    let backend = backend::detect(host).context("the host's tool has gone")?;
    backend.stage(host, &Stage { source, access })?;

    let status = backend.status(host)?;
    Ok(status.staged.unwrap_or(status.booted))
}
