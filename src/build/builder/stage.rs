//! One container build of the ladder: reuse what was built, or see a Build through.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde_json::json;

use super::objects::BUILDING;
use super::{BuildReport, Builder};
use crate::api::build::{self, Build};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::api::{lock, stream};
use crate::config::rendered::Rendered;
use crate::image::layer;
use crate::plan::build::inputs::Inputs;

const FIRST_RETRY_SECONDS: u64 = 10;

pub struct Stage<'a> {
    pub pool: &'a str,
    pub config: String,
    pub stream: String,
    /// A whole file that starts from `configs`. `None` if there is nothing to do.
    pub dockerfile: Option<String>,
    pub below: ImageRef,
    /// The config files to add to `below` first.
    pub visible: &'a Rendered,
    pub architectures: &'a [String],
}

pub enum Reached {
    Image(ImageRef),
    /// With the Build's name and what it is doing.
    Building(String),
    /// The reason is in [`BuildReport::fault`].
    Stuck,
}

impl Builder {
    /// A hash of all that the user has said of the rung.
    pub(super) fn inputs(&self, stage: &Stage<'_>) -> String {
        let config = self.catalog.configs.get(&stage.config);
        let inputs = Inputs {
            below: &stage.below,
            dockerfile: stage.dockerfile.as_deref(),
            visible: stage.visible,
            config: config.as_deref(),
            volumes: &self.settings.builds.volumes(),
        };

        inputs.hash()
    }

    /// What these inputs have built, if that serves the pool's architectures.
    pub(super) async fn result(&self, stage: &Stage<'_>, inputs: &str) -> Result<Option<ImageRef>> {
        let Some(image) = self.recorded(stage, inputs).await? else {
            return Ok(None);
        };

        // A result stands when a kind of node leaves, and is built again when a new kind joins.
        let built = self.appender.architectures(&image).await?;
        let lacking: Vec<&String> = stage
            .architectures
            .iter()
            .filter(|wanted| !built.contains(*wanted))
            .collect();
        if lacking.is_empty() {
            return Ok(Some(image));
        }

        let offered = self.appender.architectures(&stage.below).await?;
        let can_add = offered.len() > 1 && lacking.iter().any(|wanted| offered.contains(*wanted));

        Ok((!can_add).then_some(image))
    }

    /// The registry remembers each result, under a tag.
    async fn recorded(&self, stage: &Stage<'_>, inputs: &str) -> Result<Option<ImageRef>> {
        let tag = self.result_tag(stage, inputs)?;
        if let Some(known) = lock(&self.results).get(&tag.to_string()) {
            return Ok(Some(known.clone()));
        } else if !self.appender.registry.exists(&tag).await? {
            return Ok(None);
        }
        let image = self.appender.registry.resolve(&tag).await?;
        lock(&self.results).insert(tag.to_string(), image.clone());
        Ok(Some(image))
    }

    pub(super) fn is_rebuilt(&self, stage: &Stage<'_>) -> bool {
        let version = layer::VERSION.to_string();
        let is_request =
            |build: &Arc<Build>| build.annotation(build::LAYER_VERSION) == Some(&version);

        self.catalog
            .builds_of(&stage.config)
            .iter()
            .any(|build| is_request(build) && build.phase() == "Complete")
    }

    /// Marks the Builds that people have just started as requests for this release's corrections.
    async fn mark_requests(&self, stage: &Stage<'_>) -> Result<()> {
        let mark = json!({"metadata": {"annotations": {build::LAYER_VERSION: layer::VERSION.to_string()}}});

        for build in self.catalog.builds_of(&stage.config) {
            let is_new = [build::AUTOMATIC, build::INPUTS, build::LAYER_VERSION]
                .iter()
                .all(|key| build.annotation(key).is_none());
            if is_new && !build.is_finished() {
                self.catalog.builds.patch(&build.name(), &mark).await?;
            }
        }

        Ok(())
    }

    pub(super) async fn reach(
        &self,
        stage: &Stage<'_>,
        climb: &mut BuildReport,
    ) -> Result<Reached> {
        let inputs = self.inputs(stage);
        let is_for_these = |build: &Build| {
            stage.dockerfile.is_some() && build.annotation(build::INPUTS) == Some(&inputs)
        };
        self.show_dockerfile(stage).await?;
        self.prepare_native(stage, &inputs).await?;
        self.mark_requests(stage).await?;
        let builds = self.catalog.builds_of(&stage.config);
        let is_asked_for = builds
            .iter()
            .any(|build| !build.is_finished() && build.annotation(build::AUTOMATIC).is_none());
        let mut active: Option<Arc<Build>> = None;
        for build in builds.iter().filter(|build| !build.is_finished()) {
            let is_stale = build.annotation(build::INPUTS).is_some() && !is_for_these(build);
            if is_stale || (is_asked_for && build.annotation(build::AUTOMATIC).is_some()) {
                self.cancel(build, Some("a newer build took its place"))
                    .await?;
            } else if *build.status("cancelled") == true {
                self.cancel(build, None).await?;
            } else if stage.dockerfile.is_none() {
                self.skip(build).await?;
            } else if active.is_none() {
                active = Some(self.run(stage, &inputs, build).await?)
                    .filter(|build| !build.is_finished());
            }
        }
        if stage.dockerfile.is_none() {
            return Ok(Reached::Image(stage.below.clone()));
        }
        let mut tried = self.catalog.builds_of(&stage.config);
        tried.retain(|build| {
            build.is_finished()
                && is_for_these(build)
                && build.annotation(build::VERDICT) != Some("superseded")
        });
        for build in tried.iter().filter(|build| {
            build.phase() == "Complete" && build.annotation(build::VERDICT).is_none()
        }) {
            self.accept(stage, &inputs, build).await?;
        }
        if let Some(build) = active {
            return Ok(self.building(&build, climb));
        }
        let (result, last) = (self.result(stage, &inputs).await?, tried.last());
        climb.retriggered |= last.is_some_and(|build| {
            build.phase() == "Complete" && build.annotation(build::AUTOMATIC).is_none()
        });
        // A retrigger that was called off leaves all as it was. One that failed is reported, and holds up nothing.
        let failed = last.filter(|build| {
            build.phase() != "Complete" && (result.is_none() || build.phase() != "Cancelled")
        });
        climb.fault = failed.map(|build| build.failure()).or(climb.fault.take());
        let retry_in = failed.map(|build| {
            retry_at(build).map(|time| {
                Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default()
            })
        });
        match (result, retry_in) {
            (Some(image), _) => Ok(Reached::Image(image)),
            (None, None | Some(Some(Duration::ZERO))) => {
                let build = self
                    .instantiate(stage, &inputs, failed.map_or(0, |build| build.tries()))
                    .await?;
                Ok(self.building(&build, climb))
            }
            (None, Some(wait)) => {
                climb.poll = wait;
                Ok(Reached::Stuck)
            }
        }
    }

    fn building(&self, build: &Build, climb: &mut BuildReport) -> Reached {
        // Quick builds are seen quickly, and long ones cost little.
        let age = build.time("startTimestamp").map_or(0, |start| {
            Timestamp::now()
                .duration_since(start)
                .as_secs()
                .unsigned_abs()
        });
        climb.poll = Some(Duration::from_millis((age * 50).clamp(250, 5000)));
        let said = Some(stream::text(build.status("message")))
            .filter(|said| !said.is_empty())
            .map(|said| format!(": {said}"));
        Reached::Building(format!(
            "Build {} is {}{}",
            build.name(),
            build.phase(),
            said.unwrap_or_default()
        ))
    }

    /// Makes a finished Build's image the result of its inputs, unless its files are those of the result so far.
    async fn accept(&self, stage: &Stage<'_>, inputs: &str, build: &Build) -> Result<()> {
        let tag = self.result_tag(stage, inputs)?;
        let built = self
            .appender
            .registry
            .resolve(&tag.at(build.digest().unwrap_or(BUILDING)))
            .await?;
        let is_same = match self.result(stage, inputs).await? {
            Some(before) => {
                before != built
                    && self.appender.lower(&before).await?.trees()
                        == self.appender.lower(&built).await?.trees()
            }
            None => false,
        };
        if !is_same {
            let manifest = self
                .appender
                .manifest(&(&built).into())
                .await
                .with_context(|| format!("the image of Build {}", build.name()))?;
            self.appender.registry.put_manifest(&tag, &manifest).await?;
            lock(&self.results).insert(tag.to_string(), built);
        }
        let verdict = if is_same { "unchanged" } else { "accepted" };
        self.catalog
            .builds
            .patch(
                &build.name(),
                &json!({"metadata": {"annotations": {build::VERDICT: verdict}}}),
            )
            .await
            .map(drop)
    }

    fn result_tag(&self, stage: &Stage<'_>, inputs: &str) -> Result<Name> {
        Ok(self
            .repository(&stage.stream)?
            .at(&format!("built-{inputs}")))
    }

    /// Keeps laminate's own BuildConfig saying what it builds.
    async fn show_dockerfile(&self, stage: &Stage<'_>) -> Result<()> {
        let wanted = stage.dockerfile.as_deref().unwrap_or("FROM configs\n");
        let is_ours = stage.config == build::config_name(stage.pool, stream::CONTENT);
        if is_ours
            && self
                .catalog
                .configs
                .get(&stage.config)
                .is_some_and(|config| config.dockerfile() != wanted)
        {
            // A merge patch: a whole-object write would erase OpenShift's record of its triggers.
            self.catalog
                .configs
                .patch(
                    &stage.config,
                    &json!({"spec": {"source": {"dockerfile": wanted}}}),
                )
                .await?;
        }
        Ok(())
    }
}

/// `None` for a failure that only an edit or a retrigger can cure.
fn retry_at(build: &Build) -> Option<Timestamp> {
    let wait = Span::seconds(FIRST_RETRY_SECONDS << build.tries().saturating_sub(1).min(6));
    build
        .may_pass()
        .then(|| wait.after(build.time("completionTimestamp").unwrap_or_default()))
}
