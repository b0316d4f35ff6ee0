//! Keeps a pool's target in the registry, and signed by the current keys.
//!
//! When the target is first seen to be lost, the image task makes its image afresh, which brings
//! back whatever the pool's inputs still make. Only a target that is still missing after that is
//! put together here, from the parts that its revision names.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use kube::{Resource, ResourceExt};

use super::publish;
use crate::api::describe;
use crate::api::event::Event;
use crate::api::image_name::Name;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::build::append::Recipe;
use crate::controller::context::Context;
use crate::plan::history::History;
use crate::plan::image_task::TargetState;

/// How soon a rotated signing key or a lost image is noticed in a pool at rest.
const CHECK_EVERY: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Restorer {
    /// The target that was last seen whole, and when.
    checked: Option<(ImageRef, Instant)>,
    /// The target that was last seen missing, and why it could not be put together, once that was
    /// tried.
    missing: Option<(ImageRef, Option<String>)>,
}

impl Restorer {
    pub fn check_at_once(&mut self) {
        self.checked = None;
    }

    /// The target that cannot be made again, and why.
    pub fn lost(&self) -> Option<(ImageRef, String)> {
        let (image, why) = self.missing.clone()?;

        Some((image, why?))
    }

    pub async fn check(
        &mut self,
        context: &Context,
        pool: &MachineConfigPool,
        history: &History,
    ) -> Result<TargetState> {
        let Some(target) = history.target().map(|target| &target.spec.product) else {
            return Ok(TargetState::AsBefore);
        };
        let image = &target.image;

        let is_checked = self
            .checked
            .as_ref()
            .is_some_and(|(checked, at)| checked == image && at.elapsed() < CHECK_EVERY);
        if is_checked {
            return Ok(TargetState::AsBefore);
        }

        let was_missing = self
            .missing
            .as_ref()
            .is_some_and(|(missing, _)| missing == image);
        if !context.registry().exists(&image.into()).await? {
            if !was_missing {
                self.missing = Some((image.clone(), None));
                return Ok(TargetState::JustLost);
            }

            if let Err(error) = put_together(context, &pool.name_any(), target).await {
                self.missing = Some((image.clone(), Some(cannot_be_made(image, &error))));
                return Ok(TargetState::AsBefore);
            }
        }

        if was_missing {
            let message = format!("the registry had lost {image}, so it was pushed again");
            context.events.send(
                &pool.object_ref(&()),
                &Event::warning("ImageRestored", message),
            );
            context.wakeups.of(&pool.name_any()).rollout.notify_one();
        }
        self.missing = None;

        publish::sign(context, image).await?;
        self.checked = Some((image.clone(), Instant::now()));
        Ok(TargetState::AsBefore)
    }
}

/// From the manifest in the controller's cache, or else from the lower image and the rendered
/// config.
async fn put_together(context: &Context, pool: &str, target: &BuiltImage) -> Result<()> {
    let appender = context.appender();
    let name = Name::from(&target.image);

    let copied = appender.copy(&target.image, &name).await;
    let (Err(_), Some(lower), Some(stored)) = (&copied, &target.lower, &target.rendered_image)
    else {
        return copied.map(drop);
    };

    let recipe = Recipe {
        lower,
        base: target.base.as_ref(),
        architectures: &[],
        rendered: &appender
            .load_rendered(stored)
            .await
            .context("its rendered config")?,
        pool,
        rendered_name: &target.rendered_config,
    };
    let assembled = appender.assemble(recipe).await?;
    ensure!(
        assembled.top.blob.digest == target.image.digest(),
        "its parts make another image"
    );

    appender.push(&assembled, &name).await.map(drop)
}

fn cannot_be_made(image: &ImageRef, error: &anyhow::Error) -> String {
    format!(
        "the registry has lost {image}, and it cannot be made again; roll back, or edit a config: \
         {}",
        describe(error)
    )
}
