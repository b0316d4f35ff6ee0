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
use super::journal::{Attempt, Open, Phase, Setback, Staged};
use super::staging::in_tree;
use crate::api::disruption::Disruption;
use crate::api::layered_pool::NodeSettings;
use crate::api::node::{Failure, FailureKind, Goal};
use crate::api::{describe, some_of};
use crate::config::kernel_arguments;
use crate::host::backend::{Backend, Status};
use crate::host::files::{Files, Node};
use crate::plan::disruption::Verdict;

/// After this many attempts that were cut short, or boots that ended unchecked, the node gives up.
const MAX_TRIES: u32 = 3;
const REMEMBERED_FAILURES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Next {
    /// No attempt is under way.
    Rest,
    Check,
    /// The caller should now reboot the host.
    Reboot,
}

/// Records the attempt. Nothing on the host has changed when this returns.
pub fn begin(
    open: &mut Open<'_>,
    status: &Status,
    staged: Staged,
    verdict: Verdict,
    settings: &NodeSettings,
) -> Result<()> {
    let host = open.host;
    let mut undo = Files::new();
    for key in staged.revision.wanted().into_keys() {
        let node = host.node(&key, true)?;
        if let Some(original) = &mut open.journal.original {
            original.files.entry(key.clone()).or_insert_with(|| node.clone());
        }
        undo.insert(key, node);
    }
    open.journal.attempt = Some(Attempt {
        to: staged.revision,
        undo,
        steps: Some(verdict.steps).filter(|_| verdict.disruption != Disruption::Reboot),
        from: status.booted.clone(),
        from_command_line: host.command_line()?,
        phase: Phase::Writing,
        boot_id: host.boot_id()?,
        deadline: settings.node_timeout.after(Timestamp::now()),
        timeout: settings.node_timeout,
        healthy_units: settings.healthy_units.clone(),
        boots: 0,
    });
    open.journal.staged = None;
    open.reserve()?;
    open.save()
}

/// Takes the attempt as far as it can go without waiting.
pub fn advance(open: &mut Open<'_>, backend: &dyn Backend) -> Result<Next> {
    loop {
        let Some(attempt) = open.journal.attempt.clone() else { return Ok(Next::Rest) };
        let is_same_boot = attempt.boot_id == open.host.boot_id()?;
        let phase = match (&attempt.phase, is_same_boot) {
            (Phase::Checking, true) => return Ok(Next::Check),
            (Phase::Rebooting | Phase::Returning(_), true) => return Ok(Next::Reboot),
            (Phase::Writing, true) => write(open, &attempt),
            (Phase::Writing | Phase::Rebooting | Phase::Checking, false) => after_boot(open, backend, &attempt)?,
            (Phase::Undoing(setback), _) => match undo(open, backend, &attempt, is_same_boot)? {
                true => Phase::Returning(setback.clone()),
                false => return give_up(open, setback.clone()).map(|()| Next::Rest),
            },
            (Phase::Returning(setback), false) => {
                // Services that started with the wrong /etc need one more boot.
                let was_wrong = open.host.converge(&attempt.undo)?.iter().any(|path| path.starts_with("/etc/"));
                give_up(open, setback.clone())?;
                return Ok(if was_wrong { Next::Reboot } else { Next::Rest });
            }
        };
        enter(open, phase)?;
    }
}

/// Makes the attempt the current revision. Call it only once the node is healthy.
pub fn confirm(open: &mut Open<'_>) -> Result<()> {
    let Some(Attempt { mut to, steps, .. }) = open.journal.attempt.take() else { return Ok(()) };
    // A path that laminate added and has now removed is the node's own again, and no restore's business.
    if let Some(original) = open.journal.original.as_mut().filter(|_| to.goal != Goal::Original) {
        original.files.retain(|key, node| *node != Node::Absent || !to.released.contains_key(key));
    }
    if steps.is_none() {
        to.released.clear();
    }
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
pub fn fail(open: &mut Open<'_>, message: &str, is_doubtful: bool) -> Result<()> {
    let Some(attempt) = open.journal.attempt.as_ref().filter(|attempt| attempt.phase == Phase::Checking) else {
        return Ok(());
    };
    let doubtful_after = is_doubtful.then(Timestamp::now);
    let phase = Phase::Undoing(Some(Setback { doubtful_after, ..setback(attempt, FailureKind::Check, message) }));
    // The boot stays as it was, so that an undo can tell whether services have seen the new files.
    open.journal.attempt = Some(Attempt { phase, ..attempt.clone() });
    open.save()
}

/// Counts an attempt that ended without a verdict. Says whether the goal may be tried again.
pub fn count_interruption(open: &mut Open<'_>, goal: &Goal) -> bool {
    let earlier = open.journal.interrupted.take().filter(|(other, _)| other == goal).map_or(0, |(_, count)| count);
    open.journal.interrupted = Some((goal.clone(), earlier + 1));
    earlier + 1 < MAX_TRIES
}

fn enter(open: &mut Open<'_>, phase: Phase) -> Result<()> {
    let boot_id = open.host.boot_id()?;
    let attempt = open.journal.attempt.as_mut().context("the attempt is gone")?;
    attempt.boots += u32::from(attempt.boot_id != boot_id);
    (attempt.phase, attempt.boot_id) = (phase, boot_id);
    open.save()
}

fn setback(attempt: &Attempt, kind: FailureKind, message: &str) -> Setback {
    Setback {
        failure: Failure { goal: attempt.to.goal.clone(), kind, message: message.to_owned() },
        doubtful_after: None,
    }
}

fn write(open: &Open<'_>, attempt: &Attempt) -> Phase {
    let host = open.host;
    let failed =
        |kind: FailureKind, error: anyhow::Error| Phase::Undoing(Some(setback(attempt, kind, &describe(&error))));
    let Some(steps) = &attempt.steps else {
        return prepare_reboot(open, attempt)
            .map_or_else(|error| failed(FailureKind::Host, error), |()| Phase::Rebooting);
    };
    // The guard is started first: a step may take down the network, or this daemon.
    if let Err(error) =
        host.systemctl(&["start", "--no-block", DEADLINE_UNIT]).and_then(|()| host.converge(&attempt.to.wanted()))
    {
        return failed(FailureKind::Host, error);
    }
    steps
        .iter()
        .try_for_each(|step| host.take_step(step))
        .map_or_else(|error| failed(FailureKind::Check, error), |()| Phase::Checking)
}

/// ostree carries local changes in `/etc` over to the new image. So where the local copy is wrong,
/// it is reset to the booted image's, and the new image's wins. The rest of this deployment's `/etc`
/// stays as it is, for the way back.
fn prepare_reboot(open: &Open<'_>, attempt: &Attempt) -> Result<()> {
    let host = open.host;
    let (booted, wanted) = (attempt.from.tree(host)?, attempt.to.wanted());
    let is_secret = |path: &String| {
        let entry = attempt.to.record.as_ref().and_then(|record| record.entries.get(path));
        attempt.to.goal == Goal::Original
            || entry.is_some_and(|entry| matches!(entry.kind, crate::image::record::Kind::Secret { .. }))
    };
    let mut now = Files::new();
    for key in host.differing(&wanted)? {
        let node = match wanted.get(&key) {
            _ if key.starts_with("/etc/") && !is_secret(&key) => host.node_in(&booted, &in_tree(&key), true)?,
            node => node.cloned().unwrap_or(Node::Absent),
        };
        now.insert(key, node);
    }
    host.converge(&now)?;
    host.start_counting_boots()?;
    if attempt.to.checksum != attempt.from.checksum || host.root.join("/run/ostree/staged-deployment").exists() {
        host.unlock_staged()?;
    }
    Ok(())
}

fn after_boot(open: &mut Open<'_>, backend: &dyn Backend, attempt: &Attempt) -> Result<Phase> {
    let host = open.host;
    let failed = |kind: FailureKind, message: &str| Ok(Phase::Undoing(Some(setback(attempt, kind, message))));
    if attempt.boots >= MAX_TRIES {
        return failed(FailureKind::Check, "the node kept rebooting before it was healthy");
    } else if attempt.steps.is_some() {
        return Ok(if attempt.phase == Phase::Checking { Phase::Checking } else { Phase::Undoing(None) });
    }
    host.stop_counting_boots()?;
    let status = backend.status(host)?;
    let old = open.journal.current.as_ref().map_or(&[][..], |current| &current.kernel_arguments);
    let has_arguments = kernel_arguments::satisfied(&host.command_line()?, old, &attempt.to.kernel_arguments);
    if status.booted.checksum == attempt.to.checksum && has_arguments {
        return match host.converge(&attempt.to.wanted()) {
            Ok(_) => Ok(Phase::Checking),
            Err(error) => failed(FailureKind::Host, &describe(&error)),
        };
    }
    if status.booted != attempt.from {
        return failed(FailureKind::Host, "the node booted without the image or the kernel arguments that were staged");
    } else if status.is_displaced {
        return failed(FailureKind::Check, "the image did not boot, and the bootloader fell back");
    }
    match host.finalisation_failure() {
        Some(reason) => failed(FailureKind::Host, &format!("the node came back on its old image: {reason}")),
        None => Ok(Phase::Undoing(None)),
    }
}

/// Says whether the node must reboot to be wholly as before.
fn undo(open: &Open<'_>, backend: &dyn Backend, attempt: &Attempt, is_same_boot: bool) -> Result<bool> {
    let host = open.host;
    let restored = host.converge(&attempt.undo);
    match &restored {
        Ok(restored) => tracing::warn!("undoing {}; restored: {}", attempt.to.goal, some_of(restored, 10)),
        Err(error) => tracing::warn!("undoing {}: {}", attempt.to.goal, describe(error)),
    }
    if let Some(steps) = &attempt.steps {
        // Early in a boot no service runs yet, and one that is asked for would wait for the guard.
        for step in steps.iter().filter(|_| is_same_boot && host.is_up()) {
            host.take_step(step).unwrap_or_else(|error| tracing::warn!("undoing: {}", describe(&error)));
        }
        return restored.map(|_| false);
    }
    host.stop_counting_boots()?;
    if backend.status(host)?.booted != attempt.from {
        // No file may bar the way off a broken image. They are all tried again on the old one.
        open.free_reserve()?;
        backend.roll_back(host, &attempt.from, &attempt.from_command_line)?;
        return Ok(true);
    }
    backend.discard(host)?;
    let restored = restored?;
    Ok(attempt.boots > 0 && restored.iter().any(|path| path.starts_with("/etc/")))
}

fn give_up(open: &mut Open<'_>, ended: Option<Setback>) -> Result<()> {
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
    if let Some(doubt) = ended.as_mut().and_then(|setback| setback.doubtful_after.as_mut()) {
        *doubt = attempt.timeout.after(Timestamp::now());
    }
    open.journal.has_failed |= ended.is_some();
    let failures = &mut open.journal.failures;
    failures.extend(ended);
    failures.drain(..failures.len().saturating_sub(REMEMBERED_FAILURES));
    open.save()
}
