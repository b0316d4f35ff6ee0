//! All access to a node's machine: its files beneath a root, and its programs.
//!
//! The daemon decides, and [`Host`] acts. `root` reaches files and `command` runs programs; the
//! other modules build on those two, and each adds the methods for one subject to `Host`.

pub mod backend;
pub mod boot_fallback;
mod capture;
pub mod command;
pub mod config_layers;
mod facts;
pub mod files;
mod kernel;
mod pull_auth;
mod pull_policy;
mod pull_settings;
pub mod root;
mod selinux;
mod shadow;
mod store;
mod systemd;
pub mod tree;
mod trust;
mod unpack;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use self::pull_settings::environment_file;
use self::root::Root;
use crate::config::{kernel_arguments, paths};

/// All of laminate's state on a host. `/var` is shared by every deployment.
pub const STATE: &str = "/var/lib/laminate";

pub struct Host {
    pub root: Root,
    /// Whether programs run in the mount namespace of process 1, as they must from a pod.
    enter: bool,
}

impl Host {
    pub fn open(root: &Path, enter: bool) -> Result<Self> {
        Ok(Self {
            root: Root::open(root)?,
            enter,
        })
    }

    /// For work on another thread.
    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            root: self.root.try_clone()?,
            enter: self.enter,
        })
    }

    pub fn boot_id(&self) -> Result<String> {
        let text = self.root.text("/proc/sys/kernel/random/boot_id")?;
        let text = text.context("the host has no boot ID")?;

        Ok(text.trim().to_owned())
    }

    pub fn command_line(&self) -> Result<Vec<String>> {
        let text = self.root.text("/proc/cmdline")?;
        let text = text.context("the host has no /proc/cmdline")?;

        Ok(kernel_arguments::split(&text))
    }

    pub fn is_fips(&self) -> Result<bool> {
        let text = self.root.text("/proc/sys/crypto/fips_enabled")?;

        Ok(text.is_some_and(|text| text.trim() == "1"))
    }

    /// A path of the host, as the host's programs see it.
    pub fn path_for_commands(&self, path: &str) -> PathBuf {
        if self.enter {
            path.into()
        } else {
            self.root.join(path)
        }
    }

    /// [`Self::path_for_commands`], as text.
    fn path_argument(&self, path: &str) -> String {
        self.path_for_commands(path).display().to_string()
    }

    /// Removes a path of laminate's own in `/etc`, and the directories that were made only for it.
    pub fn remove_own(&self, path: &str) -> Result<()> {
        self.root.remove(path)?;

        for directory in paths::ancestors(path).filter(|directory| directory.starts_with("/etc/")) {
            if self.root.find(&format!("/usr{directory}"))?.is_none() {
                self.root.remove(directory)?;
            }
        }

        Ok(())
    }

    /// A host in an empty directory, which lasts as long as the first of the pair.
    #[cfg(test)]
    pub fn temporary(files: &[(&str, &str)]) -> (tempfile::TempDir, Self) {
        let directory = tempfile::tempdir().unwrap();
        let host = Self::open(directory.path(), false).unwrap();
        for (path, text) in files {
            host.write(path, text.as_bytes(), root::Meta::root(0o644))
                .unwrap();
        }

        (directory, host)
    }
}
