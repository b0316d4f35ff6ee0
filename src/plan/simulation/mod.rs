//! A cluster made of values, in which the real decisions of the controller and the daemons meet.
//!
//! Only the effects are imitated: `cluster` stands for the API server and the controller's
//! executor, and `machine` for a Node, its host and the daemon's executor. They talk through the
//! same annotations as in production. `tests` strikes them with seeded faults, and the tests of
//! `plan::pool` and `plan::rollout` use them to set up one case each.
//!
//! An image is a number. Two in the same ten differ only by a live change. One that ends in 9
//! fails every node's check, and one that ends in 8 passes that and fires an alert.

mod cluster;
mod content;
mod invariants;
mod machine;
mod probes;
mod tests;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde_json::{Value, json};

pub use self::cluster::Cluster;
pub use self::machine::Machine;
use crate::api::node::Goal;
use crate::api::reference::ImageRef;

pub fn goal(image: u64) -> Goal {
    Goal::Image(ImageRef::numbered(image))
}

/// A gate or check whose Jobs come from the CronJob of the same name.
pub fn job(name: &str) -> Value {
    json!({"name": name, "job": {"cronJob": name}})
}

pub fn pods(name: &str) -> Value {
    json!({"name": name, "pods": {"matchLabels": {"app": "trainer"}}})
}

/// `about` is `all` or `$node`.
pub fn query(name: &str, about: &str) -> Value {
    json!({"name": name, "prometheus": {"url": "http://prometheus", "query": about}})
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

fn is_noisy(image: u64) -> bool {
    image % 10 == 8
}
