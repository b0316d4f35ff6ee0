//! A pool's inputs → its newest image: settle, render, climb the ladder, append.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;

use super::context::Context;
use super::publish::{self, Published};
use super::{collect, revisions};
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::{build, describe, lock, stream};
use crate::build::builder::{BuildOutcome, ImageFacts};
use crate::build::render::{Prepared, Renderer, Unfetched, input_of};
use crate::cluster::backoff::Backoff;
use crate::image::Unfit;
use crate::plan::build::recipe;
use crate::plan::inputs;
use crate::plan::mode::{ModeChoice, NodeUpdater};

/// Puts back what was deleted unseen, and lets retention by age act.
const RESYNC: Duration = Duration::from_secs(60);
/// A stream of edits holds up an image for at most this many times `settle`.
const LONGEST_SETTLE: u32 = 10;

/// What a pipeline has to say to its steward.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Made {
    /// What it was working from, if it has come to rest.
    pub seen: Option<Seen>,
    /// The fingerprint of the pool's MachineConfigs at that time.
    pub configs: String,
    pub newest: Option<BuiltImage>,
    pub retriggered: bool,
    /// A reason for the `InProgress` condition, and the words for it.
    pub busy: Option<(&'static str, String)>,
    pub render_fault: Option<String>,
    pub build_fault: Option<String>,
    pub warnings: Vec<String>,
    pub base: Option<ImageRef>,
    pub waiting_base: Option<ImageRef>,
}

/// All that a pipeline works from, in a form that is cheap to compare.
#[derive(Clone, Debug, PartialEq)]
pub struct Seen {
    config_epoch: u64,
    settings: String,
    pub builds: String,
    choice: ModeChoice,
}

impl Seen {
    pub fn now(shared: &Context, pool: &MachineConfigPool, layered: &LayeredPool) -> Self {
        Self {
            config_epoch: shared.signals.config_epoch.load(Ordering::SeqCst),
            settings: inputs::fingerprint(
                pool,
                layered,
                &json!(pool.spec.machine_config_selector).to_string(),
            ),
            builds: shared.builder.catalog.fingerprint(&pool.name_any()),
            choice: shared.choice(),
        }
    }
}

struct Pipeline {
    shared: Arc<Context>,
    name: String,
    renderer: Renderer,
    made: Made,
    /// The epoch and selector that `made.configs` is for.
    hashed: Option<(u64, String)>,
    /// The inputs as last seen, since when they have been so, and when the first unsettled edit came.
    edits: (String, Instant, Option<Instant>),
    prepared: Option<(String, Result<Arc<Prepared>, String>)>,
    published: Published,
    collector: collect::Collector,
}

pub async fn run(shared: Arc<Context>, name: String) {
    let (signals, renderer) = (
        shared.signals.of(&name),
        Renderer::new(shared.builder.settings.remote_sources.clone()),
    );
    let (made, published, collector) = Default::default();
    let mut pipeline = Pipeline {
        shared,
        name,
        renderer,
        made,
        hashed: None,
        edits: (String::new(), Instant::now(), None),
        prepared: None,
        published,
        collector,
    };
    let mut backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
    loop {
        if signals.lost_image.swap(false, Ordering::SeqCst) {
            pipeline.shared.builder.forget();
            pipeline.published = Published::default();
        }
        let pause = pipeline
            .pass()
            .await
            .inspect(|_| backoff.reset())
            .unwrap_or_else(|error| {
                tracing::warn!(pool = pipeline.name, "{}", describe(&error));
                backoff.fail(())
            });
        pipeline.tell();
        let _ = tokio::time::timeout(pause, signals.pipeline.notified()).await;
    }
}

impl Pipeline {
    fn tell(&self) {
        let before = lock(&self.shared.made).insert(self.name.clone(), Arc::new(self.made.clone()));
        if before.as_deref() != Some(&self.made) {
            self.shared.signals.of(&self.name).steward.notify_one();
        }
    }

    /// Returns how long the next pass can wait.
    async fn pass(&mut self) -> Result<Duration> {
        let shared = Arc::clone(&self.shared);
        let layered = shared
            .layered
            .get(&self.name)
            .and_then(|layered| layered.as_ref().clone().ok());
        let Some((pool, layered)) = shared
            .pool(&self.name)
            .filter(|pool| pool.is_layered())
            .zip(layered)
        else {
            shared
                .builder
                .turn_away(&self.name, "the pool is not layered")
                .await?;
            return Ok(RESYNC);
        };
        shared.builder.ensure_objects(&pool).await?;
        let seen = Seen::now(&shared, &pool, &layered);
        if matches!(
            seen.choice.updater,
            NodeUpdater::Nobody | NodeUpdater::Undecided
        ) {
            self.made = Made {
                seen: Some(seen),
                configs: inputs::of_configs(&pool, &shared.configs.all()),
                ..Made::default()
            };
            return Ok(RESYNC);
        }
        if let Some(wait) = self.settle(&pool, &layered, &seen) {
            (self.made.seen, self.made.busy) = (
                None,
                Some(("Settling", "waiting for further edits".to_owned())),
            );
            return Ok(wait);
        }
        let outcome = self.make(&pool, &layered, &seen).await;
        match &outcome {
            Err(error) if error.is::<Unfetched>() => {
                (self.made.render_fault, self.made.busy) = (Some(describe(error)), None)
            }
            // The API server's own troubles pass, and could not be reported to it anyway.
            Err(error)
                if error.is::<kube::Error>()
                    && error
                        .downcast_ref()
                        .and_then(crate::cluster::refusal)
                        .is_none_or(|status| status == 409 || status >= 429) =>
            {
                return outcome;
            }
            Err(error) => {
                (self.made.build_fault, self.made.busy) = (Some(describe(error)), None);
                if error.is::<Unfit>() {
                    self.made.render_fault = self.made.build_fault.clone();
                }
                shared
                    .builder
                    .turn_away_new(&self.name, &describe(error))
                    .await?;
            }
            Ok(_) => {}
        }
        self.made.seen = Some(seen).filter(|_| self.made.busy.is_none());
        let pause = outcome?;
        self.tell();
        self.collector
            .collect(&shared, &layered, self.made.newest.as_ref())
            .await?;
        Ok(pause)
    }

    /// How much longer to wait for further edits, if at all.
    fn settle(
        &mut self,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        seen: &Seen,
    ) -> Option<Duration> {
        let hashed = Some((seen.config_epoch, seen.settings.clone()));
        if self.hashed != hashed {
            (self.made.configs, self.hashed) =
                (inputs::of_configs(pool, &self.shared.configs.all()), hashed);
        }
        let (spec, catalog) = (&layered.spec, &self.shared.builder.catalog);
        let custom = build::config_name(&self.name, stream::CUSTOM);
        let dockerfile = catalog
            .configs
            .get(&custom)
            .map(|config| config.dockerfile().to_owned());
        let inputs = json!([
            self.made.configs,
            spec.base_image,
            spec.packages,
            spec.build_inputs,
            spec.secret_paths,
            dockerfile
        ])
        .to_string();
        let (last, since, first) = &mut self.edits;
        // After a restart there has been no edit to wait out.
        let is_restart = last.is_empty()
            && revisions::history(&self.shared, &self.name)
                .target()
                .is_some();
        if std::mem::replace(last, inputs) != *last && !is_restart {
            (*since, *first) = (Instant::now(), first.or(Some(Instant::now())));
        }
        let is_asked_for = catalog
            .builds_of(&custom)
            .iter()
            .any(|build| build.phase() == "New");
        let settle = spec.settle.duration();
        let left = settle.saturating_sub(since.elapsed()).min(
            settle
                .saturating_mul(LONGEST_SETTLE)
                .saturating_sub((*first)?.elapsed()),
        );
        if left.is_zero() || is_asked_for {
            *first = None;
        }
        first.map(|_| left)
    }

    async fn make(
        &mut self,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        seen: &Seen,
    ) -> Result<Duration> {
        let shared = Arc::clone(&self.shared);
        let prepared = match self.prepare(pool, layered, seen.choice.updater).await? {
            Ok(prepared) => prepared,
            Err(fault) => {
                shared.builder.turn_away(&self.name, &fault).await?;
                (self.made.render_fault, self.made.busy) = (Some(fault), None);
                publish::mend(&shared, pool, &mut self.published).await?;
                return Ok(RESYNC);
            }
        };
        let history = revisions::history(&shared, &self.name);
        let previous_base = history
            .latest_built()
            .and_then(|built| built.spec.product.base.as_ref());
        let release_base = seen.choice.release_base.as_deref();
        let architectures = &self.architectures(layered);
        let climb = shared
            .builder
            .climb(ImageFacts {
                pool,
                layered,
                rendered: &prepared.rendered,
                release_base,
                previous_base,
                architectures,
                dockerfile: None,
            })
            .await?;
        let made = &mut self.made;
        (made.render_fault, made.build_fault, made.busy) = (None, climb.fault.clone(), None);
        (made.base, made.waiting_base, made.warnings) = (
            climb.base.clone(),
            climb.waiting_base.clone(),
            prepared.warnings.clone(),
        );
        match &climb.top {
            BuildOutcome::Stuck => {}
            BuildOutcome::Waiting(why) => made.busy = Some(("WaitingForBase", why.clone())),
            BuildOutcome::Building(what) => made.busy = Some(("Building", what.clone())),
            BuildOutcome::External(_) | BuildOutcome::Lower { .. } => {
                let (product, warnings) =
                    publish::image(&shared, &self.name, &prepared, &climb, &mut self.published)
                        .await?;
                made.warnings.extend(warnings);
                (made.newest, made.retriggered) = (Some(product.clone()), climb.retriggered);
                // The steward starts on the nodes while the streams are brought up to date.
                let is_new = history
                    .latest_built()
                    .is_none_or(|built| built.spec.product.image != product.image);
                if is_new && !self.published.is_listed {
                    made.busy = Some(("Publishing", "tagging the image".to_owned()));
                    self.tell();
                }
                publish::list(&shared, pool, &prepared, &product, &mut self.published).await?;
                self.made.busy = None;
            }
        }
        publish::mend(&shared, pool, &mut self.published).await?;
        Ok(climb.poll.unwrap_or(RESYNC))
    }

    fn architectures(&self, layered: &LayeredPool) -> Vec<String> {
        let members = self.shared.members.of(&self.name, &self.shared.nodes);
        let all = if members.is_empty() {
            self.shared.nodes.all()
        } else {
            Vec::new()
        };

        recipe::architectures(
            &layered.spec,
            members.iter().map(Arc::as_ref),
            all.iter().map(Arc::as_ref),
        )
    }

    /// The inner error is a fault of the configs, which stands until they change.
    async fn prepare(
        &mut self,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        driver: NodeUpdater,
    ) -> Result<Result<Arc<Prepared>, String>> {
        let key = json!([self.made.configs, layered.spec.secret_paths, driver.mode()]).to_string();
        if let Some((_, known)) = self.prepared.as_ref().filter(|(known, _)| *known == key) {
            return Ok(known.clone());
        }
        let mut configs = self.shared.configs.all();
        // Beside an MCO, files, extensions and kernels stay its own.
        configs.retain(|config| driver == NodeUpdater::Daemon && inputs::is_input(pool, config));
        let inputs: Vec<_> = configs.iter().map(|config| input_of(config)).collect();
        let outcome = match self
            .renderer
            .prepare(&self.name, &layered.spec, &inputs, &self.shared.key)
            .await
        {
            Err(error) if error.is::<Unfetched>() => return Err(error),
            Ok(prepared) if driver == NodeUpdater::Daemon && inputs.is_empty() => {
                let warning = format!(
                    "pool {} selects no MachineConfig, so its image is the base alone",
                    self.name
                );
                Ok(Arc::new(Prepared {
                    warnings: vec![warning],
                    ..prepared
                }))
            }
            other => other.map(Arc::new).map_err(|error| describe(&error)),
        };
        self.prepared = Some((key, outcome.clone()));
        Ok(outcome)
    }
}
