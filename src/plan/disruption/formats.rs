//! The lines that a change adds to a file and takes from it → what the node must do about them.
//!
//! Each format of `table` is read here. An error is the reason for a reboot.

use std::collections::{BTreeMap, BTreeSet};

use super::conditions::Condition;
use super::rules::Rule;
use super::step::{Step, argv};
use crate::config::paths;
use crate::image::units::logical_lines;

/// Keys that a running node takes otherwise than a booting one, or cannot take back.
pub const BOOT_SYSCTLS: [&str; 17] = [
    "fs/nr_open",
    "kernel/kexec_load_disabled",
    "kernel/modules_disabled",
    "kernel/randomize_va_space",
    "kernel/unprivileged_bpf_disabled",
    "kernel/yama/ptrace_scope",
    "net/*/conf/*/disable_ipv6",
    "net/*/conf/*/forwarding",
    "net/*/conf/default/*",
    "net/*/neigh/default/[!g]*",
    "net/core/default_qdisc",
    "net/core/rps_default_mask",
    "net/ipv4/ip_forward",
    "vm/*hugepages*",
    "vm/*_bytes",
    "vm/mmap_rnd_*",
    "vm/overcommit_kbytes",
];

/// A kubelet that starts sets these, or refuses to run with other values.
pub const KUBELET_SYSCTLS: [(&str, &str); 6] = [
    ("kernel/keys/root_maxbytes", "25000000"),
    ("kernel/keys/root_maxkeys", "1000000"),
    ("kernel/panic", "10"),
    ("kernel/panic_on_oops", "1"),
    ("vm/overcommit_memory", "1"),
    ("vm/panic_on_oom", "0"),
];

/// What a udev rule does only for a device that is new, or does beyond the device.
const UDEV_BOOT_WORDS: [&str; 6] = ["GOTO", "IMPORT", "NAME", "PROGRAM", "RUN", "SYSTEMD_"];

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
            Self::Sysctl => sysctl(edit, rule),
            Self::ModulesLoad => modules_load(edit, rule),
            Self::Modprobe => modprobe(edit, rule),
            Self::Udev => udev(edit, rule),
            Self::Tmpfiles => tmpfiles(edit, rule),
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
                 or its path is a sysctl, is in `/var/run` or has a specifier",
            ),
            Self::Audit => (None, "a setting such as `-e` or `-b` changes"),
            Self::Environment => (None, "the drop-in sets anything but `Environment`"),
        }
    }
}

fn sysctl(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    let (old, new) = (sysctls(&edit.old), sysctls(&edit.new));
    if let Some(key) = old.keys().find(|key| !new.contains_key(*key)) {
        return Err(format!("{key} would keep its value"));
    }

    let mut keys = Vec::new();
    for (key, value) in new {
        if old.get(&key) == Some(&value) {
            continue;
        }
        check_live_sysctl(&key, value)?;

        rule.unless.push(Condition::NoSysctl(key.clone()));
        keys.push(key);
    }

    if !keys.is_empty() {
        rule.steps.push(Step::SetSysctls(keys));
    }
    Ok(())
}

/// Each key, spelt with slashes, and its last value. A line without one excepts its key from globs.
fn sysctls(lines: &[String]) -> BTreeMap<String, Option<&str>> {
    let mut values = BTreeMap::new();

    for line in lines {
        let (key, value) = match line.split_once('=') {
            Some((key, value)) => (key, Some(value.trim())),
            None => (line.as_str(), None),
        };
        values.insert(with_slashes(key.trim().trim_start_matches('-')), value);
    }
    values
}

/// Where dots part a key, a slash stands for a dot in a name, as in `net.ipv4.conf.eth0/1.proxy_arp`.
pub fn with_slashes(key: &str) -> String {
    let first_separator = key.chars().find(|c| matches!(c, '.' | '/'));
    if first_separator == Some('/') {
        return key.trim_start_matches('/').to_owned();
    }

    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        other => other,
    };
    key.chars().map(swap).collect()
}

fn check_live_sysctl(key: &str, value: Option<&str>) -> Result<(), String> {
    let is_one_key = key.contains('/') && key.split('/').all(is_name);
    let Some(value) = value.filter(|_| is_one_key) else {
        return Err(format!("{key} is not one key with a value"));
    };

    let has_key = |pattern| glob::Pattern::new(pattern).is_ok_and(|glob| glob.matches(key));
    if BOOT_SYSCTLS.into_iter().any(has_key) {
        return Err(format!("{key} is safely set only at boot"));
    }

    match KUBELET_SYSCTLS.iter().find(|(known, _)| *known == key) {
        Some((_, wanted)) if *wanted != value => {
            Err(format!("a kubelet that starts wants {key} at {wanted}"))
        }
        _ => Ok(()),
    }
}

/// No option, glob or path.
fn is_name(word: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);

    word.starts_with(|c: char| c.is_ascii_alphanumeric()) && word.chars().all(is_allowed)
}

fn module_name(word: &str) -> Result<String, String> {
    if !is_name(word) {
        return Err(format!("{word:?} is not a module's name"));
    }

    Ok(word.to_owned())
}

fn modules_load(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    for line in edit.removed() {
        rule.unless
            .push(Condition::ModuleLoaded(module_name(line)?));
    }

    for line in edit.added() {
        let module = module_name(line)?;
        rule.unless.push(Condition::NoModule(module.clone()));
        rule.steps.push(Step::LoadModule(module));
    }
    Ok(())
}

/// modprobe reads its files each time, so they are in effect for any module that is yet to load.
fn modprobe(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    let added = edit.added().map(|line| (line, true));
    let removed = edit.removed().map(|line| (line, false));

    for (line, is_added) in added.chain(removed) {
        let module = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["blacklist" | "install", module, ..] if !is_added => {
                return Err(format!("a boot might now load {module}"));
            }
            [
                "blacklist" | "install" | "options" | "remove" | "softdep",
                module,
                ..,
            ] => module,
            _ => return Err(format!("a boot might load other modules for {line:?}")),
        };

        rule.unless
            .push(Condition::ModuleLoaded(module_name(module)?));
    }
    Ok(())
}

fn udev(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    if edit.removed().next().is_some() {
        return Err("devices would keep what the old rule gave them".to_owned());
    }

    // An old line may jump over a new one, or hand it a value.
    let mut subsystems = BTreeSet::new();
    for line in &edit.new {
        let subsystem = udev_subsystem(line)
            .ok_or_else(|| format!("only a boot is sure to apply the rule {line:?}"))?;
        subsystems.insert(format!("--subsystem-match={subsystem}"));
    }

    if edit.added().next().is_some() {
        let mut trigger = argv(&["udevadm", "trigger", "--action=change", "--settle"]);
        trigger.extend(subsystems);

        let reload = argv(&["udevadm", "control", "--reload"]);
        rule.steps.extend([reload, trigger].map(Step::RunForGood));
    }
    Ok(())
}

/// `None` unless a `change` event does for the rule what a boot's `add` event would.
fn udev_subsystem(line: &str) -> Option<&str> {
    let mut subsystem = None;

    for part in line.split(',').map(str::trim) {
        let value = part.split('"').nth(1)?;
        let key = part.split(['=', '!', '+', ':']).next()?.trim();
        let is_equality = part.contains("==");

        let is_on = |action| value.split('|').any(|word| word == action) == is_equality;
        match key {
            "SUBSYSTEM" if is_equality => subsystem = Some(value),
            "ACTION" if !(is_on("add") && is_on("change")) => return None,
            _ if UDEV_BOOT_WORDS.iter().any(|word| key.contains(word)) => return None,
            _ => {}
        }
    }

    subsystem.filter(|name| is_name(name) && *name != "net")
}

fn tmpfiles(edit: &Edit, rule: &mut Rule) -> Result<(), String> {
    if let Some(line) = edit.removed().next() {
        return Err(format!("what {line:?} did would stay"));
    }

    // With no file named, a line that an earlier file overrides is passed over, as at boot.
    let mut create = argv(&["systemd-tmpfiles", "--create"]);
    for line in edit.added() {
        let path =
            tmpfiles_path(line).ok_or_else(|| format!("{line:?} is safely run only at boot"))?;
        create.push(format!("--prefix={path}"));
    }

    if edit.added().next().is_some() {
        rule.steps.push(Step::RunForGood(create));
    }
    Ok(())
}

/// `None` unless the line can be run at any time, and systemd takes its path as it is spelt.
fn tmpfiles_path(line: &str) -> Option<&str> {
    let mut words = line.split_whitespace();
    let kind = words.next()?.trim_end_matches('-');
    let path = words.next()?;

    let is_repeatable = ["d", "f", "L", "L+", "w", "z"].contains(&kind);
    let is_sysctl = paths::within(path, "/proc/sys");
    let is_rewritten = path.contains(['%', '\\', '"', '\'']) || paths::within(path, "/var/run");

    (is_repeatable && path.starts_with('/') && !is_sysctl && !is_rewritten).then_some(path)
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
