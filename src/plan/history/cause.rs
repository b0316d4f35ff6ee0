//! Two products → why the second one exists.

use std::collections::BTreeMap;

use super::Newest;
use crate::api::revision::{BuiltImage, Trigger};

/// Beyond this many, MachineConfigs are counted instead of named.
const NAMED: usize = 3;

pub fn of(previous: Option<&BuiltImage>, newest: Newest<'_>) -> (Trigger, String) {
    let new = newest.product;
    let Some(old) = previous else {
        return (Trigger::TakeOver, "pool taken over".to_owned());
    };
    if new.lower.is_none() {
        return (
            Trigger::External,
            format!("external image {}", new.image.short()),
        );
    }
    if old.lower.is_none() {
        return (Trigger::Config, "external image removed".to_owned());
    }
    let mut causes: Vec<(Trigger, String)> = Vec::new();
    if old.rendered_config != new.rendered_config {
        causes.push((Trigger::Config, edits(old, new)));
    }
    if let Some(base) = new
        .base
        .as_ref()
        .filter(|base| Some(*base) != old.base.as_ref())
    {
        causes.push((Trigger::Base, format!("base updated to {}", base.short())));
    }
    if old.packages != new.packages {
        causes.push((Trigger::Build, "packages changed".to_owned()));
    }
    if causes.is_empty()
        && old.lower == new.lower
        && old.image.repository() == new.image.repository()
    {
        causes.push((
            Trigger::Retrigger,
            "made again with this release's corrections".to_owned(),
        ));
    }
    if causes.is_empty() {
        causes.push(
            match (
                old.image.repository() == new.image.repository(),
                newest.retriggered,
            ) {
                (true, true) => (Trigger::Retrigger, "build retriggered".to_owned()),
                (true, false) => (
                    Trigger::Build,
                    "Dockerfile or build inputs changed".to_owned(),
                ),
                (false, _) if new.image.repository().ends_with("-custom") => {
                    (Trigger::Build, "custom Dockerfile added".to_owned())
                }
                (false, _) if old.image.repository().ends_with("-custom") => (
                    Trigger::Build,
                    "custom Dockerfile no longer used".to_owned(),
                ),
                (false, _) => (Trigger::Build, "image repository changed".to_owned()),
            },
        );
    }
    let words: Vec<&str> = causes.iter().map(|(_, words)| words.as_str()).collect();
    (
        causes
            .first()
            .map_or(Trigger::Build, |(trigger, _)| *trigger),
        words.join("; "),
    )
}

fn edits(old: &BuiltImage, new: &BuiltImage) -> String {
    fn by_name(product: &BuiltImage) -> BTreeMap<&str, &str> {
        product
            .sources
            .iter()
            .map(|source| (source.name.as_str(), source.fingerprint.as_str()))
            .collect()
    }
    let (old, new) = (by_name(old), by_name(new));
    let edited = new
        .iter()
        .filter(|(name, print)| old.get(*name).is_some_and(|before| before != *print));
    let groups: [(&str, Vec<&str>); 3] = [
        ("edited", edited.map(|(name, _)| *name).collect()),
        (
            "added",
            new.keys()
                .copied()
                .filter(|name| !old.contains_key(name))
                .collect(),
        ),
        (
            "deleted",
            old.keys()
                .copied()
                .filter(|name| !new.contains_key(name))
                .collect(),
        ),
    ];
    let words: Vec<String> = groups
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(verb, names)| format!("{verb} {}", crate::api::some_of(names, NAMED)))
        .collect();
    if words.is_empty() {
        "secret paths, merge order or remote contents changed".to_owned()
    } else {
        words.join("; ")
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::product;
    use super::*;
    use crate::api::reference::ImageRef;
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
