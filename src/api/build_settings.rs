//! The `builds` section of the installation's settings.
//!
//! It says where container builds run and what they may use, for all pools alike.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{ResourceRequirements, Toleration};
use serde::{Deserialize, Serialize};

use super::build::Volume;
use super::span::Span;

// Where builds see the volumes that the settings name.
pub const REPOSITORIES_PATH: &str = "/etc/yum.repos.d";
pub const ENTITLEMENT_PATH: &str = "/etc/pki/entitlement";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildSettings {
    pub runner: Runner,
    /// The image that build Jobs run; it must have buildah.
    pub image: String,
    /// How often a base's tag is looked up.
    pub base_poll_interval: Span,
    pub deadline: Span,
    /// How long a build's pod may fail to be made or scheduled.
    pub pending_timeout: Span,
    /// How many finished Builds each BuildConfig keeps.
    pub history: usize,
    pub resources: ResourceRequirements,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    /// A ConfigMap of `.repo` files, which builds see as `/etc/yum.repos.d`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repositories_config_map: Option<String>,
    /// A Secret that builds see as `/etc/pki/entitlement`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entitlement_secret: Option<String>,
    /// An image with a package repository in `/usr/share/rpm-ostree/extensions`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extensions_image: Option<String>,
}

impl Default for BuildSettings {
    fn default() -> Self {
        Self {
            runner: Runner::Job,
            image: "quay.io/buildah/stable:v1".to_owned(),
            base_poll_interval: Span::seconds(300),
            deadline: Span::seconds(3600),
            pending_timeout: Span::seconds(300),
            history: 5,
            resources: ResourceRequirements::default(),
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            repositories_config_map: None,
            entitlement_secret: None,
            extensions_image: None,
        }
    }
}

impl BuildSettings {
    pub fn volumes(&self) -> Vec<Volume> {
        let mut volumes = Vec::new();

        if let Some(name) = &self.repositories_config_map {
            volumes.push(Volume {
                is_secret: false,
                source: name.clone(),
                path: REPOSITORIES_PATH.to_owned(),
            });
        }
        if let Some(name) = &self.entitlement_secret {
            volumes.push(Volume {
                is_secret: true,
                source: name.clone(),
                path: ENTITLEMENT_PATH.to_owned(),
            });
        }

        volumes
    }
}

/// Where container builds run. OpenShift's own builds are used wherever its APIs exist.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[value(rename_all = "verbatim")]
pub enum Runner {
    /// buildah in a Job
    Job,
    /// buildah as a child of the controller
    Local,
}
