//! Putting an image, and all that belongs to it, where nodes and people find them.
//!
//! [`Publisher::push`] does what a node needs, and so comes before the revision. [`Publisher::tag`]
//! does the rest while the rollout starts. `plan::publish` has the names and the limits.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use futures::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::PostParams;
use serde_json::json;

use crate::api::image_name::Name;
use crate::api::names::{OPENSHIFT_CONFIG, OPENSHIFT_PULL_SECRET};
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, ImageMode};
use crate::api::stream::{self, LATEST};
use crate::api::{describe, sha256_hex};
use crate::build::append::Recipe;
use crate::build::builder::output::Output;
use crate::build::render::Prepared;
use crate::cluster::unless;
use crate::controller::context::Context;
use crate::image::Unfit;
use crate::plan::build::report::{BuildOutcome, BuildReport};
use crate::plan::history::History;
use crate::plan::publish;
use crate::registry::access::Access;
use crate::registry::{Registry, logged_progress, may_be_immutable};

/// How soon a deleted ConfigMap of secrets is made good.
const SEAL_EVERY: Duration = Duration::from_secs(20);

/// Remembers what is out there, so that a pass with nothing to do writes nothing.
#[derive(Default)]
pub struct Publisher {
    last: Option<Published>,
}

struct Published {
    /// All that the image was made of.
    key: String,
    image: BuiltImage,
    warnings: Vec<String>,
    /// Once it is tagged: the warnings of that.
    tagged: Option<Vec<String>>,
    sealed_at: Instant,
}

/// What an image of laminate's own is made of.
struct Parts<'a> {
    pool: &'a MachineConfigPool,
    history: &'a History,
    mode: ImageMode,
    prepared: &'a Prepared,
    report: &'a BuildReport,
}

impl Publisher {
    /// When this returns an image, a node can pull, verify and complete it. With it come its
    /// warnings.
    pub async fn push(
        &mut self,
        context: &Context,
        pool: &MachineConfigPool,
        history: &History,
        mode: ImageMode,
        prepared: &Prepared,
        report: &BuildReport,
    ) -> Result<Option<(BuiltImage, Vec<String>)>> {
        let parts = Parts {
            pool,
            history,
            mode,
            prepared,
            report,
        };
        let Some(key) = parts.key() else {
            return Ok(None);
        };

        if self.last.as_ref().is_none_or(|last| last.key != key) {
            let started = Instant::now();
            let (image, warnings) = match parts.push(context).await {
                Ok(pushed) => pushed,
                // A login may have been rotated since it was read, or its Secret be missing, which
                // says more.
                Err(error) => return Err(context.refresh_logins().await.err().unwrap_or(error)),
            };

            if publish::is_new_to_mco(mode, history, &image.image) {
                check_mco_can_pull(context, &image.image).await?;
            }

            sign(context, &image.image).await?;
            context.metrics.appended(started.elapsed());
            self.last = Some(Published {
                key,
                image,
                warnings,
                tagged: None,
                sealed_at: started,
            });
        }

        Ok(self
            .last
            .as_ref()
            .map(|last| (last.image.clone(), last.warnings.clone())))
    }

    /// Shows the last image in the registry's tags, the pool's streams and a rendered
    /// MachineConfig. Returns warnings.
    pub async fn tag(
        &mut self,
        context: &Context,
        pool: &MachineConfigPool,
        prepared: &Prepared,
    ) -> Result<Vec<String>> {
        let Some(last) = &mut self.last else {
            return Ok(Vec::new());
        };
        let BuiltImage {
            image,
            rendered_image: Some(rendered),
            lower: Some(lower),
            mode,
            ..
        } = &last.image
        else {
            return Ok(Vec::new());
        };

        let mut warnings = Vec::new();
        if last.tagged.is_none() {
            let own_tag = publish::own_tag(&prepared.name, lower);
            warnings = tag_in_registry(context, image, own_tag, rendered).await?;
        }
        tag_in_streams(context, &pool.name_any(), image, &prepared.name, rendered).await?;

        if last.tagged.is_none() {
            let is_wanted = *mode == Some(ImageMode::DaemonSet);
            let shown = if is_wanted {
                show_rendered(context, pool, prepared).await
            } else {
                Ok(())
            };
            warnings.extend(shown.err());
            last.tagged = Some(warnings);
        }

        if last.sealed_at.elapsed() > SEAL_EVERY {
            seal(context, pool, prepared).await?;
            last.sealed_at = Instant::now();
        }

        Ok(last.tagged.clone().unwrap_or_default())
    }
}

impl Parts<'_> {
    /// `None` if the stages have not given an image.
    fn key(&self) -> Option<String> {
        let Self {
            prepared,
            report,
            mode,
            ..
        } = self;

        match &report.outcome {
            BuildOutcome::External(image) => Some(image.to_string()),
            BuildOutcome::Lower { image, stream, .. } => {
                let parts = json!([
                    image,
                    stream,
                    prepared.name,
                    prepared.sources,
                    mode,
                    report.base,
                    report.is_rebuilt
                ]);
                Some(parts.to_string())
            }
            BuildOutcome::Failed | BuildOutcome::Waiting(_) | BuildOutcome::Building { .. } => None,
        }
    }

    async fn push(&self, context: &Context) -> Result<(BuiltImage, Vec<String>)> {
        let pool = self.pool.name_any();

        match &self.report.outcome {
            BuildOutcome::Lower {
                image,
                stream,
                rendered,
            } => {
                let recipe = Recipe {
                    lower: image,
                    base: self.report.base.as_ref(),
                    architectures: &[],
                    rendered,
                    pool: &pool,
                    rendered_name: &self.prepared.name,
                };
                self.append(context, stream, recipe).await
            }
            BuildOutcome::External(image) => external(context, &pool, image).await,
            _ => anyhow::bail!("there is no image to append to"),
        }
    }

    async fn append(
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

/// An index is signed with each of its images, since a host checks the one that it pulls.
pub async fn sign(context: &Context, image: &ImageRef) -> Result<()> {
    let Some(signer) = context.cluster.signer(context.settings()).await? else {
        return Ok(());
    };

    let (_, parts) = context.appender().images(image).await?;
    let mut digests: BTreeSet<&str> = parts
        .iter()
        .map(|(_, part)| part.manifest.blob.digest.as_str())
        .collect();
    digests.insert(image.digest());

    for digest in digests {
        signer
            .sign(context.registry(), &Name::from(image).pinned(digest)?)
            .await?;
    }
    Ok(())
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

/// The MCO pulls after the drain, and with the cluster's logins alone.
async fn check_mco_can_pull(context: &Context, image: &ImageRef) -> Result<()> {
    let Some(credentials) = context.cluster.openshift_logins().await? else {
        return Ok(());
    };
    let access = Access {
        credentials,
        pushes_to: None,
        copies: None,
        ..context.registry().access()
    };

    let registry = Registry::new(access, logged_progress());
    registry.manifest(&image.into()).await.with_context(|| {
        format!(
            "the MCO could not pull {image}; add a login for its registry to Secret \
             {OPENSHIFT_CONFIG}/{OPENSHIFT_PULL_SECRET}"
        )
    })?;
    Ok(())
}

async fn external(
    context: &Context,
    pool: &str,
    image: &ImageRef,
) -> Result<(BuiltImage, Vec<String>)> {
    let stream = stream::name(pool, stream::EXTERNAL);
    let exists = context.registry().exists(&image.into()).await?;
    ensure!(
        exists,
        "ImageStream {stream}: {image} does not exist; tag another image"
    );

    // The node says what is wrong with a record that cannot be read.
    let layer = context.appender().layer_of(image).await.ok().flatten();
    if let Some(why) = layer.and_then(|layer| publish::refusal(&stream, image, &layer.record)) {
        anyhow::bail!(Unfit(why));
    }

    let mut image = image.clone();
    if publish::must_be_copied(&image, context.settings()) {
        let tag = context
            .builder
            .workspace
            .repository(&stream)?
            .at(&format!("copy-{}", image.short()));
        image = context.appender().copy(&image, &tag).await?;
    }

    let warning = format!(
        "the pool follows {stream}:latest, an image built elsewhere, so its MachineConfigs are not \
         applied to it"
    );
    Ok((BuiltImage::external(image), vec![warning]))
}

/// Returns the name of the ConfigMap, if there are secrets.
async fn seal(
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

/// A registry may collect a manifest that no tag points at. Returns warnings.
async fn tag_in_registry(
    context: &Context,
    image: &ImageRef,
    own_tag: String,
    rendered: &ImageRef,
) -> Result<Vec<String>> {
    let tag = Name::from(image).at(&own_tag);
    let tagged = context.registry().resolve(&tag).await.ok();
    let own_tag = publish::free_tag(own_tag, tagged.as_ref(), image);
    set_tag(context, image, &own_tag).await?;

    let mut warnings = Vec::new();
    for image in [image, rendered] {
        match set_tag(context, image, LATEST).await {
            Err(error) if may_be_immutable(&error) => warnings.push(format!(
                "the registry does not move {}:{LATEST}, which nodes do not need; exempt that tag \
                 from immutability",
                image.repository()
            )),
            moved => moved?,
        }
    }
    Ok(warnings)
}

pub async fn set_tag(context: &Context, image: &ImageRef, tag: &str) -> Result<()> {
    let registry = context.registry();
    let tag = Name::from(image).at(tag);
    if registry.resolve(&tag).await.ok().as_ref() == Some(image) {
        return Ok(());
    }

    let manifest = context.appender().manifest(&image.into()).await?;
    registry.put_manifest(&tag, &manifest).await
}

async fn tag_in_streams(
    context: &Context,
    pool: &str,
    image: &ImageRef,
    rendered_name: &str,
    rendered: &ImageRef,
) -> Result<()> {
    let backend = &context.builder.backend;

    let image_stream = image.repository().rsplit('/').next().unwrap_or_default();
    let image_tags = [(LATEST, image)];
    let rendered_stream = stream::name(pool, stream::RENDERED);
    let rendered_tags = [(rendered_name, rendered), (LATEST, rendered)];

    tokio::try_join!(
        backend.tag(context.catalog(), image_stream, &image_tags),
        backend.tag(context.catalog(), &rendered_stream, &rendered_tags),
    )
    .map(drop)
}

/// It is for people to read, so a failure is only a warning. The registry has the copy that counts.
async fn show_rendered(
    context: &Context,
    pool: &MachineConfigPool,
    prepared: &Prepared,
) -> Result<(), String> {
    let configs = &context.caches.configs;
    if configs.get(&prepared.name).is_some() {
        return Ok(());
    }

    let object = publish::rendered_machine_config(pool, &prepared.name, &prepared.rendered)?;
    match configs.create(&object).await {
        Ok(_) => Ok(()),
        Err(error) => Err(format!("{}; nodes do not need it", describe(&error))),
    }
}
