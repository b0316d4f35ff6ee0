//! Reads a base that waits for approval, in the background.
//!
//! Its facts are then in the registry, so `laminate approve` lists its packages without downloading
//! it, and the image follows the approval at once.

use std::sync::Arc;

use tokio_util::task::AbortOnDropHandle;

use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::controller::context::Context;

#[derive(Default)]
pub struct ReadAhead {
    started: Option<(ImageRef, AbortOnDropHandle<()>)>,
}

impl ReadAhead {
    /// Each base gets one try, since whoever needs it after a failure reads it then.
    pub fn start(&mut self, context: &Arc<Context>, built: &BuiltImage, base: &ImageRef) {
        if self.started.as_ref().is_some_and(|(read, _)| read == base) {
            return;
        }

        let (context, built, waiting) = (Arc::clone(context), built.clone(), base.clone());
        let task = tokio::spawn(async move {
            context.appender().base_update(&built, &waiting).await;
        });
        self.started = Some((base.clone(), AbortOnDropHandle::new(task)));
    }
}
