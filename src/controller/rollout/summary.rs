//! Opens the two images that a new revision's summary and disruption are told from.
//!
//! They are the pool's. Where only per-node content differs, they are those of the first node that it
//! concerns.

use std::sync::Arc;

use anyhow::{Context as _, Result};

use crate::api::revision::BuiltImage;
use crate::build::revision_images::RevisionImages;
use crate::controller::context::Context;
use crate::image::Unfit;
use crate::plan::content::share::Index;
use crate::plan::diff::Snapshot;

pub async fn images(
    context: &Context,
    pool: &str,
    old: Option<&BuiltImage>,
    new: &BuiltImage,
) -> Result<(Snapshot, Snapshot)> {
    let appender = context.appender();
    let Some(old) = old else {
        return Ok((Snapshot::default(), appender.snapshot(new).await?));
    };

    if old.image == new.image && old.content_id() != new.content_id() {
        return of_first_node(context, pool, old, new).await;
    }
    tokio::try_join!(appender.snapshot(old), appender.snapshot(new))
}

async fn of_first_node(
    context: &Context,
    pool: &str,
    old: &BuiltImage,
    new: &BuiltImage,
) -> Result<(Snapshot, Snapshot)> {
    let appender = context.appender();
    let key = context.key().context("there is no cluster key")?;
    let (old, new) = tokio::try_join!(open(context, pool, old), open(context, pool, new))?;
    let indexes = [&old, &new].map(|side| Index::new(&side.content));

    for node in context.members.of(pool, &context.caches.nodes) {
        if !indexes[1].says_otherwise(&indexes[0], &node) {
            continue;
        }

        // A node whose content is at fault does not get it.
        let images = old.before_and_after(&new, appender, &indexes, &node, &key);
        let [before, after] = match images.await {
            Err(error) if error.is::<Unfit>() => continue,
            made => made?,
        };
        return Ok((before.snapshot, after.snapshot));
    }

    Ok((old.of_pool.clone(), new.of_pool.clone()))
}

async fn open(context: &Context, pool: &str, built: &BuiltImage) -> Result<RevisionImages> {
    let content = match built.content_id() {
        Some(id) => context.content(pool, id).await?,
        None => Arc::default(),
    };

    RevisionImages::with_content(context.appender(), pool, built, content).await
}
