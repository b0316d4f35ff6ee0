//! A rendered config: what a set of MachineConfigs means, with every trace of its spelling gone.
//!
//! Two configs that mean the same are equal as values, and so have the same name. `merge` makes
//! one, and `image` turns it into a layer.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::api::{sha256_hex, versioned};

const VERSION: u32 = 1;
/// As long as the MCO's hashes.
const NAME_DIGITS: usize = 32;

/// Its JSON is a stored format, and the input of its name. So a new field must be left out when
/// it is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rendered {
    /// By clean absolute path as declared, before the base's symlinks are followed. Unit files,
    /// drop-ins and masks are here too, under `/etc/systemd/system`.
    pub entries: BTreeMap<String, Entry>,
    /// The units to enable, and those to disable.
    pub enabled: BTreeMap<String, bool>,
    pub users: BTreeMap<String, User>,
    /// One argument each, in order, repeats kept.
    pub kernel_arguments: Vec<String>,
    pub extensions: BTreeSet<String>,
    /// `None` for the default kernel.
    pub kernel_type: Option<String>,
    pub fips: bool,
    pub os_image_url: Option<String>,
}

/// What is `None` stays as the base has it, or else is the default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub kind: Kind,
    pub mode: Option<u32>,
    pub user: Option<Owner>,
    pub group: Option<Owner>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Kind {
    File(#[serde(with = "as_base64")] Bytes),
    /// The base's bytes at this path, if any, and then these.
    Appended(#[serde(with = "as_base64")] Bytes),
    /// A file whose bytes were taken out.
    Secret(SecretId),
    Directory,
    Link(String),
    /// Becomes a copy of its target when the layer is made.
    HardLink(String),
    /// An emptied drop-in, which must not exist.
    Absent,
    /// The path of a unit that must not be masked.
    Unmasked,
}

/// Names a secret without telling anything of it: its HMAC under the cluster key, in hex.
pub type SecretId = String;

/// `root` is always `Id(0)`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Owner {
    Id(u32),
    Name(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct User {
    pub ssh_keys: BTreeSet<String>,
    pub password: Option<Password>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Password {
    Hash(String),
    Secret(SecretId),
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    config: T,
}

pub const FILE_MODE: u32 = 0o644;
pub const DIRECTORY_MODE: u32 = 0o755;

impl Entry {
    /// With nothing said of its mode or owner.
    pub fn plain(kind: Kind) -> Self {
        let entry = Self {
            kind,
            mode: None,
            user: None,
            group: None,
        };

        entry.normalised()
    }

    /// What replaces the base's file takes nothing from it, so there the defaults are spelt out.
    pub fn normalised(mut self) -> Self {
        self.mode = match self.kind {
            Kind::File(_) | Kind::Secret(_) => Some(self.mode.unwrap_or(FILE_MODE)),
            Kind::Link(_) => None,
            _ => return self,
        };
        self.user.get_or_insert(Owner::Id(0));
        self.group.get_or_insert(Owner::Id(0));

        self
    }
}

impl Rendered {
    pub fn to_bytes(&self) -> Vec<u8> {
        let stored = Stored {
            version: VERSION,
            config: self,
        };

        serde_json::to_vec(&stored).unwrap_or_default()
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let stored: Stored<Self> = versioned("the rendered config", VERSION, bytes)?;

        Ok(stored.config)
    }

    /// `rendered-<pool>-<hash>`. Take the secrets out first, or the name would be an unkeyed hash
    /// of them.
    pub fn name(&self, pool: &str) -> String {
        let hash = sha256_hex(&self.to_bytes());

        format!("rendered-{pool}-{}", &hash[..NAME_DIGITS])
    }
}

/// Bytes as a base64 string, for `#[serde(with)]`.
pub mod as_base64 {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use bytes::Bytes;
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(bytes: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = STANDARD.decode(text).map_err(serde::de::Error::custom)?;

        Ok(bytes.into())
    }
}
