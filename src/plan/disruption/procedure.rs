//! The steps of a live change, and how to take back those that have been begun.
//!
//! Running the steps again on the old files would not unset a sysctl or unload a module. So just
//! before each step, the daemon notes here what undoes it on this node. This is kept in the journal.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::conditions::{self, Facts, is_running};
use super::step::{self, Step, argv};
use crate::config::paths;

/// No host has this unit. See [`Procedure::for_earlier_releases`].
const UNKNOWN_STEPS: &str = "laminate-is-too-old-for-this-change.service";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Procedure {
    pub steps: Vec<Step>,
    /// One for each step that has been begun.
    undo: Vec<Undo>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Undo {
    Nothing,
    Take(Step),
    Reboot,
}

impl Procedure {
    /// `None` if every release knows these steps. Repeating them is then their undo.
    pub fn of(steps: &[Step]) -> Option<Self> {
        let is_plain = steps.iter().all(Step::is_in_every_release);

        (!is_plain).then(|| Self {
            steps: steps.to_vec(),
            undo: Vec::new(),
        })
    }

    /// What a release that ignores the procedure finds in its place. Going forward, it fails at
    /// the first step and undoes the change. Going back, it passes over that one.
    pub fn for_earlier_releases(&self) -> Vec<Step> {
        let known = self.steps.iter().filter(|step| step.is_in_every_release());

        let mut steps = vec![Step::Restart(UNKNOWN_STEPS.to_owned())];
        steps.extend(known.cloned());
        steps
    }

    /// Call it just before the step at `index`. When the steps are run again after a crash, what
    /// was seen first stands.
    pub fn note_undo(&mut self, index: usize, facts: &dyn Facts) -> Result<()> {
        if index == self.undo.len()
            && let Some(step) = self.steps.get(index)
        {
            self.undo.push(undo_of(step, facts)?);
        }

        Ok(())
    }

    /// Whether the last step that was begun loads a module. That step cannot be taken again: it
    /// knows the module's sysctls by their appearing.
    pub fn is_loading_module(&self) -> bool {
        let last_begun = self.steps.iter().take(self.undo.len()).next_back();

        matches!(last_begun, Some(Step::LoadModule(_)))
    }

    pub fn undo_steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        for undo in &self.undo {
            if let Undo::Take(step) = undo {
                steps.push(step.clone());
            }
        }

        // A key that two steps set must end with the value from before the first.
        let (mut sysctls, others) = split_off_runs_of("sysctl", steps);
        sysctls.reverse();

        // A module is in use until the services, and the modules after it, have let go.
        let (mut modules, others) = split_off_runs_of("rmmod", others);
        modules.reverse();

        step::in_order([sysctls, others, modules].concat())
    }

    /// Whether a step has been begun that no other takes back.
    pub fn needs_reboot_to_undo(&self) -> bool {
        self.undo.contains(&Undo::Reboot)
    }
}

fn split_off_runs_of(program: &str, steps: Vec<Step>) -> (Vec<Step>, Vec<Step>) {
    let is_run =
        |step: &Step| matches!(step, Step::Run(argv) if argv.starts_with(&step::argv(&[program])));

    steps.into_iter().partition(is_run)
}

fn undo_of(step: &Step, facts: &dyn Facts) -> Result<Undo> {
    Ok(match step {
        Step::Validate(_) => Undo::Nothing,
        Step::RunForGood(_) => Undo::Reboot,
        Step::SetSysctls(keys) => restoring(keys, facts),
        Step::LoadModule(module) => {
            unloading(&facts.output(&conditions::rehearse_loading(module))?)
        }

        Step::Start(unit) if !is_running(facts, unit)? => Undo::Take(Step::Stop(unit.clone())),
        Step::Stop(unit) | Step::StopIfGone(unit) if is_running(facts, unit)? => {
            Undo::Take(Step::Start(unit.clone()))
        }
        // The new settings may end it, so the undo does not ask whether it still runs.
        Step::RestartIfRunning(unit) if is_running(facts, unit)? => {
            Undo::Take(Step::RestartIfPresent(unit.clone()))
        }
        Step::ReloadIfPresent(unit) if is_running(facts, unit)? => {
            Undo::Take(Step::ReloadOrStartIfPresent(unit.clone()))
        }
        Step::Start(_)
        | Step::Stop(_)
        | Step::StopIfGone(_)
        | Step::RestartIfRunning(_)
        | Step::ReloadIfPresent(_) => Undo::Nothing,

        Step::DaemonReload
        | Step::Reload(_)
        | Step::Restart(_)
        | Step::RestartIfPresent(_)
        | Step::ReloadOrStartIfPresent(_)
        | Step::Run(_) => Undo::Take(step.clone().if_present()),
    })
}

/// A key that the kernel lacks is not set either.
fn restoring(keys: &[String], facts: &dyn Facts) -> Undo {
    let mut assignments = Vec::new();
    for key in keys {
        if let Ok(value) = facts.output(&conditions::read_sysctl(key)) {
            assignments.push(format!("{key}={}", value.trim_end_matches('\n')));
        }
    }

    if assignments.is_empty() {
        return Undo::Nothing;
    }
    Undo::Take(Step::Run(
        [argv(&["sysctl", "--write"]), assignments].concat(),
    ))
}

/// `rehearsal` has a line `insmod FILE OPTIONS` for each module that is not yet loaded, or
/// `install COMMAND` where `modprobe.d` gives one.
fn unloading(rehearsal: &str) -> Undo {
    let mut modules = Vec::new();

    for line in rehearsal.lines().rev() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["insmod", file, ..] => {
                let file = paths::file_name(file);
                let module = file.split_once(".ko").map_or(file, |(name, _)| name);
                if !modules.contains(&module) {
                    modules.push(module);
                }
            }
            [] | ["builtin", ..] => {}
            _ => return Undo::Reboot,
        }
    }

    if modules.is_empty() {
        return Undo::Nothing;
    }
    Undo::Take(Step::Run([argv(&["rmmod"]), argv(&modules)].concat()))
}
