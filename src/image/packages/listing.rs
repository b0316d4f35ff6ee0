//! What was read from one database, and how the facts keep it.
//!
//! Each listing is a line: its key, a NUL, and JSON. The key is made of the hashes of the files, so
//! a listing holds under whatever path they end up, and an image's are its layers' end to end.

use serde::{Deserialize, Serialize};

use super::rpm::LOG_SUFFIX;
use super::{Manager, Package};
use crate::api::sha256_hex;
use crate::image::facts::{Fact, Facts, Shape};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Listing {
    Packages(Vec<Package>),
    /// Why the file gives no list, on any machine.
    Unreadable(String),
    /// Why this machine could not read it, such as a full disk.
    NotRead(String),
}

/// A database's files, by SHA-256.
pub(super) struct Database {
    pub manager: Manager,
    pub file: String,
    /// SQLite's log, unless that is absent or empty.
    pub log: Option<String>,
}

impl Database {
    /// `None` if `fact_at` knows of no file at `path` that has anything in it.
    pub fn at(
        manager: Manager,
        path: &str,
        fact_at: impl Fn(&str) -> Option<Fact>,
    ) -> Option<Self> {
        let hash_at = |path: &str| {
            let file = fact_at(path).filter(|fact| fact.shape == Shape::File)?;
            Some(file.detail).filter(|hash| *hash != sha256_hex(b""))
        };

        Some(Self {
            manager,
            file: hash_at(path)?,
            log: hash_at(&format!("{path}{LOG_SUFFIX}")),
        })
    }

    pub fn key(&self) -> String {
        let log = self.log.as_deref().unwrap_or_default();

        format!("{} {} {log}", self.manager.file_name(), self.file)
    }
}

pub(super) fn line(key: &str, listing: &Listing) -> serde_json::Result<String> {
    Ok(format!("{key}\0{}\n", serde_json::to_string(listing)?))
}

pub(super) fn find(facts: &Facts, key: &str) -> Option<Listing> {
    let (_, json) = lines(facts).find(|(found, _)| *found == key)?;

    serde_json::from_str(json).ok()
}

/// Whether reading the layers again would give no more. Only such facts are worth keeping.
pub fn are_final(facts: &Facts) -> bool {
    !lines(facts).any(|(_, json)| matches!(serde_json::from_str(json), Ok(Listing::NotRead(_))))
}

fn lines(facts: &Facts) -> impl Iterator<Item = (&str, &str)> {
    let text = std::str::from_utf8(facts.listings()).unwrap_or_default();

    text.lines().filter_map(|line| line.split_once('\0'))
}
