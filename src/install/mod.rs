//! Putting laminate into a cluster, checking it, and taking it out.
//!
//! `objects` says what an installation consists of, and this module reads and writes such objects.
//! The commands use it, and so do the roles that create a part of the installation themselves.

#[cfg(test)]
pub mod bundles;
pub mod checks;
pub mod crds;
pub mod objects;
pub mod preview;
pub mod repositories;
pub mod rollouts;
mod workloads;

use std::time::Duration;

use anyhow::{Context, Result};
use kube::Api;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use self::objects::Shape;
use crate::api::names;
use crate::api::settings::Settings;
use crate::cluster::{Cluster, unless};
use crate::config::documents;

/// The APIs that the aggregated server offers.
pub const API_SERVICES: [&str; 2] = ["v1.build.openshift.io", "v1.image.openshift.io"];

const ESTABLISH_POLL: Duration = Duration::from_millis(50);
const ESTABLISH_TIMEOUT: Duration = Duration::from_secs(60);

fn api_of(cluster: &Cluster, object: &Value) -> Api<DynamicObject> {
    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let namespace = object["metadata"]["namespace"].as_str();

    cluster.dynamic(api_version, documents::kind(object), namespace)
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Its kind and name, for messages.
pub fn title(object: &Value) -> String {
    format!("{} {}", documents::kind(object), name_of(object))
}

/// Whether the condition of this type is true.
pub fn has_condition(object: &DynamicObject, kind: &str) -> bool {
    let Some(conditions) = object.data["status"]["conditions"].as_array() else {
        return false;
    };

    conditions
        .iter()
        .any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// The cluster's object of the same kind and name.
pub async fn find(cluster: &Cluster, object: &Value) -> Result<Option<DynamicObject>> {
    let found = api_of(cluster, object).get(name_of(object)).await;

    unless(404, found).with_context(|| format!("reading {}", title(object)))
}

/// A server-side apply, which takes fields over from other managers.
pub async fn apply(cluster: &Cluster, object: &Value) -> Result<DynamicObject> {
    let params = PatchParams::apply(names::MANAGER).force();

    api_of(cluster, object)
        .patch(name_of(object), &params, &Patch::Apply(object))
        .await
        .with_context(|| format!("applying {}", title(object)))
}

/// Deletes the object if laminate created it. Says whether it did.
pub async fn remove(cluster: &Cluster, object: &Value) -> Result<bool> {
    let Some(found) = find(cluster, object).await? else {
        return Ok(false);
    };
    if !names::is_ours(&found.metadata) {
        return Ok(false);
    }

    let deleted = api_of(cluster, object)
        .delete(name_of(object), &DeleteParams::background())
        .await;
    unless(404, deleted).with_context(|| format!("deleting {}", title(object)))?;

    Ok(true)
}

pub async fn remove_api_services(cluster: &Cluster) -> Result<()> {
    for name in API_SERVICES {
        let service = json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": name},
        });
        remove(cluster, &service).await?;
    }
    Ok(())
}

async fn create_if_absent(cluster: &Cluster, object: &Value) -> Result<()> {
    if find(cluster, object).await?.is_some() {
        return Ok(());
    }

    let new = serde_json::from_value(object.clone())?;
    let created = api_of(cluster, object)
        .create(&PostParams::default(), &new)
        .await;
    unless(409, created).with_context(|| format!("creating {}", title(object)))?;

    Ok(())
}

pub async fn wait_until_established(cluster: &Cluster, crd: &Value) -> Result<()> {
    let established = async {
        loop {
            let found = find(cluster, crd).await?;
            if found.is_some_and(|found| has_condition(&found, "Established")) {
                return Ok(());
            }

            tokio::time::sleep(ESTABLISH_POLL).await;
        }
    };

    tokio::time::timeout(ESTABLISH_TIMEOUT, established)
        .await
        .with_context(|| format!("waiting for {}", title(crd)))?
}

/// Leaves one that exists as it is.
async fn ensure_crd(cluster: &Cluster, crd: Value) -> Result<()> {
    let crd = objects::labelled(crd);

    create_if_absent(cluster, &crd).await?;
    wait_until_established(cluster, &crd).await
}

/// Never replaces the Machine Config Operator's own.
pub async fn ensure_machine_config_crds(cluster: &Cluster) -> Result<()> {
    for crd in documents::parse(objects::MACHINE_CONFIG_CRDS.as_bytes())? {
        ensure_crd(cluster, crd).await?;
    }
    Ok(())
}

/// Brings those of laminate's CRDs that the cluster has up to this release, and never down. A kind
/// that is new in this release is made.
pub async fn upgrade_crds(cluster: &Cluster) -> Result<()> {
    for crd in crds::own()? {
        ensure_crd(cluster, crd).await?;
    }

    for crd in Shape::new(&cluster.namespace, "").crds()? {
        let Some(found) = find(cluster, &crd).await? else {
            continue;
        };

        if crds::keeps_fields(&found.data, &crd) {
            apply(cluster, &crd).await?;
        } else {
            tracing::warn!("{} is of a later release, and stays", title(&crd));
        }
    }
    Ok(())
}

pub async fn ensure_settings(cluster: &Cluster, settings: &Settings) -> Result<()> {
    let config_map = objects::settings_object(&cluster.namespace, settings)?;

    create_if_absent(cluster, &config_map).await
}

/// Whether an OLM bundle cannot hold this object.
pub fn is_operand(object: &Value) -> bool {
    let kind = documents::kind(object);

    kind == "DaemonSet" || kind.starts_with("ValidatingAdmissionPolicy")
}

/// Creates what an OLM bundle cannot. The policy comes before the DaemonSet that it confines.
pub async fn ensure_operands(cluster: &Cluster, image: &str) -> Result<()> {
    let mut shape = Shape::new(&cluster.namespace, image);
    ensure_settings(cluster, &shape.settings).await?;
    shape.settings = cluster.settings().await?;

    for object in shape.part(objects::DAEMON)? {
        if is_operand(&object) {
            apply(cluster, &object).await?;
        }
    }
    Ok(())
}
