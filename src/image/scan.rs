//! Reads a layer's tar in one pass, and keeps its facts.
//!
//! This is the only time that the layers below the config layer are read, unless a config needs
//! the bytes of a file that the facts lack. [`find`] gets those.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result};
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::archive::{self, OPAQUE, WHITEOUT};
use super::facts::{Fact, Facts, Shape};
use super::packages::gather::Gatherer;
use super::record::LINK_MODE;
use crate::api::sha256_hex;
use crate::config::paths;

/// Larger files are fetched again in the rare case that a config appends to one.
const KEPT_BYTES: usize = 128 << 10;
pub(super) const OSTREE_REPOSITORY: &str = "/sysroot/ostree";

/// How the paths start of files that configs append to, and of those that tell of accounts and
/// units.
const WANTED: [&str; 6] = [
    "/etc/",
    "/usr/lib/group",
    "/usr/lib/os-release",
    "/usr/lib/passwd",
    "/usr/lib/systemd/system/",
    "/usr/lib/sysusers.d/",
];

struct Scanner<'a, F> {
    facts: BTreeMap<String, Fact>,
    spool: Spool<F>,
    databases: Gatherer<'a>,
    /// One byte longer than a kept file, so that reading such a file never wraps around.
    buffer: Vec<u8>,
}

/// Holds files' bytes outside memory.
struct Spool<F> {
    file: F,
    length: u64,
    /// By SHA-256.
    extents: HashMap<String, Extent>,
}

struct Extent {
    start: u64,
    size: usize,
}

/// In an ostree-made image a file's bytes come first, under a hash, and its real name follows as a
/// hard link. So small text files wait in `spool` until it is known which are wanted. Package
/// databases wait in the directory `scratch`.
pub fn layer(tar: impl Read, spool: impl Read + Write + Seek, scratch: &Path) -> Result<Bytes> {
    let mut scanner = Scanner {
        facts: BTreeMap::new(),
        spool: Spool {
            file: spool,
            length: 0,
            extents: HashMap::new(),
        },
        databases: Gatherer::new(scratch),
        buffer: vec![0; KEPT_BYTES + 1],
    };

    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        if let Some(path) = archive::path_of(&entry.path_bytes()) {
            scanner.add(path, &mut entry)?;
        }
    }

    scanner.finish()
}

/// The bytes of the first file in `tar` with this hash, if it is within `limit`.
pub fn find(tar: impl Read, sha256: &str, limit: u64) -> Result<Option<Bytes>> {
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        if !entry.header().entry_type().is_file() || entry.size() > limit {
            continue;
        }

        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes)?;
        if sha256_hex(&bytes) == sha256 {
            return Ok(Some(bytes.into()));
        }
    }

    Ok(None)
}

impl<F: Read + Write + Seek> Scanner<'_, F> {
    fn add(&mut self, path: String, entry: &mut tar::Entry<'_, impl Read>) -> Result<()> {
        let (directory, name) = paths::split(&path);
        if name == OPAQUE {
            self.facts.insert(path, Fact::new(Shape::Opaque, 0));
            return Ok(());
        }
        if let Some(name) = name.strip_prefix(WHITEOUT) {
            let removed = format!("{directory}/{name}");
            self.facts
                .entry(removed)
                .or_insert(Fact::new(Shape::Whiteout, 0));
            return Ok(());
        }

        let mut fact = read_header(entry).with_context(|| path.clone())?;
        if fact.shape == Shape::File {
            fact.detail = self.read_file(&path, entry)?;
        } else if fact.shape == Shape::HardLink
            && let Some(target) = self.facts.get(&fact.detail)
        {
            fact = target.clone();
        }

        // A directory that replaces a whiteout of the same layer starts empty.
        let was_removed = self
            .facts
            .get(&path)
            .is_some_and(|old| old.shape == Shape::Whiteout);
        if was_removed && fact.shape == Shape::Directory {
            self.facts
                .insert(format!("{path}/{OPAQUE}"), Fact::new(Shape::Opaque, 0));
        }

        self.facts.insert(path, fact);

        Ok(())
    }

    /// Returns the file's SHA-256, and spools its bytes if they may be wanted.
    fn read_file(&mut self, path: &str, entry: &mut tar::Entry<'_, impl Read>) -> Result<String> {
        let mut file = self.databases.watch(path, entry.size(), entry)?;
        let (sha256, size) = hash(&mut file, &mut self.buffer)?;
        self.databases.hold(&sha256, file);

        if size > KEPT_BYTES {
            return Ok(sha256);
        }

        let bytes = &self.buffer[..size];
        let is_text_object = paths::within(path, OSTREE_REPOSITORY) && !bytes.contains(&0);
        if is_wanted(path) || is_text_object {
            self.spool.write(&sha256, bytes)?;
        }

        Ok(sha256)
    }

    fn finish(mut self) -> Result<Bytes> {
        self.facts
            .retain(|path, _| !paths::within(path, OSTREE_REPOSITORY));

        for (path, fact) in &mut self.facts {
            if fact.shape == Shape::File && is_wanted(path) {
                fact.content = self.spool.read(&fact.detail)?;
            }
        }

        let listings = self.databases.finish(&self.facts)?;
        Ok(Facts::encode(&self.facts, listings.as_bytes()))
    }
}

/// All writes must come before the first read.
impl<F: Read + Write + Seek> Spool<F> {
    fn write(&mut self, sha256: &str, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes)?;

        let extent = Extent {
            start: self.length,
            size: bytes.len(),
        };
        self.extents.insert(sha256.to_owned(), extent);
        self.length += bytes.len() as u64;

        Ok(())
    }

    fn read(&mut self, sha256: &str) -> Result<Option<Bytes>> {
        let Some(extent) = self.extents.get(sha256) else {
            return Ok(None);
        };

        let mut bytes = vec![0; extent.size];
        self.file.seek(SeekFrom::Start(extent.start))?;
        self.file.read_exact(&mut bytes)?;

        Ok(Some(bytes.into()))
    }
}

fn is_wanted(path: &str) -> bool {
    WANTED.iter().any(|start| path.starts_with(start))
}

/// All of a fact but a file's hash and bytes.
fn read_header(entry: &mut tar::Entry<'_, impl Read>) -> Result<Fact> {
    let header = entry.header();
    let shape = match header.entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => Shape::File,
        EntryType::Directory => Shape::Directory,
        EntryType::Symlink => Shape::Link,
        EntryType::Link => Shape::HardLink,
        _ => Shape::Other,
    };
    let mode = header.mode().unwrap_or(0) & 0o7777;
    let mut fact = Fact::new(shape, mode);
    fact.owner = archive::owner(header);

    let target = entry.link_name_bytes().unwrap_or_default();
    if shape == Shape::Link {
        fact.mode = LINK_MODE;
        fact.detail = archive::printable(&target);
    } else if shape == Shape::HardLink {
        fact.detail = archive::path_of(&target).unwrap_or_default();
    }

    let attributes = archive::attributes(entry)?;
    if !attributes.is_empty() {
        fact.attributes = sha256_hex(format!("{attributes:?}").as_bytes());
    }

    Ok(fact)
}

/// A file's SHA-256 and its size. A file that is shorter than `buffer` is left there.
fn hash(file: &mut impl Read, buffer: &mut [u8]) -> Result<(String, usize)> {
    let mut hasher = Sha256::new();
    let mut size = 0;

    loop {
        let start = if size < buffer.len() { size } else { 0 };
        let free = &mut buffer[start..];

        let count = file.read(free)?;
        if count == 0 {
            return Ok((hex::encode(hasher.finalize()), size));
        }
        hasher.update(&free[..count]);
        size += count;
    }
}
