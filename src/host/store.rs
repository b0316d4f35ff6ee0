//! File contents kept on the host, each under its SHA-256.
//!
//! A [`FileState`] names its contents only by hash. `files` takes the bytes from here, so a
//! revision can be applied or undone with no network.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::{Result, bail};

use super::root::{Found, Meta, UNLABELLED};
use super::{Host, STATE};
use crate::api::sha256_hex;
use crate::plan::host::FileState;

impl Host {
    /// Puts bytes in the store, and returns their name there.
    pub fn keep(&self, bytes: &[u8]) -> Result<String> {
        let sha256 = sha256_hex(bytes);
        self.store(&sha256, bytes)?;
        Ok(sha256)
    }

    pub fn stored(&self, sha256: &str) -> Result<std::fs::File> {
        let path = object_path(sha256);

        match self.root.find(&path)? {
            Some(Found::File(file, _)) => Ok(file),
            _ => bail!("{path} is missing, so a file cannot be put in place"),
        }
    }

    /// Removes from the store what none of `needed` refers to.
    pub fn sweep<'a>(&self, needed: impl Iterator<Item = &'a FileState>) -> Result<()> {
        let names = needed.filter_map(|state| match state {
            FileState::File { sha256, .. } | FileState::Password { sha256 } => Some(sha256),
            _ => None,
        });
        let needed: BTreeSet<&String> = names.collect();

        for name in self.root.list(&object_path(""))? {
            if !needed.contains(&name) {
                self.root.remove(&object_path(&name))?;
            }
        }

        Ok(())
    }

    /// Closed to all but root, since it holds secrets.
    pub fn make_state_directory(&self) -> Result<()> {
        if self.root.find(STATE)?.is_some() {
            return Ok(());
        }

        let label = |path: &str, kind: &str| self.label(path, kind);
        self.root.make_directory(STATE, Meta::root(0o700), &label)
    }

    pub(super) fn store(&self, sha256: &str, contents: impl Read) -> Result<()> {
        let path = object_path(sha256);
        if self.root.find(&path)?.is_some() {
            return Ok(());
        }

        self.make_state_directory()?;
        self.root
            .write(&path, contents, Meta::root(0o600), UNLABELLED)
    }
}

fn object_path(sha256: &str) -> String {
    format!("{STATE}/objects/{sha256}")
}
