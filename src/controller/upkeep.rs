//! The loop that keeps laminate's objects fit to outlive their pool, and to be backed up.
//!
//! It covers pools that are not layered too, since those keep their history. `plan::ownership` and
//! `plan::history::saved` say what to write.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use kube::api::{ObjectMeta, Patch};
use tokio::time::timeout;

use super::context::Context;
use super::errors;
use crate::api::revision::PoolRevision;
use crate::cluster::backoff::Backoff;
use crate::cluster::cache::Cache;
use crate::cluster::patch_params;
use crate::plan::history::saved::{self, SaveStep};
use crate::plan::{handover, ownership};

const FIRST_RETRY: Duration = Duration::from_millis(400);
const RESYNC: Duration = Duration::from_secs(60);

pub async fn run(context: Arc<Context>) -> Result<()> {
    let mut backoff = Backoff::new(FIRST_RETRY, RESYNC);

    loop {
        let pause = match pass(&context).await {
            Ok(()) => {
                backoff.reset();
                RESYNC
            }
            Err(error) => {
                errors::log(&errors::classify(&error));
                backoff.fail(())
            }
        };

        let _ = timeout(pause, context.wakeups.upkeep.notified()).await;
    }
}

/// Tries every object, and returns the first error.
pub async fn pass(context: &Context) -> Result<()> {
    let caches = &context.caches;
    let catalog = context.catalog();
    let mut outcomes = Vec::new();

    for layered in caches.layered.all() {
        outcomes.push(disown(&caches.layered, &layered.object.metadata).await);

        let name = handover::name(&layered.object.name_any());
        if let Some(config) = caches.configs.get(&name) {
            outcomes.push(disown(&caches.configs, &config.metadata).await);
        }
    }
    for stream in catalog.streams.all() {
        outcomes.push(disown(&catalog.streams, &stream.metadata).await);
    }
    for config in catalog.configs.all() {
        outcomes.push(disown(&catalog.configs, &config.metadata).await);
    }
    for revision in context.all_revisions() {
        outcomes.push(disown_revision(context, &revision).await);
    }

    // Listed again, since those writes have changed them.
    for revision in context.all_revisions() {
        outcomes.push(save_outcome(context, &revision).await);
    }

    outcomes.into_iter().collect()
}

async fn disown<T>(cache: &Cache<T>, metadata: &ObjectMeta) -> Result<()>
where
    T: PartialEq + Send + Sync + 'static,
{
    if let (Some(name), Some(patch)) = (&metadata.name, ownership::disown(metadata)) {
        cache.patch(name, &patch).await?;
    }
    Ok(())
}

/// Its secrets go first, as the controller may not list them and finds them only from here.
async fn disown_revision(context: &Context, revision: &PoolRevision) -> Result<()> {
    if ownership::disown(&revision.metadata).is_none() {
        return Ok(());
    }

    if let Some(name) = &revision.spec.product.secrets {
        let freed = disown_config_map(context, name).await;
        freed.with_context(|| format!("updating ConfigMap {name}"))?;
    }
    disown(&context.caches.revisions, &revision.metadata).await
}

async fn disown_config_map(context: &Context, name: &str) -> Result<()> {
    let config_maps = context.cluster.own::<ConfigMap>();
    let found = config_maps.get_metadata_opt(name).await?;

    if let Some(patch) = found.and_then(|found| ownership::disown(&found.metadata)) {
        config_maps
            .patch(name, &patch_params(), &Patch::Merge(patch))
            .await?;
    }
    Ok(())
}

async fn save_outcome(context: &Context, revision: &PoolRevision) -> Result<()> {
    let revisions = &context.caches.revisions;
    let name = revision.name_any();

    match saved::next(revision) {
        Some(SaveStep::Save(patch)) => revisions.patch(&name, &patch).await.map(drop),
        Some(SaveStep::PutBack(patch)) => revisions.patch_status(&name, &patch).await.map(drop),
        None => Ok(()),
    }
}
