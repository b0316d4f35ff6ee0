//! The lines that a change adds to a file and takes from it → what the node must do about them.
//!
//! Each format of `table` is read here, or in a module of its own. An error is the reason for a reboot.

mod modules;
mod sysctl;
pub mod tmpfiles;
mod udev;

use std::collections::BTreeSet;

pub use self::sysctl::with_slashes;
#[cfg(test)]
pub use self::sysctl::{BOOT_SYSCTLS, KUBELET_SYSCTLS};
use super::rules::Rule;
use crate::image::units::logical_lines;

#[derive(Clone, Copy, Debug)]
pub enum Format {
    Sysctl,
    ModulesLoad,
    Modprobe,
    Udev,
    Tmpfiles,
    Audit,
    /// A unit's drop-in.
    Environment,
}

/// A file before and after, without its comments and empty lines.
pub struct Edit {
    old: Vec<String>,
    new: Vec<String>,
}

impl Edit {
    pub fn new(old: &str, new: &str) -> Self {
        Self {
            old: lines(old),
            new: lines(new),
        }
    }

    fn added(&self) -> impl Iterator<Item = &String> {
        only_in(&self.new, &self.old)
    }

    fn removed(&self) -> impl Iterator<Item = &String> {
        only_in(&self.old, &self.new)
    }
}

fn only_in<'a>(lines: &'a [String], others: &'a [String]) -> impl Iterator<Item = &'a String> {
    let others: BTreeSet<&String> = others.iter().collect();

    lines.iter().filter(move |line| !others.contains(line))
}

pub fn lines(text: &str) -> Vec<String> {
    let mut lines = logical_lines(text);
    lines.retain(|line| !line.is_empty());
    lines
}

impl Format {
    /// Adds to `rule` what these lines take.
    pub fn read(self, edit: &Edit, rule: &mut Rule) -> Result<(), String> {
        match self {
            Self::Sysctl => sysctl::read(edit, rule),
            Self::ModulesLoad => modules::read_list(edit, rule),
            Self::Modprobe => modules::read_settings(edit, rule),
            Self::Udev => udev::read(edit, rule),
            Self::Tmpfiles => tmpfiles::read(edit, rule),
            Self::Audit => audit(edit),
            Self::Environment => environment(edit),
        }
    }

    /// For the reference: what is done, and what reboots.
    #[cfg(test)]
    pub fn summary(self) -> (Option<&'static str>, &'static str) {
        match self {
            Self::Sysctl => (
                Some("set the keys that change, as all of `sysctl.d` has them"),
                "a key is removed, is a glob, is one of those below, or is not in the running kernel",
            ),
            Self::ModulesLoad => (
                Some("load the new modules, and set the sysctls that they bring"),
                "a removed module is loaded, or the kernel lacks a new one",
            ),
            Self::Modprobe => (
                None,
                "a module that is named is loaded, a ban is lifted, or an alias changes",
            ),
            Self::Udev => (
                Some("reload udev, and send a `change` event to the rules' subsystems"),
                "a rule is changed or removed, names no single `SUBSYSTEM`, is for `net`, ignores \
                 `change` events, or renames, imports or starts something",
            ),
            Self::Tmpfiles => (
                Some("run `systemd-tmpfiles --create` for the new paths"),
                "a line is changed or removed, has a type other than `d`, `f`, `L`, `w` and `z`, \
                 or its path is a sysctl, is in `/var/run` or has a specifier; another line within \
                 that path empties, writes to or replaces a file, or changes a whole tree",
            ),
            Self::Audit => (None, "a setting such as `-e` or `-b` changes"),
            Self::Environment => (None, "the drop-in sets anything but `Environment`"),
        }
    }
}

/// No option, glob or path.
fn is_name(word: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);

    word.starts_with(|c: char| c.is_ascii_alphanumeric()) && word.chars().all(is_allowed)
}

/// Loading the rules anew replaces them all, and leaves the kernel's settings as they were.
fn audit(edit: &Edit) -> Result<(), String> {
    let is_rule = |line: &&String| {
        ["-a", "-A", "-w", "-D"]
            .iter()
            .any(|flag| line.starts_with(flag))
    };

    let mut changed = edit.added().chain(edit.removed());
    match changed.find(|line| !is_rule(line)) {
        Some(line) => Err(format!("only a boot takes back {line:?}")),
        None => Ok(()),
    }
}

fn environment(edit: &Edit) -> Result<(), String> {
    let is_plain = |line: &&String| *line == "[Service]" || line.starts_with("Environment=");

    match edit
        .old
        .iter()
        .chain(&edit.new)
        .find(|line| !is_plain(line))
    {
        Some(_) => Err("it sets more than the unit's environment".to_owned()),
        None => Ok(()),
    }
}
