//! The registry access and the signing keys that the settings describe.
//!
//! The settings only name Secrets and ConfigMaps in laminate's namespace. This reads them into the
//! types that `registry` takes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::Api;

use super::{Cluster, unless};
use crate::api::names::{OPENSHIFT_CONFIG, OPENSHIFT_PULL_SECRET};
use crate::api::settings::Settings;
use crate::api::stream::BASES_REPOSITORY;
use crate::registry::access::Access;
use crate::registry::credentials::Credentials;
use crate::registry::mirrors::Mirrors;
use crate::registry::signing::Signer;

impl Cluster {
    /// Access with the logins of these Secrets, the first winning.
    pub async fn access(&self, settings: &Settings, secrets: &[&Option<String>]) -> Result<Access> {
        let registry = &settings.registry;
        let mut access = Access {
            insecure: registry.insecure.clone(),
            proxy: settings.proxy.clone(),
            copies: registry.repository_of(BASES_REPOSITORY).parse().ok(),
            ..Access::default()
        };

        let names: Vec<&String> = secrets.iter().copied().flatten().collect();
        for name in names {
            let credentials = self.credentials(name).await?;
            access.credentials.fall_back_on(credentials);
        }

        if let Some(name) = &registry.ca_config_map {
            access.authorities = self.config_map(name).await?.into_values().collect();
        }

        if let Some(name) = &registry.mirrors_config_map {
            let data = self.config_map(name).await?;
            let place = || format!("ConfigMap {}/{name}, key registries.conf", self.namespace);
            access.mirrors = mirrors_in(&data).with_context(place)?;
        }

        Ok(access)
    }

    /// The login that pushes comes first, and the nodes' may know the base's registry.
    pub async fn controller_access(&self, settings: &Settings) -> Result<Access> {
        let registry = &settings.registry;
        let secrets = [&registry.push_secret, &registry.pull_secret];

        Ok(Access {
            pushes_to: Some(registry.repository.trim_end_matches('/').to_owned()),
            ..self.access(settings, &secrets).await?
        })
    }

    /// OpenShift's global pull secret, with which the MCO pulls. `None` if there is none, or it may
    /// not be read.
    pub async fn openshift_logins(&self) -> Result<Option<Credentials>> {
        let secrets: Api<Secret> = Api::namespaced(self.client.clone(), OPENSHIFT_CONFIG);
        let place = || format!("Secret {OPENSHIFT_CONFIG}/{OPENSHIFT_PULL_SECRET}");

        let found = unless(403, secrets.get_opt(OPENSHIFT_PULL_SECRET).await);
        let Some(secret) = found.with_context(place)?.flatten() else {
            return Ok(None);
        };

        credentials_in(&entries(secret))
            .map(Some)
            .with_context(place)
    }

    pub async fn credentials(&self, name: &str) -> Result<Credentials> {
        let data = self.secret(name).await?;

        credentials_in(&data).with_context(|| format!("Secret {}/{name}", self.namespace))
    }

    pub async fn signer(&self, settings: &Settings) -> Result<Option<Signer>> {
        let Some(name) = &settings.signing.key_secret else {
            return Ok(None);
        };
        let data = self.secret(name).await?;

        let keys: Vec<(&str, &[u8])> = data
            .iter()
            .filter(|(key, _)| key.ends_with(".key"))
            .map(|(key, pem)| (key.as_str(), pem.as_slice()))
            .collect();
        ensure!(
            !keys.is_empty(),
            "Secret {}/{name} has no key whose name ends in .key; add one",
            self.namespace
        );

        Signer::new(keys)
            .map(Some)
            .with_context(|| format!("Secret {}/{name}", self.namespace))
    }

    pub async fn secret(&self, name: &str) -> Result<BTreeMap<String, Vec<u8>>> {
        self.named::<Secret>(name).await.map(entries)
    }

    pub async fn config_map(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let config_map = self.named::<ConfigMap>(name).await?;

        Ok(config_map.data.unwrap_or_default())
    }
}

fn entries(secret: Secret) -> BTreeMap<String, Vec<u8>> {
    let data = secret.data.unwrap_or_default();

    data.into_iter()
        .map(|(key, bytes)| (key, bytes.0))
        .collect()
}

fn mirrors_in(config_map: &BTreeMap<String, String>) -> Result<Mirrors> {
    let text = config_map
        .get("registries.conf")
        .context("the key is missing")?;

    Mirrors::parse(text)
}

fn credentials_in(secret: &BTreeMap<String, Vec<u8>>) -> Result<Credentials> {
    let file = secret.get(".dockerconfigjson").or(secret.get(".dockercfg"));
    let file = file.context(
        "it has no key .dockerconfigjson; make it with `kubectl create secret docker-registry`",
    )?;

    Credentials::parse(file)
}
