//! Sees one stage through: observe its Builds, ask `plan::build::stage`, act, and observe again.
//!
//! The back end runs the Builds, and `results` keeps what they make.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use serde_json::json;

use super::Builder;
use crate::api::build::{self, Build, BuildRequest, Volume};
use crate::api::reference::ImageRef;
use crate::api::{describe, sha256_hex};
use crate::build::context;
use crate::build::workspace::{StageRun, Workspace};
use crate::cluster::is_outage;
use crate::cluster::sealing::ClusterKey;
use crate::image::layer;
use crate::plan::build::action::StageAction;
use crate::plan::build::context::digest;
use crate::plan::build::inputs::Inputs;
use crate::plan::build::native;
use crate::plan::build::stage::{self, StageFacts, StageReport, StageStep};
use crate::plan::build::stages::Stage;
use crate::registry::refusal;

impl Builder {
    pub(super) async fn run_stage(
        &self,
        stage: &Stage,
        below: &ImageRef,
        key: &ClusterKey,
    ) -> Result<StageReport> {
        let Workspace {
            catalog, settings, ..
        } = &self.workspace;
        let config = catalog.configs.get(&stage.config);

        if let Some(conflict) = &stage.conflict {
            return Ok(stage::cannot_run(stage, conflict.clone()));
        }
        let context = match self.context_fingerprint(stage, key).await {
            Ok(context) => context,
            Err(error) if is_outage(&error) => return Err(error),
            Err(error) => return Ok(stage::cannot_run(stage, describe(&error))),
        };

        let inputs = Inputs {
            context: context.as_deref(),
            below,
            dockerfile: stage.dockerfile.as_deref(),
            visible: &stage.visible,
            config: config.as_deref(),
            volumes: &settings.builds.volumes(),
        };
        let volumes = match self.volumes_fingerprint(&inputs.config_maps()).await {
            Ok(volumes) => volumes,
            Err(error) if is_outage(&error) => return Err(error),
            Err(error) => return Ok(stage::cannot_run(stage, describe(&error))),
        };
        let run = StageRun {
            stage,
            below,
            inputs: &inputs.hash_with(volumes.as_deref()),
            volumes: volumes.as_deref(),
            inputs_by_name: &inputs.hash(),
        };

        let mut result = None;
        let mut done = Vec::new();
        loop {
            let facts = StageFacts {
                stage,
                below,
                inputs: run.inputs,
                inputs_by_name: run.inputs_by_name,
                volumes_patch: self
                    .with_objects(|facts| native::volumes_patch(facts, &stage.config)),
                shown_dockerfile: config.as_ref().map(|config| config.spec.dockerfile()),
                builds: &self.builds_of(&stage.config),
                result: result.as_ref(),
                done: &done,
                now: Timestamp::now(),
            };

            match stage::next(&facts) {
                StageStep::Rest(report) => return Ok(report),
                StageStep::LookUpResult => result = Some(self.result(run).await?),
                StageStep::Act(action) => {
                    self.execute_for_stage(run, &action).await?;
                    done.push(action);
                    result = None;
                }
            }
        }
    }

    async fn result(&self, run: StageRun<'_>) -> Result<Option<ImageRef>> {
        let workspace = &self.workspace;

        let found = match self.results.find(workspace, run).await {
            // Quay's answer to a reader, for a repository that nothing was pushed to yet.
            Err(error) if self.is_preview && refusal(&error) == Some(401) => return Ok(None),
            found => found?,
        };
        if found.is_some() {
            return Ok(found);
        }

        let Some(inherited) = self.results.find_by_name(workspace, run).await? else {
            return self.results.borrow(workspace, run, self.is_preview).await;
        };
        if !self.is_preview {
            self.results.inherit(workspace, run, &inherited).await?;
        }
        Ok(Some(inherited))
    }

    async fn volumes_fingerprint(&self, config_maps: &[Volume]) -> Result<Option<String>> {
        let cluster = &self.workspace.catalog.kinds.cluster;

        // By mount point, so that a volume that is listed twice counts once.
        let mut hashes = BTreeMap::new();
        for volume in config_maps {
            for (key, bytes) in context::entries(cluster, volume).await? {
                hashes.insert(format!("{}/{key}", volume.path), sha256_hex(&bytes));
            }
        }

        let fingerprint = sha256_hex(json!(hashes).to_string().as_bytes());
        Ok((!config_maps.is_empty()).then_some(fingerprint))
    }

    /// It goes into a tag, so that of a Secret must not let anyone test a guess.
    async fn context_fingerprint(&self, stage: &Stage, key: &ClusterKey) -> Result<Option<String>> {
        if stage.context.is_empty() {
            return Ok(None);
        }

        let cluster = &self.workspace.catalog.kinds.cluster;
        let files = context::read(cluster, &stage.context).await;
        let files =
            files.with_context(|| format!("LayeredPool {}: spec.buildContext", stage.pool))?;

        Ok(Some(key.fingerprint(digest(&files).as_bytes())))
    }

    async fn execute_for_stage(&self, run: StageRun<'_>, action: &StageAction) -> Result<()> {
        if self.is_preview {
            return Ok(());
        }

        let workspace = &self.workspace;
        match action {
            StageAction::ShowDockerfile(text) => {
                // A merge patch: a whole-object write would erase OpenShift's record of its
                // triggers.
                let patch = json!({"spec": {"source": {"dockerfile": text}}});
                workspace
                    .catalog
                    .configs
                    .patch(&run.stage.config, &patch)
                    .await
                    .map(drop)
            }
            StageAction::Prepare => self.backend.prepare(workspace, run).await,
            StageAction::MarkRequest(build) => {
                self.annotate(build, build::LAYER_VERSION, &layer::VERSION.to_string())
                    .await
            }
            StageAction::Skip(build) => self.backend.skip(workspace, build).await,
            StageAction::Advance(build) => self.backend.advance(workspace, run, build).await,
            StageAction::Accept(build) => {
                let verdict = self.results.accept(workspace, run, build).await?;
                self.annotate(build, build::VERDICT, verdict.as_str()).await
            }
            StageAction::Create { tries } => self.create(run, *tries).await,
            StageAction::Other(action) => self.execute(action).await,
        }
    }

    async fn create(&self, run: StageRun<'_>, tries: u32) -> Result<()> {
        let mut request = BuildRequest::because("Its inputs changed");
        request
            .annotations
            .insert(build::AUTOMATIC, "true".to_owned());
        request.annotations.insert(build::TRY, tries.to_string());

        let build = self.backend.create(run, request).await?;
        self.workspace
            .catalog
            .builds
            .refresh(build.name())
            .await
            .map(drop)
    }

    async fn annotate(&self, build: &Build, name: &str, value: &str) -> Result<()> {
        let patch = json!({"metadata": {"annotations": {name: value}}});

        self.workspace
            .catalog
            .builds
            .patch(build.name(), &patch)
            .await
            .map(drop)
    }
}
