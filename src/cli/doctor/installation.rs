//! What `laminate doctor` finds about laminate's own settings, objects and pods.

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt;
use serde_json::Value;

use super::Finding;
use crate::api::settings::Settings;
use crate::api::{names, some_of};
use crate::cluster::Cluster;
use crate::config::documents;
use crate::install::objects::{Shape, is_workload};
use crate::install::rollouts::{self, Rollout};
use crate::install::{self, checks};

/// A leader renews every two seconds. The rest is room for clocks that differ.
const STALE_LEASE_SECONDS: i64 = 60;

pub(super) async fn findings(cluster: &Cluster, settings: &Settings) -> Result<Vec<Finding>> {
    let references = checks::references(cluster, settings).await;
    let mut findings = vec![Finding::new("settings", references)];

    findings.push(Finding::new("objects", objects(cluster, settings).await));
    findings.push(Finding::new("leader", leader(cluster).await));
    if settings.oc_api {
        findings.push(Finding::new("oc", api_services(cluster).await));
    }

    Ok(findings)
}

async fn objects(cluster: &Cluster, settings: &Settings) -> Result<String> {
    let mut shape = Shape::new(&cluster.namespace, "");
    shape.settings = settings.clone();
    shape.is_openshift = checks::is_openshift(cluster).await?;
    shape.has_openshift_config = checks::has_openshift_config(cluster).await?;
    let expected = shape.objects()?;

    let missing = missing_objects(cluster, &expected).await?;
    ensure!(
        missing.is_empty(),
        "missing: {}; run `laminate install`",
        some_of(&missing, 5)
    );

    for workload in expected.iter().filter(|object| is_workload(object)) {
        if let Rollout::Waiting(why) = rollouts::observe(cluster, workload).await? {
            bail!(
                "{}: {why}; look at its pods with `kubectl describe pods -n {}`",
                install::title(workload),
                cluster.namespace
            );
        }
    }

    let total = expected.len();
    Ok(format!("all {total} exist, and the pods have rolled out"))
}

/// By their titles.
async fn missing_objects(cluster: &Cluster, expected: &[Value]) -> Result<Vec<String>> {
    let mut missing = Vec::new();
    let mut is_under_olm = false;
    for object in expected {
        match install::find(cluster, object).await? {
            None => missing.push(object),
            Some(found) => is_under_olm |= found.labels().contains_key("olm.owner"),
        }
    }

    // OLM makes roles and bindings under names of its own.
    if is_under_olm {
        missing.retain(|object| !documents::kind(object).contains("Role"));
    }

    Ok(missing.into_iter().map(install::title).collect())
}

async fn leader(cluster: &Cluster) -> Result<String> {
    let lease = cluster.own::<Lease>().get_opt(names::LEASE).await?;
    let spec = lease.and_then(|lease| lease.spec).unwrap_or_default();

    if let Some(holder) = spec.holder_identity
        && let Some(renewed) = spec.renew_time
        && Timestamp::now().duration_since(renewed.0).as_secs() < STALE_LEASE_SECONDS
    {
        return Ok(format!("{holder} leads"));
    }

    bail!(
        "no controller holds the Lease; read `kubectl logs -n {} deploy/{}`",
        cluster.namespace,
        names::CONTROLLER
    )
}

async fn api_services(cluster: &Cluster) -> Result<String> {
    let api = cluster.dynamic("apiregistration.k8s.io/v1", "APIService", None);

    for name in install::API_SERVICES {
        let service = api.get_opt(name).await?;
        ensure!(
            service.is_some_and(|service| install::has_condition(&service, "Available")),
            "APIService {name} is not available, which also stalls the deletion of namespaces; \
             restart deploy/{}, or run `laminate install --oc-api=false`",
            names::APISERVER
        );
    }

    Ok("the aggregated server is available".to_owned())
}
