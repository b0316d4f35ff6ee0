//! The directory of `--files-dir`, from which Butane's `local` paths are read.
//!
//! A config may come from a stranger's pull request. So no path leads out of the directory, by
//! `..` or by a link, and only plain files are opened.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::config::budget::{Budget, MAX_FILE_BYTES, MAX_PATHS};
use crate::config::local::{LocalFiles, TreeEntry};
use crate::config::paths;

#[derive(Default)]
pub struct FilesDir {
    /// Without links. `None` if the flag was not given.
    root: Option<PathBuf>,
    budget: Budget,
    tree_entries: usize,
    /// The files that were read, without links.
    used: BTreeSet<PathBuf>,
}

impl FilesDir {
    pub fn open(directory: Option<&Path>) -> Result<Self> {
        let Some(directory) = directory else {
            return Ok(Self::default());
        };

        let shown = directory.display();
        let root = directory
            .canonicalize()
            .with_context(|| format!("--files-dir {shown}"))?;
        ensure!(root.is_dir(), "--files-dir {shown} is not a directory");

        Ok(Self {
            root: Some(root),
            ..Self::default()
        })
    }

    /// Whether a config has taken this file in.
    pub fn has_read(&self, file: &Path) -> bool {
        !self.used.is_empty()
            && file
                .canonicalize()
                .is_ok_and(|file| self.used.contains(&file))
    }

    /// Where a config's path leads. As in Butane, an absolute one starts at the directory too.
    fn resolve(&self, path: &str) -> Result<PathBuf> {
        let leaves = || format!("{path:?} leads out of --files-dir; put the file inside it");
        let root = self.root.as_ref().with_context(|| {
            format!("{path:?} is a local file; name the directory that holds it with --files-dir")
        })?;

        let mut joined = root.clone();
        for name in paths::names(path) {
            if name == ".." {
                ensure!(joined != *root, leaves());
                joined.pop();
            } else {
                joined.push(name);
            }
        }

        let resolved = joined
            .canonicalize()
            .with_context(|| format!("reading {path:?} in {}", root.display()))?;
        ensure!(resolved.starts_with(root), leaves());

        Ok(resolved)
    }

    fn read_resolved(&mut self, file: &Path) -> Result<Vec<u8>> {
        // A pipe or a device might never end.
        let metadata = fs::metadata(file)?;
        ensure!(metadata.is_file(), "it is not a plain file");
        self.budget.spend(metadata.len().try_into()?)?;

        let mut bytes = Vec::new();
        let mut limited = File::open(file)?.take(MAX_FILE_BYTES as u64 + 1);
        limited.read_to_end(&mut bytes)?;

        self.used.insert(file.to_owned());
        Ok(bytes)
    }

    /// Of a directory, it adds what that holds to `pending`.
    fn tree_entry(&mut self, path: &Path, pending: &mut Vec<PathBuf>) -> Result<TreeEntry> {
        self.tree_entries += 1;
        ensure!(
            self.tree_entries <= MAX_PATHS,
            "all trees together exceed the limit of {MAX_PATHS} paths; \
             ship large trees in the base image or the Dockerfile"
        );

        let metadata = fs::symlink_metadata(path)?;
        if metadata.is_symlink() {
            return Ok(TreeEntry::Link(as_text(&fs::read_link(path)?)?));
        }
        if !metadata.is_dir() {
            return Ok(TreeEntry::File {
                bytes: self.read_resolved(path)?,
                is_executable: metadata.permissions().mode() & 0o111 != 0,
            });
        }

        let mut inner = BTreeSet::new();
        for entry in fs::read_dir(path)? {
            inner.insert(entry?.path());
        }
        pending.extend(inner.into_iter().rev());

        Ok(TreeEntry::Directory)
    }
}

impl LocalFiles for FilesDir {
    fn read(&mut self, path: &str) -> Result<Vec<u8>> {
        let file = self.resolve(path)?;

        self.read_resolved(&file)
            .with_context(|| format!("reading {path:?}"))
    }

    fn tree(&mut self, path: &str) -> Result<Vec<(String, TreeEntry)>> {
        let top = self.resolve(path)?;
        ensure!(
            top.is_dir(),
            "{path:?} is not a directory; declare a single file under storage.files"
        );

        let mut entries = Vec::new();
        // A stack, with the next in name order on top.
        let mut pending = vec![top.clone()];
        while let Some(next) = pending.pop() {
            let inner = as_text(next.strip_prefix(&top)?)?;
            let entry = self
                .tree_entry(&next, &mut pending)
                .with_context(|| format!("reading {inner:?} in {path:?}"))?;
            entries.push((inner, entry));
        }

        Ok(entries)
    }
}

fn as_text(path: &Path) -> Result<String> {
    match path.to_str() {
        Some(text) => Ok(text.to_owned()),
        None => bail!("the name {} is not UTF-8; rename it", path.display()),
    }
}
