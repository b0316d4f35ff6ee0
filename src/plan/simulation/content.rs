//! Per-node content, as the controller's workshop would load it and make it.
//!
//! A node's content is a number, which its variant adds to the pool's image. Zero is none, and one
//! below zero cannot be worked out. A revision's ID is the list of all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::number;
use crate::api::node::Goal;
use crate::api::reference::ImageRef;
use crate::api::revision::NodeContent;
use crate::plan::content::route::{Shares, Variant, Variants};
use crate::plan::pool::facts::{ContentFacts, PoolFacts};
use crate::plan::rollout::VariantOrder;

#[derive(Default)]
pub struct Workshop {
    loaded: BTreeSet<String>,
    variants: Variants,
}

/// For `node-0` and so on.
pub fn of(numbers: &[i64]) -> NodeContent {
    NodeContent {
        id: serde_json::to_string(numbers).unwrap(),
        cause: "edited NodeConfig".to_owned(),
        sources: Vec::new(),
    }
}

impl Workshop {
    pub fn observe(&self) -> ContentFacts {
        let loaded = self.loaded.iter();
        let shares: BTreeMap<_, _> = loaded
            .map(|id| (id.clone(), Arc::new(shares(id))))
            .collect();

        ContentFacts {
            shares,
            unreadable: BTreeSet::new(),
            newcomers: BTreeSet::new(),
            variants: Arc::new(self.variants.clone()),
        }
    }

    pub fn load(&mut self, facts: &PoolFacts, revision: u64) {
        let revision = facts.history().get("", revision).unwrap();

        self.loaded
            .insert(revision.content_id().unwrap().to_owned());
    }

    pub fn make(&mut self, facts: &PoolFacts, order: &VariantOrder) {
        let revision = facts.history().get("", order.revision).unwrap();
        let share = shares(revision.content_id().unwrap())[&order.node.name].clone();

        let image = number(&Goal::Image(revision.image().clone())).unwrap();
        let own: u64 = share.unwrap().unwrap().parse().unwrap();

        let variant = Variant {
            image: ImageRef::numbered(image + own),
            secrets: Arc::default(),
            warnings: Vec::new(),
            pushed_at: facts.now,
        };
        self.variants.insert(order.key.clone(), Ok(variant));
    }
}

fn shares(id: &str) -> Shares {
    let numbers: Vec<i64> = serde_json::from_str(id).unwrap();
    let share = |number: i64| match number {
        ..0 => Err("a value is missing".to_owned()),
        0 => Ok(None),
        _ => Ok(Some(number.to_string())),
    };

    let numbers = numbers.into_iter().enumerate();
    numbers
        .map(|(index, number)| (format!("node-{index}"), share(number)))
        .collect()
}
