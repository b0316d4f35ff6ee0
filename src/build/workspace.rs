//! What every part of a build works with: the cluster's objects, the registry and the settings.
//!
//! `builder` owns one, and lends it to the back end.

use anyhow::{Context, Result};

use super::append::{Appender, Recipe};
use super::catalog::Catalog;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::settings::Settings;
use crate::plan::build::objects::FROM;
use crate::plan::build::stages::Stage;

pub struct Workspace {
    pub catalog: Catalog,
    pub appender: Appender,
    pub settings: Settings,
}

/// A stage, once the image below it is known.
#[derive(Clone, Copy)]
pub struct StageRun<'a> {
    pub stage: &'a Stage,
    pub below: &'a ImageRef,
    /// The hash of all that the user has said of it.
    pub inputs: &'a str,
    /// A fingerprint of the ConfigMaps that it mounts, if there are any.
    pub volumes: Option<&'a str>,
    /// The hash without that fingerprint, under which the first release kept its results.
    pub inputs_by_name: &'a str,
}

/// The image that a stage's Builds start from.
pub struct FromImage {
    pub image: ImageRef,
    pub architectures: Vec<String>,
}

impl Workspace {
    /// The repository that holds a stream's images.
    pub fn repository(&self, stream: &str) -> Result<Name> {
        let repository = self.settings.registry.repository_of(stream).parse();

        repository
            .context("the setting registry.repository; set it with `laminate install --registry`")
    }

    /// Puts the image below, with the files that builds may see, into the stage's own repository.
    /// The builder then needs no login but laminate's, and finds the base's layers there when it
    /// pushes.
    pub async fn push_from_image(&self, run: StageRun<'_>) -> Result<FromImage> {
        let tag = self.repository(&run.stage.stream)?.at(FROM);
        let recipe = Recipe {
            lower: run.below,
            base: None,
            architectures: &run.stage.architectures,
            rendered: &run.stage.visible,
            pool: &run.stage.pool,
            rendered_name: "",
        };

        let assembled = self.appender.assemble(recipe).await?;
        self.appender.push(&assembled, &tag).await?;

        let image = tag.pinned(&assembled.top.blob.digest)?;
        let architectures = self.appender.architectures(&image).await?;

        Ok(FromImage {
            image,
            architectures: architectures.into_iter().collect(),
        })
    }
}
