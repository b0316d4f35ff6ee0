//! The files that a Butane config names with `local`. The caller has them, so that nothing here
//! touches a disk.

use anyhow::Result;

/// Paths are as the config gives them.
pub trait LocalFiles {
    fn read(&mut self, path: &str) -> Result<Vec<u8>>;

    /// A directory and all beneath it, each by its path from there. Its own is empty.
    fn tree(&mut self, path: &str) -> Result<Vec<(String, TreeEntry)>>;
}

pub enum TreeEntry {
    Directory,
    File {
        bytes: Vec<u8>,
        is_executable: bool,
    },
    /// With its target, which is not followed.
    Link(String),
}

/// Files in memory, by path.
#[cfg(any(test, feature = "fuzzing"))]
impl LocalFiles for std::collections::BTreeMap<&str, &[u8]> {
    fn read(&mut self, path: &str) -> Result<Vec<u8>> {
        let bytes = self.get(path).map(|bytes| bytes.to_vec());

        bytes.ok_or_else(|| anyhow::anyhow!("there is no {path}"))
    }

    fn tree(&mut self, path: &str) -> Result<Vec<(String, TreeEntry)>> {
        let directory = format!("{path}/");

        let mut entries = vec![(String::new(), TreeEntry::Directory)];
        for (name, bytes) in self.iter() {
            if let Some(inner) = name.strip_prefix(&directory) {
                let file = TreeEntry::File {
                    bytes: bytes.to_vec(),
                    is_executable: bytes.starts_with(b"#!"),
                };
                entries.push((inner.to_owned(), file));
            }
        }

        Ok(entries)
    }
}
