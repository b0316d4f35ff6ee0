//! Secrets as the plain text that is encrypted.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use crate::config::rendered::SecretId;
use crate::config::secrets::Secrets;

pub fn encode(secrets: &Secrets) -> Result<Vec<u8>> {
    let encoded: BTreeMap<&SecretId, String> = secrets
        .iter()
        .map(|(id, bytes)| (id, BASE64.encode(bytes)))
        .collect();

    Ok(serde_json::to_vec(&encoded)?)
}

pub fn decode(plain: &[u8]) -> Result<Secrets> {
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
