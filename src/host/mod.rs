//! The one narrow door to a node: its files beneath a root, and its programs.

pub mod backend;
mod boot_counter;
pub mod command;
pub mod files;
pub mod pull_auth;
pub mod root;
mod shadow;
mod systemd;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use self::root::Root;
use crate::config::kernel_arguments;

/// All of laminate's state on a host. `/var` is shared by every deployment.
pub const STATE: &str = "/var/lib/laminate";

pub struct Host {
    pub root: Root,
    /// Whether programs run in the mount namespace of process 1, as they must from a pod.
    enter: bool,
}

impl Host {
    pub fn open(root: &Path, enter: bool) -> Result<Self> {
        Ok(Self { root: Root::open(root)?, enter })
    }

    pub fn boot_id(&self) -> Result<String> {
        Ok(self.root.text("/proc/sys/kernel/random/boot_id")?.context("the host has no boot ID")?.trim().to_owned())
    }

    pub fn command_line(&self) -> Result<Vec<String>> {
        Ok(kernel_arguments::split(&self.root.text("/proc/cmdline")?.context("the host has no /proc/cmdline")?))
    }

    pub fn is_fips(&self) -> Result<bool> {
        Ok(self.root.text("/proc/sys/crypto/fips_enabled")?.is_some_and(|text| text.trim() == "1"))
    }

    /// A path of the host, as the host's programs see it.
    pub fn seen(&self, path: &str) -> PathBuf {
        if self.enter { path.into() } else { self.root.join(path) }
    }

    /// The SELinux label that the host's policy gives a path, if it has a policy.
    fn label(&self, path: &str, kind: &str) -> Result<Option<String>> {
        if !self.root.join("/sys/fs/selinux/enforce").exists() {
            return Ok(None);
        }
        // systemd may not run what has the default label of /var/lib.
        let like = if path.starts_with(&format!("{STATE}/bin/")) { "/usr/bin/laminate" } else { path };
        let label = self.run("matchpathcon", &["-n", "-m", kind, like])?;
        Ok(Some(label.trim().to_owned()).filter(|label| label.contains(':')))
    }
}
