//! A history → the revision that new machines start from, and the streams that name it `good`.
//!
//! A machine that boots a bad image never joins, so nothing can bring it back. It therefore starts
//! from what other nodes have run, and moves to the target as a node, with the pool's checks.

use super::History;
use super::way_back::{is_good, is_proven};
use crate::api::revision::{Outcome, PoolRevision};
use crate::api::stream::{CONTENT, CUSTOM, EXTERNAL};

impl History {
    /// The newest revision that has run well, or that the pool is going back to. Only a pool that
    /// has never had a node goes by one that is untried.
    pub fn for_new_machines(&self) -> Option<&PoolRevision> {
        let target = self.target()?;

        let has_run_well = is_good(target) && is_proven(target);
        let is_way_back = target.outcome() != Outcome::Failed && self.is_return(target);
        if has_run_well || is_way_back {
            return Some(target);
        }

        let untried = Some(target).filter(|target| is_good(target));
        self.last_tried().or(untried).or(self.last_good())
    }

    /// What follows `<pool>-` in the name of the stream that the newest image came from.
    pub fn followed_stream(&self) -> Option<&'static str> {
        self.latest_built().or(self.target()).map(stream_of)
    }

    /// Whether a revision came from this stream, so that someone may have noted its tag.
    pub fn has_followed(&self, stream: &str) -> bool {
        self.newest_first()
            .any(|revision| stream_of(revision) == stream)
    }
}

fn stream_of(revision: &PoolRevision) -> &'static str {
    if revision.spec.product.is_external() {
        EXTERNAL
    } else if revision.image().repository().ends_with(CUSTOM) {
        CUSTOM
    } else {
        CONTENT
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::api::reference::ImageRef;
    use crate::plan::history::tests::Pool;

    /// Ends the target's rollout well, on at least one node.
    fn pass(pool: &mut Pool) {
        pool.finish(Outcome::Succeeded);

        let target = Arc::make_mut(pool.history.0.last_mut().unwrap());
        target.status.as_mut().unwrap().proven = true;
    }

    fn that_nodes_ran(images: &[u64]) -> Pool {
        let mut pool = Pool::that_ran([]);
        for image in images {
            pass(pool.build(*image));
        }
        pool
    }

    #[track_caller]
    fn assert_good(pool: &Pool, image: Option<u64>) {
        let good = pool.history.for_new_machines();

        assert_eq!(
            good.map(|good| good.image().clone()),
            image.map(ImageRef::numbered)
        );
    }

    #[test]
    fn an_image_is_good_only_once_its_rollout_has_gone_well() {
        let mut pool = that_nodes_ran(&[]);
        assert_good(pool.build(1), None);

        pass(&mut pool);
        assert_good(pool.build(2), Some(1));
        assert_good(pool.finish(Outcome::Failed), Some(1));

        pass(pool.build(3));
        assert_good(&pool, Some(3));
    }

    #[test]
    fn a_rollback_counts_from_its_start_and_a_held_edit_does_not_count() {
        let mut pool = that_nodes_ran(&[1, 2]);

        assert_good(pool.pin(Some(1)), Some(1));
        assert_good(pool.build(3), Some(1));
    }

    #[test]
    fn an_untried_image_is_good_only_in_a_pool_that_never_had_a_node() {
        assert_good(&Pool::that_ran([1, 2]), Some(2));

        let mut emptied = that_nodes_ran(&[1]);
        assert_good(emptied.build(2).finish(Outcome::Succeeded), Some(1));
    }
}
