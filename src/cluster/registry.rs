//! The registry access and the signing keys that the settings describe.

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
        let (proxy, settings) = (settings.proxy.clone(), &settings.registry);
        let mut access = Access {
            insecure: settings.insecure.clone(),
            proxy,
            ..Access::default()
        };
        let names: Vec<&String> = secrets.iter().copied().flatten().collect();
        for name in names {
            access
                .credentials
                .fall_back_on(self.credentials(name).await?);
        }
        if let Some(name) = &settings.ca_config_map {
            access.authorities = self.config_map(name).await?.into_values().collect();
        }
        if let Some(name) = &settings.mirrors_config_map {
            let text = self.config_map(name).await?.remove("registries.conf");
            let mirrors = text
                .context("the key is missing")
                .and_then(|text| Mirrors::parse(&text));
            access.mirrors = mirrors.with_context(|| {
                format!("ConfigMap {}/{name}, key registries.conf", self.namespace)
            })?;
        }
        Ok(access)
    }

    pub async fn credentials(&self, name: &str) -> Result<Credentials> {
        let data = self.secret(name).await?;
        let file = [".dockerconfigjson", ".dockercfg"]
            .iter()
            .find_map(|key| data.get(*key));
        let file = file.context(
            "it has no key .dockerconfigjson; make it with `kubectl create secret docker-registry`",
        );
        file.and_then(|file| Credentials::parse(file))
            .with_context(|| format!("Secret {}/{name}", self.namespace))
    }

    pub async fn signer(&self, settings: &Settings) -> Result<Option<Signer>> {
        let Some(name) = &settings.signing.key_secret else {
            return Ok(None);
        };
        let data = self.secret(name).await?;
        let keys = data
            .iter()
            .filter(|(key, _)| key.ends_with(".key"))
            .map(|(key, pem)| (key.as_str(), pem.as_slice()));
        let keys: Vec<(&str, &[u8])> = keys.collect();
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
        Ok(secret
            .data
            .unwrap_or_default()
            .into_iter()
            .map(|(key, bytes)| (key, bytes.0))
            .collect())
    }

    pub async fn config_map(&self, name: &str) -> Result<BTreeMap<String, String>> {
        Ok(self
            .named::<ConfigMap>(name)
            .await?
            .data
            .unwrap_or_default())
    }
}
