//! Attaches an SBOM to a pool's images, under `attachSbom`.
//!
//! It runs once the rollout has its image. No node needs an SBOM, so a failure is only a warning,
//! and the next pass tries again. `collect` removes an SBOM with its image.

use anyhow::{Context as _, Result, ensure};

use crate::api::describe;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::controller::context::Context;
use crate::image::archive::Blob;
use crate::image::packages::spdx;
use crate::registry::sbom;

/// Remembers which images have theirs, so that a pass with nothing to do asks nothing.
#[derive(Default)]
pub struct Sboms {
    attached: Vec<ImageRef>,
}

impl Sboms {
    /// Returns warnings.
    pub async fn attach(&mut self, context: &Context, images: &[&BuiltImage]) -> Vec<String> {
        let is_wanted = |image: &ImageRef| images.iter().any(|built| built.image == *image);
        self.attached.retain(is_wanted);

        let mut warnings = Vec::new();
        for built in images {
            let image = &built.image;
            if self.attached.contains(image) {
                continue;
            }

            match attach(context, built).await {
                Ok(()) => self.attached.push(image.clone()),
                Err(error) => warnings.push(format!(
                    "spec.attachSbom: {image} has no SBOM, which nodes do not need: {}",
                    describe(&error)
                )),
            }
        }

        warnings.dedup();
        warnings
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
