//! Keeps a copy of a pool's base in laminate's registry.
//!
//! A registry may drop a digest once its tag has moved on, and every config edit needs the base.
//! `Access::copies` is how reads find the copy. It is made in the background, since it can take
//! minutes, and no edit should wait for that.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use kube::Resource;
use tokio_util::task::AbortOnDropHandle;

use crate::api::describe;
use crate::api::event::Event;
use crate::api::layered_pool::LayeredPool;
use crate::api::reference::ImageRef;
use crate::api::stream::BASES_REPOSITORY;
use crate::controller::context::Context;

/// The copy has its base's labels, and one of those may make it expire.
const CHECK_EVERY: Duration = Duration::from_secs(15 * 60);

#[derive(Default)]
pub struct BaseCopy {
    kept: Option<(ImageRef, AbortOnDropHandle<()>)>,
}

impl BaseCopy {
    pub fn keep(&mut self, context: &Arc<Context>, layered: &LayeredPool, base: &ImageRef) {
        if self.kept.as_ref().is_some_and(|(kept, _)| kept == base) {
            return;
        }

        let task = tokio::spawn(run(Arc::clone(context), layered.clone(), base.clone()));
        self.kept = Some((base.clone(), AbortOnDropHandle::new(task)));
    }
}

async fn run(context: Arc<Context>, layered: LayeredPool, base: ImageRef) {
    loop {
        if let Err(error) = copy(&context, &base).await {
            let message = format!(
                "edits will fail if its registry drops {base}, of which there is no copy: {}",
                describe(&error)
            );
            let event = Event::warning("BaseNotCopied", message);
            context.events.send(&layered.object_ref(&()), &event);
        }

        tokio::time::sleep(CHECK_EVERY).await;
    }
}

async fn copy(context: &Context, base: &ImageRef) -> Result<()> {
    let repository = context.builder.workspace.repository(BASES_REPOSITORY)?;
    let tag = repository.at(&base.digest().replace("sha256:", "base-"));

    if !context.registry().exists(&tag).await? {
        context.appender().copy(base, &tag).await?;
    }
    Ok(())
}
