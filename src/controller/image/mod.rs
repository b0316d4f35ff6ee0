//! A pool's image task: it turns the pool's inputs into its newest image.
//!
//! ```text
//! settle ─► make: render ─► build::builder ─► fallback ─► publish ─► content ─► sbom
//!        ─► tend: restore ─► good_tag ─► base_copy ─► collect ─► variants
//! ```
//!
//! `plan::image_task` decides. The task writes no status: it sends an [`ImageState`] to the rollout
//! task, with its errors in it.

mod base_copy;
mod collect;
mod content;
mod fallback;
mod good_tag;
mod make;
mod publish;
mod read_ahead;
mod render;
mod restore;
mod sbom;
mod tend;
mod variants;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio::time::timeout;
use tracing::Instrument;

use self::base_copy::BaseCopy;
use self::collect::Collector;
use self::content::Gatherer;
use self::fallback::Fallback;
use self::good_tag::GoodTag;
use self::publish::Publisher;
use self::read_ahead::ReadAhead;
use self::render::Renders;
use self::sbom::Sboms;
use super::context::Context;
use super::errors::{self, classify};
use super::wakeups::PoolWakeups;
use crate::api::build::{self, Phase};
use crate::api::error::StepError;
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::{BuiltImage, ImageMode};
use crate::api::stream;
use crate::api::wait::Wait;
use crate::cluster::backoff::Backoff;
use crate::plan::history::History;
use crate::plan::image_task::{self, ImageState, ImageStep, NextPass, Retry};
use crate::plan::inputs::{self, ObservedInputs};
use crate::plan::settle::{Edits, SettleFacts};
use crate::plan::target_check::TargetCheck;

/// Puts back what was deleted unseen, and lets retention by age act.
const RESYNC: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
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
}
