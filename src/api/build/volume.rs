//! The Secrets and ConfigMaps that a build is given, and how a spec lists them.

use serde_json::{Value, json};

use crate::api::sha256_hex;

/// A Secret or ConfigMap for a build, with where it is mounted or lies in the context.
#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    pub is_secret: bool,
    pub source: String,
    pub path: String,
}

impl Volume {
    /// As an entry of `dockerStrategy.volumes`.
    pub fn to_json(&self) -> Value {
        let source = if self.is_secret {
            json!({"type": "Secret", "secret": {"secretName": self.source}})
        } else {
            json!({"type": "ConfigMap", "configMap": {"name": self.source}})
        };
        let name = Self::name_at(&self.path);

        json!({"name": name, "source": source, "mounts": [{"destinationPath": self.path}]})
    }

    /// What laminate calls its volume at this path.
    pub fn name_at(path: &str) -> String {
        format!("v-{:.12}", sha256_hex(path.as_bytes()))
    }
}

/// Adds these to the context of a Build's `spec.source`.
pub fn add_context(source: &mut Value, context: &[Volume]) {
    for volume in context {
        let (list, field) = if volume.is_secret {
            ("secrets", "secret")
        } else {
            ("configMaps", "configMap")
        };

        let mut entries = source[list].as_array().cloned().unwrap_or_default();
        entries.push(json!({field: {"name": volume.source}, "destinationDir": volume.path}));
        source[list] = json!(entries);
    }
}
