//! What a node remembers, and every way in which that changes. Those of an attempt are in `attempts`.
//!
//! Each step is written to the journal before it is taken. `daemon::journal` keeps it in `/var`. It
//! is a stored format, so a field is never renamed, and a new one has a default.

mod attempts;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::node::{Failure, FailureKind, Goal, Leave, Order};
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::image::record::Record;
use crate::plan::disruption::{Procedure, Step};
use crate::plan::health::{Baseline, Check};
use crate::plan::host::{Deployment, FileState, Files, Source};

pub const VERSION: u32 = 1;
/// After this many attempts that were cut short, or boots that ended unchecked, the node gives up.
pub const MAX_TRIES: u32 = 3;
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
    /// What it had of the image that it came with, if laminate made that image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joined: Option<Revision>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Revision {
    pub goal: Goal,
    /// The ostree commit of its image. Empty while the host has only its config layer.
    pub checksum: String,
    pub record: Option<Record>,
    pub kernel_arguments: Vec<String>,
    /// What it manages in `/etc` and `/var`.
    pub files: Files,
    /// What earlier revisions managed, as this image has it. Each is set once, and is then the
    /// node's own.
    pub released: Files,
    /// What the node had of its own at paths that are now in `files`.
    #[serde(default, skip_serializing_if = "Files::is_empty")]
    pub displaced: Files,
    /// What comes back of that, as its config has gone, and the node's own directories in `/etc`.
    /// Each is looked after until the next boot.
    #[serde(default, skip_serializing_if = "Files::is_empty")]
    pub restored: Files,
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
    /// `None` if the booted deployment is that image already, or only its config layer is here.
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
    /// Takes the place of `steps` where an earlier release could not read them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub procedure: Option<Procedure>,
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
    /// With no failure, the attempt was only cut short, and may be made again.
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

impl Journal {
    pub fn empty() -> Self {
        Self {
            version: VERSION,
            ..Self::default()
        }
    }

    pub fn current_goal(&self) -> Option<&Goal> {
        let current = self.current.as_ref()?;

        (!current.is_void).then_some(&current.goal)
    }

    /// The current revision, unless the node is back on its original image.
    pub fn managed(&self) -> Option<&Revision> {
        self.current
            .as_ref()
            .filter(|current| current.goal != Goal::Original)
    }

    /// What stands for the current revision on a node that came with one of laminate's images, until
    /// it has one.
    pub fn joined(&self) -> Option<&Revision> {
        let joined = self.original.as_ref()?.joined.as_ref();

        joined.filter(|_| self.current.is_none())
    }

    /// The images that retention must leave to this node. A restore pulls the one that it came with.
    pub fn held_images(&self) -> Vec<ImageRef> {
        let mut images = self.holds.clone();

        if let Some(original) = &self.original
            && let (Some(Source::Image(image)), Some(_)) = (&original.source, &original.joined)
        {
            images.push(image.clone());
        }
        images
    }

    pub fn failure_of(&self, goal: &Goal) -> Option<&Failure> {
        let mut failures = self.failures.iter().map(|recorded| &recorded.failure);

        failures.rfind(|failure| failure.goal == *goal)
    }

    pub fn remember(&mut self, failure: RecordedFailure) {
        self.failures.push(failure);

        let excess = self.failures.len().saturating_sub(REMEMBERED_FAILURES);
        self.failures.drain(..excess);
    }

    /// After a boot, ostree knows them for the node's own.
    pub fn forget_restored(&mut self) {
        if let Some(current) = &mut self.current {
            current.restored.clear();
        }
    }

    /// Before the host's staged deployment is replaced. A config layer does not depend on that.
    pub fn forget_staged_deployment(&mut self) {
        self.staged
            .take_if(|staged| !staged.revision.is_layer_only());
    }

    /// Lets every goal be tried again.
    pub fn forgive(&mut self) {
        self.failures.clear();
        self.interrupted = None;
    }

    /// Whether [`Self::take_order`] would change anything.
    pub fn is_behind(&self, order: &Order) -> bool {
        let has_doubt = self
            .failures
            .iter()
            .any(|failure| failure.doubtful_after.is_some());
        let is_taken_back = self.is_released && order.leave != Some(Leave::Release);

        self.retry != order.retry || has_doubt || is_taken_back
    }

    /// Acts on a new retry token. That the order could be read also settles each doubtful failure.
    pub fn take_order(&mut self, order: &Order, now: Timestamp) {
        self.is_released &= order.leave == Some(Leave::Release);

        if self.retry != order.retry {
            self.retry.clone_from(&order.retry);
            self.forgive();
        }

        for mut recorded in std::mem::take(&mut self.failures) {
            // The old revision could not reach the API server either, so the new one was not to
            // blame.
            let was_outage = recorded
                .doubtful_after
                .take()
                .is_some_and(|time| time < now);
            if was_outage {
                if self.count_interruption(&recorded.failure.goal) {
                    continue;
                }
                recorded.failure.kind = FailureKind::Host;
            }

            self.failures.push(recorded);
        }
    }

    /// Acts on a request for a repair. A host on a wrong image or command line is then sent its
    /// revision again.
    pub fn take_repair(&mut self, request: Option<String>, has_mismatch: bool) {
        self.repaired = request;
        self.forgive();

        if let Some(current) = &mut self.current {
            current.is_void |= has_mismatch;
        }
    }

    /// Every state of a file that the journal may yet have to put in place.
    pub fn file_states(&self) -> impl Iterator<Item = &FileState> {
        let staged = self.staged.iter().map(|staged| &staged.revision);
        let attempted = self.attempt.iter().map(|attempt| &attempt.to);
        let revisions = self.current.iter().chain(staged).chain(attempted);

        let of_revisions = revisions.flat_map(|revision| {
            [
                &revision.files,
                &revision.released,
                &revision.displaced,
                &revision.restored,
                &revision.built,
            ]
        });
        let of_original = self.original.iter().map(|original| &original.files);
        let of_undo = self.attempt.iter().map(|attempt| &attempt.undo);

        of_revisions
            .chain(of_original)
            .chain(of_undo)
            .flat_map(Files::values)
    }

    /// Counts an attempt that ended without a verdict. Says whether the goal may be tried again.
    fn count_interruption(&mut self, goal: &Goal) -> bool {
        let count = match &self.interrupted {
            Some((other, earlier)) if other == goal => earlier + 1,
            _ => 1,
        };

        self.interrupted = Some((goal.clone(), count));
        count < MAX_TRIES
    }
}

impl Original {
    pub fn record(&self) -> Option<&Record> {
        self.joined.as_ref()?.record.as_ref()
    }
}

impl Revision {
    /// Whether the host's tool has yet to make a commit of its image.
    pub fn is_layer_only(&self) -> bool {
        self.checksum.is_empty()
    }

    /// All that applying it sets.
    pub fn wanted(&self) -> Files {
        let all = [&self.released, &self.built, &self.restored, &self.files]
            .into_iter()
            .flatten();

        all.map(|(path, state)| (path.clone(), state.clone()))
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

    pub fn failure(&self, kind: FailureKind, message: &str) -> RecordedFailure {
        let failure = Failure {
            goal: self.to.goal.clone(),
            kind,
            message: message.to_owned(),
        };

        RecordedFailure {
            failure,
            doubtful_after: None,
        }
    }

    /// The phase that follows this failure.
    pub fn undoing(&self, kind: FailureKind, message: &str) -> Phase {
        Phase::Undoing(Some(self.failure(kind, message)))
    }
}
