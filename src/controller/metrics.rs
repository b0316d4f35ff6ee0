//! The controller's Prometheus metrics.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

use crate::api::build::Build;
use crate::api::condition;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPoolStatus};
use crate::api::pool::{IMAGE_BUILD_DEGRADED, NODE_DEGRADED, RENDER_DEGRADED, REVISION_DEGRADED};
use crate::api::revision::{Outcome, Trigger};
use crate::api::rollout::NodeState;
use crate::cluster::server::Probes;

type Labels = Vec<(&'static str, String)>;

const FAULTS: [&str; 4] = [
    RENDER_DEGRADED,
    IMAGE_BUILD_DEGRADED,
    REVISION_DEGRADED,
    NODE_DEGRADED,
];

pub struct Metrics {
    builds: Family<Labels, Counter>,
    revisions: Family<Labels, Counter>,
    rollouts: Family<Labels, Counter>,
    nodes: Family<Labels, Gauge>,
    degraded: Family<Labels, Gauge>,
    drain_blocked: Family<Labels, Gauge>,
    drifted: Family<Labels, Gauge>,
    build_seconds: Histogram,
    append_seconds: Histogram,
    rollout_seconds: Histogram,
    drain_seconds: Histogram,
}

fn labels(pool: &str, more: Option<(&'static str, &str)>) -> Labels {
    [("pool", pool)]
        .into_iter()
        .chain(more)
        .map(|(name, value)| (name, value.to_owned()))
        .collect()
}

impl Metrics {
    pub async fn register(probes: &Probes) -> Arc<Self> {
        let from = |first: f64| Histogram::new(exponential_buckets(first, 2.0, 14));
        let (builds, revisions, rollouts, nodes, degraded, drain_blocked, drifted) =
            Default::default();
        let (build_seconds, append_seconds, rollout_seconds, drain_seconds) =
            (from(1.0), from(0.01), from(1.0), from(0.5));
        let all = Self {
            builds,
            revisions,
            rollouts,
            nodes,
            degraded,
            drain_blocked,
            drifted,
            build_seconds,
            append_seconds,
            rollout_seconds,
            drain_seconds,
        };
        probes
            .register(|registry| {
                registry.register(
                    "laminate_builds",
                    "Container builds that ended",
                    all.builds.clone(),
                );
                registry.register(
                    "laminate_revisions",
                    "Revisions made",
                    all.revisions.clone(),
                );
                registry.register(
                    "laminate_rollouts",
                    "Rollouts that ended",
                    all.rollouts.clone(),
                );
                registry.register(
                    "laminate_pool_nodes",
                    "A pool's nodes in each state",
                    all.nodes.clone(),
                );
                registry.register(
                    "laminate_pool_degraded",
                    "Whether a pool has this condition",
                    all.degraded.clone(),
                );
                registry.register(
                    "laminate_pool_drain_blocked",
                    "Whether a drain waits for a pod",
                    all.drain_blocked.clone(),
                );
                registry.register(
                    "laminate_pool_drifted_nodes",
                    "Nodes whose managed files were changed",
                    all.drifted.clone(),
                );
                registry.register(
                    "laminate_build_duration_seconds",
                    "How long container builds took",
                    all.build_seconds.clone(),
                );
                registry.register(
                    "laminate_append_duration_seconds",
                    "From a rendered config to a pushed image",
                    all.append_seconds.clone(),
                );
                registry.register(
                    "laminate_rollout_duration_seconds",
                    "From a revision to its outcome",
                    all.rollout_seconds.clone(),
                );
                registry.register(
                    "laminate_drain_duration_seconds",
                    "How long drains took",
                    all.drain_seconds.clone(),
                );
            })
            .await;
        Arc::new(all)
    }

    pub fn build_finished(&self, build: &Build) {
        self.builds
            .get_or_create(&vec![("phase", build.phase().to_owned())])
            .inc();
        self.build_seconds
            .observe(build.status("duration").as_f64().unwrap_or(0.0) / 1e9);
    }

    pub fn appended(&self, took: Duration) {
        self.append_seconds.observe(took.as_secs_f64());
    }

    pub fn drained(&self, took: Duration) {
        self.drain_seconds.observe(took.as_secs_f64());
    }

    pub fn revision_made(&self, pool: &str, trigger: Trigger) {
        self.revisions
            .get_or_create(&labels(pool, Some(("trigger", &format!("{trigger:?}")))))
            .inc();
    }

    pub fn rollout_ended(&self, pool: &str, outcome: Outcome, began: Timestamp) {
        self.rollouts
            .get_or_create(&labels(pool, Some(("outcome", &format!("{outcome:?}")))))
            .inc();
        self.rollout_seconds
            .observe(Timestamp::now().duration_since(began).as_secs_f64());
    }

    pub fn show(&self, pool: &str, status: &LayeredPoolStatus, drifted: usize) {
        for place in NodeState::ALL {
            self.nodes
                .get_or_create(&labels(pool, Some(("state", place.as_str()))))
                .set(status.nodes.count(place).into());
        }
        for kind in FAULTS {
            self.degraded
                .get_or_create(&labels(pool, Some(("condition", kind))))
                .set(
                    condition::holding(&status.conditions, kind)
                        .is_some()
                        .into(),
                );
        }
        let is_blocked = condition::holding(&status.conditions, IN_PROGRESS)
            .is_some_and(|progress| progress.reason == "DrainBlocked");
        self.drain_blocked
            .get_or_create(&labels(pool, None))
            .set(is_blocked.into());
        self.drifted
            .get_or_create(&labels(pool, None))
            .set(drifted.try_into().unwrap_or(i64::MAX));
    }

    /// A pool that is gone must not keep an alert firing.
    pub fn forget(&self, pool: &str) {
        for place in NodeState::ALL {
            self.nodes
                .remove(&labels(pool, Some(("state", place.as_str()))));
        }
        for kind in FAULTS {
            self.degraded
                .remove(&labels(pool, Some(("condition", kind))));
        }
        self.drain_blocked.remove(&labels(pool, None));
        self.drifted.remove(&labels(pool, None));
    }
}
