//! The first half of a pass: takes a pool's inputs as far towards a published image as they go.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::publish::Parts;
use super::{ImageTask, Job};
use crate::api::error::{ErrorKind, StepError};
use crate::api::layered_pool::LayeredPool;
use crate::api::revision::{BuiltImage, ImageMode};
use crate::build::render::Prepared;
use crate::cluster::sealing::ClusterKey;
use crate::controller::earlier;
use crate::controller::errors::classify;
use crate::plan::after::Earlier;
use crate::plan::build::facts::ImageFacts;
use crate::plan::build::recipe;
use crate::plan::build::report::BuildReport;
use crate::plan::release::{self, McoBase};

/// Most images are made in less, and then the status need not say that one is being made.
const WORTH_TELLING: Duration = Duration::from_millis(500);

impl ImageTask {
    /// Waits for a slot, and says so if the user's edit is kept waiting. Returns when to poll a
    /// build.
    pub(super) async fn make_in_turn(
        &mut self,
        job: &Job<'_>,
    ) -> Result<Option<Duration>, StepError> {
        let context = Arc::clone(&self.context);
        let outbox = self.outbox.clone();
        let meanwhile = self.state.while_making(job.pool, job.layered, job.inputs);

        let tell_if_slow = async move {
            if let Some(state) = meanwhile {
                sleep(WORTH_TELLING).await;
                outbox.send(&state);
            }
            std::future::pending().await
        };
        let work = async {
            let _slot = context.image_slots.acquire().await;
            self.make_image(job).await
        };

        let made = tokio::select! {
            made = work => made,
            never = tell_if_slow => never,
        };

        let (prepared, report) = made?;
        if report.has_image() {
            self.tag_image(job, &prepared).await?;
            self.attach_sboms(job).await;
        }
        Ok(report.poll)
    }

    /// Goes as far as the stages allow, and returns what it was working with.
    async fn make_image(
        &mut self,
        job: &Job<'_>,
    ) -> Result<(Arc<Prepared>, BuildReport), StepError> {
        let context = &Arc::clone(&self.context);
        let key = context.key();
        let key = key.ok_or(ErrorKind::Refused.error("there is no cluster key"))?;
        let prepared = self
            .renders
            .of(job, &key, &self.configs, &self.state.configs)
            .await?;

        let mco_base = self.mco_base(job)?;
        let facts = ImageFacts {
            pool: job.pool,
            layered: job.layered,
            rendered: &prepared.rendered,
            mco_base: mco_base.as_ref(),
            previous: job.previous(),
            architectures: &self.architectures(job.layered),
            dockerfile: None,
            is_earlier_making_image: matches!(
                earlier::observe(context, job.layered),
                Some(Earlier::Found(earlier)) if earlier.is_making_image()
            ),
        };
        let mut report = context
            .builder
            .build_stages(facts, &key)
            .await
            .map_err(|error| classify(&error))?;

        let good = self.state.image_to_fall_back_on(job.history, job.mode);
        let prepared = self
            .fallback
            .apply(context, job, good, prepared, &mut report)
            .await;
        self.state.record_stages(&report, &prepared.warnings);
        self.state.warnings.extend(self.good_tag.warning.clone());

        let parts = Parts {
            pool: job.pool,
            history: job.history,
            mode: job.mode,
            prepared: &prepared,
            report: &report,
        };
        let published = self.publisher.push(context, &parts).await;
        if let Some((image, warnings)) = published.map_err(|error| classify(&error))? {
            let (image, poll) = self.add_content(job, image, &key).await?;

            report.poll = report.poll.into_iter().chain(poll).min();
            self.state.record_image(image, warnings, report.retriggered);
        }

        Ok((prepared, report))
    }

    /// Also returns when to look at the content's Secrets again.
    async fn add_content(
        &mut self,
        job: &Job<'_>,
        mut image: BuiltImage,
        key: &ClusterKey,
    ) -> Result<(BuiltImage, Option<Duration>), StepError> {
        let node_configs = &self.state.node_configs;
        let gathering = self
            .gatherer
            .gather(&self.context, job, &image, node_configs, key);
        let gathered = gathering.await.map_err(|error| classify(&error))?;

        image.node_content = gathered.content;
        self.state.render_fault = gathered.fault;
        self.state.warnings.extend(gathered.warning);

        Ok((image, gathered.poll))
    }

    fn mco_base(&self, job: &Job<'_>) -> Result<Option<McoBase>, StepError> {
        if job.mode != ImageMode::MachineConfig {
            return Ok(None);
        }

        let pools = self.context.pools();
        release::base_of(job.pool, &pools, &self.configs, &job.inputs.mode.release)
            .map_err(|why| ErrorKind::Refused.error(why))
    }

    /// The rollout task starts on the nodes while the streams are brought up to date.
    async fn tag_image(&mut self, job: &Job<'_>, prepared: &Prepared) -> Result<(), StepError> {
        if let Some(state) = self.state.while_tagging(job.history) {
            self.outbox.send(&state);
        }

        let tagged = self.publisher.tag(&self.context, job.pool, prepared).await;
        self.state
            .warnings
            .extend(tagged.map_err(|error| classify(&error))?);

        Ok(())
    }

    /// Under a pin or after a rollback, the nodes' image is not the newest.
    async fn attach_sboms(&mut self, job: &Job<'_>) {
        if !job.layered.spec.attach_sbom {
            return;
        }

        let target = job.history.target().map(|target| &target.spec.product);
        let images: Vec<&BuiltImage> = self.state.newest.iter().chain(target).collect();

        let warnings = self.sboms.attach(&self.context, &images).await;
        self.state.warnings.extend(warnings);
    }

    fn architectures(&self, layered: &LayeredPool) -> Vec<String> {
        let nodes = &self.context.caches.nodes;
        let members = self.context.members.of(&self.name, nodes);
        let all = if members.is_empty() {
            nodes.all()
        } else {
            Vec::new()
        };

        recipe::architectures(
            &layered.spec,
            members.iter().map(Arc::as_ref),
            all.iter().map(Arc::as_ref),
        )
    }
}
