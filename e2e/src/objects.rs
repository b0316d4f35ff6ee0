//! Objects that tests create, and ways to read the ones they get back.
//!
//! All are plain JSON. The lab shares no type with laminate, so it sees what a user would see.

use serde_json::{Value, json};

use crate::{Run, tools};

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
    let mut entries = Vec::new();
    for (path, text) in files {
        entries.push(json!({
            "path": path,
            "mode": 0o644,
            "contents": {"source": data_url(text)},
        }));
    }

    let config = json!({
        "ignition": {"version": "3.4.0"},
        "storage": {"files": entries},
    });
    machine_config(name, role, json!({"config": config}))
}

pub fn data_url(contents: impl AsRef<[u8]>) -> String {
    let mut url = String::from("data:,");

    for &byte in contents.as_ref() {
        if byte.is_ascii_alphanumeric() {
            url.push(char::from(byte));
        } else {
            url += &format!("%{byte:02X}");
        }
    }
    url
}

/// The text of an entry of Ignition's `storage.files`, which laminate has written in base64.
pub fn file_contents(file: &Value) -> anyhow::Result<String> {
    let source = text(&file["contents"]["source"]);
    let encoded = source.trim_start_matches("data:;base64,");

    let mut decode = tools::command("base64");
    Ok(decode.arg("-d").run_with(encoded.as_bytes())? + "\n")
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

pub fn layered_pool(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "laminate.dev/v1alpha1",
        "kind": "LayeredPool",
        "metadata": {"name": name},
        "spec": spec,
    })
}

pub fn node_config(name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "laminate.dev/v1alpha1",
        "kind": "NodeConfig",
        "metadata": {"name": name},
        "spec": spec,
    })
}

pub fn secret(name: &str, entries: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "stringData": entries,
    })
}

/// A LayeredPool's `disruption`, under which a change to `path` needs no action.
pub fn no_action_for(path: &str) -> Value {
    json!({"files": [{"path": path, "actions": [{"type": "None"}]}]})
}

/// An annotation, or the empty string. `mco/` stands for the MCO's prefix.
pub fn annotation(object: &Value, key: &str) -> String {
    let key = match key.strip_prefix("mco/") {
        Some(name) => format!("{MCO}/{name}"),
        None => key.to_owned(),
    };

    text(&object["metadata"]["annotations"][key]).to_owned()
}

/// The status condition of this type, or null.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let conditions = items(&object["status"]["conditions"]);
    let found = conditions.iter().find(|found| found["type"] == kind);

    found.unwrap_or(&Value::Null)
}

pub fn holds(object: &Value, kind: &str) -> bool {
    condition(object, kind)["status"] == "True"
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

/// A string, or the empty one for any other value.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// An array's items, or none for any other value.
pub fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        _ => &[],
    }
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

/// `login` is `user:password` in base64.
pub fn login_secret(name: &str, host: &str, login: &str) -> Value {
    let logins = json!({"auths": {host: {"auth": login}}});

    json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": name},
        "type": "kubernetes.io/dockerconfigjson",
        "stringData": {".dockerconfigjson": logins.to_string()},
    })
}

/// A suspended CronJob in laminate's namespace, for a gate or a check. Its Jobs run `script` once.
pub fn cron_job(name: &str, image: &str, script: &str) -> Value {
    let container = json!({"name": name, "image": image, "command": ["/usr/bin/sh", "-c", script]});
    let pod = json!({"spec": {"restartPolicy": "Never", "containers": [container]}});

    json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": name, "namespace": crate::NAMESPACE},
        "spec": {
            "schedule": "@yearly",
            "suspend": true,
            "jobTemplate": {"spec": {"backoffLimit": 0, "template": pod}},
        },
    })
}

/// Another operator's kind, in version `v1`.
pub fn schemaless_crd(group: &str, kind: &str, scope: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}});

    json!({
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]},
    })
}
