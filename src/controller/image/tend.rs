//! The second half of a pass: looks after the images that were made earlier.

use anyhow::Context as _;

use super::base_copy::BaseCopy;
use super::good_tag::GoodTag;
use super::publish::Publisher;
use super::sbom::Sboms;
use super::{ImageTask, Job, restore};
use crate::plan::target_check::TargetState;

/// How a pass left the images that were made earlier.
pub struct Tended {
    pub target: TargetState,
    /// Whether it stopped collecting only so as not to keep an edit waiting.
    pub has_garbage: bool,
}

impl ImageTask {
    /// Runs however the first half has gone.
    pub(super) async fn tend(&mut self, job: &Job<'_>) -> anyhow::Result<Tended> {
        let context = &self.context;
        let objects = context.objects_of(&self.name).context("the pool is gone")?;
        let history = &objects.history;

        let target = restore::check(
            context,
            job.pool,
            history,
            &mut self.target_check,
            self.started.elapsed(),
        )
        .await?;
        self.state.lost = self.target_check.lost();
        if target == TargetState::JustLost {
            // The next pass makes again what the pool's inputs can.
            context.builder.forget();
            self.publisher = Publisher::default();
            self.sboms = Sboms::default();
            self.good_tag = GoodTag::default();
            self.base_copy = BaseCopy::default();
            return Ok(Tended {
                target,
                has_garbage: false,
            });
        }

        // A history that is only partly restored would move the tag back.
        if objects.obstacle().is_none() {
            let now = self.started.elapsed();
            self.good_tag.keep(context, &self.name, history, now).await;
        }

        let newest = self.state.newest.as_ref().or(job.previous());
        if let Some(base) = newest.and_then(|newest| newest.base.as_ref()) {
            self.base_copy.keep(context, job.layered, base);
        }
        if let Some((newest, waiting)) = newest.zip(self.state.waiting_base.as_ref()) {
            self.read_ahead.start(context, newest, waiting);
        }

        let mut has_garbage = false;
        if objects.obstacle().is_none() {
            has_garbage = self
                .collector
                .collect(context, job.layered, history, self.state.newest.as_ref())
                .await?;
        }
        Ok(Tended {
            target,
            has_garbage,
        })
    }
}
