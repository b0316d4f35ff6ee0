//! Whether a Deployment or a DaemonSet has really rolled out.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{DynamicObject, ListParams};
use serde_json::Value;

use crate::api::stream::text;
use crate::api::{names, some_of};
use crate::cluster::Cluster;

#[derive(Debug, PartialEq)]
pub enum Rollout {
    /// With the NotReady nodes that were not waited for.
    Done(Vec<String>),
    Waiting(String),
}

pub async fn observe(cluster: &Cluster, workload: &Value) -> Result<Rollout> {
    let Some(found) = super::find(cluster, workload).await? else {
        return Ok(Rollout::Waiting("it does not exist".to_owned()));
    };
    if let Rollout::Done(none) = judge(&found, &[]) {
        return Ok(Rollout::Done(none));
    }
    let component = text(&workload["spec"]["selector"]["matchLabels"][names::COMPONENT]);
    let pods = cluster
        .own::<Pod>()
        .list(&ListParams::default().labels(&format!("{}={component}", names::COMPONENT)))
        .await
        .context("listing pods")?;
    let mut not_ready = Vec::new();
    if workload["kind"] == "DaemonSet" {
        let nodes = cluster
            .dynamic("v1", "Node", None)
            .list(&ListParams::default().labels(names::POOL))
            .await
            .context("listing nodes")?;
        let is_ready = |node: &DynamicObject| {
            crate::api::stream::items(&node.data["status"]["conditions"])
                .any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
        };
        not_ready.extend(
            nodes
                .items
                .into_iter()
                .filter(|node| !is_ready(node))
                .filter_map(|node| node.metadata.name),
        );
    }
    Ok(match judge(&found, &not_ready) {
        Rollout::Waiting(counts) => {
            let troubles: Vec<String> = pods.iter().filter_map(trouble).collect();
            Rollout::Waiting(if troubles.is_empty() {
                counts
            } else {
                format!("{counts}; {}", some_of(&troubles, 2))
            })
        }
        done => done,
    })
}

fn judge(workload: &DynamicObject, not_ready: &[String]) -> Rollout {
    // The API server leaves out counts that are zero.
    let count = |field: &str| workload.data["status"][field].as_i64().unwrap_or(0);
    if count("observedGeneration") < workload.metadata.generation.unwrap_or(0) {
        return Rollout::Waiting("its controller has not seen the change yet".to_owned());
    }
    let (desired, updated, available, old) = match workload.data["spec"]["replicas"].as_i64() {
        Some(replicas) => (
            replicas,
            count("updatedReplicas"),
            count("availableReplicas"),
            count("replicas") - count("updatedReplicas"),
        ),
        None => (
            count("desiredNumberScheduled"),
            count("updatedNumberScheduled"),
            count("numberAvailable"),
            0,
        ),
    };
    let needed = desired - i64::try_from(not_ready.len()).unwrap_or(0);
    if updated >= needed && available >= needed && old == 0 {
        return Rollout::Done(not_ready.to_vec());
    }
    Rollout::Waiting(format!(
        "{updated} of {desired} updated, {available} available"
    ))
}

fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let waiting = status
        .container_statuses
        .iter()
        .flatten()
        .find_map(|container| container.state.as_ref()?.waiting.as_ref());
    let waiting = waiting.map(|waiting| {
        [&waiting.reason, &waiting.message]
            .into_iter()
            .flatten()
            .cloned()
            .collect::<Vec<_>>()
            .join(": ")
    });
    let unmet = || {
        status
            .conditions
            .iter()
            .flatten()
            .find(|condition| condition.status == "False")?
            .message
            .clone()
    };
    Some(format!(
        "pod {}: {}",
        pod.metadata.name.as_deref()?,
        waiting.or_else(unmet)?
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_daemon_set_is_done_only_when_its_counts_are_current_and_full() {
        let is_done = |status: Value, not_ready: &[String]| {
            let object =
                serde_json::from_value(json!({"metadata": {"generation": 2}, "status": status}))
                    .unwrap();
            matches!(judge(&object, not_ready), Rollout::Done(_))
        };
        let counts = |seen, updated| json!({"observedGeneration": seen, "desiredNumberScheduled": 3, "updatedNumberScheduled": updated, "numberAvailable": 3});
        assert!(
            is_done(counts(2, 3), &[])
                && !is_done(counts(1, 3), &[])
                && !is_done(counts(2, 2), &[])
        );
        assert!(is_done(counts(2, 2), &["down".into()]));
        assert!(
            !is_done(
                json!({"observedGeneration": 2, "desiredNumberScheduled": 1}),
                &[]
            ) && is_done(json!({"observedGeneration": 2}), &[])
        );
    }
}
