//! An expired revision → what to delete from the registry, and what must be left there.
//!
//! `plan::retention` picks the revisions, and `controller::image::collect` does the deleting.

use std::collections::BTreeSet;
use std::sync::Arc;

use kube::ResourceExt;

use super::retention::{self, Garbage};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::api::settings::RegistrySettings;
use crate::api::stream;

pub struct CollectionFacts<'a> {
    pub pool: &'a str,
    pub registry: &'a RegistrySettings,
    /// Of every pool, since two pools may have made the same image.
    pub revisions: &'a [Arc<PoolRevision>],
    /// It may not be in the history yet.
    pub newest: Option<&'a BuiltImage>,
    pub in_use: &'a BTreeSet<ImageRef>,
}

pub struct Removal<'a> {
    pub garbage: Garbage<'a>,
    /// The part of the garbage that lies in the pool's own repositories, and the copy of its base.
    pub deletions: Vec<Deletion>,
}

#[derive(Debug, PartialEq)]
pub struct Deletion {
    pub image: ImageRef,
    /// The images that stay in its repository. A manifest that one of them lists stays too.
    pub neighbours: Vec<ImageRef>,
}

pub fn removal<'a>(gone: &'a PoolRevision, facts: &CollectionFacts<'a>) -> Removal<'a> {
    let mut kept: Vec<&BuiltImage> = Vec::from_iter(facts.newest);
    for other in facts.revisions {
        if other.name_any() != gone.name_any() {
            kept.push(&other.spec.product);
        }
    }

    let mut spared: BTreeSet<&ImageRef> = facts.in_use.iter().collect();
    spared.extend(kept.iter().flat_map(|kept| kept.images()));

    let garbage = retention::garbage(&gone.spec.product, &kept, facts.in_use);
    let mut deletions = Vec::new();
    for &image in &garbage.images {
        if is_pools_own(facts, image) {
            let mut neighbours = Vec::from_iter(spared.iter().copied().cloned());
            neighbours.retain(|other| other.repository() == image.repository());
            deletions.push(Deletion {
                image: image.clone(),
                neighbours,
            });
        }
    }
    deletions.extend(copy_of_base(&gone.spec.product, &kept, facts.registry));

    Removal { garbage, deletions }
}

/// Whether a registry that answers a deletion with this HTTP status will never allow it.
pub fn forbids_deletion(status: u16) -> bool {
    const TOO_MANY_REQUESTS: u16 = 429;
    const NOT_IMPLEMENTED: u16 = 501;

    status < TOO_MANY_REQUESTS || status == NOT_IMPLEMENTED
}

/// A registry may drop a manifest from every repository at once. So the copy of a base that is in
/// the same registry stays.
fn copy_of_base(
    gone: &BuiltImage,
    kept: &[&BuiltImage],
    registry: &RegistrySettings,
) -> Option<Deletion> {
    let repository = registry.repository_of(stream::BASES_REPOSITORY);
    let copy = |base: &ImageRef| ImageRef::new(&repository, base.digest()).ok();

    let base = gone.base.as_ref()?;
    let image = copy(base)?;
    let kept_bases = kept.iter().filter_map(|kept| kept.base.as_ref());
    let neighbours: BTreeSet<ImageRef> = kept_bases.filter_map(copy).collect();

    let is_beside_base = Name::from(base).host == Name::from(&image).host;
    if is_beside_base || neighbours.contains(&image) {
        return None;
    }
    Some(Deletion {
        image,
        neighbours: Vec::from_iter(neighbours),
    })
}

fn is_pools_own(facts: &CollectionFacts<'_>, image: &ImageRef) -> bool {
    stream::OF_A_POOL.into_iter().any(|suffix| {
        let stream = stream::name(facts.pool, suffix);
        facts.registry.repository_of(&stream) == image.repository()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::history::tests::{Pool, product};

    fn in_repository(repository: &str, number: u64) -> ImageRef {
        ImageRef::new(repository, ImageRef::numbered(number).digest()).unwrap()
    }

    /// What goes with the first of the revisions that have these images.
    fn deleted(images: &[ImageRef], in_use: &[ImageRef]) -> Vec<(ImageRef, Vec<ImageRef>)> {
        let pool = Pool::that_ran(1..=images.len() as u64);
        let mut revisions = Vec::new();
        for (revision, image) in pool.history.newest_first().zip(images) {
            let mut revision = revision.clone();
            revision.metadata.name = Some(format!("worker-{}", revision.number()));
            revision.spec.product.image = image.clone();
            revisions.push(Arc::new(revision));
        }

        let facts = CollectionFacts {
            pool: "worker",
            registry: &RegistrySettings {
                repository: "registry.example/ours".into(),
                ..RegistrySettings::default()
            },
            revisions: &revisions,
            newest: None,
            in_use: &in_use.iter().cloned().collect(),
        };

        let deletions = removal(&revisions[0], &facts).deletions.into_iter();
        deletions.map(|it| (it.image, it.neighbours)).collect()
    }

    fn ours(number: u64) -> ImageRef {
        let stream = stream::name("worker", stream::CONTENT);
        in_repository(&format!("registry.example/ours/{stream}"), number)
    }

    #[test]
    fn an_image_goes_with_a_list_of_those_that_stay_beside_it() {
        assert_eq!(
            deleted(&[ours(1), ours(2)], &[]),
            [(ours(1), vec![ours(2)])]
        );
        assert_eq!(deleted(&[ours(1)], &[ours(3)]), [(ours(1), vec![ours(3)])]);
    }

    #[test]
    fn an_image_that_another_revision_or_a_node_has_stays() {
        assert_eq!(deleted(&[ours(1), ours(1)], &[]), []);
        assert_eq!(deleted(&[ours(1)], &[ours(1)]), []);
    }

    #[test]
    fn nothing_is_deleted_from_a_repository_that_is_not_the_pools() {
        let moved = in_repository("registry.example/earlier/worker", 1);

        assert_eq!(deleted(&[moved], &[]), []);
    }

    #[test]
    fn the_copy_of_a_base_goes_with_the_last_revision_that_stands_on_it() {
        let registry = RegistrySettings {
            repository: "own.example/os".into(),
            ..RegistrySettings::default()
        };
        let on = |repository, number| BuiltImage {
            base: Some(in_repository(repository, number)),
            ..product(1)
        };
        let goes = |gone, kept| copy_of_base(&gone, &[&kept], &registry).map(|it| it.image);
        let (upstream, own) = ("upstream.example/os", "own.example/base");

        let copy = in_repository("own.example/os/laminate-bases", 1);
        assert_eq!(goes(on(upstream, 1), on(upstream, 2)), Some(copy));
        assert_eq!(goes(on(upstream, 1), on(own, 1)), None);
        assert_eq!(goes(on(own, 1), on(own, 2)), None);
    }

    #[test]
    fn a_busy_or_broken_registry_is_not_taken_to_forbid_deletion() {
        assert_eq!([403, 405, 501].map(forbids_deletion), [true; 3]);
        assert_eq!([429, 500, 503].map(forbids_deletion), [false; 3]);
    }
}
