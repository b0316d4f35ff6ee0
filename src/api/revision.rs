//! PoolRevision: one entry of a pool's history.
//!
//! Its spec says what the image is and why it exists, and its status how the rollout went.
//! `plan::history` reads a pool's revisions as a whole.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::CustomResource;
use kube::api::DynamicObject;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::disruption::Disruption;
use super::names;
use super::parsed::{field, field_or_default};
use super::reference::ImageRef;

/// The `disruptionReason` of every revision that the MCO rolls out.
pub const MCO_REBOOTS: &str = "the MCO reboots for every new image";

/// What the revision is. Only the sources, suppliers and mode change, when other configs come to
/// make the same image.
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
    /// The name of its MachineConfigPool.
    pub pool: String,
    /// Its number in that pool's history.
    pub revision: u64,
    /// When it was made.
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
    /// Built while the pool was pinned, or while an earlier edit soaked in another pool, and so
    /// never rolled out under this number.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
    #[serde(flatten)]
    pub product: BuiltImage,
}

/// An image, and what it was made of.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuiltImage {
    /// The image, by digest.
    pub image: ImageRef,
    /// `rendered-<pool>-<hash>`. Empty for an image built elsewhere.
    #[serde(default)]
    pub rendered_config: String,
    /// Where the rendered config is stored, without its secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rendered_image: Option<ImageRef>,
    /// The base that it stands on.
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
    /// Where the suppliers are stored instead, when they are too many for this object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub suppliers_image: Option<ImageRef>,
    /// The mode that the image was made for. An image built elsewhere suits both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mode: Option<ImageMode>,
    /// The ConfigMap with the image's encrypted secrets.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secrets: Option<String>,
    /// What single nodes get on top of the image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_content: Option<NodeContent>,
}

/// The NodeConfigs of a revision. They lie encrypted in the registry, beside the rendered config.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeContent {
    /// Changes when they do. Keyed, so it says nothing of them.
    pub id: String,
    /// What had changed when they were stored, in a few words.
    pub cause: String,
    /// Those that may be for more than one node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<Source>,
}

/// All that tells what a revision's nodes run: the pool's image, and the ID of its per-node content.
pub type Identity<'a> = (&'a ImageRef, Option<&'a str>);

/// An image for `MachineConfig` has no configs in it, since the MCO applies those itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ImageMode {
    DaemonSet,
    MachineConfig,
}

/// A PoolRevision that this release cannot read.
#[derive(Clone, Debug, PartialEq)]
pub struct UnreadableRevision {
    pub pool: String,
    pub problem: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Source {
    /// The MachineConfig's name.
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

/// How its rollout has gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RevisionStatus {
    pub outcome: Outcome,
    /// Which nodes the revision failed on, and why.
    pub message: String,
    /// Whether any node has passed its check on this revision.
    pub proven: bool,
    /// Whether more than half of the pool has run it.
    pub widespread: bool,
    /// The LayeredPool's resume annotation when the revision failed. Another value allows a new
    /// try.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_under: Option<String>,
    /// When the canaries had all passed, and the soak began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soaking_since: Option<Timestamp>,
    /// The nodes that went first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub canaries: Vec<String>,
    /// Since when a canary that had passed has not been Ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary_down_since: Option<Timestamp>,
    /// Whether the canaries were seen healthy at the end of their soak.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub soaked: bool,
    /// When it succeeded, failed or was superseded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Timestamp>,
    /// When only nodes that are held were left.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub only_held_since: Option<Timestamp>,
    /// How the pool of `spec.rollout.after` has tried this edit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub earlier: Option<EarlierTrial>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EarlierTrial {
    /// The earlier pool's name.
    pub pool: String,
    /// That pool's first revision that passed with the edit.
    pub revision: u64,
    /// When its nodes had passed, and the soak began.
    pub passed_at: Timestamp,
    /// Whether that revision drained its nodes.
    pub drains: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objected: Option<Objected>,
}

/// What a check of the earlier pool saw at the end of the soak.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Objected {
    /// What the check said.
    pub message: String,
    /// When it said so.
    pub at: Timestamp,
    /// When it is asked again.
    pub until: Timestamp,
}

/// `Held`: never rolled out under this number. `Superseded`: replaced before every node ran it.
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

    pub fn is_going_back(self) -> bool {
        matches!(self, Self::Rollback | Self::AutomaticRollback)
    }
}

impl BuiltImage {
    /// An image of which nothing else is known, as one built elsewhere.
    pub fn external(image: ImageRef) -> Self {
        Self {
            image,
            rendered_config: String::new(),
            rendered_image: None,
            base: None,
            lower: None,
            packages_image: None,
            packages: Vec::new(),
            sources: Vec::new(),
            suppliers: BTreeMap::new(),
            suppliers_image: None,
            mode: None,
            secrets: None,
            node_content: None,
        }
    }

    pub fn content_id(&self) -> Option<&str> {
        self.node_content
            .as_ref()
            .map(|content| content.id.as_str())
    }

    pub fn identity(&self) -> Identity<'_> {
        (&self.image, self.content_id())
    }

    pub fn is_external(&self) -> bool {
        self.lower.is_none()
    }

    /// Every image that it stands on, and its own.
    pub fn images(&self) -> impl Iterator<Item = &ImageRef> {
        let parts = [
            &self.base,
            &self.packages_image,
            &self.lower,
            &self.rendered_image,
            &self.suppliers_image,
        ];

        parts.into_iter().flatten().chain([&self.image])
    }
}

impl PoolRevision {
    pub fn parse(object: DynamicObject) -> Result<Self, UnreadableRevision> {
        let unreadable = |problem: String| {
            let named = object.data["spec"]["pool"].as_str();
            let pool = named.or(names::label(&object.metadata, names::POOL));

            UnreadableRevision {
                pool: pool.unwrap_or_default().to_owned(),
                problem,
            }
        };

        let spec = field(&object, "PoolRevision", "spec").map_err(unreadable)?;
        let status = field_or_default(&object, "PoolRevision", "status").map_err(unreadable)?;

        Ok(Self {
            metadata: object.metadata,
            spec,
            status,
        })
    }

    /// The mode that the image was made for, unless it suits both.
    pub fn mode(&self) -> Option<ImageMode> {
        let image = &self.spec.product;
        if image.mode.is_some() || image.is_external() {
            return image.mode;
        }

        // The first release did not record it.
        if image.sources.is_empty() && self.spec.disruption_reason == MCO_REBOOTS {
            Some(ImageMode::MachineConfig)
        } else {
            Some(ImageMode::DaemonSet)
        }
    }

    pub fn suits(&self, mode: ImageMode) -> bool {
        self.mode().is_none_or(|own| own == mode)
    }

    /// Its status, or else the copy that a restored revision has.
    pub fn known_status(&self) -> Option<RevisionStatus> {
        self.status.clone().or_else(|| self.saved_status())
    }

    pub fn saved_status(&self) -> Option<RevisionStatus> {
        let saved = names::annotation(&self.metadata, names::SAVED_STATUS)?;

        serde_json::from_str(saved).ok()
    }

    pub fn status_or_default(&self) -> RevisionStatus {
        self.known_status().unwrap_or_default()
    }

    pub fn name_for(pool: &str, revision: u64) -> String {
        format!("{pool}-{revision}")
    }

    pub fn outcome(&self) -> Outcome {
        match &self.status {
            _ if self.spec.held => Outcome::Held,
            Some(status) => status.outcome,
            None => self.status_or_default().outcome,
        }
    }

    /// When every node that is not held had passed on it, and at least one had.
    pub fn passed_at(&self) -> Option<Timestamp> {
        let status = self.known_status().filter(|status| status.proven)?;

        match status.outcome {
            Outcome::Succeeded => status.only_held_since.or(status.finished_at),
            Outcome::RollingOut | Outcome::Superseded => status.only_held_since,
            Outcome::Failed | Outcome::Held => None,
        }
    }

    pub fn number(&self) -> u64 {
        self.spec.revision
    }

    pub fn content_id(&self) -> Option<&str> {
        self.spec.product.content_id()
    }

    pub fn identity(&self) -> Identity<'_> {
        self.spec.product.identity()
    }

    pub fn image(&self) -> &ImageRef {
        &self.spec.product.image
    }
}
