//! A Build: one run of a BuildConfig, and how it has gone.

use std::fmt;

use jiff::Timestamp;
use kube::api::{DynamicObject, ObjectMeta};
use serde::{Deserialize, Serialize};

use super::spec::{BuildSpec, Output};
use super::{AUTOMATIC, NUMBER, TRY, VERDICT};
use crate::api::names;
use crate::api::parsed::{field_or_default, or_empty};

/// The reasons for which the same build might succeed if it is tried again.
const PASSING_REASONS: [&str; 9] = [
    "BuildPodDeleted",
    "BuildPodEvicted",
    "BuildPodUnschedulable",
    "CannotCreateBuildPod",
    "FetchImageContentFailed",
    "MissingInput",
    "MissingPushSecret",
    "PullBuilderImageFailed",
    "PushImageToRegistryFailed",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Build {
    pub metadata: ObjectMeta,
    pub spec: BuildSpec,
    pub status: BuildStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BuildStatus {
    pub phase: Phase,
    /// Whether someone has asked for it to be cancelled.
    pub cancelled: bool,
    pub reason: String,
    pub message: String,
    pub log_snippet: String,
    pub start_timestamp: Option<Timestamp>,
    pub completion_timestamp: Option<Timestamp>,
    /// In nanoseconds.
    pub duration: u64,
    /// Empty until it has started.
    pub output_docker_image_reference: String,
    #[serde(deserialize_with = "or_empty")]
    output: Output,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    New,
    Pending,
    Running,
    Complete,
    Failed,
    Cancelled,
    #[serde(other)]
    Error,
}

/// What became of a finished Build.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Its image is now the result of its inputs.
    Accepted,
    /// Its files are those of the result so far, which stays.
    Unchanged,
    /// It says nothing about its inputs.
    Superseded,
}

impl From<DynamicObject> for Build {
    /// One that cannot be read counts as ended, with that for its error.
    fn from(object: DynamicObject) -> Self {
        let spec = field_or_default::<BuildSpec>(&object, "Build", "spec");
        let status = field_or_default::<BuildStatus>(&object, "Build", "status");
        let metadata = object.metadata;

        match (spec, status) {
            (Ok(spec), Ok(status)) => Self {
                metadata,
                spec,
                status,
            },
            (Err(message), _) | (_, Err(message)) => {
                let status = BuildStatus {
                    phase: Phase::Error,
                    message,
                    ..BuildStatus::default()
                };
                Self {
                    metadata,
                    spec: BuildSpec::default(),
                    status,
                }
            }
        }
    }
}

impl Build {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        names::annotation(&self.metadata, key)
    }

    pub fn number(&self) -> u64 {
        let number = self
            .annotation(NUMBER)
            .and_then(|number| number.parse().ok());

        number.unwrap_or(0)
    }

    pub fn tries(&self) -> u32 {
        let tries = self
            .annotation(TRY)
            .and_then(|tries| tries.parse::<u16>().ok());

        tries.map_or(1, u32::from)
    }

    /// Whether laminate started it, and not a person.
    pub fn is_automatic(&self) -> bool {
        self.annotation(AUTOMATIC).is_some()
    }

    pub fn verdict(&self) -> Option<Verdict> {
        let verdict = self.annotation(VERDICT)?;
        let known = [Verdict::Unchanged, Verdict::Superseded]
            .into_iter()
            .find(|known| known.as_str() == verdict);

        Some(known.unwrap_or(Verdict::Accepted))
    }

    pub fn phase(&self) -> Phase {
        self.status.phase
    }

    pub fn is_finished(&self) -> bool {
        !matches!(self.phase(), Phase::New | Phase::Pending | Phase::Running)
    }

    /// Whether it has ended with no image.
    pub fn has_failed(&self) -> bool {
        self.is_finished() && self.phase() != Phase::Complete
    }

    /// The digest that it pushed, if it says.
    pub fn digest(&self) -> Option<&str> {
        self.status.output.to.as_ref()?.image_digest.as_deref()
    }

    /// Whether the same build might succeed if it is tried again.
    pub fn may_pass(&self) -> bool {
        PASSING_REASONS.contains(&self.status.reason.as_str())
    }

    /// How it ended badly, for a pool's condition.
    pub fn failure(&self) -> String {
        let status = &self.status;
        let mut said = vec![status.reason.as_str(), &status.message, &status.log_snippet];
        said.retain(|part| !part.is_empty());

        format!(
            "Build {} ended as {}: {}",
            self.name(),
            self.phase(),
            said.join(": ")
        )
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Unchanged => "unchanged",
            Self::Superseded => "superseded",
        }
    }
}
