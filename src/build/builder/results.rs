//! What each set of inputs has built.
//!
//! The registry keeps each result under a tag with the hash of its inputs, so results outlive both
//! the Builds and the controller.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::{Context, Result};

use crate::api::build::{Build, Verdict};
use crate::api::image_name::Name;
use crate::api::lock;
use crate::api::reference::ImageRef;
use crate::build::workspace::{StageRun, Workspace};
use crate::plan::build::objects::BUILDING;
use crate::plan::build::stage;
use crate::registry::unless_absent;

/// By tag: what the registry was seen to hold.
#[derive(Default)]
pub struct Results(Mutex<HashMap<String, ImageRef>>);

impl Results {
    pub fn forget(&self) {
        lock(&self.0).clear();
    }

    /// What these inputs have built, if that serves the pool's architectures.
    pub async fn find(&self, workspace: &Workspace, run: StageRun<'_>) -> Result<Option<ImageRef>> {
        let Some(image) = self.tagged(workspace, &tag(workspace, run)?).await? else {
            return Ok(None);
        };

        let wanted = &run.stage.architectures;
        let built = workspace.appender.architectures(&image).await?;
        if wanted.iter().all(|wanted| built.contains(wanted)) {
            return Ok(Some(image));
        }

        let offered = workspace.appender.architectures(run.below).await?;
        Ok(stage::serves(&built, wanted, &offered).then_some(image))
    }

    /// The first release knew a build's ConfigMaps by name alone. The result that is in use stands
    /// for what they hold at the upgrade, and for no later contents.
    pub async fn find_by_name(
        &self,
        workspace: &Workspace,
        run: StageRun<'_>,
    ) -> Result<Option<ImageRef>> {
        if run.volumes.is_none() {
            return Ok(None);
        }

        let by_name = StageRun {
            inputs: run.inputs_by_name,
            ..run
        };
        let found = self.find(workspace, by_name).await?;
        let Some(image) = found.filter(|image| run.stage.last_images.contains(image)) else {
            return Ok(None);
        };

        let mark = self
            .tagged(workspace, &inherited_tag(workspace, run)?)
            .await?;
        Ok(mark.is_none().then_some(image))
    }

    /// Files what [`Self::find_by_name`] found under these inputs.
    pub async fn inherit(
        &self,
        workspace: &Workspace,
        run: StageRun<'_>,
        image: &ImageRef,
    ) -> Result<()> {
        let appender = &workspace.appender;
        let manifest = appender.manifest(&Name::from(image)).await?;

        for tag in [tag(workspace, run)?, inherited_tag(workspace, run)?] {
            appender.registry.put_manifest(&tag, &manifest).await?;
        }
        Ok(())
    }

    /// Makes a finished Build's image the result, unless its files are those of the result so far.
    pub async fn accept(
        &self,
        workspace: &Workspace,
        run: StageRun<'_>,
        build: &Build,
    ) -> Result<Verdict> {
        let appender = &workspace.appender;
        let tag = tag(workspace, run)?;

        let pushed = tag.at(build.digest().unwrap_or(BUILDING));
        let Some(built) = unless_absent(appender.registry.resolve(&pushed).await)? else {
            // The registry has lost it since, and the stage is built again.
            return Ok(Verdict::Superseded);
        };

        if let Some(before) = self.find(workspace, run).await?
            && before != built
            && appender.lower(&before).await?.trees() == appender.lower(&built).await?.trees()
        {
            return Ok(Verdict::Unchanged);
        }

        let manifest = appender.manifest(&Name::from(&built)).await;
        let manifest = manifest.with_context(|| format!("the image of Build {}", build.name()))?;
        appender.registry.put_manifest(&tag, &manifest).await?;

        lock(&self.0).insert(tag.to_string(), built);
        Ok(Verdict::Accepted)
    }

    async fn tagged(&self, workspace: &Workspace, tag: &Name) -> Result<Option<ImageRef>> {
        if let Some(known) = lock(&self.0).get(&tag.to_string()) {
            return Ok(Some(known.clone()));
        }

        let registry = &workspace.appender.registry;
        if !registry.exists(tag).await? {
            return Ok(None);
        }

        let image = registry.resolve(tag).await?;
        lock(&self.0).insert(tag.to_string(), image.clone());
        Ok(Some(image))
    }
}

fn tag(workspace: &Workspace, run: StageRun<'_>) -> Result<Name> {
    Ok(workspace
        .repository(&run.stage.stream)?
        .at(&format!("built-{}", run.inputs)))
}

fn inherited_tag(workspace: &Workspace, run: StageRun<'_>) -> Result<Name> {
    Ok(tag(workspace, run)?.at(&format!("inherited-{}", run.inputs_by_name)))
}
