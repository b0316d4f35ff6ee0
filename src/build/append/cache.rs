//! Files that can be had again, kept on disk under names that say what they hold.
//!
//! The appender keeps manifests, configs and facts here, so that they outlast a restart. Past a
//! size limit, the files that were used longest ago go.

use std::cmp::Reverse;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bytes::Bytes;

/// Room for the facts of some fifty real bases.
const LIMIT: u64 = 1 << 30;

#[derive(Clone, Debug, Default, clap::Args)]
pub struct CacheArgs {
    /// Where to keep what is known of base images [default: ~/.cache/laminate]
    #[arg(long, value_name = "DIR", env = "LAMINATE_CACHE_DIR")]
    pub cache_dir: Option<PathBuf>,
}

/// It may fail to keep anything; that only costs time.
#[derive(Clone)]
pub struct Cache(Option<PathBuf>);

impl CacheArgs {
    pub fn directory(&self) -> Option<PathBuf> {
        if let Some(directory) = &self.cache_dir {
            return Some(directory.clone());
        }

        let caches = match path_from_environment("XDG_CACHE_HOME") {
            Some(directory) => directory,
            None => path_from_environment("HOME")?.join(".cache"),
        };
        Some(caches.join("laminate"))
    }

    pub fn open(&self) -> Cache {
        Cache(self.directory().map(|directory| directory.join("images")))
    }
}

impl Cache {
    pub fn get(&self, key: &str) -> Option<Bytes> {
        let path = file_of(self.0.as_ref()?, key);

        fs::read(path).ok().map(Bytes::from)
    }

    pub fn put(&self, key: &str, bytes: &[u8]) {
        if let Err(error) = self.write(key, bytes) {
            tracing::warn!(
                "keeping {key} in the cache: {}",
                crate::api::describe(&error)
            );
        }
    }

    /// A directory for temporary files, on disk where possible. Any that a crash leaves in the
    /// cache's own are evicted like the rest.
    pub fn scratch(&self) -> PathBuf {
        if let Some(directory) = &self.0
            && fs::create_dir_all(directory).is_ok()
            && tempfile::tempfile_in(directory).is_ok()
        {
            return directory.clone();
        }

        std::env::temp_dir()
    }

    fn write(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let directory = self.0.as_ref().context("there is no home directory")?;
        fs::create_dir_all(directory)?;

        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(bytes)?;
        file.persist(file_of(directory, key))?;

        evict(directory)
    }
}

fn file_of(directory: &Path, key: &str) -> PathBuf {
    directory.join(key.replace([':', '/'], "-"))
}

fn path_from_environment(variable: &str) -> Option<PathBuf> {
    let value = std::env::var_os(variable).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

/// Keeps the most recently used files that fit in [`LIMIT`].
fn evict(directory: &Path) -> Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory)?.flatten() {
        if let Ok(metadata) = entry.metadata() {
            files.push((entry.path(), metadata));
        }
    }

    let last_used =
        |metadata: &fs::Metadata| metadata.accessed().ok().max(metadata.modified().ok());
    files.sort_by_key(|(_, metadata)| Reverse(last_used(metadata)));

    let mut total = 0;
    for (path, metadata) in files {
        total += metadata.len();
        if total > LIMIT {
            fs::remove_file(path)?;
        }
    }

    Ok(())
}
