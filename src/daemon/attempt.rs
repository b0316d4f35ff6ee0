//! Applying a staged revision, and undoing it. The daemon and the host's guard both drive this.
//!
//! ```text
//! Writing ─ live ──────────────► Checking ─ healthy ─► done
//!    └──── reboot ─► Rebooting ──────┘  └─ not in time ─► Undoing ─► (Returning) ─► as before
//! ```
//!
//! Every phase can be run again from its start, and what to do next is told from the journal, the
//! boot ID and the booted deployment alone.

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::adoption::DEADLINE_UNIT;
use super::examine::in_tree;
use super::health;
use super::journal::{Attempt, Journal, LockedJournal, Phase, RecordedFailure, Revision, Staged};
use crate::api::node::{Failure, FailureKind, Goal};
use crate::api::span::Span;
use crate::api::{describe, some_of};
use crate::config::{kernel_arguments, paths};
use crate::host::Host;
use crate::host::backend::{Backend, Status};
use crate::host::files::{FileState, Files};
use crate::plan::disruption::Step;
use crate::plan::health::{Baseline, Fault, Severity};

/// After this many attempts that were cut short, or boots that ended unchecked, the node gives up.
const MAX_TRIES: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    /// No attempt is under way.
    Rest,
    Check,
    /// The caller should now reboot the host.
    Reboot,
}

/// What the node will do, and must then meet.
pub struct Terms {
    /// Those of a live change; `None` for a reboot.
    pub steps: Option<Vec<Step>>,
    pub timeout: Span,
    pub healthy_units: Vec<String>,
    pub baseline: Baseline,
}

/// Records the attempt. Nothing on the host has changed when this returns.
pub fn begin(
    open: &mut LockedJournal<'_>,
    status: &Status,
    staged: Staged,
    terms: Terms,
) -> Result<()> {
    let host = open.host;
    let undo = as_it_is(host, &staged.revision.wanted())?;
    remember_originals(&mut open.journal, &staged.revision, &undo);

    open.journal.attempt = Some(Attempt {
        to: staged.revision,
        undo,
        steps: terms.steps,
        from: status.booted.clone(),
        from_command_line: host.command_line()?,
        phase: Phase::Writing,
        boot_id: host.boot_id()?,
        deadline: terms.timeout.after(Timestamp::now()),
        timeout: terms.timeout,
        healthy_units: terms.healthy_units,
        baseline: terms.baseline,
        boots: 0,
    });
    open.journal.staged = None;
    open.reserve()?;
    open.save()
}

/// What the host has at these paths, and the directories above them that it has not.
fn as_it_is(host: &Host, wanted: &Files) -> Result<Files> {
    let mut found = Files::new();

    for key in wanted.keys() {
        let node = host.node(key, true)?;
        if node == FileState::Absent {
            for above in paths::ancestors(key) {
                if found.contains_key(above) || host.root.find(above)?.is_some() {
                    break;
                }
                found.insert(above.to_owned(), FileState::Absent);
            }
        }
        found.insert(key.clone(), node);
    }

    Ok(found)
}

/// Keeps, for a restore, each path as it was before laminate first touched it.
fn remember_originals(journal: &mut Journal, to: &Revision, found: &Files) {
    let Some(original) = &mut journal.original else {
        return;
    };
    let record = journal
        .current
        .as_ref()
        .and_then(|current| current.record.as_ref());

    for (key, node) in found {
        let is_first_touch = if to.files.contains_key(key) {
            true
        } else if to.built.contains_key(key) {
            // A build's own files go when the build does, unless the node has changed them.
            *node != FileState::Absent
                && record.is_none_or(|record| !record.built.contains_key(key))
        } else {
            !to.released.contains_key(key)
        };

        if is_first_touch {
            original
                .files
                .entry(key.clone())
                .or_insert_with(|| node.clone());
        }
    }
}

/// Takes the attempt as far as it can go without waiting.
pub fn advance(open: &mut LockedJournal<'_>, backend: &dyn Backend) -> Result<Next> {
    loop {
        let Some(attempt) = open.journal.attempt.clone() else {
            return Ok(Next::Rest);
        };
        let is_same_boot = attempt.boot_id == open.host.boot_id()?;
        let phase = match (&attempt.phase, is_same_boot) {
            (Phase::Checking, true) => return Ok(Next::Check),
            (Phase::Rebooting | Phase::Returning(_), true) => return Ok(Next::Reboot),
            (Phase::Writing, true) => write(open, &attempt)?,
            (Phase::Writing | Phase::Rebooting | Phase::Checking, false) => {
                after_boot(open, backend, &attempt)?
            }
            (Phase::Undoing(setback), _) => {
                let cause = setback
                    .as_ref()
                    .map_or("it was cut short", |setback| &setback.failure.message);
                tracing::warn!("undoing {}: {cause}", attempt.to.goal);

                if !undo(open, backend, &attempt, is_same_boot)? {
                    return give_up(open, setback.clone()).map(|()| Next::Rest);
                }
                Phase::Returning(setback.clone())
            }
            (Phase::Returning(setback), false) => {
                open.host.stop_counting_boots()?;
                // Services that started with the wrong /etc need one more boot.
                let was_wrong = open
                    .host
                    .converge(&attempt.undo)?
                    .iter()
                    .any(|path| path.starts_with("/etc/"));
                give_up(open, setback.clone())?;
                return Ok(if was_wrong { Next::Reboot } else { Next::Rest });
            }
        };
        enter(open, phase)?;
    }
}

/// Makes the attempt the current revision. Call it only once the node is healthy.
pub fn confirm(open: &mut LockedJournal<'_>) -> Result<()> {
    let Some(Attempt { mut to, steps, .. }) = open.journal.attempt.take() else {
        return Ok(());
    };
    tracing::info!("{} has passed its check", to.goal);

    // A path that laminate added and has now removed is the node's own again, and no restore's business.
    if let Some(original) = open
        .journal
        .original
        .as_mut()
        .filter(|_| to.goal != Goal::Original)
    {
        original
            .files
            .retain(|key, node| *node != FileState::Absent || !to.released.contains_key(key));
    }
    if steps.is_none() {
        to.released.clear();
    }
    to.built.clear();
    let journal = &mut open.journal;
    if let Some(Goal::Image(previous)) = journal.current.replace(to).map(|previous| previous.goal) {
        // The first is what the bootloader would fall back to, and the second the last revision.
        journal.holds.truncate(usize::from(steps.is_some()));
        journal.holds.push(previous);
    }
    // The pool has moved on, so a return to an image that failed here is a new request.
    (journal.interrupted, journal.has_failed, journal.failures) = (None, false, Vec::new());
    open.save()?;
    open.sweep()
}

/// Turns the attempt round. [`advance`] then undoes it.
pub fn fail(open: &mut LockedJournal<'_>, message: &str, is_doubtful: bool) -> Result<()> {
    let Some(attempt) = open
        .journal
        .attempt
        .as_ref()
        .filter(|attempt| attempt.phase == Phase::Checking)
    else {
        return Ok(());
    };
    let doubtful_after = is_doubtful.then(Timestamp::now);
    let phase = Phase::Undoing(Some(RecordedFailure {
        doubtful_after,
        ..setback(attempt, FailureKind::Check, message)
    }));
    // The boot stays as it was, so that an undo can tell whether services have seen the new files.
    open.journal.attempt = Some(Attempt {
        phase,
        ..attempt.clone()
    });
    open.save()
}

/// Counts an attempt that ended without a verdict. Says whether the goal may be tried again.
pub fn count_interruption(open: &mut LockedJournal<'_>, goal: &Goal) -> bool {
    let earlier = open
        .journal
        .interrupted
        .take()
        .filter(|(other, _)| other == goal)
        .map_or(0, |(_, count)| count);
    open.journal.interrupted = Some((goal.clone(), earlier + 1));
    earlier + 1 < MAX_TRIES
}

fn enter(open: &mut LockedJournal<'_>, phase: Phase) -> Result<()> {
    let boot_id = open.host.boot_id()?;
    let attempt = open
        .journal
        .attempt
        .as_mut()
        .context("the attempt is gone")?;
    attempt.boots += u32::from(attempt.boot_id != boot_id);
    (attempt.phase, attempt.boot_id) = (phase, boot_id);
    open.save()
}

fn setback(attempt: &Attempt, kind: FailureKind, message: &str) -> RecordedFailure {
    RecordedFailure {
        failure: Failure {
            goal: attempt.to.goal.clone(),
            kind,
            message: message.to_owned(),
        },
        doubtful_after: None,
    }
}

fn write(open: &mut LockedJournal<'_>, attempt: &Attempt) -> Result<Phase> {
    let host = open.host;
    let failed = |kind: FailureKind, message: &str| {
        Ok(Phase::Undoing(Some(setback(attempt, kind, message))))
    };

    let Some(steps) = &attempt.steps else {
        return match prepare_reboot(open, attempt) {
            Ok(()) => Ok(Phase::Rebooting),
            Err(error) => failed(FailureKind::Host, &describe(&error)),
        };
    };

    // The guard is started first: a step may take down the network, or this daemon.
    let guarded = host.systemctl(&["start", "--no-block", DEADLINE_UNIT]);
    if let Err(error) = guarded.and_then(|()| set_files(host, &attempt.to.wanted())) {
        return failed(FailureKind::Host, &describe(&error));
    }

    let mut taken = Vec::new();
    for step in steps {
        match host.take_step(step) {
            Ok(true) => taken.push(step.clone()),
            Ok(false) => {}
            Err(error) => {
                let fault = Fault {
                    severity: Severity::Final,
                    message: describe(&error),
                    unit: step.unit().map(str::to_owned),
                };
                return failed(FailureKind::Check, &health::explain(host, attempt, &fault));
            }
        }
    }

    let checking = open
        .journal
        .attempt
        .as_mut()
        .context("the attempt is gone")?;
    checking.baseline.taken = taken;
    if !checking.baseline.taken.is_empty() {
        // Without these, a unit that keeps exiting is found out only at the deadline.
        let states = host
            .unit_states(&checking.check().units())
            .unwrap_or_default();
        checking.baseline.restarts = states
            .into_iter()
            .map(|(unit, state)| (unit, state.restarts))
            .collect();
    }

    Ok(Phase::Checking)
}

/// Sets the files, and then what is compiled from them. Returns the paths that it changed.
pub fn set_files(host: &Host, files: &Files) -> Result<Vec<String>> {
    let changed = host.converge(files)?;
    host.refresh_trust()?;

    Ok(changed)
}

/// ostree carries local changes in `/etc` over to the new image. So where the local copy is wrong,
/// it is reset to the booted image's, and the new image's wins. The rest of this deployment's `/etc`
/// stays as it is, for the way back.
fn prepare_reboot(open: &LockedJournal<'_>, attempt: &Attempt) -> Result<()> {
    let host = open.host;
    let (booted, wanted) = (attempt.from.tree(host)?, attempt.to.wanted());
    let is_secret = |path: &String| {
        let entry = attempt
            .to
            .record
            .as_ref()
            .and_then(|record| record.entries.get(path));
        attempt.to.goal == Goal::Original
            || entry.is_some_and(|entry| {
                matches!(entry.kind, crate::image::record::Kind::Secret { .. })
            })
    };
    let mut now = Files::new();
    for key in host.differing(&wanted)? {
        let node = match wanted.get(&key) {
            _ if key.starts_with("/etc/") && !is_secret(&key) => {
                host.node_in(&booted, &in_tree(&key), true)?
            }
            node => node.cloned().unwrap_or(FileState::Absent),
        };
        now.insert(key, node);
    }
    host.converge(&now)?;
    host.start_counting_boots()?;
    if attempt.to.checksum != attempt.from.checksum
        || host.root.join("/run/ostree/staged-deployment").exists()
    {
        host.unlock_staged()?;
    }
    Ok(())
}

fn after_boot(
    open: &mut LockedJournal<'_>,
    backend: &dyn Backend,
    attempt: &Attempt,
) -> Result<Phase> {
    let host = open.host;
    let failed = |kind: FailureKind, message: &str| {
        Ok(Phase::Undoing(Some(setback(attempt, kind, message))))
    };
    if attempt.boots >= MAX_TRIES {
        return failed(
            FailureKind::Check,
            "the node kept rebooting before it was healthy",
        );
    } else if attempt.steps.is_some() {
        return Ok(if attempt.phase == Phase::Checking {
            Phase::Checking
        } else {
            Phase::Undoing(None)
        });
    }
    let status = backend.status(host)?;
    let old = open
        .journal
        .current
        .as_ref()
        .map_or(&[][..], |current| &current.kernel_arguments);
    let has_arguments =
        kernel_arguments::satisfied(&host.command_line()?, old, &attempt.to.kernel_arguments);
    if status.booted.checksum == attempt.to.checksum && has_arguments {
        return match settle_in(host, attempt) {
            Ok(()) => Ok(Phase::Checking),
            Err(error) => failed(FailureKind::Host, &describe(&error)),
        };
    }
    if status.booted != attempt.from {
        return failed(
            FailureKind::Host,
            "the node booted without the image or the kernel arguments that were staged",
        );
    } else if status.is_displaced {
        return failed(
            FailureKind::Check,
            "the image did not boot, and the bootloader fell back",
        );
    } else if attempt.phase == Phase::Checking {
        return failed(
            FailureKind::Check,
            "the host's own checks, or a person, rolled the image back",
        );
    }
    match host.finalisation_failure() {
        Some(reason) => failed(
            FailureKind::Host,
            &format!("the node came back on its old image: {reason}"),
        ),
        None => Ok(Phase::Undoing(None)),
    }
}

/// In the first moments on the new image.
fn settle_in(host: &Host, attempt: &Attempt) -> Result<()> {
    host.stop_counting_boots()?;

    let wanted = attempt.to.wanted();
    set_files(host, &wanted)?;

    let paths: Vec<&str> = wanted
        .keys()
        .map(String::as_str)
        .filter(|key| key.starts_with('/'))
        .collect();
    host.relabel(&paths)
}

/// Compiling the CA bundle is tried again at the next boot or change, so it never bars the way back.
pub fn refresh_trust_or_warn(host: &Host) {
    host.refresh_trust()
        .unwrap_or_else(|error| tracing::warn!("{}", describe(&error)));
}

/// Says whether the node must reboot to be wholly as before.
fn undo(
    open: &LockedJournal<'_>,
    backend: &dyn Backend,
    attempt: &Attempt,
    is_same_boot: bool,
) -> Result<bool> {
    let host = open.host;
    let restored = host.converge(&attempt.undo);
    match &restored {
        Ok(restored) => tracing::info!("put back {}", some_of(restored, 10)),
        Err(error) => tracing::warn!("putting the files back: {}", describe(error)),
    }
    refresh_trust_or_warn(host);

    if let Some(steps) = &attempt.steps {
        // Early in a boot no service runs yet, and one that is asked for would wait for the guard.
        for step in steps.iter().filter(|_| is_same_boot && host.is_up()) {
            if let Err(error) = host.take_step(step) {
                tracing::warn!("undoing: {}", describe(&error));
            }
        }
        return restored.map(|_| false);
    }
    if backend.status(host)?.booted != attempt.from {
        // No file may bar the way off a broken image. They are all tried again on the old one.
        open.free_reserve()?;
        host.stop_counting_boots()?;
        backend.roll_back(host, &attempt.from, &attempt.from_command_line)?;
        return Ok(true);
    }

    // In this order, so that an image which does not boot is never first without a count.
    backend.discard(host)?;
    host.stop_counting_boots()?;

    let restored = restored?;
    Ok(attempt.boots > 0 && restored.iter().any(|path| path.starts_with("/etc/")))
}

fn give_up(open: &mut LockedJournal<'_>, ended: Option<RecordedFailure>) -> Result<()> {
    let attempt = open.journal.attempt.take().context("the attempt is gone")?;
    let mut ended = match ended {
        None if count_interruption(open, &attempt.to.goal) => None,
        None => Some(setback(
            &attempt,
            FailureKind::Host,
            &format!("the node came back on its old revision {MAX_TRIES} times"),
        )),
        some => some,
    };
    // The old revision gets as long to reach the API server as the new one had.
    if let Some(doubt) = ended
        .as_mut()
        .and_then(|setback| setback.doubtful_after.as_mut())
    {
        *doubt = attempt.timeout.after(Timestamp::now());
    }
    if let Some(setback) = ended {
        open.journal.has_failed = true;
        open.journal.remember(setback);
    }
    open.save()
}
