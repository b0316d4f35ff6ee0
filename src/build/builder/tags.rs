//! Following the tags that users set, to the digests that they mean now.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::Builder;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::stream::{self, LATEST, text};
use crate::api::{describe, lock, names};

/// Annotation on a stream, with the setting that last fed its `latest`. A user's later `oc tag` stands.
const FED: &str = "laminate.dev/fed";
const MAX_ALIASES: usize = 8;
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// By what was asked: when to ask again, and the last answer.
pub type Lookups = Mutex<HashMap<String, (Instant, Result<ImageRef, String>)>>;

impl Builder {
    /// `None` if the tag is not set.
    pub(super) async fn follow(&self, name: &str, tag: &str) -> Result<Option<ImageRef>> {
        let (mut name, mut tag) = (name.to_owned(), tag.to_owned());
        for _ in 0..MAX_ALIASES {
            let Some(stream) = self.catalog.streams.get(&name) else {
                return Ok(None);
            };
            let Some(entry) = stream.spec_tag(&tag) else {
                return Ok(stream
                    .newest(&tag)
                    .filter(|_| self.catalog.kinds.is_native || is_output(&stream)));
            };
            let (from, place) = (
                text(&entry["from"]["name"]),
                format!("ImageStream {name}: spec.tags[{tag}].from"),
            );
            match text(&entry["from"]["kind"]) {
                "ImageStreamTag" => {
                    (name, tag) = from
                        .split_once(':')
                        .map_or((name, from.to_owned()), |(name, tag)| {
                            (name.to_owned(), tag.to_owned())
                        })
                }
                "ImageStreamImage" => {
                    let (source, digest) = from.split_once('@').unwrap_or((&name, from));
                    let found = self
                        .catalog
                        .streams
                        .get(source)
                        .and_then(|source| source.find(digest))
                        .or_else(|| stream.find(digest));
                    return found
                        .with_context(|| {
                            format!("{place}: {from} is in no stream; tag the image again")
                        })
                        .map(Some);
                }
                _ => {
                    return self
                        .look_up(from, &entry.to_string(), stream.newest(&tag))
                        .await
                        .context(place)
                        .map(Some);
                }
            }
        }
        bail!("ImageStream {name}: the tag {tag} leads round in a circle; point it at an image")
    }

    /// Asks the registry at most once in the polling interval. While it does not answer, the last
    /// known image of that repository stands, so that an outage upstream holds up no edit.
    pub(super) async fn look_up(
        &self,
        image: &str,
        key: &str,
        last: Option<ImageRef>,
    ) -> Result<ImageRef> {
        let name: Name = image.parse()?;
        let known = lock(&self.lookups).get(key).cloned();
        if let Some((_, answer)) = known.clone().filter(|(until, _)| Instant::now() < *until) {
            return answer.map_err(|message| anyhow!(message));
        }
        let last = known
            .and_then(|(_, answer)| answer.ok())
            .or(last.filter(|last| last.repository() == name.repository()));
        let (answer, wait) = match (self.appender.registry.resolve(&name).await, last) {
            (Ok(image), _) => (
                Ok(image),
                self.settings.builds.base_poll_interval.duration(),
            ),
            (Err(error), Some(last)) if crate::registry::refusal(&error) != Some(404) => {
                tracing::warn!("looking up {name}: {}", describe(&error));
                (Ok(last), self.settings.builds.base_poll_interval.duration())
            }
            (Err(error), _) => (Err(describe(&error)), AFTER_FAILURE),
        };
        let mut lookups = lock(&self.lookups);
        lookups.retain(|_, (until, _)| until.elapsed() < Duration::from_secs(3600));
        lookups.insert(key.to_owned(), (Instant::now() + wait, answer.clone()));
        answer.map_err(|message| anyhow!(message))
    }

    /// Points a stream's `latest` at a setting's image when that setting changes.
    pub(super) async fn feed(&self, name: &str, image: Option<&str>) -> Result<()> {
        let Some((version, stream)) = self
            .catalog
            .streams
            .versioned(name)
            .filter(|_| !self.is_fed(name, image))
        else {
            return Ok(());
        };
        let mut tags: Vec<Value> = stream
            .spec_tags()
            .filter(|entry| entry["name"] != LATEST)
            .cloned()
            .collect();
        tags.extend(image.map(|image| json!({"name": LATEST, "from": {"kind": "DockerImage", "name": image}, "referencePolicy": {"type": "Source"}})));
        let patch = json!({"metadata": {"resourceVersion": version, "annotations": {FED: image}}, "spec": {"tags": tags}});
        self.catalog.streams.patch(name, &patch).await?;
        if image.is_none() {
            self.catalog.untag(name, Some(LATEST), &[]).await
        } else {
            Ok(())
        }
    }

    pub(super) fn is_fed(&self, name: &str, image: Option<&str>) -> bool {
        self.catalog
            .streams
            .get(name)
            .and_then(|stream| stream.0.annotations().get(FED).cloned())
            .as_deref()
            == image
    }

    /// Keeps the default base's stream, and does for the CRD what OpenShift's importer does for its own kind.
    pub async fn import(&self) -> Result<()> {
        self.ensure_stream(names::DEFAULT_BASE_STREAM, None).await?;
        self.feed(names::DEFAULT_BASE_STREAM, self.settings.base.as_deref())
            .await?;
        for stream in self
            .catalog
            .streams
            .all()
            .iter()
            .filter(|_| !self.catalog.kinds.is_native)
        {
            let name = stream.0.name_any();
            let mut found = Vec::new();
            for tag in stream
                .spec_tags()
                .map(|entry| text(&entry["name"]))
                .filter(|tag| !is_output(stream) || ![LATEST, stream::BUILT].contains(tag))
            {
                found.push((tag, self.follow(&name, tag).await));
            }
            let edit = |tags: &mut Vec<Value>| {
                tags.retain(|entry| {
                    is_output(stream) || found.iter().any(|(tag, _)| entry["tag"] == *tag)
                });
                found
                    .iter()
                    .for_each(|(tag, outcome)| show(tags, tag, outcome));
            };
            self.catalog.edit_status(&name, edit).await?;
        }
        Ok(())
    }
}

fn show(tags: &mut Vec<Value>, tag: &str, outcome: &Result<Option<ImageRef>>) {
    match outcome {
        Ok(Some(image)) => stream::point(tags, tag, image, Timestamp::now()),
        Ok(None) => {}
        Err(error) => {
            let conditions = json!([{"type": "ImportSuccess", "status": "False", "reason": "ImportFailed", "message": describe(error), "generation": 0}]);
            match tags.iter_mut().find(|entry| entry["tag"] == tag) {
                Some(entry) => entry["conditions"] = conditions,
                None => tags.push(json!({"tag": tag, "items": [], "conditions": conditions})),
            }
        }
    }
}

/// Whether laminate sets this stream's tags, and not its users.
fn is_output(stream: &stream::Stream) -> bool {
    let pool = stream.0.labels().get(names::POOL);
    pool.is_some_and(|pool| {
        [
            stream::BASE,
            stream::RENDERED,
            stream::CONTENT,
            stream::CUSTOM,
        ]
        .iter()
        .any(|suffix| stream::name(pool, suffix) == stream.0.name_any())
    })
}
