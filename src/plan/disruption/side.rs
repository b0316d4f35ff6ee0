//! One side of a change, as the rules read it: an image's record, and the bytes of its files.

use crate::image::record::{Entry, Kind, Record};
use crate::plan::changes::Change;
use crate::plan::diff::Snapshot;

#[derive(Clone, Copy)]
pub struct Side<'a> {
    /// `None` for an image that laminate did not make.
    pub record: Option<&'a Record>,
    /// The bytes of [`super::REGISTRIES_CONF`], managed or not.
    pub registries: &'a [u8],
    /// What is at a path, managed or not.
    pub contents: &'a dyn Fn(&str) -> Contents,
}

#[derive(Debug, PartialEq)]
pub enum Contents {
    Absent,
    Text(String),
    /// No plain file, a large one, or one whose bytes are not at hand.
    Unknown,
}

impl Contents {
    /// No rule reads more of a file.
    pub const LIMIT: usize = 1 << 20;

    pub fn of(bytes: &[u8]) -> Self {
        if bytes.len() > Self::LIMIT {
            return Self::Unknown;
        }

        Self::Text(String::from_utf8_lossy(bytes).into_owned())
    }
}

impl<'a> Side<'a> {
    pub(super) fn entries(self) -> impl Iterator<Item = (&'a String, &'a Entry)> {
        self.record.into_iter().flat_map(|record| &record.entries)
    }

    /// Putting this path back as this side has it.
    pub(super) fn repair(self, path: &'a str) -> Change<'a> {
        Change {
            path,
            old: None,
            new: self.record.and_then(|record| record.entries.get(path)),
        }
    }

    /// Empty where there is no file. A secret is not read, since a reason may quote a line.
    pub(super) fn text(self, path: &str) -> Result<String, String> {
        let entry = self.record.and_then(|record| record.entries.get(path));
        if entry.is_some_and(|entry| matches!(entry.kind, Kind::Secret { .. })) {
            return Err(format!("no rule reads {path}, which is a secret"));
        }

        match (self.contents)(path) {
            Contents::Absent => Ok(String::new()),
            Contents::Text(text) => Ok(text),
            Contents::Unknown => Err(format!("the lines of {path} are not known")),
        }
    }
}

pub fn contents_in(image: &Snapshot, path: &str) -> Contents {
    match image.bytes(path) {
        Some(bytes) => Contents::of(&bytes),
        None if image.has(path) => Contents::Unknown,
        None => Contents::Absent,
    }
}
