//! Lays a layer's tar over a directory, in the shape that ostree deploys.
//!
//! The directory is private to this process, so a path that was resolved inside it stays inside it.

use std::collections::HashSet;
use std::fs;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tar::EntryType;

use crate::config::paths;
use crate::image::archive::{self, OPAQUE, WHITEOUT};

/// Says whether the layer has whiteouts.
pub fn layer(tar: impl Read, tree: &Path) -> Result<bool> {
    let (mut written, mut removes): (HashSet<PathBuf>, bool) = (HashSet::new(), false);
    for entry in tar::Archive::new(tar).entries()? {
        let mut entry = entry?;
        let Some(name) = archive::path_of(&entry.path_bytes()) else {
            continue;
        };
        let path = locate(tree, &name)?;
        let directory = path.parent().unwrap_or(tree);
        let file_name = paths::split(&name).1;
        // A whiteout acts on lower layers only.
        if file_name == OPAQUE {
            clear(directory, &written)?;
        } else if let Some(hidden) = file_name
            .strip_prefix(WHITEOUT)
            .filter(|hidden| !matches!(*hidden, "" | "." | ".."))
        {
            Some(directory.join(hidden))
                .filter(|hidden| !written.contains(hidden))
                .map_or(Ok(()), |hidden| remove(&hidden))?;
        } else {
            place(&mut entry, tree, &path).with_context(|| format!("unpacking {name}"))?;
            let fresh: Vec<PathBuf> = path
                .ancestors()
                .take_while(|above| !written.contains(*above))
                .map(Path::to_owned)
                .collect();
            written.extend(fresh);
            continue;
        }
        removes = true;
    }
    Ok(removes)
}

/// Drops the copy of the repository that an ostree-made image carries, and what a container run leaves.
pub fn finish(tree: &Path) -> Result<()> {
    for directory in ["sysroot", "run", "tmp"]
        .map(|name| tree.join(name))
        .iter()
        .filter(|path| is_directory(path))
    {
        clear(directory, &HashSet::new())?;
    }
    Ok(())
}

pub fn remove(path: &Path) -> Result<()> {
    match if is_directory(path) {
        fs::remove_dir_all(path)
    } else {
        fs::remove_file(path)
    } {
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
        match spared.contains(&path) {
            false => remove(&path)?,
            true if is_directory(&path) => clear(&path, spared)?,
            true => {}
        }
    }
    Ok(())
}

/// Where an image's path is in the tree, with links on the way followed as in a chroot.
fn locate(tree: &Path, path: &str) -> Result<PathBuf> {
    let stored = |path: &str| {
        if paths::within(path, "/etc") {
            format!("/usr{path}")
        } else {
            path.to_owned()
        }
    };
    let link_at = |path: &str| {
        fs::read_link(tree.join(stored(path).trim_start_matches('/')))
            .ok()
            .map(|target| target.display().to_string())
    };
    if link_at("/usr").is_some() || link_at("/etc").is_some() {
        bail!("the image's /usr or /etc is a link, so it is not a bootable image");
    }
    Ok(tree.join(stored(&paths::resolve(path, false, link_at)?).trim_start_matches('/')))
}

fn place(entry: &mut tar::Entry<'_, impl Read>, tree: &Path, path: &Path) -> Result<()> {
    let (kind, mode, (uid, gid)) = (
        entry.header().entry_type(),
        entry.header().mode()?,
        archive::owner(entry.header()),
    );
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let attributes = archive::attributes(entry)?;
    for missing in path
        .ancestors()
        .skip(1)
        .take_while(|above| !is_directory(above))
        .collect::<Vec<_>>()
        .into_iter()
        .rev()
    {
        fs::create_dir(missing)
            .and_then(|()| fs::set_permissions(missing, PermissionsExt::from_mode(0o755)))?;
    }
    // A file of a checkout is a hard link into the repository, and must never be written through.
    if !(kind.is_dir() && is_directory(path)) {
        remove(path)?;
    }
    match kind {
        EntryType::Directory => fs::create_dir_all(path)?,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            std::io::copy(entry, &mut fs::File::create_new(path)?)?;
        }
        EntryType::Symlink => symlink(
            <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&target),
            path,
        )?,
        EntryType::Link => {
            return Ok(fs::hard_link(
                locate(
                    tree,
                    &archive::path_of(&target).context("its target climbs")?,
                )?,
                path,
            )?);
        }
        // ostree holds no devices or pipes.
        _ => return Ok(()),
    }
    lchown(path, Some(uid), Some(gid))?;
    if kind != EntryType::Symlink {
        fs::set_permissions(path, PermissionsExt::from_mode(mode & 0o7777))?;
    }
    if let Some(capabilities) = attributes.get("security.capability") {
        rustix::fs::lsetxattr(
            path,
            "security.capability",
            capabilities,
            rustix::fs::XattrFlags::empty(),
        )?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::tests::{base, tree};

    #[test]
    fn whiteouts_act_on_lower_layers_and_links_stay_inside() {
        let (root, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let escape = format!("-> {}", outside.path().display());
        let upper = tree(&[
            ("/etc/chrony.conf", "-"),
            ("/usr/bin/+new", "x"),
            ("/usr/bin/.wh..wh..opq", ""),
            ("/out", &escape),
            ("/out/a", "y"),
        ]);
        for (members, removes) in [(base(), false), (upper, true)] {
            assert_eq!(
                layer(&archive::tar(&members).unwrap()[..], root.path()).unwrap(),
                removes
            );
        }
        let exists = |path: &str| root.path().join(path).exists();
        assert!(
            exists("usr/etc/passwd")
                && exists("usr/bin/+new")
                && !exists("usr/etc/chrony.conf")
                && !exists("usr/bin/tool")
        );
        assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
    }
}
