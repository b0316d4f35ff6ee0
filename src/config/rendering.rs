//! The result of a merge: the rendered config, and what people are told of how it came about.
//!
//! Only the rendered config reaches an image. The rest is for `render`, `blame` and status.

use std::collections::BTreeMap;

use serde::Serialize;

use super::rendered::Rendered;

/// The key in [`Rendering::suppliers`] for SSH keys, whose paths depend on the base.
pub const SSH_KEYS: &str = "sshAuthorizedKeys";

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
