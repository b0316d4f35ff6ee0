//! One pass of the daemon: observe, ask `plan::daemon::next`, execute, and at the end report.
//!
//! The longer steps have files of their own: `download`, `turn`, `restage` and `idle`.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;
use tokio::task::block_in_place;

use super::journal::{self, LockedJournal};
use super::state::{Daemon, Observed, Pause};
use super::{adoption, credentials};
use crate::api::layered_pool::LayeredPool;
use crate::api::node::{Leave, NodeAnnotations, Order, VARIANT_VERSION};
use crate::api::reference::ImageRef;
use crate::api::{clip, describe};
use crate::cluster::sealing::GRANT_VERSION;
use crate::cluster::{is_outage, unless};
use crate::host::backend::Backend;
use crate::plan::daemon::journal::Journal;
use crate::plan::daemon::{self, NodeFacts, NodeStep, report};

/// Catches what a file watch can miss.
const RESCAN: Duration = Duration::from_secs(300);
/// For a step and the pause after it. Each of the host's commands has a limit of its own.
const STEP_LIMIT: Duration = Duration::from_secs(30 * 60);
/// How long to wait for a shutdown before asking for it again.
const REBOOT_PATIENCE: Duration = Duration::from_secs(300);
const ERROR_LIMIT: usize = 1000;

/// What a pass has done that it need not do again.
#[derive(Default)]
struct Done {
    report: bool,
    /// The settings that it has looked for.
    settings: Option<String>,
}

impl Daemon {
    /// Returns how long the next pass can wait.
    pub(super) async fn pass(&mut self, backend: Option<&dyn Backend>) -> Result<Duration> {
        let mut done = Done::default();

        loop {
            self.heartbeat.next_within(STEP_LIMIT);
            let node = self
                .cluster
                .all::<Node>()
                .get(&self.name)
                .await
                .context("reading the Node")?;
            self.probes.set_ready(true);

            let Some(backend) = backend else {
                return self.refuse_host(&node).await;
            };

            match self.step(&node, backend, &mut done).await {
                Ok(Pause::None) => {}
                outcome => return self.finish(&node, outcome).await,
            }
        }
    }

    async fn step(&mut self, node: &Node, backend: &dyn Backend, done: &mut Done) -> Result<Pause> {
        let annotations = NodeAnnotations::read(node.annotations());
        let journal = journal::read(&self.host)?;
        let observed = Observed {
            node,
            annotations: &annotations,
            journal: &journal,
            backend,
        };
        self.look_at_host(&annotations)?;

        let named = annotations.order.as_ref().map(|order| &order.settings);
        let step = daemon::next(&NodeFacts {
            annotations: &annotations,
            journal: &journal,
            boot_id: &self.host.boot_id()?,
            has_settings: named == Some(&self.settings_token) || named == done.settings.as_ref(),
            is_restage_due: self.restager.is_due(),
            has_released: self.findings.released,
            has_reported: done.report,
            download_wait: &|goal| {
                self.download_backoff
                    .remaining(&observed.download_try(goal))
            },
        });

        done.report = step == NodeStep::Report;
        if step == NodeStep::LoadSettings {
            done.settings = named.cloned();
        }

        self.findings.prepared = None;
        self.findings.activity = None;
        self.execute(&observed, step).await
    }

    async fn execute(&mut self, observed: &Observed<'_>, step: NodeStep<'_>) -> Result<Pause> {
        let order = || {
            observed
                .annotations
                .order
                .as_ref()
                .context("the Node has no order")
        };

        match step {
            NodeStep::Idle => Ok(Pause::Idle),
            NodeStep::AwaitUpgrade => {
                let activity = "the controller is newer than this daemon; run `laminate install` \
                    to upgrade it";
                self.findings.activity = Some(activity.to_owned());
                Ok(Pause::Idle)
            }
            NodeStep::Report => self
                .report(observed.node, observed.journal)
                .await
                .map(|()| Pause::None),
            NodeStep::TakeOrder => block_in_place(|| self.take_order(order()?)),
            NodeStep::LoadSettings => self.load_settings(order()?).await,
            NodeStep::AwaitRetry(wait) => {
                self.findings.activity.clone_from(&self.download_obstacle);
                Ok(Pause::For(wait))
            }
            NodeStep::Download(goal) => Ok(self.download(observed, goal).await),
            NodeStep::Offer(staged) => self.offer(observed, staged).await,
            NodeStep::FollowAttempt => self.follow_attempt(observed).await,
            NodeStep::Restage => Ok(self.restage(observed).await),
            NodeStep::WatchFiles => block_in_place(|| self.watch_files(observed)),
            NodeStep::Release => self.release(observed).await,
        }
    }

    /// Reports how the last step went, and then waits as it asks.
    async fn finish(&mut self, node: &Node, outcome: Result<Pause>) -> Result<Duration> {
        if let Err(error) = &outcome
            && !is_outage(error)
        {
            self.findings.activity = Some(clip(&describe(error), ERROR_LIMIT));
        }
        let reported = self.report(node, &journal::read(&self.host)?).await;

        match outcome? {
            // The reboot does not wait for the API server: it may be the way back to it.
            Pause::Reboot => {
                block_in_place(|| self.host.reboot())?;
                tokio::time::sleep(REBOOT_PATIENCE).await;
                Ok(Duration::ZERO)
            }
            Pause::For(wait) => reported.map(|()| wait),
            Pause::Idle | Pause::None => reported.map(|()| RESCAN),
        }
    }

    /// Finds what every report says of a host that laminate manages.
    fn look_at_host(&mut self, annotations: &NodeAnnotations) -> Result<()> {
        let Some(order) = &annotations.order else {
            return Ok(());
        };

        let span = tracing::Span::current();
        span.record("pool", &order.pool);
        span.record(
            "revision",
            annotations.stage_image.as_ref().map(ImageRef::short),
        );

        if order.leave == Some(Leave::Release) {
            return Ok(());
        }

        if self.key.is_none() {
            let key = credentials::node_key(&self.host)?;
            self.findings.public_key = key.public();
            self.findings.grant_version = Some(GRANT_VERSION);
            self.findings.variant_version = Some(VARIANT_VERSION);
            self.key = Some(key);
        }

        self.findings.boot_fallback = Some(self.host.boot_fallback()?);
        self.findings.released = false;
        Ok(())
    }

    fn take_order(&mut self, order: &Order) -> Result<Pause> {
        let mut locked = LockedJournal::new(&self.host)?;
        if locked.journal.retry != order.retry {
            self.download_backoff.reset();
        }

        locked.journal.take_order(order, Timestamp::now());
        locked.save().map(|()| Pause::None)
    }

    async fn load_settings(&mut self, order: &Order) -> Result<Pause> {
        let layered = unless(
            404,
            self.cluster.all::<LayeredPool>().get(&order.pool).await,
        );
        let layered = layered.with_context(|| format!("reading LayeredPool {}", order.pool))?;

        if let Some(settings) = daemon::settings_for(order, layered.as_ref()) {
            self.settings = settings;
            self.settings_token.clone_from(&order.settings);
        }
        Ok(Pause::None)
    }

    async fn release(&mut self, observed: &Observed<'_>) -> Result<Pause> {
        if observed.journal.managed().is_some() && !observed.journal.is_released {
            self.restage_to_the_end(observed).await?;
        }

        block_in_place(|| adoption::release(LockedJournal::new(&self.host)?, observed.backend))?;
        tracing::info!("released");

        // Its file may have gone with the journal.
        self.key = None;
        self.findings.released = true;
        Ok(Pause::Idle)
    }

    /// Nothing is written to such a host, so its journal takes up the order only for the report.
    async fn refuse_host(&mut self, node: &Node) -> Result<Duration> {
        let annotations = NodeAnnotations::read(node.annotations());
        self.findings.refuse_host(&annotations);

        let Some(order) = annotations.order else {
            return Ok(RESCAN);
        };
        let journal = Journal {
            retry: order.retry,
            ..journal::read(&self.host)?
        };

        self.report(node, &journal).await.map(|()| RESCAN)
    }

    async fn report(&self, node: &Node, journal: &Journal) -> Result<()> {
        let changes = report::changes(node.annotations(), journal, &self.findings);
        if changes.is_empty() {
            return Ok(());
        }

        let patch = Patch::Merge(json!({"metadata": {"annotations": changes}}));
        let patched = self
            .cluster
            .all::<Node>()
            .patch(&self.name, &PatchParams::default(), &patch)
            .await;

        patched.map(drop).context("writing the Node")
    }
}
