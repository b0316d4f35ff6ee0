//! Image manifests, indexes and configs, and the edit that puts the config layer on top.
//!
//! They are edited as plain JSON, so that fields which laminate does not know survive. `registry`
//! fetches and pushes them.

use anyhow::{Context, Result, ensure};
use oci_spec::image::{Digest, DigestAlgorithm};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::archive::{Blob, Packed};
use crate::api::names;

pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
pub const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const OCI_LAYER: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
const DOCKER_LAYER: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
/// Quay applies these to every tag of an image, so a base's would expire or freeze laminate's.
const TAG_POLICY_LABELS: [&str; 2] = ["quay.expires-after", "quay.immutable"];

/// A manifest or an index, with the bytes that its digest is of.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub blob: Blob,
    pub json: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    pub size: u64,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub platform: Value,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub annotations: Value,
}

/// The image of one platform.
#[derive(Clone, Debug)]
pub struct Image {
    pub manifest: Manifest,
    pub config: Blob,
}

impl Descriptor {
    pub fn of(media_type: &str, blob: &Blob) -> Self {
        Self {
            media_type: media_type.to_owned(),
            digest: blob.digest.clone(),
            size: blob.bytes.len() as u64,
            platform: Value::Null,
            annotations: Value::Null,
        }
    }

    /// A digest ends up in URLs and file names, so it is checked before anything sees it.
    fn read(value: &Value) -> Result<Self> {
        let descriptor = Self::deserialize(value).context("the manifest is malformed")?;

        let digest: Digest = descriptor
            .digest
            .parse()
            .context("the manifest has a malformed digest")?;
        ensure!(
            *digest.algorithm() == DigestAlgorithm::Sha256,
            "only sha256 digests are supported"
        );

        Ok(descriptor)
    }

    fn is_linux(&self) -> bool {
        self.platform["os"].as_str().is_none_or(|os| os == "linux")
    }

    pub fn architecture(&self) -> &str {
        self.platform["architecture"].as_str().unwrap_or_default()
    }
}

impl Manifest {
    pub fn parse(blob: Blob) -> Result<Self> {
        let json: Value =
            serde_json::from_slice(&blob.bytes).context("the manifest is not JSON")?;
        ensure!(
            json["schemaVersion"] == 2,
            "the manifest is not of schema 2; push the image again with a current tool"
        );

        Ok(Self { blob, json })
    }

    pub fn new(json: Value) -> Self {
        Self {
            blob: canonical(json.clone()),
            json,
        }
    }

    /// An index of `(platform, manifest)` pairs.
    pub fn index(images: &[(Value, &Self)]) -> Self {
        let is_docker = images
            .iter()
            .all(|(_, manifest)| manifest.media_type() == DOCKER_MANIFEST);
        let media_type = if is_docker { DOCKER_LIST } else { OCI_INDEX };

        let mut entries = Vec::new();
        for (platform, manifest) in images {
            let mut entry = Descriptor::of(manifest.media_type(), &manifest.blob);
            entry.platform = platform.clone();
            entries.push(entry);
        }

        Self::new(json!({
            "schemaVersion": 2,
            "mediaType": media_type,
            "manifests": entries,
        }))
    }

    pub fn media_type(&self) -> &str {
        match self.json["mediaType"].as_str() {
            Some(stated) => stated,
            None if self.is_index() => OCI_INDEX,
            None => OCI_MANIFEST,
        }
    }

    pub fn is_index(&self) -> bool {
        self.json["manifests"].is_array()
    }

    /// An index's Linux images, without the attestations that build tools add.
    pub fn platforms(&self) -> Result<Vec<Descriptor>> {
        let mut all = self.list("manifests")?;
        all.retain(Descriptor::is_linux);
        ensure!(!all.is_empty(), "the index has no Linux image");

        Ok(all)
    }

    /// What an index lists beside its [`Self::platforms`].
    pub fn others(&self) -> Result<Vec<Descriptor>> {
        let mut all = self.list("manifests")?;
        all.retain(|entry| !entry.is_linux());

        Ok(all)
    }

    /// All that an index lists.
    pub fn entries(&self) -> Result<Vec<Descriptor>> {
        self.list("manifests")
    }

    pub fn layers(&self) -> Result<Vec<Descriptor>> {
        self.list("layers")
    }

    pub fn config(&self) -> Result<Descriptor> {
        Descriptor::read(&self.json["config"])
    }

    fn list(&self, field: &str) -> Result<Vec<Descriptor>> {
        let Some(items) = self.json[field].as_array() else {
            return Ok(Vec::new());
        };

        items.iter().map(Descriptor::read).collect()
    }

    /// This manifest with one more layer, and with the config that lists that layer.
    fn with_layer(&self, layer: &Blob, config: &Blob) -> Result<Self> {
        let config_type = self.config()?.media_type;
        let is_docker = self.media_type() == DOCKER_MANIFEST;
        let layer_type = if is_docker { DOCKER_LAYER } else { OCI_LAYER };

        let mut json = self.json.clone();
        json["mediaType"] = json!(self.media_type());
        json["config"] = json!(Descriptor::of(&config_type, config));

        let layers = json["layers"]
            .as_array_mut()
            .context("the manifest lists no layers")?;
        layers.push(json!(Descriptor::of(layer_type, layer)));

        Ok(Self::new(json))
    }
}

impl Image {
    /// An image of one layer, for data that only laminate reads.
    pub fn of_layer(layer: &Packed) -> Self {
        let config = canonical(json!({
            "architecture": "amd64",
            "os": "linux",
            "config": {},
            "rootfs": {"type": "layers", "diff_ids": [layer.diff_id]},
        }));

        Self::of_parts(config, &[Descriptor::of(OCI_LAYER, &layer.gzip)])
    }

    pub fn of_parts(config: Blob, layers: &[Descriptor]) -> Self {
        let manifest = Manifest::new(json!({
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": Descriptor::of(OCI_CONFIG, &config),
            "layers": layers,
        }));

        Self { manifest, config }
    }

    pub fn config_json(&self) -> Result<Value> {
        let config: Value =
            serde_json::from_slice(&self.config.bytes).context("the image's config is not JSON")?;
        ensure!(config.is_object(), "the image's config is not an object");

        Ok(config)
    }

    /// Letters and digits only, as it goes into names and arguments. Empty if the image names
    /// none.
    pub fn architecture(&self) -> String {
        let config = self.config_json().unwrap_or_default();
        let stated = config["architecture"].as_str().unwrap_or_default();

        stated.replace(|c: char| !c.is_ascii_alphanumeric(), "")
    }

    /// This image with the config layer on top, and its provenance stamped.
    pub fn append(&self, layer: &Packed, pool: &str, rendered_name: &str) -> Result<Self> {
        let mut config = self.config_json()?;
        add_diff_id(&mut config, &layer.diff_id)?;
        add_history(&mut config, rendered_name);

        let labels = object_at(object_at(&mut config, "config"), "Labels");
        if let Some(labels) = labels.as_object_mut() {
            labels.retain(|name, _| !TAG_POLICY_LABELS.contains(&name.as_str()));
        }
        labels[names::IMAGE_CONFIG_LABEL] = json!(rendered_name);
        labels[names::IMAGE_POOL_LABEL] = json!(pool);
        labels[names::IMAGE_LAYER_LABEL] = json!(layer.diff_id);

        let config = canonical(config);
        let manifest = self.manifest.with_layer(&layer.gzip, &config)?;

        Ok(Self { manifest, config })
    }

    /// The config layer, if it is on top. An image that was built further on one of laminate's has
    /// the label too, so the label alone does not tell.
    pub fn config_layer(&self) -> Result<Option<Descriptor>> {
        let config = self.config_json()?;
        let mut layers = self.manifest.layers()?;

        let diff_ids = config["rootfs"]["diff_ids"].as_array();
        let top_id = diff_ids.and_then(|ids| ids.last());
        let labelled_id = &config["config"]["Labels"][names::IMAGE_LAYER_LABEL];
        if top_id != Some(labelled_id) {
            return Ok(None);
        }

        Ok(layers.pop())
    }
}

fn add_diff_id(config: &mut Value, diff_id: &str) -> Result<()> {
    let diff_ids = config
        .pointer_mut("/rootfs/diff_ids")
        .and_then(Value::as_array_mut)
        .context("the image's config lists no layers, so it is not a container image")?;
    diff_ids.push(json!(diff_id));

    Ok(())
}

/// A history must tell of every layer, so an image that has none gets none.
fn add_history(config: &mut Value, rendered_name: &str) {
    if let Some(history) = config["history"].as_array_mut()
        && !history.is_empty()
    {
        history.push(json!({
            "created": "1970-01-01T00:00:00Z",
            "created_by": format!("laminate {rendered_name}"),
        }));
    } else if let Some(fields) = config.as_object_mut() {
        fields.remove("history");
    }
}

/// This machine's architecture, as images name it.
pub fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

/// JSON with its keys in order, so that equal values have one digest.
pub fn canonical(mut json: Value) -> Blob {
    json.sort_all_objects();
    Blob::new(json.to_string())
}

/// The object in a field, which is made if it is missing.
fn object_at<'a>(parent: &'a mut Value, field: &str) -> &'a mut Value {
    if !parent[field].is_object() {
        parent[field] = json!({});
    }

    &mut parent[field]
}
