//! Deletes the variants that no node runs, has staged or would return to.
//!
//! Each has a tag with its digest, so the registry's list of tags is the list of variants. A rollback
//! makes them again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::collect::delete_image;
use crate::api::reference::ImageRef;
use crate::api::revision::Outcome;
use crate::api::stream;
use crate::controller::context::Context;
use crate::plan::collection::Deletion;
use crate::plan::history::History;

const SWEEP_EVERY: Duration = Duration::from_secs(60);
/// An edit waits for no longer than this. The rest is left for the next pass.
const LONGEST_SWEEP: Duration = Duration::from_secs(1);

/// It sweeps when a rollout begins or ends, and otherwise now and then.
#[derive(Default)]
pub struct Sweeper {
    last: Option<(Option<(u64, Outcome)>, Instant)>,
    /// What the last sweep found, and has not got to.
    garbage: Vec<ImageRef>,
}

impl Sweeper {
    /// Returns whether it has left garbage, so as not to keep an edit waiting.
    pub async fn sweep(
        &mut self,
        context: &Context,
        pool: &str,
        history: &History,
    ) -> Result<bool> {
        let stream = stream::name(pool, stream::PER_NODE);
        if context.catalog().streams.get(&stream).is_none() {
            return Ok(false);
        }

        let target = history
            .target()
            .map(|target| (target.number(), target.outcome()));
        let is_recent = self
            .last
            .is_some_and(|(last, at)| last == target && at.elapsed() < SWEEP_EVERY);
        if is_recent && self.garbage.is_empty() {
            return Ok(false);
        }

        // After a failure, the next sweep begins from the list.
        let mut garbage = std::mem::take(&mut self.garbage);
        if garbage.is_empty() {
            self.last = Some((target, Instant::now()));

            let repository = context.builder.workspace.repository(&stream)?;
            let tags = context.registry().tags(&repository).await?;
            let digests = tags.iter().filter_map(|tag| stream::digest_of_variant(tag));
            garbage.extend(digests.filter_map(|digest| repository.pinned(&digest).ok()));
        }

        let needed = needed(context);
        garbage.retain(|variant| !needed.contains(variant));

        let started = Instant::now();
        while started.elapsed() < LONGEST_SWEEP
            && let Some(image) = garbage.pop()
        {
            // No other variant lists one of its architectures' images, which hold its own layer.
            let neighbours = Vec::new();
            delete_image(context, &Deletion { image, neighbours }).await?;

            // The registry may now drop the layers that it alone had.
            context.registry().forget();
        }

        self.garbage = garbage;
        Ok(!self.garbage.is_empty())
    }
}

fn needed(context: &Context) -> BTreeSet<ImageRef> {
    let mut needed = BTreeSet::new();
    for node in context.caches.nodes.all() {
        needed.extend(node.annotations.images().cloned());
    }

    let unclaimed = context.contents.unclaimed(&needed);
    needed.extend(unclaimed);
    needed
}
