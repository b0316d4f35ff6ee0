//! Asking registries what the tags that users set mean now.
//!
//! `plan::build::tags` says what to ask. Each name is asked at most once in the polling interval.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use jiff::Timestamp;

use super::Builder;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::stream::Stream;
use crate::api::{describe, lock, names};
use crate::plan::build::objects;
use crate::plan::build::tags::{self, NamedImage, TagTarget};
use crate::registry::refusal;

const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// An answer that nothing has asked for in this long is dropped.
const UNUSED: Duration = Duration::from_secs(3600);

/// By [`NamedImage::key`].
pub type Lookups = Mutex<HashMap<String, Lookup>>;

#[derive(Clone)]
pub struct Lookup {
    answer: Result<ImageRef, String>,
    good_until: Instant,
}

impl Builder {
    /// Keeps the default base's stream, and does for the CRD what OpenShift's importer does there.
    pub async fn import(&self) -> Result<()> {
        self.execute_all(self.with_objects(objects::of_cluster))
            .await?;
        self.follow_setting(
            names::DEFAULT_BASE_STREAM,
            self.workspace.settings.base.as_deref(),
        )
        .await?;

        if self.backend.needs_import() {
            for stream in self.workspace.catalog.streams.all() {
                self.import_stream(&stream).await?;
            }
        }
        Ok(())
    }

    /// `None` if the tag is not set.
    pub(super) async fn follow(&self, stream: &str, tag: &str) -> Result<Option<ImageRef>> {
        let platform = self.workspace.catalog.kinds.platform;
        let target = tags::resolve(&|name| self.stream(name), platform, stream, tag)?;

        match target {
            TagTarget::Unset => Ok(None),
            TagTarget::Image(image) => Ok(Some(image)),
            TagTarget::Named(named) => self.look_up(&named).await.map(Some),
        }
    }

    pub(super) async fn look_up(&self, named: &NamedImage) -> Result<ImageRef> {
        let place = || named.place.clone();
        let name: Name = named.name.parse().with_context(place)?;

        let known = lock(&self.lookups).get(&named.key).cloned();
        let lookup = match known {
            Some(known) if Instant::now() < known.good_until => known,
            _ => {
                let last = known
                    .and_then(|known| known.answer.ok())
                    .or(named.last.clone());
                let lookup = self.ask(&name, last).await;

                let mut lookups = lock(&self.lookups);
                lookups.retain(|_, other| other.good_until.elapsed() < UNUSED);
                lookups.insert(named.key.clone(), lookup.clone());
                lookup
            }
        };

        lookup
            .answer
            .map_err(|message| anyhow!(message))
            .with_context(place)
    }

    async fn ask(&self, name: &Name, last: Option<ImageRef>) -> Lookup {
        let answer = self
            .workspace
            .appender
            .registry
            .resolve(name)
            .await
            .or_else(|error| {
                tracing::warn!("looking up {name}: {}", describe(&error));

                let is_unknown = refusal(&error) == Some(404);
                tags::stand_in(&name.repository(), last, is_unknown).ok_or(describe(&error))
            });

        let interval = self.workspace.settings.builds.base_poll_interval.duration();
        let life = if answer.is_ok() {
            interval
        } else {
            AFTER_FAILURE
        };

        Lookup {
            answer,
            good_until: Instant::now() + life,
        }
    }

    async fn import_stream(&self, stream: &Stream) -> Result<()> {
        let mut found = Vec::new();
        for tag in tags::imported(stream) {
            let image = self.follow(stream.name(), tag).await;
            found.push((tag, image.map_err(|error| describe(&error))));
        }

        let edit = |status: &mut _| tags::show_import(stream, status, &found, Timestamp::now());
        self.workspace
            .catalog
            .edit_status(stream.name(), edit)
            .await
    }
}
