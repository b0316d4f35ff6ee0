//! Cosign's key-based signatures, in the form that containers/image also verifies.
//!
//! An image's signatures are the layers of another image, under a tag made from its digest. The
//! controller has the [`Signer`], and a node checks with a [`Verifier`] before it stages. So does
//! the controller before it takes a base. A verifier also reads the format in `bundle`.

use anyhow::{Context, Result, bail};
use aws_lc_rs::encoding::AsDer;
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

use super::{Registry, bundle, unless_absent};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::manifest::{Descriptor, Image, canonical};

const PAYLOAD_TYPE: &str = "application/vnd.dev.cosign.simplesigning.v1+json";
const SIGNATURE: &str = "dev.cosignproject.cosign/signature";
pub(super) const MAX_PAYLOAD: u64 = 64 << 10;

pub struct Signer(Vec<EcdsaKeyPair>);

#[derive(Clone)]
pub struct Verifier {
    /// Where the keys are set, for messages.
    field: String,
    keys: Vec<Vec<u8>>,
    /// Whether a signature that names a repository must name the image's.
    checks_repository: bool,
}

/// A message about an image, and what claims to sign it.
pub(super) struct Signature {
    pub message: Vec<u8>,
    pub bytes: Vec<u8>,
}

/// No trusted key has signed the image.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Untrusted(String);

impl Signer {
    /// `keys` are named PEM files. Every one signs, which is how a key is rotated.
    pub fn new<'a>(keys: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Result<Self> {
        let mut pairs = Vec::new();
        for (name, pem) in keys {
            let pair = key_pair(pem).with_context(|| {
                format!(
                    "{name} is not an unencrypted P-256 key; make one with \
                     `openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256`"
                )
            })?;
            pairs.push(pair);
        }

        Ok(Self(pairs))
    }

    pub fn public_keys(&self) -> Result<Vec<String>> {
        self.0.iter().map(public_key_pem).collect()
    }

    /// Adds a signature for each key that has made none yet.
    pub async fn sign(&self, registry: &Registry, image: &ImageRef) -> Result<()> {
        let payload = payload(image);
        let mut layers = signatures(registry, image).await?;
        let before = layers.len();

        for key in &self.0 {
            let public_key = key.public_key().as_ref();
            let has_signed = layers
                .iter()
                .any(|layer| Signature::of_layer(layer, &payload).is_by(public_key));
            if !has_signed {
                layers.push(signature_layer(key, &payload)?);
            }
        }
        if layers.len() == before {
            return Ok(());
        }

        registry
            .put_image(&attachment(image), &signature_image(&layers), &[&payload])
            .await
    }
}

impl Verifier {
    /// For the images that nodes take. `None` if there are no keys, and so nothing to check.
    pub fn new(keys: &[String]) -> Result<Option<Self>> {
        Self::of("signing.publicKeys", keys, true)
    }

    /// For bases, which are often signed in one repository and mirrored to another.
    pub fn for_bases(keys: &[String]) -> Result<Option<Self>> {
        Self::of("spec.baseVerification.publicKeys", keys, false)
    }

    fn of(field: &str, pems: &[String], checks_repository: bool) -> Result<Option<Self>> {
        if pems.is_empty() {
            return Ok(None);
        }

        let mut keys = Vec::new();
        for (index, pem) in pems.iter().enumerate() {
            let Ok(der) = SubjectPublicKeyInfoDer::from_pem_slice(pem.as_bytes()) else {
                bail!(
                    "{field}[{index}] is not a PEM public key; get it with `openssl pkey -pubout`"
                );
            };
            keys.push(der.to_vec());
        }

        Ok(Some(Self {
            field: field.to_owned(),
            keys,
            checks_repository,
        }))
    }

    /// Fails with [`Untrusted`], unless the registry could not be asked.
    pub async fn verify(&self, registry: &Registry, image: &ImageRef) -> Result<()> {
        let attached = signatures(registry, image).await?;
        for layer in attached.iter().filter(|layer| layer.size <= MAX_PAYLOAD) {
            let payload = registry.blob(&image.into(), layer).await?;
            let is_about = is_about(&payload, image, self.checks_repository);
            if is_about && self.trusts(&Signature::of_layer(layer, &payload)) {
                return Ok(());
            }
        }

        let bundled = bundle::signatures(registry, image).await?;
        if bundled.iter().any(|signature| self.trusts(signature)) {
            return Ok(());
        }

        let fault = if attached.is_empty() && bundled.is_empty() {
            "is not signed"
        } else {
            "has no signature from a trusted key"
        };
        bail!(Untrusted(format!(
            "{image} {fault}; sign it with a P-256 key in {}",
            self.field
        )))
    }

    fn trusts(&self, signature: &Signature) -> bool {
        self.keys.iter().any(|key| signature.is_by(key))
    }
}

impl Signature {
    fn of_layer(layer: &Descriptor, payload: &Blob) -> Self {
        let text = layer.annotations[SIGNATURE].as_str().unwrap_or_default();

        Self {
            message: payload.bytes.to_vec(),
            bytes: BASE64.decode(text).unwrap_or_default(),
        }
    }

    fn is_by(&self, key: &[u8]) -> bool {
        UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, key)
            .verify(&self.message, &self.bytes)
            .is_ok()
    }
}

/// Where an image's signatures are.
pub fn attachment(image: &ImageRef) -> Name {
    Name::from(image).at(&format!("{}.sig", image.digest().replace(':', "-")))
}

async fn signatures(registry: &Registry, image: &ImageRef) -> Result<Vec<Descriptor>> {
    match unless_absent(registry.manifest(&attachment(image)).await)? {
        Some(manifest) => manifest.layers(),
        None => Ok(Vec::new()),
    }
}

fn key_pair(pem: &[u8]) -> Option<EcdsaKeyPair> {
    let der = PrivateKeyDer::from_pem_slice(pem).ok()?;
    EcdsaKeyPair::from_private_key_der(&ECDSA_P256_SHA256_ASN1_SIGNING, der.secret_der()).ok()
}

fn public_key_pem(key: &EcdsaKeyPair) -> Result<String> {
    let text = BASE64.encode(key.public_key().as_der()?.as_ref());

    // A PEM line has 64 characters, and a P-256 key takes two.
    let (first, rest) = text.split_at(text.len().min(64));
    Ok(format!(
        "-----BEGIN PUBLIC KEY-----\n{first}\n{rest}\n-----END PUBLIC KEY-----\n"
    ))
}

/// What is signed: the image's repository and digest.
fn payload(image: &ImageRef) -> Blob {
    // With a tag, which a host's default policy wants for a pull by digest.
    let reference = format!("{}:latest", image.repository());

    canonical(json!({
        "critical": {
            "identity": {"docker-reference": reference},
            "image": {"docker-manifest-digest": image.digest()},
            "type": "cosign container image signature",
        },
        "optional": null,
    }))
}

/// Whether a payload names this image's digest, and if need be its repository under any tag.
fn is_about(payload: &Blob, image: &ImageRef, checks_repository: bool) -> bool {
    let claim: Value = serde_json::from_slice(&payload.bytes).unwrap_or_default();
    let critical = &claim["critical"];
    let reference = critical["identity"]["docker-reference"].as_str();
    let name = reference.and_then(|text| text.parse::<Name>().ok());
    let has_repository = name.is_some_and(|name| name.repository() == image.repository());

    critical["image"]["docker-manifest-digest"] == image.digest()
        && (has_repository || !checks_repository)
}

fn signature_layer(key: &EcdsaKeyPair, payload: &Blob) -> Result<Descriptor> {
    let signature = key.sign(&SystemRandom::new(), &payload.bytes)?;

    Ok(Descriptor {
        annotations: json!({SIGNATURE: BASE64.encode(signature)}),
        ..Descriptor::of(PAYLOAD_TYPE, payload)
    })
}

fn signature_image(layers: &[Descriptor]) -> Image {
    let digests: Vec<&str> = layers.iter().map(|layer| layer.digest.as_str()).collect();
    let config = json!({
        "architecture": "",
        "os": "",
        "config": {},
        "rootfs": {"type": "layers", "diff_ids": digests},
    });

    Image::of_parts(canonical(config), layers)
}
