//! The reference of resource fields, from the schemas that `install` gives the API server.

use serde_json::Value;

use super::{code_list, prose, table};
use crate::install::crds;

const INTRODUCTION: &str = "\
# Resources

To look up a field of one of laminate's kinds, find it here or ask the cluster:

```sh
kubectl explain layeredpool.spec.rollout.canary
```

MachineConfig and MachineConfigPool are the MCO's kinds; see [Configs](../configs.md). ImageStream, BuildConfig and Build
are OpenShift's; see [Builds](../builds.md).";

pub fn page() -> Vec<String> {
    let mut blocks = vec![INTRODUCTION.to_owned()];

    for crd in crds::own().unwrap() {
        let version = &crd["spec"]["versions"][0];
        let schema = &version["schema"]["openAPIV3Schema"];

        blocks.push(format!("## {}", text(&crd["spec"]["names"]["kind"])));
        blocks.push(format!(
            "{} Its `apiVersion` is `{}/{}`, and its scope is {}.",
            prose(text(&schema["description"])),
            text(&crd["spec"]["group"]),
            text(&version["name"]),
            text(&crd["spec"]["scope"]),
        ));

        for part in ["spec", "status"] {
            let mut rows = Vec::new();
            add_fields(part, &schema["properties"][part], &mut rows);

            if !rows.is_empty() {
                blocks.push(table(["Field", "Type", "Meaning"], rows));
            }
        }
    }

    blocks
}

/// Adds a row for every field beneath `parent`, which has this schema.
fn add_fields(parent: &str, schema: &Value, rows: &mut Vec<[String; 3]>) {
    let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);

    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{parent}.{name}");
        let is_required = required.iter().any(|required| required == name);
        rows.push([
            format!("`{path}`"),
            type_of(field),
            meaning(&path, field, is_required),
        ]);

        add_fields(&path, field, rows);
        add_fields(&format!("{path}[]"), &field["items"], rows);
        add_fields(&format!("{path}.*"), &field["additionalProperties"], rows);
    }
}

fn type_of(field: &Value) -> String {
    let values = &field["additionalProperties"];

    match text(&field["type"]) {
        "array" => format!("list of {}", type_of(&field["items"])),
        "object" if values.is_object() => format!("map of {}", type_of(values)),
        "" if field["x-kubernetes-int-or-string"] == true => "integer or string".to_owned(),
        "string" if field["format"] == "date-time" => "time".to_owned(),
        other => other.to_owned(),
    }
}

fn meaning(path: &str, field: &Value, is_required: bool) -> String {
    let mut sentences = vec![text(&field["description"]).to_owned()];

    if let Some(choices) = field["enum"]
        .as_array()
        .or(field["items"]["enum"].as_array())
    {
        let names = choices.iter().filter_map(Value::as_str);
        sentences.push(format!("One of {}.", code_list(names)));
    }

    // Nobody writes a status.
    if path.starts_with("spec.") {
        match &field["default"] {
            _ if is_required => sentences.push("Required.".to_owned()),
            Value::String(word) if !word.is_empty() => {
                sentences.push(format!("Default: `{word}`."))
            }
            Value::Number(number) => sentences.push(format!("Default: `{number}`.")),
            Value::Bool(flag) => sentences.push(format!("Default: `{flag}`.")),
            Value::Array(items) if !items.is_empty() => {
                sentences.push(format!("Default: {}.", code_list(items.iter().map(text))));
            }
            _ => {}
        }
    }

    sentences.join(" ")
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
