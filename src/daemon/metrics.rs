//! A daemon's Prometheus metrics.
//!
//! Their names are a part of the released interface.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;

use crate::cluster::server::Probes;

#[derive(Default)]
pub struct Metrics {
    pub applied: Counter,
    pub failed_stagings: Counter,
    pub repairs: Counter,
    pub drifted: Gauge,
}

impl Metrics {
    pub async fn register(probes: &Probes) -> Self {
        let metrics = Self::default();
        probes
            .register(|registry| {
                registry.register(
                    "laminate_node_revisions_applied",
                    "Revisions applied and checked",
                    metrics.applied.clone(),
                );
                registry.register(
                    "laminate_node_staging_failures",
                    "Downloads that failed or were refused",
                    metrics.failed_stagings.clone(),
                );
                registry.register(
                    "laminate_node_drift_repairs",
                    "Times that managed files were put back",
                    metrics.repairs.clone(),
                );
                registry.register(
                    "laminate_node_drifted_paths",
                    "Managed paths that differ from the image",
                    metrics.drifted.clone(),
                );
            })
            .await;
        metrics
    }
}
