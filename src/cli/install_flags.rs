//! The flags of `laminate install` that are settings. What a flag does not name stays as it was.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::api::build_settings::Runner;
use crate::api::settings::{Mode, Settings};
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
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    oc_api: Option<bool>,
    /// A YAML file of any settings, as docs/install.md lists them
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
}

impl SettingsArgs {
    pub fn apply(self, mut settings: Settings) -> Result<Settings> {
        if let Some(path) = &self.settings {
            let mut merged = serde_json::to_value(settings)?;
            let given = std::fs::read(path)
                .map_err(Into::into)
                .and_then(|bytes| documents::parse(&bytes));
            given
                .with_context(|| path.display().to_string())?
                .iter()
                .for_each(|document| json_patch::merge(&mut merged, document));
            settings =
                serde_json::from_value(merged).with_context(|| path.display().to_string())?;
        }
        // An empty value takes a setting away.
        let set = |slot: &mut Option<String>, flag: Option<String>| {
            *slot = flag.or(slot.take()).filter(|value| !value.is_empty())
        };
        let add = |list: &mut Vec<String>, more: Vec<String>| {
            more.into_iter()
                .for_each(|one| list.extend(Some(one).filter(|one| !list.contains(one))))
        };
        let registry = &mut settings.registry;
        registry.repository = self
            .registry
            .map_or(std::mem::take(&mut registry.repository), |given| {
                given.trim_end_matches('/').to_owned()
            });
        set(&mut registry.push_secret, self.push_secret);
        set(&mut registry.pull_secret, self.pull_secret);
        set(&mut registry.ca_config_map, self.ca_config_map);
        add(&mut registry.insecure, self.insecure_registry);
        set(&mut settings.base, self.base);
        if self.signing_secret.as_deref() == Some("") {
            settings.signing.public_keys.clear();
        }
        set(&mut settings.signing.key_secret, self.signing_secret);
        add(&mut settings.remote_sources, self.allow_remote);
        settings.mode = self.mode.unwrap_or(settings.mode);
        settings.oc_api = self.oc_api.unwrap_or(settings.oc_api);
        settings.builds.runner = self.runner.unwrap_or(settings.builds.runner);
        settings.builds.image = self.builder_image.unwrap_or(settings.builds.image);
        if let Some(base) = &settings.base {
            base.parse::<crate::api::image_name::Name>()
                .context("--base")?;
        }
        ensure!(
            settings.version == crate::api::settings::VERSION,
            "the settings' version is {}; leave that field out",
            settings.version
        );
        Ok(settings)
    }
}
