//! A MachineConfig as it arrives, from a file or from the cluster, before `decode` checks it.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::api::names;

/// One MachineConfig, unchecked.
#[derive(Clone, Debug, PartialEq)]
pub struct Input {
    pub name: String,
    /// The file that it was read from, if any.
    pub origin: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub spec: Value,
    /// Top-level fields that a MachineConfig does not have, such as Kustomize's `$patch`.
    pub strays: Vec<String>,
}

impl Input {
    /// How messages name it.
    pub fn title(&self) -> String {
        match &self.origin {
            Some(origin) => format!("{origin}: MachineConfig {}", self.name),
            None => format!("MachineConfig {}", self.name),
        }
    }

    /// A sort key for the MCO's order: worker's configs first, so that a custom pool's override
    /// them, and then by name.
    pub(super) fn merge_order(&self) -> (bool, &str) {
        let role = self.labels.get(names::ROLE);
        let is_worker = role.is_some_and(|role| role == "worker");

        (!is_worker, &self.name)
    }
}
