//! What the daemon keeps between steps, and what one step works from.
//!
//! All of it may be lost at any time: what must last is in the journal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;
use kube::{Resource, ResourceExt};
use tokio::sync::Notify;

use super::drift;
use super::metrics::Metrics;
use super::restage::Restager;
use crate::api::event::Event;
use crate::api::layered_pool::{LayeredPoolSpec, NodeSettings};
use crate::api::names;
use crate::api::node::{Goal, Grant, NodeAnnotations, OwnSecrets};
use crate::cluster::Cluster;
use crate::cluster::backoff::Backoff;
use crate::cluster::events::Events;
use crate::cluster::sealing::NodeKey;
use crate::cluster::server::{Heartbeat, Probes};
use crate::host::Host;
use crate::host::backend::Backend;
use crate::host::command::DOWNLOAD_TIMEOUT;
use crate::plan::daemon::journal::Journal;
use crate::plan::daemon::report::Findings;
use crate::plan::health::Watch;
use crate::plan::host::Deployment;

/// For a step that may download an image twice.
pub const DOWNLOAD_LIMIT: Duration = DOWNLOAD_TIMEOUT.saturating_mul(3);
const FIRST_DOWNLOAD_RETRY: Duration = Duration::from_secs(1);
const LONGEST_DOWNLOAD_RETRY: Duration = Duration::from_secs(120);

pub struct Daemon {
    pub cluster: Cluster,
    pub host: Host,
    pub name: String,
    pub key: Option<NodeKey>,
    pub metrics: Metrics,
    pub probes: Probes,
    pub heartbeat: Arc<Heartbeat>,
    events: Events,

    pub settings: NodeSettings,
    /// The order's name for those. It is echoed, so that two releases need not agree on how it is
    /// made.
    pub settings_token: String,
    pub findings: Findings,

    pub download_backoff: Backoff<DownloadTry>,
    /// What the last download waits for, if it did not fail.
    pub download_obstacle: Option<String>,
    /// The last goal whose config layer proved not to be enough.
    pub needs_deployment: Option<Goal>,
    /// The booted deployment, and when the host's tool last showed nothing against a config layer.
    pub last_cleared: Option<(Deployment, Instant)>,

    /// Of the attempt under way.
    pub watch: Watch,
    pub started: Instant,
    /// Since when the API server has answered, within this attempt.
    pub connected: Instant,

    pub watcher: drift::Watcher,
    pub restager: Restager,
    /// How the running system differs from the current revision beyond its files, if it does.
    pub mismatch: Option<String>,
    pub repaired: Option<Instant>,
}

/// All that could make another try at a download go differently.
#[derive(PartialEq)]
pub struct DownloadTry {
    goal: Goal,
    pub grant: Option<Grant>,
    pub own_secrets: Option<OwnSecrets>,
    pub may_adopt: bool,
}

/// What one step works from.
pub struct Observed<'a> {
    pub node: &'a Node,
    pub annotations: &'a NodeAnnotations,
    pub journal: &'a Journal,
    pub backend: &'a dyn Backend,
}

/// What follows a step.
pub enum Pause {
    /// The next step, at once.
    None,
    For(Duration),
    /// Nothing, until the Node or a managed file changes.
    Idle,
    Reboot,
}

impl Daemon {
    pub async fn new(
        cluster: Cluster,
        host: Host,
        name: String,
        backend: Option<&dyn Backend>,
        probes: Probes,
        wake: &Arc<Notify>,
    ) -> Result<Self> {
        let backend = backend.map_or("unsupported", |backend| backend.name());

        Ok(Self {
            key: None,
            metrics: Metrics::register(&probes).await,
            heartbeat: probes.heartbeat("the daemon"),
            events: Events::new(&cluster, names::DAEMON),
            settings: LayeredPoolSpec::default().node_settings(),
            settings_token: String::new(),
            findings: Findings {
                backend: backend.to_owned(),
                ..Findings::default()
            },
            download_backoff: Backoff::new(FIRST_DOWNLOAD_RETRY, LONGEST_DOWNLOAD_RETRY),
            download_obstacle: None,
            needs_deployment: None,
            last_cleared: None,
            watch: Watch::default(),
            started: Instant::now(),
            connected: Instant::now(),
            watcher: drift::Watcher::start(Arc::clone(wake))?,
            restager: Restager::new(Arc::clone(wake)),
            mismatch: None,
            repaired: None,
            cluster,
            host,
            name,
            probes,
        })
    }

    pub fn warn(&self, node: &Node, reason: &str, message: String) {
        self.events
            .send(&node.object_ref(&()), &Event::warning(reason, message));
    }
}

impl Observed<'_> {
    pub fn download_try(&self, goal: &Goal) -> DownloadTry {
        let order = self.annotations.order.as_ref();

        DownloadTry {
            goal: goal.clone(),
            grant: order.and_then(|order| order.secrets.clone()),
            own_secrets: order.and_then(|order| order.own.as_ref()?.secrets.clone()),
            may_adopt: self.node.annotations().contains_key(names::ADOPT),
        }
    }
}
