//! `tmpfiles.d`: a new line is run, if it can be run at any time.

use super::Edit;
use crate::config::paths;
use crate::plan::disruption::rules::Rule;
use crate::plan::disruption::step::{Step, argv};

pub fn read(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    if let Some(line) = edit.removed().next() {
        return Err(format!("what {line:?} did would stay"));
    }

    // With no file named, a line that an earlier file overrides is passed over, as at boot.
    let mut create = argv(&["systemd-tmpfiles", "--create"]);
    for line in edit.added() {
        let path = live_path(line).ok_or_else(|| format!("{line:?} is safely run only at boot"))?;
        create.push(format!("--prefix={path}"));
    }

    if edit.added().next().is_some() {
        rule.steps.push(Step::RunForGood(create));
    }
    Ok(())
}

/// `None` unless the line can be run at any time, and systemd takes its path as it is spelt.
fn live_path(line: &str) -> Option<&str> {
    let mut words = line.split_whitespace();
    let kind = words.next()?.trim_end_matches('-');
    let path = words.next()?;

    let is_repeatable = ["d", "f", "L", "L+", "w", "z"].contains(&kind);
    let is_sysctl = paths::within(path, "/proc/sys");
    let is_rewritten = path.contains(['%', '\\', '"', '\'']) || paths::within(path, "/var/run");

    (is_repeatable && path.starts_with('/') && !is_sysctl && !is_rewritten).then_some(path)
}
