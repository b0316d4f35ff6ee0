//! PoolRevision: one entry of a pool's history.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::disruption::Disruption;
use super::reference::ImageRef;

/// What the revision is. Only `sources` and `suppliers` change, when other configs come to make the same image.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "laminate.dev",
    version = "v1alpha1",
    kind = "PoolRevision",
    shortname = "rev",
    category = "laminate",
    doc = "One entry of a layered pool's history.",
    status = "RevisionStatus",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Pool","type":"string","jsonPath":".spec.pool"}"#,
    printcolumn = r#"{"name":"Revision","type":"integer","jsonPath":".spec.revision"}"#,
    printcolumn = r#"{"name":"Outcome","type":"string","jsonPath":".status.outcome"}"#,
    printcolumn = r#"{"name":"Disruption","type":"string","jsonPath":".spec.disruption"}"#,
    printcolumn = r#"{"name":"Cause","type":"string","jsonPath":".spec.cause"}"#,
    printcolumn = r#"{"name":"Changes","type":"string","jsonPath":".spec.summary","priority":1}"#,
    printcolumn = r#"{"name":"Image","type":"string","jsonPath":".spec.image","priority":1}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".spec.createdAt"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct RevisionSpec {
    pub pool: String,
    pub revision: u64,
    pub created_at: Timestamp,
    pub trigger: Trigger,
    /// Why the revision exists, in a few words.
    pub cause: String,
    /// The earlier revision whose image this one returns to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restores: Option<u64>,
    /// What differs from the pool's previous target, in a few words.
    pub summary: String,
    /// What it takes to get here from the previous target.
    pub disruption: Disruption,
    /// Which change needs that.
    #[serde(default)]
    pub disruption_reason: String,
    /// Built while the pool was pinned, and so never rolled out under this number.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
    #[serde(flatten)]
    pub product: BuiltImage,
}

/// An image, and what it was made of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuiltImage {
    pub image: ImageRef,
    /// `rendered-<pool>-<hash>`. Empty for an image built elsewhere.
    #[serde(default)]
    pub rendered_config: String,
    /// Where the rendered config is stored, without its secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rendered_image: Option<ImageRef>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base: Option<ImageRef>,
    /// The image beneath the config layer: the base, or the last container build.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lower: Option<ImageRef>,
    /// The packages build, where a custom build stands on it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub packages_image: Option<ImageRef>,
    /// The packages that were asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub packages: Vec<String>,
    /// The MachineConfigs, in merge order.
    #[serde(default)]
    pub sources: Vec<Source>,
    /// For each declared path, the MachineConfigs that name it, in merge order.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub suppliers: BTreeMap<String, Vec<String>>,
    /// The ConfigMap with the image's encrypted secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Source {
    pub name: String,
    /// Changes when the MachineConfig's spec does. Keyed, so it says nothing of the contents.
    pub fingerprint: String,
}

/// What kind of event made the revision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Trigger {
    TakeOver,
    Config,
    Base,
    Build,
    Retrigger,
    External,
    Rollback,
    AutomaticRollback,
    Resume,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RevisionStatus {
    pub outcome: Outcome,
    pub message: String,
    /// Whether any node has passed its check on this revision.
    pub proven: bool,
    /// Whether more than half of the pool has run it.
    pub widespread: bool,
    /// The LayeredPool's resume annotation when the revision failed. Another value allows a new try.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_under: Option<String>,
    /// When the canaries had all passed, and the soak began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soaking_since: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
}

/// `Held`: built while the pool was pinned. `Superseded`: replaced before every node ran it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    #[default]
    RollingOut,
    Succeeded,
    Superseded,
    Failed,
    Held,
}

impl Trigger {
    /// Whether the entry only points the pool at an image that an earlier entry made.
    pub fn is_move(self) -> bool {
        matches!(
            self,
            Self::Rollback | Self::AutomaticRollback | Self::Resume
        )
    }
}

impl BuiltImage {
    /// Every image that it stands on, and its own.
    pub fn images(&self) -> impl Iterator<Item = &ImageRef> {
        [
            &self.base,
            &self.packages_image,
            &self.lower,
            &self.rendered_image,
        ]
        .into_iter()
        .flatten()
        .chain([&self.image])
    }
}

impl PoolRevision {
    pub fn name_for(pool: &str, revision: u64) -> String {
        format!("{pool}-{revision}")
    }

    pub fn outcome(&self) -> Outcome {
        match &self.status {
            _ if self.spec.held => Outcome::Held,
            Some(status) => status.outcome,
            None => Outcome::RollingOut,
        }
    }

    pub fn number(&self) -> u64 {
        self.spec.revision
    }

    pub fn image(&self) -> &ImageRef {
        &self.spec.product.image
    }
}
