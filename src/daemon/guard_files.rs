//! Putting the guard on a host, and taking its units off again. `guard` is what they run.

use std::fs::File;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::config::paths::UNIT_DIRECTORY;
use crate::host::boot_fallback::EMERGENCY_UNIT;
use crate::host::files::{self, FileState, Files};
use crate::host::root::Meta;
use crate::host::{Host, STATE};

const OWN_PROGRAM: &str = "/proc/self/exe";
const BOOT_UNIT: &str = "laminate-guard.service";
pub const DEADLINE_UNIT: &str = "laminate-guard-deadline.service";
const GUARD_UNITS: [(&str, &str); 3] = [
    (
        BOOT_UNIT,
        include_str!("../../templates/host/laminate-guard.service"),
    ),
    (
        DEADLINE_UNIT,
        include_str!("../../templates/host/laminate-guard-deadline.service"),
    ),
    (
        EMERGENCY_UNIT,
        include_str!("../../templates/host/laminate-guard-emergency.service"),
    ),
];

/// Puts the guard on the host, outside any image: its units, and a copy of this program.
pub fn install(host: &Host) -> Result<()> {
    copy_program(host).context("copying laminate to the host")?;

    let mut files = Files::new();
    for (name, text) in GUARD_UNITS {
        files.insert(
            unit_path(name),
            FileState::File {
                sha256: host.keep(text.as_bytes())?,
                meta: Meta::root(0o644),
            },
        );
    }
    for name in [BOOT_UNIT, DEADLINE_UNIT] {
        files.insert(
            enabling_link(name),
            FileState::Link {
                target: unit_path(name),
                meta: Meta::root(0o777),
            },
        );
    }

    if !host.converge(&files)?.is_empty() {
        host.systemctl(&["daemon-reload"])?;
    }
    Ok(())
}

/// The caller reloads systemd.
pub fn remove_units(host: &Host) -> Result<()> {
    for (name, _) in GUARD_UNITS {
        host.remove_own(&enabling_link(name))?;
        host.root.remove(&unit_path(name))?;
    }

    Ok(())
}

pub fn unit_path(name: &str) -> String {
    format!("{UNIT_DIRECTORY}/{name}")
}

fn enabling_link(name: &str) -> String {
    format!("{UNIT_DIRECTORY}/sysinit.target.wants/{name}")
}

/// The copy is known by its hash, since every file in laminate's image has the same time.
fn copy_program(host: &Host) -> Result<()> {
    let hash = own_hash()?;
    let path = format!("{STATE}/bin/laminate");
    let stamp = format!("{path}.stamp");
    if host.root.text(&stamp)?.as_deref() == Some(hash) && host.root.find(&path)?.is_some() {
        return Ok(());
    }

    host.write(&path, File::open(OWN_PROGRAM)?, Meta::root(0o700))?;
    // A guard that cannot start would be found out only when it is needed.
    host.run(
        &host.path_for_commands(&path).display().to_string(),
        &["--version"],
    )?;
    host.write(&stamp, hash.as_bytes(), Meta::root(0o600))
}

fn own_hash() -> Result<&'static str> {
    static KNOWN: OnceLock<String> = OnceLock::new();
    if let Some(known) = KNOWN.get() {
        return Ok(known);
    }

    let hash = files::hash(&mut File::open(OWN_PROGRAM)?)?;
    Ok(KNOWN.get_or_init(|| hash))
}
