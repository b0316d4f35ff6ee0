//! Gives one node the key of one sealed ConfigMap.
//!
//! A grant is that key under HPKE (RFC 9180). The first release wrapped it by hand, and that form
//! is still read, and still made for a daemon that reads no other.

use anyhow::{Context, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use k8s_openapi::api::core::v1::ConfigMap;

use super::cipher::{KEY_LEN, Key, decrypt, encrypt};
use super::cluster_key::ClusterKey;
use super::config_map;
use super::node_key::{self, NodeKey};
use crate::api::node::{Grant, Report};
use crate::cluster::Cluster;
use crate::config::secrets::Secrets;

/// The newest format of a grant.
pub const GRANT_VERSION: u32 = 2;
const HPKE_INFO: &[u8] = b"laminate grant v2";

impl ClusterKey {
    /// Lets the daemon that sent the report open one ConfigMap. No two grants are alike.
    pub fn grant(&self, config_map: &str, recipient: &Report) -> Result<Grant> {
        let public_key = node_key::public_key_of(recipient)?;
        let key = self.key_of(config_map);

        let (version, sealed) = if recipient.grant_version >= Some(GRANT_VERSION) {
            let sealed = node_key::seal_for(public_key, HPKE_INFO, config_map, &key)?;
            (Some(GRANT_VERSION), sealed)
        } else {
            (None, wrap_as_first_release(&public_key, config_map, &key)?)
        };

        Ok(Grant {
            config_map: config_map.to_owned(),
            recipient: recipient.public_key.clone(),
            sealed_key: BASE64.encode(sealed),
            version,
        })
    }
}

impl NodeKey {
    /// The secrets in the ConfigMap that the grant is for.
    pub fn open(&self, grant: &Grant, config_map: &ConfigMap) -> Result<Secrets> {
        let key = self.unwrap_key(grant)?;

        config_map::open(&key, &grant.config_map, config_map)
    }

    /// Both forms start with the sender's one-time public key.
    fn unwrap_key(&self, grant: &Grant) -> Result<Vec<u8>> {
        let bytes = BASE64.decode(&grant.sealed_key)?;
        let (ephemeral, sealed) = bytes
            .split_at_checked(KEY_LEN)
            .context("the grant is cut short")?;

        let key = match grant.version {
            Some(GRANT_VERSION) => self.unseal(HPKE_INFO, &grant.config_map, ephemeral, sealed),
            None => {
                let wrapping = self.agree(ephemeral, &[ephemeral, &self.public].concat())?;
                decrypt(&wrapping, &grant.config_map, sealed)
            }
            Some(version) => bail!("the grant has format {version}; upgrade the daemon"),
        };

        key.context("the grant is not for this node")
    }
}

/// The secrets that `grant` gives this node.
pub async fn fetch(cluster: &Cluster, grant: &Grant, key: &NodeKey) -> Result<Secrets> {
    let context = || {
        format!(
            "reading the image's secrets from ConfigMap {}/{}",
            cluster.namespace, grant.config_map
        )
    };
    let config_map = cluster
        .own::<ConfigMap>()
        .get(&grant.config_map)
        .await
        .with_context(context)?;
    key.open(grant, &config_map).with_context(context)
}

fn wrap_as_first_release(public_key: &[u8], config_map: &str, key: &Key) -> Result<Vec<u8>> {
    let ephemeral = NodeKey::generate()?;
    let wrapping = ephemeral.agree(public_key, &[&ephemeral.public, public_key].concat())?;
    let sealed = encrypt(&wrapping, config_map, key.to_vec())?;

    Ok([ephemeral.public, sealed].concat())
}
