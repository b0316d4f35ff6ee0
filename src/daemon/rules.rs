//! Puts the disruption rules to this host: gives them the files' contents, and the facts that their
//! conditions ask for.
//!
//! `plan::disruption` decides. `steps` takes the steps that come of it.

use std::io::Read;

use anyhow::Result;

use crate::host::Host;
use crate::host::root::Found;
use crate::plan::daemon::joining;
use crate::plan::daemon::journal::{Journal, Revision};
use crate::plan::disruption::{self, Contents, REGISTRIES_CONF, Rules, Side, Step, Verdict};
use crate::plan::host::{FileState, Files};

/// What the rules say of going from the current revision to `next`, on this host as it is now.
pub fn verdict(host: &Host, journal: &Journal, next: &Revision, rules: &Rules) -> Result<Verdict> {
    let current = journal.current.as_ref();
    let no_files = Files::new();
    let running = current.map_or(&no_files, |current| &current.files);
    let wanted = next.wanted();

    let running_registries = host.root.read(REGISTRIES_CONF)?.unwrap_or_default();
    let mut next_registries = Vec::new();
    if let Some(FileState::File { sha256, .. }) = wanted.get(REGISTRIES_CONF) {
        host.stored(sha256)?.read_to_end(&mut next_registries)?;
    }

    let old = Side {
        record: current.and_then(|current| current.record.as_ref()),
        registries: &running_registries,
        contents: &|path| contents(host, running, path),
    };
    let new = Side {
        record: next.record.as_ref(),
        registries: &next_registries,
        contents: &|path| contents(host, &wanted, path),
    };
    let differing = host.differing(&wanted)?;
    let altered = differing.iter().map(String::as_str).collect();

    if current
        .or(journal.joined())
        .is_some_and(|running| running.is_void)
    {
        return Ok(Verdict::reboot(
            "only a boot brings the node back to its revision",
        ));
    }

    let mut verdict = match journal.joined() {
        Some(joined) => joining::verdict(joined, old, new, rules, &altered),
        None => disruption::decide(old, new, rules, &altered),
    };
    if disruption::minds_drift(&verdict, rules) {
        verdict = disruption::with_drift(verdict, old, &host.differing(running)?, rules);
    }

    Ok(disruption::settle(verdict, host))
}

/// What to run after putting these paths back as `current` has them.
pub fn repair_steps(host: &Host, current: &Revision, paths: &[String], rules: &Rules) -> Vec<Step> {
    let side = Side {
        record: current.record.as_ref(),
        registries: &[],
        contents: &|path| contents(host, &current.files, path),
    };

    disruption::repair_steps(side, paths, rules, host)
}

/// What `files` has at the path, or else the host.
fn contents(host: &Host, files: &Files, path: &str) -> Contents {
    let read = || -> Result<Contents> {
        let file = match files.get(path) {
            Some(FileState::File { sha256, .. }) => host.stored(sha256)?,
            Some(FileState::Absent) => return Ok(Contents::Absent),
            Some(_) => return Ok(Contents::Unknown),
            None => match host.root.find(path)? {
                Some(Found::File(file, _)) => file,
                Some(_) => return Ok(Contents::Unknown),
                None => return Ok(Contents::Absent),
            },
        };

        let mut bytes = Vec::new();
        file.take(Contents::LIMIT as u64 + 1)
            .read_to_end(&mut bytes)?;
        Ok(Contents::of(&bytes))
    };

    read().unwrap_or(Contents::Unknown)
}
