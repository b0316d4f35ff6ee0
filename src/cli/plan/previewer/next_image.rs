//! The image that a pool would get, made in memory as far as that needs no container build.

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use kube::ResourceExt;

use super::Previewer;
use super::proposal::Proposal;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::build::append::Recipe;
use crate::build::append::inventory::Platforms;
use crate::build::append::variant::{PoolImage, Workbench};
use crate::build::render::Prepared;
use crate::build::revision_images::RevisionImages;
use crate::config::rendered::Rendered;
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::content::Content;
use crate::plan::diff::Snapshot;

pub struct NextImage {
    /// `None` until `build` has run.
    pub image: Option<ImageRef>,
    pub build: Option<String>,
    pub images: RevisionImages,
    /// `None` likewise.
    pub platforms: Option<Platforms>,
    pub warnings: Vec<String>,
}

impl NextImage {
    pub fn differs_from(&self, other: Option<&ImageRef>) -> bool {
        self.image
            .as_ref()
            .is_none_or(|image| Some(image.digest()) != other.map(ImageRef::digest))
    }
}

impl Previewer {
    pub(super) async fn next_image(
        &self,
        proposal: &Proposal<'_>,
        prepared: &Prepared,
        report: &BuildReport,
        content: Arc<Content>,
    ) -> Result<NextImage> {
        let pool = proposal.pool.name_any();
        let appender = self.appender();
        let recipe = |lower, base, architectures, rendered| Recipe {
            lower,
            base,
            architectures,
            rendered,
            pool: &pool,
            rendered_name: &prepared.name,
        };

        let has_content = !content.configs.is_empty() && !self.is_mcos();
        let parts = |image, lower, rendered: &Rendered| PoolImage {
            pool: &pool,
            image,
            lower,
            rendered_name: &prepared.name,
            rendered: rendered.clone(),
        };
        let images = |of_pool: Snapshot, bench: Option<Workbench>| RevisionImages {
            of_pool,
            content: bench
                .as_ref()
                .map_or_else(Arc::default, |_| content.clone()),
            bench,
        };

        match &report.outcome {
            BuildOutcome::Lower {
                image: lower,
                stream,
                rendered,
            } => {
                let recipe = recipe(lower, report.base.as_ref(), &[], rendered);
                let output = self
                    .builder
                    .output(stream, recipe, report, &proposal.history)
                    .await?;

                let platforms = match &output.assembled {
                    Some(assembled) => assembled.platforms(),
                    None => appender.platforms(&output.image).await?,
                };
                let bench = match (&output.assembled, proposal.built()) {
                    _ if !has_content => None,
                    (Some(assembled), _) => {
                        let parts = parts(&output.image, lower, rendered);
                        Some(appender.workbench_for(parts, assembled).await?)
                    }
                    (None, Some(built)) => Some(appender.workbench(&pool, built).await?),
                    (None, None) => None,
                };
                let layer = match output.assembled {
                    Some(assembled) => Some(assembled.layer),
                    None => appender.layer_of(&output.image).await?,
                };
                let snapshot = appender.snapshot_over(layer, Some(lower)).await?;

                Ok(NextImage {
                    image: Some(output.image),
                    build: None,
                    images: images(snapshot, bench),
                    platforms: Some(platforms),
                    warnings: output.warnings,
                })
            }
            BuildOutcome::External(image) => {
                let snapshot = appender
                    .snapshot(&BuiltImage::external(image.clone()))
                    .await?;

                Ok(NextImage {
                    image: Some(image.clone()),
                    build: None,
                    images: images(snapshot, None),
                    platforms: Some(appender.platforms(image).await?),
                    warnings: Vec::new(),
                })
            }
            // The files are shown over the image that is there, since the one to come is not.
            BuildOutcome::Building { config, .. } => {
                let built = proposal.built();
                let lower = built
                    .and_then(|built| built.lower.as_ref())
                    .or(report.base.as_ref());
                let lower = lower.context("the pool has no base")?;
                let base = built.and_then(|built| built.base.as_ref());

                let assembled = appender
                    .assemble(recipe(
                        lower,
                        base,
                        proposal.architectures,
                        &prepared.rendered,
                    ))
                    .await?;
                let bench = if has_content {
                    let parts = parts(lower, lower, &prepared.rendered);
                    Some(appender.workbench_for(parts, &assembled).await?)
                } else {
                    None
                };
                let snapshot = appender
                    .snapshot_over(Some(assembled.layer), Some(lower))
                    .await?;

                Ok(NextImage {
                    image: None,
                    build: Some(config.clone()),
                    images: images(snapshot, bench),
                    platforms: None,
                    warnings: assembled.warnings,
                })
            }
            BuildOutcome::Waiting(why) => bail!("pool {pool} would wait: {why}"),
            BuildOutcome::Failed => {
                let why = report.fault.as_deref().unwrap_or_default();
                bail!("pool {pool} cannot be built: {why}")
            }
        }
    }
}
