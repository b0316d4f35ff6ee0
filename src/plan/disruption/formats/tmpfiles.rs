//! `tmpfiles.d`: a new line is run, if it can be run at any time.
//!
//! systemd-tmpfiles is told a path, not a line. So it also runs the node's other lines at or beneath
//! that path, and those must bear being run again.

use super::{Edit, lines};
use crate::config::paths;
use crate::plan::disruption::conditions::Condition;
use crate::plan::disruption::rules::Rule;
use crate::plan::disruption::step::{Step, argv};

/// The types of a new line that is applied live.
const LIVE_TYPES: [&str; 6] = ["d", "f", "L", "L+", "w", "z"];
/// The types of an older line that may run again. Under `--create`, these make what is missing, set
/// one file's attributes, or do nothing.
const REPEATABLE_TYPES: [&str; 21] = [
    "a", "a+", "b", "c", "C", "d", "D", "e", "f", "h", "L", "p", "q", "Q", "r", "R", "t", "v", "x",
    "X", "z",
];
/// From one of these on, a path is not as it is spelt: specifiers, escapes and quotes.
const REWRITTEN: [char; 4] = ['%', '\\', '"', '\''];
const GLOB: [char; 3] = ['*', '?', '['];

pub fn read(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    if let Some(line) = edit.removed().next() {
        return Err(format!("what {line:?} did would stay"));
    }

    // With no file named, a line that an earlier file overrides is passed over, as at boot.
    let mut create = argv(&["systemd-tmpfiles", "--create"]);
    for line in edit.added() {
        let path = live_path(line).ok_or_else(|| format!("{line:?} is safely run only at boot"))?;

        create.push(format!("--prefix={path}"));
        rule.unless.push(Condition::BootTmpfiles(path.to_owned()));
    }

    if edit.added().next().is_some() {
        rule.steps.push(Step::RunForGood(create));
    }
    Ok(())
}

/// Whether `--create` for this directory might run a line of `config` that is safely run only once,
/// such as one that empties a file.
pub fn has_boot_line(config: &str, directory: &str) -> bool {
    let is_boot_line = |line: &String| {
        type_and_path(line)
            .is_some_and(|(kind, path)| !is_repeatable(kind) && may_be_within(path, directory))
    };

    lines(config).iter().any(is_boot_line)
}

fn type_and_path(line: &str) -> Option<(&str, &str)> {
    let mut words = line.split_whitespace();

    words.next().zip(words.next())
}

/// `None` unless the line can be run at any time, and systemd takes its path as it is spelt.
fn live_path(line: &str) -> Option<&str> {
    let (kind, path) = type_and_path(line)?;

    let is_live = LIVE_TYPES.contains(&kind.trim_end_matches('-'));
    let is_sysctl = paths::within(path, "/proc/sys");
    let is_rewritten = path.contains(REWRITTEN) || paths::within(path, "/var/run");

    (is_live && path.starts_with('/') && !is_sysctl && !is_rewritten).then_some(path)
}

fn is_repeatable(kind: &str) -> bool {
    // Only `--boot` runs it.
    if kind.contains('!') {
        return true;
    }

    // These modifiers concern failures, purging and where the contents come from.
    let kind = kind.replace(['-', '$', '^', '~'], "");
    REPEATABLE_TYPES.contains(&kind.as_str())
}

fn may_be_within(path: &str, directory: &str) -> bool {
    // systemd reads /var/run as /run.
    let path = match path.strip_prefix("/var") {
        Some(rest) if paths::within(rest, "/run") => rest,
        _ => path,
    };

    match path.split_once(|c| REWRITTEN.contains(&c) || GLOB.contains(&c)) {
        Some((known, _)) => paths::within(known, directory) || directory.starts_with(known),
        None => paths::within(path, directory),
    }
}
