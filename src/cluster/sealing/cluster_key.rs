//! The cluster key: its Secret, and the keys and names that derive from it.

use anyhow::{Context, Result};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{ObjectMeta, PostParams};

use super::cipher::{KEY_LEN, Key, decrypt, derive, encrypt, random};
use crate::api::names;
use crate::cluster::{Cluster, unless};

/// The entry of the key's Secret. The suffix is the format's version.
const KEY_ENTRY: &str = "key.v1";

/// The installation's one random key. Every other key and keyed name derives from it.
#[derive(Clone, PartialEq)]
pub struct ClusterKey(Key);

impl ClusterKey {
    pub async fn read(cluster: &Cluster) -> Result<Option<Self>> {
        let name = names::CLUSTER_KEY_SECRET;
        let context = || format!("reading Secret {}/{name}", cluster.namespace);

        let secret = cluster
            .own::<Secret>()
            .get_opt(name)
            .await
            .with_context(context)?;
        secret
            .as_ref()
            .map(Self::from_secret)
            .transpose()
            .with_context(context)
    }

    pub fn from_secret(secret: &Secret) -> Result<Self> {
        let entry = secret.data.as_ref().and_then(|data| data.get(KEY_ENTRY));
        let key = entry.and_then(|entry| Key::try_from(entry.0.as_slice()).ok());

        key.map(Self).with_context(|| {
            format!("{KEY_ENTRY} is not {KEY_LEN} bytes; restore the Secret from a backup")
        })
    }

    pub fn generate() -> Result<Self> {
        random().map(Self)
    }

    pub async fn read_or_create(cluster: &Cluster) -> Result<Self> {
        if let Some(key) = Self::read(cluster).await? {
            return Ok(key);
        }
        Self::generate()?.store(cluster).await?;
        Self::read(cluster)
            .await?
            .context("the cluster key was deleted as it was made")
    }

    /// Creates the Secret unless there is one.
    pub async fn store(&self, cluster: &Cluster) -> Result<()> {
        let secret = Secret {
            metadata: ObjectMeta {
                name: Some(names::CLUSTER_KEY_SECRET.to_owned()),
                labels: Some([(names::MANAGED_BY.to_owned(), names::MANAGER.to_owned())].into()),
                ..ObjectMeta::default()
            },
            data: Some([(KEY_ENTRY.to_owned(), ByteString(self.0.to_vec()))].into()),
            immutable: Some(true),
            ..Secret::default()
        };

        let secrets = cluster.own::<Secret>();
        let created = secrets.create(&PostParams::default(), &secret).await;
        unless(409, created).context("creating the cluster key")?;

        Ok(())
    }

    /// The key under which images name their secrets.
    pub fn naming_key(&self) -> Key {
        derive(&self.0, "naming", b"")
    }

    /// A short name for `bytes` from which they cannot be guessed.
    pub fn fingerprint(&self, bytes: &[u8]) -> String {
        hex::encode(&derive(&self.0, "fingerprint", bytes)[..8])
    }

    /// A revision's per-node content. Its key is never granted to a node.
    pub fn seal_content(&self, id: &str, content: Vec<u8>) -> Result<Vec<u8>> {
        encrypt(&derive(&self.0, "content", id.as_bytes()), id, content)
    }

    pub fn open_content(&self, id: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        decrypt(&derive(&self.0, "content", id.as_bytes()), id, sealed)
            .context("it was altered, or the cluster key was")
    }

    pub(super) fn key_of(&self, config_map: &str) -> Key {
        derive(&self.0, "sealing", config_map.as_bytes())
    }
}

#[cfg(test)]
impl ClusterKey {
    pub fn fixed(byte: u8) -> Self {
        Self([byte; KEY_LEN])
    }
}
