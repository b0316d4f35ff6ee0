//! Which base a pool builds on.

use anyhow::{Context, Result};
use kube::ResourceExt;
use serde_json::json;

use super::{Builder, ImageFacts};
use crate::api::layered_pool::BaseUpdates;
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::api::stream::{self, LATEST};

/// Annotation on `<pool>-base`, with the setting that chose it. A new setting needs no approval; a moved tag does.
const CHOSEN_BY: &str = "laminate.dev/chosen-by";

pub struct Base {
    pub image: ImageRef,
    pub waiting: Option<ImageRef>,
    chosen_by: String,
}

impl Builder {
    pub(super) async fn base(&self, ask: &ImageFacts<'_>) -> Result<Option<Base>> {
        let own = self
            .catalog
            .streams
            .get(&stream::name(&ask.pool.name_any(), stream::BASE));
        let in_use = own
            .as_ref()
            .and_then(|own| own.newest(LATEST))
            .or(ask.previous_base.cloned());
        let Some((chosen_by, newest)) = self.newest_base(ask, &in_use).await? else {
            return Ok(None);
        };
        let was_chosen_by = own
            .as_ref()
            .and_then(|own| own.0.annotations().get(CHOSEN_BY));
        let is_held = ask.layered.spec.base_updates == BaseUpdates::Manual
            && was_chosen_by.is_none_or(|before| *before == chosen_by)
            && ask
                .layered
                .annotations()
                .get(names::APPROVED_BASE)
                .is_none_or(|approved| approved != newest.digest());
        Ok(Some(
            match in_use.filter(|in_use| is_held && in_use.digest() != newest.digest()) {
                Some(image) => Base {
                    image,
                    waiting: Some(newest),
                    chosen_by,
                },
                None => Base {
                    image: newest,
                    waiting: None,
                    chosen_by,
                },
            },
        ))
    }

    pub(super) async fn pin_base(&self, pool: &str, base: &Base) -> Result<()> {
        let name = stream::name(pool, stream::BASE);
        self.catalog.tag(&name, &[(LATEST, &base.image)]).await?;
        if self
            .catalog
            .streams
            .get(&name)
            .is_some_and(|own| own.0.annotations().get(CHOSEN_BY) != Some(&base.chosen_by))
        {
            self.catalog
                .streams
                .patch(
                    &name,
                    &json!({"metadata": {"annotations": {CHOSEN_BY: base.chosen_by}}}),
                )
                .await?;
        }
        Ok(())
    }

    /// The pool's own base, else a MachineConfig's, else the release's, else the cluster's.
    async fn newest_base(
        &self,
        ask: &ImageFacts<'_>,
        in_use: &Option<ImageRef>,
    ) -> Result<Option<(String, ImageRef)>> {
        let pool = ask.pool.name_any();
        let (external, setting) = (
            stream::name(&pool, stream::EXTERNAL_BASE),
            ask.layered.spec.base_image.as_deref(),
        );
        let named = async |what: &str, image: &str| {
            let found = self
                .look_up(image, image, in_use.clone())
                .await
                .with_context(|| what.to_owned())?;
            anyhow::Ok(Some((image.to_owned(), found)))
        };
        // A preview writes nothing, so there the stream may not have been fed yet.
        match (setting, self.is_fed(&external, setting)) {
            (Some(image), false) => {
                return named(&format!("LayeredPool {pool}: spec.baseImage"), image).await;
            }
            (None, false) => {}
            (_, true) => {
                if let Some(image) = self.follow(&external, LATEST).await? {
                    return Ok(Some((setting.unwrap_or(&external).to_owned(), image)));
                }
            }
        }
        if let Some(image) = &ask.rendered.os_image_url {
            return named("a MachineConfig's spec.osImageURL", image).await;
        } else if let Some(image) = ask.release_base {
            return Ok(named("the release's base", image)
                .await?
                .map(|(_, image)| ("release".to_owned(), image)));
        }
        let default = match self
            .settings
            .base
            .as_deref()
            .filter(|base| !self.is_fed(names::DEFAULT_BASE_STREAM, Some(base)))
        {
            Some(image) => named("the setting base", image)
                .await?
                .map(|(_, image)| image),
            None => self.follow(names::DEFAULT_BASE_STREAM, LATEST).await?,
        };
        Ok(default.map(|image| (names::DEFAULT_BASE_STREAM.to_owned(), image)))
    }
}
