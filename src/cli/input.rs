//! Reads Kubernetes objects from files, directories and standard input.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::output;
use crate::api::names;
use crate::api::pool::{PoolSpec, selects};
use crate::build::render::Renderer;
use crate::config::{Input, Rendering, documents};

const MAX_DEPTH: usize = 32;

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

#[derive(Default)]
pub struct Objects {
    pub configs: Vec<Input>,
    pub others: Vec<Value>,
}

impl OfflineArgs {
    /// The pool that the result is named for.
    pub fn pool(&self) -> &str {
        self.pool.as_deref().unwrap_or("worker")
    }

    pub async fn render(&self) -> Result<Rendering> {
        let Objects {
            mut configs,
            others,
        } = read(&self.files)?;
        ensure!(
            !configs.is_empty(),
            "{}: no MachineConfig is there; check the kind and the file names",
            listed(&self.files)
        );
        let mut warnings = Vec::new();
        if let Some(pool) = &self.pool {
            let selected = selection(pool, &others)?;
            for unlabelled in configs.iter().filter(|config| config.labels.is_empty()) {
                warnings.push(format!(
                    "{}: has no label {}, so pool {pool} does not select it",
                    unlabelled.title(),
                    names::ROLE
                ));
            }
            configs.retain(|config| selected(&config.labels));
            ensure!(
                !configs.is_empty(),
                "pool {pool} selects none of the MachineConfigs; label them {}: {pool}",
                names::ROLE
            );
        }
        let mut seen: BTreeMap<&str, &Input> = BTreeMap::new();
        for config in &configs {
            if let Some(other) = seen
                .insert(&config.name, config)
                .filter(|other| other.spec != config.spec)
            {
                let origin = other.origin.as_deref().unwrap_or_default();
                warnings.push(format!(
                    "{}: {origin} has one of that name too; both are merged, but a cluster would keep one",
                    config.title()
                ));
            }
        }
        // The same object given twice is one object.
        configs.sort_by(|a, b| (&a.name, &a.origin).cmp(&(&b.name, &b.origin)));
        configs.dedup_by(|a, b| (&a.name, &a.labels, &a.spec) == (&b.name, &b.labels, &b.spec));
        let mut rendering = Renderer::new(self.allow_remote.clone())
            .render(&configs)
            .await?;
        rendering.warnings.extend(warnings);
        Ok(rendering)
    }
}

type Selection = Box<dyn Fn(&BTreeMap<String, String>) -> bool>;

/// The selector of a MachineConfigPool among the files, or else the one that such a pool usually has.
fn selection(pool: &str, others: &[Value]) -> Result<Selection> {
    let is_it = |object: &&Value| {
        documents::kind(object) == "MachineConfigPool" && object["metadata"]["name"] == pool
    };
    if let Some(object) = others.iter().rfind(is_it) {
        let spec: PoolSpec = serde_json::from_value(object["spec"].clone())
            .with_context(|| format!("MachineConfigPool {pool}: spec"))?;
        return Ok(Box::new(move |labels| {
            selects(spec.machine_config_selector.as_ref(), labels)
        }));
    }
    let (own, inherits) = (pool.to_owned(), !matches!(pool, "master" | "arbiter"));
    Ok(Box::new(move |labels| {
        labels
            .get(names::ROLE)
            .is_some_and(|role| *role == own || (inherits && role == "worker"))
    }))
}

pub fn read(paths: &[PathBuf]) -> Result<Objects> {
    let mut objects = Objects::default();
    for path in paths {
        read_path(path, 0, &mut objects)?;
    }
    Ok(objects)
}

fn read_path(path: &Path, depth: usize, objects: &mut Objects) -> Result<()> {
    if path == Path::new("-") {
        return read_file(std::io::stdin().lock(), "standard input", "stdin", objects);
    }
    let shown = path.display().to_string();
    if !path.is_dir() {
        let file = std::fs::File::open(path).with_context(|| format!("reading {shown}"))?;
        return read_file(
            file,
            &shown,
            &path.file_stem().unwrap_or_default().to_string_lossy(),
            objects,
        );
    }
    if depth > MAX_DEPTH {
        bail!(
            "{shown} lies more than {MAX_DEPTH} directories deep; look for a symbolic link that loops"
        );
    }
    let entries = std::fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.with_context(|| format!("reading {shown}"))?;
    entries.retain(|entry| {
        !entry
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .starts_with('.')
    });
    entries.sort();
    for entry in entries {
        match entry
            .extension()
            .map(|extension| extension.to_string_lossy().to_lowercase())
            .as_deref()
        {
            _ if entry.is_dir() => read_path(&entry, depth + 1, objects)?,
            Some("yaml" | "yml" | "json") => read_path(&entry, depth + 1, objects)?,
            Some("bu") => output::warning(&format!(
                "{}: skipped; run Butane files through butane first",
                entry.display()
            )),
            _ => {}
        }
    }
    Ok(())
}

fn read_file(reader: impl Read, origin: &str, stem: &str, objects: &mut Objects) -> Result<()> {
    let mut bytes = Vec::new();
    reader
        .take(documents::MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("reading {origin}"))?;
    let mut nameless = 0;
    for object in documents::parse(&bytes).with_context(|| origin.to_owned())? {
        if documents::kind(&object) != "MachineConfig" {
            ensure!(
                !is_mislabelled(&object),
                "{origin}: an object is not of kind MachineConfig; add that kind, or run a Butane file through butane"
            );
            objects.others.push(object);
            continue;
        }
        // Padded, so that the nameless objects of one file merge in the file's order.
        let fallback = if nameless == 0 {
            stem.to_owned()
        } else {
            format!("{stem}-{:05}", nameless + 1)
        };
        let input =
            documents::input(object, origin, &fallback).with_context(|| origin.to_owned())?;
        nameless += usize::from(input.name == fallback);
        objects.configs.push(input);
    }
    Ok(())
}

/// Whether an object of another kind was meant as a MachineConfig, and so must not be passed over.
fn is_mislabelled(object: &Value) -> bool {
    let is_mcos = object["apiVersion"]
        .as_str()
        .is_some_and(|version| version.starts_with("machineconfiguration."));
    let has_ignition = object["spec"]["config"]["ignition"].is_object();
    match documents::kind(object) {
        "" => is_mcos || has_ignition || object["variant"].is_string(),
        kind => kind.eq_ignore_ascii_case("MachineConfig") || (is_mcos && has_ignition),
    }
}

fn listed(paths: &[PathBuf]) -> String {
    crate::api::some_of(
        &paths
            .iter()
            .map(|path| path.display().to_string())
            .collect::<Vec<_>>(),
        3,
    )
}
