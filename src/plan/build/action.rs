//! Every write that the build decisions can ask for.
//!
//! `build::builder` carries them out, through the back end for the cluster's kinds.

use std::sync::Arc;

use serde_json::Value;

use crate::api::build::Build;
use crate::api::reference::ImageRef;

/// What is done for one stage.
#[derive(Clone, Debug, PartialEq)]
pub enum StageAction {
    /// Makes laminate's own BuildConfig say what it builds.
    ShowDockerfile(String),
    /// Does what the back end needs done before anyone starts a Build.
    Prepare,
    /// Notes that a person started it under this release, and so wants its corrections.
    MarkRequest(Arc<Build>),
    /// Ends one that has nothing to do.
    Skip(Arc<Build>),
    /// Starts it, or sees how it is going.
    Advance(Arc<Build>),
    /// Makes its image the result of its inputs.
    Accept(Arc<Build>),
    /// With which try at these inputs it is.
    Create {
        tries: u32,
    },
    Other(Action),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Cancel(Arc<Build>, Cancellation),
    /// Ends one that cannot run, with why, so that nobody waits for it.
    Fail(Arc<Build>, String),
    /// Its log goes with it.
    Delete(Arc<Build>),
    Tag {
        stream: String,
        tag: &'static str,
        image: ImageRef,
    },
    /// Points a stream's `latest` at a setting's image, or removes it.
    FollowSetting {
        stream: String,
        image: Option<String>,
    },
    /// A merge patch.
    PatchStream(String, Value),
    PatchConfig(String, Value),
    CreateStream(Value),
    CreateConfig(Value),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cancellation {
    /// Someone asked for it.
    Requested,
    /// With what took its place.
    Superseded(&'static str),
}

impl StageAction {
    /// Whether both do the same thing to the same Build, which may have changed in between.
    pub fn repeats(&self, other: &Self) -> bool {
        let name = |action: &Self| action.build().map(|build| build.name().to_owned());

        std::mem::discriminant(self) == std::mem::discriminant(other) && name(self) == name(other)
    }

    pub fn build(&self) -> Option<&Build> {
        match self {
            Self::MarkRequest(build)
            | Self::Skip(build)
            | Self::Advance(build)
            | Self::Accept(build)
            | Self::Other(Action::Cancel(build, _)) => Some(build),
            _ => None,
        }
    }
}
