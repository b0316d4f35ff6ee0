//! Deleting what retention has let go of.
//!
//! `plan::retention` says which revisions those are, and `plan::collection` which images. A
//! revision's own object goes last, so that a crash leaves the rest to be found again.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::DeleteParams;
use kube::{Resource, ResourceExt};

use super::good_tag;
use super::variants::Sweeper;
use crate::api::event::Event;
use crate::api::layered_pool::LayeredPool;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::api::{describe, names, stream};
use crate::cluster::unless;
use crate::controller::context::Context;
use crate::plan::collection::{self, CollectionFacts, Deletion};
use crate::plan::handover;
use crate::plan::history::History;
use crate::plan::retention::{self, Garbage};
use crate::plan::rollout::node::NodeView;
use crate::registry::{refusal, sbom, signing, unless_absent};

#[derive(Default)]
pub struct Collector {
    has_warned: bool,
    sweeper: Sweeper,
}

impl Collector {
    /// `newest` may not be in the history yet. Returns whether garbage is left for the next pass.
    pub async fn collect(
        &mut self,
        context: &Context,
        layered: &LayeredPool,
        history: &History,
        newest: Option<&BuiltImage>,
    ) -> Result<bool> {
        let pool = layered.name_any();
        let swept = self.sweeper.sweep(context, &pool, history).await;
        let has_more = matches!(swept, Ok(true));
        self.tolerate_refusal(context, layered, swept.map(drop))?;

        let spec = &layered.spec;
        let expired = |in_use: &BTreeSet<ImageRef>, members: &[Arc<NodeView>]| {
            retention::expired(
                history,
                &spec.retention,
                spec.pinned_revision,
                in_use,
                members,
                Timestamp::now(),
            )
        };

        // Finding out what is in use means a look at every node of the cluster.
        if expired(&BTreeSet::new(), &[]).is_empty() {
            return Ok(has_more);
        }

        let in_use = in_use(context, &pool);
        let members = context.members.of(&pool, &context.caches.nodes);

        for revision in expired(&in_use, &members) {
            self.remove(context, layered, revision, newest, &in_use)
                .await?;
        }
        Ok(has_more)
    }

    async fn remove(
        &mut self,
        context: &Context,
        layered: &LayeredPool,
        revision: &PoolRevision,
        newest: Option<&BuiltImage>,
        in_use: &BTreeSet<ImageRef>,
    ) -> Result<()> {
        let pool = layered.name_any();

        let revisions = context.all_revisions();
        let facts = CollectionFacts {
            pool: &pool,
            registry: &context.settings().registry,
            revisions: &revisions,
            newest,
            in_use,
        };
        let removal = collection::removal(revision, &facts);

        let mut copies = Vec::new();
        let mut deletions = removal.deletions.iter();
        if let Some(own) = deletions.find(|deletion| deletion.image == *revision.image()) {
            for image in good_tag::copies_of(context, &pool, &own.image).await? {
                let neighbours = own.neighbours.clone();
                copies.push(Deletion { image, neighbours });
            }
        }

        for deletion in copies.iter().chain(&removal.deletions) {
            let deleted = delete_image(context, deletion).await;
            self.tolerate_refusal(context, layered, deleted)?;
            context.builder.forget();
        }

        if let Some(id) = removal.garbage.node_content {
            let deleted = delete_content(context, &pool, id).await;
            self.tolerate_refusal(context, layered, deleted)?;
        }

        delete_objects(context, &pool, &removal.garbage).await?;
        context.caches.revisions.delete(&revision.name_any()).await
    }

    /// Many registries allow no deletion. That is said once.
    fn tolerate_refusal(
        &mut self,
        context: &Context,
        layered: &LayeredPool,
        deleted: Result<()>,
    ) -> Result<()> {
        let error = match deleted {
            Err(error) if refusal(&error).is_some_and(collection::forbids_deletion) => error,
            other => return other,
        };

        if !self.has_warned {
            let message = format!(
                "old images stay in the registry: {}; allow deletion there, or prune it yourself",
                describe(&error)
            );
            context.events.send(
                &layered.object_ref(&()),
                &Event::warning("RegistryKeepsImages", message),
            );
            self.has_warned = true;
        }
        Ok(())
    }
}

/// With its signatures and SBOM, and each architecture's image that no neighbour lists too. A variant
/// has no SBOM.
pub(super) async fn delete_image(context: &Context, deletion: &Deletion) -> Result<()> {
    let registry = context.registry();
    let image = &deletion.image;

    let mut doomed = manifests(context, image).await?;
    for other in &deletion.neighbours {
        let listed = manifests(context, other).await?;
        doomed.retain(|digest| !listed.contains(digest));
    }

    for digest in doomed {
        let part = ImageRef::new(image.repository(), &digest)?;
        if !stream::is_variant(image) {
            sbom::remove(registry, &part).await?;
        }

        let signature = unless_absent(registry.resolve(&signing::attachment(&part)).await)?;

        for manifest in [part].iter().chain(&signature) {
            registry.delete(&manifest.into()).await?;
        }
    }
    Ok(())
}

async fn delete_content(context: &Context, pool: &str, id: &str) -> Result<()> {
    let registry = context.registry();
    let tag = context.builder.workspace.content_tag(pool, id)?;

    if let Some(stored) = unless_absent(registry.resolve(&tag).await)? {
        registry.delete(&(&stored).into()).await?;
        context.builder.forget();
    }
    Ok(())
}

/// The digest of the image, and then those that it lists.
async fn manifests(context: &Context, image: &ImageRef) -> Result<Vec<String>> {
    let (_, parts) = unless_absent(context.appender().images(image).await)?.unwrap_or_default();

    let mut digests = vec![image.digest().to_owned()];
    digests.extend(
        parts
            .iter()
            .map(|(_, part)| part.manifest.blob.digest.clone()),
    );
    digests.dedup();

    Ok(digests)
}

async fn delete_objects(context: &Context, pool: &str, garbage: &Garbage<'_>) -> Result<()> {
    for (suffix, tag) in [
        (stream::RENDERED, garbage.rendered_config),
        (stream::CONTENT, None),
        (stream::CUSTOM, None),
    ] {
        let stream = stream::name(pool, suffix);
        context
            .builder
            .backend
            .untag(context.catalog(), &stream, tag, &garbage.images)
            .await?;
    }

    let configs = &context.caches.configs;
    if let Some(name) = garbage.rendered_config
        && configs
            .get(name)
            .is_some_and(|config| names::is_ours(&config.metadata))
    {
        configs.delete(name).await?;
    }

    if let Some(name) = garbage.secrets {
        unless(
            404,
            context
                .cluster
                .own::<ConfigMap>()
                .delete(name, &DeleteParams::default())
                .await,
        )?;
    }
    Ok(())
}

/// What any node of any pool runs, has staged or would return to, and what the MCO could still
/// boot.
fn in_use(context: &Context, pool: &str) -> BTreeSet<ImageRef> {
    let caches = &context.caches;
    let mut images = BTreeSet::new();

    for node in caches.nodes.all() {
        images.extend(node.annotations.images().cloned());
    }

    // A build in progress stands on these.
    for suffix in [stream::CONTENT, stream::CUSTOM] {
        let stream = context.catalog().streams.get(&stream::name(pool, suffix));
        images.extend(stream.and_then(|stream| stream.newest(stream::BUILT)));
    }

    if let Some(pool) = caches.pools.get(pool) {
        let current = pool
            .object
            .status
            .iter()
            .map(|status| &status.configuration);

        for configuration in current.chain([&pool.object.spec.configuration]) {
            let rendered = caches.configs.get(&configuration.name);
            let image = rendered
                .as_deref()
                .and_then(handover::os_image)
                .unwrap_or(&configuration.name);
            images.extend(image.parse::<ImageRef>());
        }
    }

    images
}
