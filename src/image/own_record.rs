//! The record that a node's own layer carries: how its content differs from the pool's.
//!
//! It says nothing of the pool's own record. So the layer stays the same through the pool's edits.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::record::{Entry, Record};
use crate::api::node::VARIANT_VERSION;
use crate::api::versioned;

/// Where it is in the image.
pub const PATH: &str = "/usr/lib/laminate/node-record.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnRecord {
    pub version: u32,
    /// Those that the pool lacks, or has otherwise.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub entries: BTreeMap<String, Entry>,
    /// The pool's entries that this node does not have.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dropped: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub passwords: BTreeMap<String, String>,
    /// They follow the pool's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub kernel_arguments: Vec<String>,
}

impl OwnRecord {
    /// `node`'s kernel arguments must begin with the pool's.
    pub fn between(pool: &Record, node: &Record) -> Self {
        let is_dropped = |path: &&String| !node.entries.contains_key(*path);
        let own_arguments = node
            .kernel_arguments
            .iter()
            .skip(pool.kernel_arguments.len());

        Self {
            version: VARIANT_VERSION,
            entries: differing(&pool.entries, &node.entries),
            dropped: pool.entries.keys().filter(is_dropped).cloned().collect(),
            passwords: differing(&pool.passwords, &node.passwords),
            kernel_arguments: own_arguments.cloned().collect(),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        versioned("the record of the node's own layer", VARIANT_VERSION, bytes)
    }

    /// The record of the whole variant.
    pub fn over(self, mut pool: Record) -> Record {
        pool.entries.retain(|path, _| !self.dropped.contains(path));
        pool.built
            .retain(|path, _| !self.entries.contains_key(path));

        pool.entries.extend(self.entries);
        pool.passwords.extend(self.passwords);
        pool.kernel_arguments.extend(self.kernel_arguments);
        pool
    }
}

fn differing<T: Clone + PartialEq>(
    old: &BTreeMap<String, T>,
    new: &BTreeMap<String, T>,
) -> BTreeMap<String, T> {
    let changed = new
        .iter()
        .filter(|(key, value)| old.get(*key) != Some(value));

    changed
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}
