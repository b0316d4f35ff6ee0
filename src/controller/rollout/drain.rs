//! Emptying nodes through the Eviction API, each in a task of its own.
//!
//! `plan::drain` says what is done with each pod. A drain's progress is a fact of the pool's next
//! pass.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{EvictParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use tokio_util::task::AbortOnDropHandle;

use crate::api::{describe, lock};
use crate::controller::context::Context;
use crate::plan::drain::{self, Drain, DrainFacts, PodAction};

/// Short at first, since most pods go at once, and then as patient as `kubectl drain`.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// One pool's drains, by node.
#[derive(Default)]
pub struct Drains(BTreeMap<String, Running>);

/// Dropping it stops the drain.
struct Running {
    state: Arc<Mutex<Drain>>,
    force: bool,
    _task: AbortOnDropHandle<()>,
}

struct Drainer {
    context: Arc<Context>,
    pool: String,
    node: String,
    force: bool,
    state: Arc<Mutex<Drain>>,
}

impl Drains {
    pub fn states(&self) -> BTreeMap<String, Drain> {
        self.0
            .iter()
            .map(|(node, running)| (node.clone(), lock(&running.state).clone()))
            .collect()
    }

    /// Drains these nodes, and no others.
    pub fn keep(&mut self, context: &Arc<Context>, pool: &str, nodes: &[&str], force: bool) {
        self.0
            .retain(|node, running| running.force == force && nodes.contains(&node.as_str()));

        for node in nodes {
            let start = || Running::start(context, pool, node, force);
            self.0.entry((*node).to_owned()).or_insert_with(start);
        }
    }
}

impl Running {
    fn start(context: &Arc<Context>, pool: &str, node: &str, force: bool) -> Self {
        let state = Arc::new(Mutex::new(Drain::Evicting(None)));
        let drainer = Drainer {
            context: Arc::clone(context),
            pool: pool.to_owned(),
            node: node.to_owned(),
            force,
            state: Arc::clone(&state),
        };

        Self {
            state,
            force,
            _task: AbortOnDropHandle::new(tokio::spawn(drainer.run())),
        }
    }
}

impl Drainer {
    async fn run(self) {
        let started = Instant::now();
        let mut first_pods = None;

        loop {
            let now = self
                .evict_all(&mut first_pods)
                .await
                .unwrap_or_else(|error| Drain::Evicting(Some(describe(&error))));

            let before = std::mem::replace(&mut *lock(&self.state), now.clone());
            if before != now {
                self.context.wakeups.of(&self.pool).rollout.notify_one();
            }
            if now == Drain::Finished {
                return self.context.metrics.drained(started.elapsed());
            }

            tokio::time::sleep((started.elapsed() / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    async fn evict_all(&self, first_pods: &mut Option<BTreeSet<String>>) -> Result<Drain> {
        let cluster = &self.context.cluster;
        let on_node = ListParams::default().fields(&format!("spec.nodeName={}", self.node));
        let pods = cluster
            .all::<Pod>()
            .list(&on_node)
            .await
            .context("listing its pods")?;

        let facts = DrainFacts {
            first_pods: first_pods
                .get_or_insert_with(|| pods.iter().filter_map(ResourceExt::uid).collect()),
            own_namespace: &cluster.namespace,
            force: self.force,
            nodes_in_cluster: self.context.caches.nodes.len(),
            now: Timestamp::now(),
        };
        let attempts = pods
            .iter()
            .filter_map(|pod| Some(self.act(pod, drain::action(pod, facts)?)));

        Ok(drain::progress(join_all(attempts).await))
    }

    /// Returns what keeps the pod, if anything does.
    async fn act(&self, pod: &Pod, action: PodAction) -> Option<String> {
        let namespace = pod.namespace().unwrap_or_default();
        let title = format!("pod {namespace}/{}", pod.name_any());

        let dry_run = match action {
            PodAction::Await => return None,
            PodAction::Overdue => {
                return Some(format!(
                    "{title} is still terminating after its grace period"
                ));
            }
            PodAction::Evict => false,
            PodAction::Spare => true,
        };

        let options = EvictParams {
            post_options: PostParams {
                dry_run,
                ..PostParams::default()
            },
            ..EvictParams::default()
        };
        let pods = Api::<Pod>::namespaced(self.context.cluster.client.clone(), &namespace);

        match pods.evict(&pod.name_any(), &options).await {
            Ok(_) => dry_run.then(|| {
                format!(
                    "{title} has no controller to make it again; delete \
                it, or set spec.rollout.drain.force"
                )
            }),
            Err(error) => refused_eviction(&title, &error),
        }
    }
}

fn refused_eviction(title: &str, error: &kube::Error) -> Option<String> {
    let kube::Error::Api(status) = error else {
        return Some(format!("evicting {title}: {error}"));
    };
    if status.code == 404 {
        return None;
    }

    // A disruption budget is named in the cause.
    let cause = status
        .details
        .as_ref()
        .and_then(|details| details.causes.first());
    Some(format!(
        "{title} cannot be evicted: {}",
        cause.map_or(&status.message, |cause| &cause.message)
    ))
}
