//! What the host's own units run, with no network and no kubelet.
//!
//! One runs early in each boot, and the other for as long as an attempt is under way.
//! `plan::daemon::guard` says when that one acts.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use super::attempt::{self, Next};
use super::journal::{self, LockedJournal};
use super::{health, ownership};
use crate::api::some_of;
use crate::host::Host;
use crate::host::backend::{self, Backend};
use crate::host::root::Root;
use crate::host::tree::{in_tree, record_in};
use crate::plan::daemon::guard::{self, GuardStep};
use crate::plan::daemon::journal::Attempt;
use crate::plan::health::{Severity, Symptom};
use crate::plan::host::{FileState, Files};

const POLL: Duration = Duration::from_secs(1);

/// Before any service starts: finishes or undoes what a reboot interrupted, and puts the files
/// right.
pub fn boot(host: &Host) -> Result<()> {
    let backend = backend::plain();
    let mut locked = LockedJournal::new(host)?;
    if attempt::advance(&mut locked, &backend)? == Next::Reboot {
        return host.reboot();
    }

    let Some(running) = guard::revision_to_keep(&locked.journal) else {
        return Ok(());
    };
    let tree = backend.status(host)?.booted.tree(host)?;

    let mut files = leftovers(host, &tree)?;
    files.retain(|path, _| !running.restored.contains_key(path));
    files.extend(ownership::revived_in_boot(host, &tree, &running.released)?);
    files.extend(ownership::lost_in_boot(host, &tree, &running.restored)?);
    files.extend(running.files.clone());

    let changed = host.converge(&files)?;
    if !changed.is_empty() {
        tracing::info!("put right: {}", some_of(&changed, 20));
    }

    locked.journal.forget_restored();
    locked.save()?;

    attempt::refresh_trust_or_warn(host);
    if changed.iter().any(|path| path.starts_with("/etc/systemd/")) {
        host.systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// Waits until the daemon has confirmed the attempt, and undoes it if that does not happen in time.
pub fn deadline(host: &Host) -> Result<()> {
    let mut watched: Option<(Timestamp, Instant)> = None;

    while let Some(attempt) = journal::read(host)?.attempt {
        // One attempt may follow another between two looks. Each has a deadline of its own.
        watched.take_if(|(deadline, _)| *deadline != attempt.deadline);
        let (_, since) = watched.get_or_insert_with(|| (attempt.deadline, Instant::now()));

        let must_act = match guard::next(&attempt, since.elapsed(), Timestamp::now()) {
            GuardStep::Wait => false,
            GuardStep::LookAtUnits => unit_symptom(host, &attempt)?
                .is_some_and(|symptom| symptom.severity == Severity::Final),
            GuardStep::Act => true,
        };

        if must_act {
            let mut locked = LockedJournal::new(host)?;
            if take_over(&mut locked, &attempt)? == Next::Reboot {
                return host.reboot();
            }
        }

        std::thread::sleep(POLL);
    }

    Ok(())
}

/// Ends the attempt, unless the daemon has done so meanwhile.
fn take_over(locked: &mut LockedJournal<'_>, seen: &Attempt) -> Result<Next> {
    let is_same = locked
        .journal
        .attempt
        .as_ref()
        .is_some_and(|attempt| attempt.deadline == seen.deadline);
    if !is_same {
        return Ok(Next::Rest);
    }

    let backend = backend::plain();
    if let Next::Check(_) = attempt::advance(locked, &backend)? {
        give_verdict(locked, seen)?;
    }

    attempt::advance(locked, &backend)
}

/// With all units well, the fault may be the API server's, and so the verdict is a doubtful one.
fn give_verdict(locked: &mut LockedJournal<'_>, attempt: &Attempt) -> Result<()> {
    match unit_symptom(locked.host, attempt)? {
        Some(symptom) => locked
            .journal
            .fail_check(&health::explain(locked.host, attempt, &symptom), None),
        None => {
            let silence = format!(
                "the node did not reach the API server and turn Ready within {}",
                attempt.timeout
            );
            locked.journal.fail_check(&silence, Some(Timestamp::now()));
        }
    }

    locked.save()
}

fn unit_symptom(host: &Host, attempt: &Attempt) -> Result<Option<Symptom>> {
    let check = attempt.check();

    Ok(check.unit_symptom(&host.unit_states(&check.units())?))
}

/// The booted image seeds `/var` at every boot, even with files that a live change has since
/// removed.
fn leftovers(host: &Host, tree: &Root) -> Result<Files> {
    let record = record_in(tree)?.unwrap_or_default();

    let mut files = Files::new();
    for path in record
        .entries
        .into_keys()
        .filter(|path| path.starts_with("/var/"))
    {
        let seeded = host.node_in(tree, &in_tree(&path), false)?;
        let is_removable = matches!(seeded, FileState::File { .. } | FileState::Link { .. });

        if is_removable && host.has(&path, &seeded)? {
            files.insert(path, FileState::Absent);
        }
    }

    Ok(files)
}
