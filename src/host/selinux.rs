//! SELinux labels. Every path gets the label that the host's policy gives it, and no other.
//!
//! A label is looked up before a file is renamed into place, so none is ever seen with another.

use anyhow::Result;

use super::Host;

/// Far fewer than fit in one command line.
const PATHS_AT_ONCE: usize = 200;

impl Host {
    pub fn has_selinux(&self) -> bool {
        self.root.join("/sys/fs/selinux/enforce").exists()
    }

    /// `kind` is `file`, `dir` or `link`.
    pub(super) fn label(&self, path: &str, kind: &str) -> Result<Option<String>> {
        if !self.has_selinux() {
            return Ok(None);
        }

        let output = self.run("matchpathcon", &["-n", "-m", kind, path])?;

        // It prints `<<none>>` for a path that the policy leaves alone.
        if !output.contains(':') {
            return Ok(None);
        }
        Ok(Some(output.trim().to_owned()))
    }

    /// For files that were written under the last image's policy. Paths that do not exist are
    /// skipped.
    pub fn relabel(&self, paths: &[&str]) -> Result<()> {
        if !self.has_selinux() {
            return Ok(());
        }

        for batch in paths.chunks(PATHS_AT_ONCE) {
            self.run("restorecon", &[&["-i", "--"], batch].concat())?;
        }

        Ok(())
    }
}
