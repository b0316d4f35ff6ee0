//! Taking a host over, and giving it back.

use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};

use super::journal::{Journal, Open, Original};
use crate::config::paths::UNIT_DIRECTORY;
use crate::host::backend::{Backend, Source, Status};
use crate::host::files::{Files, Node};
use crate::host::root::Meta;
use crate::host::{Host, STATE};

/// These stage, unlock and reboot by themselves.
const UPDATERS: [&str; 3] = ["zincati.service", "bootc-fetch-apply-updates.timer", "rpm-ostreed-automatic.timer"];
pub const DEADLINE_UNIT: &str = "laminate-guard-deadline.service";
const GUARD_UNITS: [(&str, &str); 2] = [
    ("laminate-guard.service", include_str!("../../templates/host/laminate-guard.service")),
    (DEADLINE_UNIT, include_str!("../../templates/host/laminate-guard-deadline.service")),
];

/// Records what the node runs, once, and keeps its updaters off.
pub fn adopt(open: &mut Open<'_>, status: &Status) -> Result<()> {
    let host = open.host;
    if open.journal.original.is_none() {
        if let Some(Source::Commit { checksum, .. }) = &status.source {
            host.hold_commit("original", checksum)?;
        }
        let mut updaters = Vec::new();
        for unit in UPDATERS {
            if host.unit_state(unit)?.load == "loaded" {
                updaters.push(unit.to_owned());
            }
        }
        open.journal.original = Some(Original {
            source: status.source.clone(),
            command_line: host.command_line()?,
            files: Files::new(),
            updaters,
        });
        open.save()?;
    }
    for unit in open.journal.original.iter().flat_map(|original| &original.updaters) {
        if host.unit_state(unit)?.load == "loaded" {
            tracing::info!("turning off {unit}");
            host.systemctl(&["mask", "--now", "--", unit])?;
        }
    }
    Ok(())
}

/// Puts the guard on the host, outside any image: its units, and a copy of this program.
pub fn install_guard(host: &Host) -> Result<()> {
    let mut files = Files::new();
    for (name, text) in GUARD_UNITS {
        let path = format!("{UNIT_DIRECTORY}/{name}");
        files.insert(
            format!("{UNIT_DIRECTORY}/sysinit.target.wants/{name}"),
            Node::Link { target: path.clone(), meta: Meta::root(0o777) },
        );
        files.insert(path, Node::File { sha256: host.keep(text.as_bytes())?, meta: Meta::root(0o644) });
    }
    copy_program(host).context("copying laminate to the host")?;
    if !host.converge(&files)?.is_empty() {
        host.systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// Leaves the node running what it runs. One that is back on its original image keeps nothing of laminate's.
pub fn release(open: &mut Open<'_>, backend: &dyn Backend) -> Result<()> {
    let host = open.host;
    let staged = backend.status(host)?.staged;
    // A revision that was applied live is staged too, and stays so.
    if staged
        .is_some_and(|staged| open.journal.current.as_ref().is_none_or(|current| current.checksum != staged.checksum))
        && open.journal.original.is_some()
    {
        backend.discard(host)?;
    }
    open.journal.staged = None;
    if open.journal.current.as_ref().is_some_and(|current| current.goal != crate::api::node::Goal::Original) {
        open.journal.is_released = true;
        return open.save();
    }
    for unit in open.journal.original.iter().flat_map(|original| &original.updaters) {
        host.systemctl(&["unmask", "--", unit])?;
    }
    for (name, _) in GUARD_UNITS {
        host.root.remove(&format!("{UNIT_DIRECTORY}/sysinit.target.wants/{name}"))?;
        host.root.remove(&format!("{UNIT_DIRECTORY}/{name}"))?;
    }
    host.root.remove(&format!("{STATE}/bin/laminate"))?;
    host.release_commits("")?;
    open.journal = Journal { version: open.journal.version, ..Journal::default() };
    open.save()?;
    open.sweep()
}

fn copy_program(host: &Host) -> Result<()> {
    let (own, path) = (std::fs::File::open("/proc/self/exe")?, format!("{STATE}/bin/laminate"));
    let (metadata, stamp_path) = (own.metadata()?, format!("{path}.stamp"));
    let stamp = format!("{} {} {}", env!("CARGO_PKG_VERSION"), metadata.size(), metadata.mtime());
    if host.root.text(&stamp_path)? != Some(stamp.clone()) || host.root.find(&path)?.is_none() {
        host.write(&path, own, Meta::root(0o700))?;
        // A guard that cannot start would be found out only when it is needed.
        host.run(&host.seen(&path).display().to_string(), &["--version"])?;
        host.write(&stamp_path, stamp.as_bytes(), Meta::root(0o600))?;
    }
    Ok(())
}
