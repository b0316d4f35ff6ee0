//! A host's files and deployments, as values. `host` reads and writes them, and `plan::daemon`
//! decides from them.
//!
//! Those that can be serialised are a part of the node's journal.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::layering::Requests;
use crate::api::reference::ImageRef;
use crate::image::record::Entry;

/// With a user's name after it, this key stands for their password.
pub const PASSWORD: &str = "password of ";

/// By path. The bytes of its files are in the host's store, so it can be applied with no network.
pub type Files = BTreeMap<String, FileState>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum FileState {
    Absent,
    File {
        sha256: String,
        meta: Meta,
    },
    Link {
        target: String,
        meta: Meta,
    },
    Directory {
        meta: Meta,
    },
    /// Any directory will do; one that must be made is made so.
    Parent {
        meta: Meta,
    },
    Password {
        sha256: String,
    },
    /// What laminate can neither keep nor make.
    Special,
}

/// The permissions and owner of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Meta {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Meta {
    pub const fn root(mode: u32) -> Self {
        Self {
            mode,
            uid: 0,
            gid: 0,
        }
    }

    pub fn of(entry: &Entry) -> Self {
        Self {
            mode: entry.mode,
            uid: entry.uid,
            gid: entry.gid,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deployment {
    pub stateroot: String,
    pub checksum: String,
    /// Tells apart deployments of one commit.
    pub serial: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub booted: Deployment,
    /// Where the deployment with the layering, or else the booted one, came from.
    pub source: Option<Source>,
    pub staged: Option<Deployment>,
    /// Whether another deployment, not a staged one, would boot next.
    pub is_displaced: bool,
    pub layering: Option<Layering>,
    /// Whether the tool is in the middle of something.
    pub is_busy: bool,
}

/// What was changed with rpm-ostree on this host, and is booted or pending.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layering {
    /// The first in boot order that has any of it.
    pub deployment: Deployment,
    pub requests: Requests,
    /// The commits that have it.
    pub commits: Vec<String>,
    /// The commit beneath that of `deployment`.
    pub base: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Source {
    Image(ImageRef),
    /// A commit in the host's repository, and the ref that it followed.
    Commit {
        checksum: String,
        origin: Option<String>,
    },
}
