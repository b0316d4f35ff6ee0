//! The record that a config layer carries of itself.
//!
//! Diff, drift and the daemon read this, and never need the MachineConfigs that it came from.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::archive::ROOT;
use crate::api::versioned;

pub const VERSION: u32 = 1;
pub const LINK_MODE: u32 = 0o777;
/// Where the record is in the image.
pub const PATH: &str = "/usr/lib/laminate/record.json";
/// `/var/x` rides in the image as `/usr/lib/laminate/var/x`, since an update leaves `/var` alone.
pub const VAR_STASH: &str = "/usr/lib/laminate/var";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub version: u32,
    /// Identifies the file tree beneath the config layer. Between records that agree on it,
    /// nothing differs but what they list.
    pub lower: String,
    /// By the path on the host, with the base's symlinks followed. Unit links and SSH key files
    /// are here too. Parent directories that were only implied are not.
    pub entries: BTreeMap<String, Entry>,
    /// What a container build added beneath `/var`, which an update would otherwise leave behind.
    /// The image holds each at its own path.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub built: BTreeMap<String, Entry>,
    /// For each user, the secret that is their password hash.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub passwords: BTreeMap<String, String>,
    /// One argument each, in order, repeats kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kernel_arguments: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub fips: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    #[serde(flatten)]
    pub kind: Kind,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The path as the config spelt it, where that differs. Disruption rules match either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<String>,
    /// The unit that this is the file, drop-in, mask or enablement link of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    /// Whether this holds a user's SSH keys.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ssh_keys: bool,
    /// Whether the base has just this, so that declaring it changes nothing.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub as_in_base: bool,
    /// Whether the config only adds to this file, and so does not mean to replace a node's own
    /// lines.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub appended: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Kind {
    File {
        sha256: String,
    },
    /// A file whose bytes are in no layer.
    Secret {
        id: String,
    },
    Directory,
    /// A directory that is made if it is missing, and is otherwise left as it is.
    Parent,
    Link {
        target: String,
    },
    /// Must not exist, whatever the base has.
    Absent,
}

/// Where the image holds what belongs at `path` on the host.
pub fn carried_at(path: &str) -> String {
    match path.strip_prefix("/var/") {
        Some(rest) => format!("{VAR_STASH}/{rest}"),
        None => path.to_owned(),
    }
}

/// Whether the path is beneath `/var`, which an update of the image leaves alone.
pub fn is_in_var(path: &str) -> bool {
    path.starts_with("/var/")
}

/// Whether a running host can be written at this path.
pub fn is_writable(path: &str) -> bool {
    path.starts_with("/etc/") || is_in_var(path)
}

impl Entry {
    pub fn new(kind: Kind, mode: u32, (uid, gid): (u32, u32)) -> Self {
        Self {
            kind,
            mode,
            uid,
            gid,
            declared: None,
            unit: None,
            ssh_keys: false,
            as_in_base: false,
            appended: false,
        }
    }

    pub fn link(target: String) -> Self {
        Self::new(Kind::Link { target }, LINK_MODE, ROOT)
    }

    pub fn absent() -> Self {
        Self::new(Kind::Absent, 0, ROOT)
    }

    pub fn owner(&self) -> (u32, u32) {
        (self.uid, self.gid)
    }
}

impl Record {
    pub fn secret_ids(&self) -> impl Iterator<Item = &String> {
        let files = self.entries.values().filter_map(|entry| match &entry.kind {
            Kind::Secret { id } => Some(id),
            _ => None,
        });

        files.chain(self.passwords.values())
    }

    pub fn parse(bytes: &[u8]) -> anyhow::Result<Self> {
        versioned("the image's record", VERSION, bytes)
    }
}
