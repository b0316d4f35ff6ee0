//! Whether a Deployment or a DaemonSet has really rolled out, and if not, why.
//!
//! `install` waits for this, and `doctor` asks once.

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Pod, PodStatus};
use kube::api::{DynamicObject, ListParams};
use serde_json::Value;

use crate::api::{names, some_of};
use crate::cluster::Cluster;

#[derive(Debug, PartialEq)]
pub enum Rollout {
    /// With the NotReady nodes that were not waited for.
    Done(Vec<String>),
    Waiting(String),
}

/// A workload's pods, as its status counts them.
struct Counts {
    desired: i64,
    updated: i64,
    available: i64,
    /// Those of an earlier template that a Deployment has yet to stop.
    old: i64,
}

pub async fn observe(cluster: &Cluster, workload: &Value) -> Result<Rollout> {
    let Some(found) = super::find(cluster, workload).await? else {
        return Ok(Rollout::Waiting("it does not exist".to_owned()));
    };
    if let done @ Rollout::Done(_) = rollout_of(&found, &[]) {
        return Ok(done);
    }

    let troubles = pod_troubles(cluster, workload).await?;
    let not_ready = if workload["kind"] == "DaemonSet" {
        not_ready_nodes(cluster).await?
    } else {
        Vec::new()
    };

    match rollout_of(&found, &not_ready) {
        Rollout::Waiting(counts) if !troubles.is_empty() => {
            let why = format!("{counts}; {}", some_of(&troubles, 2));
            Ok(Rollout::Waiting(why))
        }
        rollout => Ok(rollout),
    }
}

async fn pod_troubles(cluster: &Cluster, workload: &Value) -> Result<Vec<String>> {
    let labels = &workload["spec"]["selector"]["matchLabels"];
    let component = labels[names::COMPONENT].as_str().unwrap_or_default();
    let selector = ListParams::default().labels(&format!("{}={component}", names::COMPONENT));

    let listed = cluster.own::<Pod>().list(&selector).await;
    let pods = listed.context("listing pods")?;

    Ok(pods.iter().filter_map(trouble).collect())
}

/// Among the nodes of layered pools, where the daemon runs.
async fn not_ready_nodes(cluster: &Cluster) -> Result<Vec<String>> {
    let in_a_pool = ListParams::default().labels(names::POOL);
    let listed = cluster.dynamic("v1", "Node", None).list(&in_a_pool).await;

    let mut not_ready = Vec::new();
    for node in listed.context("listing nodes")? {
        if !super::has_condition(&node, "Ready") {
            not_ready.extend(node.metadata.name);
        }
    }
    Ok(not_ready)
}

fn rollout_of(workload: &DynamicObject, not_ready: &[String]) -> Rollout {
    let generation = workload.metadata.generation.unwrap_or(0);
    if status_number(workload, "observedGeneration") < generation {
        return Rollout::Waiting("its controller has not seen the change yet".to_owned());
    }

    let counts = Counts::of(workload);
    let needed = counts.desired - i64::try_from(not_ready.len()).unwrap_or(0);
    if counts.updated >= needed && counts.available >= needed && counts.old == 0 {
        return Rollout::Done(not_ready.to_vec());
    }

    Rollout::Waiting(format!(
        "{} of {} updated, {} available",
        counts.updated, counts.desired, counts.available
    ))
}

impl Counts {
    fn of(workload: &DynamicObject) -> Self {
        let number = |field| status_number(workload, field);

        // Only a Deployment has replicas.
        match workload.data["spec"]["replicas"].as_i64() {
            Some(replicas) => Self {
                desired: replicas,
                updated: number("updatedReplicas"),
                available: number("availableReplicas"),
                old: number("replicas") - number("updatedReplicas"),
            },
            None => Self {
                desired: number("desiredNumberScheduled"),
                updated: number("updatedNumberScheduled"),
                available: number("numberAvailable"),
                old: 0,
            },
        }
    }
}

/// The API server leaves out numbers that are zero.
fn status_number(workload: &DynamicObject, field: &str) -> i64 {
    workload.data["status"][field].as_i64().unwrap_or(0)
}

fn trouble(pod: &Pod) -> Option<String> {
    let name = pod.metadata.name.as_deref()?;
    let status = pod.status.as_ref()?;
    let why = waiting_container(status).or_else(|| unmet_condition(status))?;

    Some(format!("pod {name}: {why}"))
}

fn waiting_container(status: &PodStatus) -> Option<String> {
    let mut containers = status.container_statuses.iter().flatten();
    let waiting = containers.find_map(|container| container.state.as_ref()?.waiting.as_ref())?;

    let mut parts = Vec::new();
    parts.extend(waiting.reason.as_deref());
    parts.extend(waiting.message.as_deref());
    Some(parts.join(": "))
}

fn unmet_condition(status: &PodStatus) -> Option<String> {
    let mut conditions = status.conditions.iter().flatten();
    let unmet = conditions.find(|condition| condition.status == "False")?;

    unmet.message.clone()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn is_done(status: Value, not_ready: &[String]) -> bool {
        let daemon_set = json!({"metadata": {"generation": 2}, "status": status});
        let daemon_set = serde_json::from_value(daemon_set).unwrap();

        matches!(rollout_of(&daemon_set, not_ready), Rollout::Done(_))
    }

    fn of_three(observed_generation: i64, updated: i64) -> Value {
        json!({
            "observedGeneration": observed_generation,
            "desiredNumberScheduled": 3,
            "updatedNumberScheduled": updated,
            "numberAvailable": 3,
        })
    }

    #[test]
    fn a_daemon_set_is_done_only_when_its_counts_are_current_and_full() {
        assert!(is_done(of_three(2, 3), &[]));
        assert!(!is_done(of_three(1, 3), &[]));
        assert!(!is_done(of_three(2, 2), &[]));
    }

    #[test]
    fn a_node_that_is_not_ready_is_not_waited_for() {
        assert!(is_done(of_three(2, 2), &["down".into()]));
    }

    #[test]
    fn a_count_that_is_left_out_is_zero() {
        let one_to_start = json!({"observedGeneration": 2, "desiredNumberScheduled": 1});
        let no_nodes = json!({"observedGeneration": 2});

        assert!(!is_done(one_to_start, &[]));
        assert!(is_done(no_nodes, &[]));
    }
}
