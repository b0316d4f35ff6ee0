//! Applying a staged revision to the host, and undoing it.
//!
//! `plan::daemon::attempt` says which step is next. Each phase is saved before it is acted on, and
//! each step can be run again from its start. The daemon and the host's guard both call this.

use anyhow::Result;
use jiff::Timestamp;

use super::guard_files::DEADLINE_UNIT;
use super::journal::LockedJournal;
use super::ownership;
use super::steps::{self, When};
use crate::api::node::{FailureKind, Goal};
use crate::api::{describe, some_of};
use crate::config::paths;
use crate::host::Host;
use crate::host::backend::Backend;
use crate::host::tree::in_tree;
use crate::image::record::Kind;
use crate::plan::daemon::attempt::{self, AttemptStep, Boot, BootFacts};
use crate::plan::daemon::journal::{Attempt, Journal, Phase, RecordedFailure, Staged};
use crate::plan::daemon::turn::{self, Start, Terms};
use crate::plan::disruption::Step;
use crate::plan::host::{Deployment, FileState, Files};

/// What the caller is to do.
#[derive(Debug, PartialEq)]
pub enum Next {
    /// No attempt is under way.
    Rest,
    Check(Box<Attempt>),
    Reboot,
}

/// Records the attempt. Nothing on the host has changed when this returns.
pub fn begin(
    locked: &mut LockedJournal<'_>,
    booted: Deployment,
    staged: &Staged,
    terms: Terms,
) -> Result<()> {
    let host = locked.host;
    let start = Start {
        booted,
        files: as_it_is(host, &staged.revision.wanted())?,
        command_line: host.command_line()?,
        boot_id: host.boot_id()?,
        now: Timestamp::now(),
    };
    let mut attempt = turn::attempt(staged, terms, start);
    if attempt.to.goal != Goal::Original {
        note_nodes_own(host, &locked.journal, &mut attempt)?;
    }

    locked.journal.begin(attempt);
    locked.reserve()?;
    locked.save()
}

/// Now and not at the staging, which may have been days ago.
fn note_nodes_own(host: &Host, journal: &Journal, attempt: &mut Attempt) -> Result<()> {
    let tree = attempt.from.tree(host)?;
    let to = &mut attempt.to;

    to.displaced = ownership::displaced(host, &tree, journal.managed(), to, &attempt.undo)?;

    if let Some(original) = &journal.original {
        let directories = ownership::own_directories(host, &tree, &to.wanted(), &original.files)?;
        to.restored.extend(directories);
    }
    Ok(())
}

/// Takes the attempt as far as it can go without waiting.
pub fn advance(locked: &mut LockedJournal<'_>, backend: &dyn Backend) -> Result<Next> {
    let host = locked.host;
    let boot_id = host.boot_id()?;

    while let Some(attempt) = locked.journal.attempt.clone() {
        let phase = match attempt::next(&attempt, &boot_id) {
            AttemptStep::Check => return Ok(Next::Check(Box::new(attempt))),
            AttemptStep::Reboot => return Ok(Next::Reboot),
            AttemptStep::FinishReturn(failure) => return finish_return(locked, &attempt, failure),
            AttemptStep::Enter(phase) => phase,
            AttemptStep::ApplyLive(steps) => apply_live(locked, &attempt, steps),
            AttemptStep::PrepareReboot => {
                unless_failed(&attempt, prepare_reboot(host, &attempt), Phase::Rebooting)
            }
            AttemptStep::InspectBoot => inspect_boot(host, backend, &locked.journal, &attempt)?,
            AttemptStep::Undo {
                failure,
                is_same_boot,
            } => {
                let cause =
                    failure.map_or("it was cut short", |recorded| &recorded.failure.message);
                tracing::warn!("undoing {}: {cause}", attempt.to.goal);

                let needs_reboot = undo(locked, backend, &attempt, is_same_boot)?;
                if !needs_reboot {
                    locked.journal.give_up(failure.cloned(), Timestamp::now());
                }
                Phase::Returning(failure.cloned())
            }
        };

        locked.journal.enter(phase, &boot_id);
        locked.save()?;
    }

    Ok(Next::Rest)
}

/// Sets the files, and then what is compiled from them. Returns the paths that it changed.
pub fn set_files(host: &Host, files: &Files) -> Result<Vec<String>> {
    let changed = host.converge(files)?;
    host.refresh_trust()?;

    Ok(changed)
}

/// Compiling the CA bundle is tried again at the next boot or change, so it never bars the way
/// back.
pub fn refresh_trust_or_warn(host: &Host) {
    if let Err(error) = host.refresh_trust() {
        tracing::warn!("{}", describe(&error));
    }
}

/// What the host has at these paths, and the directories above them that it has not.
fn as_it_is(host: &Host, wanted: &Files) -> Result<Files> {
    let mut found = Files::new();

    for key in wanted.keys() {
        let state = host.node(key, true)?;
        if state == FileState::Absent {
            for above in paths::ancestors(key) {
                if found.contains_key(above) || host.root.find(above)?.is_some() {
                    break;
                }
                found.insert(above.to_owned(), FileState::Absent);
            }
        }
        found.insert(key.clone(), state);
    }

    Ok(found)
}

/// An error is the host's own, and turns the attempt round.
fn unless_failed(attempt: &Attempt, outcome: Result<()>, next: Phase) -> Phase {
    match outcome {
        Ok(()) => next,
        Err(error) => attempt.undoing(FailureKind::Host, &describe(&error)),
    }
}

fn apply_live(locked: &mut LockedJournal<'_>, attempt: &Attempt, steps: &[Step]) -> Phase {
    let host = locked.host;

    let taken = match write_and_take_steps(locked, attempt, steps) {
        Ok(taken) => taken,
        Err(undoing) => return *undoing,
    };

    if let Some(checked) = &mut locked.journal.attempt
        && !taken.is_empty()
    {
        checked.baseline.taken = taken;

        // Without these, a unit that keeps exiting is found out only at the deadline.
        let states = host
            .unit_states(&checked.check().units())
            .unwrap_or_default();
        checked.baseline.restarts = states
            .into_iter()
            .map(|(unit, state)| (unit, state.restarts))
            .collect();
    }

    Phase::Checking
}

/// Returns the steps that started or reloaded a unit, or the phase that follows a failure.
fn write_and_take_steps(
    locked: &mut LockedJournal<'_>,
    attempt: &Attempt,
    all: &[Step],
) -> Result<Vec<Step>, Box<Phase>> {
    let host = locked.host;
    let undoing = |error| Box::new(attempt.undoing(FailureKind::Host, &describe(&error)));

    // The guard is started first: a step may take down the network, or this daemon.
    host.systemctl(&["start", "--no-block", DEADLINE_UNIT])
        .map_err(undoing)?;

    steps::take(locked, attempt, all, When::BeforeFiles)?;
    set_files(host, &attempt.to.wanted()).map_err(undoing)?;
    steps::take(locked, attempt, all, When::AfterFiles)
}

/// ostree carries local changes in `/etc` over to the new image. So where the local copy is wrong,
/// it is reset to the booted image's, and the new image's wins. The rest of this deployment's
/// `/etc` stays as it is, for the way back.
fn prepare_reboot(host: &Host, attempt: &Attempt) -> Result<()> {
    let booted = attempt.from.tree(host)?;
    let mut wanted = attempt.to.wanted();

    let mut now = Files::new();
    for key in host.differing(&wanted)? {
        let state = if comes_with_image(attempt, &key) {
            host.node_in(&booted, &in_tree(&key), true)?
        } else {
            wanted.remove(&key).unwrap_or(FileState::Absent)
        };
        now.insert(key, state);
    }

    host.converge(&now)?;
    host.start_counting_boots()?;

    let is_other_commit = attempt.to.checksum != attempt.from.checksum;
    if is_other_commit || host.has_staged() {
        host.unlock_staged()?;
    }
    Ok(())
}

/// No image has a secret, nor what the node had before laminate.
fn comes_with_image(attempt: &Attempt, key: &str) -> bool {
    let entry = attempt
        .to
        .record
        .as_ref()
        .and_then(|record| record.entries.get(key));
    let is_secret = entry.is_some_and(|entry| matches!(entry.kind, Kind::Secret { .. }));

    let is_nodes_own = attempt.to.goal == Goal::Original || attempt.to.restored.contains_key(key);

    key.starts_with("/etc/") && !is_secret && !is_nodes_own
}

fn inspect_boot(
    host: &Host,
    backend: &dyn Backend,
    journal: &Journal,
    attempt: &Attempt,
) -> Result<Phase> {
    let facts = BootFacts {
        status: &backend.status(host)?,
        command_line: &host.command_line()?,
        finalisation_failure: &|| host.finalisation_failure(),
    };

    Ok(match attempt::after_boot(journal, attempt, &facts) {
        Boot::Arrived => unless_failed(attempt, settle_in(host, attempt), Phase::Checking),
        Boot::Astray(phase) => phase,
    })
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

/// Says whether the node must reboot to be wholly as before.
fn undo(
    locked: &mut LockedJournal<'_>,
    backend: &dyn Backend,
    attempt: &Attempt,
    is_same_boot: bool,
) -> Result<bool> {
    let host = locked.host;
    let take_back = |when| !is_same_boot || steps::take_back(host, attempt, when);

    let is_stopped = take_back(When::BeforeFiles);
    let put_back = host.converge(&attempt.undo);
    match &put_back {
        Ok(paths) => tracing::info!("put back {}", some_of(paths, 10)),
        Err(error) => tracing::warn!("putting the files back: {}", describe(error)),
    }
    refresh_trust_or_warn(host);

    if attempt.steps.is_some() {
        let is_repeated = take_back(When::AfterFiles);
        locked
            .journal
            .note_undone(is_same_boot && is_stopped && is_repeated);
        return put_back.map(|_| false);
    }

    if backend.status(host)?.booted != attempt.from {
        // No file may bar the way off a broken image. They are all tried again on the old one.
        locked.free_reserve()?;
        host.stop_counting_boots()?;
        backend.roll_back(host, &attempt.from, &attempt.from_command_line)?;
        return Ok(true);
    }

    // In this order, so that an image which does not boot is never first without a count.
    backend.discard(host)?;
    host.stop_counting_boots()?;

    let needs_boot = attempt::needs_boot(&put_back?);
    Ok(attempt.boots > 0 && needs_boot)
}

fn finish_return(
    locked: &mut LockedJournal<'_>,
    attempt: &Attempt,
    failure: Option<&RecordedFailure>,
) -> Result<Next> {
    locked.host.stop_counting_boots()?;
    let put_back = locked.host.converge(&attempt.undo)?;

    locked.journal.give_up(failure.cloned(), Timestamp::now());
    locked.save()?;

    Ok(if attempt::needs_boot(&put_back) {
        Next::Reboot
    } else {
        Next::Rest
    })
}
