//! An image's manifests and small blobs, from the disk cache or else from the registry.
//!
//! All are asked for by digest, so a cached copy is never stale. The rest of `append` reads images
//! through here.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Appender;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::manifest::{Descriptor, Image, Manifest};

impl Appender {
    pub async fn architectures(&self, image: &ImageRef) -> Result<BTreeSet<String>> {
        let (_, images) = self.images(image).await?;

        Ok(images.iter().map(|(_, one)| one.architecture()).collect())
    }

    /// Whether `image` is an index, and its image for each platform.
    pub async fn images(&self, image: &ImageRef) -> Result<(bool, Vec<(Value, Image)>)> {
        let name = Name::from(image);
        let top = self.manifest(&name).await?;
        if !top.is_index() {
            let only = self.with_config(&name, top).await?;
            return Ok((false, vec![(Value::Null, only)]));
        }

        let mut manifests = Vec::new();
        for entry in top.platforms().with_context(|| image.to_string())? {
            let manifest = self.manifest(&name.at(&entry.digest)).await?;
            manifests.push((entry.platform, manifest));
        }

        let mut images = Vec::new();
        for (platform, manifest) in manifests {
            images.push((platform, self.with_config(&name, manifest).await?));
        }

        Ok((true, images))
    }

    pub async fn manifest(&self, name: &Name) -> Result<Manifest> {
        let fetch = async { Ok(self.registry.manifest(name).await?.blob) };

        Manifest::parse(self.cached_or(&name.reference, fetch).await?)
    }

    pub(super) async fn with_config(&self, name: &Name, manifest: Manifest) -> Result<Image> {
        let config = self.blob(name, &manifest.config()?).await?;

        Ok(Image { config, manifest })
    }

    pub(super) async fn blob(&self, name: &Name, blob: &Descriptor) -> Result<Blob> {
        self.cached_or(&blob.digest, self.registry.blob(name, blob))
            .await
    }

    /// `fetch` runs only if the cache has no sound copy.
    pub(super) async fn cached_or(
        &self,
        digest: &str,
        fetch: impl Future<Output = Result<Blob>>,
    ) -> Result<Blob> {
        if let Some(blob) = self.cached_blob(digest) {
            return Ok(blob);
        }

        let blob = fetch.await?;
        self.cache.put(digest, &blob.bytes);
        Ok(blob)
    }

    fn cached_blob(&self, digest: &str) -> Option<Blob> {
        let blob = self.cache.get(digest).map(Blob::new);
        blob.filter(|blob| blob.digest == digest)
    }
}
