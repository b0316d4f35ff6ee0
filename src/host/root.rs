//! Files beneath a root, reached without following any symbolic link.
//!
//! Paths in a record are already resolved against the image. A link on the way is therefore not the
//! image's, and following it would let whoever owns a home directory steer root's writes.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;

use crate::api::lock;
use crate::config::paths;
pub use crate::plan::host::Meta;

/// One name for all, so that what a crash leaves behind is replaced by the next write.
const TEMPORARY: &str = ".laminate-new";
/// So one thread writes at a time.
static WRITING: Mutex<()> = Mutex::new(());
const DIRECTORY: OFlags = OFlags::RDONLY
    .union(OFlags::DIRECTORY)
    .union(OFlags::CLOEXEC);

pub struct Root {
    path: PathBuf,
    fd: OwnedFd,
}

pub enum Found {
    File(File, Meta),
    Directory(Meta),
    Link(String, Meta),
    /// A socket, a pipe or a device.
    Special,
}

/// The SELinux label for a path of a kind (`file`, `dir` or `link`), if any.
pub type Labeller<'a> = &'a dyn Fn(&str, &str) -> Result<Option<String>>;
pub const UNLABELLED: Labeller<'static> = &|_, _| Ok(None);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0} is a link or a file on this node, and a directory in the image; remove it, or declare \
     the path that it leads to"
)]
pub struct NotADirectory(pub String);

impl Root {
    pub fn open(path: &Path) -> Result<Self> {
        let fd = fs::open(path, DIRECTORY, Mode::empty())
            .with_context(|| format!("opening {}", path.display()))?;
        Ok(Self {
            path: path.to_owned(),
            fd,
        })
    }

    pub fn try_clone(&self) -> Result<Self> {
        Ok(Self {
            path: self.path.clone(),
            fd: self.fd.try_clone()?,
        })
    }

    /// For paths that only root can influence: links on this one are followed.
    pub fn join(&self, path: &str) -> PathBuf {
        self.path.join(path.trim_start_matches('/'))
    }

    /// Where a path leads when every link on it is followed, as in a chroot. Only for reading.
    pub fn resolve(&self, path: &str) -> Result<String> {
        let link_at = |path: &str| {
            let target = std::fs::read_link(self.join(path)).ok()?;
            Some(target.display().to_string())
        };

        paths::resolve(path, true, link_at)
    }

    pub fn find(&self, path: &str) -> Result<Option<Found>> {
        let (directory, name) = paths::split(path);
        let find = || match self.directory(directory)? {
            Some(parent) => find_in(&parent, name),
            None => Ok(None),
        };

        find().with_context(|| format!("reading {path}"))
    }

    pub fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let Some(Found::File(mut file, _)) = self.find(path)? else {
            return Ok(None);
        };

        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)
            .with_context(|| format!("reading {path}"))?;
        Ok(Some(bytes))
    }

    pub fn text(&self, path: &str) -> Result<Option<String>> {
        let bytes = self.read(path)?;

        Ok(bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// The names in a directory; none if there is no such directory.
    pub fn list(&self, path: &str) -> Result<Vec<String>> {
        let Some(directory) = self.directory(path)? else {
            return Ok(Vec::new());
        };

        let mut names = Vec::new();
        for entry in fs::Dir::new(directory)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name != "." && name != ".." {
                names.push(name);
            }
        }

        Ok(names)
    }

    /// Replaces the path in one step, and returns once that is on disk.
    pub fn write(
        &self,
        path: &str,
        mut contents: impl Read,
        meta: Meta,
        label: Labeller<'_>,
    ) -> Result<()> {
        self.replace(path, "file", meta, label, |parent| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let fd = fs::openat(parent, TEMPORARY, flags, Mode::from_raw_mode(0o600))?;
            let mut file = File::from(fd);

            std::io::copy(&mut contents, &mut file)?;
            file.flush()?;
            set_meta(&file, meta)?;
            Ok(file.sync_all()?)
        })
    }

    pub fn link(&self, path: &str, target: &str, meta: Meta, label: Labeller<'_>) -> Result<()> {
        self.replace(path, "link", meta, label, |parent| {
            Ok(fs::symlinkat(target, parent, TEMPORARY)?)
        })
    }

    /// Makes a directory, or sets the mode and owner of the one that is there.
    pub fn make_directory(&self, path: &str, meta: Meta, label: Labeller<'_>) -> Result<()> {
        if let Some(existing) = self.directory(path)? {
            let update = || {
                set_meta(&existing, meta)?;
                anyhow::Ok(fs::fsync(&existing)?)
            };
            return update().with_context(|| format!("writing {path}"));
        }

        self.remove(path)?;
        self.replace(path, "dir", meta, label, |parent| {
            fs::mkdirat(parent, TEMPORARY, Mode::from_raw_mode(0o700))?;
            let made = open_directory(parent, TEMPORARY)?;
            set_meta(&made, meta)
        })
    }

    /// A directory goes only if it is empty. Says whether the path is gone.
    pub fn remove(&self, path: &str) -> Result<bool> {
        let (directory, name) = paths::split(path);
        let Some(parent) = self.directory(directory)? else {
            return Ok(true);
        };

        let context = || format!("removing {path}");
        match unlink(&parent, name) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => return Ok(false),
            unlinked => unlinked.with_context(context)?,
        }

        fs::fsync(&parent).with_context(context)?;
        Ok(true)
    }

    /// `make` creates [`TEMPORARY`] in the directory that it is given. That is then labelled, and
    /// renamed to `path`.
    fn replace(
        &self,
        path: &str,
        kind: &str,
        meta: Meta,
        label: Labeller<'_>,
        make: impl FnOnce(&OwnedFd) -> Result<()>,
    ) -> Result<()> {
        let context = || format!("writing {path}");
        let (directory, name) = paths::split(path);
        let parent = self
            .ensure_directory(directory, label)
            .with_context(context)?;

        let replace = || {
            self.remove_directory_in_the_way(path)?;
            unlink(&parent, TEMPORARY)?;

            make(&parent)?;
            if kind == "link" {
                chown_temporary(&parent, meta)?;
            }
            if let Some(label) = label(path, kind)? {
                label_temporary(&parent, &label)?;
            }

            fs::renameat(&parent, TEMPORARY, &parent, name)?;
            anyhow::Ok(fs::fsync(&parent)?)
        };

        let _writing = lock(&WRITING);
        let replaced = replace();
        if replaced.is_err() {
            let _ = unlink(&parent, TEMPORARY);
        }
        replaced.with_context(context)
    }

    fn remove_directory_in_the_way(&self, path: &str) -> Result<()> {
        if self.is_directory(path)? && !self.remove_empty_tree(path)? {
            bail!("it is a directory with files that laminate does not manage; move them away");
        }

        Ok(())
    }

    fn is_directory(&self, path: &str) -> Result<bool> {
        Ok(matches!(self.find(path)?, Some(Found::Directory(_))))
    }

    /// Removes a directory that holds nothing but directories.
    fn remove_empty_tree(&self, path: &str) -> Result<bool> {
        for name in self.list(path)? {
            let inner = format!("{path}/{name}");
            let is_removed = self.is_directory(&inner)? && self.remove_empty_tree(&inner)?;
            if !is_removed {
                return Ok(false);
            }
        }

        self.remove(path)
    }

    /// Opens a directory, making it and those above it as needed.
    fn ensure_directory(&self, path: &str, label: Labeller<'_>) -> Result<OwnedFd> {
        if let Some(existing) = self.directory(path)? {
            return Ok(existing);
        }
        if self.find(path)?.is_some() {
            bail!(NotADirectory(path.to_owned()));
        }

        self.make_directory(path, Meta::root(0o755), label)?;
        self.directory(path)?
            .with_context(|| format!("{path} was removed as it was made"))
    }

    /// `None` unless every part of the path is a real directory.
    fn directory(&self, path: &str) -> Result<Option<OwnedFd>> {
        let mut current = fs::openat(&self.fd, ".", DIRECTORY, Mode::empty())?;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            ensure!(name != "..", "{path} climbs out of its directory");
            current = match open_directory(&current, name) {
                Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(None),
                next => next.with_context(|| format!("opening {path}"))?,
            };
        }

        Ok(Some(current))
    }
}

fn find_in(parent: &OwnedFd, name: &str) -> Result<Option<Found>> {
    let stat = match fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT) => return Ok(None),
        stat => stat?,
    };
    let meta = Meta {
        mode: stat.st_mode & 0o7777,
        uid: stat.st_uid,
        gid: stat.st_gid,
    };

    let found = match FileType::from_raw_mode(stat.st_mode) {
        FileType::Directory => Found::Directory(meta),
        FileType::Symlink => {
            let target = fs::readlinkat(parent, name, [])?;
            Found::Link(target.to_string_lossy().into_owned(), meta)
        }
        FileType::RegularFile => {
            let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let fd = fs::openat(parent, name, flags, Mode::empty())?;
            Found::File(fd.into(), meta)
        }
        _ => Found::Special,
    };

    Ok(Some(found))
}

fn open_directory(parent: &OwnedFd, name: &str) -> Result<OwnedFd, Errno> {
    fs::openat(parent, name, DIRECTORY | OFlags::NOFOLLOW, Mode::empty())
}

/// For a link, which cannot be opened for [`set_meta`].
fn chown_temporary(parent: &OwnedFd, meta: Meta) -> Result<(), Errno> {
    let uid = Some(Uid::from_raw(meta.uid));
    let gid = Some(Gid::from_raw(meta.gid));

    fs::chownat(parent, TEMPORARY, uid, gid, AtFlags::SYMLINK_NOFOLLOW)
}

/// The call takes only a path, so the open directory is named through `/proc`.
fn label_temporary(parent: &OwnedFd, label: &str) -> Result<(), Errno> {
    let path = format!("/proc/self/fd/{}/{TEMPORARY}", parent.as_raw_fd());

    fs::lsetxattr(
        path,
        "security.selinux",
        label.as_bytes(),
        fs::XattrFlags::empty(),
    )
}

/// The owner first, since changing it clears the setuid bit.
fn set_meta(file: &impl AsFd, meta: Meta) -> Result<()> {
    let uid = Some(Uid::from_raw(meta.uid));
    let gid = Some(Gid::from_raw(meta.gid));

    fs::fchown(file, uid, gid)?;
    fs::fchmod(file, Mode::from_raw_mode(meta.mode))?;
    Ok(())
}

fn unlink(parent: &OwnedFd, name: &str) -> Result<(), Errno> {
    match fs::unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        Err(Errno::ISDIR) => fs::unlinkat(parent, name, AtFlags::REMOVEDIR),
        other => other,
    }
}
