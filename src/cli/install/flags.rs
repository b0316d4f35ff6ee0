//! The flags of `laminate install` that are settings.
//!
//! They are laid over the installed settings: first the file, then each flag. What neither names
//! stays as it was.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::api::build_settings::Runner;
use crate::api::image_name::Name;
use crate::api::settings::{Mode, Settings, VERSION};
use crate::config::documents;

#[derive(clap::Args)]
#[command(next_help_heading = "Settings")]
pub struct SettingsArgs {
    /// Where images go; each image stream is a repository beneath it
    #[arg(long, value_name = "HOST/PATH")]
    registry: Option<String>,
    /// The cluster's default base image
    #[arg(long, value_name = "REF")]
    base: Option<String>,
    /// Who changes nodes
    #[arg(long)]
    mode: Option<Mode>,
    /// A docker-registry Secret for the controller and builds
    #[arg(long, value_name = "NAME")]
    push_secret: Option<String>,
    /// A docker-registry Secret for nodes, which should only be able to pull
    #[arg(long, value_name = "NAME")]
    pull_secret: Option<String>,
    /// A docker-registry Secret for laminate's own image and the builder's [default: --pull-secret]
    #[arg(long, value_name = "NAME")]
    image_pull_secret: Vec<String>,
    /// A ConfigMap of PEM certificates to trust
    #[arg(long, value_name = "NAME")]
    ca_config_map: Option<String>,
    /// A registry that may be plain HTTP
    #[arg(long, value_name = "HOST")]
    insecure_registry: Vec<String>,
    /// A Secret whose *.key entries sign every image. Nodes then take no other
    #[arg(long, value_name = "NAME")]
    signing_secret: Option<String>,
    /// Let MachineConfigs fetch from URLs that start with this
    #[arg(long, value_name = "PREFIX")]
    allow_remote: Vec<String>,
    /// The image that build Jobs run
    #[arg(long, value_name = "REF")]
    builder_image: Option<String>,
    /// Where container builds run
    #[arg(long)]
    runner: Option<Runner>,
    /// Offer streams and builds to oc, through an aggregated API server
    #[arg(
        long,
        value_name = "BOOL",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true"
    )]
    oc_api: Option<bool>,
    /// A YAML file of any settings, as docs/install.md lists them
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
}

impl SettingsArgs {
    pub fn apply(self, mut settings: Settings) -> Result<Settings> {
        if let Some(path) = &self.settings {
            settings = merge_file(&settings, path).with_context(|| path.display().to_string())?;
        }

        self.apply_flags(&mut settings);

        if let Some(base) = &settings.base {
            base.parse::<Name>().context("--base")?;
        }
        ensure!(
            settings.version == VERSION,
            "the settings' version is {}; leave that field out",
            settings.version
        );
        Ok(settings)
    }

    fn apply_flags(self, settings: &mut Settings) {
        let registry = &mut settings.registry;
        if let Some(repository) = self.registry {
            registry.repository = repository.trim_end_matches('/').to_owned();
        }
        set_or_clear(&mut registry.push_secret, self.push_secret);
        set_or_clear(&mut registry.pull_secret, self.pull_secret);
        set_or_clear(&mut registry.ca_config_map, self.ca_config_map);
        add_missing(&mut registry.insecure, self.insecure_registry);

        if self.signing_secret.as_deref() == Some("") {
            settings.signing.public_keys.clear();
        }
        set_or_clear(&mut settings.signing.key_secret, self.signing_secret);

        set_or_clear(&mut settings.base, self.base);
        add_missing(&mut settings.remote_sources, self.allow_remote);
        add_missing(&mut settings.image_pull_secrets, self.image_pull_secret);
        set(&mut settings.mode, self.mode);
        set(&mut settings.oc_api, self.oc_api);
        set(&mut settings.builds.runner, self.runner);
        set(&mut settings.builds.image, self.builder_image);
    }
}

/// Each document of the file is a JSON merge patch.
fn merge_file(settings: &Settings, path: &Path) -> Result<Settings> {
    let mut merged = serde_json::to_value(settings)?;
    for document in documents::parse(&std::fs::read(path)?)? {
        json_patch::merge(&mut merged, &document);
    }

    Ok(serde_json::from_value(merged)?)
}

fn set<T>(setting: &mut T, flag: Option<T>) {
    if let Some(value) = flag {
        *setting = value;
    }
}

/// An empty value takes the setting away.
fn set_or_clear(setting: &mut Option<String>, flag: Option<String>) {
    if flag.is_some() {
        *setting = flag;
    }
    if setting.as_deref() == Some("") {
        *setting = None;
    }
}

pub fn add_missing(list: &mut Vec<String>, values: Vec<String>) {
    for value in values {
        if !list.contains(&value) {
            list.push(value);
        }
    }
}
