//! The reference of metrics, from a scrape of each role's own.

use std::collections::BTreeSet;

use jiff::Timestamp;
use prometheus_client::registry::Registry;

use super::{code_list, sentence, table};
use crate::api::build::Build;
use crate::api::layered_pool::LayeredPoolStatus;
use crate::api::revision::{Outcome, Trigger};
use crate::api::rollout::NodesWaiting;
use crate::cluster::server::{Probes, ServerArgs};
use crate::controller::metrics::Metrics as ControllerMetrics;
use crate::daemon::metrics::Metrics as DaemonMetrics;

const INTRODUCTION: &str = "\
# Metrics

To watch rollouts from Prometheus, scrape `/metrics` as [Operate](../operate.md#monitoring) says. This query finds the
pools that need a person:

```text
laminate_pool_degraded == 1
```";

pub async fn page() -> Vec<String> {
    let of_controller = probes().await;
    give_each_a_series(&*ControllerMetrics::register(&of_controller).await);

    let of_daemon = probes().await;
    DaemonMetrics::register(&of_daemon).await;

    vec![
        INTRODUCTION.to_owned(),
        "## The controller".to_owned(),
        metrics_table(&of_controller).await,
        "## The daemon".to_owned(),
        metrics_table(&of_daemon).await,
    ]
}

async fn probes() -> Probes {
    let unserved = ServerArgs { listen: None };

    unserved.start(Registry::default()).await.unwrap()
}

/// A metric with labels is not in a scrape until it has a series.
fn give_each_a_series(metrics: &ControllerMetrics) {
    let mut status = LayeredPoolStatus::default();
    status.nodes.waits.push(NodesWaiting {
        reason: String::new(),
        count: 1,
        message: String::new(),
    });

    metrics.show("a", &status, 0);
    metrics.build_finished(&Build::default());
    metrics.revision_made("a", Trigger::Config);
    metrics.rollout_ended("a", Outcome::Succeeded, Timestamp::UNIX_EPOCH);
}

async fn metrics_table(probes: &Probes) -> String {
    let mut scrape = String::new();
    let mut registered = 0;
    let read = |registry: &mut Registry| {
        prometheus_client::encoding::text::encode(&mut scrape, registry).unwrap();
        // A registry lists its metrics in no other way.
        registered = format!("{registry:?}").matches("Descriptor {").count();
    };
    probes.register(read).await;

    let mut rows: Vec<[String; 4]> = scrape.split("# HELP ").skip(1).map(row).collect();
    rows.sort();
    assert_eq!(
        rows.len(),
        registered,
        "a metric is missing in give_each_a_series"
    );

    table(["Metric", "Type", "Labels", "Meaning"], rows)
}

/// `text` is a metric's part of a scrape: its name and help, its type, and then its series.
fn row(text: &str) -> [String; 4] {
    let mut lines = text.lines();
    let (name, help) = lines.next().unwrap().split_once(' ').unwrap();
    let (_, kind) = lines.next().unwrap().rsplit_once(' ').unwrap();

    let mut labels = BTreeSet::new();
    for (_, pairs) in lines.filter_map(|series| series.split_once('{')) {
        let names = pairs.split(',').filter_map(|pair| pair.split_once('='));
        labels.extend(names.map(|(label, _)| label));
    }
    // Every histogram has it.
    labels.remove("le");

    let suffix = if kind == "counter" { "_total" } else { "" };
    [
        format!("`{name}{suffix}`"),
        kind.to_owned(),
        code_list(labels),
        sentence(help),
    ]
}
