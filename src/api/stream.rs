//! ImageStream, in the schema of `image.openshift.io/v1`: the fields that laminate uses.
//!
//! `spec.tags` says where each tag comes from, and `status.tags` what it has pointed at. Fields of
//! `spec.tags` that laminate does not know are kept, since the list is written as a whole.

use jiff::Timestamp;
use kube::api::{DynamicObject, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::names;
use super::parsed::{field_or_default, or_empty};
use super::reference::ImageRef;

pub const LATEST: &str = "latest";
pub const BUILT: &str = "built";
/// How many earlier images a tag remembers.
const TAG_HISTORY: usize = 30;

// What follows `<pool>-` in the names of a pool's streams.
pub const EXTERNAL_BASE: &str = "external-base";
pub const BASE: &str = "base";
pub const RENDERED: &str = "rendered-config";
pub const CONTENT: &str = "mco-content";
pub const CUSTOM: &str = "mco-content-custom";
pub const EXTERNAL: &str = "mco-content-external";
/// A pool has this one only once it has had per-node content.
pub const PER_NODE: &str = "mco-content-per-node";
pub const OF_A_POOL: [&str; 6] = [EXTERNAL_BASE, BASE, RENDERED, CONTENT, CUSTOM, EXTERNAL];

// The repositories, beside the streams', that all pools share. laminate can do without each.
/// A copy of each base, for the day that its own registry drops it.
pub const BASES_REPOSITORY: &str = "laminate-bases";
/// buildah's layer cache.
pub const CACHE_REPOSITORY: &str = "laminate-cache";
/// What was learnt of layers, for the next controller and for `plan`.
pub const FACTS_REPOSITORY: &str = "laminate-facts";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stream {
    pub metadata: ObjectMeta,
    pub spec_tags: Vec<SpecTag>,
    pub status_tags: StatusTags,
    /// Why `spec.tags` cannot be read. It then looks empty, and must not be taken for that.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpecTag {
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<TagSource>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TagSource {
    /// `DockerImage`, which is the default, `ImageStreamTag` or `ImageStreamImage`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StatusTags(Vec<StatusTag>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct StatusTag {
    tag: String,
    /// Newest first.
    #[serde(deserialize_with = "or_empty")]
    items: Vec<TagEvent>,
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    conditions: Vec<TagCondition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct TagEvent {
    created: Option<Timestamp>,
    docker_image_reference: String,
    image: String,
    generation: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct TagCondition {
    r#type: String,
    status: String,
    reason: String,
    message: String,
    generation: u64,
}

/// A stream's `spec` or `status`.
#[derive(Default, Deserialize)]
#[serde(default, bound = "T: Deserialize<'de> + Default")]
struct Section<T> {
    #[serde(deserialize_with = "or_empty")]
    tags: T,
}

const VARIANT_TAG: &str = "variant-";

pub fn tag_of_variant(digest: &str) -> String {
    digest.replace("sha256:", VARIANT_TAG)
}

pub fn digest_of_variant(tag: &str) -> Option<String> {
    Some(format!("sha256:{}", tag.strip_prefix(VARIANT_TAG)?))
}

pub fn is_variant(image: &ImageRef) -> bool {
    image.repository().ends_with(PER_NODE)
}

pub fn is_variant_of(pool: &str, image: &ImageRef) -> bool {
    image.repository().rsplit('/').next() == Some(&name(pool, PER_NODE))
}

pub fn name(pool: &str, suffix: &str) -> String {
    format!("{pool}-{suffix}")
}

impl From<DynamicObject> for Stream {
    fn from(object: DynamicObject) -> Self {
        let spec = field_or_default::<Section<Vec<SpecTag>>>(&object, "ImageStream", "spec");
        // A status that cannot be read is written afresh.
        let status = field_or_default::<Section<StatusTags>>(&object, "ImageStream", "status");

        Self {
            metadata: object.metadata,
            problem: spec.as_ref().err().cloned(),
            spec_tags: spec.unwrap_or_default().tags,
            status_tags: status.unwrap_or_default().tags,
        }
    }
}

impl Stream {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        names::annotation(&self.metadata, key)
    }

    /// The entry of `spec.tags` that says where a tag comes from.
    pub fn spec_tag(&self, tag: &str) -> Option<&SpecTag> {
        self.spec_tags
            .iter()
            .find(|entry| entry.name == tag && entry.source().is_some())
    }

    /// What a tag has pointed at, newest first.
    pub fn history(&self, tag: &str) -> impl Iterator<Item = ImageRef> {
        let entries = self
            .status_tags
            .0
            .iter()
            .filter(move |entry| entry.tag == tag);

        entries.flat_map(StatusTag::images)
    }

    pub fn newest(&self, tag: &str) -> Option<ImageRef> {
        self.history(tag).next()
    }

    /// An image that any tag has pointed at, by the start of its digest.
    pub fn find(&self, digest: &str) -> Option<ImageRef> {
        let mut images = self.status_tags.0.iter().flat_map(StatusTag::images);

        images.find(|image| image.digest().starts_with(digest))
    }

    /// Whether laminate sets this stream's tags, and not its users.
    pub fn is_output(&self) -> bool {
        let Some(pool) = names::label(&self.metadata, names::POOL) else {
            return false;
        };

        [BASE, RENDERED, CONTENT, CUSTOM]
            .iter()
            .any(|suffix| name(pool, suffix) == self.name())
    }
}

impl SpecTag {
    /// A tag that follows an image in a registry.
    pub fn following(tag: &str, image: &str) -> Self {
        let from = TagSource {
            kind: Some("DockerImage".to_owned()),
            name: Some(image.to_owned()),
            other: Map::new(),
        };
        let policy = ("referencePolicy".to_owned(), json!({"type": "Source"}));

        Self {
            name: tag.to_owned(),
            from: Some(from),
            other: Map::from_iter([policy]),
        }
    }

    /// The kind and the name of what it follows.
    pub fn source(&self) -> Option<(&str, &str)> {
        let from = self.from.as_ref()?;

        Some((
            from.kind.as_deref().unwrap_or_default(),
            from.name.as_deref()?,
        ))
    }
}

impl StatusTag {
    fn images(&self) -> impl Iterator<Item = ImageRef> {
        self.items
            .iter()
            .filter_map(|item| item.docker_image_reference.parse().ok())
    }
}

impl StatusTags {
    /// Points a tag at `image`, unless it does already.
    pub fn point(&mut self, tag: &str, image: &ImageRef, now: Timestamp) {
        let entry = self.entry(tag);
        entry.conditions.clear();

        let newest = entry.items.first();
        if newest.is_some_and(|item| item.docker_image_reference == image.as_str()) {
            return;
        }

        let event = TagEvent {
            created: Some(super::whole_seconds(now)),
            docker_image_reference: image.to_string(),
            image: image.digest().to_owned(),
            generation: newest.map_or(0, |item| item.generation).saturating_add(1),
        };
        entry.items.insert(0, event);
        entry.items.truncate(TAG_HISTORY);
    }

    pub fn show_failed_import(&mut self, tag: &str, message: &str) {
        self.entry(tag).conditions = vec![TagCondition {
            r#type: "ImportSuccess".to_owned(),
            status: "False".to_owned(),
            reason: "ImportFailed".to_owned(),
            message: message.to_owned(),
            generation: 0,
        }];
    }

    pub fn retain_tags(&mut self, keep: impl Fn(&str) -> bool) {
        self.0.retain(|entry| keep(&entry.tag));
    }

    /// Removes these images from every tag's history, and the tags that are left with none.
    pub fn remove_images(&mut self, images: &[&ImageRef]) {
        let is_removed = |item: &TagEvent| {
            images
                .iter()
                .any(|image| item.docker_image_reference == image.as_str())
        };

        for entry in &mut self.0 {
            entry.items.retain(|item| !is_removed(item));
        }
        self.0.retain(|entry| !entry.items.is_empty());
    }

    fn entry(&mut self, tag: &str) -> &mut StatusTag {
        let known = self.0.iter().position(|entry| entry.tag == tag);
        let index = known.unwrap_or(self.0.len());

        if known.is_none() {
            self.0.push(StatusTag {
                tag: tag.to_owned(),
                ..StatusTag::default()
            });
        }
        &mut self.0[index]
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn stream(object: Value) -> Stream {
        serde_json::from_value::<DynamicObject>(object)
            .unwrap()
            .into()
    }

    #[test]
    fn a_tag_is_written_back_with_the_fields_that_laminate_does_not_know() {
        let from = json!({"kind": "ImageStreamTag", "name": "a:b", "namespace": "other"});
        let tags = json!([{"name": "latest", "from": from, "annotations": null, "generation": 2}]);

        let read = stream(json!({"metadata": {}, "spec": {"tags": tags}}));

        assert_eq!(json!(read.spec_tags), tags);
    }

    #[test]
    fn tags_that_cannot_be_read_are_named_and_not_taken_for_none() {
        let tags = json!([{"name": "latest", "from": "an image"}]);

        let read = stream(json!({"metadata": {"name": "coreos"}, "spec": {"tags": tags}}));

        let problem = read.problem.unwrap();
        assert!(
            problem.starts_with("ImageStream coreos cannot be read: spec.tags[0].from"),
            "{problem}"
        );
    }

    #[test]
    fn pointing_a_tag_where_it_points_changes_nothing() {
        let mut tags = StatusTags::default();
        tags.point(LATEST, &ImageRef::numbered(1), Timestamp::UNIX_EPOCH);
        let before = tags.clone();

        tags.point(LATEST, &ImageRef::numbered(1), Timestamp::MAX);

        assert_eq!(tags, before);
    }
}
