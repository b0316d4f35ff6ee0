//! A pool's image task: it turns the pool's inputs into its newest image.
//!
//! ```text
//! settle ─► render ─► build::builder ─► fallback ─► publish ─► content ─► sbom
//!        ─► restore ─► good_tag ─► base_copy ─► collect ─► variants
//! ```
//!
//! `plan::image_task` decides. The task writes no status: it sends an [`ImageState`] to the rollout
//! task, with its errors in it.

mod base_copy;
mod collect;
mod content;
mod fallback;
mod good_tag;
mod publish;
mod read_ahead;
mod render;
mod restore;
mod sbom;
mod variants;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use self::base_copy::BaseCopy;
use self::collect::Collector;
use self::content::Gatherer;
use self::fallback::Fallback;
use self::good_tag::GoodTag;
use self::publish::{Parts, Publisher};
use self::read_ahead::ReadAhead;
use self::render::Renders;
use self::sbom::Sboms;
use super::context::Context;
use super::earlier;
use super::errors::{self, classify};
use super::wakeups::PoolWakeups;
use crate::api::build::{self, Phase};
use crate::api::error::{ErrorKind, StepError};
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::{BuiltImage, ImageMode};
use crate::api::stream;
use crate::api::wait::Wait;
use crate::build::render::Prepared;
use crate::cluster::backoff::Backoff;
use crate::cluster::sealing::ClusterKey;
use crate::plan::after::Earlier;
use crate::plan::build::facts::ImageFacts;
use crate::plan::build::recipe;
use crate::plan::build::report::BuildReport;
use crate::plan::history::History;
use crate::plan::image_task::{self, Edits, ImageState, ImageStep, NextPass, Retry, SettleFacts};
use crate::plan::inputs::{self, ObservedInputs};
use crate::plan::release::{self, McoBase};
use crate::plan::target_check::{TargetCheck, TargetState};

/// Puts back what was deleted unseen, and lets retention by age act.
const RESYNC: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// Most images are made in less, and then the status need not say that one is being made.
const WORTH_TELLING: Duration = Duration::from_millis(500);
/// For a pass and the pause after it. A pass may read a base for the first time.
const PASS_LIMIT: Duration = Duration::from_secs(3 * 3600);

struct ImageTask {
    context: Arc<Context>,
    name: String,
    state: ImageState,
    outbox: Outbox,
    started: Instant,
    /// The MachineConfigs that `state.configs` is the fingerprint of, and the inputs at that time.
    configs: Vec<Arc<MachineConfig>>,
    hashed: Option<ObservedInputs>,
    edits: Edits,
    renders: Renders,
    fallback: Fallback,
    publisher: Publisher,
    gatherer: Gatherer,
    sboms: Sboms,
    target_check: TargetCheck,
    good_tag: GoodTag,
    base_copy: BaseCopy,
    read_ahead: ReadAhead,
    collector: Collector,
    /// By what the user has said. The task's own writes wake it, and must not cut the wait short.
    backoff: Backoff<ObservedInputs>,
}

/// The way to the rollout task.
#[derive(Clone)]
struct Outbox {
    sender: watch::Sender<Arc<ImageState>>,
    wakeups: Arc<PoolWakeups>,
}

/// What one pass makes an image of.
struct Job<'a> {
    pool: &'a MachineConfigPool,
    layered: &'a LayeredPool,
    history: &'a History,
    mode: ImageMode,
    inputs: &'a ObservedInputs,
}

/// How a pass left the images that were made earlier.
struct Tended {
    target: TargetState,
    /// Whether it stopped collecting only so as not to keep an edit waiting.
    has_garbage: bool,
}

pub async fn run(context: Arc<Context>, name: String, sender: watch::Sender<Arc<ImageState>>) {
    let wakeups = context.wakeups.of(&name);
    let heartbeat = context
        .probes
        .heartbeat(&format!("the image of pool {name}"));

    let mut task = ImageTask {
        state: ImageState::default(),
        outbox: Outbox {
            sender,
            wakeups: Arc::clone(&wakeups),
        },
        started: Instant::now(),
        configs: Vec::new(),
        hashed: None,
        edits: Edits::default(),
        renders: Renders::new(context.settings()),
        fallback: Fallback::default(),
        publisher: Publisher::default(),
        gatherer: Gatherer::default(),
        sboms: Sboms::default(),
        target_check: TargetCheck::default(),
        good_tag: GoodTag::default(),
        base_copy: BaseCopy::default(),
        read_ahead: ReadAhead::default(),
        collector: Collector::default(),
        backoff: Backoff::new(FIRST_RETRY, LONGEST_RETRY),
        context,
        name,
    };

    loop {
        heartbeat.next_within(PASS_LIMIT);
        if wakeups.lost_image.swap(false, Ordering::SeqCst) {
            task.target_check.make_due();
            task.backoff.reset();
        }

        let span = tracing::info_span!("image", pool = task.name);
        let pause = task.pass().instrument(span).await;
        task.outbox.send(&task.state);

        let _ = timeout(pause, wakeups.image.notified()).await;
    }
}

impl Job<'_> {
    fn previous(&self) -> Option<&BuiltImage> {
        self.history.latest_built().map(|built| &built.spec.product)
    }
}

impl Outbox {
    fn send(&self, state: &ImageState) {
        if **self.sender.borrow() != *state {
            self.sender.send_replace(Arc::new(state.clone()));
            self.wakeups.rollout.notify_one();
        }
    }
}

impl ImageTask {
    /// Returns how long the next pass can wait.
    async fn pass(&mut self) -> Duration {
        let Some(objects) = self.context.objects_of(&self.name) else {
            return RESYNC;
        };
        let pool = objects.pool.object.as_ref();
        let layered = objects
            .settings
            .as_ref()
            .map(|settings| settings.object.as_ref());

        let inputs = layered.map(|layered| self.context.inputs_of(pool, layered));
        let updater = inputs
            .as_ref()
            .map_or_else(|| self.context.mode().updater, |inputs| inputs.mode.updater);
        self.read_configs(pool, inputs.as_ref());
        self.read_node_configs();

        // A config that came after its path was declared secret must not meet the older settings.
        if self.has_changed(layered) {
            return Duration::ZERO;
        }

        match (image_task::next(&objects, updater), layered, &inputs) {
            (ImageStep::Make(mode), Some(layered), Some(inputs)) => {
                self.make(&Job {
                    pool,
                    layered,
                    history: &objects.history,
                    mode,
                    inputs,
                })
                .await
            }
            (ImageStep::Idle, ..) => {
                Context::warn(
                    self.context
                        .builder
                        .fail_unfinished(&self.name, "the pool is not layered")
                        .await,
                );
                RESYNC
            }
            _ => {
                self.state = self.state.holding(inputs);
                RESYNC
            }
        }
    }

    fn read_configs(&mut self, pool: &MachineConfigPool, inputs: Option<&ObservedInputs>) {
        if inputs.is_some() && self.hashed.as_ref() != inputs {
            self.configs = self.context.caches.configs.all();
            self.state.configs = inputs::of_configs(pool, &self.configs);
            self.state.observed = None;
            self.hashed = inputs.cloned();
        }
    }

    fn read_node_configs(&mut self) {
        let fingerprint = self.context.node_configs_fingerprint();

        if self.state.node_configs != fingerprint {
            self.state.node_configs = fingerprint;
            self.state.observed = None;
            self.backoff.reset();
        }
    }

    fn has_changed(&self, layered: Option<&LayeredPool>) -> bool {
        let latest = self.context.caches.layered.get(&self.name);
        let latest = latest.as_ref().map(|latest| &latest.object.spec);

        latest != layered.map(|layered| &layered.spec)
    }

    async fn make(&mut self, job: &Job<'_>) -> Duration {
        let builds = self.context.catalog().users_fingerprint(&self.name);
        let attempt = ObservedInputs {
            builds,
            ..job.inputs.clone()
        };
        if let Some(left) = self.backoff.remaining(&attempt) {
            self.state.come_to_rest(job.inputs.clone());
            return left;
        }

        let ensured = self
            .context
            .builder
            .ensure_objects(job.pool, &job.layered.spec, job.previous())
            .await;
        let made = match ensured {
            Err(error) => Err(classify(&error)),
            Ok(()) => {
                if let Some(left) = self.settle(job) {
                    self.state.wait_for(Wait::Settling);
                    return left;
                }
                self.make_in_turn(job).await
            }
        };

        let retry = match &made {
            Ok(_) => None,
            Err(error) => Some(self.handle(error).await),
        };
        self.state.come_to_rest(job.inputs.clone());
        self.outbox.send(&self.state);

        let tended = self.tend(job).await.map_err(|error| classify(&error));
        if let Err(error) = &tended {
            errors::log(error);
        }
        self.state.record_upkeep(tended.as_ref().err());

        let tended = tended.ok();
        let has_garbage = tended.as_ref().is_some_and(|tended| tended.has_garbage);

        match image_task::next_pass(retry, tended.map(|tended| tended.target)) {
            NextPass::AtOnce => Duration::ZERO,
            NextPass::AfterBackoff => self.backoff.fail(attempt),
            NextPass::AsUsual if has_garbage => Duration::ZERO,
            NextPass::AsUsual => {
                self.backoff.reset();
                made.ok().flatten().unwrap_or(RESYNC)
            }
        }
    }

    /// How much longer to wait for further edits, if at all.
    fn settle(&mut self, job: &Job<'_>) -> Option<Duration> {
        let catalog = self.context.catalog();
        let custom = build::config_name(&self.name, stream::CUSTOM);
        let config = catalog.configs.get(&custom);

        self.edits.settle(&SettleFacts {
            configs: &self.state.configs,
            node_configs: &self.state.node_configs,
            spec: &job.layered.spec,
            dockerfile: config.as_ref().map(|config| config.spec.dockerfile()),
            has_revision: job.history.target().is_some(),
            is_asked_for: catalog
                .builds_of(&custom)
                .iter()
                .any(|build| build.phase() == Phase::New),
            now: self.started.elapsed(),
        })
    }

    /// Waits for a slot, and says so if the user's edit is kept waiting. Returns when to poll a
    /// build.
    async fn make_in_turn(&mut self, job: &Job<'_>) -> Result<Option<Duration>, StepError> {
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

    async fn handle(&mut self, error: &StepError) -> Retry {
        let builder = &self.context.builder;
        let retry = self.state.record_error(error);

        match retry {
            Retry::AfterEdit => {
                Context::warn(builder.fail_unfinished(&self.name, &error.message).await)
            }
            Retry::Later => {
                errors::log(error);
                builder.forget();
                Context::warn(builder.fail_requests(&self.name, &error.message).await);
            }
            Retry::Quietly => errors::log(error),
        }

        retry
    }

    /// Looks after the images that were made earlier, however this pass has gone.
    async fn tend(&mut self, job: &Job<'_>) -> anyhow::Result<Tended> {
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
