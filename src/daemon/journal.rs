//! Keeps the node's journal in `/var`. `plan::daemon::journal` says what is in it.
//!
//! The daemon and the host's guard both write it, and take turns by a lock.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::api::versioned;
use crate::host::root::{Meta, UNLABELLED};
use crate::host::{Host, STATE};
use crate::plan::daemon::journal::{Journal, VERSION};

const JOURNAL: &str = "journal.json";
const LOCK: &str = "lock";
const RESERVE: &str = "reserve";

/// The journal, open for writing.
pub struct LockedJournal<'a> {
    pub host: &'a Host,
    pub journal: Journal,
    saved: Journal,
    _lock: File,
}

/// A copy to look at. Writes are atomic, so this needs no lock.
pub fn read(host: &Host) -> Result<Journal> {
    let path = path(JOURNAL);

    match host.root.read(&path)? {
        Some(bytes) => versioned(&path, VERSION, &bytes),
        None => Ok(Journal::empty()),
    }
}

impl<'a> LockedJournal<'a> {
    pub fn new(host: &'a Host) -> Result<Self> {
        host.make_state_directory()?;

        let lock = open(host, LOCK).context("locking the journal")?;
        lock.lock().context("locking the journal")?;

        let journal = read(host)?;
        Ok(Self {
            host,
            saved: journal.clone(),
            journal,
            _lock: lock,
        })
    }

    /// Returns once the journal is on disk. On a full disk it gives up the room that
    /// [`Self::reserve`] set aside.
    pub fn save(&mut self) -> Result<()> {
        if self.journal == self.saved {
            return Ok(());
        }

        let bytes = serde_json::to_vec(&self.journal)?;
        let write = || {
            self.host
                .root
                .write(&path(JOURNAL), &bytes[..], Meta::root(0o600), UNLABELLED)
        };
        if write().is_err() {
            self.free_reserve()?;
            write()?;
        }

        self.saved = self.journal.clone();
        Ok(())
    }

    /// Sets aside room for the journal of an undo, so that a disk that fills up cannot block the
    /// way back.
    pub fn reserve(&self) -> Result<()> {
        let size = 4 * serde_json::to_vec(&self.journal)?.len() as u64 + (64 << 10);

        match fallocate(open(self.host, RESERVE)?, FallocateFlags::empty(), 0, size) {
            Err(Errno::OPNOTSUPP) => Ok(()),
            reserved => reserved.context("setting aside room in /var"),
        }
    }

    pub fn free_reserve(&self) -> Result<()> {
        self.host.root.remove(&path(RESERVE)).map(drop)
    }

    /// Removes the journal and all else of laminate's in `/var`. The journal goes first, so that it
    /// never names a stored file that is gone.
    pub fn erase(self) -> Result<()> {
        self.host.root.remove(&path(JOURNAL))?;

        std::fs::remove_dir_all(self.host.root.join(STATE))
            .with_context(|| format!("removing {STATE}"))
    }

    /// Drops stored files that nothing refers to any more.
    pub fn sweep(&self) -> Result<()> {
        self.host.sweep(self.journal.file_states())
    }
}

fn path(name: &str) -> String {
    format!("{STATE}/{name}")
}

fn open(host: &Host, name: &str) -> std::io::Result<File> {
    File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(host.root.join(&path(name)))
}
