//! Fetches the top of an image by itself: the config layer, and a variant's own layer above it.
//!
//! That is all that a live change needs, and it does not involve the host's tool.

use std::io::BufRead;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::root::Root;
use super::{Host, STATE, unpack};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::manifest::{Descriptor, own_architecture};
use crate::image::{archive, record};
use crate::registry::Registry;

/// A host's tool may know a way to the registry that laminate does not, and is asked after this.
const MANIFEST_PATIENCE: Duration = Duration::from_secs(15);

/// The layers, unpacked in the shape of a deployment. They are removed when this is dropped.
pub struct ConfigLayers {
    directory: PathBuf,
}

impl ConfigLayers {
    /// Each layer is checked against its digest, and the manifest against the image's.
    pub async fn fetch(host: &Host, registry: &Registry, image: &ImageRef) -> Result<Self> {
        let found = registry.image(image, own_architecture(), false);
        let found = tokio::time::timeout(MANIFEST_PATIENCE, found).await;
        let found = found.context("the registry is slow to answer")??;
        ensure!(
            found.config_layer()?.is_some(),
            "the image has no config layer on top"
        );

        host.make_state_directory()?;
        let fetched = Self {
            directory: host.root.join(&format!("{STATE}/layers")),
        };
        let all = found.manifest.layers()?;

        // A variant's own layer has no such record, and lies on the one that has.
        for count in [1, 2] {
            let top = &all[all.len().saturating_sub(count)..];
            fetched.unpack(registry, &image.into(), top).await?;

            if fetched.tree()?.find(record::PATH)?.is_some() {
                break;
            }
        }
        Ok(fetched)
    }

    pub fn tree(&self) -> Result<Root> {
        Root::open(&self.directory)
    }

    async fn unpack(&self, registry: &Registry, name: &Name, layers: &[Descriptor]) -> Result<()> {
        unpack::remove(&self.directory)?;
        std::fs::create_dir(&self.directory)?;

        for layer in layers {
            let directory = self.directory.clone();
            let read = move |layer: &mut dyn BufRead| {
                unpack::layer(archive::decompress(layer)?, &directory)
            };

            registry.read_blob(name, layer, read).await?;
        }
        Ok(())
    }
}

impl Drop for ConfigLayers {
    fn drop(&mut self) {
        // The next fetch clears what is left.
        let _ = unpack::remove(&self.directory);
    }
}
