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
use crate::registry::{refusal, unless_absent};

/// How a result's tag begins. A pool's own build wins over one that it has borrowed.
const BUILT: &str = "built";
const BORROWED: &str = "borrowed";

/// By tag: what the registry was seen to hold.
#[derive(Default)]
pub struct Results(Mutex<HashMap<String, ImageRef>>);

impl Results {
    pub fn forget(&self) {
        lock(&self.0).clear();
    }

    /// What these inputs have built, if that serves the pool's architectures.
    pub async fn find(&self, workspace: &Workspace, run: StageRun<'_>) -> Result<Option<ImageRef>> {
        self.serving(workspace, run, &tag(workspace, run)?).await
    }

    /// What they have built in the earlier pool, or else what was last borrowed from there. A
    /// preview does not copy it.
    pub async fn borrow(
        &self,
        workspace: &Workspace,
        run: StageRun<'_>,
        is_preview: bool,
    ) -> Result<Option<ImageRef>> {
        let own_tag = borrowed_tag(workspace, run)?;
        let borrowed = self.serving(workspace, run, &own_tag).await?;
        let Some(offered) = self.offered(workspace, run).await? else {
            return Ok(borrowed);
        };

        if borrowed.as_ref().map(ImageRef::digest) == Some(offered.digest()) {
            return Ok(borrowed);
        }
        if is_preview {
            return Ok(Some(offered));
        }

        let copy = workspace.appender.copy(&offered, &own_tag).await?;
        lock(&self.0).insert(own_tag.to_string(), copy.clone());
        Ok(Some(copy))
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

        let before = match self.find(workspace, run).await? {
            Some(own) => Some(own),
            None => self.borrow(workspace, run, false).await?,
        };
        if let Some(before) = before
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

    /// The earlier pool may have borrowed it in its turn.
    async fn offered(&self, workspace: &Workspace, run: StageRun<'_>) -> Result<Option<ImageRef>> {
        let Some(lender) = &run.stage.lender else {
            return Ok(None);
        };
        let repository = workspace.repository(&lender.stream)?;

        for kind in [BUILT, BORROWED] {
            let tag = repository.at(&format!("{kind}-{}", run.inputs));

            match self.serving(workspace, run, &tag).await {
                Ok(None) => {}
                // Quay's answer for a repository that nothing was pushed to yet.
                Err(error) if refusal(&error) == Some(401) => {}
                found => return found,
            }
        }
        Ok(None)
    }

    async fn serving(
        &self,
        workspace: &Workspace,
        run: StageRun<'_>,
        tag: &Name,
    ) -> Result<Option<ImageRef>> {
        let Some(image) = self.tagged(workspace, tag).await? else {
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
        .at(&format!("{BUILT}-{}", run.inputs)))
}

fn borrowed_tag(workspace: &Workspace, run: StageRun<'_>) -> Result<Name> {
    Ok(tag(workspace, run)?.at(&format!("{BORROWED}-{}", run.inputs)))
}

fn inherited_tag(workspace: &Workspace, run: StageRun<'_>) -> Result<Name> {
    Ok(tag(workspace, run)?.at(&format!("inherited-{}", run.inputs_by_name)))
}
