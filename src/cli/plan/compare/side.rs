//! One of the two sets of files that are compared, as the controller would take it in.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::{Value, json};

use crate::api::build::{self, Platform};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::pool::{MachineConfigPool, PoolSpec};
use crate::api::settings::Settings;
use crate::api::{sha256_hex, stream};
use crate::build::render::{Prepared, Renderer};
use crate::cli::input::node_files::NodeFiles;
use crate::cli::input::offline;
use crate::cluster::sealing::ClusterKey;
use crate::config::files::Objects;
use crate::plan::build::facts::ImageFacts;
use crate::plan::build::stages::{self, Stage, Stages};

pub struct Side {
    /// With only the configs that the pool selects.
    pub given: Objects,
    /// The specs of the others, by name.
    unselected: BTreeMap<String, Value>,
    pub spec: LayeredPoolSpec,
    pub prepared: Prepared,
    pub stages: Stages,
    pub own: NodeFiles,
}

/// What is the same for both sides.
pub struct Reader<'a> {
    pub pool: &'a str,
    pub renderer: Renderer,
    /// It names the secrets, so that a changed one shows as changed.
    pub key: ClusterKey,
}

impl Reader<'_> {
    /// `fallback` is the pool's spec if the files have no LayeredPool.
    pub async fn side(&self, mut given: Objects, fallback: &LayeredPoolSpec) -> Result<Side> {
        let name = self.pool;
        let unselected = offline::keep_selected(&mut given, name)?;
        let unselected = unselected
            .into_iter()
            .map(|config| (config.name, config.spec));
        given
            .warnings
            .extend(offline::same_name_warnings(&given.configs));
        offline::drop_repeats(&mut given.configs);

        let spec = match given.find("LayeredPool", name) {
            Some(layered) => layered.spec()?,
            None => fallback.clone(),
        };
        let prepared = self
            .renderer
            .prepare(name, &spec, &given.configs, &self.key)
            .await?;

        let mut pool = MachineConfigPool::new(name, PoolSpec::default());
        if let Some(given) = given.find("MachineConfigPool", name) {
            let labels = given.object["metadata"]["labels"].clone();
            pool.metadata.labels = serde_json::from_value(labels).unwrap_or_default();
        }

        let custom = given.find("BuildConfig", &build::config_name(name, stream::CUSTOM));
        let facts = ImageFacts {
            pool: &pool,
            layered: &LayeredPool::new(name, spec.clone()),
            rendered: &prepared.rendered,
            mco_base: None,
            previous: None,
            architectures: &spec.architectures,
            dockerfile: custom
                .and_then(|custom| custom.object["spec"]["source"]["dockerfile"].as_str()),
            is_earlier_making_image: false,
        };
        let stages = stages::list(&facts, None, &Settings::default(), Platform::Crd)?;

        Ok(Side {
            own: NodeFiles::read(&given, name, &spec.secret_paths)?,
            given,
            unselected: unselected.collect(),
            spec,
            prepared,
            stages,
        })
    }
}

impl Side {
    /// The base that the files name, if they name one.
    pub fn base(&self) -> Option<&str> {
        let of_configs = self.prepared.rendered.os_image_url.as_deref();

        self.spec.base_image.as_deref().or(of_configs)
    }

    /// The names of the configs that the pool does not select, and that differ on the other side.
    pub fn changed_elsewhere<'a>(&'a self, other: &'a Self) -> Vec<&'a String> {
        let names: BTreeSet<&String> = self
            .unselected
            .keys()
            .chain(other.unselected.keys())
            .collect();
        let differs = |name: &&String| self.unselected.get(*name) != other.unselected.get(*name);

        names.into_iter().filter(differs).collect()
    }

    /// Lowest first.
    pub fn stages(&self) -> [&Stage; 2] {
        [&self.stages.of_packages, &self.stages.custom]
    }

    pub fn has_build(&self) -> bool {
        self.stages().iter().any(|stage| stage.dockerfile.is_some())
    }

    /// All that the files say of a build, but for the image below it. Null if it does not run.
    pub fn build_inputs(&self, stage: &Stage) -> Value {
        let Some(dockerfile) = &stage.dockerfile else {
            return Value::Null;
        };

        let config = self.given.find("BuildConfig", &stage.config);
        let context = stage.context.iter().map(|volume| {
            let kind = if volume.is_secret {
                "Secret"
            } else {
                "ConfigMap"
            };
            let source = self.given.find(kind, &volume.source);
            let files = source.map(|source| {
                ["data", "binaryData", "stringData"].map(|field| &source.object[field])
            });

            json!([volume.to_json(), files])
        });

        json!({
            "dockerfile": dockerfile,
            "visible": sha256_hex(&stage.visible.to_bytes()),
            "architectures": stage.architectures,
            "strategy": config.map(|config| &config.object["spec"]["strategy"]),
            "context": context.collect::<Vec<_>>(),
        })
    }
}
