//! Takes a MachineConfig that was read from a file apart into an [`Input`].
//!
//! No API server has checked such an object, so its top level is checked here.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::config::documents::pointer_to;
use crate::config::errors::Errors;
use crate::config::input::{Input, Origin};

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

/// The name is empty if the object has none.
pub fn input(mut object: Value, mut origin: Origin) -> (Input, Errors) {
    let spec = object["spec"].take();
    let metadata = &object["metadata"];
    let strays = unknown_fields(&object);
    origin.annotations = texts(&metadata["annotations"]);

    let mut errors = Errors::default();
    let mut refuse = |pointer: &str, problem: String| {
        errors.add(format!("{}: {problem}", origin.position.join(pointer)));
    };

    let name = &metadata["name"];
    if !name.is_null() && !name.is_string() {
        let problem = format!("metadata.name is {name}, not a string; put it in quotes");
        refuse("/metadata/name", problem);
    }
    for stray in strays.iter().filter(|field| is_misplaced(field, &spec)) {
        let problem = format!(
            "{stray} is not a top-level field of a MachineConfig; \
             check its spelling, or indent it under spec"
        );
        refuse(&pointer_to("", stray), problem);
    }

    let input = Input {
        name: name.as_str().unwrap_or_default().to_owned(),
        origin: Some(origin),
        labels: texts(&metadata["labels"]),
        spec,
        strays,
    };
    (input, errors)
}

/// A mapping's values as text.
fn texts(mapping: &Value) -> BTreeMap<String, String> {
    let mut texts = BTreeMap::new();
    for (key, value) in mapping.as_object().into_iter().flatten() {
        let text = match value {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        texts.insert(key.clone(), text);
    }

    texts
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
