//! Cosign's key-based signatures, in the form that containers/image also verifies.

use anyhow::{Context, Result, anyhow, bail};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair, KeyPair,
    UnparsedPublicKey,
};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, SubjectPublicKeyInfoDer};

use super::{Registry, unless_absent};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::manifest::{Descriptor, Image, canonical};

const PAYLOAD_TYPE: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const SIGNATURE: &str = "dev.cosignproject.cosign/signature";
const MAX_PAYLOAD: u64 = 64 << 10;

pub struct Signer(Vec<EcdsaKeyPair>);

#[derive(Clone)]
pub struct Verifier(Vec<Vec<u8>>);

/// No trusted key has signed the image.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Untrusted(String);

impl Signer {
    /// `keys` are named PEM files. Every one signs, which is how a key is rotated.
    pub fn new<'a>(keys: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Result<Self> {
        let read = |(name, pem): (&str, &[u8])| {
            let der = PrivateKeyDer::from_pem_slice(pem).ok();
            der.and_then(|der| EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_ASN1_SIGNING, der.secret_der()).ok()).with_context(|| {
                format!("{name} is not an unencrypted P-256 key; make one with `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256`")
            })
        };
        Ok(Self(keys.into_iter().map(read).collect::<Result<_>>()?))
    }

    pub fn public_keys(&self) -> Result<Vec<String>> {
        use aws_lc_rs::encoding::AsDer;
        let pem = |key: &EcdsaKeyPair| {
            let text = BASE64.encode(key.public_key().as_der()?.as_ref());
            let (first, rest) = text.split_at(text.len().min(64));
            Ok(format!(
                "-----BEGIN PUBLIC KEY-----\n{first}\n{rest}\n-----END PUBLIC KEY-----\n"
            ))
        };
        self.0.iter().map(pem).collect()
    }

    /// Adds a signature for each key that has made none yet.
    pub async fn sign(&self, registry: &Registry, image: &ImageRef) -> Result<()> {
        // With a tag, which a host's default policy wants for a pull by digest.
        let critical = json!({
            "identity": {"docker-reference": format!("{}:latest", image.repository())},
            "image": {"docker-manifest-digest": image.digest()},
            "type": "cosign container image signature",
        });
        let payload = canonical(json!({"critical": critical, "optional": null}));
        let mut layers = signatures(registry, image).await?;
        let before = layers.len();
        for key in &self.0 {
            if !layers
                .iter()
                .any(|layer| is_signed(layer, &payload, key.public_key().as_ref()))
            {
                let signature = key.sign(&SystemRandom::new(), &payload.bytes)?;
                layers.push(Descriptor {
                    annotations: json!({SIGNATURE: BASE64.encode(signature)}),
                    ..Descriptor::of(PAYLOAD_TYPE, &payload)
                });
            }
        }
        if layers.len() == before {
            return Ok(());
        }
        let digests: Vec<&str> = layers.iter().map(|layer| layer.digest.as_str()).collect();
        let config = json!({"architecture": "", "os": "", "config": {}, "rootfs": {"type": "layers", "diff_ids": digests}});
        registry
            .put_image(
                &attachment(image),
                &Image::of_parts(canonical(config), &layers),
                &[&payload],
            )
            .await
    }
}

impl Verifier {
    /// `None` if there are no keys, and so nothing to check.
    pub fn new(keys: &[String]) -> Result<Option<Self>> {
        let read = |(index, pem): (usize, &String)| match SubjectPublicKeyInfoDer::from_pem_slice(
            pem.as_bytes(),
        ) {
            Ok(der) => Ok(der.to_vec()),
            Err(_) => Err(anyhow!(
                "signing.publicKeys[{index}] is not a PEM public key; get it with `openssl pkey -pubout`"
            )),
        };
        let keys: Vec<Vec<u8>> = keys.iter().enumerate().map(read).collect::<Result<_>>()?;
        Ok(Some(Self(keys)).filter(|verifier| !verifier.0.is_empty()))
    }

    /// Fails with [`Untrusted`], unless the registry could not be asked.
    pub async fn verify(&self, registry: &Registry, image: &ImageRef) -> Result<()> {
        let layers = signatures(registry, image).await?;
        for layer in layers.iter().filter(|layer| layer.size <= MAX_PAYLOAD) {
            let payload = registry.blob(&image.into(), layer).await?;
            let claim: Value = serde_json::from_slice(&payload.bytes).unwrap_or_default();
            let identity = claim["critical"]["identity"]["docker-reference"]
                .as_str()
                .and_then(|name| name.parse::<Name>().ok());
            if claim["critical"]["image"]["docker-manifest-digest"] == image.digest()
                && identity.is_some_and(|name| name.repository() == image.repository())
                && self.0.iter().any(|key| is_signed(layer, &payload, key))
            {
                return Ok(());
            }
        }
        let fault = if layers.is_empty() {
            "is not signed"
        } else {
            "has no signature from a trusted key"
        };
        bail!(Untrusted(format!(
            "{image} {fault}; sign it with a key in signing.publicKeys"
        )))
    }
}

/// Where an image's signatures are.
pub fn attachment(image: &ImageRef) -> Name {
    Name::from(image).at(&format!("{}.sig", image.digest().replace(':', "-")))
}

async fn signatures(registry: &Registry, image: &ImageRef) -> Result<Vec<Descriptor>> {
    unless_absent(registry.manifest(&attachment(image)).await)?
        .map_or(Ok(Vec::new()), |manifest| manifest.layers())
}

fn is_signed(layer: &Descriptor, payload: &Blob, key: &[u8]) -> bool {
    let signature = layer.annotations[SIGNATURE]
        .as_str()
        .and_then(|text| BASE64.decode(text).ok())
        .unwrap_or_default();
    UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key)
        .verify(&payload.bytes, &signature)
        .is_ok()
}
