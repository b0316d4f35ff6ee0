//! A stream's tag → the image that it means, or the name to ask a registry for.
//!
//! Users point tags at images, at other tags, and at what a tag once was, as on OpenShift.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::action::Action;
use super::facts::Streams;
use crate::api::build::Platform;
use crate::api::reference::ImageRef;
use crate::api::stream::{BUILT, LATEST, SpecTag, StatusTags, Stream};

/// Annotation on a stream, with the setting that last set its `latest`. A later `oc tag` stands.
const SET_FROM: &str = "laminate.dev/fed";
const MAX_ALIASES: usize = 8;

#[derive(Debug, PartialEq)]
pub enum TagTarget {
    Unset,
    Image(ImageRef),
    Named(NamedImage),
}

/// An image that a registry must be asked for.
#[derive(Debug, PartialEq)]
pub struct NamedImage {
    pub name: String,
    /// An answer is remembered by this, so that tagging the same name again asks afresh.
    pub key: String,
    /// What it meant last.
    pub last: Option<ImageRef>,
    /// Where the name is written, for an error.
    pub place: String,
}

pub fn resolve(
    streams: Streams<'_>,
    platform: Platform,
    stream: &str,
    tag: &str,
) -> Result<TagTarget> {
    let mut name = stream.to_owned();
    let mut tag = tag.to_owned();

    for _ in 0..MAX_ALIASES {
        let Some(stream) = streams(&name) else {
            return Ok(TagTarget::Unset);
        };
        if let Some(problem) = &stream.problem {
            bail!("{problem}");
        }

        let entry = stream.spec_tag(&tag);
        let Some((kind, from)) = entry.and_then(|entry| entry.source()) else {
            return Ok(pushed(&stream, &tag, platform));
        };
        let place = format!("ImageStream {name}: spec.tags[{tag}].from");

        match (kind, from.split_once(':')) {
            ("ImageStreamTag", Some((other_stream, other_tag))) => {
                name = other_stream.to_owned();
                tag = other_tag.to_owned();
            }
            ("ImageStreamTag", None) => tag = from.to_owned(),
            ("ImageStreamImage", _) => {
                let (source, digest) = from.split_once('@').unwrap_or((&name, from));
                let found = streams(source)
                    .and_then(|source| source.find(digest))
                    .or_else(|| stream.find(digest));

                let missing = || format!("{place}: {from} is in no stream; tag the image again");
                return found.map(TagTarget::Image).with_context(missing);
            }
            _ => {
                let key = json!(entry).to_string();
                let last = stream.newest(&tag);
                return Ok(TagTarget::Named(NamedImage {
                    name: from.to_owned(),
                    key,
                    last,
                    place,
                }));
            }
        }
    }

    bail!("ImageStream {name}: the tag {tag} leads round in a circle; point it at an image")
}

/// A tag that only the status has. In laminate's CRD that is a leftover, unless laminate put it
/// there.
fn pushed(stream: &Stream, tag: &str, platform: Platform) -> TagTarget {
    match stream.newest(tag) {
        Some(image) if platform == Platform::OpenShift || stream.is_output() => {
            TagTarget::Image(image)
        }
        _ => TagTarget::Unset,
    }
}

/// Whether the stream has taken up this value of the setting that feeds it.
pub fn has_setting(streams: Streams<'_>, stream: &str, image: Option<&str>) -> bool {
    let stream = streams(stream);

    stream
        .as_ref()
        .and_then(|stream| stream.annotation(SET_FROM))
        == image
}

pub fn follow_setting(streams: Streams<'_>, stream: &str, image: Option<&str>) -> Option<Action> {
    let is_writable = streams(stream).is_some_and(|stream| stream.problem.is_none());
    if !is_writable || has_setting(streams, stream, image) {
        return None;
    }

    Some(Action::FollowSetting {
        stream: stream.to_owned(),
        image: image.map(str::to_owned),
    })
}

/// Points `latest` at a setting's image, or removes it. It fails on any other `version` of the
/// stream, since it replaces the whole list of tags.
pub fn latest_patch(stream: &Stream, version: &str, image: Option<&str>) -> Value {
    let mut tags = stream.spec_tags.clone();
    tags.retain(|entry| entry.name != LATEST);
    tags.extend(image.map(|image| SpecTag::following(LATEST, image)));

    json!({
        "metadata": {"resourceVersion": version, "annotations": {SET_FROM: image}},
        "spec": {"tags": tags},
    })
}

/// The tags whose status is worked out from their spec.
pub fn imported(stream: &Stream) -> Vec<&str> {
    let is_ours = |tag: &str| stream.is_output() && [LATEST, BUILT].contains(&tag);
    let tags = stream.spec_tags.iter().map(|entry| entry.name.as_str());

    tags.filter(|tag| !is_ours(tag)).collect()
}

/// Brings a stream's status into line with what its [`imported`] tags were found to mean.
pub fn show_import(
    stream: &Stream,
    status: &mut StatusTags,
    found: &[(&str, Result<Option<ImageRef>, String>)],
    now: Timestamp,
) {
    if !stream.is_output() && stream.problem.is_none() {
        status.retain_tags(|tag| found.iter().any(|(found, _)| *found == tag));
    }

    for (tag, outcome) in found {
        match outcome {
            Ok(Some(image)) => status.point(tag, image, now),
            Ok(None) => {}
            Err(message) => status.show_failed_import(tag, message),
        }
    }
}

/// The image that stands in while a registry does not answer, so that an outage upstream holds up
/// no edit. A name that the registry does not know has none.
pub fn stand_in(repository: &str, last: Option<ImageRef>, is_unknown: bool) -> Option<ImageRef> {
    if is_unknown {
        return None;
    }

    last.filter(|last| last.repository() == repository)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::api::stream::tests::stream;

    fn tag(name: &str, kind: &str, from: &str) -> Value {
        json!({"name": name, "from": {"kind": kind, "name": from}})
    }

    fn latest_of(tags: Value) -> Result<TagTarget> {
        let stream = Arc::new(stream(
            json!({"metadata": {"name": "os"}, "spec": {"tags": tags}}),
        ));

        resolve(&|_| Some(Arc::clone(&stream)), Platform::Crd, "os", LATEST)
    }

    #[test]
    fn an_alias_is_followed_to_the_name_of_an_image() {
        let tags = json!([
            tag("latest", "ImageStreamTag", "os:stable"),
            tag("stable", "DockerImage", "example.com/os:1")
        ]);

        let TagTarget::Named(named) = latest_of(tags).unwrap() else {
            panic!("it is not named")
        };

        assert_eq!(named.name, "example.com/os:1");
        assert_eq!(latest_of(json!([])).unwrap(), TagTarget::Unset);
    }

    #[test]
    fn a_circle_and_an_unreadable_stream_are_errors_and_not_unset_tags() {
        let circle = json!([tag("latest", "ImageStreamTag", "latest")]);

        assert!(
            latest_of(circle)
                .unwrap_err()
                .to_string()
                .contains("circle")
        );
        assert!(
            latest_of(json!("latest"))
                .unwrap_err()
                .to_string()
                .contains("spec.tags")
        );
    }

    #[test]
    fn a_setting_replaces_latest_and_leaves_the_other_tags() {
        let stable = tag("stable", "DockerImage", "example.com/os:1");
        let latest = tag("latest", "ImageStreamTag", "stable");
        let stream = stream(json!({"metadata": {}, "spec": {"tags": [latest, stable]}}));

        let set = latest_patch(&stream, "7", Some("example.com/os:2"));
        assert_eq!(set["spec"]["tags"][0], stable);
        assert_eq!(set["spec"]["tags"][1]["from"]["name"], "example.com/os:2");
        assert_eq!(set["metadata"]["resourceVersion"], "7");

        let unset = latest_patch(&stream, "7", None);
        assert_eq!(unset["spec"]["tags"], json!([stable]));
        assert_eq!(unset["metadata"]["annotations"], json!({SET_FROM: null}));
    }

    #[test]
    fn only_an_outage_leaves_the_last_image_of_the_same_repository_standing() {
        let last = ImageRef::numbered(1);

        assert_eq!(
            stand_in(last.repository(), Some(last.clone()), false),
            Some(last.clone())
        );
        assert_eq!(stand_in(last.repository(), Some(last.clone()), true), None);
        assert_eq!(stand_in("example.com/other", Some(last), false), None);
    }
}
