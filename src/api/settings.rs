//! The installation's settings: `settings.yaml` in the ConfigMap `laminate-settings`.
//!
//! `laminate install` writes them, and every role reads them. What differs between pools is in
//! the LayeredPool instead.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::LocalObjectReference;
use serde::{Deserialize, Serialize};

use super::build_settings::BuildSettings;

pub const KEY: &str = "settings.yaml";
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Settings {
    pub version: u32,
    pub mode: Mode,
    /// The default base. The controller keeps `coreos:latest` pointing at it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<String>,
    pub registry: RegistrySettings,
    pub builds: BuildSettings,
    pub signing: SigningSettings,
    /// URL prefixes that MachineConfigs may fetch file contents from.
    pub remote_sources: Vec<String>,
    /// `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, for builds and for laminate's own pods.
    pub proxy: BTreeMap<String, String>,
    /// Whether the aggregated server offers streams and builds to `oc`.
    pub oc_api: bool,
    /// Secrets with which the kubelet pulls laminate's own image and the builder's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub image_pull_secrets: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            version: VERSION,
            mode: Mode::default(),
            base: None,
            registry: RegistrySettings::default(),
            builds: BuildSettings::default(),
            signing: SigningSettings::default(),
            remote_sources: Vec::new(),
            proxy: BTreeMap::new(),
            oc_api: false,
            image_pull_secrets: Vec::new(),
        }
    }
}

impl Settings {
    /// For the spec of any of laminate's pods. Without that setting, the nodes' login is tried.
    pub fn pod_pull_secrets(&self) -> Vec<LocalObjectReference> {
        let mut names = self.image_pull_secrets.clone();
        if names.is_empty() {
            names.extend(self.registry.pull_secret.clone());
        }

        names
            .into_iter()
            .map(|name| LocalObjectReference { name })
            .collect()
    }
}

/// Who changes nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[value(rename_all = "verbatim")]
pub enum Mode {
    /// laminate's daemon; refused beside a live MCO
    DaemonSet,
    /// The MCO, told through one osImageURL MachineConfig per pool
    MachineConfig,
    /// The MCO where there is one, else the daemon
    #[default]
    DaemonSetFallback,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct RegistrySettings {
    /// `host[:port][/path]`. Each image stream is a repository beneath it.
    pub repository: String,
    /// A `kubernetes.io/dockerconfigjson` Secret for the controller and builds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub push_secret: Option<String>,
    /// The same for nodes. It should only be able to pull.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pull_secret: Option<String>,
    /// A ConfigMap whose values are PEM certificates to trust, besides the system's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_config_map: Option<String>,
    /// A ConfigMap whose `registries.conf` names mirrors and blocked registries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mirrors_config_map: Option<String>,
    /// Registries that may be plain HTTP, besides those on loopback.
    pub insecure: Vec<String>,
    /// Repositories, besides those beneath `repository`, that nodes accept images from.
    pub trusted: Vec<String>,
}

impl RegistrySettings {
    /// Whether nodes take images from this repository.
    pub fn accepts(&self, repository: &str) -> bool {
        let covers = |prefix: &String| {
            if prefix.is_empty() {
                return false;
            }

            let rest = repository.strip_prefix(prefix.trim_end_matches('/'));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };

        covers(&self.repository) || self.trusted.iter().any(covers)
    }

    /// The repository behind an image stream.
    pub fn repository_of(&self, stream: &str) -> String {
        format!("{}/{stream}", self.repository.trim_end_matches('/'))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct SigningSettings {
    /// A Secret with the private keys that images are signed with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key_secret: Option<String>,
    /// PEM public keys. With any, nodes take only images that one of them has signed.
    pub public_keys: Vec<String>,
}
