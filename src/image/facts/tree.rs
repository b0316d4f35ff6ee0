//! A file tree that layers are applied to, as a container runtime would unpack them.
//!
//! It is how the facts of single layers become the facts of an image.

use std::collections::BTreeMap;

use super::fact::{Fact, Shape};
use crate::config::paths;
use crate::config::rendered::DIRECTORY_MODE;

#[derive(Default)]
pub struct Tree {
    pub entries: BTreeMap<String, Fact>,
}

impl Tree {
    /// Acts on a whiteout, or on the marker of an opaque directory.
    pub fn remove(&mut self, path: &str, marker: Shape) {
        let path = self.resolve(path);

        if marker == Shape::Opaque {
            self.remove_beneath(paths::parent(&path));
        } else {
            self.remove_beneath(&path);
            self.entries.remove(&path);
        }
    }

    pub fn add(&mut self, path: &str, mut fact: Fact) {
        let path = self.resolve(path);

        if fact.shape == Shape::HardLink {
            match self.entries.get(&fact.detail) {
                Some(target) => fact = target.clone(),
                None => fact.shape = Shape::File,
            }
        }

        if self.is_directory(&path) && fact.shape != Shape::Directory {
            self.remove_beneath(&path);
        }

        self.add_missing_parents(&path);
        self.entries.insert(path, fact);
    }

    fn add_missing_parents(&mut self, path: &str) {
        for parent in paths::ancestors(path) {
            if self.entries.contains_key(parent) {
                break;
            }
            let directory = Fact::new(Shape::Directory, DIRECTORY_MODE);
            self.entries.insert(parent.to_owned(), directory);
        }
    }

    fn remove_beneath(&mut self, directory: &str) {
        let range = paths::range_beneath(directory);

        self.entries.extract_if(range, |_, _| true).for_each(drop);
    }

    /// Follows the links among a path's parents. A path that leads into a loop stays as it is.
    fn resolve(&self, path: &str) -> String {
        // Most paths need no search.
        if self.is_directory(paths::parent(path)) {
            return path.to_owned();
        }

        paths::resolve(path, false, |path| self.link_at(path)).unwrap_or_else(|_| path.to_owned())
    }

    fn is_directory(&self, path: &str) -> bool {
        self.entries
            .get(path)
            .is_some_and(|fact| fact.shape == Shape::Directory)
    }

    fn link_at(&self, path: &str) -> Option<&str> {
        match self.entries.get(path) {
            Some(fact) if fact.shape == Shape::Link => Some(&fact.detail),
            _ => None,
        }
    }
}
