//! One pass over a layer's tar → its facts.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Seek, SeekFrom, Write};

use anyhow::{Context, Result};
use bytes::Bytes;
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::archive::{self, OPAQUE, WHITEOUT};
use super::facts::{Fact, Facts, Shape};
use crate::api::sha256_hex;
use crate::config::paths;

/// Larger files are fetched again in the rare case that a config appends to one.
const KEPT_BYTES: usize = 128 << 10;
const REPOSITORY: &str = "/sysroot/ostree";

/// In an ostree-made image a file's bytes come first, under a hash, and its real name follows as a
/// hard link. So small text files wait in `spool` until it is known which are wanted.
pub fn layer(tar: impl Read, mut spool: impl Read + Write + Seek) -> Result<Bytes> {
    let mut entries: BTreeMap<String, Fact> = BTreeMap::new();
    let mut spooled: HashMap<String, (u64, usize)> = HashMap::new();
    let (mut buffer, mut end) = (vec![0; KEPT_BYTES + 1], 0);
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let Some(path) = archive::path_of(&entry.path_bytes()) else {
            continue;
        };
        let (directory, name) = paths::split(&path);
        if name == OPAQUE {
            entries.insert(path, Fact::new(Shape::Opaque, 0));
            continue;
        } else if let Some(name) = name.strip_prefix(WHITEOUT) {
            entries
                .entry(format!("{directory}/{name}"))
                .or_insert(Fact::new(Shape::Whiteout, 0));
            continue;
        }
        let mut fact = describe(&mut entry).with_context(|| path.clone())?;
        if fact.shape == Shape::File {
            let (hash, size) = hash(&mut entry, &mut buffer)?;
            let small = buffer.get(..size).filter(|_| size <= KEPT_BYTES);
            let may_be_wanted = |bytes: &&[u8]| {
                is_wanted(&path) || (paths::within(&path, REPOSITORY) && !bytes.contains(&0))
            };
            if let Some(bytes) = small.filter(may_be_wanted) {
                spool.write_all(bytes)?;
                spooled.insert(hash.clone(), (end, size));
                end += size as u64;
            }
            fact.detail = hash;
        } else if let Some(target) = entries
            .get(&fact.detail)
            .filter(|_| fact.shape == Shape::HardLink)
        {
            fact = target.clone();
        }
        // A directory that replaces a whiteout of the same layer starts empty.
        if entries
            .get(&path)
            .is_some_and(|old| old.shape == Shape::Whiteout)
            && fact.shape == Shape::Directory
        {
            entries.insert(format!("{path}/{OPAQUE}"), Fact::new(Shape::Opaque, 0));
        }
        entries.insert(path, fact);
    }
    entries.retain(|path, _| !paths::within(path, REPOSITORY));
    for (_, fact) in entries
        .iter_mut()
        .filter(|(path, fact)| fact.shape == Shape::File && is_wanted(path))
    {
        if let Some(&(start, size)) = spooled.get(&fact.detail) {
            spool.seek(SeekFrom::Start(start))?;
            spool.read_exact(&mut buffer[..size])?;
            fact.content = Some(Bytes::copy_from_slice(&buffer[..size]));
        }
    }
    Ok(Facts::encode(&entries))
}

/// The bytes of the first file in `tar` with this hash, if it is within `limit`.
pub fn find(tar: impl Read, sha256: &str, limit: u64) -> Result<Option<Bytes>> {
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        if entry.header().entry_type().is_file() && entry.size() <= limit {
            let mut bytes = Vec::new();
            entry.read_to_end(&mut bytes)?;
            if sha256_hex(&bytes) == sha256 {
                return Ok(Some(bytes.into()));
            }
        }
    }
    Ok(None)
}

/// Files that configs append to, and those that tell of accounts and units.
fn is_wanted(path: &str) -> bool {
    const WANTED: [&str; 6] = [
        "/etc/",
        "/usr/lib/group",
        "/usr/lib/os-release",
        "/usr/lib/passwd",
        "/usr/lib/systemd/system/",
        "/usr/lib/sysusers.d/",
    ];

    WANTED.iter().any(|start| path.starts_with(start))
}

fn describe(entry: &mut tar::Entry<'_, impl Read>) -> Result<Fact> {
    let header = entry.header();
    let target = entry.link_name_bytes().unwrap_or_default();
    let (shape, detail) = match header.entry_type() {
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            (Shape::File, String::new())
        }
        EntryType::Directory => (Shape::Directory, String::new()),
        EntryType::Symlink => (Shape::Link, archive::printable(&target)),
        EntryType::Link => (
            Shape::HardLink,
            archive::path_of(&target).unwrap_or_default(),
        ),
        _ => (Shape::Other, String::new()),
    };
    let mode = if shape == Shape::Link {
        0o777
    } else {
        header.mode().unwrap_or(0) & 0o7777
    };
    let owner = archive::owner(header);
    let attributes = archive::attributes(entry)?;
    let attributes = if attributes.is_empty() {
        String::new()
    } else {
        sha256_hex(format!("{attributes:?}").as_bytes())
    };
    Ok(Fact {
        shape,
        mode,
        owner,
        detail,
        attributes,
        content: None,
    })
}

/// A file that fits in `buffer` is left there.
fn hash(file: &mut impl Read, buffer: &mut [u8]) -> Result<(String, usize)> {
    let (mut hasher, mut size) = (Sha256::new(), 0);
    loop {
        let free = if size < buffer.len() {
            &mut buffer[size..]
        } else {
            &mut buffer[..]
        };
        match file.read(free)? {
            0 => return Ok((hex::encode(hasher.finalize()), size)),
            read => {
                hasher.update(&free[..read]);
                size += read;
            }
        }
    }
}
