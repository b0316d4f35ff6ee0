//! What must still hold after each step of the upgrade.

use anyhow::{Context, Result, bail, ensure};

use super::{BUILT_FILE, Before, COLD_FILE, Contents, LATE_NODE, PINNED, SECRET_FILE, Upgrade};
use crate::node::Machine;

impl Upgrade {
    pub(super) fn check_nothing_new(&self, before: &Before) -> Result<()> {
        self.check_history_is_whole(before, 0)?;
        self.check_no_new_build(before)
    }

    /// Each entry still says all that the release said of it, and only `added` have been added.
    pub(super) fn check_history_is_whole(&self, before: &Before, added: usize) -> Result<()> {
        let history = self.lab.history()?;
        let expected = before.history.len() + added;
        ensure!(history.len() == expected, "the history is {history:#?}");

        for (old, new) in before.history.iter().zip(&history[added..]) {
            let mut old = old.as_object().context("an entry is no object")?.clone();
            if added > 0 {
                old.remove("current");
            }
            if old["outcome"] == "RollingOut" {
                for progress in ["outcome", "finishedAt", "message"] {
                    old.remove(progress);
                }
            }

            for (field, value) in &old {
                let is_same = new.get(field) == Some(value);
                ensure!(is_same, "{field} was {value}, and the entry is now {new:#}");
            }
        }
        Ok(())
    }

    pub(super) fn check_no_new_build(&self, before: &Before) -> Result<()> {
        let builds = self.builds()?;

        ensure!(builds == before.builds, "the Builds are now {builds:?}");
        Ok(())
    }

    pub(super) fn check_finished_rollout(&self) -> Result<()> {
        let newest = &self.lab.history()?[0];
        ensure!(newest["outcome"] == "Succeeded", "{newest:#}");
        self.all_have(PINNED)?;

        for node in self.lab.nodes() {
            // Its first boot, and one for each of revisions 1, 2, 4 and 5 that it was there for.
            let expected = if node.name == LATE_NODE { 2 } else { 5 };
            let boots = node.boots();
            ensure!(boots == expected, "{} has booted {boots} times", node.name);
        }
        Ok(())
    }

    /// Waits for the pool, which must come to rest on the very image of this old revision.
    pub(super) fn check_return(
        &self,
        before: &Before,
        revision: u64,
        contents: Contents,
    ) -> Result<()> {
        self.lab.settle("worker")?;

        let mut old_entries = before.history.iter();
        let old = old_entries.find(|entry| entry["revision"] == revision);
        let old = old.context("there was no such revision")?;

        let newest = &self.lab.history()?[0];
        ensure!(
            newest["image"] == old["image"],
            "{newest:#}\nis not {old:#}"
        );
        self.all_have(contents)
    }

    pub(super) fn all_have(&self, contents: Contents) -> Result<()> {
        for node in self.lab.nodes() {
            check_files(&node, contents)?;
        }
        Ok(())
    }
}

pub(super) fn check_files(node: &Machine, contents: Contents) -> Result<()> {
    let files = [
        (SECRET_FILE, contents.secret),
        (COLD_FILE, contents.cold),
        (BUILT_FILE, "built\n"),
    ];

    for (path, wanted) in files {
        let found = node.text(path);
        if found.as_deref() != Some(wanted) {
            bail!("{path} on {} is {found:?}, not {wanted:?}", node.name);
        }
    }
    Ok(())
}
