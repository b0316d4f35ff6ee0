//! Reads the spec of an object in a file into its type, and checks laminate's own as the API
//! server would. With no cluster, nothing else would find a misspelt `secretPaths`.

use std::sync::LazyLock;

use anyhow::{Result, anyhow};
use kube::CustomResourceExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use serde_path_to_error::Segment;

use super::{Other, title};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::node_config::{self, NodeConfig, NodeConfigSpec};
use crate::config::documents::{self, pointer_to};

impl Other {
    /// Null is absence, as for `kubectl apply`.
    pub fn spec<T: DeserializeOwned>(&self) -> Result<T> {
        let mut spec = json!({});
        if !self.object["spec"].is_null() {
            json_patch::merge(&mut spec, &self.object["spec"]);
        }

        serde_path_to_error::deserialize(spec).map_err(|error| {
            let keys = error.path().iter().map(|segment| match segment {
                Segment::Seq { index } => index.to_string(),
                other => other.to_string(),
            });
            let keys: Vec<String> = keys.collect();

            anyhow!(self.message(&keys, &error.inner().to_string()))
        })
    }

    /// For the kinds that laminate itself defines.
    pub(super) fn spec_warnings(&self) -> Vec<String> {
        static OF_POOL: LazyLock<Value> = LazyLock::new(|| json!(LayeredPool::crd()));
        static OF_NODES: LazyLock<Value> = LazyLock::new(|| json!(NodeConfig::crd()));

        match documents::kind(&self.object) {
            "LayeredPool" => self.warnings_by::<LayeredPoolSpec>(&OF_POOL),
            node_config::KIND if self.object["apiVersion"] == node_config::API_VERSION => {
                self.warnings_by::<NodeConfigSpec>(&OF_NODES)
            }
            _ => Vec::new(),
        }
    }

    fn warnings_by<T: DeserializeOwned>(&self, crd: &Value) -> Vec<String> {
        let schema = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"];

        let mut warnings = Vec::new();
        self.find_unknown_fields(&self.object["spec"], schema, &[], &mut warnings);
        if let Err(error) = self.spec::<T>() {
            warnings.push(error.to_string());
        }

        warnings
    }

    /// `keys` lead from the spec to `value`.
    fn find_unknown_fields(
        &self,
        value: &Value,
        schema: &Value,
        keys: &[String],
        warnings: &mut Vec<String>,
    ) {
        let and = |key: String| [keys, &[key]].concat();

        for (index, item) in value.as_array().into_iter().flatten().enumerate() {
            self.find_unknown_fields(item, &schema["items"], &and(index.to_string()), warnings);
        }

        // A mapping without a list of fields, such as labels, takes any key.
        let Some(known) = schema["properties"].as_object() else {
            return;
        };
        for (key, field) in value.as_object().into_iter().flatten() {
            let keys = and(key.clone());

            match known.get(key) {
                Some(schema) => self.find_unknown_fields(field, schema, &keys, warnings),
                None => warnings.push(self.message(
                    &keys,
                    "unknown field, which has no effect; check its spelling and indentation",
                )),
            }
        }
    }

    /// About the field that `keys` lead to from the spec.
    fn message(&self, keys: &[String], problem: &str) -> String {
        let mut pointer = "/spec".to_owned();
        let mut field = "spec".to_owned();

        for key in keys {
            pointer = pointer_to(&pointer, key);
            field = match key.parse::<usize>() {
                Ok(index) => format!("{field}[{index}]"),
                Err(_) => format!("{field}.{key}"),
            };
        }

        let position = self.position.join(&pointer);
        format!("{position}: {}: {field}: {problem}", title(&self.object))
    }
}
