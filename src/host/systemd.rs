//! Asking and telling the host's systemd.

use anyhow::Result;

use super::Host;
use crate::plan::disruption::Step;

pub struct UnitState {
    /// `loaded`, `masked` or `not-found`, among others.
    pub load: String,
    /// `active`, `inactive` or `failed`, among others.
    pub active: String,
    /// Another for each start of the unit.
    pub invocation: String,
}

impl Host {
    pub fn unit_state(&self, unit: &str) -> Result<UnitState> {
        let shown = self.run("systemctl", &["show", "--property=LoadState,ActiveState,InvocationID", "--", unit])?;
        let value = |key: &str| shown.lines().find_map(|line| line.strip_prefix(key)).unwrap_or("unknown").to_owned();
        Ok(UnitState { load: value("LoadState="), active: value("ActiveState="), invocation: value("InvocationID=") })
    }

    pub fn take_step(&self, step: &Step) -> Result<()> {
        match step {
            Step::DaemonReload => self.systemctl(&["daemon-reload"]),
            Step::ReloadIfPresent(unit) if self.unit_state(unit)?.active != "active" => Ok(()),
            Step::RestartIfPresent(unit) if self.unit_state(unit)?.load != "loaded" => Ok(()),
            Step::Reload(unit) | Step::ReloadIfPresent(unit) => self.systemctl(&["reload", "--", unit]),
            Step::Restart(unit) | Step::RestartIfPresent(unit) => self.systemctl(&["restart", "--", unit]),
        }
    }

    /// Whether the boot has got past the point where the guard runs.
    pub fn is_up(&self) -> bool {
        self.unit_state("sysinit.target").is_ok_and(|state| state.active == "active")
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
        let stamp = self.root.text("/boot/ostree/finalize-failure.stamp").ok().flatten();
        // ostree-boot-complete.service moves the text from that file to its log.
        let logged = || {
            let unit = "ostree-boot-complete.service";
            self.unit_state(unit).ok().filter(|state| state.active == "failed")?;
            let log = self.run("journalctl", &["--boot", "--output=cat", "--unit", unit]).unwrap_or_default();
            Some(
                log.lines()
                    .find(|line| line.starts_with("error"))
                    .unwrap_or("ostree-boot-complete.service failed")
                    .to_owned(),
            )
        };
        stamp.or_else(logged).map(|text| text.trim().to_owned())
    }
}
