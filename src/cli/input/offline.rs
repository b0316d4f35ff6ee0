//! What the commands without a cluster share: choosing MachineConfigs from files, and merging them.
//!
//! This does for files what a cluster does for its objects: it selects by pool, and keeps one of
//! each object.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::ReadArgs;
use super::node_files::NodeFiles;
use crate::api::pool::{PoolSpec, selects};
use crate::api::{names, some_of};
use crate::build::render::Renderer;
use crate::config::files::{Objects, Other};
use crate::config::{Input, Rendering};
use crate::plan::content::share::Index;

pub const DEFAULT_POOL: &str = "worker";

/// The flags that `render` and `build` share.
#[derive(clap::Args)]
pub struct OfflineArgs {
    /// MachineConfig, Butane or Ignition files, directories of them, or - for standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Use only the MachineConfigs that this pool selects
    #[arg(long, value_name = "POOL")]
    pool: Option<String>,
    #[command(flatten)]
    pub read: ReadArgs,
    /// Fetch remote sources whose URL starts with this
    #[arg(long, value_name = "PREFIX")]
    allow_remote: Vec<String>,
}

impl OfflineArgs {
    /// The pool that the result is named for.
    pub fn pool(&self) -> &str {
        self.pool.as_deref().unwrap_or(DEFAULT_POOL)
    }

    /// The pool's config alone.
    pub async fn render(&self) -> Result<Rendering> {
        Ok(self.render_objects().await?.0)
    }

    /// Checks the content of every Node among the files too. The result has that of `wanted`.
    pub async fn render_for(&self, wanted: Option<&str>) -> Result<Rendering> {
        let (mut rendering, given) = self.render_objects().await?;
        let files = NodeFiles::read(&given, self.pool(), &[])?;
        let index = Index::new(&files.content);
        rendering.warnings.extend(files.unchecked());
        rendering.warnings.extend(files.slips());

        let nodes = match wanted {
            Some(name) => vec![files.node(name)?],
            None => files.nodes.values().collect(),
        };
        let mut warnings = BTreeSet::new();

        for node in nodes {
            let merged = files.merged(&index, node, &rendering.rendered, &[]);
            let Some(merged) = merged.with_context(|| node.name.clone())? else {
                continue;
            };

            warnings.extend(merged.warnings);
            if wanted.is_some() {
                rendering.rendered = merged.rendered;
                rendering.written.units.extend(merged.written.units);
                rendering
                    .written
                    .kernel_arguments
                    .extend(merged.written.kernel_arguments);
            }
        }

        rendering.warnings.extend(warnings);
        Ok(rendering)
    }

    async fn render_objects(&self) -> Result<(Rendering, Objects)> {
        let mut given = self.read.read(&self.files, self.pool())?;
        ensure_configs(&given, &self.files)?;

        if let Some(pool) = &self.pool {
            keep_selected(&mut given, pool)?;
            ensure!(
                !given.configs.is_empty(),
                "pool {pool} selects none of the MachineConfigs; label them {}: {pool}",
                names::ROLE
            );
        }
        given.warnings.extend(same_name_warnings(&given.configs));
        drop_repeats(&mut given.configs);

        let renderer = Renderer::new(self.allow_remote.clone());
        let mut rendering = renderer.render(&given.configs).await?;
        rendering.warnings.append(&mut given.warnings);
        Ok((rendering, given))
    }
}

/// `given` is what `files` hold.
pub fn ensure_configs(given: &Objects, files: &[PathBuf]) -> Result<()> {
    let names: Vec<String> = files
        .iter()
        .map(|path| path.display().to_string())
        .collect();
    let first_warning = given.warnings.first().map(String::as_str);

    ensure!(
        !given.configs.is_empty(),
        "{}: no MachineConfig is there; {}",
        some_of(&names, 3),
        first_warning.unwrap_or("check the kind and the file names")
    );
    Ok(())
}

/// By the selector of a MachineConfigPool among the objects, or else by the usual roles. Returns
/// the other configs.
pub fn keep_selected(given: &mut Objects, pool: &str) -> Result<Vec<Input>> {
    let object = given.find("MachineConfigPool", pool);
    let spec: Option<PoolSpec> = object.map(Other::spec).transpose()?;

    let is_selected = |config: &Input| match &spec {
        Some(spec) => selects(spec.machine_config_selector.as_ref(), &config.labels),
        None => has_usual_role(config, pool),
    };
    let unselected = given.configs.extract_if(.., |config| !is_selected(config));
    let unselected: Vec<Input> = unselected.collect();

    for config in &unselected {
        given.warnings.extend(unselected_warning(config, pool));
    }
    Ok(unselected)
}

/// A pool takes the role of its own name, and outside the control plane also `worker`.
fn has_usual_role(config: &Input, pool: &str) -> bool {
    let Some(role) = config.labels.get(names::ROLE) else {
        return false;
    };
    let is_control_plane = matches!(pool, "master" | "arbiter");

    role == pool || (role == "worker" && !is_control_plane)
}

/// For a config that is not meant for another pool either.
fn unselected_warning(config: &Input, pool: &str) -> Option<String> {
    let role = config.labels.get(names::ROLE);

    let problem = if config.labels.is_empty() {
        format!(
            "has no label {}, so pool {pool} does not select it",
            names::ROLE
        )
    } else if role.is_some_and(|role| role == pool) {
        format!("has the role {pool}, but that pool's machineConfigSelector wants other labels")
    } else {
        return None;
    };

    Some(format!("{}: {problem}", config.title()))
}

pub fn same_name_warnings(configs: &[Input]) -> Vec<String> {
    let mut by_name: BTreeMap<&str, &Input> = BTreeMap::new();
    let mut warnings = Vec::new();

    for config in configs {
        if let Some(earlier) = by_name.insert(&config.name, config)
            && earlier.spec != config.spec
        {
            warnings.push(format!(
                "{}: {} has one of that name too; both are merged, but a cluster would keep one",
                config.title(),
                earlier.file()
            ));
        }
    }
    warnings
}

/// The same object given twice is one object.
pub fn drop_repeats(configs: &mut Vec<Input>) {
    configs.sort_by_key(|config| (config.name.clone(), config.file().to_owned()));
    configs.dedup_by(|a, b| a.name == b.name && a.labels == b.labels && a.spec == b.spec);
}
