//! Deleting what retention has let go of.

use std::collections::BTreeSet;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DeleteParams;
use kube::{Resource, ResourceExt};

use super::context::Context;
use super::revisions;
use crate::api::layered_pool::LayeredPool;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::{names, stream};
use crate::cluster::unless;
use crate::plan::handover;
use crate::plan::retention::{self, Garbage};
use crate::registry::{refusal, signing, unless_absent};

#[derive(Default)]
pub struct Collector {
    has_warned: bool,
}

impl Collector {
    /// `newest` may not be in the history yet.
    pub async fn collect(
        &mut self,
        shared: &Context,
        layered: &LayeredPool,
        newest: Option<&BuiltImage>,
    ) -> Result<()> {
        let (pool, spec) = (layered.name_any(), &layered.spec);
        let history = revisions::history(shared, &pool);
        let expired = |in_use: &BTreeSet<ImageRef>| {
            retention::expired(
                &history,
                &spec.retention,
                spec.pinned_revision,
                in_use,
                Timestamp::now(),
            )
        };
        if expired(&BTreeSet::new()).is_empty() {
            return Ok(());
        }
        let in_use = in_use(shared, &pool);
        for revision in expired(&in_use) {
            let all = shared.revisions.all();
            let others = all
                .iter()
                .filter_map(|other| other.as_ref().as_ref().ok())
                .filter(|other| other.name_any() != revision.name_any());
            let kept: Vec<&BuiltImage> = others
                .map(|other| &other.spec.product)
                .chain(newest)
                .collect();
            let spared = kept
                .iter()
                .flat_map(|product| product.images())
                .chain(&in_use)
                .collect();
            self.remove(
                shared,
                layered,
                &retention::garbage(&revision.spec.product, &kept, &in_use),
                &spared,
            )
            .await?;
            // Last, so that a crash leaves the rest to be found again.
            shared.revisions.delete(&revision.name_any()).await?;
        }
        Ok(())
    }

    async fn remove(
        &mut self,
        shared: &Context,
        layered: &LayeredPool,
        garbage: &Garbage<'_>,
        spared: &BTreeSet<&ImageRef>,
    ) -> Result<()> {
        let (pool, builder) = (layered.name_any(), &shared.builder);
        let registry = &builder.appender.registry;
        let own = |image: &&&ImageRef| {
            stream::OF_A_POOL.iter().any(|suffix| {
                builder
                    .settings
                    .registry
                    .repository_of(&stream::name(&pool, suffix))
                    == image.repository()
            })
        };
        for image in garbage.images.iter().filter(own) {
            let mut doomed = manifests(shared, image).await?;
            // One architecture's image may be in several indexes.
            for other in spared
                .iter()
                .filter(|other| other.repository() == image.repository())
            {
                let listed = manifests(shared, other).await?;
                doomed.retain(|digest| !listed.contains(digest));
            }
            for digest in doomed {
                let part = ImageRef::new(image.repository(), &digest)?;
                let signature = unless_absent(registry.resolve(&signing::attachment(&part)).await)?;
                for manifest in [Some(part), signature].iter().flatten() {
                    match registry.delete(&manifest.into()).await {
                        Err(error)
                            if refusal(&error)
                                .is_some_and(|status| status < 429 || status == 501) =>
                        {
                            self.warn(shared, layered, &error)
                        }
                        other => other?,
                    }
                }
            }
            builder.forget();
        }
        for suffix in [stream::RENDERED, stream::CONTENT, stream::CUSTOM] {
            let tag = garbage
                .rendered_config
                .filter(|_| suffix == stream::RENDERED);
            builder
                .catalog
                .untag(&stream::name(&pool, suffix), tag, &garbage.images)
                .await?;
        }
        if let Some(name) = garbage.rendered_config.filter(|name| {
            shared
                .configs
                .get(name)
                .is_some_and(|config| names::is_ours(&config.metadata))
        }) {
            shared.configs.delete(name).await?;
        }
        if let Some(name) = garbage.secrets {
            unless(
                404,
                shared
                    .cluster
                    .own::<ConfigMap>()
                    .delete(name, &DeleteParams::default())
                    .await,
            )?;
        }
        Ok(())
    }

    fn warn(&mut self, shared: &Context, layered: &LayeredPool, error: &anyhow::Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            let message = format!(
                "old images stay in the registry: {}; allow deletion there, or prune it yourself",
                crate::api::describe(error)
            );
            shared
                .events
                .warning(&layered.object_ref(&()), "RegistryKeepsImages", &message);
        }
    }
}

/// The digest of the image, and then those that it lists.
async fn manifests(shared: &Context, image: &ImageRef) -> Result<Vec<String>> {
    let parts = unless_absent(shared.builder.appender.images(image).await)?
        .map(|(_, images)| images)
        .unwrap_or_default();
    let parts = parts
        .into_iter()
        .map(|(_, part)| part.manifest.blob.digest.clone());
    Ok([image.digest().to_owned()]
        .into_iter()
        .chain(parts.filter(|digest| digest != image.digest()))
        .collect())
}

/// What any node of any pool runs, has staged or would return to, and what the MCO could still boot.
fn in_use(shared: &Context, pool: &str) -> BTreeSet<ImageRef> {
    let mut images = BTreeSet::new();
    for node in shared.nodes.all() {
        let exchange = &node.annotations;
        let named = [
            &exchange.current_image,
            &exchange.desired_image,
            &exchange.stage_image,
            &exchange.staged_image,
        ];
        images.extend(
            named
                .into_iter()
                .flatten()
                .chain(exchange.report.iter().flat_map(|report| &report.holds))
                .cloned(),
        );
    }
    // A build in progress stands on these.
    let streams = [stream::CONTENT, stream::CUSTOM].map(|suffix| {
        shared
            .builder
            .catalog
            .streams
            .get(&stream::name(pool, suffix))
    });
    images.extend(
        streams
            .iter()
            .flatten()
            .filter_map(|stream| stream.newest(stream::BUILT)),
    );
    let pool = shared.pool(pool);
    let configurations = pool
        .iter()
        .flat_map(|pool| {
            [
                Some(&pool.spec.configuration),
                pool.status.as_ref().map(|status| &status.configuration),
            ]
        })
        .flatten();
    for name in configurations.map(|configuration| &configuration.name) {
        let rendered = shared.configs.get(name);
        images.extend(
            rendered
                .as_deref()
                .and_then(handover::os_image)
                .unwrap_or(name)
                .parse::<ImageRef>(),
        );
    }
    images
}
