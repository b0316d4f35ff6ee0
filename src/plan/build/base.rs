//! Which base a pool builds on.
//!
//! [`sources`] lists where it may come from. The builder asks each in turn, and [`choose`] then
//! says whether the pool takes the answer now, or waits for `laminate approve`.

use std::sync::Arc;

use kube::ResourceExt;
use serde_json::json;

use super::action::Action;
use super::facts::{ImageFacts, Streams};
use super::tags::{self, NamedImage};
use crate::api::layered_pool::BaseUpdates;
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::api::sha256_hex;
use crate::api::stream::{self, LATEST, Stream};
use crate::plan::release::{DEFAULT_STREAM, McoBase};

/// Annotation on `<pool>-base`, with the setting that chose it. A new setting needs no approval; a
/// moved tag does.
pub const CHOSEN_BY: &str = "laminate.dev/chosen-by";
/// Annotation on the same stream, with the [`verification`] of its image.
const VERIFIED: &str = "laminate.dev/verified.v1";
const FIRST_RELEASES_CHOICE: &str = "release";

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
    /// Why the pool does not take a newer one.
    pub fault: Option<String>,
    /// `None` while it is not known what chose `image`.
    chosen_by: Option<String>,
}

/// What `spec.baseVerification` makes of an image.
#[derive(Clone)]
pub enum Trust {
    Trusted,
    Refused(String),
}

/// The pool's own base, else a MachineConfig's, else what the MCO would give it, else the cluster's.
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
    let of_mco = facts.mco_base.map(|base| named(&base.image, &base.place));

    let default = names::DEFAULT_BASE_STREAM;
    let of_cluster = of_setting(default, default_base, "the setting base")
        .unwrap_or(Origin::Stream(default.to_owned()));

    let all = [
        (setting.unwrap_or(&external), own),
        (os_image.unwrap_or_default(), of_config),
        (facts.mco_base.map_or("", |base| &base.chosen_by), of_mco),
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
    let is_held = |before: &str| match before {
        // That release overlooked `osImageURL` and inherited streams. An upgrade must move no pool.
        FIRST_RELEASES_CHOICE => is_manual || is_correction(facts.mco_base, &chosen_by),
        names::DEFAULT_BASE_STREAM if is_correction(facts.mco_base, &chosen_by) => true,
        _ => is_manual && before == chosen_by,
    };
    let needs_approval = was_chosen_by.is_none_or(is_held)
        && approved.is_none_or(|approved| approved != newest.digest());

    match in_use(facts, streams) {
        Some(image) if needs_approval && image.digest() != newest.digest() => Base {
            image,
            waiting: Some(newest),
            fault: None,
            chosen_by: was_chosen_by.map(str::to_owned),
        },
        _ => Base {
            image: newest,
            waiting: None,
            fault: None,
            chosen_by: Some(chosen_by),
        },
    }
}

/// The base that the pool has, on which edits go on while a newer one is refused.
pub fn in_place_of(facts: &ImageFacts<'_>, streams: Streams<'_>, why: &str) -> Option<Base> {
    let own = streams(&stream::name(&facts.name(), stream::BASE));
    let chosen_by = own.as_ref().and_then(|own| own.annotation(CHOSEN_BY));

    Some(Base {
        image: in_use(facts, streams)?,
        waiting: None,
        fault: Some(format!("{why}; until then the pool keeps its base")),
        chosen_by: chosen_by.map(str::to_owned),
    })
}

/// Stands for this image having passed under the pool's keys. `None` if the pool has none.
pub fn verification(facts: &ImageFacts<'_>, image: &ImageRef) -> Option<String> {
    let keys = &facts.layered.spec.base_verification.as_ref()?.public_keys;

    Some(sha256_hex(
        json!([image.digest(), keys]).to_string().as_bytes(),
    ))
}

/// The base in use is not verified again, as its registry may have dropped the signature since.
pub fn was_verified(pool: &str, streams: Streams<'_>, verification: &str) -> bool {
    let own = streams(&stream::name(pool, stream::BASE));

    own.is_some_and(|own| own.annotation(VERIFIED) == Some(verification))
}

/// Records the choice in `<pool>-base`.
pub fn pin(facts: &ImageFacts<'_>, streams: Streams<'_>, base: &Base) -> Vec<Action> {
    let name = stream::name(&facts.name(), stream::BASE);
    let mut actions = vec![Action::Tag {
        stream: name.clone(),
        tag: LATEST,
        image: base.image.clone(),
    }];

    let verified = verification(facts, &base.image);
    let is_recorded = |own: Arc<Stream>| {
        own.annotation(CHOSEN_BY) == base.chosen_by.as_deref()
            && own.annotation(VERIFIED) == verified.as_deref()
    };

    if !streams(&name).is_none_or(is_recorded) {
        let annotations = json!({CHOSEN_BY: base.chosen_by, VERIFIED: verified});
        let patch = json!({"metadata": {"annotations": annotations}});
        actions.push(Action::PatchStream(name, patch));
    }

    actions
}

fn is_correction(mco_base: Option<&McoBase>, chosen_by: &str) -> bool {
    chosen_by != DEFAULT_STREAM && mco_base.is_some_and(|base| base.chosen_by == chosen_by)
}

fn in_use(facts: &ImageFacts<'_>, streams: Streams<'_>) -> Option<ImageRef> {
    let own = streams(&stream::name(&facts.name(), stream::BASE));
    let pinned = own.and_then(|own| own.newest(LATEST));

    pinned.or_else(|| facts.previous?.base.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::build::stages::tests::Inputs;
    use crate::plan::history::tests::product;

    #[test]
    fn the_pools_own_base_comes_first_and_the_clusters_last() {
        let mut inputs = Inputs::default();
        inputs.layered.spec.base_image = Some("own".into());
        inputs.rendered.os_image_url = Some("of-config".into());
        let of_mco = mco_base("of-mco");
        let facts = ImageFacts {
            mco_base: Some(&of_mco),
            ..inputs.facts()
        };

        let sources = sources(&facts, &|_| None, Some("default"));

        let names: Vec<&str> = sources
            .iter()
            .map(|source| source.chosen_by.as_str())
            .collect();
        assert_eq!(names, ["own", "of-config", "of-mco", "coreos"]);
    }

    fn mco_base(chosen_by: &str) -> McoBase {
        McoBase {
            image: "example.com/os".into(),
            chosen_by: chosen_by.into(),
            place: String::new(),
        }
    }

    #[test]
    fn a_base_that_the_first_release_overlooked_waits_for_approval() {
        let (inputs, previous) = (Inputs::default(), product(1));
        let own = json!({"metadata": {"annotations": {CHOSEN_BY: "release"}}});
        let own = Arc::new(stream::tests::stream(own));
        let waits = |chosen_by: &str| {
            let of_mco = mco_base(chosen_by);
            let facts = ImageFacts {
                previous: Some(&previous),
                mco_base: Some(&of_mco),
                ..inputs.facts()
            };
            let streams = |_: &str| Some(Arc::clone(&own));

            choose(&facts, &streams, chosen_by.into(), ImageRef::numbered(7))
                .waiting
                .is_some()
        };

        assert!(waits("example.com/users"));
        assert!(!waits(DEFAULT_STREAM));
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
