//! A MachineConfig as it arrives, from a file or from the cluster, before `decode` checks it.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

use super::documents::Position;
use crate::api::names;

/// One MachineConfig, unchecked.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Input {
    pub name: String,
    /// `None` for one from the cluster.
    pub origin: Option<Origin>,
    pub labels: BTreeMap<String, String>,
    pub spec: Value,
    /// Top-level fields that a MachineConfig does not have, such as Kustomize's `$patch`.
    pub strays: Vec<String>,
}

/// Where a config stands in a file, and how it was written there.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin {
    pub position: Position,
    pub form: Form,
    /// They mean nothing to a render, and `convert` hands them on.
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    MachineConfig,
    Butane,
    Ignition,
}

/// How messages name a config.
#[derive(Clone, Debug, Default)]
pub struct Title {
    name: String,
    origin: Option<Origin>,
    is_node_config: bool,
}

impl Input {
    pub fn title(&self) -> Title {
        Title {
            name: self.name.clone(),
            origin: self.origin.clone(),
            is_node_config: false,
        }
    }

    pub fn form(&self) -> Form {
        form_of(self.origin.as_ref())
    }

    /// The name of its file, or nothing.
    pub fn file(&self) -> &str {
        let origin = self.origin.as_ref();

        origin.map_or("", |origin| origin.position.file())
    }

    /// A sort key for the MCO's order: worker's configs first, so that a custom pool's override
    /// them, and then by name.
    pub(super) fn merge_order(&self) -> (bool, &str) {
        let role = self.labels.get(names::ROLE);
        let is_worker = role.is_some_and(|role| role == "worker");

        (!is_worker, &self.name)
    }
}

impl Origin {
    pub fn new(position: Position, form: Form) -> Self {
        Self {
            position,
            form,
            annotations: BTreeMap::new(),
        }
    }
}

impl Title {
    pub fn of_node_config(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            origin: None,
            is_node_config: true,
        }
    }

    pub fn form(&self) -> Form {
        form_of(self.origin.as_ref())
    }

    /// With the line of what this JSON pointer names in the config, as it was written.
    pub fn at(&self, pointer: &str) -> String {
        let name = &self.name;
        if self.is_node_config {
            return format!("NodeConfig {name}");
        }
        let Some(origin) = &self.origin else {
            return format!("MachineConfig {name}");
        };

        let position = origin.position.join(pointer);
        match origin.form {
            Form::MachineConfig => format!("{position}: MachineConfig {name}"),
            Form::Butane | Form::Ignition => position.to_string(),
        }
    }

    /// How the number or boolean at this pointer was typed.
    pub fn spelling(&self, pointer: &str) -> Option<&str> {
        self.origin.as_ref()?.position.spelling(pointer)
    }
}

impl fmt::Display for Title {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.at(""))
    }
}

fn form_of(origin: Option<&Origin>) -> Form {
    origin.map_or(Form::MachineConfig, |origin| origin.form)
}
