//! The tree as it will be: what has been placed so far, over the base.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bytes::Bytes;

use super::facts::{Fact, Facts, Shape};
use super::record::{Entry, Kind};
use crate::api::sha256_hex;
use crate::config::paths;

pub struct View<'a> {
    pub base: &'a Facts,
    /// By the path on the host.
    pub entries: BTreeMap<String, Entry>,
    /// By SHA-256.
    pub contents: BTreeMap<String, Bytes>,
    pub warnings: Vec<String>,
}

impl View<'_> {
    pub fn link_at(&self, path: &str) -> Option<String> {
        match self.entries.get(path).map(|entry| &entry.kind) {
            Some(Kind::Link { target }) => Some(target.clone()),
            Some(_) => None,
            None => self
                .base
                .get(path)
                .filter(|fact| fact.shape == Shape::Link)
                .map(|fact| fact.detail),
        }
    }

    pub fn resolve(&self, path: &str, to_the_end: bool) -> Result<String> {
        paths::resolve(path, to_the_end, |path| self.link_at(path))
    }

    pub fn shape_at(&self, path: &str) -> Option<Shape> {
        match self.entries.get(path).map(|entry| &entry.kind) {
            Some(Kind::File { .. } | Kind::Secret { .. }) => Some(Shape::File),
            Some(Kind::Directory | Kind::Parent) => Some(Shape::Directory),
            Some(Kind::Link { .. }) => Some(Shape::Link),
            Some(Kind::Absent) => None,
            None => self.base.get(path).map(|fact| fact.shape),
        }
    }

    /// The text of the file that `path` leads to, if that is known.
    pub fn text(&self, path: &str) -> Option<String> {
        let path = self.resolve(path, true).ok()?;
        let bytes = match self.entries.get(&path).map(|entry| &entry.kind) {
            Some(Kind::File { sha256 }) => self.contents.get(sha256)?.clone(),
            Some(_) => return None,
            None => self.base.get(&path)?.content?,
        };
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The paths that exist beneath a directory, in order.
    pub fn beneath(&self, directory: &str) -> Vec<String> {
        let placed = self
            .entries
            .range(format!("{directory}/")..format!("{directory}0"))
            .map(|(path, _)| path.as_str());
        let all: std::collections::BTreeSet<&str> = self
            .base
            .beneath(directory)
            .map(|(path, _)| path)
            .chain(placed)
            .collect();
        all.into_iter()
            .filter(|path| self.shape_at(path).is_some())
            .map(str::to_owned)
            .collect()
    }

    pub fn file(&mut self, bytes: Bytes) -> Kind {
        let sha256 = sha256_hex(&bytes);
        self.contents.insert(sha256.clone(), bytes);
        Kind::File { sha256 }
    }

    /// Places an entry at a resolved path, unless the tree has no room for it there.
    pub fn put(&mut self, path: String, mut entry: Entry) -> Result<()> {
        let in_the_way = |above: &&str| {
            self.shape_at(above)
                .is_some_and(|shape| shape != Shape::Directory)
        };
        if let Some(file) = paths::ancestors(&path).find(in_the_way) {
            bail!("{file} is a file, so nothing can lie beneath it; choose another path");
        }
        let is_directory = matches!(entry.kind, Kind::Directory | Kind::Parent);
        match self.shape_at(&path) {
            Some(Shape::Directory) if !is_directory => {
                bail!(
                    "{path} is a directory in the base; name a file inside it, or remove it in the Dockerfile"
                )
            }
            Some(Shape::File | Shape::Other) if is_directory => {
                bail!(
                    "{path} is a file in the base; choose another path, or remove it in the Dockerfile"
                )
            }
            // Replacing /opt or /bin would cut off all that the host keeps there.
            Some(Shape::Link) if self.is_structural(&path) => {
                bail!(
                    "{path} is the base's link to a directory, and replacing it would break the host; name a path inside it"
                )
            }
            _ => {}
        }
        entry.unit = entry
            .unit
            .or_else(|| paths::unit_of(&path).map(str::to_owned));
        entry.as_in_base = !path.starts_with("/var/") && is_same(self.base.get(&path), &entry);
        self.entries.insert(path, entry);
        Ok(())
    }

    fn is_structural(&self, link: &str) -> bool {
        !self.entries.contains_key(link)
            && (paths::split(link).0.is_empty() || ["/usr/local", "/var/run"].contains(&link))
    }
}

fn is_same(fact: Option<Fact>, entry: &Entry) -> bool {
    let Some(fact) = fact else {
        return entry.kind == Kind::Absent;
    };
    let kind = match fact.shape {
        Shape::File => Kind::File {
            sha256: fact.detail,
        },
        Shape::Link => Kind::Link {
            target: fact.detail,
        },
        Shape::Directory => Kind::Directory,
        _ => return false,
    };
    (&kind, fact.mode, fact.owner) == (&entry.kind, entry.mode, (entry.uid, entry.gid))
}
