//! Turns MachineConfigs into one rendered config, from which `image` makes a layer.
//!
//! `files` finds the [`Input`]s in people's files. [`check`] decodes each alone. The caller then
//! fetches the remote files, since nothing here uses the network, and [`Checked::merge`] joins
//! everything into a [`Rendering`]. Last, `secrets` takes the credentials out of it.

pub mod budget;
mod butane;
pub mod data_url;
mod decode;
pub mod documents;
mod errors;
mod export;
mod fields;
pub mod files;
mod findings;
mod includes;
mod input;
pub mod kernel_arguments;
pub mod local;
mod merge;
pub mod own;
pub mod paths;
pub mod registries_conf;
pub mod rendered;
mod rendering;
pub mod secrets;
pub mod source;
#[cfg(test)]
pub mod tests;
pub mod trust;

use anyhow::{Result, ensure};

use self::budget::Budget;
pub use self::errors::Errors;
pub use self::input::Input;
pub use self::rendering::{Rendering, SSH_KEYS, UnitSwitches, Written};
use self::source::{Fetched, Remote};

const MAX_CONFIGS: usize = 20_000;

/// MachineConfigs that are each valid, in merge order.
pub struct Checked {
    specs: Vec<decode::Spec>,
    budget: Budget,
}

/// Fails with [`Errors`] for what is wrong in the configs.
pub fn check(inputs: &[Input]) -> Result<Checked> {
    ensure!(
        inputs.len() <= MAX_CONFIGS,
        "there are {} MachineConfigs, and the limit is {MAX_CONFIGS}",
        inputs.len()
    );

    let mut ordered: Vec<&Input> = inputs.iter().collect();
    ordered.sort_by_key(|input| input.merge_order());

    let mut budget = Budget::default();
    let mut specs = Vec::new();
    let mut errors = Errors::default();
    for input in ordered {
        match decode::spec(input, &mut budget) {
            Ok(spec) => specs.push(spec),
            Err(found) => errors.add_all(found),
        }
        if errors.is_full() {
            break;
        }
    }
    errors.into_result()?;

    Ok(Checked { specs, budget })
}

impl Checked {
    /// What must be fetched before [`Self::merge`].
    pub fn remotes(&self) -> Vec<&Remote> {
        self.specs.iter().flat_map(decode::Spec::remotes).collect()
    }

    /// Those that need no merge.
    pub fn warnings(&self) -> impl Iterator<Item = &String> {
        self.specs.iter().flat_map(|spec| &spec.warnings)
    }

    pub fn merge(self, fetched: &Fetched) -> Result<Rendering> {
        merge::merge(self.specs, fetched, self.budget)
    }
}
