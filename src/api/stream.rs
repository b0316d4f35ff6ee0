//! ImageStream, in the schema of `image.openshift.io/v1`. It is read loosely, since OpenShift sends null for empty lists.

use jiff::Timestamp;
use kube::api::DynamicObject;
use serde_json::{Value, json};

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
pub const OF_A_POOL: [&str; 6] = [EXTERNAL_BASE, BASE, RENDERED, CONTENT, CUSTOM, EXTERNAL];

#[derive(Clone, Debug, PartialEq)]
pub struct Stream(pub DynamicObject);

pub fn name(pool: &str, suffix: &str) -> String {
    format!("{pool}-{suffix}")
}

/// The items of a JSON list that may be null or absent.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The text of a JSON string that may be null or absent.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Stream {
    pub fn spec_tags(&self) -> impl Iterator<Item = &Value> {
        items(&self.0.data["spec"]["tags"])
    }

    pub fn status_tags(&self) -> impl Iterator<Item = &Value> {
        items(&self.0.data["status"]["tags"])
    }

    /// The entry of `spec.tags` that says where a tag comes from.
    pub fn spec_tag(&self, tag: &str) -> Option<&Value> {
        self.spec_tags()
            .find(|entry| entry["name"] == tag && entry["from"]["name"].is_string())
    }

    /// What a tag has pointed at, newest first.
    pub fn history(&self, tag: &str) -> impl Iterator<Item = ImageRef> {
        let entries = self
            .status_tags()
            .filter(move |entry| entry["tag"] == tag)
            .flat_map(|entry| items(&entry["items"]));
        entries.filter_map(|item| text(&item["dockerImageReference"]).parse().ok())
    }

    pub fn newest(&self, tag: &str) -> Option<ImageRef> {
        self.history(tag).next()
    }

    pub fn find(&self, digest: &str) -> Option<ImageRef> {
        let mut all = self
            .status_tags()
            .flat_map(|entry| self.history(text(&entry["tag"])));
        all.find(|image| image.digest().starts_with(digest))
    }
}

/// Points a tag in `status.tags` at `image`, unless it does already.
pub fn point(tags: &mut Vec<Value>, tag: &str, image: &ImageRef, now: Timestamp) {
    let index = tags
        .iter()
        .position(|entry| entry["tag"] == tag)
        .unwrap_or_else(|| {
            tags.push(Value::Null);
            tags.len() - 1
        });
    let mut history: Vec<Value> = items(&tags[index]["items"]).cloned().collect();
    if history
        .first()
        .is_none_or(|item| item["dockerImageReference"] != image.as_str())
    {
        let generation = history
            .first()
            .and_then(|item| item["generation"].as_u64())
            .unwrap_or(0)
            + 1;
        let created = format!("{now:.0}");
        history.insert(0, json!({"created": created, "dockerImageReference": image, "image": image.digest(), "generation": generation}));
        history.truncate(TAG_HISTORY);
    }
    tags[index] = json!({"tag": tag, "items": history});
}
