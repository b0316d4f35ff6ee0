//! Signatures in a Sigstore bundle, which is what cosign 3 makes by default.
//!
//! A bundle is the layer of a manifest that refers to the image. It holds a statement about the
//! image's digest, in a signed DSSE envelope. `signing` has the earlier format, and the keys.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;

use super::signing::{MAX_PAYLOAD, Signature};
use super::{Registry, unless_absent};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;

/// A version follows.
const MEDIA_TYPE: &str = "application/vnd.dev.sigstore.bundle";
const STATEMENT: &str = "application/vnd.in-toto+json";
/// The same key may attest other things, such as a failed scan, and those are no approval.
const SIGNING: &str = "https://sigstore.dev/cosign/sign/v1";
const MAX_REFERRERS: usize = 100;

/// Those that say that this image is signed. None is checked here.
pub async fn signatures(registry: &Registry, image: &ImageRef) -> Result<Vec<Signature>> {
    let name = Name::from(image);
    let mut signatures = Vec::new();

    for referrer in registry.referrers(image).await?.iter().take(MAX_REFERRERS) {
        let manifest = registry.manifest(&name.at(&referrer.digest)).await;
        let Some(manifest) = unless_absent(manifest)? else {
            continue;
        };

        for layer in manifest.layers().unwrap_or_default() {
            if layer.media_type.starts_with(MEDIA_TYPE) && layer.size <= MAX_PAYLOAD {
                let bundle = registry.blob(&name, &layer).await?;
                signatures.extend(read(&bundle.bytes, image));
            }
        }
    }

    Ok(signatures)
}

fn read(bundle: &[u8], image: &ImageRef) -> Vec<Signature> {
    let bundle: Value = serde_json::from_slice(bundle).unwrap_or_default();
    let envelope = &bundle["dsseEnvelope"];

    let payload = decoded(&envelope["payload"]);
    if envelope["payloadType"] != STATEMENT || !is_about(&payload, image) {
        return Vec::new();
    }

    // What DSSE signs: the type and the payload, each after its length.
    let header = format!("DSSEv1 {} {STATEMENT} {} ", STATEMENT.len(), payload.len());
    let message = [header.as_bytes(), &payload].concat();

    let entries = envelope["signatures"].as_array().into_iter().flatten();
    entries
        .map(|entry| Signature {
            message: message.clone(),
            bytes: decoded(&entry["sig"]),
        })
        .collect()
}

fn is_about(statement: &[u8], image: &ImageRef) -> bool {
    let statement: Value = serde_json::from_slice(statement).unwrap_or_default();
    let hex = image.digest().trim_start_matches("sha256:");

    let mut subjects = statement["subject"].as_array().into_iter().flatten();
    statement["predicateType"] == SIGNING
        && subjects.any(|subject| subject["digest"]["sha256"] == hex)
}

fn decoded(field: &Value) -> Vec<u8> {
    let text = field.as_str().unwrap_or_default();

    BASE64.decode(text).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_statement_that_signs_this_very_image_counts() {
        let [image, other] = [1, 2].map(ImageRef::numbered);
        let count = |subject: &ImageRef, predicate: &str| {
            let digest = json!({"sha256": subject.digest().trim_start_matches("sha256:")});
            let statement = json!({"subject": [{"digest": digest}], "predicateType": predicate});
            let bundle = json!({"dsseEnvelope": {
                "payloadType": STATEMENT,
                "payload": BASE64.encode(statement.to_string()),
                "signatures": [{"sig": "AA=="}],
            }});

            read(bundle.to_string().as_bytes(), &image).len()
        };

        assert_eq!(count(&image, SIGNING), 1);
        assert_eq!(count(&other, SIGNING), 0);
        assert_eq!(count(&image, "https://example.com/scan"), 0);
    }
}
