//! The limits on how much a pool's configs may hold.
//!
//! One controller serves every pool, so a small config must not be able to fill its memory.
//! `docs/configs.md` lists the limits.

use anyhow::{Result, ensure};

const MIB: usize = 1 << 20;
/// One file, after decompression.
pub const MAX_FILE_BYTES: usize = 64 * MIB;
/// All files of all configs, after decompression.
const MAX_TOTAL_BYTES: usize = 256 * MIB;

const SHIP_ELSEWHERE: &str = "ship large files in the base image or the Dockerfile";

/// Counts the bytes of files' contents.
#[derive(Debug, Default)]
pub struct Budget {
    spent: usize,
}

impl Budget {
    /// Counts the contents of one file.
    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        ensure!(
            bytes <= MAX_FILE_BYTES,
            "the contents exceed the limit of {} MiB; {SHIP_ELSEWHERE}",
            MAX_FILE_BYTES / MIB
        );

        self.spent += bytes;
        ensure!(
            self.spent <= MAX_TOTAL_BYTES,
            "all files together exceed the limit of {} MiB; {SHIP_ELSEWHERE}",
            MAX_TOTAL_BYTES / MIB
        );

        Ok(())
    }
}
