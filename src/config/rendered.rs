//! A rendered config: what a set of MachineConfigs means, with every trace of its spelling gone.
//!
//! Two configs that mean the same are equal as values, and so have the same name.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rendered {
    /// By clean absolute path as declared, before the base's symlinks are followed. Unit files,
    /// drop-ins and masks are here too, under `/etc/systemd/system`.
    pub entries: BTreeMap<String, Entry>,
    /// Every unit that a config names.
    pub units: BTreeMap<String, Unit>,
    pub users: BTreeMap<String, User>,
    /// One argument each, in order, repeats kept.
    pub kernel_arguments: Vec<String>,
    pub extensions: BTreeSet<String>,
    /// `None` for the default kernel.
    pub kernel_type: Option<String>,
    pub fips: bool,
    pub os_image_url: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    File {
        content: Content,
        mode: u32,
        user: Owner,
        group: Owner,
    },
    /// `mode: None` keeps the mode of a directory that the base has.
    Directory {
        mode: Option<u32>,
        user: Owner,
        group: Owner,
    },
    /// A hard link becomes a copy of its target when the layer is made.
    Link {
        target: String,
        hard: bool,
        user: Owner,
        group: Owner,
    },
    /// Must not exist: an emptied drop-in, or the path of a unit that was unmasked.
    Absent,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Bytes(Bytes),
    /// The base's bytes at this path, if any, and then these.
    AppendedToBase(Bytes),
    /// Taken out; this is its name.
    Secret(SecretId),
}

/// Names a secret without telling anything of it: its HMAC under the cluster key, in hex.
pub type SecretId = String;

/// `root` is always `Id(0)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Owner {
    Id(u32),
    Name(String),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Unit {
    pub enabled: Option<bool>,
    pub mask: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct User {
    pub ssh_keys: BTreeSet<String>,
    pub password: Option<Password>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Password {
    Hash(String),
    Secret(SecretId),
}
