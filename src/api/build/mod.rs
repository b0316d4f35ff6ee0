//! BuildConfig and Build, in the schema of `build.openshift.io/v1`: the fields that laminate uses.
//!
//! Every write is a merge patch, and a new Build copies its BuildConfig's JSON, so the fields that
//! are not listed here survive.

mod config;
mod run;
mod spec;
#[cfg(test)]
pub mod tests;
mod volume;

use kube::api::{ApiResource, GroupVersionKind};

pub use self::config::{BuildConfig, BuildRequest};
pub use self::run::{Build, Phase, Verdict};
pub use self::spec::{BuildArg, StrategyOptions};
pub use self::volume::{Volume, add_context};
use super::{names, stream};

/// Label and annotation on a Build, with its BuildConfig's name. The label may be cut short.
pub const CONFIG_NAME: &str = "openshift.io/build-config.name";
pub const NUMBER: &str = "openshift.io/build.number";
/// Annotation with the hash of all that went into a Build.
pub const INPUTS: &str = "laminate.dev/inputs";
/// Annotation on a Build that laminate started by itself.
pub const AUTOMATIC: &str = "laminate.dev/automatic";
/// Annotation on an automatic Build: which try at its inputs it is.
pub const TRY: &str = "laminate.dev/try";
pub const ARCHITECTURES: &str = "laminate.dev/architectures";
/// Annotation on a Build that runs without the registry's layer cache, with the registry's words.
pub const CACHE_REFUSED: &str = "laminate.dev/cache-refused";
/// Annotation on a Build, with a fingerprint of the ConfigMaps that it mounts.
pub const VOLUMES: &str = "laminate.dev/volumes";
/// Annotation on a Build that was started by hand: the version of the config layer at that time.
pub const LAYER_VERSION: &str = "laminate.dev/layer-version";
/// Annotation with the [`Verdict`] on a finished Build.
pub const VERDICT: &str = "laminate.dev/verdict";

/// Whose kinds the streams and builds are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Platform {
    /// Its own controllers run each Build at once, and import each tag.
    OpenShift,
    /// laminate's CRDs, on which nothing acts but laminate.
    Crd,
}

/// The BuildConfig that feeds the stream with this suffix.
pub fn config_name(pool: &str, suffix: &str) -> String {
    stream::name(pool, &format!("build-{suffix}"))
}

impl Platform {
    pub fn resource(self, kind: &str) -> ApiResource {
        let (group, version) = match (self, kind) {
            (Self::Crd, _) => (names::GROUP, "v1alpha1"),
            (Self::OpenShift, "Build" | "BuildConfig") => ("build.openshift.io", "v1"),
            (Self::OpenShift, _) => ("image.openshift.io", "v1"),
        };

        ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, kind))
    }
}
