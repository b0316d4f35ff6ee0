//! Putting laminate into a cluster, checking it, and taking it out.

#[cfg(test)]
mod bundles;
pub mod checks;
pub mod objects;
pub mod rollouts;

use std::time::Duration;

use anyhow::{Context, Result};
use kube::Api;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use serde_json::Value;

use self::objects::Shape;
use crate::api::names;
use crate::api::settings::Settings;
use crate::api::stream::{items, text};
use crate::cluster::{Cluster, unless};
use crate::config::documents;

/// The APIs that the aggregated server offers.
pub const API_SERVICES: [&str; 2] = ["v1.build.openshift.io", "v1.image.openshift.io"];

fn locate<'a>(cluster: &Cluster, object: &'a Value) -> (Api<DynamicObject>, &'a str) {
    let api = cluster.dynamic(
        text(&object["apiVersion"]),
        text(&object["kind"]),
        object["metadata"]["namespace"].as_str(),
    );
    (api, text(&object["metadata"]["name"]))
}

pub fn title(object: &Value) -> String {
    format!(
        "{} {}",
        text(&object["kind"]),
        text(&object["metadata"]["name"])
    )
}

pub async fn find(cluster: &Cluster, object: &Value) -> Result<Option<DynamicObject>> {
    let (api, name) = locate(cluster, object);
    unless(404, api.get(name).await).with_context(|| format!("reading {}", title(object)))
}

pub async fn apply(cluster: &Cluster, object: &Value) -> Result<DynamicObject> {
    let (api, name) = locate(cluster, object);
    let applied = api
        .patch(
            name,
            &PatchParams::apply(names::MANAGER).force(),
            &Patch::Apply(object),
        )
        .await;
    applied.with_context(|| format!("applying {}", title(object)))
}

/// Deletes the object if laminate created it. Says whether it did.
pub async fn remove(cluster: &Cluster, object: &Value) -> Result<bool> {
    if !find(cluster, object)
        .await?
        .is_some_and(|found| names::is_ours(&found.metadata))
    {
        return Ok(false);
    }
    let (api, name) = locate(cluster, object);
    unless(404, api.delete(name, &DeleteParams::background()).await)
        .map(|_| true)
        .with_context(|| format!("deleting {}", title(object)))
}

pub async fn remove_api_services(cluster: &Cluster) -> Result<()> {
    for name in API_SERVICES {
        remove(cluster, &serde_json::json!({"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": name}})).await?;
    }
    Ok(())
}

async fn create_if_absent(cluster: &Cluster, object: &Value) -> Result<()> {
    if find(cluster, object).await?.is_none() {
        let created = locate(cluster, object)
            .0
            .create(
                &PostParams::default(),
                &serde_json::from_value(object.clone())?,
            )
            .await;
        unless(409, created).with_context(|| format!("creating {}", title(object)))?;
    }
    Ok(())
}

pub async fn wait_until_established(cluster: &Cluster, crd: &Value) -> Result<()> {
    let is_established = |found: DynamicObject| {
        items(&found.data["status"]["conditions"])
            .any(|condition| condition["type"] == "Established" && condition["status"] == "True")
    };
    let wait = async {
        while !find(cluster, crd).await?.is_some_and(is_established) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    };
    tokio::time::timeout(Duration::from_secs(60), wait)
        .await
        .with_context(|| format!("waiting for {}", title(crd)))?
}

/// Never replaces the Machine Config Operator's own.
pub async fn ensure_machine_config_crds(cluster: &Cluster) -> Result<()> {
    for crd in documents::parse(objects::MACHINE_CONFIG_CRDS.as_bytes())? {
        create_if_absent(cluster, &objects::labelled(crd.clone())).await?;
        wait_until_established(cluster, &crd).await?;
    }
    Ok(())
}

pub async fn ensure_settings(cluster: &Cluster, settings: &Settings) -> Result<()> {
    create_if_absent(
        cluster,
        &objects::settings_object(&cluster.namespace, settings)?,
    )
    .await
}

/// Whether an OLM bundle cannot hold this object.
pub fn is_operand(object: &Value) -> bool {
    let kind = text(&object["kind"]);
    kind == "DaemonSet" || kind.starts_with("ValidatingAdmissionPolicy")
}

/// Creates what an OLM bundle cannot. The policy comes before the DaemonSet that it confines.
pub async fn ensure_operands(cluster: &Cluster, image: &str) -> Result<()> {
    ensure_settings(cluster, &Settings::default()).await?;
    let shape = Shape {
        namespace: cluster.namespace.clone(),
        image: image.to_owned(),
        settings: Settings::default(),
        registry_image: None,
        is_openshift: false,
    };
    for object in shape
        .part(objects::DAEMON)?
        .iter()
        .filter(|object| is_operand(object))
    {
        apply(cluster, object).await?;
    }
    Ok(())
}
