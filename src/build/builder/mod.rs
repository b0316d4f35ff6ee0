//! The ladder beneath the config layer: the base, the packages build, and the custom build.

mod base;
mod builds;
mod objects;
pub mod output;
mod stage;
mod tags;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kube::ResourceExt;

use self::stage::{Reached, Stage};
use super::append::Appender;
use super::catalog::Catalog;
use super::runner::Runner;
use crate::api::build::{self, Build};
use crate::api::image_name::Name;
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::settings::Settings;
use crate::api::stream::{self, BUILT, CONTENT, CUSTOM, EXTERNAL, LATEST};
use crate::api::{lock, names};
use crate::config::rendered::Rendered;
use crate::plan::build::recipe;

pub type Finished = Box<dyn Fn(&Build) + Send + Sync>;

pub struct Builder {
    pub catalog: Catalog,
    pub appender: Arc<Appender>,
    pub settings: Settings,
    runner: Runner,
    on_finished: Finished,
    lookups: tags::Lookups,
    /// By the tag that holds it: what a set of inputs has built.
    results: Mutex<HashMap<String, ImageRef>>,
    /// By stream: the inputs that its `from` tag is for.
    prepared: Mutex<HashMap<String, String>>,
    /// By Build: how much of its log has been kept.
    logged: Mutex<HashMap<String, usize>>,
}

#[derive(Clone, Copy)]
pub struct ImageFacts<'a> {
    pub pool: &'a MachineConfigPool,
    pub layered: &'a LayeredPool,
    pub rendered: &'a Rendered,
    /// The OS image of the release, where there is an MCO.
    pub release_base: Option<&'a str>,
    pub previous_base: Option<&'a ImageRef>,
    /// What container builds are for. With none, all that the base has.
    pub architectures: &'a [String],
    /// For a preview: a custom Dockerfile to use instead of the BuildConfig's.
    pub dockerfile: Option<&'a str>,
}

#[derive(Default)]
pub struct BuildReport {
    pub base: Option<ImageRef>,
    pub waiting_base: Option<ImageRef>,
    pub packages: Vec<String>,
    pub packages_image: Option<ImageRef>,
    /// A build that failed.
    pub fault: Option<String>,
    /// Whether the last build was started by hand.
    pub retriggered: bool,
    /// Whether a rebuild was asked for under this release, and so its corrections are wanted.
    pub is_rebuilt: bool,
    /// The custom build's, if there is one.
    pub dockerfile: Option<String>,
    /// When to climb again, even if nothing is seen to change.
    pub poll: Option<Duration>,
    pub top: BuildOutcome,
}

#[derive(Default)]
pub enum BuildOutcome {
    /// For the reason in [`BuildReport::fault`].
    #[default]
    Stuck,
    Waiting(String),
    Building(String),
    /// `rendered` goes on `image`, and the result into `stream`.
    Lower {
        image: ImageRef,
        stream: String,
        rendered: Box<Rendered>,
    },
    External(ImageRef),
}

impl Builder {
    /// `storage` is for the local runner.
    pub fn new(
        catalog: Catalog,
        appender: Arc<Appender>,
        settings: Settings,
        storage: PathBuf,
        on_finished: Finished,
    ) -> Self {
        let runner = Runner::new(settings.builds.runner, storage);
        let (lookups, results, prepared, logged) = Default::default();
        Self {
            catalog,
            appender,
            settings,
            runner,
            on_finished,
            lookups,
            results,
            prepared,
            logged,
        }
    }

    pub fn repository(&self, stream: &str) -> Result<Name> {
        self.settings
            .registry
            .repository_of(stream)
            .parse()
            .context("the setting registry.repository; set it with `laminate install --registry`")
    }

    /// Stops believing what the registry was seen to hold.
    pub fn forget(&self) {
        lock(&self.results).clear();
        lock(&self.prepared).clear();
        self.appender.registry.forget();
    }

    /// Starts, follows and cancels the builds that the pool needs.
    pub async fn climb(&self, ask: ImageFacts<'_>) -> Result<BuildReport> {
        let pool = ask.pool.name_any();
        self.feed(
            &stream::name(&pool, stream::EXTERNAL_BASE),
            ask.layered.spec.base_image.as_deref(),
        )
        .await?;
        let climb = self.walk(ask, true).await?;
        match (&climb.top, &climb.fault) {
            (BuildOutcome::Waiting(why), _) | (BuildOutcome::Stuck, Some(why)) => {
                self.turn_away(&pool, why).await?
            }
            (BuildOutcome::External(_), _) => {
                self.turn_away(&pool, "the pool follows an image that was built elsewhere")
                    .await?
            }
            _ => {}
        }
        for suffix in [CONTENT, CUSTOM] {
            self.prune(&build::config_name(&pool, suffix)).await?;
        }
        Ok(climb)
    }

    /// As [`Self::climb`], but writes nothing. It stops with [`BuildOutcome::Building`] where a build would run.
    pub async fn preview(&self, ask: ImageFacts<'_>) -> Result<BuildReport> {
        self.walk(ask, false).await
    }

    async fn walk(&self, ask: ImageFacts<'_>, is_real: bool) -> Result<BuildReport> {
        let (pool, mut climb) = (ask.pool.name_any(), BuildReport::default());
        let selected = selected_stream(ask.pool)?;
        if selected.is_none_or(|suffix| suffix == EXTERNAL) {
            let external = stream::name(&pool, EXTERNAL);
            match self.follow(&external, LATEST).await? {
                Some(image) => {
                    return Ok(BuildReport {
                        top: BuildOutcome::External(image),
                        ..climb
                    });
                }
                None if selected.is_some() => {
                    return Ok(BuildReport {
                        top: BuildOutcome::Waiting(format!(
                            "{external}:latest is not set; tag an image into it"
                        )),
                        ..climb
                    });
                }
                None => {}
            }
        }
        let Some(base) = self.base(&ask).await? else {
            let why = format!(
                "there is no base image; run `laminate install --base IMAGE`, or set spec.baseImage on LayeredPool {pool}"
            );
            return Ok(BuildReport {
                top: BuildOutcome::Waiting(why),
                ..climb
            });
        };
        if is_real {
            self.pin_base(&pool, &base).await?;
        }
        (climb.base, climb.waiting_base) = (Some(base.image.clone()), base.waiting);
        let in_pool = || format!("LayeredPool {pool}");
        climb.packages = recipe::packages(&ask.layered.spec, ask.rendered).with_context(in_pool)?;
        let custom_name = build::config_name(&pool, CUSTOM);
        let config = self.catalog.configs.get(&custom_name);
        let text = ask
            .dockerfile
            .or(config.as_ref().map(|config| config.dockerfile()))
            .filter(|_| selected != Some(CONTENT));
        let custom = text.map(recipe::custom_dockerfile);
        let custom = custom
            .transpose()
            .with_context(|| format!("BuildConfig {custom_name}: spec.source.dockerfile"))?
            .flatten();
        let foreign = config.as_ref().and_then(|config| config.foreign_field());
        if let Some(field) = foreign.filter(|_| custom.is_some() && !self.catalog.kinds.is_native) {
            bail!(
                "BuildConfig {custom_name}: {field} needs OpenShift's builder; use ENV, COPY --from, or dockerStrategy.volumes"
            );
        }
        let packages = recipe::packages_dockerfile(
            &climb.packages,
            self.settings.builds.extensions_image.as_deref(),
        )?;

        let last = if custom.is_some() || selected == Some(CUSTOM) {
            CUSTOM
        } else {
            CONTENT
        };
        let (mut unseen, mut seen) = (
            recipe::visible(&ask.layered.spec, ask.rendered).with_context(in_pool)?,
            Rendered::default(),
        );
        let mut image = base.image;
        climb.dockerfile = custom.clone();
        for (suffix, dockerfile) in [(CONTENT, packages), (CUSTOM, custom)] {
            let (config, stream) = (
                build::config_name(&pool, suffix),
                stream::name(&pool, suffix),
            );
            let stage = Stage {
                pool: &pool,
                config,
                stream,
                dockerfile,
                below: image,
                visible: &unseen,
                architectures: ask.architectures,
            };
            let reached = if is_real {
                self.reach(&stage, &mut climb).await?
            } else {
                self.look_ahead(&stage).await?
            };
            image = match reached {
                Reached::Image(image) => image,
                Reached::Building(what) => {
                    if is_real && suffix == CONTENT {
                        self.clear_above(&custom_name).await?;
                    }
                    return Ok(BuildReport {
                        top: BuildOutcome::Building(what),
                        ..climb
                    });
                }
                Reached::Stuck => return Ok(climb),
            };
            climb.is_rebuilt |= self.is_rebuilt(&stage);
            if suffix == CONTENT && stage.dockerfile.is_some() {
                climb.packages_image = Some(image.clone());
            }
            if is_real && (suffix == CONTENT || last == CUSTOM) {
                self.catalog.tag(&stage.stream, &[(BUILT, &image)]).await?;
            }
            if stage.dockerfile.is_some() && seen.entries.is_empty() {
                seen = std::mem::take(&mut unseen);
            }
        }
        let rendered = Box::new(recipe::on_top(ask.rendered, &seen));
        Ok(BuildReport {
            top: BuildOutcome::Lower {
                image,
                stream: stream::name(&pool, last),
                rendered,
            },
            ..climb
        })
    }

    async fn look_ahead(&self, stage: &Stage<'_>) -> Result<Reached> {
        if stage.dockerfile.is_none() {
            return Ok(Reached::Image(stage.below.clone()));
        }
        Ok(self
            .result(stage, &self.inputs(stage))
            .await?
            .map_or_else(|| Reached::Building(stage.config.clone()), Reached::Image))
    }
}

/// The suffix of the stream that the pool's label names, with or without the pool's name before it.
fn selected_stream(pool: &MachineConfigPool) -> Result<Option<&'static str>> {
    let Some(label) = pool
        .labels()
        .get(names::SELECTED_IMAGE_STREAM)
        .filter(|label| !label.is_empty())
    else {
        return Ok(None);
    };
    let name = pool.name_any();
    match [CONTENT, CUSTOM, EXTERNAL]
        .into_iter()
        .find(|suffix| label == suffix || *label == stream::name(&name, suffix))
    {
        None => bail!(
            "MachineConfigPool {name}: the label {} is {label:?}; use {name}-{CONTENT}, {name}-{CUSTOM} or {name}-{EXTERNAL}",
            names::SELECTED_IMAGE_STREAM
        ),
        found => Ok(found),
    }
}
