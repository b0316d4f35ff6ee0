//! What is wrong with a pool, and stays so until a person acts.
//!
//! Each fault becomes one of the pool's `Degraded` conditions. Its message names the object, the
//! field and the cure. What ends by itself is a [`Wait`](super::wait::Wait).

use super::pool::{IMAGE_BUILD_DEGRADED, NODE_DEGRADED, RENDER_DEGRADED, REVISION_DEGRADED};

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    pub reason: FaultReason,
    pub message: String,
}

/// Each variant's name is the reason of its condition, and so never changes once released.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FaultReason {
    RenderFailed,
    InvalidSettings,
    SettingsMissing,
    ClusterKeyMissing,
    BuildFailed,
    ImageMissing,
    Refused,
    UnknownRevision,
    UnreadableRevision,
    RevisionMissing,
    RevisionNotRecorded,
    RestoreIncomplete,
    WrongMode,
    Halted,
    RolledBack,
    NodesFailed,
}

impl FaultReason {
    pub fn because(self, message: impl Into<String>) -> Fault {
        Fault {
            reason: self,
            message: message.into(),
        }
    }

    pub fn name(self) -> String {
        format!("{self:?}")
    }

    /// The type of the condition that shows it.
    pub fn condition(self) -> &'static str {
        match self {
            Self::RenderFailed
            | Self::InvalidSettings
            | Self::SettingsMissing
            | Self::ClusterKeyMissing => RENDER_DEGRADED,
            Self::BuildFailed | Self::ImageMissing => IMAGE_BUILD_DEGRADED,
            Self::Refused
            | Self::UnknownRevision
            | Self::UnreadableRevision
            | Self::RevisionMissing
            | Self::RevisionNotRecorded
            | Self::RestoreIncomplete
            | Self::WrongMode
            | Self::Halted
            | Self::RolledBack => REVISION_DEGRADED,
            Self::NodesFailed => NODE_DEGRADED,
        }
    }
}
