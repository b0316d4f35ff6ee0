//! MachineConfigs → one checked, merged, rendered config.

pub mod data_url;
mod decode;
pub mod documents;
mod export;
pub mod kernel_arguments;
mod merge;
pub mod paths;
pub mod registries_conf;
pub mod rendered;
pub mod secrets;
pub mod source;
#[cfg(test)]
pub mod tests;
pub mod trust;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde_json::Value;

use self::rendered::Rendered;
use self::source::{Budget, Fetched, Remote};

/// The key, among a rendering's suppliers, of the configs that give SSH keys. Their paths depend on the base.
pub const SSH_KEYS: &str = "sshAuthorizedKeys";
const MAX_CONFIGS: usize = 20_000;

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

/// MachineConfigs that are each valid, in merge order.
pub struct Checked {
    specs: Vec<decode::Spec>,
    budget: Budget,
}

#[derive(Clone, Debug)]
pub struct Rendering {
    pub rendered: Rendered,
    pub written: Written,
    /// The configs' names, in merge order.
    pub order: Vec<String>,
    /// For each declared path, the configs that name it, in merge order.
    pub suppliers: BTreeMap<String, Vec<String>>,
    pub warnings: Vec<String>,
}

/// The merged settings in their authors' spelling, which [`Rendered`] forgets.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Written {
    pub units: BTreeMap<String, UnitSwitches>,
    pub kernel_arguments: Vec<String>,
    pub extensions: Vec<String>,
    pub kernel_type: Option<String>,
    pub fips: Option<bool>,
}

#[derive(Clone, Debug, Serialize)]
pub struct UnitSwitches {
    pub enabled: Option<bool>,
    pub mask: bool,
}

impl Input {
    /// How messages name it.
    pub fn title(&self) -> String {
        match &self.origin {
            Some(origin) => format!("{origin}: MachineConfig {}", self.name),
            None => format!("MachineConfig {}", self.name),
        }
    }

    /// The MCO's order: worker's configs first, so that a custom pool's override them, then by name.
    fn rank(&self) -> (bool, &str) {
        (
            self.labels
                .get(crate::api::names::ROLE)
                .is_none_or(|role| role != "worker"),
            &self.name,
        )
    }
}

pub fn check(inputs: &[Input]) -> Result<Checked> {
    ensure!(
        inputs.len() <= MAX_CONFIGS,
        "there are {} MachineConfigs, and the limit is {MAX_CONFIGS}",
        inputs.len()
    );
    let mut ordered: Vec<&Input> = inputs.iter().collect();
    ordered.sort_by_key(|input| input.rank());
    let mut budget = Budget::default();
    let specs = ordered
        .iter()
        .map(|input| decode::spec(input, &mut budget).with_context(|| input.title()));
    Ok(Checked {
        specs: specs.collect::<Result<_>>()?,
        budget,
    })
}

impl Checked {
    /// What must be fetched before [`Self::merge`].
    pub fn remotes(&self) -> Vec<&Remote> {
        self.specs.iter().flat_map(decode::Spec::remotes).collect()
    }

    pub fn merge(self, fetched: &Fetched) -> Result<Rendering> {
        merge::merge(self.specs, fetched, self.budget)
    }
}
