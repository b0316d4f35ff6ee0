//! What a node will not take. Each check runs before any drain, and its refusal names the cure.
//!
//! `staging` asks before a download, and `examine` after it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::ownership;
use crate::api::{count, some_of};
use crate::config::paths;
use crate::host::Host;
use crate::host::backend::{Layering, Refused};
use crate::host::files::{FileState, Files};
use crate::host::root::{Found, NotADirectory, Root};
use crate::host::tree::{self, in_tree};
use crate::image::bootable::NO_KERNEL;
use crate::image::record::Record;
use crate::plan::daemon::journal::{Original, Revision};
use crate::plan::layering::Requests;

pub fn check_image(host: &Host, booted: &Root, next: &Root, record: Option<&Record>) -> Result<()> {
    ensure!(
        tree::has_kernel(next)?,
        Refused(format!("the image: {NO_KERNEL}"))
    );

    // The guard's units are in /etc, and would be gone in the very boot that needs them.
    for (what, tree) in [("this host", booted), ("the image", next)] {
        ensure!(
            !tree::has_transient_etc(tree)?,
            Refused(format!(
                "{what} has a transient /etc, so nothing could bring the node back from a bad \
                 image; turn off etc.transient in ostree's prepare-root.conf"
            ))
        );
    }

    if record.is_some_and(|record| record.fips) {
        ensure!(
            host.is_fips()?,
            Refused(
                "spec.fips is true, and this host was not installed in FIPS mode; reinstall it, \
                 or remove that field"
                    .to_owned()
            )
        );
    }

    Ok(())
}

pub fn check_bound_images(backend: &str, booted: &Root, next: &Root) -> Result<()> {
    if backend != "bootc" {
        let known = booted.list(tree::BOUND_IMAGES)?;
        let mut added = next.list(tree::BOUND_IMAGES)?;
        added.retain(|name| !known.contains(name));
        ensure!(
            added.is_empty(),
            Refused(format!(
                "the image binds {} in {}, and {backend} does not pull bound images; let their \
                 units pull them",
                some_of(&added, 3),
                tree::BOUND_IMAGES
            ))
        );
    }

    Ok(())
}

/// An append starts from the image's copy of a file, so its first arrival would replace the node's
/// own.
pub fn check_appends(
    host: &Host,
    booted: &Root,
    current: Option<&Revision>,
    record: Option<&Record>,
    files: &Files,
) -> Result<()> {
    let entries = record.iter().flat_map(|record| &record.entries);
    let is_managed = |path: &str| current.is_some_and(|current| current.files.contains_key(path));

    for (path, _) in entries.filter(|(path, entry)| entry.appended && !is_managed(path)) {
        let Some(FileState::File { sha256, .. }) = files.get(path) else {
            continue;
        };
        let mut wanted = Vec::new();
        std::io::copy(&mut host.stored(sha256)?, &mut wanted)?;

        let own = host.root.read(path)?.unwrap_or_default();
        let images = booted.read(&in_tree(path))?.unwrap_or_default();
        let lost = &(&lines(&own) - &lines(&images)) - &lines(&wanted);

        ensure!(
            lost.is_empty(),
            Refused(format!(
                "a config appends to {path}, which would drop {} that only this node has; use a \
                 drop-in, sysusers.d or a mount unit, or declare the whole file",
                count(lost.len(), "line")
            ))
        );
    }

    Ok(())
}

/// What the node has of its own must leave room for each managed path. ostree would find a clash
/// in `/etc` only at the reboot.
pub fn check_clashes(host: &Host, booted: &Root, revision: &Revision) -> Result<()> {
    let wanted = revision.wanted();
    let is_nodes_own = |path: &str| {
        let is_images = ownership::is_images(host, booted, path, &host.node(path, false)?)?;

        anyhow::Ok(!wanted.contains_key(path) && !is_images)
    };

    let mut checked = BTreeSet::new();
    for (path, state) in &revision.files {
        if *state == FileState::Absent || !path.starts_with('/') {
            continue;
        }

        for above in paths::ancestors(path).take_while(|above| checked.insert(*above)) {
            let is_in_the_way = !matches!(host.root.find(above)?, None | Some(Found::Directory(_)));
            ensure!(
                !is_in_the_way || !is_nodes_own(above)?,
                Refused(NotADirectory(above.to_owned()).to_string())
            );
        }

        if matches!(state, FileState::File { .. } | FileState::Link { .. }) {
            for inner in files_beneath(&host.root, path)? {
                ensure!(
                    !is_nodes_own(&inner)?,
                    Refused(format!(
                        "{path} is a directory on this node and not in the image, and holds \
                         {inner}, which laminate does not manage; move that away"
                    ))
                );
            }
        }
    }

    Ok(())
}

/// All but the directories.
fn files_beneath(root: &Root, directory: &str) -> Result<Vec<String>> {
    let mut files = Vec::new();

    for name in root.list(directory)? {
        let path = format!("{directory}/{name}");
        match root.find(&path)? {
            Some(Found::Directory(_)) => files.extend(files_beneath(root, &path)?),
            _ => files.push(path),
        }
    }
    Ok(files)
}

/// The original's own layering comes back. Any other would be lost.
pub fn check_restore(layering: &Layering, original: Option<&Original>) -> Result<()> {
    let recorded = original.and_then(|original| original.layered_commit.as_ref());

    ensure!(
        recorded == Some(&layering.deployment.checksum),
        Refused(
            "packages were layered on this host after laminate took it, and a restore would \
            drop them; disable the pool without --restore"
                .to_owned()
        )
    );
    Ok(())
}

/// A package that was applied live is in no deployment that the node could go back to.
pub fn check_not_live(requests: &Requests) -> Result<()> {
    let why =
        "packages were applied live on this host, and going back from an image would lose them";

    ensure!(
        !requests.is_live,
        Refused(format!("{why}; drain the node and reboot it once"))
    );
    Ok(())
}

/// An image that was built elsewhere may have any record.
pub fn check_path(path: &str) -> Result<()> {
    let is_sound = paths::clean(path).is_ok_and(|clean| clean == path)
        && paths::check_not_reserved(path).is_ok();

    ensure!(
        is_sound,
        Refused(format!(
            "the image's record names {path:?}, which no config may"
        ))
    );
    Ok(())
}

fn lines(bytes: &[u8]) -> BTreeSet<&[u8]> {
    bytes
        .split(|byte| *byte == b'\n')
        .filter(|line| !line.is_empty())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: (&str, &str) = ("/usr/lib/modules/6.12/vmlinuz", "");
    const TRANSIENT: (&str, &str) = (
        "/usr/lib/ostree/prepare-root.conf",
        "[etc]\ntransient = true",
    );
    const BOUND: (&str, &str) = ("/usr/lib/bootc/bound-images.d/agent.image", "");

    #[test]
    fn packages_that_were_applied_live_need_a_reboot_first() {
        let booted = Requests {
            packages: ["kubelet".to_owned()].into(),
            ..Requests::default()
        };
        let live = Requests {
            is_live: true,
            ..booted.clone()
        };

        assert!(check_not_live(&booted).is_ok());
        assert!(
            check_not_live(&live)
                .unwrap_err()
                .downcast::<Refused>()
                .unwrap()
                .0
                .ends_with("reboot it once")
        );
    }

    fn refusal(backend: &str, booted: &[(&str, &str)], next: &[(&str, &str)]) -> String {
        let (_booted_directory, booted) = Host::temporary(booted);
        let (_next_directory, next) = Host::temporary(next);

        let checked = check_image(&booted, &booted.root, &next.root, None)
            .and_then(|()| check_bound_images(backend, &booted.root, &next.root));
        checked.err().map_or(String::new(), |error| {
            error.downcast::<Refused>().unwrap().0
        })
    }

    #[test]
    fn an_image_needs_a_kernel_and_a_lasting_etc() {
        assert_eq!(refusal("ostree", &[], &[KERNEL]), "");
        assert!(refusal("ostree", &[], &[]).contains("no kernel"));
        assert!(
            refusal("ostree", &[], &[KERNEL, TRANSIENT])
                .starts_with("the image has a transient /etc")
        );
        assert!(
            refusal("ostree", &[TRANSIENT], &[KERNEL])
                .starts_with("this host has a transient /etc")
        );
    }

    #[test]
    fn only_bootc_takes_a_new_bound_image() {
        assert!(refusal("rpm-ostree", &[], &[KERNEL, BOUND]).contains("agent.image"));
        assert_eq!(refusal("rpm-ostree", &[BOUND], &[KERNEL, BOUND]), "");
        assert_eq!(refusal("bootc", &[], &[KERNEL, BOUND]), "");
    }
}
