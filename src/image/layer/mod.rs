//! Makes the config layer: a rendered config, fitted to the base that it will lie on.
//!
//! `place` works out each path on the host, `members` turns those into the members of a tar, and
//! `tmpfiles` writes the lines that fill `/var` at a first boot.

mod members;
pub mod own;
mod parents;
mod place;
mod tmpfiles;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytes::Bytes;

use super::archive::{self, Packed};
use super::built;
pub use super::error::Needs;
use super::error::Unfit;
use super::facts::Facts;
use super::record::{self, Kind, Record};
use super::view::View;
use crate::api::{describe, sha256_hex};
use crate::config::paths;
use crate::config::rendered::Rendered;

/// Rises with each release that corrects what a layer holds. A rebuild that was asked for under an
/// earlier value does not count as a request for the corrections since.
pub const VERSION: u32 = 2;

/// A record, and the bytes of the files in it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConfigLayer {
    pub record: Record,
    /// By SHA-256.
    pub contents: BTreeMap<String, Bytes>,
}

pub struct Made {
    pub layer: ConfigLayer,
    pub packed: Packed,
    pub warnings: Vec<String>,
}

/// Who will look for the files.
#[derive(Clone, Copy)]
pub enum Reader<'a> {
    /// `built_on` is the pool's base, where container builds lie between it and this layer.
    Node { built_on: Option<&'a Facts> },
    /// No daemon puts `/var` content in place for a container build, so it is at its own path too.
    Build,
}

/// Fails with [`Needs`] or [`Unfit`]. `fetched` answers earlier `Needs`, by SHA-256.
pub fn make(
    reader: Reader<'_>,
    rendered: &Rendered,
    base: &Facts,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<Made> {
    let mut view = View::over(base);
    let passwords = place::config(&mut view, rendered, fetched).map_err(needs_or_unfit)?;

    let mut built = BTreeMap::new();
    if let Reader::Node {
        built_on: Some(built_on),
    } = reader
    {
        built = built::carry(&mut view, built_on).map_err(needs_or_unfit)?;
    }

    let mut members = members::of_entries(&view);
    if matches!(reader, Reader::Build) {
        members::add_var_for_build(&mut members, &view);
    }

    let mut record = Record {
        version: record::VERSION,
        lower: base.tree.clone(),
        entries: view.entries,
        built,
        passwords,
        kernel_arguments: rendered.kernel_arguments.clone(),
        fips: rendered.fips,
    };
    record.entries.retain(|path, _| !paths::is_volatile(path));

    members::add_generated_files(&mut members, &record, base)?;
    members::add_parents(&mut members, base);

    Ok(Made {
        layer: ConfigLayer {
            record,
            contents: view.contents,
        },
        packed: archive::pack(&members)?,
        warnings: view.warnings,
    })
}

fn needs_or_unfit(error: anyhow::Error) -> anyhow::Error {
    match error.downcast::<Needs>() {
        Ok(needs) => needs.into(),
        Err(error) => Unfit(describe(&error)).into(),
    }
}

impl ConfigLayer {
    /// Reads a layer that [`make`] packed.
    pub fn open(layer: &[u8]) -> Result<Self> {
        let mut files = archive::files(layer)?;

        let record = files
            .remove(record::PATH)
            .context("the layer has no record")?;
        let record = Record::parse(&record)?;
        let contents = files
            .into_values()
            .map(|bytes| (sha256_hex(&bytes), bytes))
            .collect();

        Ok(Self { record, contents })
    }

    /// The bytes of a file that the record lists.
    pub fn content(&self, path: &str) -> Option<&Bytes> {
        match &self.record.entries.get(path)?.kind {
            Kind::File { sha256 } => self.contents.get(sha256),
            _ => None,
        }
    }
}
