//! Asking and telling the host's systemd.
//!
//! `plan::disruption` chooses the steps that are taken here, and `plan::health` judges the unit
//! states that are read here.

use anyhow::{Result, ensure};

use super::Host;
use crate::config::paths::MASK_TARGET;
use crate::image::units;
use crate::plan::disruption::{Facts, Step, is_running};
use crate::plan::health::{UnitState, Units};

/// Enough to reach past a Go program's stack trace or usage text.
const LOG_LINES: &str = "--lines=300";
/// A read can come back empty while the unit is restarting and writing to the journal.
const LOG_READS: usize = 3;

impl Host {
    pub fn unit_states(&self, units: &[&str]) -> Result<Units> {
        if units.is_empty() {
            return Ok(Units::new());
        }

        let properties = "--property=LoadState,ActiveState,InvocationID,NRestarts";
        let shown = self.run("systemctl", &[&["show", properties, "--"], units].concat())?;

        let states: Vec<UnitState> = shown.trim().split("\n\n").map(parse_state).collect();
        ensure!(
            states.len() == units.len(),
            "`systemctl show` did not answer for each of {}",
            units.join(", ")
        );

        let names = units.iter().map(|unit| (*unit).to_owned());
        Ok(names.zip(states).collect())
    }

    pub fn unit_state(&self, unit: &str) -> Result<UnitState> {
        Ok(self.unit_states(&[unit])?.remove(unit).unwrap_or_default())
    }

    /// Says whether it started or reloaded a unit.
    pub fn take_step(&self, step: &Step) -> Result<bool> {
        match step {
            Step::DaemonReload => self.systemctl(&["daemon-reload"])?,
            Step::ReloadIfPresent(unit) if self.unit_state(unit)?.active != "active" => {
                return Ok(false);
            }
            Step::RestartIfPresent(unit) | Step::ReloadOrStartIfPresent(unit)
                if self.unit_state(unit)?.load != "loaded" =>
            {
                return Ok(false);
            }
            Step::StopIfGone(unit) => return self.stop_if_gone(unit).map(|()| false),
            Step::ReloadOrStartIfPresent(unit) => {
                self.systemctl(&["reload-or-restart", "--", unit])?
            }
            Step::Reload(unit) | Step::ReloadIfPresent(unit) => {
                self.systemctl(&["reload", "--", unit])?
            }
            Step::RestartIfRunning(unit) if !is_running(self, unit)? => return Ok(false),
            Step::Restart(unit) | Step::RestartIfPresent(unit) | Step::RestartIfRunning(unit) => {
                self.systemctl(&["restart", "--", unit])?
            }
            Step::Start(unit) => self.systemctl(&["start", "--", unit])?,
            Step::Stop(unit) => return self.stop(unit).map(|()| false),

            Step::Validate(argv) if !argv.first().is_some_and(|name| self.can_run(name)) => {}
            Step::Validate(argv) | Step::Run(argv) | Step::RunForGood(argv) => {
                self.run_as_host(argv)?;
            }
            Step::SetSysctls(keys) => self.set_sysctls(keys)?,
            Step::LoadModule(module) => self.load_module(module)?,
        }

        Ok(step.unit().is_some())
    }

    /// systemd refuses to start a unit that has just been started too often.
    pub fn forget_starts(&self, unit: &str) {
        // It fails for a unit that is not loaded, which has no starts to forget.
        let _ = self.systemctl(&["reset-failed", "--", unit]);
    }

    /// A unit that has failed would be listed as such until the next boot.
    fn stop(&self, unit: &str) -> Result<()> {
        if is_running(self, unit)? {
            self.systemctl(&["stop", "--", unit])?;
        }
        if self.unit_state(unit)?.active == "failed" {
            self.systemctl(&["reset-failed", "--", unit])?;
        }

        Ok(())
    }

    /// By its files, since systemd has not been reloaded yet.
    fn stop_if_gone(&self, unit: &str) -> Result<()> {
        for path in units::candidates(unit) {
            let file = self.root.resolve(&path)?;
            if file == MASK_TARGET {
                break;
            }
            if self.root.find(&file)?.is_some() {
                return Ok(());
            }
        }

        // systemd refuses to stop a unit that it does not know.
        match self.unit_state(unit)?.active.as_str() {
            "inactive" | "failed" => Ok(()),
            _ => self.systemctl(&["stop", "--", unit]),
        }
    }

    /// What the unit's own processes last complained of, if the journal can be read.
    pub fn last_error(&self, unit: &str) -> Option<String> {
        let args = [
            "--boot",
            "--output=cat",
            LOG_LINES,
            &format!("_SYSTEMD_UNIT={unit}"),
        ];

        for _ in 0..LOG_READS {
            match self.run("journalctl", &args) {
                Ok(log) => {
                    if let Some(line) = last_error(&log) {
                        return Some(line.to_owned());
                    }
                }
                Err(error) => tracing::warn!("{error:#}"),
            }
        }

        None
    }

    /// Whether the boot has got past the point where the guard runs.
    pub fn is_up(&self) -> bool {
        self.unit_state("sysinit.target")
            .is_ok_and(|state| state.active == "active")
    }

    pub fn systemctl(&self, args: &[&str]) -> Result<()> {
        self.run("systemctl", args).map(drop)
    }

    /// Returns at once; the process is ended by the shutdown.
    pub fn reboot(&self) -> Result<()> {
        tracing::info!("rebooting");
        self.systemctl(&["reboot"])
    }

    /// What ostree said when it could not finish a deployment at the last shutdown.
    pub fn finalisation_failure(&self) -> Option<String> {
        let text = match self.root.text("/boot/ostree/finalize-failure.stamp") {
            Ok(Some(stamp)) => stamp,
            _ => self.logged_finalisation_failure()?,
        };

        Some(text.trim().to_owned())
    }

    /// ostree-boot-complete.service moves the text from the stamp file to its log.
    fn logged_finalisation_failure(&self) -> Option<String> {
        let unit = "ostree-boot-complete.service";
        let state = self.unit_state(unit).ok()?;
        if state.active != "failed" {
            return None;
        }

        let log = self
            .run("journalctl", &["--boot", "--output=cat", "--unit", unit])
            .unwrap_or_default();
        match log.lines().find(|line| line.starts_with("error")) {
            Some(line) => Some(line.to_owned()),
            None => Some(format!("{unit} failed")),
        }
    }
}

fn parse_state(shown: &str) -> UnitState {
    let value = |key: &str| {
        shown
            .lines()
            .find_map(|line| line.strip_prefix(key))
            .unwrap_or("unknown")
            .to_owned()
    };

    UnitState {
        load: value("LoadState="),
        active: value("ActiveState="),
        invocation: value("InvocationID="),
        restarts: value("NRestarts=").parse().unwrap_or(0),
    }
}

/// The last line that reads like an error, or else the last. Usage text and stack traces are
/// indented.
fn last_error(log: &str) -> Option<&str> {
    let mut lines = log
        .lines()
        .rev()
        .filter(|line| line.starts_with(|c: char| !c.is_whitespace()));
    let is_error = |line: &&str| {
        ["error", "fail", "fatal", "panic"]
            .iter()
            .any(|word| line.to_lowercase().contains(word))
    };

    lines.clone().find(is_error).or_else(|| lines.next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_is_found_behind_what_a_program_prints_on_its_way_out() {
        let log = "I1226 starting\n\
                   E1226 \"command failed\" err=\"unknown flag\"\n\
                   Usage:\n  --fail-swap-on\n";

        assert_eq!(
            last_error(log),
            Some("E1226 \"command failed\" err=\"unknown flag\"")
        );
        assert_eq!(last_error("one\ntwo\n"), Some("two"));
        assert_eq!(last_error(""), None);
    }
}
