//! Takes an image that was built elsewhere as a pool's own.

use anyhow::{Result, ensure};

use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::stream;
use crate::controller::context::Context;
use crate::image::Unfit;
use crate::plan::publish;

pub async fn adopt(
    context: &Context,
    pool: &str,
    image: &ImageRef,
) -> Result<(BuiltImage, Vec<String>)> {
    let stream = stream::name(pool, stream::EXTERNAL);
    let exists = context.registry().exists(&image.into()).await?;
    ensure!(
        exists,
        "ImageStream {stream}: {image} does not exist; tag another image"
    );

    // The node says what is wrong with a record that cannot be read.
    let layer = context.appender().layer_of(image).await.ok().flatten();
    if let Some(why) = layer.and_then(|layer| publish::refusal(&stream, image, &layer.record)) {
        anyhow::bail!(Unfit(why));
    }

    let mut image = image.clone();
    if publish::must_be_copied(&image, context.settings()) {
        let tag = context
            .builder
            .workspace
            .repository(&stream)?
            .at(&format!("copy-{}", image.short()));
        image = context.appender().copy(&image, &tag).await?;
    }

    let warning = format!(
        "the pool follows {stream}:latest, an image built elsewhere, so its MachineConfigs are not \
         applied to it"
    );
    Ok((BuiltImage::external(image), vec![warning]))
}
