//! A history and what is in use → what to collect.
//!
//! [`expired`] picks the revisions, and [`garbage`] the images and objects that go with each. The
//! controller does the deleting.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::history::History;
use super::rollout::node::NodeView;
use crate::api::layered_pool::Retention;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};

/// The revisions to collect, oldest first. `in_use` is what any node runs, has staged or holds,
/// and `members` are the pool's own nodes.
pub fn expired<'a>(
    history: &'a History,
    retention: &Retention,
    pin: Option<u64>,
    in_use: &BTreeSet<ImageRef>,
    members: &[Arc<NodeView>],
    now: Timestamp,
) -> Vec<&'a PoolRevision> {
    let needed = needed_revisions(history, pin, in_use, members);

    let mut expired = Vec::new();
    for (newer_count, revision) in (0_u32..).zip(history.newest_first()) {
        let is_surplus = newer_count >= retention.revisions;
        let is_too_old = retention
            .max_age
            .is_some_and(|age| age.after(revision.spec.created_at) < now);

        if (is_surplus || is_too_old) && !needed.contains(&revision.number()) {
            expired.push(revision);
        }
    }

    expired.reverse();
    expired
}

/// The numbers of the revisions that stay, however old they are.
fn needed_revisions(
    history: &History,
    pin: Option<u64>,
    in_use: &BTreeSet<ImageRef>,
    members: &[Arc<NodeView>],
) -> BTreeSet<u64> {
    let target = history.target();
    let mut needed = vec![
        history.newest_first().next(),
        target,
        history.latest_built(),
        history.latest_attempt(),
        history.last_good(),
        history.for_new_machines(),
        target.and_then(|target| history.previous_good(target)),
    ];
    for image in in_use {
        let mut revisions = history.newest_first();
        needed.push(revisions.find(|revision| revision.image() == image));
    }

    let needed = needed
        .into_iter()
        .flatten()
        .chain(history.ways_back(members));
    needed.map(PoolRevision::number).chain(pin).collect()
}

/// The parts of a collected revision that go with it.
#[derive(Debug, Default, PartialEq)]
pub struct Garbage<'a> {
    pub images: Vec<&'a ImageRef>,
    pub rendered_config: Option<&'a str>,
    pub secrets: Option<&'a str>,
    /// Its ID.
    pub node_content: Option<&'a str>,
}

/// What laminate made for `gone`, and nothing in `kept` or `in_use` needs. A base and an image
/// built elsewhere are never laminate's to delete.
pub fn garbage<'a>(
    gone: &'a BuiltImage,
    kept: &[&BuiltImage],
    in_use: &BTreeSet<ImageRef>,
) -> Garbage<'a> {
    let mut garbage = Garbage::default();
    if gone.is_external() {
        return garbage;
    }

    // By digest alone: a registry may drop a manifest from every repository at once.
    let is_needed = |image: &ImageRef| {
        let of_kept = kept.iter().flat_map(|other| other.images());
        of_kept
            .chain(in_use)
            .any(|other| other.digest() == image.digest())
    };
    garbage.images = own_images(gone);
    garbage.images.retain(|image| !is_needed(image));

    if kept
        .iter()
        .all(|other| other.rendered_config != gone.rendered_config)
    {
        garbage.rendered_config = Some(&gone.rendered_config);
    }
    if kept.iter().all(|other| other.secrets != gone.secrets) {
        garbage.secrets = gone.secrets.as_deref();
    }
    if kept
        .iter()
        .all(|other| other.content_id() != gone.content_id())
    {
        garbage.node_content = gone.content_id();
    }

    garbage
}

/// The images that laminate pushed. Where the base is not known, any lower image may be it.
fn own_images(built: &BuiltImage) -> Vec<&ImageRef> {
    let mut images = vec![&built.image];

    if let Some(base) = &built.base {
        let lowers = built.lower.iter().chain(&built.packages_image);
        images.extend(lowers.filter(|image| image.digest() != base.digest()));
    }

    images.extend(&built.rendered_image);
    images.extend(&built.suppliers_image);
    images
}

#[cfg(test)]
mod tests {
    use super::super::history::tests::{Pool, product};
    use super::*;
    use crate::api::names;
    use crate::api::revision::Outcome;
    use crate::api::span::Span;

    fn expired_in(pool: &Pool, revisions: u32, max_age: Option<u64>, in_use: &[u64]) -> Vec<u64> {
        let retention = Retention {
            revisions,
            max_age: max_age.map(Span::seconds),
        };
        let in_use = in_use.iter().copied().map(ImageRef::numbered).collect();
        let now = Timestamp::from_second(10).unwrap();

        let expired = expired(
            &pool.history,
            &retention,
            pool.steering.pin,
            &in_use,
            &[],
            now,
        );
        expired.into_iter().map(PoolRevision::number).collect()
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
    fn keeps_the_revision_that_a_node_with_a_variant_was_left_on() {
        let order = r#"{"version": 1, "own": {"leftOn": 2}}"#;
        let annotations = [(names::ORDER.to_owned(), order.to_owned())].into();
        let node = Arc::new(NodeView::new(Default::default(), &annotations));

        let history = Pool::that_ran(1..=6).history;
        let needed = needed_revisions(&history, None, &BTreeSet::new(), &[node]);

        assert_eq!(needed, [2, 5, 6].into());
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
        assert_eq!(alone.rendered_config, Some("rendered-worker-1"));
        assert_eq!(alone.secrets, Some("s"));

        assert_eq!(
            garbage(&gone, &[&gone], &BTreeSet::new()),
            Garbage::default()
        );
    }

    #[test]
    fn a_built_lower_goes_unless_in_use_and_an_external_image_never() {
        let lower = ImageRef::numbered(50);
        let unused = BTreeSet::new();
        let has_lower = |garbage: Garbage<'_>| garbage.images.contains(&&lower);

        let built = BuiltImage {
            lower: Some(lower.clone()),
            ..product(1)
        };
        assert!(has_lower(garbage(&built, &[], &unused)));
        assert!(!has_lower(garbage(&built, &[], &[lower.clone()].into())));

        let custom = BuiltImage {
            packages_image: Some(lower.clone()),
            lower: Some(ImageRef::numbered(51)),
            ..product(2)
        };
        assert!(!has_lower(garbage(&built, &[&custom], &unused)));
        assert!(has_lower(garbage(&custom, &[], &unused)));

        let external = BuiltImage {
            lower: None,
            ..product(1)
        };
        assert_eq!(garbage(&external, &[], &unused), Garbage::default());
    }
}
