//! What a set of paths should be, and bringing a host there by touching only those that differ.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};

use super::root::{Found, Meta, NotADirectory, Root, UNLABELLED};
use super::{Host, STATE};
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
        Ok(FileState::Password {
            sha256: if keep {
                self.keep(hash.as_bytes())?
            } else {
                sha256_hex(hash.as_bytes())
            },
        })
    }

    /// Puts bytes in the store, and returns their name there.
    pub fn keep(&self, bytes: &[u8]) -> Result<String> {
        let sha256 = sha256_hex(bytes);
        self.store(&sha256, bytes).map(|()| sha256)
    }

    pub fn has(&self, key: &str, wanted: &FileState) -> Result<bool> {
        Ok(match (wanted, self.node(key, false)?) {
            (FileState::Special, _) | (FileState::Parent { .. }, FileState::Directory { .. }) => {
                true
            }
            // What others have put in a directory is theirs.
            (FileState::Absent, FileState::Directory { .. }) => !self.root.list(key)?.is_empty(),
            (wanted, found) => *wanted == found,
        })
    }

    pub fn differing(&self, files: &Files) -> Result<Vec<String>> {
        let differs = |(key, wanted): (&String, &FileState)| {
            self.has(key, wanted)
                .map(|has| (!has).then(|| key.clone()))
                .transpose()
        };
        files.iter().filter_map(differs).collect()
    }

    /// Returns the keys that it changed. It may be stopped at any point and run again.
    pub fn converge(&self, files: &Files) -> Result<Vec<String>> {
        // Removals go first and from the inside out, since they may make room for another type of file.
        let removals = files
            .iter()
            .rev()
            .filter(|(_, node)| **node == FileState::Absent);
        let mut changed = Vec::new();
        for (key, node) in
            removals.chain(files.iter().filter(|(_, node)| **node != FileState::Absent))
        {
            if !self.has(key, node)? {
                self.put(key, node)?;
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
            *blocks += self
                .stored(sha256)?
                .metadata()?
                .len()
                .div_ceil(space.f_frsize.max(1));

            // A file system that counts neither blocks nor inodes reports none of either.
            let lacks_blocks = space.f_blocks > 0 && *blocks > space.f_bfree;
            let lacks_inodes = space.f_files > 0 && space.f_ffree == 0;
            if lacks_blocks || lacks_inodes {
                return Ok(Some(directory.to_owned()));
            }
        }

        Ok(None)
    }

    /// Removes from the store what none of `needed` refers to.
    pub fn sweep<'a>(&self, needed: impl Iterator<Item = &'a FileState>) -> Result<()> {
        let names = needed.filter_map(|node| match node {
            FileState::File { sha256, .. } | FileState::Password { sha256 } => Some(sha256),
            _ => None,
        });
        let needed: BTreeSet<&String> = names.collect();
        let stored = self.root.list(&object(""))?;
        stored
            .iter()
            .filter(|name| !needed.contains(name))
            .try_for_each(|name| self.root.remove(&object(name)).map(drop))
    }

    pub fn stored(&self, sha256: &str) -> Result<std::fs::File> {
        match self.root.find(&object(sha256))? {
            Some(Found::File(file, _)) => Ok(file),
            _ => bail!(
                "{} is missing, so a file cannot be put in place",
                object(sha256)
            ),
        }
    }

    /// Closed to all but root, since it holds secrets.
    pub fn make_state_directory(&self) -> Result<()> {
        let label = |path: &str, kind: &str| self.label(path, kind);
        if self.root.find(STATE)?.is_none() {
            self.root.make_directory(STATE, Meta::root(0o700), &label)
        } else {
            Ok(())
        }
    }

    pub fn write(&self, path: &str, contents: impl Read, meta: Meta) -> Result<()> {
        self.root
            .write(path, contents, meta, &|path, kind| self.label(path, kind))
    }

    fn put(&self, key: &str, node: &FileState) -> Result<()> {
        let label = |path: &str, kind: &str| self.label(path, kind);
        match node {
            FileState::Absent => self.root.remove(key).map(drop),
            FileState::File { sha256, meta } => self.write(key, self.stored(sha256)?, *meta),
            FileState::Link { target, meta } => self.root.link(key, target, *meta, &label),
            FileState::Parent { .. } if self.root.find(key)?.is_some() => {
                bail!(NotADirectory(key.to_owned()))
            }
            FileState::Directory { meta } | FileState::Parent { meta } => {
                self.root.make_directory(key, *meta, &label)
            }
            FileState::Password { sha256 } => self.set_password(
                key.trim_start_matches(PASSWORD),
                &std::io::read_to_string(self.stored(sha256)?)?,
            ),
            FileState::Special => Ok(()),
        }
    }

    fn store(&self, sha256: &str, contents: impl Read) -> Result<()> {
        if self.root.find(&object(sha256))?.is_none() {
            self.make_state_directory()?;
            self.root
                .write(&object(sha256), contents, Meta::root(0o600), UNLABELLED)?;
        }
        Ok(())
    }
}

fn object(sha256: &str) -> String {
    format!("{STATE}/objects/{sha256}")
}

pub fn hash(file: &mut impl Read) -> std::io::Result<String> {
    let (mut hasher, mut buffer) = (Sha256::new(), [0; 16 << 10]);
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
            assert_eq!(*inode.get_or_insert(now), now);
        }
    }

    #[test]
    fn a_users_link_does_not_steer_a_write() {
        let (_directory, host) = Host::temporary(&[]);
        std::fs::create_dir_all(host.root.join("/var/home/core")).unwrap();
        std::fs::create_dir(host.root.join("/etc")).unwrap();
        symlink("../../../etc", host.root.join("/var/home/core/.ssh")).unwrap();
        let error = host
            .converge(&[("/var/home/core/.ssh/keys".into(), file(&host, "k", 0o600))].into())
            .unwrap_err();
        assert!(format!("{error:#}").contains("is a link or a file on this node"));
        assert!(
            host.converge(
                &[(
                    "/var/home/core/.ssh".into(),
                    FileState::Parent {
                        meta: Meta::root(0o700)
                    }
                )]
                .into()
            )
            .is_err()
        );
        assert!(host.root.join("/var/home/core/.ssh").is_symlink());
        assert_eq!(host.root.list("/etc").unwrap(), [""; 0]);
    }

    #[test]
    fn a_password_changes_one_field_of_one_line() {
        let (_directory, host) = Host::temporary(&[]);
        host.write(
            "/etc/shadow",
            &b"root:*:1::::::\ncore:old:2::::::\n"[..],
            Meta::root(0),
        )
        .unwrap();
        let password = FileState::Password {
            sha256: host.keep(b"$6$new").unwrap(),
        };
        host.converge(&[(format!("{PASSWORD}core"), password)].into())
            .unwrap();
        assert_eq!(
            host.root.text("/etc/shadow").unwrap().unwrap(),
            "root:*:1::::::\ncore:$6$new:2::::::\n"
        );
        assert_eq!(
            host.root.join("/etc/shadow").metadata().unwrap().mode() & 0o777,
            0
        );
    }
}
