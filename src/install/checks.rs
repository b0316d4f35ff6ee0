//! What must be true before an installation can work. `install` and `doctor` both ask.
//!
//! A check that passes returns a line to show, and one that fails names the cure.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::{Namespace, Service};

use crate::api::names;
use crate::api::settings::Settings;
use crate::build::catalog::Kinds;
use crate::cluster::Cluster;
use crate::registry::signing::Verifier;

/// Admission policies, and the node's name in a pod's token, came with 1.30.
const OLDEST_MINOR: u32 = 30;

pub async fn version(cluster: &Cluster) -> Result<String> {
    let answer = cluster.client.apiserver_version().await;
    let info = answer.context("reaching the cluster")?;

    let minor: u32 = info.minor.trim_end_matches('+').parse().unwrap_or(0);
    ensure!(
        minor >= OLDEST_MINOR,
        "the cluster is {}, and laminate needs 1.{OLDEST_MINOR} or later; upgrade it",
        info.git_version
    );

    Ok(format!("Kubernetes {}", info.git_version))
}

/// Whether the cluster has OpenShift's own streams and builds.
pub async fn is_openshift(cluster: &Cluster) -> Result<bool> {
    Ok(Kinds::detect(cluster).await?.is_openshift())
}

pub async fn has_openshift_config(cluster: &Cluster) -> Result<bool> {
    let namespaces = cluster.all::<Namespace>();
    let found = namespaces.get_opt(names::OPENSHIFT_CONFIG).await;

    Ok(found
        .context("looking for OpenShift's namespace")?
        .is_some())
}

/// Every Secret and ConfigMap that the settings name can be read and understood.
pub async fn references(cluster: &Cluster, settings: &Settings) -> Result<String> {
    cluster.controller_access(settings).await?;
    for name in &settings.image_pull_secrets {
        cluster.credentials(name).await?;
    }
    for volume in settings.builds.volumes() {
        crate::build::volume_contents(cluster, &volume).await?;
    }
    signing_keys(cluster, settings).await?;

    Ok("the Secrets and ConfigMaps that the settings name exist".to_owned())
}

/// Nodes will trust what the controller signs.
async fn signing_keys(cluster: &Cluster, settings: &Settings) -> Result<()> {
    let trusted = &settings.signing.public_keys;
    let verifier = Verifier::new(trusted)?;
    let Some(signer) = cluster.signer(settings).await? else {
        return Ok(());
    };

    let signing = signer.public_keys()?;
    let is_trusted = |key: &String| trusted.iter().any(|other| is_same_pem(key, other));
    ensure!(
        verifier.is_some() && signing.iter().any(is_trusted),
        "signing.publicKeys has none of the keys that sign; run `laminate install \
         --signing-secret` again"
    );

    Ok(())
}

fn is_same_pem(one: &str, other: &str) -> bool {
    let without_whitespace = |pem: &str| pem.replace(char::is_whitespace, "");

    without_whitespace(one) == without_whitespace(other)
}

/// Whether images go to the registry of `--with-registry`, which only the cluster can reach.
pub async fn is_trial_registry(cluster: &Cluster, settings: &Settings) -> Result<bool> {
    let service = cluster.own::<Service>().get_opt(names::REGISTRY).await?;
    let Some(address) = service.and_then(|service| service.spec?.cluster_ip) else {
        return Ok(false);
    };

    // An IPv6 address stands in brackets.
    let repository = settings.registry.repository.trim_start_matches('[');
    Ok(repository.starts_with(&address))
}

/// A cluster has one installation, and its cluster-wide objects serve that one's namespace.
pub async fn not_elsewhere(cluster: &Cluster) -> Result<()> {
    let bindings = cluster.dynamic("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", None);
    let found = bindings.get_opt(names::CONTROLLER).await;

    if let Some(binding) = found.context("looking for an installation")?
        && let Some(namespace) = binding.data["subjects"][0]["namespace"].as_str()
        && namespace != cluster.namespace
    {
        bail!("laminate is installed in namespace {namespace}; add `-n {namespace}`");
    }
    Ok(())
}
