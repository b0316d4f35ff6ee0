//! What only a node can tell: the conditions under which a live change would not leave it as a
//! reboot does.
//!
//! A verdict carries its conditions. `laminate plan` prints them, and the daemon has [`settle`] weigh
//! them against the [`Facts`] of its host.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;

use super::Verdict;
use super::formats::tmpfiles;
use super::step::{Argv, argv};
use crate::api::describe;

/// That these want a unit, or follow it, says only that it starts at boot.
pub const BOOT_TARGETS: [&str; 4] = [
    "default.target",
    "graphical.target",
    "multi-user.target",
    "timers.target",
];

/// The properties of a unit that name those which depend on it.
const DEPENDENTS: [&str; 5] = ["Before", "WantedBy", "RequiredBy", "BoundBy", "ConsistsOf"];
const ACTIVE_STATE: &str = "ActiveState";
const STARTED_AT: &str = "InactiveExitTimestampMonotonic";

/// What can be asked of a node. Asking changes nothing.
pub trait Facts {
    fn has_path(&self, path: &str) -> Result<bool>;
    /// By its name or its path.
    fn can_run(&self, program: &str) -> bool;
    /// What a program prints, if it succeeds.
    fn output(&self, argv: &[String]) -> Result<String>;
    /// A unit's properties, as `systemctl show` names them.
    fn unit(&self, name: &str, properties: &[&str]) -> Result<BTreeMap<String, String>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    NoProgram(String),
    /// The base has this file, which one of its name in `/etc` hides.
    Hides(String),
    /// A program reads this file, if it is there, in place of the one that changes.
    ReadsInstead(String),
    /// None of these units is running.
    NotRunning(Vec<String>),
    Running(String),
    HasRun(String),
    /// Another unit needs this one or is ordered after it, apart from the one that it triggers.
    Awaited {
        unit: String,
        triggers: Option<String>,
    },
    ModuleLoaded(String),
    NoModule(String),
    NoSysctl(String),
    AuditLocked,
    /// A line of `tmpfiles.d` at or beneath this path is safely run only at boot.
    BootTmpfiles(String),
}

/// The change to `path` needs a reboot on a node where `condition` holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Unless {
    pub path: String,
    pub condition: Condition,
}

/// The verdict for one node. What cannot be told counts against the live change.
pub fn settle(mut verdict: Verdict, facts: &dyn Facts) -> Verdict {
    for Unless { path, condition } in std::mem::take(&mut verdict.unless) {
        match condition.holds(facts) {
            Ok(false) => {}
            Ok(true) => return Verdict::reboot(format!("{path} changes, and {condition}")),
            Err(error) => {
                return Verdict::reboot(format!(
                    "{path} changes, and it is not known whether {condition}: {}",
                    describe(&error)
                ));
            }
        }
    }

    verdict
}

pub fn is_running(facts: &dyn Facts, unit: &str) -> Result<bool> {
    let shown = facts.unit(unit, &[ACTIVE_STATE])?;
    let state = shown.get(ACTIVE_STATE).map(String::as_str);

    Ok(!matches!(state, Some("inactive" | "failed")))
}

pub fn read_sysctl(key: &str) -> Argv {
    argv(&["sysctl", "--values", key])
}

/// Prints a line for each module that loading this one would insert.
pub fn rehearse_loading(module: &str) -> Argv {
    argv(&[
        "modprobe",
        "--dry-run",
        "--verbose",
        "--use-blacklist",
        "--",
        module,
    ])
}

impl Condition {
    fn holds(&self, facts: &dyn Facts) -> Result<bool> {
        match self {
            Self::NoProgram(program) => Ok(!facts.can_run(program)),
            Self::Hides(path) | Self::ReadsInstead(path) => facts.has_path(path),
            Self::NotRunning(units) => {
                for unit in units {
                    if is_running(facts, unit)? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
            Self::Running(unit) => is_running(facts, unit),
            Self::HasRun(unit) => {
                let shown = facts.unit(unit, &[STARTED_AT])?;
                let has_started = shown.get(STARTED_AT).is_some_and(|time| time != "0");
                Ok(has_started || is_running(facts, unit)?)
            }
            Self::Awaited { unit, triggers } => is_awaited(facts, unit, triggers.as_deref()),
            Self::ModuleLoaded(module) => is_loaded(facts, module),
            Self::NoModule(module) => Ok(facts.output(&rehearse_loading(module)).is_err()),
            Self::NoSysctl(key) => Ok(facts.output(&read_sysctl(key)).is_err()),
            Self::AuditLocked => {
                let status = facts.output(&argv(&["auditctl", "-s"]))?;
                let is_open = |line| matches!(line, "enabled 0" | "enabled 1");
                Ok(!status.lines().any(is_open))
            }
            Self::BootTmpfiles(path) => {
                let config = facts.output(&argv(&["systemd-tmpfiles", "--cat-config"]))?;
                Ok(tmpfiles::has_boot_line(&config, path))
            }
        }
    }
}

fn is_awaited(facts: &dyn Facts, unit: &str, triggers: Option<&str>) -> Result<bool> {
    let shown = facts.unit(unit, &DEPENDENTS)?;
    let lists = DEPENDENTS.iter().filter_map(|name| shown.get(*name));

    let is_ordinary = |other: &str| {
        BOOT_TARGETS.contains(&other) || other == "shutdown.target" || Some(other) == triggers
    };
    Ok(!lists
        .flat_map(|list| list.split_whitespace())
        .all(is_ordinary))
}

/// Under its own name, or as what an alias stands for.
fn is_loaded(facts: &dyn Facts, module: &str) -> Result<bool> {
    // modprobe fails for a name that it does not know.
    let resolve = argv(&["modprobe", "--resolve-alias", "--", module]);
    let resolved = facts.output(&resolve).unwrap_or_default();

    for name in resolved.lines().chain([module]) {
        let name = name.replace('-', "_");
        if facts.has_path(&format!("/sys/module/{name}/initstate"))? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Reads on from "unless".
impl fmt::Display for Condition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoProgram(program) => write!(f, "the node lacks {program}"),
            Self::Hides(path) => write!(f, "the base has its own {path}"),
            Self::ReadsInstead(path) => write!(f, "the node reads {path} instead"),
            Self::NotRunning(units) => write!(f, "the node does not run {}", units.join(" or ")),
            Self::Running(unit) => write!(f, "{unit} is running"),
            Self::HasRun(unit) => write!(f, "{unit} has run since the boot"),
            Self::Awaited { unit, .. } => write!(f, "another unit waits for {unit}"),
            Self::ModuleLoaded(module) => write!(f, "the module {module} is loaded"),
            Self::NoModule(module) => write!(f, "the kernel lacks the module {module}"),
            Self::NoSysctl(key) => write!(f, "the running kernel lacks {key}"),
            Self::AuditLocked => f.write_str("the audit rules are locked"),
            Self::BootTmpfiles(path) => {
                write!(
                    f,
                    "another tmpfiles line within {path} is safely run only at boot"
                )
            }
        }
    }
}
