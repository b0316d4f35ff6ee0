//! The registry access and the signing keys that the settings describe.
//!
//! The settings only name Secrets and ConfigMaps in laminate's namespace. This reads them into the
//! types that `registry` takes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use super::Cluster;
use crate::api::settings::Settings;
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
        let secret = self.named::<Secret>(name).await?;
        let data = secret.data.unwrap_or_default();

        Ok(data
            .into_iter()
            .map(|(key, bytes)| (key, bytes.0))
            .collect())
    }

    pub async fn config_map(&self, name: &str) -> Result<BTreeMap<String, String>> {
        let config_map = self.named::<ConfigMap>(name).await?;

        Ok(config_map.data.unwrap_or_default())
    }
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
