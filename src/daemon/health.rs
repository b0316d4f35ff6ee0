//! Observing a node for `plan::health`, which judges it.
//!
//! The guard sees only the units. The daemon also reads the Node, its Lease and its static pods.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use tokio::task::block_in_place;

use crate::api::clip;
use crate::api::node::is_control_plane;
use crate::cluster::Cluster;
use crate::config::paths;
use crate::host::{Host, tree};
use crate::image::record::Kind;
use crate::plan::daemon::journal::{Attempt, Staged};
use crate::plan::daemon::turn::HealthyUnits;
use crate::plan::health::{Baseline, Observation, Symptom};
use crate::plan::kubelet::{self, KUBELET};

/// Where kubeadm and RKE2 run the control plane. The daemon may list no other pods.
const STATIC_POD_NAMESPACE: &str = "kube-system";
const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const QUOTED_BYTES: usize = 600;
/// Shorter words of a secret file are its syntax.
const SHORTEST_SECRET: usize = 6;

pub fn healthy_units(host: &Host, declared: &[String], staged: &Staged) -> Result<HealthyUnits> {
    let others: Vec<&str> = declared
        .iter()
        .map(String::as_str)
        .filter(|unit| *unit != KUBELET)
        .collect();
    let states = host.unit_states(&[&kubelet::UNITS[..], &others].concat())?;
    let kubelet = kubelet::unit(&states);

    let mut names: Vec<String> = others.iter().map(|unit| (*unit).to_owned()).collect();
    if others.len() < declared.len() {
        names.extend(kubelet.map(str::to_owned));
    }

    let image = staged
        .deployment
        .as_ref()
        .map(|deployment| deployment.tree(host))
        .transpose()?;
    let mut unknown = Vec::new();
    // Mounts, devices and the like need no file.
    for unit in others.into_iter().filter(|unit| {
        [".service", ".socket", ".timer"]
            .iter()
            .any(|kind| unit.ends_with(kind))
    }) {
        let is_on_host = states.get(unit).is_some_and(|state| state.exists());
        let is_declared = staged
            .revision
            .files
            .keys()
            .any(|path| paths::split(path).1 == unit);
        let is_in_image = image
            .as_ref()
            .map_or(Ok(false), |image| tree::has_unit(image, unit))?;

        if !is_on_host && !is_declared && !is_in_image {
            unknown.push(unit.to_owned());
        }
    }

    Ok(HealthyUnits {
        kubelet,
        names,
        unknown,
    })
}

/// How the node is just before a change to these paths.
pub async fn baseline(
    cluster: &Cluster,
    node: &Node,
    is_trial: bool,
    changing: &[String],
) -> Result<Baseline> {
    let pods = if is_control_plane(node.labels()) {
        static_pods(cluster, &node.name_any()).await?
    } else {
        BTreeMap::new()
    };

    Ok(Baseline {
        is_trial,
        was_ready: not_ready(node).is_none(),
        ..Baseline::of_static_pods(pods, changing)
    })
}

/// Reading the Node also proves that the network works.
pub async fn observe(
    cluster: &Cluster,
    host: &Host,
    attempt: &Attempt,
    name: &str,
    at: Duration,
) -> Result<Observation> {
    let check = attempt.check();
    let node = cluster
        .all::<Node>()
        .get(name)
        .await
        .context("reading the Node")?;
    let info = node
        .status
        .as_ref()
        .and_then(|status| status.node_info.as_ref());
    let stale = check.stale_report(info.is_some_and(|info| info.boot_id == attempt.boot_id));

    let mut seen = Observation {
        units: block_in_place(|| host.unit_states(&check.units()))?,
        not_ready: stale.or(not_ready(&node)),
        at,
        ..Observation::default()
    };

    if !check.watch().is_zero() {
        let leases = Api::<Lease>::namespaced(cluster.client.clone(), "kube-node-lease");
        let lease = leases
            .get_opt(name)
            .await
            .context("reading the Node's Lease")?;
        seen.heartbeat = lease.and_then(|lease| lease.resource_version());
    }

    if !attempt.baseline.static_pods.is_empty() {
        seen.static_pods = static_pods(cluster, name).await?;
    }

    Ok(seen)
}

/// The symptom, and what its unit logged.
pub fn explain(host: &Host, attempt: &Attempt, symptom: &Symptom) -> String {
    match symptom.unit.as_ref().and_then(|unit| host.last_error(unit)) {
        Some(logged) => format!(
            "{}: {}",
            symptom.message,
            clip(&without_secrets(host, attempt, logged), QUOTED_BYTES)
        ),
        None => symptom.message.clone(),
    }
}

/// A program may quote the line of a secret file that it cannot read, and this text goes into
/// status.
pub fn without_secrets(host: &Host, attempt: &Attempt, logged: String) -> String {
    let entries = attempt.to.record.iter().flat_map(|record| &record.entries);
    let secret_files = entries.filter(|(_, entry)| matches!(entry.kind, Kind::Secret { .. }));
    let secrets: Vec<String> = secret_files
        .filter_map(|(path, _)| host.root.text(path).ok().flatten())
        .collect();

    redacted(logged, &secrets)
}

fn redacted(logged: String, secrets: &[String]) -> String {
    let words = secrets
        .iter()
        .flat_map(|secret| secret.split(|c: char| c.is_whitespace() || "\"':=,".contains(c)));

    words
        .filter(|word| word.len() >= SHORTEST_SECRET)
        .fold(logged, |text, word| text.replace(word, "…"))
}

fn not_ready(node: &Node) -> Option<String> {
    let mut conditions = node
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten());

    match conditions.find(|condition| condition.type_ == "Ready") {
        Some(ready) if ready.status == "True" => None,
        ready => Some(
            ready
                .and_then(|ready| ready.message.clone())
                .unwrap_or_default(),
        ),
    }
}

async fn static_pods(
    cluster: &Cluster,
    node: &str,
) -> Result<BTreeMap<String, Option<Vec<String>>>> {
    let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), STATIC_POD_NAMESPACE)
        .list(&on_node)
        .await;
    let pods = pods.context("listing the node's static pods")?;

    let mirrors = pods
        .iter()
        .filter(|pod| pod.annotations().contains_key(MIRROR_ANNOTATION));
    Ok(mirrors
        .map(|pod| (pod.name_any(), ready_containers(pod)))
        .collect())
}

fn ready_containers(pod: &Pod) -> Option<Vec<String>> {
    let status = pod.status.as_ref()?;
    let is_ready = status
        .conditions
        .iter()
        .flatten()
        .any(|condition| condition.type_ == "Ready" && condition.status == "True");
    let containers = status
        .container_statuses
        .iter()
        .flatten()
        .filter_map(|container| container.container_id.clone());

    is_ready.then(|| containers.collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_logged_line_of_a_secret_file_is_not_repeated() {
        let logged = "Line unrecognized: `PrivateKey=c2VjcmV0LWtleQ=x'".to_owned();

        assert_eq!(
            redacted(
                logged,
                &["[Interface]\nPrivateKey = c2VjcmV0LWtleQ=x\n".into()]
            ),
            "Line unrecognized: `…=…=x'"
        );
    }
}
