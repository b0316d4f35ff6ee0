//! A BuildConfig, and the Build that a request makes of it.

use std::collections::BTreeMap;

use kube::api::{DynamicObject, ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::run::Phase;
use super::spec::{BuildSpec, StrategyOptions};
use super::volume::Volume;
use super::{CONFIG_NAME, NUMBER};
use crate::api::parsed::{field_or_default, or_empty};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct BuildConfig {
    pub api_version: String,
    pub metadata: ObjectMeta,
    pub spec: BuildSpec,
    /// The spec as it is stored, for copying and hashing.
    pub raw_spec: Value,
    pub last_version: u64,
    /// Why `spec` cannot be read. It then looks empty, and must not be taken for that.
    pub problem: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ConfigStatus {
    last_version: u64,
}

/// What is asked of a BuildConfig for one Build.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildRequest {
    /// laminate's own say what an image may be used for, so none is taken from a client.
    #[serde(skip)]
    pub annotations: BTreeMap<&'static str, String>,
    /// The pool's `buildContext`, which its BuildConfig does not have.
    #[serde(skip)]
    pub context: Vec<Volume>,
    #[serde(deserialize_with = "or_empty")]
    pub docker_strategy_options: StrategyOptions,
    #[serde(deserialize_with = "or_empty")]
    pub triggered_by: Vec<Value>,
}

impl From<DynamicObject> for BuildConfig {
    fn from(mut object: DynamicObject) -> Self {
        let spec = field_or_default::<BuildSpec>(&object, "BuildConfig", "spec");
        let status = field_or_default::<ConfigStatus>(&object, "BuildConfig", "status");

        Self {
            api_version: object.types.unwrap_or_default().api_version,
            metadata: object.metadata,
            problem: spec.as_ref().err().cloned(),
            spec: spec.unwrap_or_default(),
            raw_spec: object
                .data
                .get_mut("spec")
                .map(Value::take)
                .unwrap_or_default(),
            last_version: status.unwrap_or_default().last_version,
        }
    }
}

impl BuildConfig {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// The Build that OpenShift would make of this and a request.
    pub fn instantiate(&self, number: u64, request: &BuildRequest) -> Value {
        let name = self.name();
        let spec = &self.raw_spec;

        let mut labels = self.metadata.labels.clone().unwrap_or_default();
        let short_name = format!("{name:.63}");
        labels.insert(
            CONFIG_NAME.to_owned(),
            short_name.trim_end_matches(['-', '.']).to_owned(),
        );

        let mut annotations = request.annotations.clone();
        annotations.insert(CONFIG_NAME, name.to_owned());
        annotations.insert(NUMBER, number.to_string());

        let owner = json!({
            "apiVersion": self.api_version,
            "kind": "BuildConfig",
            "name": name,
            "uid": self.metadata.uid,
            "controller": true,
        });

        json!({
            "apiVersion": self.api_version,
            "kind": "Build",
            "metadata": {
                "name": format!("{name}-{number}"),
                "labels": labels,
                "annotations": annotations,
                "ownerReferences": [owner],
            },
            "spec": {
                "source": spec["source"],
                "strategy": {
                    "type": "Docker",
                    "dockerStrategy": self.strategy_with(&request.docker_strategy_options),
                },
                "output": spec["output"],
                "resources": spec["resources"],
                "nodeSelector": spec["nodeSelector"],
                "completionDeadlineSeconds": spec["completionDeadlineSeconds"],
                "triggeredBy": request.triggered_by,
            },
            "status": {
                "phase": Phase::New,
                "config": {
                    "kind": "BuildConfig",
                    "namespace": self.metadata.namespace,
                    "name": name,
                },
            },
        })
    }

    /// `spec.strategy.dockerStrategy` as it is stored.
    pub fn raw_strategy(&self) -> &Value {
        &self.raw_spec["strategy"]["dockerStrategy"]
    }

    fn strategy_with(&self, options: &StrategyOptions) -> Map<String, Value> {
        let mut strategy = self.raw_strategy().as_object().cloned().unwrap_or_default();

        let mut arguments = self.spec.options().build_args;
        arguments.retain(|own| {
            options
                .build_args
                .iter()
                .all(|asked| asked.name != own.name)
        });
        arguments.extend(options.build_args.clone());

        if !options.build_args.is_empty() {
            strategy.insert("buildArgs".to_owned(), json!(arguments));
        }
        if let Some(no_cache) = options.no_cache {
            strategy.insert("noCache".to_owned(), json!(no_cache));
        }

        strategy
    }
}

impl BuildRequest {
    /// `why` is shown by `oc describe`.
    pub fn because(why: &str) -> Self {
        Self {
            triggered_by: vec![json!({"message": why})],
            ..Self::default()
        }
    }
}
