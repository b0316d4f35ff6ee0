//! The `builds` section of the installation's settings.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct BuildSettings {
    pub runner: Runner,
    /// The image that build Jobs run; it must have buildah.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
}

/// Where container builds run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Runner {
    /// OpenShift's own builds where its APIs exist, else `Job`.
    #[default]
    Auto,
    /// buildah in a Job.
    Job,
    /// buildah as a child of the controller.
    Local,
}
