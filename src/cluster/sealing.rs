//! Carries secrets to the nodes of one pool, and to no others.
//!
//! Every daemon shares one ServiceAccount, so RBAC cannot tell pools apart. Instead an image's
//! secrets are encrypted into one ConfigMap, under a key that belongs to that ConfigMap alone.
//! Each daemon publishes an X25519 public key on its own Node, and the controller grants the
//! ConfigMap's key to the nodes that are to run the image.
//!
//! A grant is that key under HPKE (RFC 9180). The first release wrapped it by hand, and that form
//! is still read, and still made for a daemon that reads no other.
//!
//! A node's own secrets are few, and go straight into its order under HPKE. No other node can be
//! granted them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use aws_lc_rs::{hmac, rand};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::api::{ObjectMeta, PostParams};
use rustls::crypto::aws_lc_rs::hpke::DH_KEM_X25519_HKDF_SHA256_AES_256;
use rustls::crypto::hpke::{EncapsulatedSecret, Hpke, HpkePrivateKey, HpkePublicKey};

use super::{Cluster, refusal};
use crate::api::names;
use crate::api::node::{Grant, OwnSecrets, Report};
use crate::config::rendered::SecretId;
use crate::config::secrets::Secrets;

/// The newest format of a grant.
pub const GRANT_VERSION: u32 = 2;
static HPKE: &dyn Hpke = DH_KEM_X25519_HKDF_SHA256_AES_256;
const HPKE_INFO: &[u8] = b"laminate grant v2";
const OWN_HPKE_INFO: &[u8] = b"laminate own secrets v1";

const KEY_LEN: usize = 32;
/// The entry of the cluster key's Secret, and of a sealed ConfigMap. The suffix is the format's
/// version.
const KEY_ENTRY: &str = "key.v1";
const SEALED_ENTRY: &str = "sealed.v1";
/// What a ConfigMap holds, less room for its metadata.
const SEALED_LIMIT: usize = 1_000_000;
/// Label on the ConfigMaps made here.
pub const SEALED_LABEL: &str = "laminate.dev/sealed";

type Key = [u8; KEY_LEN];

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
        match cluster
            .own::<Secret>()
            .create(&PostParams::default(), &secret)
            .await
        {
            Err(error) if refusal(&error) != Some(409) => {
                Err(error).context("creating the cluster key")
            }
            _ => Ok(()),
        }
    }

    /// The key under which images name their secrets.
    pub fn naming_key(&self) -> Key {
        derive(&self.0, "naming", b"")
    }

    /// A short name for `bytes` from which they cannot be guessed.
    pub fn fingerprint(&self, bytes: &[u8]) -> String {
        hex::encode(&derive(&self.0, "fingerprint", bytes)[..8])
    }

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
        let sealed = encrypt(&self.key_of(&name), &name, encode(secrets)?)?;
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

    /// Lets the daemon that sent the report open one ConfigMap. No two grants are alike.
    pub fn grant(&self, config_map: &str, recipient: &Report) -> Result<Grant> {
        let public_key = BASE64
            .decode(&recipient.public_key)
            .context("the node's public key is not base64")?;
        let key = self.key_of(config_map);

        let (version, sealed) = if recipient.grant_version >= Some(GRANT_VERSION) {
            let (encapsulated, sealed) = HPKE.seal(
                HPKE_INFO,
                config_map.as_bytes(),
                &key,
                &HpkePublicKey(public_key),
            )?;
            (Some(GRANT_VERSION), [encapsulated.0, sealed].concat())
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

    /// A revision's per-node content. Its key is never granted to a node.
    pub fn seal_content(&self, id: &str, content: Vec<u8>) -> Result<Vec<u8>> {
        encrypt(&derive(&self.0, "content", id.as_bytes()), id, content)
    }

    pub fn open_content(&self, id: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        decrypt(&derive(&self.0, "content", id.as_bytes()), id, sealed)
            .context("it was altered, or the cluster key was")
    }

    fn key_of(&self, config_map: &str) -> Key {
        derive(&self.0, "sealing", config_map.as_bytes())
    }
}

/// For the daemon that sent the report. `variant` is the digest of the image that names them.
pub fn seal_own(secrets: &Secrets, variant: &str, recipient: &Report) -> Result<OwnSecrets> {
    let public_key = BASE64
        .decode(&recipient.public_key)
        .context("the node's public key is not base64")?;

    let (encapsulated, sealed) = HPKE.seal(
        OWN_HPKE_INFO,
        variant.as_bytes(),
        &encode(secrets)?,
        &HpkePublicKey(public_key),
    )?;
    Ok(OwnSecrets {
        variant: variant.to_owned(),
        recipient: recipient.public_key.clone(),
        sealed: BASE64.encode([encapsulated.0, sealed].concat()),
    })
}

/// A daemon's key pair. The private half never leaves its host.
#[derive(Clone)]
pub struct NodeKey {
    private: Key,
    public: Vec<u8>,
}

impl NodeKey {
    pub fn generate() -> Result<Self> {
        Self::from_bytes(&random()?)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let private = Key::try_from(bytes)
            .map_err(|_| anyhow!("a node key is {KEY_LEN} bytes, not {}", bytes.len()))?;
        let public = PrivateKey::from_private_key(&X25519, &private)?
            .compute_public_key()?
            .as_ref()
            .to_vec();
        Ok(Self { private, public })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.private.to_vec()
    }

    pub fn public(&self) -> String {
        BASE64.encode(&self.public)
    }

    /// The key that this pair shares with `peer`, bound to both public keys by `transcript`.
    fn agree(&self, peer: &[u8], transcript: &[u8]) -> Result<Key> {
        let ours = PrivateKey::from_private_key(&X25519, &self.private)?;
        let invalid = anyhow!("the public key is not an X25519 key");
        agreement::agree(
            &ours,
            UnparsedPublicKey::new(&X25519, peer),
            invalid,
            |shared| Ok(derive(shared, "grant", transcript)),
        )
    }

    /// The secrets in the ConfigMap that the grant is for.
    pub fn open(&self, grant: &Grant, config_map: &ConfigMap) -> Result<Secrets> {
        let key = self.unwrap_key(grant)?;

        open(&key, &grant.config_map, config_map)
    }

    pub fn open_own(&self, own: &OwnSecrets) -> Result<Secrets> {
        const NOT_OURS: &str = "the secrets in its order are not for this node";

        let bytes = BASE64.decode(&own.sealed).context(NOT_OURS)?;
        let (ephemeral, sealed) = bytes.split_at_checked(KEY_LEN).context(NOT_OURS)?;

        let plain = HPKE.open(
            &EncapsulatedSecret(ephemeral.to_vec()),
            OWN_HPKE_INFO,
            own.variant.as_bytes(),
            sealed,
            &HpkePrivateKey::from(self.to_bytes()),
        );
        decode(&plain.ok().context(NOT_OURS)?)
    }

    /// Both forms start with the sender's one-time public key.
    fn unwrap_key(&self, grant: &Grant) -> Result<Vec<u8>> {
        let bytes = BASE64.decode(&grant.sealed_key)?;
        let (ephemeral, sealed) = bytes
            .split_at_checked(KEY_LEN)
            .context("the grant is cut short")?;

        let key = match grant.version {
            Some(GRANT_VERSION) => {
                let encapsulated = EncapsulatedSecret(ephemeral.to_vec());
                let private = HpkePrivateKey::from(self.to_bytes());
                HPKE.open(
                    &encapsulated,
                    HPKE_INFO,
                    grant.config_map.as_bytes(),
                    sealed,
                    &private,
                )
                .ok()
            }
            None => {
                let wrapping = self.agree(ephemeral, &[ephemeral, &self.public].concat())?;
                decrypt(&wrapping, &grant.config_map, sealed)
            }
            Some(version) => bail!("the grant has format {version}; upgrade the daemon"),
        };

        key.context("the grant is not for this node")
    }
}

fn open(key: &[u8], name: &str, config_map: &ConfigMap) -> Result<Secrets> {
    let Some(sealed) = config_map
        .binary_data
        .as_ref()
        .and_then(|data| data.get(SEALED_ENTRY))
    else {
        bail!("it has no entry {SEALED_ENTRY}; if the controller is newer, upgrade the daemon");
    };
    let plain = decrypt(key, name, &sealed.0).context("it was altered, or the cluster key was")?;

    decode(&plain)
}

fn encode(secrets: &Secrets) -> Result<Vec<u8>> {
    let encoded: BTreeMap<&SecretId, String> = secrets
        .iter()
        .map(|(id, bytes)| (id, BASE64.encode(bytes)))
        .collect();

    Ok(serde_json::to_vec(&encoded)?)
}

fn decode(plain: &[u8]) -> Result<Secrets> {
    // A parser's message could quote the plain text.
    let encoded: BTreeMap<SecretId, String> = serde_json::from_slice(plain)
        .ok()
        .context("it is malformed")?;

    let mut secrets = Secrets::new();
    for (id, text) in encoded {
        secrets.insert(
            id,
            BASE64.decode(text).ok().context("it is malformed")?.into(),
        );
    }
    Ok(secrets)
}

fn wrap_as_first_release(public_key: &[u8], config_map: &str, key: &Key) -> Result<Vec<u8>> {
    let ephemeral = NodeKey::generate()?;
    let wrapping = ephemeral.agree(public_key, &[&ephemeral.public, public_key].concat())?;
    let sealed = encrypt(&wrapping, config_map, key.to_vec())?;

    Ok([ephemeral.public, sealed].concat())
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

fn random() -> Result<Key> {
    let mut key = [0; KEY_LEN];
    rand::fill(&mut key)?;
    Ok(key)
}

fn derive(key: &[u8], purpose: &str, input: &[u8]) -> Key {
    let mut mac = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    for part in [purpose.as_bytes(), b"\0", input] {
        mac.update(part);
    }
    let mut derived = [0; KEY_LEN];
    derived.copy_from_slice(mac.sign().as_ref());
    derived
}

/// The nonce, then the ciphertext. It opens only under the same `name`.
fn encrypt(key: &Key, name: &str, mut plain: Vec<u8>) -> Result<Vec<u8>> {
    let nonce = RandomizedNonceKey::new(&AES_256_GCM, key)?
        .seal_in_place_append_tag(Aad::from(name), &mut plain)?;
    Ok([&nonce.as_ref()[..], &plain].concat())
}

fn decrypt(key: &[u8], name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, rest) = sealed.split_at_checked(NONCE_LEN)?;
    let (nonce, mut buffer) = (Nonce::try_assume_unique_for_key(nonce).ok()?, rest.to_vec());
    let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
    Some(
        key.open_in_place(nonce, Aad::from(name), &mut buffer)
            .ok()?
            .to_vec(),
    )
}

#[cfg(test)]
impl ClusterKey {
    pub fn fixed(byte: u8) -> Self {
        Self([byte; KEY_LEN])
    }
}

#[cfg(test)]
mod tests {
    use kube::ResourceExt;

    use super::*;

    /// What a daemon of the first release says, and one of this.
    const VERSIONS: [Option<u32>; 2] = [None, Some(GRANT_VERSION)];

    fn secrets() -> Secrets {
        [("id".to_owned(), bytes::Bytes::from_static(b"hunter2"))].into()
    }

    fn report(public_key: String, grant_version: Option<u32>) -> Report {
        Report {
            public_key,
            grant_version,
            ..Report::default()
        }
    }

    #[test]
    fn a_grant_is_in_the_format_that_its_node_reads_and_opens_for_that_node_alone() {
        let cluster = ClusterKey::fixed(1);
        let node = NodeKey::generate().unwrap();
        let restarted = NodeKey::from_bytes(&node.to_bytes()).unwrap();
        let sealed = cluster.seal("worker", &secrets()).unwrap();

        for version in VERSIONS {
            let grant = cluster
                .grant(&sealed.name_any(), &report(node.public(), version))
                .unwrap();

            assert_eq!(grant.version, version);
            assert_eq!(restarted.open(&grant, &sealed).unwrap(), secrets());
            assert!(NodeKey::generate().unwrap().open(&grant, &sealed).is_err());
        }
    }

    #[test]
    fn a_grant_does_not_open_another_pools_config_map() {
        let cluster = ClusterKey::fixed(1);
        let node = NodeKey::generate().unwrap();
        let ours = cluster.seal("worker", &secrets()).unwrap();
        let theirs = cluster.seal("infra", &secrets()).unwrap();

        for version in VERSIONS {
            let grant = cluster
                .grant(&ours.name_any(), &report(node.public(), version))
                .unwrap();
            let renamed = Grant {
                config_map: theirs.name_any(),
                ..grant.clone()
            };

            assert!(node.open(&grant, &theirs).is_err());
            assert!(node.open(&renamed, &theirs).is_err());
        }
    }

    #[test]
    fn a_malformed_public_key_is_an_error() {
        for version in VERSIONS {
            for key in ["", "!", "AAAA", &BASE64.encode([0; KEY_LEN])] {
                let grant = ClusterKey::fixed(1).grant("name", &report(key.into(), version));

                assert!(grant.is_err(), "{key:?}");
            }
        }
    }
}
