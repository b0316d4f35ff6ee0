//! The life of a Build object. OpenShift runs its own; the CRD's are run from here.

use std::sync::Arc;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::Builder;
use super::objects::{BUILDING, FROM};
use super::stage::Stage;
use crate::api::build::{self, Build};
use crate::api::reference::ImageRef;
use crate::api::stream::{self, text};
use crate::api::{clip, describe, lock};
use crate::build::append::Recipe;
use crate::build::logs;
use crate::build::runner::{self, Progress, Work};
use crate::image::Unfit;
use crate::image::manifest::Manifest;
use crate::plan::build::recipe;
use crate::registry::access::Access;

const SNIPPET_LINES: usize = 5;

impl Builder {
    /// `tries` counts the Builds of these inputs that have failed in a row.
    pub(super) async fn instantiate(
        &self,
        stage: &Stage<'_>,
        inputs: &str,
        tries: u32,
    ) -> Result<Arc<Build>> {
        let annotations = json!({build::AUTOMATIC: "true", build::TRY: (tries + 1).to_string()});
        let mut request = json!({"metadata": {"annotations": annotations}, "triggeredBy": [{"message": "Its inputs changed"}]});
        if self.catalog.kinds.is_native {
            request["metadata"]["annotations"][build::INPUTS] = json!(inputs);
        }
        let build = self
            .catalog
            .kinds
            .instantiate(&stage.config, stage.dockerfile.as_deref(), &request)
            .await?;
        self.catalog.builds.refresh(&build.name()).await
    }

    /// Takes an unfinished Build one step further.
    pub(super) async fn run(
        &self,
        stage: &Stage<'_>,
        inputs: &str,
        build: &Arc<Build>,
    ) -> Result<Arc<Build>> {
        let is_new = build.annotation(build::INPUTS).is_none();
        let stamp = json!({"metadata": {"annotations": {build::INPUTS: inputs}}});
        match (self.catalog.kinds.is_native, is_new) {
            // A clone of an old Build has the text of its day.
            (true, true)
                if stage.dockerfile.as_deref().map(str::trim)
                    != Some(text(&build.spec()["source"]["dockerfile"]).trim()) =>
            {
                self.cancel(build, Some("it is not a build of the current Dockerfile"))
                    .await
                    .map(|()| Arc::clone(build))
            }
            (true, true) => self.catalog.builds.patch(&build.name(), &stamp).await,
            (true, false) => Ok(Arc::clone(build)),
            (false, true) => {
                // Someone who edits the Dockerfile and starts a build at once means the new text.
                let watched = self
                    .catalog
                    .configs
                    .get(&stage.config)
                    .map(|config| config.0.data["spec"].clone());
                let is_current = watched.as_ref()
                    == Some(&self.catalog.configs.refresh(&stage.config).await?.0.data["spec"]);
                if is_current {
                    self.start(stage, stamp, build).await
                } else {
                    Ok(Arc::clone(build))
                }
            }
            (false, false) => self.poll(build).await,
        }
    }

    /// A manual start on OpenShift takes the `from` tag as it finds it, so that is kept current.
    pub(super) async fn prepare_native(&self, stage: &Stage<'_>, inputs: &str) -> Result<()> {
        if self.catalog.kinds.is_native
            && lock(&self.prepared)
                .get(&stage.stream)
                .is_none_or(|last| last != inputs)
        {
            let (_, architectures) = self.push_from(stage).await?;
            ensure!(
                architectures.len() == 1 || stage.dockerfile.is_none(),
                Unfit(
                    "OpenShift builds one architecture, and the pool has several; name one in spec.architectures"
                        .to_owned()
                )
            );
            lock(&self.prepared).insert(stage.stream.clone(), inputs.to_owned());
        }
        Ok(())
    }

    pub(super) async fn cancel(&self, build: &Build, superseded: Option<&str>) -> Result<()> {
        let mut patch = json!({"status": {"cancelled": true}});
        if superseded.is_some() {
            patch["metadata"] = json!({"annotations": {build::VERDICT: "superseded"}});
        }
        if !self.catalog.kinds.is_native {
            let message =
                superseded.unwrap_or("it was cancelled; start it again with `laminate rebuild`");
            return self
                .finish(build, patch, "Cancelled", ("CancelledBuild", message), None)
                .await
                .map(drop);
        } else if *build.status("cancelled") != true {
            self.catalog.builds.patch(&build.name(), &patch).await?;
        }
        Ok(())
    }

    /// Cancels what has started on an image that is about to be replaced, and what was called off.
    pub(super) async fn clear_above(&self, config: &str) -> Result<()> {
        for build in self
            .catalog
            .builds_of(config)
            .iter()
            .filter(|build| !build.is_finished())
        {
            if *build.status("cancelled") == true {
                self.cancel(build, None).await?;
            } else if self.catalog.kinds.is_native || build.annotation(build::INPUTS).is_some() {
                self.cancel(build, Some("the image below it is being built again"))
                    .await?;
            }
        }
        Ok(())
    }

    /// Ends a Build that has nothing to do, with no pod.
    pub(super) async fn skip(&self, build: &Build) -> Result<()> {
        let log = "Nothing to build: this step has no packages or instructions, or the pool follows another stream.\n";
        if self.catalog.kinds.is_native {
            Ok(())
        } else {
            self.finish(build, json!({}), "Complete", ("", ""), Some(log))
                .await
                .map(drop)
        }
    }

    /// Ends the Builds that wait for a rung which the pool cannot get to, so that nobody waits for them.
    pub async fn turn_away(&self, pool: &str, why: &str) -> Result<()> {
        self.end_builds(pool, why, |build| !build.is_finished())
            .await
    }

    /// As [`Self::turn_away`], after a fault that may pass, and so sparing those that run.
    pub async fn turn_away_new(&self, pool: &str, why: &str) -> Result<()> {
        self.end_builds(pool, why, |build| build.phase() == "New")
            .await
    }

    async fn end_builds(&self, pool: &str, why: &str, is_meant: fn(&Build) -> bool) -> Result<()> {
        let all = [stream::CONTENT, stream::CUSTOM]
            .map(|suffix| self.catalog.builds_of(&build::config_name(pool, suffix)));
        for build in all
            .iter()
            .flatten()
            .filter(|build| is_meant(build) && !self.catalog.kinds.is_native)
        {
            let patch = json!({"metadata": {"annotations": {build::VERDICT: "superseded"}}});
            self.finish(
                build,
                patch,
                "Error",
                ("CannotStart", why),
                Some(&format!("{why}\n"))
                    .filter(|_| build.phase() == "New")
                    .map(String::as_str),
            )
            .await?;
        }
        Ok(())
    }

    /// Deletes the oldest finished Builds. Their logs go with them.
    pub(super) async fn prune(&self, config: &str) -> Result<()> {
        let finished: Vec<Arc<Build>> = self
            .catalog
            .builds_of(config)
            .into_iter()
            .filter(|build| build.is_finished())
            .collect();
        for build in &finished[..finished
            .len()
            .saturating_sub(self.settings.builds.history.max(1))]
        {
            self.catalog.builds.delete(&build.name()).await?;
        }
        Ok(())
    }

    /// Writes into the Build all that a runner needs, so that any controller can see it through.
    async fn start(
        &self,
        stage: &Stage<'_>,
        mut patch: Value,
        build: &Build,
    ) -> Result<Arc<Build>> {
        let mut volumes = build.volumes();
        let defaults = self
            .settings
            .builds
            .volumes()
            .into_iter()
            .filter(|default| build.volumes().iter().all(|own| own.path != default.path));
        volumes.extend(defaults);
        for volume in &volumes {
            match runner::contents(&self.catalog.kinds.cluster, volume).await {
                Err(error) if !crate::cluster::is_outage(&error) => {
                    return self
                        .finish(
                            build,
                            patch,
                            "Error",
                            ("MissingInput", &describe(&error)),
                            None,
                        )
                        .await;
                }
                other => drop(other?),
            }
        }
        let (from, architectures) = match self.push_from(stage).await {
            Ok(pushed) => pushed,
            Err(error) => {
                let reason = if error.is::<Unfit>() {
                    "UnfitInput"
                } else {
                    "PushImageToRegistryFailed"
                };
                return self
                    .finish(
                        build,
                        patch,
                        "Error",
                        (reason, &describe(&error)),
                        Some(&format!("{}\n", describe(&error))),
                    )
                    .await;
            }
        };
        let output = self.repository(&stage.stream)?.at(BUILDING).to_string();
        patch["metadata"]["annotations"][build::ARCHITECTURES] = json!(architectures.join(","));
        patch["spec"] = json!({
            "source": {"dockerfile": recipe::pinned(stage.dockerfile.as_deref().unwrap_or_default(), &from, stage.visible), "images": null},
            "strategy": {"dockerStrategy": {"from": {"kind": "DockerImage", "name": from}, "volumes": volumes.iter().map(build::Volume::to_json).collect::<Vec<_>>()}},
            "output": {"to": {"kind": "DockerImage", "name": output}},
        });
        patch["status"] = json!({"phase": "Pending", "startTimestamp": format!("{:.0}", Timestamp::now()), "outputDockerImageReference": output});
        let started = self.catalog.builds.patch(&build.name(), &patch).await?;
        self.poll(&started).await
    }

    /// Puts the image below, with the files that builds may see, into the rung's own repository.
    /// The builder then needs no login but laminate's, and finds the base's layers there when it pushes.
    async fn push_from(&self, stage: &Stage<'_>) -> Result<(ImageRef, Vec<String>)> {
        let tag = self.repository(&stage.stream)?.at(FROM);
        let recipe = Recipe {
            lower: &stage.below,
            base: None,
            architectures: stage.architectures,
            rendered: stage.visible,
            pool: stage.pool,
            rendered_name: "",
        };

        let assembled = self.appender.assemble(recipe).await?;
        self.appender.push(&assembled, &tag).await?;

        let from = tag.pinned(&assembled.top.blob.digest)?;
        let architectures = self.appender.architectures(&from).await?;
        Ok((from, architectures.into_iter().collect()))
    }

    async fn poll(&self, build: &Arc<Build>) -> Result<Arc<Build>> {
        let (access, mut log, mut states) =
            (self.appender.registry.access(), String::new(), Vec::new());
        let works = self.works(build, &access);
        for work in &works {
            let (progress, own_log) = self.runner.poll(work).await?;
            // One after another, so that the log only ever grows at its end.
            if matches!(progress, Progress::Failed(..))
                || states
                    .iter()
                    .all(|state| matches!(state, Progress::Pushed(_)))
            {
                log += &own_log;
            }
            states.push(progress);
        }
        let (phase, message) = match states.iter().max_by_key(|state| {
            (
                matches!(state, Progress::Failed(..)),
                !matches!(state, Progress::Pushed(_)),
            )
        }) {
            Some(Progress::Failed(reason, message)) => {
                return self
                    .finish(build, json!({}), "Failed", (reason, message), Some(&log))
                    .await;
            }
            Some(Progress::Pending(message)) => ("Pending", Some(message)),
            Some(Progress::Running) => ("Running", None),
            Some(Progress::Pushed(_)) | None => {
                let output = json!({"status": {"output": {"to": {"imageDigest": self.join(build, &works, &states).await?}}}});
                return self
                    .finish(build, output, "Complete", ("", ""), Some(&log))
                    .await;
            }
        };
        self.save_log(build, &log).await?;
        if build.phase() == phase && build.status("message").as_str() == message.map(String::as_str)
        {
            return Ok(Arc::clone(build));
        }
        self.catalog
            .builds
            .patch(
                &build.name(),
                &json!({"status": {"phase": phase, "message": message}}),
            )
            .await
    }

    /// The digest of the one image, or of an index of them all.
    async fn join(&self, build: &Build, works: &[Work<'_>], states: &[Progress]) -> Result<String> {
        let output: crate::api::image_name::Name =
            text(&build.spec()["output"]["to"]["name"]).parse()?;
        let mut manifests = Vec::new();
        for (work, state) in works.iter().zip(states) {
            let Progress::Pushed(digest) = state else {
                continue;
            };
            let manifest = self
                .appender
                .manifest(&(&output.pinned(digest)?).into())
                .await?;
            manifests.push((
                json!({"os": "linux", "architecture": work.architecture}),
                manifest,
            ));
        }
        if let [(_, only)] = &manifests[..] {
            return Ok(only.blob.digest.clone());
        }
        let index = Manifest::index(
            &manifests
                .iter()
                .map(|(platform, manifest)| (platform.clone(), manifest))
                .collect::<Vec<_>>(),
        );
        self.appender
            .registry
            .put_manifest(&output, &index)
            .await
            .map(|()| index.blob.digest)
    }

    async fn finish(
        &self,
        build: &Build,
        mut patch: Value,
        phase: &str,
        (reason, message): (&str, &str),
        log: Option<&str>,
    ) -> Result<Arc<Build>> {
        let now = Timestamp::now();
        let started = build.time("startTimestamp").unwrap_or(now);
        let tail = log
            .filter(|_| phase == "Failed")
            .map(snippet)
            .unwrap_or_default();
        let filled = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
        let status = json!({"status": {
            "phase": phase,
            "reason": filled(reason),
            "message": filled(message),
            "logSnippet": filled(&tail),
            "startTimestamp": format!("{started:.0}"),
            "completionTimestamp": format!("{now:.0}"),
            "duration": now.duration_since(started).as_secs() * 1_000_000_000,
        }});
        for (field, value) in status["status"].as_object().into_iter().flatten() {
            patch["status"][field] = value.clone();
        }
        self.save_log(build, log.unwrap_or_default()).await?;
        let finished = self.catalog.builds.patch(&build.name(), &patch).await?;
        (self.on_finished)(&finished);
        lock(&self.logged).remove(&build.name());
        for work in self.works(build, &self.appender.registry.access()) {
            self.runner.clean_up(&work).await?;
        }
        Ok(finished)
    }

    /// A pod that is gone has an empty log, which must not replace the one that was kept.
    async fn save_log(&self, build: &Build, log: &str) -> Result<()> {
        if log.len() > lock(&self.logged).get(&build.name()).copied().unwrap_or(0) {
            logs::save(&self.catalog.kinds.cluster, build, log).await?;
            lock(&self.logged).insert(build.name(), log.len());
        }
        Ok(())
    }

    fn works<'a>(&'a self, build: &'a Build, access: &'a Access) -> Vec<Work<'a>> {
        let architectures = build
            .annotation(build::ARCHITECTURES)
            .into_iter()
            .flat_map(|all| all.split(','));
        architectures
            .map(|architecture| Work {
                cluster: &self.catalog.kinds.cluster,
                settings: &self.settings,
                access,
                build,
                architecture,
            })
            .collect()
    }
}

/// The end of a log. buildah's last words quote the whole step, so only their first line is kept.
fn snippet(log: &str) -> String {
    let (before, last_words) = log
        .rsplit_once("\nError: ")
        .map_or((log, None), |(before, error)| {
            (before, error.lines().next())
        });
    let lines: Vec<&str> = before.lines().chain(last_words).collect();
    lines[lines.len().saturating_sub(SNIPPET_LINES)..]
        .iter()
        .map(|line| clip(line, 300))
        .collect::<Vec<_>>()
        .join("\n")
}
