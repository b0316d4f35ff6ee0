//! What `render` and `build` share: choosing MachineConfigs from files, and merging them.
//!
//! This does for files what a cluster does for its objects: it selects by pool, and keeps one of
//! each object.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::input;
use crate::api::pool::{PoolSpec, selects};
use crate::api::{names, some_of};
use crate::build::render::Renderer;
use crate::config::{Input, Rendering, documents};

/// The flags that `render` and `build` share.
#[derive(clap::Args)]
pub struct OfflineArgs {
    /// YAML or JSON files, directories of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Use only the MachineConfigs that this pool selects
    #[arg(long, value_name = "POOL")]
    pool: Option<String>,
    /// Fetch remote sources whose URL starts with this
    #[arg(long, value_name = "PREFIX")]
    allow_remote: Vec<String>,
}

impl OfflineArgs {
    /// The pool that the result is named for.
    pub fn pool(&self) -> &str {
        self.pool.as_deref().unwrap_or("worker")
    }

    pub async fn render(&self) -> Result<Rendering> {
        let objects = input::read(&self.files)?;
        let mut configs = objects.configs;
        let mut warnings = objects.warnings;

        let cure = warnings
            .first()
            .map_or("check the kind and the file names", String::as_str);
        ensure!(
            !configs.is_empty(),
            "{}: no MachineConfig is there; {cure}",
            self.file_names()
        );

        if let Some(pool) = &self.pool {
            warnings.extend(unlabelled_warnings(&configs, pool));
            keep_selected(&mut configs, pool, &objects.others)?;
        }
        warnings.extend(same_name_warnings(&configs));
        drop_repeats(&mut configs);

        let renderer = Renderer::new(self.allow_remote.clone());
        let mut rendering = renderer.render(&configs).await?;
        rendering.warnings.extend(warnings);
        Ok(rendering)
    }

    fn file_names(&self) -> String {
        let names = self.files.iter().map(|path| path.display().to_string());

        some_of(&names.collect::<Vec<_>>(), 3)
    }
}

/// By the selector of a MachineConfigPool among `others`, or else by the usual roles.
fn keep_selected(configs: &mut Vec<Input>, pool: &str, others: &[Value]) -> Result<()> {
    let given = others.iter().rfind(|object| {
        documents::kind(object) == "MachineConfigPool" && object["metadata"]["name"] == pool
    });

    match given {
        Some(object) => {
            let spec: PoolSpec = serde_json::from_value(object["spec"].clone())
                .with_context(|| format!("MachineConfigPool {pool}: spec"))?;
            let selector = spec.machine_config_selector.as_ref();
            configs.retain(|config| selects(selector, &config.labels));
        }
        None => configs.retain(|config| has_usual_role(config, pool)),
    }

    ensure!(
        !configs.is_empty(),
        "pool {pool} selects none of the MachineConfigs; label them {}: {pool}",
        names::ROLE
    );
    Ok(())
}

/// A pool takes the role of its own name, and outside the control plane also `worker`.
fn has_usual_role(config: &Input, pool: &str) -> bool {
    let Some(role) = config.labels.get(names::ROLE) else {
        return false;
    };
    let is_control_plane = matches!(pool, "master" | "arbiter");

    role == pool || (role == "worker" && !is_control_plane)
}

fn unlabelled_warnings(configs: &[Input], pool: &str) -> Vec<String> {
    let mut warnings = Vec::new();
    for config in configs.iter().filter(|config| config.labels.is_empty()) {
        warnings.push(format!(
            "{}: has no label {}, so pool {pool} does not select it",
            config.title(),
            names::ROLE
        ));
    }
    warnings
}

fn same_name_warnings(configs: &[Input]) -> Vec<String> {
    let mut by_name: BTreeMap<&str, &Input> = BTreeMap::new();
    let mut warnings = Vec::new();

    for config in configs {
        if let Some(earlier) = by_name.insert(&config.name, config)
            && earlier.spec != config.spec
        {
            warnings.push(format!(
                "{}: {} has one of that name too; both are merged, but a cluster would keep one",
                config.title(),
                earlier.origin.as_deref().unwrap_or_default()
            ));
        }
    }
    warnings
}

/// The same object given twice is one object.
fn drop_repeats(configs: &mut Vec<Input>) {
    configs.sort_by_key(|config| (config.name.clone(), config.origin.clone()));
    configs.dedup_by(|a, b| a.name == b.name && a.labels == b.labels && a.spec == b.spec);
}
