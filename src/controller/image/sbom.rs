//! Attaches an SBOM to a pool's images, under `attachSbom`.
//!
//! It runs once the rollout has its image. No node needs an SBOM, so a failure is only a warning,
//! and is tried again later. `collect` removes an SBOM with its image.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};

use crate::api::describe;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::controller::context::Context;
use crate::image::archive::Blob;
use crate::image::packages::spdx;
use crate::registry::sbom;

/// A try may read a layer again, which not every pass should do.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// Remembers each image's last try, so that a pass with nothing to do asks nothing.
#[derive(Default)]
pub struct Sboms {
    tries: BTreeMap<ImageRef, Try>,
}

struct Try {
    at: Instant,
    warning: Option<String>,
}

impl Sboms {
    /// Returns warnings.
    pub async fn attach(&mut self, context: &Context, images: &[&BuiltImage]) -> Vec<String> {
        self.tries.retain(|image, last| {
            let is_due = last.warning.is_some() && last.at.elapsed() >= RETRY_AFTER;
            !is_due && images.iter().any(|built| built.image == *image)
        });

        for built in images {
            let image = &built.image;
            if self.tries.contains_key(image) {
                continue;
            }

            let warning = attach(context, built).await.err().map(|error| {
                let why = describe(&error);
                format!("spec.attachSbom: {image} has no SBOM, which nodes do not need: {why}")
            });
            let at = Instant::now();
            self.tries.insert(image.clone(), Try { at, warning });
        }

        let tries = self.tries.values();
        tries.filter_map(|last| last.warning.clone()).collect()
    }
}

/// Each architecture has its own packages, and so its own SBOM.
async fn attach(context: &Context, built: &BuiltImage) -> Result<()> {
    ensure!(
        !built.is_external(),
        "it was built elsewhere; attach one there"
    );

    let registry = context.registry();
    let repository = built.image.repository();
    let platforms = context.appender().platforms(&built.image).await?;

    for image in &platforms.images {
        let subject = ImageRef::new(repository, &image.manifest.blob.digest)?;
        if sbom::is_attached(registry, &subject).await? {
            continue;
        }

        let installed = context.appender().installed(&platforms, image).await;
        let installed = installed.context("its packages are unknown")?;

        let document = spdx::document(repository, image, &installed)?;
        let document = Blob::new(document.to_string());
        sbom::attach(registry, &subject, &image.manifest, &document).await?;
    }

    Ok(())
}
