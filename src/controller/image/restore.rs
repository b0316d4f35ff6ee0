//! Keeps a pool's target in the registry, and signed by the current keys.
//!
//! `plan::target_check` decides.

use std::time::Duration;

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
use crate::plan::target_check::{TargetCheck, TargetState, TargetStep};

pub async fn check(
    context: &Context,
    pool: &MachineConfigPool,
    history: &History,
    check: &mut TargetCheck,
    now: Duration,
) -> Result<TargetState> {
    let target = history.target().map(|target| &target.spec.product);
    let Some(target) = target.filter(|target| check.is_due(&target.image, now)) else {
        return Ok(TargetState::AsBefore);
    };
    let image = &target.image;

    let exists = context.registry().exists(&image.into()).await?;
    match check.next(image, exists) {
        TargetStep::Sign => {}
        TargetStep::MakeAfresh => return Ok(TargetState::JustLost),
        TargetStep::PutTogether => {
            if let Err(error) = put_together(context, &pool.name_any(), target).await {
                check.record_failure(cannot_be_made(image, &error));
                return Ok(TargetState::AsBefore);
            }
        }
    }

    if check.record_found(image) {
        announce_return(context, pool, image);
    }

    publish::sign(context, image).await?;
    check.record_signed(image, now);
    Ok(TargetState::AsBefore)
}

fn announce_return(context: &Context, pool: &MachineConfigPool, image: &ImageRef) {
    let message = format!("the registry had lost {image}, so it was pushed again");
    let event = Event::warning("ImageRestored", message);

    context.events.send(&pool.object_ref(&()), &event);
    context.wakeups.of(&pool.name_any()).rollout.notify_one();
}

/// From the manifest in the controller's cache, or else from the lower image and the rendered
/// config.
pub async fn put_together(context: &Context, pool: &str, target: &BuiltImage) -> Result<()> {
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
