//! Lays a layer's tar over a directory, in the shape that ostree deploys.
//!
//! The directory is private to this process, so a path that was resolved inside it stays inside it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{XattrFlags, lsetxattr};
use tar::EntryType;

use crate::config::paths;
use crate::image::archive::{self, OPAQUE, WHITEOUT};

const CAPABILITIES: &str = "security.capability";

/// Says whether the layer has whiteouts.
pub fn layer(tar: impl Read, tree: &Path) -> Result<bool> {
    // A whiteout acts on lower layers only, so it spares what this one has written.
    let mut written: HashSet<PathBuf> = HashSet::new();
    let mut has_whiteouts = false;

    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let Some(name) = archive::path_of(&entry.path_bytes()) else {
            continue;
        };
        let path = locate(tree, &name)?;
        let directory = path.parent().unwrap_or(tree);
        let (_, file_name) = paths::split(&name);

        if file_name == OPAQUE {
            clear(directory, &written)?;
            has_whiteouts = true;
        } else if let Some(hidden) = hidden_by(file_name) {
            let hidden = directory.join(hidden);
            if !written.contains(&hidden) {
                remove(&hidden)?;
            }
            has_whiteouts = true;
        } else {
            place(&mut entry, tree, &path).with_context(|| format!("unpacking {name}"))?;
            insert_with_ancestors(&mut written, &path);
        }
    }

    Ok(has_whiteouts)
}

/// The name that a whiteout hides, if this is one.
fn hidden_by(file_name: &str) -> Option<&str> {
    match file_name.strip_prefix(WHITEOUT)? {
        "" | "." | ".." => None,
        hidden => Some(hidden),
    }
}

fn insert_with_ancestors(paths: &mut HashSet<PathBuf>, path: &Path) {
    for ancestor in path.ancestors() {
        if paths.contains(ancestor) {
            break;
        }
        paths.insert(ancestor.to_owned());
    }
}

/// Drops the copy of the repository that an ostree-made image carries, and what a container run
/// leaves.
pub fn finish(tree: &Path) -> Result<()> {
    for name in ["sysroot", "run", "tmp"] {
        let directory = tree.join(name);
        if is_directory(&directory) {
            clear(&directory, &HashSet::new())?;
        }
    }

    Ok(())
}

pub fn remove(path: &Path) -> Result<()> {
    let removed = if is_directory(path) {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    };

    match removed {
        Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Err(error.into())
        }
        _ => Ok(()),
    }
}

fn is_directory(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|metadata| metadata.is_dir())
}

fn clear(directory: &Path, spared: &HashSet<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(directory).into_iter().flatten() {
        let path = entry?.path();
        if !spared.contains(&path) {
            remove(&path)?;
        } else if is_directory(&path) {
            clear(&path, spared)?;
        }
    }
    Ok(())
}

/// Where an image's path is in the tree, with links on the way followed as in a chroot.
fn locate(tree: &Path, path: &str) -> Result<PathBuf> {
    let link_at = |path: &str| {
        let target = fs::read_link(stored_at(tree, path)).ok()?;
        Some(target.display().to_string())
    };
    if link_at("/usr").is_some() || link_at("/etc").is_some() {
        bail!("the image's /usr or /etc is a link, so it is not a bootable image");
    }

    let resolved = paths::resolve(path, false, link_at)?;
    Ok(stored_at(tree, &resolved))
}

/// ostree keeps an image's `/etc` at `/usr/etc`.
fn stored_at(tree: &Path, path: &str) -> PathBuf {
    if paths::within(path, "/etc") {
        tree.join(format!("usr{path}"))
    } else {
        tree.join(path.trim_start_matches('/'))
    }
}

fn place(entry: &mut tar::Entry<'_, impl Read>, tree: &Path, path: &Path) -> Result<()> {
    let kind = entry.header().entry_type();
    let mode = entry.header().mode()?;
    let (uid, gid) = archive::owner(entry.header());
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let attributes = archive::attributes(entry)?;

    make_parents(path)?;

    // A file of a checkout is a hard link into the repository, and must never be written through.
    let keeps_directory = kind.is_dir() && is_directory(path);
    if !keeps_directory {
        remove(path)?;
    }

    match kind {
        EntryType::Directory => fs::create_dir_all(path)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            std::io::copy(entry, &mut fs::File::create_new(path)?)?;
        }
        EntryType::Symlink => symlink(OsStr::from_bytes(&target), path)?,
        EntryType::Link => {
            let target = archive::path_of(&target).context("its target climbs")?;
            fs::hard_link(locate(tree, &target)?, path)?;
            return Ok(());
        }
        // ostree holds no devices or pipes.
        _ => return Ok(()),
    }

    lchown(path, Some(uid), Some(gid))?;
    if kind != EntryType::Symlink {
        fs::set_permissions(path, PermissionsExt::from_mode(mode & 0o7777))?;
    }
    if let Some(capabilities) = attributes.get(CAPABILITIES) {
        lsetxattr(path, CAPABILITIES, capabilities, XattrFlags::empty())?;
    }

    Ok(())
}

fn make_parents(path: &Path) -> Result<()> {
    let parents = path.ancestors().skip(1);
    let missing: Vec<&Path> = parents.take_while(|parent| !is_directory(parent)).collect();

    for directory in missing.into_iter().rev() {
        fs::create_dir(directory)?;
        fs::set_permissions(directory, PermissionsExt::from_mode(0o755))?;
    }

    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::tests::{base, tree};

    #[test]
    fn whiteouts_act_on_lower_layers_and_links_stay_inside() {
        let root = tempfile::tempdir().unwrap();
        let outside = tempfile::tempdir().unwrap();
        let escape = format!("-> {}", outside.path().display());
        let upper = tree(&[
            ("/etc/chrony.conf", "-"),
            ("/usr/bin/+new", "x"),
            ("/usr/bin/.wh..wh..opq", ""),
            ("/out", &escape),
            ("/out/a", "y"),
        ]);

        for (members, has_whiteouts) in [(base(), false), (upper, true)] {
            let tar = archive::tar(&members).unwrap();
            assert_eq!(layer(&tar[..], root.path()).unwrap(), has_whiteouts);
        }

        let exists = |path: &str| root.path().join(path).exists();
        assert!(exists("usr/etc/passwd"));
        assert!(exists("usr/bin/+new"));
        assert!(!exists("usr/etc/chrony.conf"));
        assert!(!exists("usr/bin/tool"));
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
