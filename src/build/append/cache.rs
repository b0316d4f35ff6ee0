//! Files that can be had again, kept on disk under names that say what they hold.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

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
        let from = |variable: &str| {
            std::env::var_os(variable)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        self.cache_dir.clone().or_else(|| {
            Some(
                from("XDG_CACHE_HOME")
                    .or_else(|| Some(from("HOME")?.join(".cache")))?
                    .join("laminate"),
            )
        })
    }

    pub fn open(&self) -> Cache {
        Cache(self.directory().map(|directory| directory.join("images")))
    }
}

impl Cache {
    pub fn get(&self, key: &str) -> Option<Bytes> {
        fs::read(self.path(key)?).ok().map(Bytes::from)
    }

    pub fn put(&self, key: &str, bytes: &[u8]) {
        if let Err(error) = self.write(key, bytes) {
            tracing::warn!(
                "keeping {key} in the cache: {}",
                crate::api::describe(&error)
            );
        }
    }

    /// A file without a name, on disk where possible.
    pub fn scratch(&self) -> std::io::Result<fs::File> {
        let inside = self.0.as_ref().and_then(|directory| {
            fs::create_dir_all(directory)
                .and_then(|()| tempfile::tempfile_in(directory))
                .ok()
        });
        inside.map_or_else(tempfile::tempfile, Ok)
    }

    fn path(&self, key: &str) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(key.replace([':', '/'], "-")))
    }

    fn write(&self, key: &str, bytes: &[u8]) -> Result<()> {
        let (directory, path) = self
            .0
            .as_ref()
            .zip(self.path(key))
            .context("there is no home directory")?;
        fs::create_dir_all(directory)?;
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(bytes)?;
        file.persist(path)?;
        let files = fs::read_dir(directory)?
            .flatten()
            .filter_map(|entry| Some((entry.metadata().ok()?, entry.path())));
        let mut files: Vec<(fs::Metadata, PathBuf)> = files.collect();
        files.sort_by_key(|(metadata, _)| {
            std::cmp::Reverse(metadata.accessed().ok().max(metadata.modified().ok()))
        });
        let mut total = 0;
        for (metadata, path) in files {
            total += metadata.len();
            if total > LIMIT {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
