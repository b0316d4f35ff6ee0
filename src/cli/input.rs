//! Reads Kubernetes objects from files, directories and standard input.
//!
//! `plan` lays them over the cluster's. `render` and `build` have no cluster, and get them through
//! `offline`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::output;
use crate::config::{Input, documents};
use crate::install::title;

const MAX_DEPTH: usize = 32;

#[derive(Default)]
pub struct Objects {
    pub configs: Vec<Input>,
    pub others: Vec<Value>,
    /// Of those among the others that were meant to change nodes.
    pub warnings: Vec<String>,
}

pub fn read(paths: &[PathBuf]) -> Result<Objects> {
    let mut objects = Objects::default();
    for path in paths {
        objects.read_path(path, 0)?;
    }
    Ok(objects)
}

impl Objects {
    fn read_path(&mut self, path: &Path, depth: usize) -> Result<()> {
        if path == Path::new("-") {
            return self.read_file(std::io::stdin().lock(), "standard input", "stdin");
        }
        if path.is_dir() {
            return self.read_directory(path, depth);
        }

        let origin = path.display().to_string();
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let file = File::open(path).with_context(|| format!("reading {origin}"))?;

        self.read_file(file, &origin, &stem)
    }

    fn read_directory(&mut self, directory: &Path, depth: usize) -> Result<()> {
        let shown = directory.display();
        ensure!(
            depth <= MAX_DEPTH,
            "{shown} lies more than {MAX_DEPTH} directories deep; look for a symbolic link that \
             loops"
        );

        let entries = visible_entries(directory).with_context(|| format!("reading {shown}"))?;
        for entry in entries {
            let extension = entry.extension().unwrap_or_default();
            let extension = extension.to_string_lossy().to_lowercase();

            if entry.is_dir() || matches!(extension.as_str(), "yaml" | "yml" | "json") {
                self.read_path(&entry, depth + 1)?;
            } else if extension == "bu" {
                let file = entry.display();
                output::warning(&format!(
                    "{file}: skipped; run Butane files through butane first"
                ));
            }
        }
        Ok(())
    }

    /// A MachineConfig without a name is called after `stem`.
    fn read_file(&mut self, reader: impl Read, origin: &str, stem: &str) -> Result<()> {
        // One byte more than is allowed, so that the parser sees that there is too much.
        let mut limited = reader.take(documents::MAX_BYTES as u64 + 1);
        let mut bytes = Vec::new();
        limited
            .read_to_end(&mut bytes)
            .with_context(|| format!("reading {origin}"))?;

        let mut nameless = 0;
        for object in documents::parse(&bytes).with_context(|| origin.to_owned())? {
            if documents::kind(&object) != "MachineConfig" {
                ensure!(
                    !is_mislabelled(&object),
                    "{origin}: an object is not of kind MachineConfig; add that kind, or run a \
                     Butane file through butane"
                );
                if let Some(why) = why_skipped(&object) {
                    self.warnings
                        .push(format!("{origin}: {} is skipped: {why}", title(&object)));
                }
                self.others.push(object);
                continue;
            }

            let fallback = fallback_name(stem, nameless);
            let config =
                documents::input(object, origin, &fallback).with_context(|| origin.to_owned())?;
            if config.name == fallback {
                nameless += 1;
            }
            self.configs.push(config);
        }
        Ok(())
    }
}

/// In name order, without those that start with a dot.
fn visible_entries(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with('.') {
            paths.push(entry.path());
        }
    }

    paths.sort();
    Ok(paths)
}

/// Padded, so that the nameless objects of one file merge in the file's order.
fn fallback_name(stem: &str, nameless_before: usize) -> String {
    if nameless_before == 0 {
        stem.to_owned()
    } else {
        format!("{stem}-{:05}", nameless_before + 1)
    }
}

fn why_skipped(object: &Value) -> Option<&'static str> {
    let data = object["data"].as_object().into_iter().flatten();
    let mut texts = data.filter_map(|(_, text)| text.as_str());

    match documents::kind(object) {
        "KubeletConfig" | "ContainerRuntimeConfig" => {
            Some("only the MCO applies that kind; put its settings in a MachineConfig's file")
        }
        "ConfigMap" if texts.any(|text| text.contains("machineconfiguration.openshift.io/v1")) => {
            Some("give the config that it holds as an object of its own")
        }
        _ => None,
    }
}

/// Whether an object of another kind was meant as a MachineConfig, and so must not be passed over.
fn is_mislabelled(object: &Value) -> bool {
    let api_version = object["apiVersion"].as_str().unwrap_or_default();
    let is_in_mco_group = api_version.starts_with("machineconfiguration.");
    let has_ignition = object["spec"]["config"]["ignition"].is_object();
    let is_butane = object["variant"].is_string();

    match documents::kind(object) {
        "" => is_in_mco_group || has_ignition || is_butane,
        kind => kind.eq_ignore_ascii_case("MachineConfig") || (is_in_mco_group && has_ignition),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_meant_for_nodes_and_is_not_read_is_named() {
        let objects = "\
            {kind: KubeletConfig, metadata: {name: pods}}\n---\n\
            {kind: ConfigMap, metadata: {name: plain}, data: {a: b}}\n---\n\
            {kind: ConfigMap, metadata: {name: wrapped}, \
             data: {config: 'apiVersion: machineconfiguration.openshift.io/v1'}}";
        let mut read = Objects::default();

        read.read_file(objects.as_bytes(), "a.yaml", "a").unwrap();

        assert_eq!(read.warnings.len(), 2, "{:?}", read.warnings);
        assert!(read.warnings[0].contains("pods is skipped"));
        assert!(read.warnings[1].contains("wrapped is skipped"));
    }
}
