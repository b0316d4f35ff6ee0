//! What the controller and a node's daemon tell each other, through the Node's annotations.
//!
//! ```text
//! controller                          daemon
//! stageImage, order       ───────►    downloads, stages locked
//!                         ◄───────    stagedImage, report.prepared (how disruptive)
//! (cordons and drains if that needs it)
//! desiredImage, order     ───────►    applies or reboots, checks
//!                         ◄───────    currentImage and Done, or report.failure and Degraded
//! (uncordons)
//! ```
//!
//! `desiredImage` is the permission to act. For a live change it may come with `stageImage`, and the
//! daemon then answers only once. Each side writes only its own annotations, and each ignores fields
//! that it does not know, so the two may be of different releases.

use std::collections::BTreeMap;
use std::fmt;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::disruption::Disruption;
use super::names;
use super::reference::{BadImageRef, ImageRef};

pub const PROTOCOL_VERSION: u32 = 1;
/// Of the record in a node's own layer, and of its own secrets in an order.
pub const VARIANT_VERSION: u32 = 1;

/// Somewhere a node can be sent.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Goal {
    Image(ImageRef),
    /// The image and files that the node had when laminate adopted it.
    Original,
}

/// The `laminate.dev/order` annotation. A daemon whose Node has none does nothing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Order {
    pub version: u32,
    pub pool: String,
    /// The fingerprint of the pool's `NodeSettings`. When it changes, the daemon reads them again.
    pub settings: String,
    /// Whether the node was drained for its desired goal. Unless it was, the daemon makes no
    /// change that needs a drain, and reports that need instead.
    pub drained: bool,
    /// Whether no node had passed on the desired goal when this one was permitted it. Such a node
    /// is watched for longer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub trial: bool,
    /// A permission that was taken back before the daemon answered, and that it may be using all the
    /// same. Only the controller reads it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub withdrawn: Option<Goal>,
    /// When the node was last asked to stage, apply or leave, while it has not finished that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// Each new value lets the daemon try again what has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<String>,
    /// Access to the secrets of the image to stage.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<Grant>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub leave: Option<Leave>,
    /// Set for a node that has content of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub own: Option<Box<OwnContent>>,
}

/// The daemon reads only `secrets`. The rest is the controller's memory.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct OwnContent {
    /// The variants that the node runs or is headed for, by a key of all that they are made of.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub variants: BTreeMap<String, ImageRef>,
    /// The key of the content that it last passed its checks with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<String>,
    /// The revision that it was left on, while it is held or its content is at fault.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_on: Option<u64>,
    /// What its content asks for that looks mistaken or cannot be carried.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Until it has arrived.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secrets: Option<OwnSecrets>,
}

/// The secrets of one variant, encrypted for one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OwnSecrets {
    /// The digest of the variant.
    pub variant: String,
    /// The [`Report::public_key`] that they were encrypted to.
    pub recipient: String,
    pub sealed: String,
}

/// The steps by which a node leaves laminate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Leave {
    /// As `stageImage`, for [`Goal::Original`].
    StageOriginal,
    /// As `desiredImage`, for [`Goal::Original`].
    ApplyOriginal,
    /// Finish what is under way, discard what is only staged, report `released`, then write no
    /// more.
    Release,
}

/// The key to one ConfigMap of encrypted secrets, itself encrypted for one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    pub config_map: String,
    /// The [`Report::public_key`] that it was made for.
    pub recipient: String,
    pub sealed_key: String,
    /// How `sealed_key` is encrypted. The first format did not say.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<u32>,
}

/// The `laminate.dev/report` annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    pub version: u32,
    /// `rpm-ostree`, `bootc`, `ostree` or `unsupported`.
    pub backend: String,
    /// What grants are encrypted to.
    pub public_key: String,
    /// The newest [`Grant::version`] that the daemon reads. `None` if it reads only the first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant_version: Option<u32>,
    /// The newest [`VARIANT_VERSION`] that the daemon reads. `None` if it knows no variants.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variant_version: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prepared: Option<Prepared>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// The goal to stage that the daemon last saw while it was applying nothing. Once this is the
    /// one asked for, no permission for another goal will be used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub at_rest_for: Option<Goal>,
    /// Whether the last revision that the node tried failed on it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_failed: bool,
    /// The [`Order::retry`] that the daemon has acted on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry: Option<String>,
    /// Managed paths that differ from the current image, capped.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drifted: Vec<String>,
    /// The last value of the repair annotation that was carried out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repaired: Option<String>,
    /// Images besides the current and staged ones that the node has booted or would return to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<ImageRef>,
    /// `None` from a daemon that is too old to say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub boot_fallback: Option<BootFallback>,
    /// Packages that are layered on the host, and that the image to stage lacks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub missing_packages: Vec<String>,
    /// What was declared and is not in effect on this node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The node is back on [`Goal::Original`], and checked.
    pub restored: bool,
    pub released: bool,
}

/// What brings a node back from an image that never reaches systemd.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BootFallback {
    Greenboot,
    /// GRUB's own config counts boots, in the variable `boot_counter`.
    BootCounter,
    /// GRUB sources `custom.cfg`, where laminate counts them.
    CustomConfig,
    #[serde(other)]
    None,
}

/// A goal that is downloaded and ready to apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prepared {
    pub goal: Goal,
    pub disruption: Disruption,
    /// Which change needs that disruption.
    pub reason: String,
    /// The [`Order::settings`] that it was judged by.
    pub settings: String,
}

/// Why the node is not on a goal. It stands while that goal is asked for and no retry is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub goal: Goal,
    pub kind: FailureKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    /// The download failed. Nothing was changed, and the daemon keeps trying.
    Pull,
    /// The node cannot or may not take this goal. Nothing was changed.
    Refused,
    /// The goal was applied and the node was not healthy on it, so it went back. Only this kind
    /// counts against a revision.
    Check,
    /// The host could not make the change, for a reason of its own such as a full `/boot`.
    #[serde(other)]
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Done,
    Working,
    Degraded,
}

/// All that a Node's annotations say to or from laminate.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeAnnotations {
    pub order: Option<Order>,
    pub stage_image: Option<ImageRef>,
    pub desired_image: Option<ImageRef>,
    pub report: Option<Report>,
    pub staged_image: Option<ImageRef>,
    pub current_image: Option<ImageRef>,
    pub state: Option<State>,
    pub reason: String,
    pub repair: Option<String>,
    /// Whether there is an order that this release cannot read. It then counts as `None`.
    pub is_order_unreadable: bool,
    /// The same for the report.
    pub is_report_unreadable: bool,
}

impl NodeAnnotations {
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let image = |key: &str| annotations.get(key)?.parse().ok();
        let order = annotations
            .get(names::ORDER)
            .map(|text| of_this_protocol(text));
        let report = annotations
            .get(names::REPORT)
            .map(|text| of_this_protocol(text));

        Self {
            is_order_unreadable: matches!(order, Some(None)),
            order: order.flatten(),
            stage_image: image(names::STAGE_IMAGE),
            desired_image: image(names::DESIRED_IMAGE),
            is_report_unreadable: matches!(report, Some(None)),
            report: report.flatten(),
            staged_image: image(names::STAGED_IMAGE),
            current_image: image(names::CURRENT_IMAGE),
            state: annotations
                .get(names::STATE)
                .and_then(|text| State::parse(text)),
            reason: annotations.get(names::REASON).cloned().unwrap_or_default(),
            repair: annotations.get(names::REPAIR).cloned(),
        }
    }

    /// Every image that the node runs, is asked for, has staged or would return to.
    pub fn images(&self) -> impl Iterator<Item = &ImageRef> {
        let named = [
            &self.current_image,
            &self.desired_image,
            &self.stage_image,
            &self.staged_image,
        ];
        let held = self.report.iter().flat_map(|report| &report.holds);

        named.into_iter().flatten().chain(held)
    }

    /// What the node is asked to download.
    pub fn goal_to_stage(&self) -> Option<Goal> {
        match self.order.as_ref()?.leave {
            Some(Leave::StageOriginal | Leave::ApplyOriginal) => Some(Goal::Original),
            Some(Leave::Release) => None,
            None => self.stage_image.clone().map(Goal::Image),
        }
    }

    /// What the node is allowed to run.
    pub fn desired_goal(&self) -> Option<Goal> {
        match self.order.as_ref()?.leave {
            Some(Leave::ApplyOriginal) => Some(Goal::Original),
            Some(Leave::Release) => None,
            Some(Leave::StageOriginal) | None => self.desired_image.clone().map(Goal::Image),
        }
    }

    /// What the node is to be on next: the goal to stage, or else the one that it may run.
    pub fn asked_goal(&self) -> Option<Goal> {
        self.goal_to_stage().or_else(|| self.desired_goal())
    }

    /// What the node was last checked to run.
    pub fn current_goal(&self) -> Option<Goal> {
        if self.report.as_ref().is_some_and(|report| report.restored) {
            return Some(Goal::Original);
        }
        self.current_image.clone().map(Goal::Image)
    }
}

/// Whether a Node with these labels is a part of the control plane.
pub fn is_control_plane(labels: &BTreeMap<String, String>) -> bool {
    names::CONTROL_PLANE_ROLES
        .iter()
        .any(|role| labels.contains_key(*role))
}

/// The version is read first: a later one may give a known field another meaning.
fn of_this_protocol<T: DeserializeOwned>(text: &str) -> Option<T> {
    let json: serde_json::Value = serde_json::from_str(text).ok()?;
    if json["version"].as_u64() > Some(PROTOCOL_VERSION.into()) {
        return None;
    }

    serde_json::from_value(json).ok()
}

impl State {
    fn parse(text: &str) -> Option<Self> {
        [Self::Done, Self::Working, Self::Degraded]
            .into_iter()
            .find(|state| state.as_str() == text)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Done => "Done",
            Self::Working => "Working",
            Self::Degraded => "Degraded",
        }
    }
}

impl TryFrom<String> for Goal {
    type Error = BadImageRef;

    fn try_from(text: String) -> Result<Self, BadImageRef> {
        if text == "original" {
            Ok(Self::Original)
        } else {
            text.parse().map(Self::Image)
        }
    }
}

impl From<Goal> for String {
    fn from(goal: Goal) -> String {
        goal.to_string()
    }
}

impl fmt::Display for Goal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Image(image) => image.fmt(f),
            Self::Original => f.write_str("original"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_of_a_later_release_is_unreadable_and_not_absent() {
        let read = |order: Option<&str>| {
            let exchange = NodeAnnotations::read(
                &order
                    .map(|text| (names::ORDER.into(), text.into()))
                    .into_iter()
                    .collect(),
            );
            (exchange.order.is_some(), exchange.is_order_unreadable)
        };

        assert_eq!(read(None), (false, false));
        assert_eq!(
            read(Some(r#"{"version": 1, "newField": true}"#)),
            (true, false)
        );
        assert_eq!(
            read(Some(r#"{"version": 1, "leave": "NewStep"}"#)),
            (false, true)
        );
        assert_eq!(read(Some(r#"{"version": 2}"#)), (false, true));
    }
}
