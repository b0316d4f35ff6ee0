//! Gets a pool from its base to the image that its config layer goes on.
//!
//! This observes the catalog and the registry, asks `plan::build`, and carries out the answer. A
//! previewing builder runs the same loop and drops every write.

pub mod output;
mod results;
mod stage;
mod tags;
mod verify;

use std::sync::Arc;

use anyhow::Result;
use futures::future::try_join_all;

use self::results::Results;
use self::tags::Lookups;
use self::verify::Verified;
use super::backend::{self, Builds};
use super::workspace::Workspace;
use crate::api::build::{self, Build};
use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::stream::{self, BUILT, CONTENT, CUSTOM, EXTERNAL, LATEST, Stream};
use crate::cluster::sealing::ClusterKey;
use crate::plan::build as decide;
use crate::plan::build::action::Action;
use crate::plan::build::base::{self, Base, Origin, Trust};
use crate::plan::build::facts::ImageFacts;
use crate::plan::build::objects::{self, ObjectFacts};
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::build::stages::{self, Selection, Stage};

pub struct Builder {
    pub workspace: Workspace,
    pub backend: Box<dyn Builds>,
    is_preview: bool,
    lookups: Lookups,
    results: Results,
    verified: Verified,
}

impl Builder {
    pub fn new(workspace: Workspace, backend: Box<dyn Builds>) -> Self {
        Self {
            workspace,
            backend,
            is_preview: false,
            lookups: Lookups::default(),
            results: Results::default(),
            verified: Verified::default(),
        }
    }

    /// It writes nothing, and stops with [`BuildOutcome::Building`] where a build would run.
    pub fn previewing(workspace: Workspace) -> Self {
        let backend = backend::for_client(&workspace.catalog.kinds);

        Self {
            is_preview: true,
            ..Self::new(workspace, backend)
        }
    }

    /// Stops believing what the registry was seen to hold.
    pub fn forget(&self) {
        self.results.forget();
        self.backend.forget();
        self.workspace.appender.registry.forget();
    }

    /// Creates the pool's streams and BuildConfigs where they are missing.
    pub async fn ensure_objects(
        &self,
        pool: &MachineConfigPool,
        spec: &LayeredPoolSpec,
        previous: Option<&BuiltImage>,
    ) -> Result<()> {
        let actions = self.with_objects(|facts| objects::of_pool(facts, pool, spec, previous));

        try_join_all(actions.iter().map(|action| self.execute(action)))
            .await
            .map(drop)
    }

    /// Starts, follows and cancels the builds that the pool needs.
    pub async fn build_stages(
        &self,
        facts: ImageFacts<'_>,
        key: &ClusterKey,
    ) -> Result<BuildReport> {
        let pool = facts.name();

        let external_base = stream::name(&pool, stream::EXTERNAL_BASE);
        self.follow_setting(&external_base, facts.layered.spec.base_image.as_deref())
            .await?;
        self.with_objects(|objects| objects::check_none_lost(objects, &pool, &facts.layered.spec))?;

        let report = self.walk(&facts, key).await?;

        if let Some(why) = report.dead_end() {
            self.fail_unfinished(&pool, why).await?;
        }
        let history = self.workspace.settings.builds.history;
        self.for_each_config(&pool, |builds| decide::cleanup::prune(builds, history))
            .await?;

        Ok(report)
    }

    /// Ends the Builds that wait for a stage which the pool cannot get to.
    pub async fn fail_unfinished(&self, pool: &str, why: &str) -> Result<()> {
        self.for_each_config(pool, |builds| decide::cleanup::fail_unfinished(builds, why))
            .await
    }

    /// Ends the Builds that people have just started, after a fault that may pass.
    pub async fn fail_requests(&self, pool: &str, why: &str) -> Result<()> {
        self.for_each_config(pool, |builds| decide::cleanup::fail_requests(builds, why))
            .await
    }

    async fn walk(&self, facts: &ImageFacts<'_>, key: &ClusterKey) -> Result<BuildReport> {
        let pool = facts.name();

        if let Some(report) = self.external(facts).await? {
            return Ok(report);
        }
        let Some(base) = self.base(facts).await? else {
            return Ok(BuildReport::without_base(&pool));
        };
        let base = match self.trusted_base(facts, base).await? {
            Ok(base) => base,
            Err(why) => return Ok(BuildReport::refused(why)),
        };

        let Workspace {
            catalog, settings, ..
        } = &self.workspace;
        let config = catalog.configs.get(&build::config_name(&pool, CUSTOM));

        if !self.is_preview
            && let Some(name) = self.with_objects(|facts| objects::just_deleted(facts, &pool))
        {
            return Ok(BuildReport::of(BuildOutcome::Waiting(format!(
                "{name} was deleted"
            ))));
        }

        self.execute_all(base::pin(facts, &|name| self.stream(name), &base))
            .await?;
        let stages = stages::list(facts, config.as_deref(), settings, catalog.kinds.platform)?;
        let mut report = BuildReport::starting(&base, &stages);

        let Some(with_packages) = self
            .pass_stage(&stages.of_packages, &base.image, key, &mut report)
            .await?
        else {
            let above = self.builds_of(&stages.custom.config);
            self.execute_all(report.for_builds_above(&above, catalog.kinds.platform))
                .await?;
            return Ok(report);
        };
        let Some(lower) = self
            .pass_stage(&stages.custom, &with_packages, key, &mut report)
            .await?
        else {
            return Ok(report);
        };

        Ok(report.finished(stages, with_packages, lower))
    }

    /// The stage's image, once it has one.
    async fn pass_stage(
        &self,
        stage: &Stage,
        below: &ImageRef,
        key: &ClusterKey,
        report: &mut BuildReport,
    ) -> Result<Option<ImageRef>> {
        let stage_report = self.run_stage(stage, below, key).await?;

        // A preview too must know of a rebuild, or it would name another image than the pool gets.
        let is_rebuilt =
            decide::stage::is_rebuilt(&self.workspace.catalog.builds_of(&stage.config));
        let image = report.add_stage(stage, stage_report, is_rebuilt);

        if let Some(image) = &image
            && stage.is_followed
        {
            self.execute(&Action::Tag {
                stream: stage.stream.clone(),
                tag: BUILT,
                image: image.clone(),
            })
            .await?;
        }
        Ok(image)
    }

    async fn external(&self, facts: &ImageFacts<'_>) -> Result<Option<BuildReport>> {
        let selection = Selection::of(facts.pool)?;
        let stream = stream::name(&facts.name(), EXTERNAL);

        let mut image = None;
        if selection.may_be_external() {
            image = self.follow(&stream, LATEST).await?;
        }

        if let Some(image) = &image
            && let Trust::Refused(why) = self.trust(facts, image).await?
        {
            return Ok(Some(BuildReport::refused(why)));
        }

        Ok(BuildOutcome::of_external(selection, &stream, image).map(BuildReport::of))
    }

    /// The chosen base, or else the one in use, or else why the pool has none that it trusts.
    async fn trusted_base(
        &self,
        facts: &ImageFacts<'_>,
        chosen: Base,
    ) -> Result<Result<Base, String>> {
        let Trust::Refused(why) = self.trust(facts, &chosen.image).await? else {
            return Ok(Ok(chosen));
        };
        let Some(kept) = base::in_place_of(facts, &|name| self.stream(name), &why) else {
            return Ok(Err(why));
        };

        Ok(match self.trust(facts, &kept.image).await? {
            Trust::Trusted => Ok(kept),
            Trust::Refused(_) => Err(why),
        })
    }

    async fn base(&self, facts: &ImageFacts<'_>) -> Result<Option<Base>> {
        let streams = |name: &str| self.stream(name);

        for source in base::sources(facts, &streams, self.workspace.settings.base.as_deref()) {
            let newest = match &source.origin {
                Origin::Stream(stream) => self.follow(stream, LATEST).await?,
                Origin::Named(named) => Some(self.look_up(named).await?),
            };

            if let Some(newest) = newest {
                return Ok(Some(base::choose(
                    facts,
                    &streams,
                    source.chosen_by,
                    newest,
                )));
            }
        }

        Ok(None)
    }

    async fn follow_setting(&self, stream: &str, image: Option<&str>) -> Result<()> {
        self.execute_all(decide::tags::follow_setting(
            &|name| self.stream(name),
            stream,
            image,
        ))
        .await
    }

    async fn for_each_config(
        &self,
        pool: &str,
        decide: impl Fn(&[Arc<Build>]) -> Vec<Action>,
    ) -> Result<()> {
        for suffix in [CONTENT, CUSTOM] {
            let builds = self.builds_of(&build::config_name(pool, suffix));
            self.execute_all(decide(&builds)).await?;
        }

        Ok(())
    }

    async fn execute_all(&self, actions: impl IntoIterator<Item = Action>) -> Result<()> {
        for action in Vec::from_iter(actions) {
            self.execute(&action).await?;
        }

        Ok(())
    }

    async fn execute(&self, action: &Action) -> Result<()> {
        if self.is_preview {
            return Ok(());
        }

        let workspace = &self.workspace;
        let catalog = &workspace.catalog;

        match action {
            Action::Cancel(build, why) => self.backend.cancel(workspace, build, *why).await,
            Action::Fail(build, why) => self.backend.fail(workspace, build, why).await,
            Action::Delete(build) => catalog.builds.delete(build.name()).await,
            Action::Tag { stream, tag, image } => {
                self.backend.tag(catalog, stream, &[(tag, image)]).await
            }
            Action::FollowSetting { stream, image } => {
                self.set_latest_tag(stream, image.as_deref()).await
            }
            Action::PatchStream(name, patch) => catalog.streams.patch(name, patch).await.map(drop),
            Action::PatchConfig(name, patch) => catalog.configs.patch(name, patch).await.map(drop),
            Action::CreateStream(stream) => catalog.streams.create(stream).await.map(drop),
            Action::CreateConfig(config) => catalog.configs.create(config).await.map(drop),
        }
    }

    async fn set_latest_tag(&self, name: &str, image: Option<&str>) -> Result<()> {
        let catalog = &self.workspace.catalog;
        let Some((version, stream)) = catalog.streams.versioned(name) else {
            return Ok(());
        };

        let patch = decide::tags::latest_patch(&stream, &version, image);
        catalog.streams.patch(name, &patch).await?;

        if image.is_none() {
            self.backend.untag(catalog, name, Some(LATEST), &[]).await?;
        }
        Ok(())
    }

    /// A preview goes by what the registry holds, as though nothing had been tried.
    fn builds_of(&self, config: &str) -> Vec<Arc<Build>> {
        if self.is_preview {
            return Vec::new();
        }

        self.workspace.catalog.builds_of(config)
    }

    fn stream(&self, name: &str) -> Option<Arc<Stream>> {
        self.workspace.catalog.streams.get(name)
    }

    fn with_objects<T>(&self, decide: impl FnOnce(&ObjectFacts<'_>) -> T) -> T {
        let catalog = &self.workspace.catalog;

        decide(&ObjectFacts {
            streams: &|name| catalog.streams.get(name),
            configs: &|name| catalog.configs.get(name),
            settings: &self.workspace.settings,
            platform: catalog.kinds.platform,
        })
    }
}
