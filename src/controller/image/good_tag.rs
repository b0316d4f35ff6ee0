//! Keeps the registry's tag `good` on the image that new machines start from.
//!
//! `plan::history::good` says which that is. The tag is in the stream that the pool follows. It also
//! stays current in those that the pool has left, since people's first-boot configs name them.

use std::time::Duration;

use anyhow::{Context as _, Result};

use super::{publish, restore};
use crate::api::describe;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::api::stream::{self, CONTENT, CUSTOM, EXTERNAL};
use crate::controller::context::Context;
use crate::controller::errors::classify;
use crate::plan::history::History;
use crate::plan::publish::GOOD;
use crate::registry::may_be_immutable;

/// How soon a tag that someone has moved or deleted is put back.
const CHECK_EVERY: Duration = Duration::from_secs(50);
/// Those that a pool may follow.
const STREAMS: [&str; 3] = [CONTENT, CUSTOM, EXTERNAL];

#[derive(Default)]
pub struct GoodTag {
    /// The image and the followed stream that were last looked after, and when.
    checked: Option<((ImageRef, &'static str), Duration)>,
    /// No node needs the tag, so a failure holds nothing up.
    pub warning: Option<String>,
}

impl GoodTag {
    /// `now` is on a clock that only goes forward.
    pub async fn keep(&mut self, context: &Context, pool: &str, history: &History, now: Duration) {
        let Some((good, followed)) = history.for_new_machines().zip(history.followed_stream())
        else {
            return;
        };

        let wanted = (good.image().clone(), followed);
        let is_fresh =
            |(checked, at): &(_, Duration)| *checked == wanted && now < *at + CHECK_EVERY;
        if self.checked.as_ref().is_some_and(is_fresh) {
            return;
        }

        let tagged = tag_streams(context, pool, history, &good.spec.product).await;
        if let Err(error) = &tagged
            && classify(error).kind.is_passing()
        {
            return;
        }

        // The next pass puts it in the status.
        let warning = tagged.err().as_ref().map(warning_of);
        if warning.is_some() != self.warning.is_some() {
            context.wakeups.of(pool).image.notify_one();
        }

        self.warning = warning;
        self.checked = Some((wanted, now));
    }
}

/// The copies of an image that the tag has left in the pool's other streams.
pub async fn copies_of(context: &Context, pool: &str, image: &ImageRef) -> Result<Vec<ImageRef>> {
    let mut copies = Vec::new();

    for suffix in STREAMS {
        let stream = stream::name(pool, suffix);
        let repository = context.builder.workspace.repository(&stream)?;
        let copy = repository.pinned(image.digest())?;

        if copy != *image && is_there(context, &Name::from(&copy)).await {
            copies.push(copy);
        }
    }
    Ok(copies)
}

/// Some registries refuse to speak of a repository that was never made.
async fn is_there(context: &Context, name: &Name) -> bool {
    context.registry().exists(name).await.unwrap_or(false)
}

async fn tag_streams(
    context: &Context,
    pool: &str,
    history: &History,
    good: &BuiltImage,
) -> Result<()> {
    // `restore` looks after the target alone, and this image may be an earlier one.
    if !context.registry().exists(&Name::from(&good.image)).await? {
        restore::put_together(context, pool, good)
            .await
            .with_context(|| format!("the registry has lost {}", good.image))?;
    }

    let mut outcome = Ok(());
    for suffix in STREAMS {
        let stream = stream::name(pool, suffix);
        let tag = context.builder.workspace.repository(&stream)?.at(GOOD);

        if history.has_followed(suffix) || is_there(context, &tag).await {
            let moved = move_tag(context, &tag, &good.image).await;
            outcome = outcome.and(moved.with_context(|| format!("setting {tag}")));
        }
    }
    outcome
}

/// The signature comes first, since a machine checks it as soon as it has found the tag.
async fn move_tag(context: &Context, tag: &Name, image: &ImageRef) -> Result<()> {
    let beside_tag = tag.pinned(image.digest())?;
    let name = Name::from(&beside_tag);

    if beside_tag != *image && !context.registry().exists(&name).await? {
        context.appender().copy(image, &name).await?;
    }

    publish::sign(context, &beside_tag).await?;
    publish::set_tag(context, &beside_tag, GOOD).await
}

fn warning_of(error: &anyhow::Error) -> String {
    let cure = if may_be_immutable(error) {
        "; exempt that tag from immutability"
    } else {
        ""
    };

    format!(
        "the tag {GOOD}, which only new machines need, is not current: {}{cure}",
        describe(error)
    )
}
