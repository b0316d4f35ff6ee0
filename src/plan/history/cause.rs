//! Two images of a pool → why the second one exists.
//!
//! The answer is a revision's trigger and cause, which `laminate history` shows.

use std::collections::BTreeMap;

use super::Newest;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, Trigger};
use crate::api::some_of;

/// Beyond this many, MachineConfigs are counted instead of named.
const NAMED: usize = 3;

pub fn of(previous: Option<&BuiltImage>, newest: Newest<'_>) -> (Trigger, String) {
    let new = newest.product;
    let Some(old) = previous else {
        return (Trigger::TakeOver, "pool taken over".to_owned());
    };

    if new.is_external() {
        return (
            Trigger::External,
            format!("external image {}", new.image.short()),
        );
    }
    if old.is_external() {
        return (Trigger::Config, "external image removed".to_owned());
    }

    let mut causes = changed_inputs(old, new);

    // A new base or package explains a new build. An edit of a config does not.
    let is_only_edited = causes
        .iter()
        .all(|(trigger, _)| *trigger == Trigger::Config);
    if causes.is_empty() || (is_only_edited && !is_same(&old.lower, &new.lower)) {
        let (trigger, words) = other_cause(old, newest);
        causes.push((trigger, words.to_owned()));
    }

    let (triggers, words): (Vec<Trigger>, Vec<String>) = causes.into_iter().unzip();
    let trigger = triggers.first().copied().unwrap_or(Trigger::Config);
    (trigger, words.join("; "))
}

/// Wherever they are stored.
fn is_same(old: &Option<ImageRef>, new: &Option<ImageRef>) -> bool {
    old.as_ref().map(ImageRef::digest) == new.as_ref().map(ImageRef::digest)
}

fn changed_inputs(old: &BuiltImage, new: &BuiltImage) -> Vec<(Trigger, String)> {
    let mut causes = Vec::new();

    if old.rendered_config != new.rendered_config {
        causes.push((Trigger::Config, edits(old, new)));
    }
    if let Some(base) = &new.base
        && !is_same(&old.base, &new.base)
    {
        causes.push((Trigger::Base, format!("base updated to {}", base.short())));
    }
    if old.packages != new.packages {
        causes.push((Trigger::Build, "packages changed".to_owned()));
    }
    if old.content_id() != new.content_id() {
        let content = new.node_content.as_ref();
        let words = content.map_or("NodeConfigs removed", |content| &content.cause);
        causes.push((Trigger::Config, words.to_owned()));
    }

    causes
}

/// With the same base and packages.
fn other_cause(old: &BuiltImage, newest: Newest<'_>) -> (Trigger, &'static str) {
    let new = newest.product;
    let is_custom = |built: &BuiltImage| built.image.repository().ends_with("-custom");

    if old.image.repository() != new.image.repository() {
        let words = match (is_custom(old), is_custom(new)) {
            (_, true) => "custom Dockerfile added",
            (true, false) => "custom Dockerfile no longer used",
            (false, false) => "image repository changed",
        };
        return (Trigger::Build, words);
    }

    if old.lower == new.lower {
        (
            Trigger::Retrigger,
            "made again with this release's corrections",
        )
    } else if newest.retriggered {
        (Trigger::Retrigger, "build retriggered")
    } else {
        (Trigger::Build, "Dockerfile or build inputs changed")
    }
}

fn edits(old: &BuiltImage, new: &BuiltImage) -> String {
    let old = fingerprints(old);
    let new = fingerprints(new);

    let kept = new.keys().filter(|name| old.contains_key(*name));
    let groups: [(&str, Vec<&&str>); 3] = [
        (
            "edited",
            kept.filter(|name| old.get(*name) != new.get(*name))
                .collect(),
        ),
        (
            "added",
            new.keys().filter(|name| !old.contains_key(*name)).collect(),
        ),
        (
            "deleted",
            old.keys().filter(|name| !new.contains_key(*name)).collect(),
        ),
    ];

    let groups = groups.iter().filter(|(_, names)| !names.is_empty());
    let words: Vec<String> = groups
        .map(|(verb, names)| format!("{verb} {}", some_of(names, NAMED)))
        .collect();
    if words.is_empty() {
        return "secret paths, merge order or remote contents changed".to_owned();
    }

    words.join("; ")
}

/// By the name of the MachineConfig.
fn fingerprints(built: &BuiltImage) -> BTreeMap<&str, &str> {
    built
        .sources
        .iter()
        .map(|source| (source.name.as_str(), source.fingerprint.as_str()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::super::tests::product;
    use super::*;
    use crate::api::revision::Source;

    fn with_sources(image: u64, sources: &[(&str, &str)]) -> BuiltImage {
        let sources = sources.iter().map(|(name, print)| Source {
            name: (*name).into(),
            fingerprint: (*print).into(),
        });
        BuiltImage {
            sources: sources.collect(),
            ..product(image)
        }
    }

    fn cause(old: &BuiltImage, new: &BuiltImage, retriggered: bool) -> (Trigger, String) {
        of(
            Some(old),
            Newest {
                product: new,
                retriggered,
            },
        )
    }

    #[test]
    fn names_the_configs_that_changed() {
        let old = with_sources(1, &[("a", "1"), ("b", "1"), ("c", "1")]);
        let new = with_sources(
            2,
            &[
                ("a", "1"),
                ("b", "2"),
                ("d", "1"),
                ("e", "1"),
                ("f", "1"),
                ("g", "1"),
            ],
        );
        let expected = "edited b; added d, e, f and 1 more; deleted c";
        assert_eq!(cause(&old, &new, false), (Trigger::Config, expected.into()));
    }

    #[test]
    fn tells_a_base_update_from_a_retrigger_and_an_edit() {
        let old = product(1);
        let rebuilt = BuiltImage {
            image: ImageRef::numbered(2),
            lower: Some(ImageRef::numbered(3)),
            ..old.clone()
        };
        let rebased = BuiltImage {
            base: Some(ImageRef::numbered(4)),
            ..rebuilt.clone()
        };
        assert_eq!(cause(&old, &rebuilt, true).0, Trigger::Retrigger);
        assert_eq!(cause(&old, &rebuilt, false).0, Trigger::Build);
        assert_eq!(cause(&old, &rebased, true).0, Trigger::Base);
    }

    #[test]
    fn a_dockerfile_that_changed_together_with_a_config_is_named_too() {
        let old = with_sources(1, &[("a", "1")]);
        let new = BuiltImage {
            lower: Some(ImageRef::numbered(3)),
            ..with_sources(2, &[("a", "2")])
        };

        assert_eq!(
            cause(&old, &new, false).1,
            "edited a; Dockerfile or build inputs changed"
        );
    }

    #[test]
    fn a_base_at_another_address_is_no_update() {
        let old = product(1);
        let moved = |image: &ImageRef| ImageRef::new("other.example/os", image.digest()).unwrap();
        let new = BuiltImage {
            image: moved(&old.image),
            base: old.base.as_ref().map(moved),
            ..old.clone()
        };

        assert_eq!(cause(&old, &new, false).1, "image repository changed");
    }

    #[test]
    fn an_earlier_retrigger_is_not_the_cause_of_an_edit() {
        let (old, new) = (
            with_sources(1, &[("a", "1")]),
            with_sources(2, &[("a", "2")]),
        );
        assert_eq!(
            cause(&old, &new, true),
            (Trigger::Config, "edited a".into())
        );
    }
}
