//! The limits on how much a pool's configs may hold.
//!
//! One controller serves every pool, so a small config must not be able to fill its memory.
//! `docs/configs.md` lists the limits.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::paths;

const MIB: usize = 1 << 20;
/// One file, after decompression.
pub const MAX_FILE_BYTES: usize = 64 * MIB;
/// All files of all configs, after decompression.
const MAX_TOTAL_BYTES: usize = 256 * MIB;
pub const MAX_PATHS: usize = 100_000;
/// The text of all paths together. A layer spells out each parent directory in full, so one path
/// of 4 kB can come to 4 MB.
const MAX_TOTAL_PATH_BYTES: usize = 32 * MIB;

const SHIP_ELSEWHERE: &str = "ship large files in the base image or the Dockerfile";

/// Counts the bytes of files' contents.
#[derive(Debug, Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    /// Counts the contents of one file.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        // A file that is too large counts as well, so that many such end the reading.
        let total = self.spend_on_total(bytes);
        ensure!(
            bytes <= MAX_FILE_BYTES,
            "the contents exceed the limit of {} MiB; {SHIP_ELSEWHERE}",
            MAX_FILE_BYTES / MIB
        );

        total
    }

    /// Whether spending has failed for the total.
    pub fn is_exceeded(&self) -> bool {
        self.spent > MAX_TOTAL_BYTES
    }

    /// Counts contents to which the limit for one file does not apply.
    pub fn spend_on_total(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes;
        ensure!(
            self.spent <= MAX_TOTAL_BYTES,
            "all files together exceed the limit of {} MiB; {SHIP_ELSEWHERE}",
            MAX_TOTAL_BYTES / MIB
        );

        Ok(())
    }

    /// Counts a hard link, which a layer holds as a copy of its target.
    pub fn spend_on_hard_link(&mut self, target_bytes: usize) -> Result<()> {
        self.spent += target_bytes;
        ensure!(
            self.spent <= MAX_TOTAL_BYTES,
            "a hard link becomes a copy, and with this one all files together exceed \
             the limit of {} MiB; drop `hard`, or {SHIP_ELSEWHERE}",
            MAX_TOTAL_BYTES / MIB
        );

        Ok(())
    }
}

/// Counts paths, with the directories above them, which a layer must hold too.
#[derive(Default)]
pub struct PathBudget {
    counted: BTreeSet<String>,
    bytes: usize,
}

impl PathBudget {
    /// Each path and directory counts once, however often it is given.
    pub fn spend(&mut self, path: &str) -> Result<()> {
        self.count(path)?;

        for directory in paths::ancestors(path) {
            // Such as /etc, which every base has.
            let is_top_level = paths::parent(directory).is_empty();
            if is_top_level || self.counted.contains(directory) {
                break;
            }
            self.count(directory)?;
        }

        Ok(())
    }

    fn count(&mut self, path: &str) -> Result<()> {
        let is_new = self.counted.insert(path.to_owned());
        if is_new {
            self.bytes += path.len();
        }

        ensure!(
            self.counted.len() <= MAX_PATHS,
            "all paths and the directories above them exceed the limit of {MAX_PATHS}; \
             use fewer directories, or ship large trees in the base image or the Dockerfile"
        );
        ensure!(
            self.bytes <= MAX_TOTAL_PATH_BYTES,
            "the names of all paths and the directories above them exceed the limit of {} MiB; \
             use shorter paths, with fewer levels",
            MAX_TOTAL_PATH_BYTES / MIB
        );

        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_directory_counts_once_towards_the_limit_on_paths() {
        let mut budget = PathBudget::default();

        // Two paths each, since /etc is free.
        for index in 0..MAX_PATHS / 2 {
            budget.spend(&format!("/etc/{index}/a")).unwrap();
        }
        budget.spend("/etc/0").unwrap();

        let error = budget.spend("/etc/0/b").unwrap_err().to_string();
        assert!(error.contains("limit of 100000"), "{error}");
    }
}
