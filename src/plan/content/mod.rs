//! Per-node content: NodeConfigs → what a revision keeps of them, and where each node is headed.
//!
//! ```text
//! share      which NodeConfigs are a node's, and what they come to for it
//! template   one template → one node's text
//! update     whether the NodeConfigs as they are now make a revision of a pool
//! route      a revision and a node → the image that the node is to run
//! ```
//!
//! A node with content of its own runs a *variant*: the pool's image with one layer more.
//! `config::own` merges that content over the pool's, and `build::append::variant` makes the image.

pub mod route;
pub mod share;
mod template;
#[cfg(test)]
pub mod tests;
pub mod update;

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Result;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::api::node_config::NodeConfigSpec;
use crate::api::versioned;
use crate::config::rendered::as_base64;
use crate::image::archive;

const VERSION: u32 = 1;

/// A short name for some bytes, from which they cannot be guessed.
pub type Fingerprint<'a> = &'a dyn Fn(&[u8]) -> String;

/// All that a revision's variants are made of, besides its image and the Nodes' labels. It holds
/// secrets, and so is stored only in encrypted form.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Content {
    /// By name, which is the order that they merge in.
    pub configs: BTreeMap<String, NodeConfigSpec>,
    pub secrets: SecretEntries,
    /// The pool's `spec.secretPaths`.
    pub secret_paths: Vec<String>,
}

/// By the name of the Secret, and then of the node. A Secret that does not exist is left out.
pub type SecretEntries = BTreeMap<String, BTreeMap<String, SecretEntry>>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct SecretEntry(#[serde(with = "as_base64")] pub Bytes);

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    content: T,
}

impl Content {
    /// The same bytes for the same content.
    pub fn to_json(&self) -> Vec<u8> {
        let stored = Stored {
            version: VERSION,
            content: self,
        };

        serde_json::to_vec(&stored).unwrap_or_default()
    }

    /// It is compressed first, since nothing can be once it is encrypted.
    pub fn pack(&self) -> Result<Vec<u8>> {
        archive::gzip(&self.to_json())
    }

    pub fn unpack(packed: &[u8]) -> Result<Self> {
        let mut json = Vec::new();
        archive::decompress(packed)?.read_to_end(&mut json)?;

        let stored: Stored<Self> = versioned("the per-node content", VERSION, &json)?;
        Ok(stored.content)
    }
}
