//! Takes a MachineConfig that was read from a file apart into an [`Input`].
//!
//! No API server has checked such an object, so its top level is checked here.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use serde_json::Value;

use crate::config::input::Input;

const TOP_LEVEL_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
/// `spec` itself is here to catch it in another case.
const SPEC_FIELDS: [&str; 7] = [
    "spec",
    "config",
    "kernelArguments",
    "extensions",
    "kernelType",
    "fips",
    "osImageURL",
];

/// A MachineConfig as an input. One without a name gets `fallback`.
pub fn input(mut object: Value, origin: &str, fallback: &str) -> Result<Input> {
    let name = name(&object)?.unwrap_or(fallback).to_owned();
    let labels = labels(&object);
    let strays = unknown_fields(&object);
    let spec = object["spec"].take();

    if let Some(stray) = strays.iter().find(|field| is_misplaced(field, &spec)) {
        bail!(
            "MachineConfig {name}: {stray} is not a top-level field; \
             check its spelling, or indent it under spec"
        );
    }

    Ok(Input {
        name,
        origin: Some(origin.to_owned()),
        labels,
        spec,
        strays,
    })
}

fn name(object: &Value) -> Result<Option<&str>> {
    match object.pointer("/metadata/name") {
        None | Some(Value::Null) => Ok(None),
        Some(Value::String(name)) if name.is_empty() => Ok(None),
        Some(Value::String(name)) => Ok(Some(name)),
        Some(other) => bail!("metadata.name is {other}, not a string; put it in quotes"),
    }
}

fn labels(object: &Value) -> BTreeMap<String, String> {
    let Some(Value::Object(given)) = object.pointer("/metadata/labels") else {
        return BTreeMap::new();
    };

    let mut labels = BTreeMap::new();
    for (key, value) in given {
        let text = match value {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        labels.insert(key.clone(), text);
    }

    labels
}

fn unknown_fields(object: &Value) -> Vec<String> {
    let Value::Object(fields) = object else {
        return Vec::new();
    };
    let is_unknown = |field: &&String| !TOP_LEVEL_FIELDS.contains(&field.as_str());

    fields.keys().filter(is_unknown).cloned().collect()
}

/// Indentation that slipped puts the spec's fields at the top, and the config would then mean less
/// than it says.
fn is_misplaced(field: &str, spec: &Value) -> bool {
    let belongs_in_spec = SPEC_FIELDS
        .iter()
        .any(|known| known.eq_ignore_ascii_case(field));
    let is_patch_directive = field.starts_with('$');
    let may_be_misspelt_spec = spec.is_null() && !is_patch_directive;

    belongs_in_spec || may_be_misspelt_spec
}
