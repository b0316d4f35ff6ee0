//! Emptying a node through the Eviction API.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::{EvictParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use tokio_util::task::AbortOnDropHandle;

use super::context::Context;
use crate::api::{describe, lock, names, some_of};
use crate::plan::rollout::Drain;

/// Short at first, since most pods go at once, and then as patient as `kubectl drain`.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// One pool's drains. Dropping one stops it.
#[derive(Default)]
pub struct Drains {
    running: BTreeMap<String, (Arc<Mutex<Drain>>, AbortOnDropHandle<()>)>,
    force: bool,
}

impl Drains {
    pub fn states(&self) -> BTreeMap<String, Drain> {
        self.running
            .iter()
            .map(|(node, (state, _))| (node.clone(), lock(state).clone()))
            .collect()
    }

    /// Drains these nodes, and no others.
    pub fn keep(&mut self, shared: &Arc<Context>, pool: &str, nodes: &[&str], force: bool) {
        let is_as_started = std::mem::replace(&mut self.force, force) == force;
        self.running
            .retain(|node, _| is_as_started && nodes.contains(&node.as_str()));
        for node in nodes {
            self.running.entry((*node).to_owned()).or_insert_with(|| {
                let state = Arc::new(Mutex::new(Drain::Evicting(None)));
                let task = drain(
                    Arc::clone(shared),
                    pool.to_owned(),
                    (*node).to_owned(),
                    force,
                    Arc::clone(&state),
                );
                (state, AbortOnDropHandle::new(tokio::spawn(task)))
            });
        }
    }
}

async fn drain(
    shared: Arc<Context>,
    pool: String,
    node: String,
    force: bool,
    state: Arc<Mutex<Drain>>,
) {
    let started = Instant::now();
    loop {
        // In a cluster of one node, evicted pods would have nowhere to go.
        let round = if shared.nodes.len() > 1 {
            evict_all(&shared, &node, force).await
        } else {
            Ok(Drain::Finished)
        };
        let now = round.unwrap_or_else(|error| Drain::Evicting(Some(describe(&error))));
        if std::mem::replace(&mut *lock(&state), now.clone()) != now {
            shared.signals.of(&pool).steward.notify_one();
        }
        if now == Drain::Finished {
            return shared.metrics.drained(started.elapsed());
        }
        tokio::time::sleep((started.elapsed() / 4).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
    }
}

async fn evict_all(shared: &Context, node: &str, force: bool) -> Result<Drain> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let mut pods = shared
        .cluster
        .all::<Pod>()
        .list(&on_node)
        .await
        .context("listing its pods")?
        .items;
    pods.retain(|pod| must_go(pod, &shared.cluster.namespace));
    let obstacles: Vec<String> = join_all(pods.iter().map(|pod| evict(shared, pod, force)))
        .await
        .into_iter()
        .flatten()
        .collect();
    Ok(if pods.is_empty() {
        Drain::Finished
    } else {
        Drain::Evicting(Some(some_of(&obstacles, 2)).filter(|_| !obstacles.is_empty()))
    })
}

fn must_go(pod: &Pod, own_namespace: &str) -> bool {
    let is_over = matches!(
        pod.status
            .as_ref()
            .and_then(|status| status.phase.as_deref()),
        Some("Succeeded" | "Failed")
    );
    let is_bound_here = pod
        .annotations()
        .contains_key("kubernetes.io/config.mirror")
        || pod
            .owner_references()
            .iter()
            .any(|owner| owner.kind == "DaemonSet");
    // The rollout depends on these two, which may have no other node, and come back with this one.
    let component = pod
        .labels()
        .get(names::COMPONENT)
        .filter(|_| pod.namespace().as_deref() == Some(own_namespace));
    !is_over
        && !is_bound_here
        && component.is_none_or(|component| component != "controller" && component != "registry")
}

/// Returns what stands in the way, if anything does.
async fn evict(shared: &Context, pod: &Pod, force: bool) -> Option<String> {
    let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
    if let Some(deadline) = &pod.metadata.deletion_timestamp {
        return (deadline.0 < Timestamp::now()).then(|| {
            format!("pod {namespace}/{name} is still terminating after its grace period")
        });
    }
    let would_be_lost = !force
        && pod
            .owner_references()
            .iter()
            .all(|owner| owner.controller != Some(true));
    let options = EvictParams {
        post_options: PostParams {
            dry_run: would_be_lost,
            ..PostParams::default()
        },
        ..EvictParams::default()
    };
    match Api::<Pod>::namespaced(shared.cluster.client.clone(), &namespace)
        .evict(&name, &options)
        .await
    {
        Ok(_) if would_be_lost => Some(format!(
            "pod {namespace}/{name} has no controller to make it again; delete it, or set spec.rollout.drain.force"
        )),
        Ok(_) => None,
        Err(kube::Error::Api(status)) if status.code == 404 => None,
        Err(kube::Error::Api(status)) => {
            let cause = status
                .details
                .as_ref()
                .and_then(|details| details.causes.first())
                .map_or(&status.message, |cause| &cause.message);
            Some(format!("pod {namespace}/{name} cannot be evicted: {cause}"))
        }
        Err(error) => Some(format!("evicting pod {namespace}/{name}: {error}")),
    }
}
