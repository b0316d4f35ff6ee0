//! What must be true before an installation can work. `install` and `doctor` both ask.

use anyhow::{Context, Result, ensure};

use crate::api::image_name::Name;
use crate::api::names;
use crate::api::settings::Settings;
use crate::cluster::Cluster;
use crate::registry::signing::Verifier;
use crate::registry::{Registry, logged_progress};

/// Admission policies, and the node's name in a pod's token, came with 1.30.
const OLDEST_MINOR: u32 = 30;

pub async fn version(cluster: &Cluster) -> Result<String> {
    let info = cluster
        .client
        .apiserver_version()
        .await
        .context("reaching the cluster")?;
    let minor: u32 = info.minor.trim_end_matches('+').parse().unwrap_or(0);
    ensure!(
        minor >= OLDEST_MINOR,
        "the cluster is {}, and laminate needs 1.{OLDEST_MINOR} or later; upgrade it",
        info.git_version
    );
    Ok(format!("Kubernetes {}", info.git_version))
}

/// Every Secret and ConfigMap that the settings name can be read and understood.
pub async fn references(cluster: &Cluster, settings: &Settings) -> Result<String> {
    cluster
        .access(
            settings,
            &[
                &settings.registry.push_secret,
                &settings.registry.pull_secret,
            ],
        )
        .await?;
    for volume in settings.builds.volumes() {
        crate::build::volume_contents(cluster, &volume).await?;
    }
    let has_keys = Verifier::new(&settings.signing.public_keys)?.is_some();
    if let Some(signer) = cluster.signer(settings).await? {
        let same = |a: &str, b: &str| {
            a.split_whitespace().collect::<String>() == b.split_whitespace().collect::<String>()
        };
        let is_trusted = signer.public_keys()?.iter().any(|own| {
            settings
                .signing
                .public_keys
                .iter()
                .any(|key| same(own, key))
        });
        ensure!(
            has_keys && is_trusted,
            "signing.publicKeys has none of the keys that sign; run `laminate install --signing-secret` again"
        );
    }
    Ok("the Secrets and ConfigMaps that the settings name exist".to_owned())
}

/// Asked from where this command runs, with the controller's login.
pub async fn registry(cluster: &Cluster, settings: &Settings) -> Result<String> {
    let repository = &settings.registry.repository;
    ensure!(
        !repository.is_empty(),
        "no registry is set; pass --registry HOST/PATH, or --with-registry for a first try"
    );
    let name: Name = settings
        .registry
        .repository_of(names::DEFAULT_BASE_STREAM)
        .parse()
        .context("--registry")?;
    ensure!(
        name.repository().starts_with(repository.as_str()),
        "--registry {repository} has no host; write it like registry.example.com/laminate"
    );
    let access = cluster
        .access(
            settings,
            &[
                &settings.registry.push_secret,
                &settings.registry.pull_secret,
            ],
        )
        .await?;
    let registry = Registry::new(access, logged_progress());
    registry.check_push(&name).await?;
    if let Some(base) = &settings.base {
        registry
            .manifest(&base.parse().context("--base")?)
            .await
            .context("--base")?;
    }
    Ok(format!("{repository} accepts a push"))
}

/// Whether images go to the registry of `--with-registry`, which only the cluster can reach.
pub async fn is_trial_registry(cluster: &Cluster, settings: &Settings) -> Result<bool> {
    let service = cluster
        .own::<k8s_openapi::api::core::v1::Service>()
        .get_opt(names::REGISTRY)
        .await?;
    Ok(service
        .and_then(|service| service.spec?.cluster_ip)
        .is_some_and(|address| {
            settings
                .registry
                .repository
                .trim_start_matches('[')
                .starts_with(&address)
        }))
}

/// A cluster has one installation, and its cluster-wide objects serve that one's namespace.
pub async fn not_elsewhere(cluster: &Cluster) -> Result<()> {
    let bindings = cluster.dynamic("rbac.authorization.k8s.io/v1", "ClusterRoleBinding", None);
    let binding = bindings
        .get_opt(crate::api::names::CONTROLLER)
        .await
        .context("looking for an installation")?;
    let other = binding
        .as_ref()
        .and_then(|binding| binding.data["subjects"][0]["namespace"].as_str());
    match other.filter(|other| *other != cluster.namespace) {
        Some(other) => {
            anyhow::bail!("laminate is installed in namespace {other}; add `-n {other}`")
        }
        None => Ok(()),
    }
}
