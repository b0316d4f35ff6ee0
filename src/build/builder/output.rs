//! A pool's finished image: the config layer on the last build.
//!
//! `plan::build::output` says when an image on record is kept in its place. The controller and
//! `laminate plan` both ask here, and nothing is written.

use anyhow::{Result, bail};

use super::Builder;
use crate::api::describe;
use crate::api::reference::ImageRef;
use crate::build::append::{Assembled, Recipe};
use crate::image::bootable::NO_KERNEL;
use crate::image::{Unfit, built};
use crate::plan::build::output;
use crate::plan::build::report::BuildReport;
use crate::plan::history::History;

pub struct Output {
    pub image: ImageRef,
    /// `None` for a recorded image that this release would not make.
    pub assembled: Option<Assembled>,
    pub warnings: Vec<String>,
}

impl Builder {
    pub async fn output(
        &self,
        stream: &str,
        recipe: Recipe<'_>,
        report: &BuildReport,
        history: &History,
    ) -> Result<Output> {
        let repository = self.workspace.repository(stream)?.repository();
        let recorded = history.made_of(&repository, recipe.lower, recipe.rendered_name);

        let fresh = match self.assemble(stream, recipe, report).await {
            Err(error) if !error.is::<Unfit>() => return Err(error),
            fresh => fresh,
        };

        let fresh_image = fresh.as_ref().map(|fresh| &fresh.image).map_err(describe);
        let recorded = recorded.map(|revision| revision.image());
        let Some((kept, warning)) =
            output::to_keep(recipe.pool, recorded, fresh_image, report.is_rebuilt)
        else {
            return fresh;
        };

        if !self
            .workspace
            .appender
            .registry
            .exists(&kept.into())
            .await?
        {
            return fresh;
        }

        let mut warnings = fresh.map(|fresh| fresh.warnings).unwrap_or_default();
        warnings.push(warning);

        Ok(Output {
            image: kept.clone(),
            assembled: None,
            warnings,
        })
    }

    async fn assemble(
        &self,
        stream: &str,
        recipe: Recipe<'_>,
        report: &BuildReport,
    ) -> Result<Output> {
        let assembled = self.workspace.appender.assemble(recipe).await?;
        if !assembled.is_bootable {
            bail!(Unfit(format!("the image {}: {NO_KERNEL}", recipe.lower)));
        }

        let mut warnings = assembled.warnings.clone();
        if let Some(dockerfile) = &report.dockerfile {
            warnings.extend(self.unwritten_mounts(dockerfile, recipe).await?);
        }

        let image = self
            .workspace
            .repository(stream)?
            .pinned(&assembled.top.blob.digest)?;
        Ok(Output {
            image,
            assembled: Some(assembled),
            warnings,
        })
    }

    async fn unwritten_mounts(&self, dockerfile: &str, recipe: Recipe<'_>) -> Result<Vec<String>> {
        let appender = &self.workspace.appender;
        let lower = appender.lower(recipe.lower).await?;
        let base = appender.built_on(&lower, recipe).await?;

        let warnings = lower.platforms.first().and_then(|platform| {
            let base = base.as_ref()?.facts_of(&platform.architecture)?;
            Some(built::unwritten_mounts(dockerfile, base, &platform.facts))
        });

        Ok(warnings.unwrap_or_default())
    }
}
