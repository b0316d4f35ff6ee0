//! Taking a host over, and giving it back.
//!
//! Adoption records all that a restore needs, and masks the host's updaters.
//! A host that comes with one of laminate's images has that noted, which spares it a reboot.
//! A host that is released on its original image keeps nothing of laminate's.

use std::collections::BTreeSet;

use anyhow::Result;

use super::guard_files::{self, unit_path};
use super::journal::LockedJournal;
use super::refusals;
use crate::api::node::Goal;
use crate::config::paths::MASK_TARGET;
use crate::host::Host;
use crate::host::backend::{Backend, Deployment, Refused, Source, Status};
use crate::host::files::Files;
use crate::host::tree::record_in;
use crate::plan::daemon::joining;
use crate::plan::daemon::journal::{Original, Revision};

/// These stage, unlock and reboot by themselves. All are masked, since a later base may bring one.
const UPDATERS: [&str; 3] = [
    "zincati.service",
    "bootc-fetch-apply-updates.timer",
    "rpm-ostreed-automatic.timer",
];

/// Records what the node runs, once, and keeps its updaters off.
pub fn adopt(locked: &mut LockedJournal<'_>, status: &Status) -> Result<()> {
    let host = locked.host;
    let mut original = match locked.journal.original.clone() {
        Some(original) => original,
        None => as_found(host, status)?,
    };

    // One that is masked already is its administrator's to unmask.
    let unmasked: Vec<&str> = UPDATERS
        .into_iter()
        .filter(|unit| !is_masked(host, unit))
        .collect();
    for unit in &unmasked {
        if original.updaters.iter().all(|known| known != unit) {
            original.updaters.push((*unit).to_owned());
        }
    }
    locked.journal.original = Some(original);
    locked.save()?;

    if !unmasked.is_empty() {
        tracing::info!("turning off {}", unmasked.join(", "));
        host.systemctl(&[&["mask", "--now", "--"], &unmasked[..]].concat())?;
    }

    Ok(())
}

/// Leaves the node running what it runs.
pub fn release(mut locked: LockedJournal<'_>, backend: &dyn Backend) -> Result<()> {
    let host = locked.host;
    let current = locked.journal.current.as_ref();

    // A revision that was applied live is staged too, and stays so. So does a person's layering.
    let status = backend.status(host)?;
    let is_unwanted = status.staged.as_ref().is_some_and(|staged| {
        let is_current = current.is_some_and(|current| current.checksum == staged.checksum);
        let is_layered = status
            .layering
            .as_ref()
            .is_some_and(|layering| layering.deployment == *staged);
        !is_current && !is_layered
    });
    if is_unwanted && locked.journal.original.is_some() {
        backend.discard(host)?;
    }

    if current.is_some_and(|current| current.goal != Goal::Original) {
        locked.journal.staged = None;
        locked.journal.is_released = true;
        return locked.save();
    }

    if let Some(original) = &locked.journal.original {
        remove_traces(host, original)?;
    }
    locked.erase()
}

fn as_found(host: &Host, status: &Status) -> Result<Original> {
    let layering = status.layering.as_ref();
    let deployment = layering.map_or(&status.booted, |layering| &layering.deployment);

    if layering.is_some() || matches!(status.source, Some(Source::Commit { .. })) {
        host.hold_commit("original", &deployment.checksum)?;
    }
    if let Some(layering) = layering {
        host.hold_commit("original-base", &layering.base)?;
    }

    let joined = match as_joined(host, &status.booted) {
        Err(error) if error.is::<Refused>() => None,
        joined => joined?,
    };

    Ok(Original {
        source: status.source.clone(),
        command_line: host.command_line()?,
        files: joined
            .iter()
            .flat_map(|joined| joined.files.clone())
            .collect(),
        updaters: Vec::new(),
        origin: deployment.origin(host)?,
        layered_commit: layering.map(|layering| layering.deployment.checksum.clone()),
        joined,
    })
}

/// `None` if laminate did not make the booted image. The files' bytes go into the store, since a
/// restore brings back those that the pool has removed since.
fn as_joined(host: &Host, booted: &Deployment) -> Result<Option<Revision>> {
    let Some(record) = record_in(&booted.tree(host)?)? else {
        return Ok(None);
    };

    let mut files = Files::new();
    for (path, state) in joining::declared(&record) {
        refusals::check_path(&path)?;
        if host.has(&path, &state)? {
            host.node(&path, true)?;
            files.insert(path, state);
        }
    }

    let mut built = BTreeSet::new();
    for path in record.built.keys() {
        refusals::check_path(path)?;
        if host.root.find(path)?.is_some() {
            built.insert(path.clone());
        }
    }

    Ok(Some(joining::revision(joining::Facts {
        checksum: &booted.checksum,
        record,
        files,
        built,
        command_line: &host.command_line()?,
    })))
}

fn remove_traces(host: &Host, original: &Original) -> Result<()> {
    for unit in original
        .updaters
        .iter()
        .filter(|unit| is_masked(host, unit))
    {
        host.root.remove(&unit_path(unit))?;
    }
    guard_files::remove_units(host)?;
    host.systemctl(&["daemon-reload"])?;

    host.remove_boot_count()?;
    host.forget_trust()?;
    host.release_commits("")
}

fn is_masked(host: &Host, unit: &str) -> bool {
    std::fs::read_link(host.root.join(&unit_path(unit)))
        .is_ok_and(|target| target.as_os_str() == MASK_TARGET)
}
