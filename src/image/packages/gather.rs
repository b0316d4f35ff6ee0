//! Picks the package databases out of a layer as it streams by, and reads them at its end.
//!
//! A database may have a hundred megabytes, so it waits on disk. In an ostree-made image it passes
//! under a hash, before its name is known, so it is told by its first bytes. Nothing that goes wrong
//! with a database fails the scan: the listing then has the reason.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::{self, Chain, Cursor, Read, Write};
use std::path::Path;

use anyhow::Result;
use tempfile::{NamedTempFile, TempPath};

use super::listing::{self, Database, Listing};
use super::{Manager, dpkg, rpm};
use crate::api::{clip, describe};
use crate::config::paths;
use crate::image::facts::Fact;
use crate::image::scan::OSTREE_REPOSITORY;

const MANAGERS: [Manager; 2] = [Manager::Rpm, Manager::Dpkg];

/// How each kind of file starts, and how many MiB it may have. dpkg's status is read into memory.
const KINDS: [(&[u8], u64); 3] = [
    (b"SQLite format 3\0", 1024),
    // SQLite's log.
    (b"\x37\x7f\x06", 1024),
    (b"Package:", 32),
];
const START_BYTES: u64 = 16;
/// A reason may quote the file.
const REASON_BYTES: usize = 300;

pub struct Gatherer<'a> {
    scratch: &'a Path,
    /// By SHA-256.
    copies: HashMap<String, Result<TempPath, Listing>>,
}

/// A file of the layer, which is copied as it is read if it may be a database.
pub struct Watched<R> {
    file: Chain<Cursor<Vec<u8>>, R>,
    copy: Option<Result<NamedTempFile, Listing>>,
}

impl<'a> Gatherer<'a> {
    pub fn new(scratch: &'a Path) -> Self {
        Self {
            scratch,
            copies: HashMap::new(),
        }
    }

    /// Read the result to its end, and give it to [`Self::hold`].
    pub fn watch<R: Read>(&self, path: &str, size: u64, mut file: R) -> io::Result<Watched<R>> {
        let mut start = Vec::new();
        if may_be_database(path) {
            file.by_ref().take(START_BYTES).read_to_end(&mut start)?;
        }

        let kind = KINDS.iter().find(|(magic, _)| start.starts_with(magic));
        Ok(Watched {
            copy: kind.map(|(_, limit)| self.start_copy(size, *limit)),
            file: Cursor::new(start).chain(file),
        })
    }

    pub fn hold<R>(&mut self, sha256: &str, watched: Watched<R>) {
        if let Some(copy) = watched.copy {
            let closed = copy.map(NamedTempFile::into_temp_path);
            self.copies.insert(sha256.to_owned(), closed);
        }
    }

    /// The listings of the databases among the layer's files, as the facts keep them.
    pub fn finish(self, facts: &BTreeMap<String, Fact>) -> Result<String> {
        let mut databases = BTreeMap::new();
        for path in facts.keys() {
            let name = paths::file_name(path);

            if let Some(manager) = MANAGERS.into_iter().find(|one| one.file_name() == name)
                && let Some(database) = Database::at(manager, path, |at| facts.get(at).cloned())
            {
                databases.insert(database.key(), database);
            }
        }

        let mut lines = String::new();
        for (key, database) in databases {
            let listing = self.read(&database).unwrap_or_else(|failure| failure);
            lines += &listing::line(&key, &listing)?;
        }
        Ok(lines)
    }

    fn start_copy(&self, size: u64, limit_in_mib: u64) -> Result<NamedTempFile, Listing> {
        if size > limit_in_mib << 20 {
            let reason = format!("it is larger than the limit of {limit_in_mib} MiB");
            return Err(Listing::Unreadable(reason));
        }

        NamedTempFile::new_in(self.scratch).map_err(|error| failure(error.into()))
    }

    fn read(&self, database: &Database) -> Result<Listing, Listing> {
        let file = self.copy_of(&database.file, "it is not a package database")?;

        let packages = match (database.manager, &database.log) {
            (Manager::Dpkg, _) => read_status(file),
            (Manager::Rpm, None) => rpm::read(file, None),
            (Manager::Rpm, Some(log)) => {
                let log = self.copy_of(log, "its write-ahead log is damaged")?;
                rpm::read(file, Some(log))
            }
        };

        packages.map(Listing::Packages).map_err(failure)
    }

    /// A file has no copy if it started wrongly.
    fn copy_of(&self, sha256: &str, if_none: &str) -> Result<&Path, Listing> {
        match self.copies.get(sha256) {
            Some(copy) => copy.as_deref().map_err(Listing::clone),
            None => Err(Listing::Unreadable(if_none.to_owned())),
        }
    }
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;

        if let Some(Ok(copy)) = &mut self.copy
            && let Err(error) = copy.write_all(&buffer[..count])
        {
            self.copy = Some(Err(failure(error.into())));
        }
        Ok(count)
    }
}

/// A longer name may be that of SQLite's log, or of a backup that the database is a hard link to.
fn may_be_database(path: &str) -> bool {
    let name = paths::file_name(path);
    let has_name = MANAGERS.iter().any(|one| name.starts_with(one.file_name()));

    has_name || paths::within(path, OSTREE_REPOSITORY)
}

fn read_status(file: &Path) -> Result<Vec<super::Package>> {
    dpkg::read(&fs::read(file)?)
}

fn failure(error: anyhow::Error) -> Listing {
    let reason = clip(&describe(&error), REASON_BYTES);

    if error.is::<io::Error>() || rpm::is_local(&error) {
        Listing::NotRead(reason)
    } else {
        Listing::Unreadable(reason)
    }
}
