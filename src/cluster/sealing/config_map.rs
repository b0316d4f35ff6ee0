//! An image's secrets, encrypted into a ConfigMap under a key of its own.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::ObjectMeta;

use super::cipher::{decrypt, encrypt};
use super::cluster_key::ClusterKey;
use super::encoding;
use crate::api::names;
use crate::config::secrets::Secrets;

/// The suffix is the format's version.
const SEALED_ENTRY: &str = "sealed.v1";
/// What a ConfigMap holds, less room for its metadata.
const SEALED_LIMIT: usize = 1_000_000;
/// Label on the ConfigMaps made here.
pub const SEALED_LABEL: &str = "laminate.dev/sealed";

impl ClusterKey {
    /// The name of the ConfigMap that holds these secrets of a pool.
    pub fn config_map_name(&self, pool: &str, secrets: &Secrets) -> String {
        let ids: Vec<&str> = secrets.keys().map(String::as_str).collect();
        format!(
            "{pool}-secrets-{}",
            self.fingerprint(ids.join(",").as_bytes())
        )
    }

    pub fn seal(&self, pool: &str, secrets: &Secrets) -> Result<ConfigMap> {
        let name = self.config_map_name(pool, secrets);
        let sealed = encrypt(&self.key_of(&name), &name, encoding::encode(secrets)?)?;
        ensure!(
            sealed.len() <= SEALED_LIMIT,
            "the pool's secret files come to {} bytes when encoded, and the limit is \
             {SEALED_LIMIT}; narrow spec.secretPaths",
            sealed.len()
        );
        let labels = [
            (names::MANAGED_BY, names::MANAGER),
            (names::POOL, pool),
            (SEALED_LABEL, "true"),
        ];
        Ok(ConfigMap {
            metadata: ObjectMeta {
                name: Some(name),
                labels: Some(
                    labels
                        .map(|(key, value)| (key.to_owned(), value.to_owned()))
                        .into(),
                ),
                ..ObjectMeta::default()
            },
            binary_data: Some([(SEALED_ENTRY.to_owned(), ByteString(sealed))].into()),
            immutable: Some(true),
            ..ConfigMap::default()
        })
    }

    pub fn open(&self, config_map: &ConfigMap) -> Result<Secrets> {
        let name = config_map.metadata.name.as_deref().unwrap_or_default();

        open(&self.key_of(name), name, config_map)
    }
}

pub fn open(key: &[u8], name: &str, config_map: &ConfigMap) -> Result<Secrets> {
    let Some(sealed) = config_map
        .binary_data
        .as_ref()
        .and_then(|data| data.get(SEALED_ENTRY))
    else {
        bail!("it has no entry {SEALED_ENTRY}; if the controller is newer, upgrade the daemon");
    };
    let plain = decrypt(key, name, &sealed.0).context("it was altered, or the cluster key was")?;

    encoding::decode(&plain)
}
