//! The part of the spec that a BuildConfig and its Builds both have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::volume::Volume;
use crate::api::parsed::or_empty;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildSpec {
    #[serde(deserialize_with = "or_empty")]
    source: Source,
    #[serde(deserialize_with = "or_empty")]
    strategy: Strategy,
    #[serde(deserialize_with = "or_empty")]
    output: Output,
    /// Passed to the build's pod as they are.
    #[serde(deserialize_with = "or_empty")]
    pub resources: Map<String, Value>,
    pub node_selector: Option<BTreeMap<String, String>>,
    pub completion_deadline_seconds: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    #[serde(deserialize_with = "or_empty")]
    dockerfile: String,
    git: Option<Value>,
    #[serde(deserialize_with = "or_empty")]
    secrets: Vec<Value>,
    #[serde(deserialize_with = "or_empty")]
    config_maps: Vec<Value>,
    #[serde(deserialize_with = "or_empty")]
    images: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Strategy {
    #[serde(deserialize_with = "or_empty")]
    docker_strategy: DockerStrategy,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct DockerStrategy {
    #[serde(deserialize_with = "or_empty")]
    build_args: Vec<BuildArg>,
    no_cache: Option<bool>,
    #[serde(deserialize_with = "or_empty")]
    volumes: Vec<StrategyVolume>,
    #[serde(deserialize_with = "or_empty")]
    env: Vec<Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BuildArg {
    pub name: String,
    #[serde(deserialize_with = "or_empty")]
    pub value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct StrategyVolume {
    source: VolumeSource,
    #[serde(deserialize_with = "or_empty")]
    mounts: Vec<VolumeMount>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeSource {
    secret: Option<Named>,
    config_map: Option<Named>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct VolumeMount {
    destination_path: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Named {
    #[serde(alias = "secretName")]
    name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub(super) struct Output {
    pub to: Option<OutputImage>,
}

/// A spec has the name, and a status the digest.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct OutputImage {
    name: String,
    pub image_digest: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StrategyOptions {
    #[serde(deserialize_with = "or_empty", skip_serializing_if = "Vec::is_empty")]
    pub build_args: Vec<BuildArg>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_cache: Option<bool>,
}

impl BuildSpec {
    pub fn dockerfile(&self) -> &str {
        &self.source.dockerfile
    }

    /// The tag that the build pushes to.
    pub fn output(&self) -> &str {
        self.output.to.as_ref().map_or("", |to| &to.name)
    }

    pub fn options(&self) -> StrategyOptions {
        let strategy = &self.strategy.docker_strategy;

        StrategyOptions {
            build_args: strategy.build_args.clone(),
            no_cache: strategy.no_cache,
        }
    }

    /// One for each mount.
    pub fn volumes(&self) -> Vec<Volume> {
        let mut volumes = Vec::new();

        for StrategyVolume { source, mounts } in &self.strategy.docker_strategy.volumes {
            let object = source.secret.as_ref().or(source.config_map.as_ref());

            volumes.extend(mounts.iter().map(|mount| Volume {
                is_secret: source.secret.is_some(),
                source: object.map(|object| object.name.clone()).unwrap_or_default(),
                path: mount.destination_path.clone(),
            }));
        }

        volumes
    }

    /// What `spec.source` puts into the build's context.
    pub fn context(&self) -> Vec<Volume> {
        let source = |is_secret: bool, field: &str, entry: &Value| Volume {
            is_secret,
            source: entry[field]["name"].as_str().unwrap_or_default().to_owned(),
            path: entry["destinationDir"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
        };

        let config_maps = self.source.config_maps.iter();
        let secrets = self.source.secrets.iter();
        config_maps
            .map(|entry| source(false, "configMap", entry))
            .chain(secrets.map(|entry| source(true, "secret", entry)))
            .collect()
    }

    /// The first field that is set and that only OpenShift's builder understands.
    pub fn foreign_field(&self) -> Option<&'static str> {
        let source = &self.source;
        let fields = [
            ("spec.source.git", source.git.is_some()),
            ("spec.source.secrets", !source.secrets.is_empty()),
            ("spec.source.configMaps", !source.config_maps.is_empty()),
            // The first is laminate's own.
            ("spec.source.images", source.images.len() > 1),
            (
                "spec.strategy.dockerStrategy.env",
                !self.strategy.docker_strategy.env.is_empty(),
            ),
        ];

        fields
            .into_iter()
            .find(|(_, is_set)| *is_set)
            .map(|(field, _)| field)
    }
}
