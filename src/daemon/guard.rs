//! What the host's own units run, with no network and no kubelet.

use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;

use super::attempt::{self, Next};
use super::journal::{Attempt, Journal, LockedJournal, Phase};
use super::{examine, health};
use crate::api::node::Goal;
use crate::api::some_of;
use crate::host::Host;
use crate::host::backend::{self, Backend};
use crate::host::files::{FileState, Files};
use crate::plan::health::{Fault, Severity};

const POLL: Duration = Duration::from_secs(1);
/// A daemon that is alive gives its own verdict first, and it knows more.
const GRACE: Duration = Duration::from_secs(5);
/// However late the node comes back, or however wrong its clock, it gets this long.
const LEAST_TIME: Duration = Duration::from_secs(120);

/// Before any service starts: finishes or undoes what a reboot interrupted, and puts the files right.
pub fn boot(host: &Host) -> Result<()> {
    let (mut open, backend) = (LockedJournal::new(host)?, backend::plain());
    if attempt::advance(&mut open, &backend)? == Next::Reboot {
        return host.reboot();
    }
    let journal = &open.journal;
    let running = journal
        .attempt
        .as_ref()
        .map(|attempt| &attempt.to)
        .or(journal.current.as_ref());
    let Some(running) =
        running.filter(|running| running.goal != Goal::Original && !journal.is_released)
    else {
        return Ok(());
    };
    let mut files = leftovers(host, &backend)?;
    files.extend(running.files.clone());
    let changed = host.converge(&files)?;
    if !changed.is_empty() {
        tracing::info!("put right: {}", some_of(&changed, 20));
    }
    attempt::refresh_trust_or_warn(host);
    if changed.iter().any(|path| path.starts_with("/etc/systemd/")) {
        host.systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// The booted image seeds `/var` at every boot, even with files that a live change has since removed.
fn leftovers(host: &Host, backend: &dyn Backend) -> Result<Files> {
    let tree = backend.status(host)?.booted.tree(host)?;
    let mut files = Files::new();
    for path in examine::record_in(&tree)?
        .unwrap_or_default()
        .entries
        .into_keys()
        .filter(|path| path.starts_with("/var/"))
    {
        let seeded = host.node_in(&tree, &examine::in_tree(&path), false)?;
        if matches!(seeded, FileState::File { .. } | FileState::Link { .. })
            && host.has(&path, &seeded)?
        {
            files.insert(path, FileState::Absent);
        }
    }
    Ok(files)
}

/// Waits until the daemon has confirmed the attempt, and undoes it if that does not happen in time.
pub fn deadline(host: &Host) -> Result<()> {
    let (backend, mut watched) = (backend::plain(), None);
    while let Some(seen) = Journal::read(host)?.attempt {
        // One attempt may follow another between two looks.
        let since = watched
            .filter(|(deadline, _)| *deadline == seen.deadline)
            .map_or_else(Instant::now, |(_, since)| since);
        watched = Some((seen.deadline, since));
        let (waited, timeout) = (
            since.elapsed().saturating_sub(GRACE),
            seen.timeout.duration(),
        );
        let is_due = waited > timeout || (waited > LEAST_TIME && Timestamp::now() > seen.deadline);
        let is_hopeless = !waited.is_zero()
            && seen.phase == Phase::Checking
            && unit_fault(host, &seen)?.is_some_and(|fault| fault.severity == Severity::Final);
        if is_due || is_hopeless || matches!(seen.phase, Phase::Undoing(_)) {
            let mut open = LockedJournal::new(host)?;
            if open
                .journal
                .attempt
                .as_ref()
                .is_some_and(|attempt| attempt.deadline == seen.deadline)
            {
                if attempt::advance(&mut open, &backend)? == Next::Check {
                    give_verdict(&mut open, &seen)?;
                }
                if attempt::advance(&mut open, &backend)? == Next::Reboot {
                    return host.reboot();
                }
            }
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

fn unit_fault(host: &Host, attempt: &Attempt) -> Result<Option<Fault>> {
    let check = attempt.check();

    Ok(check.unit_fault(&host.unit_states(&check.units())?))
}

/// With all units well, the fault may be the API server's, and so the verdict is a doubtful one.
fn give_verdict(open: &mut LockedJournal<'_>, attempt: &Attempt) -> Result<()> {
    let Some(fault) = unit_fault(open.host, attempt)? else {
        let silence = format!(
            "the node did not reach the API server and turn Ready within {}",
            attempt.timeout
        );
        return attempt::fail(open, &silence, true);
    };

    attempt::fail(open, &health::explain(open.host, attempt, &fault), false)
}
