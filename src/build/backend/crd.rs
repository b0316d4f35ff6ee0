//! Builds and streams as laminate's own CRDs, on which nothing else acts.
//!
//! This hands each Build to a `runner`, and writes what `crd_status` makes of its progress.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Context, Result};
use futures::FutureExt;
use futures::future::{BoxFuture, ok};
use futures::stream::BoxStream;
use jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::crd_status::{self, Ending, Overall};
use super::{Builds, Done, OnFinished, logs};
use crate::api::build::{self, Build, BuildRequest, Phase, Volume};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::stream::CACHE_REPOSITORY;
use crate::api::{describe, lock};
use crate::build::catalog::{Catalog, Kinds};
use crate::build::runner::{self, Runner, Work};
use crate::build::workspace::{StageRun, Workspace};
use crate::cluster::{is_outage, unless};
use crate::image::Unfit;
use crate::image::manifest::Manifest;
use crate::plan::build::action::Cancellation;
use crate::plan::build::objects::BUILDING;
use crate::registry::access::Access;

pub struct Crd {
    kinds: Kinds,
    runner: Runner,
    on_finished: OnFinished,
    /// By Build: how much of its log has been kept.
    logged: Mutex<HashMap<String, usize>>,
}

impl Crd {
    pub fn new(kinds: Kinds, runner: Runner, on_finished: OnFinished) -> Self {
        Self {
            kinds,
            runner,
            on_finished,
            logged: Mutex::default(),
        }
    }

    /// The Build's name is the lock. A crash before the last line only leaves a number to skip.
    async fn create_next(&self, config: &str, request: &BuildRequest) -> Result<Build> {
        let config = self.kinds.config(config).await?;
        let builds = self.kinds.api("Build");

        let mut number = config.last_version;
        let created = loop {
            number = number
                .checked_add(1)
                .context("status.lastVersion is too large; lower it")?;
            let build = serde_json::from_value(config.instantiate(number, request))?;

            if let Some(created) = unless(409, builds.create(&PostParams::default(), &build).await)?
            {
                break created;
            }
        };

        let patch = Patch::Merge(json!({"status": {"lastVersion": number}}));
        self.kinds
            .api("BuildConfig")
            .patch(config.name(), &PatchParams::default(), &patch)
            .await?;

        Ok(created.into())
    }

    async fn start(&self, workspace: &Workspace, run: StageRun<'_>, build: &Build) -> Result<()> {
        // Someone who edits the Dockerfile and starts a build at once means the new text.
        let configs = &workspace.catalog.configs;
        let watched = configs.get(&run.stage.config).unwrap_or_default();
        if watched.raw_spec != configs.refresh(&run.stage.config).await?.raw_spec {
            return Ok(());
        }

        let volumes = crd_status::volumes(build, workspace.settings.builds.volumes());
        let from = match self.missing_volume(&volumes).await? {
            Some(missing) => Err(Ending::error("MissingInput", missing)),
            None => workspace
                .push_from_image(run)
                .await
                .map_err(|error| unpushed(&error)),
        };
        let from = match from {
            Ok(from) => from,
            Err(ending) => {
                let ending = Ending {
                    inputs: Some(run.inputs.to_owned()),
                    ..ending
                };
                return self.finish(workspace, build, ending).await;
            }
        };

        let output = workspace
            .repository(&run.stage.stream)?
            .at(BUILDING)
            .to_string();
        let mut patch = crd_status::start(run, &from, &volumes, &output, Timestamp::now());
        patch["metadata"]["annotations"][build::CACHE_REFUSED] =
            json!(cache_refusal(workspace, build).await);
        let started = workspace.catalog.builds.patch(build.name(), &patch).await?;

        self.poll(workspace, &started).await
    }

    async fn missing_volume(&self, volumes: &[Volume]) -> Result<Option<String>> {
        for volume in volumes {
            match runner::contents(&self.kinds.cluster, volume).await {
                Ok(_) => {}
                Err(error) if is_outage(&error) => return Err(error),
                Err(error) => return Ok(Some(describe(&error))),
            }
        }

        Ok(None)
    }

    async fn poll(&self, workspace: &Workspace, build: &Build) -> Result<()> {
        let access = workspace.appender.registry.access();
        let works = works(workspace, build, &access);

        let mut runs = Vec::new();
        for work in &works {
            runs.push(self.runner.poll(work).await?);
        }
        let log = crd_status::joined_log(&runs);

        let ending = match crd_status::overall(&runs) {
            Overall::Unfinished { phase, message } => {
                self.save_log(build, &log).await?;

                if let Some(patch) = crd_status::progress(build, phase, message.as_deref()) {
                    workspace.catalog.builds.patch(build.name(), &patch).await?;
                }
                return Ok(());
            }
            Overall::Failed(reason, message) => Ending {
                phase: Phase::Failed,
                reason,
                message,
                log,
                ..Ending::default()
            },
            Overall::Pushed(digests) => {
                let digest = Some(join_images(workspace, build, &works, &digests).await?);
                Ending {
                    phase: Phase::Complete,
                    digest,
                    log,
                    ..Ending::default()
                }
            }
        };

        self.finish(workspace, build, ending).await
    }

    async fn finish(&self, workspace: &Workspace, build: &Build, ending: Ending) -> Result<()> {
        self.save_log(build, &ending.log).await?;

        let patch = ending.patch(build, Timestamp::now());
        let finished = workspace.catalog.builds.patch(build.name(), &patch).await?;
        (self.on_finished)(&finished);
        lock(&self.logged).remove(build.name());

        for work in works(workspace, build, &workspace.appender.registry.access()) {
            self.runner.clean_up(&work).await?;
        }
        Ok(())
    }

    /// A pod that is gone has an empty log, which must not replace the one that was kept.
    async fn save_log(&self, build: &Build, log: &str) -> Result<()> {
        let kept = lock(&self.logged).get(build.name()).copied().unwrap_or(0);

        if log.len() > kept {
            logs::save(&self.kinds.cluster, build, log).await?;
            lock(&self.logged).insert(build.name().to_owned(), log.len());
        }
        Ok(())
    }
}

impl Builds for Crd {
    /// The Dockerfile is made whole as the Build starts.
    fn instantiate<'a>(
        &'a self,
        config: &'a str,
        _: Option<&'a str>,
        request: BuildRequest,
    ) -> BoxFuture<'a, Result<Build>> {
        Box::pin(async move {
            let created = self.create_next(config, &request).await;
            created.with_context(|| format!("starting a build of BuildConfig {config}"))
        })
    }

    fn log(&self, build: &str, follow: bool) -> BoxStream<'static, Result<Vec<u8>>> {
        logs::read(self.kinds.clone(), build.to_owned(), follow)
    }

    fn prepare<'a>(&'a self, _: &'a Workspace, _: StageRun<'a>) -> Done<'a> {
        ok(()).boxed()
    }

    fn create<'a>(
        &'a self,
        run: StageRun<'a>,
        request: BuildRequest,
    ) -> BoxFuture<'a, Result<Build>> {
        self.instantiate(&run.stage.config, None, request)
    }

    fn advance<'a>(
        &'a self,
        workspace: &'a Workspace,
        run: StageRun<'a>,
        build: &'a Build,
    ) -> Done<'a> {
        match build.annotation(build::INPUTS) {
            None => self.start(workspace, run, build).boxed(),
            Some(_) => self.poll(workspace, build).boxed(),
        }
    }

    fn cancel<'a>(
        &'a self,
        workspace: &'a Workspace,
        build: &'a Build,
        why: Cancellation,
    ) -> Done<'a> {
        self.finish(workspace, build, Ending::cancelled(why))
            .boxed()
    }

    fn skip<'a>(&'a self, workspace: &'a Workspace, build: &'a Build) -> Done<'a> {
        self.finish(workspace, build, Ending::skipped()).boxed()
    }

    fn fail<'a>(&'a self, workspace: &'a Workspace, build: &'a Build, why: &'a str) -> Done<'a> {
        self.finish(workspace, build, Ending::cannot_run(build, why))
            .boxed()
    }

    fn tag<'a>(
        &'a self,
        catalog: &'a Catalog,
        stream: &'a str,
        tags: &'a [(&'a str, &'a ImageRef)],
    ) -> Done<'a> {
        Box::pin(catalog.edit_status(stream, move |status| {
            for (tag, image) in tags {
                status.point(tag, image, Timestamp::now());
            }
        }))
    }

    fn untag<'a>(
        &'a self,
        catalog: &'a Catalog,
        stream: &'a str,
        tag: Option<&'a str>,
        images: &'a [&'a ImageRef],
    ) -> Done<'a> {
        Box::pin(catalog.edit_status(stream, move |status| {
            status.remove_images(images);
            status.retain_tags(|other| Some(other) != tag);
        }))
    }

    fn needs_import(&self) -> bool {
        true
    }
}

/// A push that the cache refuses would fail the whole build. This moves a tag there, as buildah
/// will.
async fn cache_refusal(workspace: &Workspace, build: &Build) -> Option<String> {
    let tag = workspace.repository(CACHE_REPOSITORY).ok()?.at("probe");
    let uid = build.metadata.uid.clone().unwrap_or_default();

    let stored = workspace.appender.store(&tag, "/build", uid.into()).await;
    let why = describe(&stored.err()?);

    tracing::warn!("Build {} has no layer cache: {why}", build.name());
    Some(why)
}

/// The ending of a Build whose first image could not be pushed.
fn unpushed(error: &anyhow::Error) -> Ending {
    let reason = if error.is::<Unfit>() {
        "UnfitInput"
    } else {
        "PushImageToRegistryFailed"
    };

    Ending::error(reason, describe(error)).logged()
}

fn works<'a>(workspace: &'a Workspace, build: &'a Build, access: &'a Access) -> Vec<Work<'a>> {
    let architectures = build
        .annotation(build::ARCHITECTURES)
        .into_iter()
        .flat_map(|all| all.split(','));
    let cluster = &workspace.catalog.kinds.cluster;

    architectures
        .map(|architecture| Work {
            cluster,
            settings: &workspace.settings,
            access,
            build,
            architecture,
        })
        .collect()
}

/// The digest of the one image, or of an index of them all.
async fn join_images(
    workspace: &Workspace,
    build: &Build,
    works: &[Work<'_>],
    digests: &[String],
) -> Result<String> {
    let output: Name = build.spec.output().parse()?;

    let mut manifests = Vec::new();
    for digest in digests {
        let image = output.pinned(digest)?;
        manifests.push(workspace.appender.manifest(&Name::from(&image)).await?);
    }
    if let [only] = &manifests[..] {
        return Ok(only.blob.digest.clone());
    }

    let platforms = works
        .iter()
        .map(|work| json!({"os": "linux", "architecture": work.architecture}));
    let entries: Vec<(Value, &Manifest)> = platforms.zip(&manifests).collect();
    let index = Manifest::index(&entries);

    workspace
        .appender
        .registry
        .put_manifest(&output, &index)
        .await?;
    Ok(index.blob.digest)
}
