//! What a live change does besides writing files.
//!
//! Rules name steps, the journal stores them, and `host::systemd` takes them. Earlier releases know
//! only some kinds, so `procedure` keeps the others where those releases do not look.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::api::some_of;

/// It reads every `sysctl.d`, and so gives a key the value that a boot would.
pub const SYSTEMD_SYSCTL: &str = "/usr/lib/systemd/systemd-sysctl";

/// A program and its arguments.
pub type Argv = Vec<String>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Step {
    DaemonReload,
    Reload(String),
    Restart(String),
    /// The defaults name crio and other units that not every host has.
    ReloadIfPresent(String),
    RestartIfPresent(String),
    /// For a unit whose file the change removes or masks, unless the base has another.
    StopIfGone(String),
    /// After an undo, such a unit is back and stopped.
    ReloadOrStartIfPresent(String),

    // Earlier releases know none from here on.
    Start(String),
    /// Taken before the files are written, while what the unit runs to stop is still there.
    Stop(String),
    RestartIfRunning(String),
    /// Has a program judge its settings. A host that lacks the program skips it.
    Validate(Argv),
    /// Running it again on the old files undoes it.
    Run(Argv),
    /// Only a boot undoes it.
    RunForGood(Argv),
    /// The keys are spelt with slashes.
    SetSysctls(Vec<String>),
    /// Also sets the sysctls that the module brings, as a boot does.
    LoadModule(String),
}

pub fn argv(words: &[&str]) -> Argv {
    words.iter().map(|word| (*word).to_owned()).collect()
}

/// Stops go first, and nothing is reloaded before all is validated. The rest follows a boot:
/// modules, sysctls, devices and files, and then the services that rely on them.
pub fn in_order(mut steps: Vec<Step>) -> Vec<Step> {
    if steps.iter().all(Step::is_in_every_release) {
        return steps;
    }

    steps.sort_by_key(|step| match step {
        Step::Stop(_) => 0,
        Step::Validate(_) => 1,
        Step::StopIfGone(_) => 2,
        Step::DaemonReload => 3,
        Step::LoadModule(_) => 4,
        Step::SetSysctls(_) => 5,
        Step::RunForGood(_) => 6,
        _ => 7,
    });
    steps
}

impl Step {
    pub fn is_restart(&self) -> bool {
        matches!(self, Self::Restart(_) | Self::RestartIfPresent(_))
    }

    pub fn is_before_files(&self) -> bool {
        matches!(self, Self::Stop(_))
    }

    pub fn is_in_every_release(&self) -> bool {
        matches!(
            self,
            Self::DaemonReload
                | Self::Reload(_)
                | Self::Restart(_)
                | Self::ReloadIfPresent(_)
                | Self::RestartIfPresent(_)
                | Self::StopIfGone(_)
                | Self::ReloadOrStartIfPresent(_)
        )
    }

    /// How the check remembers a step that touched a unit. Every release reads that.
    pub fn as_taken(&self) -> Self {
        match self {
            Self::Start(unit) | Self::RestartIfRunning(unit) => Self::Restart(unit.clone()),
            other => other.clone(),
        }
    }

    /// This step, with `to` in place of the unit `from`.
    pub fn renamed(mut self, from: &str, to: &str) -> Self {
        if let Self::Reload(unit)
        | Self::ReloadIfPresent(unit)
        | Self::Restart(unit)
        | Self::RestartIfPresent(unit)
        | Self::RestartIfRunning(unit)
        | Self::ReloadOrStartIfPresent(unit)
        | Self::Start(unit)
        | Self::Stop(unit)
        | Self::StopIfGone(unit) = &mut self
            && unit == from
        {
            to.clone_into(unit);
        }

        self
    }

    /// This step, for a unit that may be gone by then.
    pub fn if_present(self) -> Self {
        match self {
            Self::Reload(unit) => Self::ReloadOrStartIfPresent(unit),
            Self::Restart(unit) | Self::Start(unit) => Self::RestartIfPresent(unit),
            other => other,
        }
    }

    pub fn unit(&self) -> Option<&str> {
        match self {
            Self::Reload(unit)
            | Self::ReloadIfPresent(unit)
            | Self::Restart(unit)
            | Self::RestartIfPresent(unit)
            | Self::RestartIfRunning(unit)
            | Self::ReloadOrStartIfPresent(unit)
            | Self::Start(unit)
            | Self::Stop(unit)
            | Self::StopIfGone(unit) => Some(unit),
            Self::DaemonReload
            | Self::Validate(_)
            | Self::Run(_)
            | Self::RunForGood(_)
            | Self::SetSysctls(_)
            | Self::LoadModule(_) => None,
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DaemonReload => f.write_str("daemon-reload"),
            Self::Reload(unit) | Self::ReloadIfPresent(unit) => write!(f, "reload {unit}"),
            Self::Restart(unit) | Self::RestartIfPresent(unit) => write!(f, "restart {unit}"),
            Self::RestartIfRunning(unit) => write!(f, "restart {unit} if it runs"),
            Self::ReloadOrStartIfPresent(unit) => write!(f, "reload or start {unit}"),
            Self::StopIfGone(unit) => write!(f, "stop {unit} if it is gone"),
            Self::Start(unit) => write!(f, "start {unit}"),
            Self::Stop(unit) => write!(f, "stop {unit}"),
            Self::Validate(argv) => write!(f, "validate with {}", argv.join(" ")),
            Self::Run(argv) | Self::RunForGood(argv) => write!(f, "run {}", argv.join(" ")),
            Self::SetSysctls(keys) => write!(f, "set {}", some_of(keys, 5)),
            Self::LoadModule(module) => write!(f, "load the module {module}"),
        }
    }
}
