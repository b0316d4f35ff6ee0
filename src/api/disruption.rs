//! Disruption rules, in the schema of OpenShift's `nodeDisruptionPolicy`, and their verdict.
//!
//! These are the types as users write them in a LayeredPool. `plan::disruption` applies them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What to do instead of a reboot when a file, a unit or the SSH keys change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    /// Which rules apply where the pool has none: the MCO's few, or `Extended` ones for sysctls,
    /// modules, sshd, plain services and more.
    #[serde(skip_serializing_if = "BuiltIn::is_default")]
    pub built_in: BuiltIn,
    /// Rules for paths. The longest path that covers a change wins.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileRule>,
    /// Rules for systemd units.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub units: Vec<UnitRule>,
    /// The rule for SSH keys. Without one, they need no action.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sshkey: Option<SshKeyRule>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum BuiltIn {
    #[default]
    #[serde(rename = "MCO")]
    Mco,
    Extended,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FileRule {
    /// A file, or a directory for everything beneath it, or a glob with `*`, `**` or `?`.
    pub path: String,
    /// What to do, in order. `None` and `Reboot` must stand alone.
    pub actions: Vec<Action>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UnitRule {
    /// A unit, or a glob with `*` or `?`; its drop-ins are covered too.
    pub name: String,
    /// What to do, in order. `None` and `Reboot` must stand alone.
    pub actions: Vec<Action>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SshKeyRule {
    /// What to do, in order. `None` and `Reboot` must stand alone.
    pub actions: Vec<Action>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Action {
    /// What kind of action it is.
    #[serde(rename = "type")]
    pub kind: ActionKind,
    /// For the type `Reload`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reload: Option<Service>,
    /// For the type `Restart`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restart: Option<Service>,
    /// For the type `Start`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start: Option<Service>,
    /// For the type `Stop`, which is taken before the files are written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stop: Option<Service>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ActionKind {
    Reboot,
    Drain,
    Reload,
    Restart,
    DaemonReload,
    None,
    Start,
    Stop,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    /// A unit, such as `chronyd.service`.
    pub service_name: String,
}

/// How much a change disturbs a node: not at all; files and services only; the same after a
/// drain; or a drain and a reboot.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Disruption {
    None,
    Live,
    Drain,
    Reboot,
}

impl Policy {
    pub fn has_globs(&self) -> bool {
        let paths = self.files.iter().map(|rule| &rule.path);
        let names = self.units.iter().map(|rule| &rule.name);

        paths.chain(names).any(|pattern| is_glob(pattern))
    }
}

impl BuiltIn {
    fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

pub fn is_glob(pattern: &str) -> bool {
    pattern.contains(['*', '?'])
}

impl Disruption {
    pub fn needs_drain(self) -> bool {
        self >= Self::Drain
    }
}
