//! What a node remembers, in `/var`. Each step is written here before it is taken.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::node::{Failure, Goal};
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::api::versioned;
use crate::host::backend::{Deployment, Source};
use crate::host::files::Files;
use crate::host::root::{Meta, UNLABELLED};
use crate::host::{Host, STATE};
use crate::image::record::Record;
use crate::plan::disruption::Step;
use crate::plan::health::{Baseline, Check};

const VERSION: u32 = 1;
const REMEMBERED_FAILURES: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Journal {
    pub version: u32,
    pub original: Option<Original>,
    /// What the node was last checked to run.
    pub current: Option<Revision>,
    pub staged: Option<Staged>,
    pub attempt: Option<Attempt>,
    /// Goals that are not tried again until asked, oldest first.
    pub failures: Vec<RecordedFailure>,
    pub has_failed: bool,
    /// The goal whose attempts were cut short without a verdict, and how many.
    pub interrupted: Option<(Goal, u32)>,
    /// The last values of the order's `retry` and of the repair annotation that were acted on.
    pub retry: Option<String>,
    pub repaired: Option<String>,
    /// Earlier images that the node has booted or would return to.
    pub holds: Vec<ImageRef>,
    /// Its pool has let it go, so its files are its owner's to change.
    pub is_released: bool,
}

/// The node as laminate found it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Original {
    pub source: Option<Source>,
    pub command_line: Vec<String>,
    /// Each path as it was before laminate first managed it.
    pub files: Files,
    /// The self-updating units that were masked.
    pub updaters: Vec<String>,
    /// The text of the deployment's origin file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// The commit with the host's layered packages, which no registry has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layered_commit: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub goal: Goal,
    /// The ostree commit of its image.
    pub checksum: String,
    pub record: Option<Record>,
    pub kernel_arguments: Vec<String>,
    /// What it manages in `/etc` and `/var`.
    pub files: Files,
    /// What earlier revisions managed, as this image has it. Each is set once, and is then the node's own.
    pub released: Files,
    /// What changes among the files that builds put in `/var`. Each is set once, too.
    #[serde(default, skip_serializing_if = "Files::is_empty")]
    pub built: Files,
    /// What was declared and is not in effect on this node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// The host is not as this revision says, in a way that only a reboot mends.
    #[serde(default)]
    pub is_void: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Staged {
    pub revision: Revision,
    /// `None` if the booted deployment is that image already.
    pub deployment: Option<Deployment>,
    /// ostree forgets a staged deployment at a reboot.
    pub boot_id: String,
    /// Why no rule can spare this node a reboot.
    pub needs_reboot: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    pub to: Revision,
    /// Every path that the attempt may touch, as it was before.
    pub undo: Files,
    /// The steps of a live change; `None` for a reboot.
    pub steps: Option<Vec<Step>>,
    pub from: Deployment,
    pub from_command_line: Vec<String>,
    pub phase: Phase,
    /// The boot in which the phase began.
    pub boot_id: String,
    pub deadline: Timestamp,
    pub timeout: Span,
    pub healthy_units: Vec<String>,
    #[serde(default)]
    pub baseline: Baseline,
    /// Boots on the new image that ended before it was checked.
    pub boots: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Phase {
    Writing,
    Rebooting,
    Checking,
    /// With no setback, the attempt was only cut short, and may be made again.
    Undoing(Option<RecordedFailure>),
    /// The way back is set, and the node is rebooting onto it.
    Returning(Option<RecordedFailure>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordedFailure {
    pub failure: Failure,
    /// Set while the only evidence is that the API server was not reached. If it is still out of
    /// reach at this time, on the old revision, the new one was not to blame.
    pub doubtful_after: Option<Timestamp>,
}

/// The journal, open for writing. The daemon and the host's guard take turns.
pub struct LockedJournal<'a> {
    pub host: &'a Host,
    pub journal: Journal,
    saved: Journal,
    _lock: File,
}

fn path() -> String {
    format!("{STATE}/journal.json")
}

impl Journal {
    /// A copy to look at. Writes are atomic, so this needs no lock.
    pub fn read(host: &Host) -> Result<Self> {
        match host.root.read(&path())? {
            Some(bytes) => versioned(&path(), VERSION, &bytes),
            None => Ok(Self {
                version: VERSION,
                ..Self::default()
            }),
        }
    }

    pub fn current_goal(&self) -> Option<&Goal> {
        self.current
            .as_ref()
            .filter(|current| !current.is_void)
            .map(|current| &current.goal)
    }

    pub fn remember(&mut self, setback: RecordedFailure) {
        self.failures.push(setback);
        self.failures
            .drain(..self.failures.len().saturating_sub(REMEMBERED_FAILURES));
    }

    pub fn failure_of(&self, goal: &Goal) -> Option<&Failure> {
        self.failures
            .iter()
            .map(|setback| &setback.failure)
            .rfind(|failure| failure.goal == *goal)
    }
}

impl Revision {
    /// All that applying it sets.
    pub fn wanted(&self) -> Files {
        let all = self.released.iter().chain(&self.built).chain(&self.files);

        all.map(|(path, node)| (path.clone(), node.clone()))
            .collect()
    }
}

impl Attempt {
    pub fn check(&self) -> Check<'_> {
        Check {
            baseline: &self.baseline,
            healthy_units: &self.healthy_units,
            has_booted: self.steps.is_none() || self.boots > 0,
            timeout: self.timeout,
        }
    }
}

impl<'a> LockedJournal<'a> {
    pub fn new(host: &'a Host) -> Result<Self> {
        host.make_state_directory()?;
        let lock = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(host.root.join(&format!("{STATE}/lock")));
        let lock = lock
            .and_then(|lock| lock.lock().map(|()| lock))
            .context("locking the journal")?;
        let journal = Journal::read(host)?;
        Ok(Self {
            host,
            saved: journal.clone(),
            journal,
            _lock: lock,
        })
    }

    /// Returns once the journal is on disk. On a full disk it gives up the room that [`Self::reserve`] set aside.
    pub fn save(&mut self) -> Result<()> {
        if self.journal != self.saved {
            let bytes = serde_json::to_vec(&self.journal)?;
            let write = || {
                self.host
                    .root
                    .write(&path(), &bytes[..], Meta::root(0o600), UNLABELLED)
            };
            write().or_else(|_| self.free_reserve().and_then(|()| write()))?;
            self.saved = self.journal.clone();
        }
        Ok(())
    }

    /// Sets aside room for the journal of an undo, so that a disk that fills up cannot block the way back.
    pub fn reserve(&self) -> Result<()> {
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(self.host.root.join(&format!("{STATE}/reserve")))?;
        let size = 4 * serde_json::to_vec(&self.journal)?.len() as u64 + (64 << 10);
        match rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, size) {
            Err(rustix::io::Errno::OPNOTSUPP) => Ok(()),
            reserved => reserved.context("setting aside room in /var"),
        }
    }

    pub fn free_reserve(&self) -> Result<()> {
        self.host.root.remove(&format!("{STATE}/reserve")).map(drop)
    }

    /// Removes the journal and all else of laminate's in `/var`. The journal goes first, so that it
    /// never names a stored file that is gone.
    pub fn erase(self) -> Result<()> {
        self.host.root.remove(&path())?;

        std::fs::remove_dir_all(self.host.root.join(STATE))
            .with_context(|| format!("removing {STATE}"))
    }

    /// Drops stored files that nothing refers to any more.
    pub fn sweep(&self) -> Result<()> {
        let Journal {
            original,
            current,
            staged,
            attempt,
            ..
        } = &self.journal;
        let revisions = current
            .iter()
            .chain(staged.iter().map(|staged| &staged.revision))
            .chain(attempt.iter().map(|attempt| &attempt.to));
        let sets =
            revisions.flat_map(|revision| [&revision.files, &revision.released, &revision.built]);
        let sets = sets
            .chain(original.iter().map(|original| &original.files))
            .chain(attempt.iter().map(|attempt| &attempt.undo));
        self.host.sweep(sets.flat_map(Files::values))
    }
}
