//! Shows an image in the registry's tags, the pool's streams and a rendered MachineConfig.

use anyhow::Result;

use crate::api::describe;
use crate::api::image_name::Name;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::stream::{self, LATEST};
use crate::build::render::Prepared;
use crate::controller::context::Context;
use crate::plan::publish;
use crate::registry::may_be_immutable;

/// A registry may collect a manifest that no tag points at. Returns warnings.
pub async fn in_registry(
    context: &Context,
    image: &ImageRef,
    own_tag: String,
    rendered: &ImageRef,
) -> Result<Vec<String>> {
    let tag = Name::from(image).at(&own_tag);
    let tagged = context.registry().resolve(&tag).await.ok();
    let own_tag = publish::free_tag(own_tag, tagged.as_ref(), image);
    set_tag(context, image, &own_tag).await?;

    let mut warnings = Vec::new();
    for image in [image, rendered] {
        match set_tag(context, image, LATEST).await {
            Err(error) if may_be_immutable(&error) => warnings.push(format!(
                "the registry does not move {}:{LATEST}, which nodes do not need; exempt that tag \
                 from immutability",
                image.repository()
            )),
            moved => moved?,
        }
    }
    Ok(warnings)
}

pub async fn set_tag(context: &Context, image: &ImageRef, tag: &str) -> Result<()> {
    let registry = context.registry();
    let tag = Name::from(image).at(tag);
    if registry.resolve(&tag).await.ok().as_ref() == Some(image) {
        return Ok(());
    }

    let manifest = context.appender().manifest(&image.into()).await?;
    registry.put_manifest(&tag, &manifest).await
}

pub async fn in_streams(
    context: &Context,
    pool: &str,
    image: &ImageRef,
    rendered_name: &str,
    rendered: &ImageRef,
) -> Result<()> {
    let backend = &context.builder.backend;

    let image_stream = image.repository().rsplit('/').next().unwrap_or_default();
    let image_tags = [(LATEST, image)];
    let rendered_stream = stream::name(pool, stream::RENDERED);
    let rendered_tags = [(rendered_name, rendered), (LATEST, rendered)];

    tokio::try_join!(
        backend.tag(context.catalog(), image_stream, &image_tags),
        backend.tag(context.catalog(), &rendered_stream, &rendered_tags),
    )
    .map(drop)
}

/// It is for people to read, so a failure is only a warning. The registry has the copy that counts.
pub async fn show_rendered(
    context: &Context,
    pool: &MachineConfigPool,
    prepared: &Prepared,
) -> Result<(), String> {
    let configs = &context.caches.configs;
    if configs.get(&prepared.name).is_some() {
        return Ok(());
    }

    let object = publish::rendered_machine_config(pool, &prepared.name, &prepared.rendered)?;
    match configs.create(&object).await {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("{}; nodes do not need it", describe(&error))),
    }
}
