//! Which base a pool builds on.
//!
//! [`sources`] lists where it may come from. The builder asks each in turn, and [`choose`] then
//! says whether the pool takes the answer now, or waits for `laminate approve`.

use kube::ResourceExt;
use serde_json::json;

use super::action::Action;
use super::facts::{ImageFacts, Streams};
use super::tags::{self, NamedImage};
use crate::api::layered_pool::BaseUpdates;
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::api::stream::{self, LATEST};

/// Annotation on `<pool>-base`, with the setting that chose it. A new setting needs no approval; a
/// moved tag does.
pub const CHOSEN_BY: &str = "laminate.dev/chosen-by";

#[derive(Debug, PartialEq)]
pub struct BaseSource {
    pub chosen_by: String,
    pub origin: Origin,
}

#[derive(Debug, PartialEq)]
pub enum Origin {
    /// The `latest` of this stream, if that is set.
    Stream(String),
    Named(NamedImage),
}

#[derive(Debug, PartialEq)]
pub struct Base {
    pub image: ImageRef,
    pub waiting: Option<ImageRef>,
    /// `None` while it is not known what chose `image`.
    chosen_by: Option<String>,
}

/// The pool's own base, else a MachineConfig's, else the release's, else the cluster's.
pub fn sources(
    facts: &ImageFacts<'_>,
    streams: Streams<'_>,
    default_base: Option<&str>,
) -> Vec<BaseSource> {
    let pool = facts.name();
    let named = |image: &str, place: &str| {
        Origin::Named(NamedImage {
            name: image.to_owned(),
            key: image.to_owned(),
            last: in_use(facts, streams),
            place: place.to_owned(),
        })
    };

    // A preview writes nothing, so there a stream may not have taken up its setting.
    let of_setting = |stream: &str, setting: Option<&str>, place: &str| {
        if tags::has_setting(streams, stream, setting) {
            return Some(Origin::Stream(stream.to_owned()));
        }
        setting.map(|image| named(image, place))
    };

    let external = stream::name(&pool, stream::EXTERNAL_BASE);
    let setting = facts.layered.spec.base_image.as_deref();
    let own = of_setting(
        &external,
        setting,
        &format!("LayeredPool {pool}: spec.baseImage"),
    );

    let os_image = facts.rendered.os_image_url.as_deref();
    let of_config = os_image.map(|image| named(image, "a MachineConfig's spec.osImageURL"));
    let of_release = facts
        .release_base
        .map(|image| named(image, "the release's base"));

    let default = names::DEFAULT_BASE_STREAM;
    let of_cluster = of_setting(default, default_base, "the setting base")
        .unwrap_or(Origin::Stream(default.to_owned()));

    let all = [
        (setting.unwrap_or(&external), own),
        (os_image.unwrap_or_default(), of_config),
        ("release", of_release),
        (default, Some(of_cluster)),
    ];
    let source = |(chosen_by, origin): (&str, Option<Origin>)| {
        Some(BaseSource {
            chosen_by: chosen_by.to_owned(),
            origin: origin?,
        })
    };

    all.into_iter().filter_map(source).collect()
}

pub fn choose(
    facts: &ImageFacts<'_>,
    streams: Streams<'_>,
    chosen_by: String,
    newest: ImageRef,
) -> Base {
    let own = streams(&stream::name(&facts.name(), stream::BASE));
    let was_chosen_by = own.as_ref().and_then(|own| own.annotation(CHOSEN_BY));
    let approved = facts.layered.annotations().get(names::APPROVED_BASE);

    // Without the record, the stream that the base came from may have been deleted too.
    let is_manual = facts.layered.spec.base_updates == BaseUpdates::Manual;
    let needs_approval = was_chosen_by.is_none_or(|before| is_manual && before == chosen_by)
        && approved.is_none_or(|approved| approved != newest.digest());

    match in_use(facts, streams) {
        Some(image) if needs_approval && image.digest() != newest.digest() => Base {
            image,
            waiting: Some(newest),
            chosen_by: was_chosen_by.map(str::to_owned),
        },
        _ => Base {
            image: newest,
            waiting: None,
            chosen_by: Some(chosen_by),
        },
    }
}

/// Records the choice in `<pool>-base`.
pub fn pin(pool: &str, streams: Streams<'_>, base: &Base) -> Vec<Action> {
    let name = stream::name(pool, stream::BASE);
    let mut actions = vec![Action::Tag {
        stream: name.clone(),
        tag: LATEST,
        image: base.image.clone(),
    }];

    if streams(&name).is_some_and(|own| own.annotation(CHOSEN_BY) != base.chosen_by.as_deref()) {
        let patch = json!({"metadata": {"annotations": {CHOSEN_BY: base.chosen_by}}});
        actions.push(Action::PatchStream(name, patch));
    }

    actions
}

fn in_use(facts: &ImageFacts<'_>, streams: Streams<'_>) -> Option<ImageRef> {
    let own = streams(&stream::name(&facts.name(), stream::BASE));
    let pinned = own.and_then(|own| own.newest(LATEST));

    pinned.or_else(|| facts.previous?.base.clone())
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::plan::build::stages::tests::Inputs;
    use crate::plan::history::tests::product;

    #[test]
    fn the_pools_own_base_comes_first_and_the_clusters_last() {
        let mut inputs = Inputs::default();
        inputs.layered.spec.base_image = Some("own".into());
        inputs.rendered.os_image_url = Some("of-config".into());
        let facts = ImageFacts {
            release_base: Some("of-release"),
            ..inputs.facts()
        };

        let sources = sources(&facts, &|_| None, Some("default"));

        let names: Vec<&str> = sources
            .iter()
            .map(|source| source.chosen_by.as_str())
            .collect();
        assert_eq!(names, ["own", "of-config", "release", "coreos"]);
    }

    #[test]
    fn deleted_streams_do_not_change_the_base() {
        let (inputs, previous) = (Inputs::default(), product(1));
        let facts = ImageFacts {
            previous: Some(&previous),
            ..inputs.facts()
        };

        let base = choose(&facts, &|_| None, "coreos".into(), ImageRef::numbered(7));

        assert_eq!(Some(base.image), previous.base);
        assert_eq!(base.waiting, Some(ImageRef::numbered(7)));
        assert_eq!(base.chosen_by, None);
    }

    #[test]
    fn a_moved_base_waits_only_under_manual_updates_and_until_it_is_approved() {
        let moved = ImageRef::numbered(7);
        let previous = product(1);
        let own = json!({"metadata": {"annotations": {CHOSEN_BY: "coreos"}}});
        let own = Arc::new(stream::tests::stream(own));
        let waits = |inputs: &Inputs| {
            let facts = ImageFacts {
                previous: Some(&previous),
                ..inputs.facts()
            };
            choose(
                &facts,
                &|_| Some(Arc::clone(&own)),
                "coreos".into(),
                moved.clone(),
            )
            .waiting
            .is_some()
        };

        let mut inputs = Inputs::default();
        assert!(!waits(&inputs));

        inputs.layered.spec.base_updates = BaseUpdates::Manual;
        assert!(waits(&inputs));

        inputs
            .layered
            .annotations_mut()
            .insert(names::APPROVED_BASE.into(), moved.digest().into());
        assert!(!waits(&inputs));
    }
}
