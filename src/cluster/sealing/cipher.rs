//! Symmetric keys: making them, deriving one from another, and encrypting under them.

use anyhow::Result;
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::{hmac, rand};

pub const KEY_LEN: usize = 32;

pub type Key = [u8; KEY_LEN];

pub fn random() -> Result<Key> {
    let mut key = [0; KEY_LEN];
    rand::fill(&mut key)?;
    Ok(key)
}

pub fn derive(key: &[u8], purpose: &str, input: &[u8]) -> Key {
    let mut mac = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, key));
    for part in [purpose.as_bytes(), b"\0", input] {
        mac.update(part);
    }
    let mut derived = [0; KEY_LEN];
    derived.copy_from_slice(mac.sign().as_ref());
    derived
}

/// The nonce, then the ciphertext. It opens only under the same `name`.
pub fn encrypt(key: &Key, name: &str, mut plain: Vec<u8>) -> Result<Vec<u8>> {
    let nonce = RandomizedNonceKey::new(&AES_256_GCM, key)?
        .seal_in_place_append_tag(Aad::from(name), &mut plain)?;
    Ok([&nonce.as_ref()[..], &plain].concat())
}

pub fn decrypt(key: &[u8], name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
    let (nonce, rest) = sealed.split_at_checked(NONCE_LEN)?;
    let (nonce, mut buffer) = (Nonce::try_assume_unique_for_key(nonce).ok()?, rest.to_vec());
    let key = RandomizedNonceKey::new(&AES_256_GCM, key).ok()?;
    Some(
        key.open_in_place(nonce, Aad::from(name), &mut buffer)
            .ok()?
            .to_vec(),
    )
}
