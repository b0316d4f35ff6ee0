//! One file kept in a registry, as an image that any tool can unpack.
//!
//! Rendered configs are stored this way, and so are long lists of suppliers and the facts of large
//! layers.

use anyhow::{Context, Result};
use bytes::Bytes;

use super::Appender;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::config::rendered::Rendered;
use crate::image::archive::{self, Member};
use crate::image::manifest::Image;
use crate::plan::publish::Suppliers;

const RENDERED_FILE: &str = "/rendered-config.json";
/// Its name carries the format's version.
const SUPPLIERS_FILE: &str = "/suppliers.v1.json";

impl Appender {
    pub async fn store_rendered(&self, to: &Name, rendered: &Rendered) -> Result<ImageRef> {
        self.store(to, RENDERED_FILE, rendered.to_bytes().into())
            .await
    }

    pub async fn load_rendered(&self, image: &ImageRef) -> Result<Rendered> {
        Rendered::parse(&self.load(&image.into(), RENDERED_FILE).await?)
    }

    pub async fn store_suppliers(&self, to: &Name, suppliers: &Suppliers) -> Result<ImageRef> {
        self.store(to, SUPPLIERS_FILE, serde_json::to_vec(suppliers)?.into())
            .await
    }

    /// From the revision, or from the registry if they were too many for that.
    pub async fn suppliers_of(&self, built: &BuiltImage) -> Result<Suppliers> {
        let Some(image) = &built.suppliers_image else {
            return Ok(built.suppliers.clone());
        };
        let bytes = self.load(&image.into(), SUPPLIERS_FILE).await?;

        serde_json::from_slice(&bytes).with_context(|| format!("{image}: {SUPPLIERS_FILE}"))
    }

    pub async fn store(&self, to: &Name, path: &str, bytes: Bytes) -> Result<ImageRef> {
        let pack = || archive::pack(&[(path.to_owned(), Member::file(bytes))].into());
        let layer = tokio::task::block_in_place(pack)?;
        let image = Image::of_layer(&layer);

        self.registry.put_image(to, &image, &[&layer.gzip]).await?;
        to.pinned(&image.manifest.blob.digest)
    }

    pub(in crate::build) async fn load(&self, from: &Name, path: &str) -> Result<Bytes> {
        let mut layers = self.registry.manifest(from).await?.layers()?;
        let layer = layers
            .pop()
            .with_context(|| format!("{from} has no layer"))?;

        let blob = self.registry.blob(from, &layer).await?;
        let mut files = archive::files(&blob.bytes)?;
        files
            .remove(path)
            .with_context(|| format!("{from} has no {path}"))
    }
}
