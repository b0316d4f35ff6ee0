//! An image's SBOM in the registry: a manifest whose subject is that image.
//!
//! A registry with the referrers API lists it by itself. For any other, laminate keeps the index
//! under the tag `sha256-HEX`, as the distribution specification says. What others have attached is
//! left as it is.

use anyhow::Result;
use serde_json::{Value, json};

use super::{Registry, refusal, unless_absent};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::manifest::{Descriptor, Image, Manifest, OCI_INDEX, OCI_MANIFEST};
use crate::image::packages::spdx;

/// The annotation that tells laminate's SBOM from others. Its value is the format's version.
const MARK: &str = "laminate.dev/sbom";
const VERSION: &str = "1";
const EMPTY_CONFIG: &str = "application/vnd.oci.empty.v1+json";
const TITLE: &str = "org.opencontainers.image.title";

pub async fn is_attached(registry: &Registry, image: &ImageRef) -> Result<bool> {
    Ok(!attached(registry, image).await?.is_empty())
}

/// `subject` is the manifest of `image`.
pub async fn attach(
    registry: &Registry,
    image: &ImageRef,
    subject: &Manifest,
    document: &Blob,
) -> Result<()> {
    let artifact = artifact(subject, document);
    let name = Name::from(image).at(&artifact.manifest.blob.digest);
    registry.put_image(&name, &artifact, &[document]).await?;

    if is_attached(registry, image).await? {
        return Ok(());
    }

    let mut entry = json!(Descriptor::of(OCI_MANIFEST, &artifact.manifest.blob));
    entry["artifactType"] = json!(spdx::MEDIA_TYPE);
    entry["annotations"] = json!({MARK: VERSION});

    let tag = index_tag(image);
    let index = unless_absent(registry.manifest(&tag).await)?;
    let mut entries = index.as_ref().map(entries_of_others).unwrap_or_default();
    entries.push(entry);
    registry.put_manifest(&tag, &index_of(&entries)).await
}

/// The index goes last, so that a crash leaves the rest to be found again.
pub async fn remove(registry: &Registry, image: &ImageRef) -> Result<()> {
    let sboms = match attached(registry, image).await {
        // A registry that will not list them has had none attached.
        Err(error) if matches!(refusal(&error), Some(401 | 403 | 501)) => Vec::new(),
        listed => listed?,
    };
    if sboms.is_empty() {
        return Ok(());
    }

    let name = Name::from(image);
    for sbom in sboms {
        registry.delete(&name.at(&sbom.digest)).await?;
    }

    let tag = index_tag(image);
    let Some(index) = unless_absent(registry.manifest(&tag).await)? else {
        return Ok(());
    };

    let others = entries_of_others(&index);
    if others.is_empty() {
        registry.delete(&name.at(&index.blob.digest)).await
    } else {
        registry.put_manifest(&tag, &index_of(&others)).await
    }
}

async fn attached(registry: &Registry, image: &ImageRef) -> Result<Vec<Descriptor>> {
    let mut referrers = registry.referrers(image).await?;
    referrers.retain(|referrer| is_ours(&referrer.annotations));

    Ok(referrers)
}

fn is_ours(annotations: &Value) -> bool {
    annotations[MARK].is_string()
}

fn artifact(subject: &Manifest, document: &Blob) -> Image {
    let config = Blob::new("{}");
    let layer = Descriptor {
        annotations: json!({TITLE: "sbom.spdx.json"}),
        ..Descriptor::of(spdx::MEDIA_TYPE, document)
    };

    let manifest = Manifest::new(json!({
        "schemaVersion": 2,
        "mediaType": OCI_MANIFEST,
        "artifactType": spdx::MEDIA_TYPE,
        "config": Descriptor::of(EMPTY_CONFIG, &config),
        "layers": [layer],
        "subject": Descriptor::of(subject.media_type(), &subject.blob),
        "annotations": {MARK: VERSION},
    }));

    Image { manifest, config }
}

fn index_tag(image: &ImageRef) -> Name {
    Name::from(image).at(&image.digest().replace(':', "-"))
}

/// As plain JSON, so that they keep every field.
fn entries_of_others(index: &Manifest) -> Vec<Value> {
    let entries = index.json["manifests"].as_array().into_iter().flatten();

    entries
        .filter(|entry| !is_ours(&entry["annotations"]))
        .cloned()
        .collect()
}

fn index_of(entries: &[Value]) -> Manifest {
    Manifest::new(json!({"schemaVersion": 2, "mediaType": OCI_INDEX, "manifests": entries}))
}
