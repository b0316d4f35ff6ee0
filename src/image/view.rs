//! The host's file tree as it will be: what has been placed so far, over the base.
//!
//! Each step of making a layer reads the tree and adds to it through a [`View`], and so sees what
//! the steps before it have done.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use bytes::Bytes;

use super::facts::{Facts, Shape};
use super::record::{self, Entry, Kind};
use crate::api::{clip, sha256_hex};
use crate::config::budget::PathBudget;
use crate::config::paths;

pub struct View<'a> {
    pub base: &'a Facts,
    /// By the path on the host.
    pub entries: BTreeMap<String, Entry>,
    /// By SHA-256.
    pub contents: BTreeMap<String, Bytes>,
    pub warnings: Vec<String>,
    /// Links can make a path far deeper than it was declared, so paths are counted again here.
    path_budget: PathBudget,
}

impl<'a> View<'a> {
    pub fn over(base: &'a Facts) -> Self {
        Self {
            base,
            entries: BTreeMap::new(),
            contents: BTreeMap::new(),
            warnings: Vec::new(),
            path_budget: PathBudget::default(),
        }
    }

    /// The target, if `path` is a symbolic link.
    pub fn link_at(&self, path: &str) -> Option<String> {
        match self.placed_at(path) {
            Some(Kind::Link { target }) => Some(target.clone()),
            Some(_) => None,
            None => self.base.link_at(path),
        }
    }

    /// Where `path` leads. Its last name is followed only if `to_the_end`.
    pub fn resolve(&self, path: &str, to_the_end: bool) -> Result<String> {
        paths::resolve(path, to_the_end, |path| self.link_at(path))
    }

    pub fn shape_at(&self, path: &str) -> Option<Shape> {
        match self.placed_at(path) {
            Some(Kind::File { .. } | Kind::Secret { .. }) => Some(Shape::File),
            Some(Kind::Directory | Kind::Parent) => Some(Shape::Directory),
            Some(Kind::Link { .. }) => Some(Shape::Link),
            Some(Kind::Absent) => None,
            None => self.base.get(path).map(|fact| fact.shape),
        }
    }

    pub fn exists(&self, path: &str) -> bool {
        self.shape_at(path).is_some()
    }

    /// The text of the file that `path` leads to, if that is known.
    pub fn text(&self, path: &str) -> Option<String> {
        let path = self.resolve(path, true).ok()?;
        let bytes = match self.placed_at(&path) {
            Some(Kind::File { sha256 }) => self.contents.get(sha256)?.clone(),
            Some(_) => return None,
            None => self.base.get(&path)?.content?,
        };

        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The paths that exist beneath a directory, in order.
    pub fn beneath(&self, directory: &str) -> Vec<String> {
        let in_base = self.base.beneath(directory);
        let placed = self.entries.range(paths::range_beneath(directory));

        let mut all = BTreeSet::new();
        all.extend(in_base.map(|(path, _)| path));
        all.extend(placed.map(|(path, _)| path.as_str()));
        all.retain(|path| self.exists(path));

        all.into_iter().map(str::to_owned).collect()
    }

    /// Keeps a file's bytes for the layer, and returns the kind of an entry that holds them.
    pub fn store_file(&mut self, bytes: Bytes) -> Kind {
        let sha256 = sha256_hex(&bytes);
        self.contents.insert(sha256.clone(), bytes);

        Kind::File { sha256 }
    }

    /// Places an entry at a resolved path, unless the tree has no room for it there.
    pub fn put(&mut self, path: String, mut entry: Entry) -> Result<()> {
        self.path_budget
            .spend(&path)
            .with_context(|| clip(&path, 200))?;
        self.check_parents(&path)?;
        self.check_replaceable(&path, &entry.kind)?;

        if entry.unit.is_none() {
            entry.unit = paths::unit_of(&path).map(str::to_owned);
        }
        // What the base has in /var says nothing of what a node has there.
        entry.as_in_base = !record::is_in_var(&path) && self.is_as_in_base(&path, &entry);
        self.entries.insert(path, entry);

        Ok(())
    }

    fn placed_at(&self, path: &str) -> Option<&Kind> {
        self.entries.get(path).map(|entry| &entry.kind)
    }

    fn check_parents(&self, path: &str) -> Result<()> {
        for parent in paths::ancestors(path) {
            if self
                .shape_at(parent)
                .is_some_and(|shape| shape != Shape::Directory)
            {
                bail!("{parent} is a file, so nothing can lie beneath it; choose another path");
            }
        }

        Ok(())
    }

    fn check_replaceable(&self, path: &str, new: &Kind) -> Result<()> {
        let is_directory = matches!(new, Kind::Directory | Kind::Parent);

        match self.shape_at(path) {
            Some(Shape::Directory) if !is_directory => bail!(
                "{path} is a directory in the base; \
                 name a file inside it, or remove it in the Dockerfile"
            ),
            Some(Shape::File | Shape::Other) if is_directory => bail!(
                "{path} is a file in the base; choose another path, or remove it in the Dockerfile"
            ),
            Some(Shape::Link) if self.is_layout_link(path) => bail!(
                "{path} is the base's link to a directory, \
                 and replacing it would break the host; name a path inside it"
            ),
            _ => Ok(()),
        }
    }

    /// Replacing a link such as `/opt` or `/bin` would cut off all that the host keeps there.
    fn is_layout_link(&self, link: &str) -> bool {
        let is_from_base = !self.entries.contains_key(link);
        let is_top_level = paths::parent(link).is_empty();

        is_from_base && (is_top_level || matches!(link, "/usr/local" | "/var/run"))
    }

    fn is_as_in_base(&self, path: &str, entry: &Entry) -> bool {
        let Some(fact) = self.base.get(path) else {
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

        kind == entry.kind && fact.mode == entry.mode && fact.owner == entry.owner()
    }
}
