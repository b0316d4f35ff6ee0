//! A cluster made of values, in which the real decisions of the controller and the daemons meet.
//!
//! Only the effects are imitated: `cluster` stands for the API server and the controller's
//! executor, and `machine` for a Node, its host and the daemon's executor. They talk through the
//! same annotations as in production. `tests` strikes them with seeded faults, and the tests of
//! `plan::pool` and `plan::rollout` use them to set up one case each.
//!
//! An image is a number. Two in the same ten differ only by a live change, and one that ends in 9
//! fails every node's check.

mod cluster;
mod invariants;
mod machine;
mod tests;

use std::collections::BTreeMap;
use std::sync::LazyLock;

pub use self::cluster::Cluster;
pub use self::machine::Machine;
use crate::api::node::Goal;
use crate::api::reference::ImageRef;

pub fn goal(image: u64) -> Goal {
    Goal::Image(ImageRef::numbered(image))
}

/// `None` for a node's original image.
fn number(goal: &Goal) -> Option<u64> {
    static NUMBERS: LazyLock<BTreeMap<Goal, u64>> =
        LazyLock::new(|| (0..100).map(|image| (self::goal(image), image)).collect());

    NUMBERS.get(goal).copied()
}

fn is_bad(image: u64) -> bool {
    image % 10 == 9
}
