//! Objects that tests create, and ways to read the ones they get back.

use serde_json::{Value, json};

/// The prefix of the MCO's labels and annotations.
pub const MCO: &str = "machineconfiguration.openshift.io";

/// A MachineConfig with any spec.
pub fn machine_config(name: &str, role: &str, spec: Value) -> Value {
    json!({
        "apiVersion": format!("{MCO}/v1"),
        "kind": "MachineConfig",
        "metadata": {"name": name, "labels": {format!("{MCO}/role"): role}},
        "spec": spec,
    })
}

/// A MachineConfig that writes `(path, contents)` pairs with mode 0644.
pub fn files_config(name: &str, role: &str, files: &[(&str, &str)]) -> Value {
    let file = |(path, text): &(&str, &str)| json!({"path": path, "mode": 0o644, "contents": {"source": data_url(text)}});
    let files: Vec<Value> = files.iter().map(file).collect();
    machine_config(
        name,
        role,
        json!({"config": {"ignition": {"version": "3.4.0"}, "storage": {"files": files}}}),
    )
}

pub fn data_url(contents: impl AsRef<[u8]>) -> String {
    let escape = |byte: &u8| {
        if byte.is_ascii_alphanumeric() {
            char::from(*byte).to_string()
        } else {
            format!("%{byte:02X}")
        }
    };
    format!(
        "data:,{}",
        contents.as_ref().iter().map(escape).collect::<String>()
    )
}

/// A pool, not yet labelled, of the nodes and MachineConfigs whose role is its name.
pub fn pool(name: &str) -> Value {
    json!({
        "apiVersion": format!("{MCO}/v1"),
        "kind": "MachineConfigPool",
        "metadata": {"name": name},
        "spec": {
            "machineConfigSelector": {"matchLabels": {format!("{MCO}/role"): name}},
            "nodeSelector": {"matchLabels": {format!("node-role.kubernetes.io/{name}"): ""}},
        },
    })
}

/// An annotation, or the empty string. `mco/` stands for the MCO's prefix.
pub fn annotation(object: &Value, key: &str) -> String {
    let key = key
        .strip_prefix("mco/")
        .map_or_else(|| key.to_owned(), |name| format!("{MCO}/{name}"));
    object["metadata"]["annotations"][key]
        .as_str()
        .unwrap_or_default()
        .to_owned()
}

/// The status condition of this type, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"]
        .as_array()
        .into_iter()
        .flatten();
    conditions
        .find(|condition| condition["type"] == kind)
        .unwrap_or(&Value::Null)
}

pub fn holds(object: &Value, kind: &str) -> bool {
    condition(object, kind)["status"] == "True"
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// Lays `patch` over `target`, as a JSON merge patch does.
pub fn merge(target: &mut Value, patch: &Value) {
    let (Some(fields), Some(changes)) = (target.as_object_mut(), patch.as_object()) else {
        *target = patch.clone();
        return;
    };
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            merge(fields.entry(key).or_insert(Value::Null), change);
        }
    }
}
