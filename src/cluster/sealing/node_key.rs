//! A daemon's key pair, and encrypting for it with HPKE.

use anyhow::{Context, Result, anyhow};
use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rustls::crypto::aws_lc_rs::hpke::DH_KEM_X25519_HKDF_SHA256_AES_256;
use rustls::crypto::hpke::{EncapsulatedSecret, Hpke, HpkePrivateKey, HpkePublicKey};

use super::cipher::{KEY_LEN, Key, derive, random};
use crate::api::node::Report;

static HPKE: &dyn Hpke = DH_KEM_X25519_HKDF_SHA256_AES_256;

/// A daemon's key pair. The private half never leaves its host.
#[derive(Clone)]
pub struct NodeKey {
    private: Key,
    pub(super) public: Vec<u8>,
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
    pub(super) fn agree(&self, peer: &[u8], transcript: &[u8]) -> Result<Key> {
        let ours = PrivateKey::from_private_key(&X25519, &self.private)?;
        let invalid = anyhow!("the public key is not an X25519 key");
        agreement::agree(
            &ours,
            UnparsedPublicKey::new(&X25519, peer),
            invalid,
            |shared| Ok(derive(shared, "grant", transcript)),
        )
    }

    /// Opens the two parts of what [`seal_for`] made. `None` if it is not for this key.
    pub(super) fn unseal(
        &self,
        info: &[u8],
        name: &str,
        ephemeral: &[u8],
        sealed: &[u8],
    ) -> Option<Vec<u8>> {
        let encapsulated = EncapsulatedSecret(ephemeral.to_vec());
        let private = HpkePrivateKey::from(self.to_bytes());

        let plain = HPKE.open(&encapsulated, info, name.as_bytes(), sealed, &private);
        plain.ok()
    }
}

pub fn public_key_of(report: &Report) -> Result<Vec<u8>> {
    BASE64
        .decode(&report.public_key)
        .context("the node's public key is not base64")
}

/// A one-time public key, then the ciphertext. It opens only under the same `info` and `name`.
pub fn seal_for(public_key: Vec<u8>, info: &[u8], name: &str, plain: &[u8]) -> Result<Vec<u8>> {
    let recipient = HpkePublicKey(public_key);
    let (ephemeral, sealed) = HPKE.seal(info, name.as_bytes(), plain, &recipient)?;

    Ok([ephemeral.0, sealed].concat())
}
