//! The controller's Prometheus metrics.
//!
//! Their names and labels are a part of the released interface, and the alert rules use them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::api::build::Build;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPoolStatus, OFF_RELEASE};
use crate::api::revision::{Outcome, Trigger};
use crate::api::rollout::{NodeState, NodesWaiting};
use crate::api::wait::DRAIN_BLOCKED;
use crate::api::{condition, lock, time_between};
use crate::cluster::server::Probes;
use crate::plan::pool::status::FAULT_CONDITIONS;

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    builds: Family<Labels, Counter>,
    revisions: Family<Labels, Counter>,
    rollouts: Family<Labels, Counter>,
    nodes: Family<Labels, Gauge>,
    waiting: Family<Labels, Gauge>,
    /// By pool: the reasons that `waiting` has a series for.
    wait_reasons: Mutex<BTreeMap<String, BTreeSet<String>>>,
    degraded: Family<Labels, Gauge>,
    drain_blocked: Family<Labels, Gauge>,
    drifted: Family<Labels, Gauge>,
    off_release: Family<Labels, Gauge>,
    build_seconds: Histogram,
    append_seconds: Histogram,
    rollout_seconds: Histogram,
    drain_seconds: Histogram,
}

impl Metrics {
    pub async fn register(probes: &Probes) -> Arc<Self> {
        let starting_at = |seconds: f64| Histogram::new(exponential_buckets(seconds, 2.0, 14));

        let metrics = Self {
            builds: Family::default(),
            revisions: Family::default(),
            rollouts: Family::default(),
            nodes: Family::default(),
            waiting: Family::default(),
            wait_reasons: Mutex::default(),
            degraded: Family::default(),
            drain_blocked: Family::default(),
            drifted: Family::default(),
            off_release: Family::default(),
            build_seconds: starting_at(1.0),
            append_seconds: starting_at(0.01),
            rollout_seconds: starting_at(1.0),
            drain_seconds: starting_at(0.5),
        };

        probes.register(|registry| metrics.add_to(registry)).await;
        Arc::new(metrics)
    }

    pub fn build_finished(&self, build: &Build) {
        self.builds
            .get_or_create(&vec![("phase", build.phase().to_string())])
            .inc();
        self.build_seconds
            .observe(Duration::from_nanos(build.status.duration).as_secs_f64());
    }

    pub fn appended(&self, took: Duration) {
        self.append_seconds.observe(took.as_secs_f64());
    }

    pub fn drained(&self, took: Duration) {
        self.drain_seconds.observe(took.as_secs_f64());
    }

    pub fn revision_made(&self, pool: &str, trigger: Trigger) {
        self.revisions
            .get_or_create(&labels(pool, "trigger", &format!("{trigger:?}")))
            .inc();
    }

    pub fn rollout_ended(&self, pool: &str, outcome: Outcome, began: Timestamp) {
        self.rollouts
            .get_or_create(&labels(pool, "outcome", &format!("{outcome:?}")))
            .inc();
        self.rollout_seconds
            .observe(time_between(began, Timestamp::now()).as_secs_f64());
    }

    pub fn show(&self, pool: &str, status: &LayeredPoolStatus, drifted: usize) {
        for state in NodeState::ALL {
            let count = status.nodes.count(state);
            self.nodes
                .get_or_create(&labels(pool, "state", state.as_str()))
                .set(count.into());
        }

        self.show_waits(pool, &status.nodes.waits);

        for kind in FAULT_CONDITIONS {
            let holds = condition::holding(&status.conditions, kind).is_some();
            self.degraded
                .get_or_create(&labels(pool, "condition", kind))
                .set(holds.into());
        }

        let progress = condition::holding(&status.conditions, IN_PROGRESS);
        let is_blocked = progress.is_some_and(|progress| progress.reason == DRAIN_BLOCKED);
        self.drain_blocked
            .get_or_create(&pool_label(pool))
            .set(is_blocked.into());

        let drifted = drifted.try_into().unwrap_or(i64::MAX);
        self.drifted.get_or_create(&pool_label(pool)).set(drifted);

        let is_off_release = condition::holding(&status.conditions, OFF_RELEASE).is_some();
        self.off_release
            .get_or_create(&pool_label(pool))
            .set(is_off_release.into());
    }

    /// A pool that is gone must not keep an alert firing.
    pub fn forget(&self, pool: &str) {
        for state in NodeState::ALL {
            self.nodes.remove(&labels(pool, "state", state.as_str()));
        }
        for kind in FAULT_CONDITIONS {
            self.degraded.remove(&labels(pool, "condition", kind));
        }

        self.show_waits(pool, &[]);
        self.drain_blocked.remove(&pool_label(pool));
        self.drifted.remove(&pool_label(pool));
        self.off_release.remove(&pool_label(pool));
    }

    /// A reason that no node has any more loses its series.
    fn show_waits(&self, pool: &str, waits: &[NodesWaiting]) {
        for wait in waits {
            self.waiting
                .get_or_create(&labels(pool, "reason", &wait.reason))
                .set(wait.count.into());
        }

        let now: BTreeSet<String> = waits.iter().map(|wait| wait.reason.clone()).collect();
        let before = lock(&self.wait_reasons).insert(pool.to_owned(), now.clone());
        for gone in before.unwrap_or_default().difference(&now) {
            self.waiting.remove(&labels(pool, "reason", gone));
        }
    }

    fn add_to(&self, registry: &mut Registry) {
        let registry = registry.sub_registry_with_prefix("laminate");

        for (name, help, counter) in [
            ("builds", "Container builds that ended", &self.builds),
            ("revisions", "Revisions made", &self.revisions),
            ("rollouts", "Rollouts that ended", &self.rollouts),
        ] {
            registry.register(name, help, counter.clone());
        }

        for (name, help, gauge) in [
            ("pool_nodes", "A pool's nodes in each state", &self.nodes),
            (
                "pool_waiting_nodes",
                "A pool's nodes that wait, by reason",
                &self.waiting,
            ),
            (
                "pool_degraded",
                "Whether a pool has this condition",
                &self.degraded,
            ),
            (
                "pool_drain_blocked",
                "Whether a drain waits for a pod",
                &self.drain_blocked,
            ),
            (
                "pool_drifted_nodes",
                "Nodes whose managed files were changed",
                &self.drifted,
            ),
            (
                "pool_off_release",
                "Whether a pool's base is not the OpenShift release's",
                &self.off_release,
            ),
        ] {
            registry.register(name, help, gauge.clone());
        }

        for (name, help, histogram) in [
            (
                "build",
                "How long container builds took",
                &self.build_seconds,
            ),
            (
                "append",
                "From a rendered config to a pushed image",
                &self.append_seconds,
            ),
            (
                "rollout",
                "From a revision to its outcome",
                &self.rollout_seconds,
            ),
            ("drain", "How long drains took", &self.drain_seconds),
        ] {
            registry.register(format!("{name}_duration_seconds"), help, histogram.clone());
        }
    }
}

fn pool_label(pool: &str) -> Labels {
    vec![("pool", pool.to_owned())]
}

fn labels(pool: &str, name: &'static str, value: &str) -> Labels {
    vec![("pool", pool.to_owned()), (name, value.to_owned())]
}
