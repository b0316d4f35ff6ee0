//! The image at the top of the ladder: the config layer on the last build.
//!
//! An image stays valid until the user changes an input, whichever release made it. So where this
//! release would assemble other bytes from the same inputs, the recorded image is kept, and a
//! warning says that a correction waits. The controller and `laminate plan` both ask here.

use anyhow::{Result, bail};

use super::{BuildReport, Builder};
use crate::api::describe;
use crate::api::reference::ImageRef;
use crate::build::append::{Assembled, Recipe};
use crate::image::bootable::NO_KERNEL;
use crate::image::{Unfit, built};
use crate::plan::history::History;

pub struct Output {
    pub image: ImageRef,
    /// `None` for a recorded image that this release would not make.
    pub assembled: Option<Assembled>,
    pub warnings: Vec<String>,
}

impl Builder {
    /// Writes nothing.
    pub async fn output(
        &self,
        stream: &str,
        recipe: Recipe<'_>,
        climb: &BuildReport,
        history: &History,
    ) -> Result<Output> {
        let repository = self.repository(stream)?;
        let recorded =
            history.made_of(&repository.repository(), recipe.lower, recipe.rendered_name);
        let recorded = recorded
            .filter(|_| !climb.is_rebuilt)
            .map(|revision| revision.image());

        let fresh = match self.assemble(stream, recipe, climb).await {
            Err(error) if !error.is::<Unfit>() => return Err(error),
            fresh => fresh,
        };
        let Some(recorded) = recorded else {
            return fresh;
        };

        let is_same = fresh.as_ref().is_ok_and(|fresh| fresh.image == *recorded);
        if is_same || !self.appender.registry.exists(&recorded.into()).await? {
            return fresh;
        }

        let warnings = match fresh {
            Ok(Output { mut warnings, .. }) => {
                warnings.push(format!(
                    "an earlier release made this image, and a correction waits; it arrives with the next edit, or with `laminate rebuild {}`",
                    recipe.pool
                ));
                warnings
            }
            Err(refusal) => vec![format!(
                "an earlier release made this image, and the next edit will be refused: {}",
                describe(&refusal)
            )],
        };

        Ok(Output {
            image: recorded.clone(),
            assembled: None,
            warnings,
        })
    }

    async fn assemble(
        &self,
        stream: &str,
        recipe: Recipe<'_>,
        climb: &BuildReport,
    ) -> Result<Output> {
        let assembled = self.appender.assemble(recipe).await?;
        if !assembled.is_bootable {
            bail!(Unfit(format!("the image {}: {NO_KERNEL}", recipe.lower)));
        }

        let mut warnings = assembled.warnings.clone();
        if let Some(dockerfile) = &climb.dockerfile {
            warnings.extend(self.unwritten_mounts(dockerfile, recipe).await?);
        }

        let image = self
            .repository(stream)?
            .pinned(&assembled.top.blob.digest)?;
        Ok(Output {
            image,
            assembled: Some(assembled),
            warnings,
        })
    }

    async fn unwritten_mounts(&self, dockerfile: &str, recipe: Recipe<'_>) -> Result<Vec<String>> {
        let lower = self.appender.lower(recipe.lower).await?;
        let base = self.appender.built_on(&lower, recipe).await?;

        let Some(platform) = lower.platforms.first() else {
            return Ok(Vec::new());
        };
        let Some(base) = base
            .as_ref()
            .and_then(|base| base.facts_of(&platform.architecture))
        else {
            return Ok(Vec::new());
        };

        Ok(built::unwritten_mounts(dockerfile, base, &platform.facts))
    }
}
