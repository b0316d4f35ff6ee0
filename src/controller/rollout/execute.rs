//! Carries out the steps of `plan::pool` that concern the pool's own objects.
//!
//! Each write goes through a cache, so the next observation sees it without waiting for the watch.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use kube::Resource;
use serde_json::json;
use tokio::time::timeout;

use super::observe::Memory;
use crate::api::describe;
use crate::api::event::Event;
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::reference::ImageRef;
use crate::api::revision::PoolRevision;
use crate::controller::context::Context;
use crate::plan::handover::{self, OverrideEdit};
use crate::plan::history::entry::{Entry, EntryFacts};
use crate::plan::history::outcome::StatusEdit;
use crate::plan::pool::facts::{ImageLookup, PoolFacts};
use crate::plan::pool::step::PoolStep;

/// A registry that is slow to say whether it has the image does not hold up nodes that have staged
/// it.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn step(
    context: &Context,
    facts: &PoolFacts,
    step: PoolStep,
    memory: &mut Memory,
) -> Result<()> {
    let caches = &context.caches;
    let pool = facts.name();

    match step {
        PoolStep::CreateSettings => {
            let mut empty = json!(LayeredPool::new(&pool, LayeredPoolSpec::default()));
            empty["spec"] = json!({});
            caches.layered.apply(&pool, &empty).await.map(drop)
        }
        PoolStep::PutSettingsBack(layered) => caches.layered.create(&layered).await.map(drop),
        PoolStep::AddRevision(entry) => add_revision(context, facts, *entry).await,
        PoolStep::UpdateSources { revision, patch } => {
            let name = PoolRevision::name_for(&pool, revision);
            caches.revisions.patch(&name, &patch).await.map(drop)
        }
        PoolStep::FailRevision(edit) => outcomes(context, facts, &[*edit]).await,
        PoolStep::EditOverride(edit) => edit_override(context, &pool, edit).await,
        PoolStep::EditPool(patch) => caches.pools.patch(&pool, &patch).await.map(drop),
        PoolStep::ClearConditions(patch) => {
            caches.pools.patch_status(&pool, &patch).await?;
            announce(
                context,
                facts,
                &Event::normal("Released", "laminate no longer manages this pool"),
            );
            Ok(())
        }
        PoolStep::LookForImage(image) => {
            memory.image_lookup = Some(look_for_image(context, facts, image).await);
            Ok(())
        }
        PoolStep::LoadContent(revision) => memory.workshop.load(context, facts, revision).await,
        PoolStep::MakeVariants(orders) => memory.workshop.make(context, facts, &orders).await,
        PoolStep::Ask(_, questions) => {
            let asked_at = Timestamp::now();
            let replies = context.prober.ask(&context.cluster, &questions).await;

            let answers = Arc::make_mut(&mut memory.answers);
            for (question, reply) in replies {
                answers.record(question, reply, asked_at);
            }
            Ok(())
        }
    }
}

pub async fn outcomes(context: &Context, facts: &PoolFacts, edits: &[StatusEdit]) -> Result<()> {
    let pool = facts.name();

    for edit in edits {
        let name = PoolRevision::name_for(&pool, edit.revision);
        context
            .caches
            .revisions
            .set_status(&name, &edit.status)
            .await?;

        if let Some(event) = edit.ending() {
            announce(context, facts, &event);
            context
                .metrics
                .rollout_ended(&pool, edit.status.outcome, edit.created_at);
        }
    }

    Ok(())
}

/// Events go on the MachineConfigPool, which is what people describe.
pub fn announce(context: &Context, facts: &PoolFacts, event: &Event) {
    context.events.send(&facts.pool().object_ref(&()), event);
}

async fn add_revision(context: &Context, facts: &PoolFacts, entry: Entry) -> Result<()> {
    let target = facts.history().target().map(|target| &target.spec.product);
    let images = super::summary::images(context, &facts.name(), target, &entry.product).await;

    let revision = entry.into_revision(&EntryFacts {
        pool: facts.pool(),
        layered: &facts.layered,
        number: facts.highest_number().saturating_add(1),
        mode: facts.mode.updater.image_mode(),
        images: images.map_err(|error| describe(&error)),
        now: Timestamp::now(),
    });
    context.caches.revisions.create(&revision).await?;

    let spec = &revision.spec;
    let message = format!(
        "revision {}: {} ({})",
        spec.revision, spec.cause, spec.summary
    );
    announce(context, facts, &Event::normal("RevisionCreated", message));
    context.metrics.revision_made(&spec.pool, spec.trigger);

    Ok(())
}

async fn edit_override(context: &Context, pool: &str, edit: OverrideEdit) -> Result<()> {
    let configs = &context.caches.configs;
    let name = handover::name(pool);

    match edit {
        OverrideEdit::Create(config) => configs.create(&config).await.map(drop),
        OverrideEdit::Patch(patch) => configs.patch(&name, &patch).await.map(drop),
        OverrideEdit::Delete => configs.delete(&name).await,
    }
}

/// Tells the image task of a loss, once.
async fn look_for_image(context: &Context, facts: &PoolFacts, image: ImageRef) -> ImageLookup {
    let exists = timeout(LOOKUP_TIMEOUT, context.registry().exists(&(&image).into())).await;
    let is_lost = matches!(exists, Ok(Ok(false)));

    if is_lost && !facts.is_lost(&image) {
        let wakeups = context.wakeups.of(&facts.name());
        wakeups.lost_image.store(true, Ordering::SeqCst);
        wakeups.image.notify_one();
    }

    ImageLookup {
        image,
        is_lost,
        at: Timestamp::now(),
    }
}
