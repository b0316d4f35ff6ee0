//! A node's own secrets, which are few, and go straight into its order under HPKE.
//!
//! No other node can be granted them.

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::cipher::KEY_LEN;
use super::encoding;
use super::node_key::{self, NodeKey};
use crate::api::node::{OwnSecrets, Report};
use crate::config::secrets::Secrets;

const OWN_HPKE_INFO: &[u8] = b"laminate own secrets v1";

/// For the daemon that sent the report. `variant` is the digest of the image that names them.
pub fn seal_own(secrets: &Secrets, variant: &str, recipient: &Report) -> Result<OwnSecrets> {
    let public_key = node_key::public_key_of(recipient)?;
    let plain = encoding::encode(secrets)?;
    let sealed = node_key::seal_for(public_key, OWN_HPKE_INFO, variant, &plain)?;

    Ok(OwnSecrets {
        variant: variant.to_owned(),
        recipient: recipient.public_key.clone(),
        sealed: BASE64.encode(sealed),
    })
}

impl NodeKey {
    pub fn open_own(&self, own: &OwnSecrets) -> Result<Secrets> {
        const NOT_OURS: &str = "the secrets in its order are not for this node";

        let bytes = BASE64.decode(&own.sealed).context(NOT_OURS)?;
        let (ephemeral, sealed) = bytes.split_at_checked(KEY_LEN).context(NOT_OURS)?;

        let plain = self.unseal(OWN_HPKE_INFO, &own.variant, ephemeral, sealed);
        encoding::decode(&plain.context(NOT_OURS)?)
    }
}
