//! A history and what is in use → what to collect.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::history::History;
use crate::api::layered_pool::Retention;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};

/// The revisions to collect, oldest first. `in_use` is what any node runs, has staged or holds.
pub fn expired<'a>(
    history: &'a History,
    retention: &Retention,
    pin: Option<u64>,
    in_use: &BTreeSet<ImageRef>,
    now: Timestamp,
) -> Vec<&'a PoolRevision> {
    let target = history.target();
    let needed = [
        history.newest_first().next(),
        target,
        history.latest_built(),
        history.latest_attempt(),
        history.last_good(),
        target.and_then(|target| history.previous_good(target)),
    ];
    let newest_with = |image: &ImageRef| {
        history
            .newest_first()
            .find(|revision| revision.image() == image)
    };
    let kept: BTreeSet<u64> = needed
        .into_iter()
        .flatten()
        .chain(in_use.iter().filter_map(newest_with))
        .map(PoolRevision::number)
        .collect();
    let too_old = |revision: &PoolRevision| {
        retention
            .max_age
            .is_some_and(|age| age.after(revision.spec.created_at) < now)
    };
    let mut expired: Vec<&PoolRevision> = (0_u32..)
        .zip(history.newest_first())
        .filter(|(newer, revision)| *newer >= retention.revisions || too_old(revision))
        .map(|(_, revision)| revision)
        .filter(|revision| !kept.contains(&revision.number()) && pin != Some(revision.number()))
        .collect();
    expired.reverse();
    expired
}

/// The parts of a collected revision that go with it.
#[derive(Debug, Default, PartialEq)]
pub struct Garbage<'a> {
    pub images: Vec<&'a ImageRef>,
    pub rendered_config: Option<&'a str>,
    pub secrets: Option<&'a str>,
}

/// What laminate made for `gone`, and nothing in `kept` or `in_use` needs. A base and an image
/// built elsewhere are never laminate's to delete.
pub fn garbage<'a>(
    gone: &'a BuiltImage,
    kept: &[&BuiltImage],
    in_use: &BTreeSet<ImageRef>,
) -> Garbage<'a> {
    if gone.lower.is_none() {
        return Garbage::default();
    }
    let needed = |image: &ImageRef| {
        // By digest alone: a registry may drop a manifest from every repository at once.
        kept.iter()
            .flat_map(|product| product.images())
            .chain(in_use)
            .any(|other| other.digest() == image.digest())
    };
    let is_base = |image: &ImageRef| {
        gone.base
            .as_ref()
            .is_none_or(|base| base.digest() == image.digest())
    };
    let built = [&gone.lower, &gone.packages_image]
        .into_iter()
        .flatten()
        .filter(|image| !is_base(image));
    Garbage {
        images: [&gone.image]
            .into_iter()
            .chain(built)
            .chain(&gone.rendered_image)
            .filter(|image| !needed(image))
            .collect(),
        rendered_config: Some(gone.rendered_config.as_str())
            .filter(|name| kept.iter().all(|product| product.rendered_config != *name)),
        secrets: gone
            .secrets
            .as_deref()
            .filter(|_| kept.iter().all(|product| product.secrets != gone.secrets)),
    }
}

#[cfg(test)]
mod tests {
    use super::super::history::tests::{Pool, product};
    use super::*;
    use crate::api::revision::Outcome;
    use crate::api::span::Span;

    fn expired_in(pool: &Pool, revisions: u32, max_age: Option<u64>, in_use: &[u64]) -> Vec<u64> {
        let retention = Retention {
            revisions,
            max_age: max_age.map(Span::seconds),
        };
        let in_use = in_use.iter().copied().map(ImageRef::numbered).collect();
        let now = Timestamp::from_second(10).unwrap();
        expired(&pool.history, &retention, pool.steering.pin, &in_use, now)
            .iter()
            .map(|r| r.number())
            .collect()
    }

    #[test]
    fn collects_by_count_and_by_age() {
        let pool = Pool::that_ran(1..=8);
        assert_eq!(expired_in(&pool, 5, None, &[]), [1, 2, 3]);
        assert_eq!(expired_in(&pool, 20, Some(7), &[]), [1, 2]);
        assert!(expired_in(&pool, 8, None, &[]).is_empty());
    }

    #[test]
    fn keeps_what_nodes_hold_and_the_way_back() {
        assert_eq!(
            expired_in(&Pool::that_ran(1..=6), 1, Some(0), &[2]),
            [1, 3, 4]
        );
    }

    #[test]
    fn keeps_the_pin_and_what_a_resume_returns_to() {
        let mut pool = Pool::that_ran(1..=6);
        pool.pin(Some(3)).finish(Outcome::Succeeded);
        assert_eq!(expired_in(&pool, 1, None, &[]), [1, 4, 5]);
    }

    #[test]
    fn keeps_the_failure_that_bars_an_image() {
        let mut pool = Pool::that_ran(1..=2);
        pool.build(3)
            .finish(Outcome::Failed)
            .finish(Outcome::Succeeded);
        assert!(!expired_in(&pool, 1, Some(0), &[]).contains(&3));
    }

    #[test]
    fn shared_parts_stay_and_a_base_always_does() {
        let gone = BuiltImage {
            secrets: Some("s".into()),
            ..product(1)
        };
        let alone = garbage(&gone, &[], &BTreeSet::new());
        assert_eq!(
            alone.images,
            [&gone.image, gone.rendered_image.as_ref().unwrap()]
        );
        assert_eq!(
            (alone.rendered_config, alone.secrets),
            (Some("rendered-worker-1"), Some("s"))
        );
        assert_eq!(
            garbage(&gone, &[&gone], &BTreeSet::new()),
            Garbage::default()
        );
    }

    #[test]
    fn a_built_lower_goes_unless_in_use_and_an_external_image_never() {
        let lower = ImageRef::numbered(50);
        let built = BuiltImage {
            lower: Some(lower.clone()),
            ..product(1)
        };
        assert!(
            garbage(&built, &[], &BTreeSet::new())
                .images
                .contains(&&lower)
        );
        assert!(
            !garbage(&built, &[], &[lower.clone()].into())
                .images
                .contains(&&lower)
        );
        let custom = BuiltImage {
            packages_image: Some(lower.clone()),
            lower: Some(ImageRef::numbered(51)),
            ..product(2)
        };
        assert!(
            !garbage(&built, &[&custom], &BTreeSet::new())
                .images
                .contains(&&lower)
        );
        assert!(
            garbage(&custom, &[], &BTreeSet::new())
                .images
                .contains(&&lower)
        );
        let external = BuiltImage {
            lower: None,
            ..product(1)
        };
        assert_eq!(
            garbage(&external, &[], &BTreeSet::new()),
            Garbage::default()
        );
    }
}
