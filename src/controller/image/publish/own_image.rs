//! Appends the config layer, and stores the image with its rendered config and its secrets.

use anyhow::{Context as _, Result};
use futures::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PostParams;

use super::Parts;
use crate::api::image_name::Name;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::{sha256_hex, stream};
use crate::build::append::Recipe;
use crate::build::builder::output::Output;
use crate::build::render::Prepared;
use crate::cluster::unless;
use crate::controller::context::Context;
use crate::plan::publish;

impl Parts<'_> {
    pub(super) async fn append(
        &self,
        context: &Context,
        stream: &str,
        recipe: Recipe<'_>,
    ) -> Result<(BuiltImage, Vec<String>)> {
        let Self {
            prepared, report, ..
        } = self;
        let output = context
            .builder
            .output(stream, recipe, report, self.history)
            .await?;

        let mut images = self
            .history
            .newest_first()
            .map(|revision| &revision.spec.product);
        let earlier = images.find(|earlier| earlier.image == output.image);

        let ((), rendered_image, suppliers_image, secrets, ()) = tokio::try_join!(
            push_image(context, &output, earlier),
            self.store_rendered(context, earlier),
            self.store_suppliers(context),
            seal(context, self.pool, prepared),
            // An MCO that has just come is found before its pool is written to.
            context.look_for_mco().map(anyhow::Ok),
        )?;

        if let Some(assembled) = &output.assembled {
            context.appender().remember(assembled);
        }

        let image = BuiltImage {
            node_content: None,
            image: output.image,
            rendered_config: prepared.name.clone(),
            rendered_image: Some(rendered_image),
            base: report.base.clone(),
            lower: Some(recipe.lower.clone()),
            packages_image: report.packages_image.clone(),
            packages: report.packages.clone(),
            sources: prepared.sources.clone(),
            suppliers: if suppliers_image.is_none() {
                prepared.suppliers.clone()
            } else {
                Default::default()
            },
            suppliers_image,
            mode: Some(self.mode),
            secrets,
        };
        Ok((image, output.warnings))
    }

    async fn store_rendered(
        &self,
        context: &Context,
        earlier: Option<&BuiltImage>,
    ) -> Result<ImageRef> {
        if let Some(stored) = earlier.and_then(|earlier| earlier.rendered_image.as_ref())
            && context.registry().exists(&stored.into()).await?
        {
            return Ok(stored.clone());
        }

        let tag = self.rendered_repository(context)?.at(&self.prepared.name);
        context
            .appender()
            .store_rendered(&tag, &self.prepared.rendered)
            .await
    }

    /// `None` if they go into the revision.
    async fn store_suppliers(&self, context: &Context) -> Result<Option<ImageRef>> {
        let suppliers = &self.prepared.suppliers;
        if publish::fit_in_revision(suppliers) {
            return Ok(None);
        }

        let hash = sha256_hex(&serde_json::to_vec(suppliers)?);
        let tag = self
            .rendered_repository(context)?
            .at(&format!("suppliers-{hash:.32}"));

        context
            .appender()
            .store_suppliers(&tag, suppliers)
            .await
            .map(Some)
    }

    fn rendered_repository(&self, context: &Context) -> Result<Name> {
        context
            .builder
            .workspace
            .repository(&stream::name(&self.pool.name_any(), stream::RENDERED))
    }
}

/// Going back to an earlier image uploads nothing.
async fn push_image(
    context: &Context,
    output: &Output,
    earlier: Option<&BuiltImage>,
) -> Result<()> {
    let Some(assembled) = &output.assembled else {
        return Ok(());
    };
    if earlier.is_some()
        && context
            .registry()
            .exists(&Name::from(&output.image))
            .await?
    {
        return Ok(());
    }

    // By digest, as a tag may be immutable. The image gets its own tag straight afterwards.
    let name = Name::from(&output.image);
    context.appender().push(assembled, &name).await.map(drop)
}

/// Returns the name of the ConfigMap, if there are secrets.
pub async fn seal(
    context: &Context,
    pool: &MachineConfigPool,
    prepared: &Prepared,
) -> Result<Option<String>> {
    if prepared.secrets.is_empty() {
        return Ok(None);
    }

    let key = context.key().context("there is no cluster key")?;
    let name = key.config_map_name(&pool.name_any(), &prepared.secrets);
    let config_maps = context.cluster.own::<ConfigMap>();

    let existing = config_maps.get_metadata_opt(&name).await;
    if existing
        .with_context(|| format!("reading ConfigMap {name}"))?
        .is_none()
    {
        let sealed = key.seal(&pool.name_any(), &prepared.secrets)?;
        let created = config_maps.create(&PostParams::default(), &sealed).await;
        unless(409, created).with_context(|| format!("creating ConfigMap {name}"))?;
    }

    Ok(Some(name))
}
