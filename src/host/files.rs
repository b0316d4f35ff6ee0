//! What a set of paths should be, and bringing a host there by touching only those that differ.
//!
//! The daemon works out the wanted [`Files`]. Their contents come from `store`, and every write
//! goes through `root`.

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

use super::Host;
use super::root::{Found, Meta, NotADirectory, Root};
use crate::api::sha256_hex;
use crate::config::paths;
pub use crate::plan::host::{FileState, Files, PASSWORD};

impl Host {
    /// What is at `path` in `tree`. With `keep`, a file's bytes go into the store.
    pub fn node_in(&self, tree: &Root, path: &str, keep: bool) -> Result<FileState> {
        Ok(match tree.find(path)? {
            None => FileState::Absent,
            Some(Found::Special) => FileState::Special,
            Some(Found::Directory(meta)) => FileState::Directory { meta },
            Some(Found::Link(target, meta)) => FileState::Link { target, meta },
            Some(Found::File(mut file, meta)) => {
                let sha256 = hash(&mut file).with_context(|| format!("reading {path}"))?;
                if keep {
                    file.rewind()?;
                    self.store(&sha256, file)?;
                }
                FileState::File { sha256, meta }
            }
        })
    }

    /// What the host has under a key of [`Files`].
    pub fn node(&self, key: &str, keep: bool) -> Result<FileState> {
        let Some(user) = key.strip_prefix(PASSWORD) else {
            return self.node_in(&self.root, key, keep);
        };

        let hash = self.password(user)?;
        let sha256 = if keep {
            self.keep(hash.as_bytes())?
        } else {
            sha256_hex(hash.as_bytes())
        };
        Ok(FileState::Password { sha256 })
    }

    pub fn has(&self, key: &str, wanted: &FileState) -> Result<bool> {
        let found = self.node(key, false)?;

        match (wanted, found) {
            (FileState::Special, _) => Ok(true),
            (FileState::Parent { .. }, FileState::Directory { .. }) => Ok(true),
            // What others have put in a directory is theirs.
            (FileState::Absent, FileState::Directory { .. }) => {
                Ok(!self.root.list(key)?.is_empty())
            }
            (wanted, found) => Ok(*wanted == found),
        }
    }

    pub fn differing(&self, files: &Files) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        for (key, wanted) in files {
            if !self.has(key, wanted)? {
                keys.push(key.clone());
            }
        }

        Ok(keys)
    }

    /// Returns the keys that it changed. It may be stopped at any point and run again.
    pub fn converge(&self, files: &Files) -> Result<Vec<String>> {
        // Removals go first and from the inside out, since they may make room for another type of
        // file.
        let is_removal = |(_, state): &(&String, &FileState)| **state == FileState::Absent;
        let removals = files.iter().rev().filter(is_removal);
        let writes = files.iter().filter(|entry| !is_removal(entry));

        let mut changed = Vec::new();
        for (key, wanted) in removals.chain(writes) {
            if !self.has(key, wanted)? {
                self.put(key, wanted)?;
                changed.push(key.clone());
            }
        }

        Ok(changed)
    }

    /// A directory whose file system lacks the room to bring the host to `files`.
    pub fn without_room(&self, files: &Files) -> Result<Option<String>> {
        let mut blocks_by_device: BTreeMap<u64, u64> = BTreeMap::new();

        for key in self.differing(files)? {
            let Some(FileState::File { sha256, .. }) = files.get(&key) else {
                continue;
            };
            let Some(directory) =
                paths::ancestors(&key).find(|above| self.root.join(above).is_dir())
            else {
                continue;
            };

            let path = self.root.join(directory);
            let space =
                rustix::fs::statvfs(&path).with_context(|| format!("measuring {directory}"))?;
            let blocks = blocks_by_device.entry(path.metadata()?.dev()).or_default();
            let size = self.stored(sha256)?.metadata()?.len();
            *blocks += size.div_ceil(space.f_frsize.max(1));

            // A file system that counts neither blocks nor inodes reports none of either.
            let lacks_blocks = space.f_blocks > 0 && *blocks > space.f_bfree;
            let lacks_inodes = space.f_files > 0 && space.f_ffree == 0;
            if lacks_blocks || lacks_inodes {
                return Ok(Some(directory.to_owned()));
            }
        }

        Ok(None)
    }

    /// Replaces a file in one step, with the label that the host's SELinux policy gives it.
    pub fn write(&self, path: &str, contents: impl Read, meta: Meta) -> Result<()> {
        self.root
            .write(path, contents, meta, &|path, kind| self.label(path, kind))
    }

    fn put(&self, key: &str, wanted: &FileState) -> Result<()> {
        let label = |path: &str, kind: &str| self.label(path, kind);

        match wanted {
            FileState::Absent => self.root.remove(key).map(drop),
            FileState::File { sha256, meta } => self.write(key, self.stored(sha256)?, *meta),
            FileState::Link { target, meta } => self.root.link(key, target, *meta, &label),
            FileState::Parent { .. } if self.root.find(key)?.is_some() => {
                bail!(NotADirectory(key.to_owned()))
            }
            FileState::Directory { meta } | FileState::Parent { meta } => {
                self.root.make_directory(key, *meta, &label)
            }
            FileState::Password { sha256 } => {
                let user = key.trim_start_matches(PASSWORD);
                let hash = std::io::read_to_string(self.stored(sha256)?)?;
                self.set_password(user, &hash)
            }
            FileState::Special => Ok(()),
        }
    }
}

pub fn hash(file: &mut impl Read) -> std::io::Result<String> {
    let mut hasher = Sha256::new();
    let mut buffer = [0; 16 << 10];

    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(hasher.finalize())),
            read => hasher.update(&buffer[..read]),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn file(host: &Host, text: &str, mode: u32) -> FileState {
        FileState::File {
            sha256: host.keep(text.as_bytes()).unwrap(),
            meta: Meta {
                mode,
                uid: 7,
                gid: 8,
            },
        }
    }

    #[test]
    fn only_what_differs_is_touched_and_types_may_change() {
        let (_directory, host) = Host::temporary(&[]);
        let link = FileState::Link {
            target: "/etc/keep".into(),
            meta: Meta::root(0o777),
        };
        let steps: [Vec<(&str, FileState)>; 3] = [
            vec![("/etc/a/deep/b", file(&host, "1", 0o4755))],
            vec![("/etc/a", link), ("/etc/a/deep/b", FileState::Absent)],
            vec![
                ("/etc/a", FileState::Absent),
                ("/etc/a/b", file(&host, "2", 0o600)),
            ],
        ];

        let mut inode = None;
        for step in steps {
            let mut files: Files = step
                .into_iter()
                .map(|(path, node)| (path.to_owned(), node))
                .collect();
            files.insert("/etc/keep/deep/b".into(), file(&host, "kept", 0o644));

            assert!(!host.converge(&files).unwrap().is_empty());
            assert_eq!(host.converge(&files).unwrap(), [""; 0]);

            let now = host.root.join("/etc/keep/deep/b").metadata().unwrap().ino();
            let first = *inode.get_or_insert(now);
            assert_eq!(now, first, "a file that did not differ was replaced");
        }
    }

    #[test]
    fn a_users_link_does_not_steer_a_write() {
        let (_directory, host) = Host::temporary(&[]);
        std::fs::create_dir_all(host.root.join("/var/home/core")).unwrap();
        std::fs::create_dir(host.root.join("/etc")).unwrap();
        symlink("../../../etc", host.root.join("/var/home/core/.ssh")).unwrap();
        let converge = |path: &str, state| host.converge(&[(path.to_owned(), state)].into());

        let error = converge("/var/home/core/.ssh/keys", file(&host, "k", 0o600)).unwrap_err();
        assert!(format!("{error:#}").contains("is a link or a file on this node"));

        let parent = FileState::Parent {
            meta: Meta::root(0o700),
        };
        assert!(converge("/var/home/core/.ssh", parent).is_err());

        assert!(host.root.join("/var/home/core/.ssh").is_symlink());
        assert_eq!(host.root.list("/etc").unwrap(), [""; 0]);
    }

    #[test]
    fn a_password_changes_one_line() {
        let (_directory, host) = Host::temporary(&[]);
        let before = "root:*:1::::::\ncore:old:2::::::\n";
        host.write("/etc/shadow", before.as_bytes(), Meta::root(0))
            .unwrap();
        let password = FileState::Password {
            sha256: host.keep(b"$6$new").unwrap(),
        };

        host.converge(&[(format!("{PASSWORD}core"), password)].into())
            .unwrap();

        let after = host.root.text("/etc/shadow").unwrap().unwrap();
        assert!(after.starts_with("root:*:1::::::\ncore:$6$new:"), "{after}");
        let mode = host.root.join("/etc/shadow").metadata().unwrap().mode();
        assert_eq!(mode & 0o777, 0);
    }
}
