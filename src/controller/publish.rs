//! Putting an image and all that belongs to it where nodes and people find them.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use futures::FutureExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::PostParams;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::context::Context;
use super::revisions;
use crate::api::image_name::Name;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::stream::{self, LATEST};
use crate::api::{describe, names};
use crate::build::append::Recipe;
use crate::build::builder::output::Output;
use crate::build::builder::{BuildOutcome, BuildReport};
use crate::build::render::Prepared;
use crate::cluster::unless;
use crate::plan::mode::NodeUpdater;

/// How soon a rotated signing key or a deleted ConfigMap is made good.
const MEND_EVERY: Duration = Duration::from_secs(20);

/// What is known to be out there, so that a pass with nothing to do writes nothing.
#[derive(Default)]
pub struct Published {
    /// What the image was made of, the image, and the layer's warnings.
    last: Option<(String, BuiltImage, Vec<String>)>,
    /// Whether that image has its second tag.
    pub is_listed: bool,
    mended: Option<(ImageRef, Instant)>,
}

/// When this returns, a node can pull, verify and complete the image.
pub async fn image(
    shared: &Context,
    pool: &str,
    prepared: &Prepared,
    climb: &BuildReport,
    published: &mut Published,
) -> Result<(BuiltImage, Vec<String>)> {
    let key = match &climb.top {
        BuildOutcome::Lower { image, stream, .. } => {
            json!([image, stream, prepared.name, climb.base, climb.is_rebuilt]).to_string()
        }
        BuildOutcome::External(image) => image.to_string(),
        _ => bail!("the builder has not reached its top"),
    };
    if let Some((_, product, warnings)) =
        published.last.as_ref().filter(|(known, ..)| *known == key)
    {
        let (sources, suppliers) = if product.lower.is_some() {
            (prepared.sources.clone(), prepared.suppliers.clone())
        } else {
            Default::default()
        };
        return Ok((
            BuiltImage {
                sources,
                suppliers,
                ..product.clone()
            },
            warnings.clone(),
        ));
    }
    let started = Instant::now();
    let made = match &climb.top {
        BuildOutcome::External(image) => external(shared, pool, image).await,
        _ => appended(shared, pool, prepared, climb).await,
    };
    // A login may have been rotated since it was last read, or its Secret be missing, which says more.
    let (product, warnings) = match made {
        Err(error) => return Err(shared.refresh_secrets().await.err().unwrap_or(error)),
        Ok(made) => made,
    };
    sign(shared, &product.image).await?;
    shared.metrics.appended(started.elapsed());
    *published = Published {
        last: Some((key, product.clone(), warnings.clone())),
        ..Published::default()
    };
    Ok((product, warnings))
}

async fn appended(
    shared: &Context,
    pool: &str,
    prepared: &Prepared,
    climb: &BuildReport,
) -> Result<(BuiltImage, Vec<String>)> {
    let BuildOutcome::Lower {
        image: lower,
        stream,
        rendered,
    } = &climb.top
    else {
        bail!("there is no image to append to")
    };
    let (appender, to) = (&shared.builder.appender, shared.builder.repository(stream)?);
    let history = revisions::history(shared, pool);
    let recipe = Recipe {
        lower,
        base: climb.base.as_ref(),
        architectures: &[],
        rendered,
        pool,
        rendered_name: &prepared.name,
    };
    let Output {
        image,
        assembled,
        warnings,
    } = shared
        .builder
        .output(stream, recipe, climb, &history)
        .await?;
    let earlier = history
        .newest_first()
        .map(|revision| &revision.spec.product)
        .find(|product| product.image == image);
    let stored = shared
        .builder
        .repository(&stream::name(pool, stream::RENDERED))?
        .at(&prepared.name);
    let registry = &appender.registry;
    // Going back to an earlier image uploads nothing.
    let push = async {
        if let Some(assembled) = &assembled
            && (earlier.is_none() || !registry.exists(&(&image).into()).await?)
        {
            appender.push(assembled, &to).await?;
        }
        anyhow::Ok(())
    };
    let store = async {
        match earlier.and_then(|earlier| earlier.rendered_image.clone()) {
            Some(known) if registry.exists(&(&known).into()).await? => Ok(known),
            _ => appender.store_rendered(&stored, &prepared.rendered).await,
        }
    };
    // An MCO that has just come is found before its pool is written to.
    let look = shared.look_for_mco().map(anyhow::Ok);
    let (_, rendered_image, secrets, ()) =
        tokio::try_join!(push, store, seal(shared, pool, prepared), look)?;
    if let Some(assembled) = &assembled {
        appender.remember(assembled);
    }
    let product = BuiltImage {
        image,
        rendered_config: prepared.name.clone(),
        rendered_image: Some(rendered_image),
        base: climb.base.clone(),
        packages_image: climb.packages_image.clone().filter(|image| image != lower),
        lower: Some(lower.clone()),
        packages: climb.packages.clone(),
        sources: prepared.sources.clone(),
        suppliers: prepared.suppliers.clone(),
        secrets,
    };
    Ok((product, warnings))
}

/// Nodes take only laminate's own and trusted repositories, so from any other the image is copied, digest and all.
async fn external(
    shared: &Context,
    pool: &str,
    image: &ImageRef,
) -> Result<(BuiltImage, Vec<String>)> {
    let (builder, name) = (&shared.builder, stream::name(pool, stream::EXTERNAL));
    ensure!(
        builder.appender.registry.exists(&image.into()).await?,
        "ImageStream {name}: {image} does not exist; tag another image"
    );
    let image = match builder.settings.registry.accepts(image.repository())
        && builder.settings.signing.key_secret.is_none()
    {
        true => image.clone(),
        false => {
            builder
                .appender
                .copy(
                    image,
                    &builder
                        .repository(&name)?
                        .at(&format!("copy-{}", image.short())),
                )
                .await?
        }
    };
    let warning = format!(
        "the pool follows {name}:latest, an image built elsewhere, so its MachineConfigs are not applied to it"
    );
    let (rendered_config, packages, sources, suppliers) = Default::default();
    Ok((
        BuiltImage {
            image,
            rendered_config,
            rendered_image: None,
            base: None,
            packages_image: None,
            lower: None,
            packages,
            sources,
            suppliers,
            secrets: None,
        },
        vec![warning],
    ))
}

async fn seal(shared: &Context, pool: &str, prepared: &Prepared) -> Result<Option<String>> {
    if prepared.secrets.is_empty() {
        return Ok(None);
    }
    let (name, config_maps) = (
        shared.key.config_map_name(pool, &prepared.secrets),
        shared.cluster.own::<ConfigMap>(),
    );
    if config_maps
        .get_metadata_opt(&name)
        .await
        .with_context(|| format!("reading ConfigMap {name}"))?
        .is_none()
    {
        let mut sealed = shared.key.seal(pool, &prepared.secrets)?;
        sealed.metadata.owner_references = shared
            .pool(pool)
            .and_then(|pool| Some(vec![pool.owner_ref(&())?]));
        unless(
            409,
            config_maps.create(&PostParams::default(), &sealed).await,
        )
        .with_context(|| format!("creating ConfigMap {name}"))?;
    }
    Ok(Some(name))
}

/// An index is signed with each of its images, since a host checks the one that it pulls.
async fn sign(shared: &Context, image: &ImageRef) -> Result<()> {
    let Some(signer) = shared.cluster.signer(&shared.builder.settings).await? else {
        return Ok(());
    };
    let appender = &shared.builder.appender;
    let (_, images) = appender.images(image).await?;
    let digests: BTreeSet<&str> = images
        .iter()
        .map(|(_, one)| one.manifest.blob.digest.as_str())
        .chain([image.digest()])
        .collect();
    for digest in digests {
        signer
            .sign(&appender.registry, &Name::from(image).pinned(digest)?)
            .await?;
    }
    Ok(())
}

/// Shows the image in the registry's tags, the pool's streams and a rendered MachineConfig.
pub async fn list(
    shared: &Context,
    pool: &MachineConfigPool,
    prepared: &Prepared,
    product: &BuiltImage,
    published: &mut Published,
) -> Result<()> {
    let (Some(rendered), Some(lower)) = (&product.rendered_image, &product.lower) else {
        published.is_listed = true;
        return Ok(());
    };
    let (name, catalog, appender) = (
        pool.name_any(),
        &shared.builder.catalog,
        &shared.builder.appender,
    );
    if !published.is_listed {
        // A registry may collect a manifest that no tag points at.
        let mut own_tag = format!(
            "{}-{}",
            &prepared.name[prepared.name.len().saturating_sub(100)..]
                .trim_start_matches(['-', '.']),
            lower.short()
        );
        // An earlier release's image of the same inputs keeps its tag, as a rollback may need it.
        let tagged = appender
            .registry
            .resolve(&Name::from(&product.image).at(&own_tag))
            .await;
        if tagged.is_ok_and(|tagged| tagged != product.image) {
            own_tag = format!("{own_tag}-{}", product.image.short());
        }
        for (image, tag) in [
            (&product.image, own_tag.as_str()),
            (&product.image, LATEST),
            (rendered, LATEST),
        ] {
            let tag = Name::from(image).at(tag);
            if appender.registry.resolve(&tag).await.ok().as_ref() != Some(image) {
                appender
                    .registry
                    .put_manifest(&tag, &appender.manifest(&image.into()).await?)
                    .await?;
            }
        }
    }
    let stream_name = product
        .image
        .repository()
        .rsplit('/')
        .next()
        .unwrap_or_default();
    let rendered_tags = [(prepared.name.as_str(), rendered), (LATEST, rendered)];
    let (rendered_stream, image_tags) = (
        stream::name(&name, stream::RENDERED),
        [(LATEST, &product.image)],
    );
    tokio::try_join!(
        catalog.tag(&rendered_stream, &rendered_tags),
        catalog.tag(stream_name, &image_tags)
    )?;
    if shared.choice().updater == NodeUpdater::Daemon
        && shared.configs.get(&prepared.name).is_none()
        && !published.is_listed
    {
        let labels = json!({names::GENERATED: "rendered", names::MANAGED_BY: names::MANAGER, names::POOL: name});
        let metadata = json!({"name": prepared.name, "labels": labels, "ownerReferences": [pool.controller_owner_ref(&())]});
        let object = json!({"apiVersion": "machineconfiguration.openshift.io/v1", "kind": "MachineConfig", "metadata": metadata, "spec": prepared.rendered.to_spec()});
        // It is for people to read, and may be too large for etcd. The registry has the copy that counts.
        if let Err(error) = shared.configs.create(&object).await {
            tracing::warn!(pool = name, "{}", describe(&error));
        }
    }
    if published
        .mended
        .as_ref()
        .is_none_or(|(_, at)| at.elapsed() > MEND_EVERY)
    {
        seal(shared, &name, prepared).await?;
    }
    published.is_listed = true;
    Ok(())
}

/// Keeps the pool's target signed by the current keys, and makes it again if the registry has lost it.
pub async fn mend(
    shared: &Context,
    pool: &MachineConfigPool,
    published: &mut Published,
) -> Result<()> {
    let (name, appender) = (pool.name_any(), &shared.builder.appender);
    let history = revisions::history(shared, &name);
    let Some(target) = history.target().map(|target| &target.spec.product) else {
        return Ok(());
    };
    if published
        .mended
        .as_ref()
        .is_some_and(|(image, at)| *image == target.image && at.elapsed() < MEND_EVERY)
    {
        return Ok(());
    }
    if !appender.registry.exists(&(&target.image).into()).await? {
        shared.builder.forget();
        let lost = || {
            format!(
                "the registry has lost {}, and it cannot be made again; roll back, or edit a config",
                target.image
            )
        };
        let source = appender.copy(&target.image, &(&target.image).into()).await;
        if let (Err(_), Some(lower), Some(stored)) =
            (&source, &target.lower, &target.rendered_image)
        {
            let rendered = appender.load_rendered(stored).await.with_context(lost)?;
            let assembled = appender
                .assemble(Recipe {
                    lower,
                    base: target.base.as_ref(),
                    architectures: &[],
                    rendered: &rendered,
                    pool: &name,
                    rendered_name: &target.rendered_config,
                })
                .await;
            let assembled = assembled
                .ok()
                .filter(|assembled| assembled.top.blob.digest == target.image.digest())
                .with_context(lost)?;
            appender
                .push(&assembled, &(&target.image).into())
                .await
                .with_context(lost)?;
        } else {
            source.with_context(lost)?;
        }
        published.is_listed = false;
        shared.events.warning(
            &pool.object_ref(&()),
            "ImageRestored",
            &format!(
                "the registry had lost {}, so it was pushed again",
                target.image
            ),
        );
        shared.signals.of(&name).steward.notify_one();
    }
    sign(shared, &target.image).await?;
    published.mended = Some((target.image.clone(), Instant::now()));
    Ok(())
}
