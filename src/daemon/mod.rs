//! The role that runs on each node: it stages, applies, checks and reports.

mod adoption;
mod api_server;
mod attempt;
mod built;
mod credentials;
mod drift;
mod examine;
pub mod guard;
mod health;
mod journal;
mod metrics;
mod pass;
mod refusals;
mod report;
mod rest;
mod staging;
mod turn;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Resource, ResourceExt};
use serde_json::json;
use tokio::sync::Notify;
use tracing::Instrument;
use tracing::field::Empty;

use self::journal::Journal;
use self::metrics::Metrics;
use self::pass::Seen;
use self::report::Findings;
use crate::api::describe;
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec, NodeSettings};
use crate::api::node::{Failure, FailureKind, Goal, Grant, Leave, NodeAnnotations, Order};
use crate::api::reference::ImageRef;
use crate::cluster::backoff::Backoff;
use crate::cluster::events::Events;
use crate::cluster::sealing::NodeKey;
use crate::cluster::server::{Heartbeat, Probes};
use crate::cluster::{Cluster, ClusterArgs, WATCH_SECONDS, is_outage, unless};
use crate::host::Host;
use crate::host::backend::{self, Backend};
use crate::host::command::DOWNLOAD_TIMEOUT;
use crate::plan::health::Watch;

/// Catches what a file watch can miss.
const RESCAN: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Short, since a node that waits to be checked has a deadline.
const LONGEST_RETRY: Duration = Duration::from_secs(15);
/// For a step and the pause after it. Each of the host's commands has a limit of its own.
const STEP_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For a step that may download an image twice.
const DOWNLOAD_LIMIT: Duration = DOWNLOAD_TIMEOUT.saturating_mul(3);
/// How long to wait for a shutdown before asking for it again.
const REBOOT_PATIENCE: Duration = Duration::from_secs(300);

/// What follows a step.
enum Pause {
    None,
    For(Duration),
    Idle,
    Reboot,
}

struct Daemon {
    cluster: Cluster,
    host: Host,
    name: String,
    key: Option<NodeKey>,
    events: Events,
    metrics: Metrics,
    watcher: drift::Watcher,
    /// Of the attempt under way.
    watch: Watch,
    started: Instant,
    probes: Probes,
    settings: NodeSettings,
    /// The order's name for those. It is echoed, so that two releases need not agree on how it is made.
    settings_token: String,
    heartbeat: Arc<Heartbeat>,
    findings: Findings,
    /// Of staging, by all that could make another try go differently.
    backoff: Backoff<(Goal, Option<Grant>, bool)>,
    waiting_for: Option<String>,
    /// Whether what boots next is known to be the current revision.
    is_settled: bool,
    mismatch: Option<String>,
    repaired: Option<Instant>,
    /// Since when the API server has answered, within this attempt.
    connected: Instant,
}

/// Runs until the future is dropped.
pub async fn run(cluster: &ClusterArgs, host: Host, name: String, probes: Probes) -> Result<()> {
    let wake = Arc::new(Notify::new());
    let backend = backend::detect(&host);
    // A host that is not supported is left untouched.
    if backend.is_some() {
        host.end_pull()?;
    }

    let cluster = api_server::connect(cluster, &host).await?;
    let findings = Findings {
        backend: backend
            .as_ref()
            .map_or("unsupported", |backend| backend.name())
            .to_owned(),
        ..Findings::default()
    };
    let mut daemon = Daemon {
        events: Events::new(&cluster, crate::api::names::DAEMON),
        metrics: Metrics::register(&probes).await,
        watcher: drift::Watcher::start(Arc::clone(&wake))?,
        settings: LayeredPoolSpec::default().node_settings(),
        backoff: Backoff::new(Duration::from_secs(1), Duration::from_secs(120)),
        settings_token: String::new(),
        heartbeat: probes.heartbeat("the daemon"),
        watch: Watch::default(),
        started: Instant::now(),
        key: None,
        probes,
        waiting_for: None,
        is_settled: false,
        mismatch: None,
        repaired: None,
        connected: Instant::now(),
        cluster,
        host,
        name,
        findings,
    };
    tokio::spawn(follow_node(
        daemon.cluster.clone(),
        daemon.name.clone(),
        Arc::clone(&wake),
    ));

    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    loop {
        let span = tracing::info_span!("pass", node = daemon.name, pool = Empty, revision = Empty);
        let pause = match daemon.pass(backend.as_deref()).instrument(span).await {
            Ok(pause) => {
                backoff.reset();
                pause
            }
            Err(error) => {
                tracing::warn!(node = daemon.name, "{}", describe(&error));
                if is_outage(&error) {
                    daemon.connected = Instant::now();
                }
                backoff.fail(())
            }
        };

        let _ = tokio::time::timeout(pause, wake.notified()).await;
    }
}

/// Watches this Node alone, and wakes the daemon when what it is asked changes. Heartbeats do not.
async fn follow_node(cluster: Cluster, name: String, wake: Arc<Notify>) {
    let only_ours = watcher::Config::default()
        .fields(&format!("metadata.name={name}"))
        .timeout(WATCH_SECONDS);
    let mut nodes = watcher(cluster.all::<Node>(), only_ours)
        .default_backoff()
        .applied_objects()
        .boxed();
    let mut last = None;
    while let Some(node) = nodes.next().await {
        let now = node
            .inspect_err(|error| tracing::warn!("watching the Node: {error}"))
            .ok()
            .map(|node| node.metadata.annotations);
        if now.is_some() && now != last {
            wake.notify_one();
        }
        last = now;
    }
}

impl Daemon {
    /// Returns how long the next pass can wait. The Node is read afresh before each step, so that
    /// no step is taken on a permission that has been withdrawn.
    async fn pass(&mut self, backend: Option<&dyn Backend>) -> Result<Duration> {
        loop {
            self.heartbeat.next_within(STEP_LIMIT);
            let node = self
                .cluster
                .all::<Node>()
                .get(&self.name)
                .await
                .context("reading the Node")?;
            let exchange = NodeAnnotations::read(node.annotations());
            self.probes.set_ready(true);

            let Some(backend) = backend else {
                return self.refuse_host(&node, &exchange).await.map(|()| RESCAN);
            };
            let pause = match &exchange.order {
                Some(order) => {
                    self.obey(&Seen {
                        node: &node,
                        annotations: &exchange,
                        order,
                        backend,
                    })
                    .await
                }
                None => self.finish_attempt(&exchange, backend).await,
            };
            if matches!(pause, Ok(Pause::None)) {
                continue;
            }

            if let Some(error) = pause.as_ref().err().filter(|error| !is_outage(error)) {
                self.findings.activity = Some(crate::api::clip(&describe(error), 1000));
            }
            let published = self
                .publish(&node, &exchange, &Journal::read(&self.host)?)
                .await;

            return match pause? {
                // The reboot does not wait for the API server: it may be the way back to it.
                Pause::Reboot => {
                    tokio::task::block_in_place(|| self.host.reboot())?;
                    tokio::time::sleep(REBOOT_PATIENCE).await;
                    Ok(Duration::ZERO)
                }
                Pause::For(wait) => published.map(|()| wait),
                Pause::Idle | Pause::None => published.map(|()| RESCAN),
            };
        }
    }

    async fn obey(&mut self, seen: &Seen<'_>) -> Result<Pause> {
        let span = tracing::Span::current();
        span.record("pool", &seen.order.pool);
        span.record(
            "revision",
            seen.annotations.stage_image.as_ref().map(ImageRef::short),
        );

        if seen.order.leave != Some(Leave::Release) {
            self.look_at_host()?;

            // The first step may be a long download, and the controller should know that it has begun.
            if seen.annotations.report.is_none() {
                self.publish(seen.node, seen.annotations, &Journal::read(&self.host)?)
                    .await?;
                return Ok(Pause::None);
            }
        }

        self.step(seen).await
    }

    /// With no order that it can read, the daemon begins nothing, and sees through what it has begun.
    async fn finish_attempt(
        &mut self,
        exchange: &NodeAnnotations,
        backend: &dyn Backend,
    ) -> Result<Pause> {
        if Journal::read(&self.host)?.attempt.is_some() {
            return self.follow_attempt(exchange, backend).await;
        }

        self.findings.prepared = None;
        self.findings.activity = Some(
            "the controller is newer than this daemon; run `laminate install` to upgrade it"
                .to_owned(),
        );
        Ok(Pause::Idle)
    }

    /// What every report says of a host that laminate manages.
    fn look_at_host(&mut self) -> Result<()> {
        if self.key.is_none() {
            let key = credentials::node_key(&self.host)?;
            self.findings.public_key = key.public();
            self.key = Some(key);
        }

        self.findings.boot_fallback = Some(self.host.boot_fallback()?);
        self.findings.released = false;
        Ok(())
    }

    async fn refuse_host(&mut self, node: &Node, exchange: &NodeAnnotations) -> Result<()> {
        const UNSUPPORTED: &str = "unsupported host: it has not booted with rpm-ostree, bootc or ostree; reinstall it, or take it out of the pool";
        let Some(order) = &exchange.order else {
            return Ok(());
        };

        let refused = |goal: Goal| Failure {
            goal,
            kind: FailureKind::Refused,
            message: UNSUPPORTED.to_owned(),
        };
        self.findings.obstacle = exchange.goal_to_stage().map(refused);
        self.findings.released = order.leave == Some(Leave::Release);

        self.publish(
            node,
            exchange,
            &Journal {
                retry: order.retry.clone(),
                ..Journal::read(&self.host)?
            },
        )
        .await
    }

    /// A Node with no order is not laminate's, and nothing is written to it.
    async fn publish(
        &self,
        node: &Node,
        exchange: &NodeAnnotations,
        journal: &Journal,
    ) -> Result<()> {
        if exchange.order.is_none() && !exchange.is_order_unreadable {
            return Ok(());
        }

        let mut changes = report::annotations(exchange, journal, &self.findings);
        changes.retain(|name, value| node.annotations().get(*name) != value.as_ref());
        // Once it is released, the controller removes the annotations, and they must stay away.
        let was_released = self.findings.released
            && exchange
                .report
                .as_ref()
                .is_some_and(|report| report.released);
        if changes.is_empty() || was_released {
            return Ok(());
        }
        let patch = Patch::Merge(json!({"metadata": {"annotations": changes}}));
        self.cluster
            .all::<Node>()
            .patch(&self.name, &PatchParams::default(), &patch)
            .await
            .context("writing the Node")
            .map(drop)
    }

    async fn load_settings(&mut self, order: &Order) -> Result<()> {
        if order.settings == self.settings_token {
            return Ok(());
        }

        let found = unless(
            404,
            self.cluster.all::<LayeredPool>().get(&order.pool).await,
        );
        if let Some(layered) =
            found.with_context(|| format!("reading LayeredPool {}", order.pool))?
        {
            self.settings = layered.spec.node_settings();
            self.settings_token.clone_from(&order.settings);
        }

        Ok(())
    }

    fn event(&self, node: &Node, reason: &str, message: &str) {
        self.events.warning(&node.object_ref(&()), reason, message);
    }
}
