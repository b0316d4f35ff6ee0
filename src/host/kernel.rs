//! Setting sysctls and loading modules on the running kernel, as a boot would have.

use std::collections::BTreeSet;

use anyhow::Result;

use super::Host;
use crate::plan::disruption::SYSTEMD_SYSCTL;
use crate::plan::disruption::formats::with_slashes;

impl Host {
    /// Gives these keys, spelt with slashes, the values that all of `sysctl.d` has for them.
    pub fn set_sysctls(&self, keys: &[String]) -> Result<()> {
        // With no prefix, it would set every key.
        if keys.is_empty() {
            return Ok(());
        }

        let mut argv = vec![SYSTEMD_SYSCTL.to_owned()];
        argv.extend(keys.iter().map(|key| format!("--prefix=/{key}")));
        self.run_as_host(&argv).map(drop)
    }

    /// A boot sets sysctls after it loads modules, which bring keys of their own.
    pub fn load_module(&self, module: &str) -> Result<()> {
        let before = self.sysctl_keys()?;
        self.run_as_host(&["modprobe", "--use-blacklist", "--", module])?;
        let after = self.sysctl_keys()?;

        let brought: Vec<String> = after.difference(&before).cloned().collect();
        self.set_sysctls(&brought)
    }

    fn sysctl_keys(&self) -> Result<BTreeSet<String>> {
        let names = self.run_as_host(&["sysctl", "--all", "--names"])?;

        Ok(names.lines().map(with_slashes).collect())
    }
}
