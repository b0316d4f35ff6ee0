//! The paths that pass between a node and laminate as configs come and go.
//!
//! Removing a config leaves what was there before it: the node's own file if it had one, and else
//! the image's. `examine` asks here while it stages a revision, and `attempt` as it begins one.

use std::collections::BTreeSet;

use anyhow::Result;

use super::examine::StateAt;
use crate::api::count;
use crate::config::paths;
use crate::host::Host;
use crate::host::files::{FileState, Files, PASSWORD};
use crate::host::root::Root;
use crate::host::tree::in_tree;
use crate::image::record::Record;
use crate::image::sshd::KEYS_FILE;
use crate::plan::daemon::journal::Revision;

/// Relative to a home directory. sshd reads them unless it is told otherwise.
const OTHER_KEY_FILES: [&str; 2] = [".ssh/authorized_keys", ".ssh/authorized_keys2"];

pub struct Sides<'a> {
    /// `None` until laminate has taken the node over.
    pub current: Option<&'a Revision>,
    /// What the next revision manages.
    pub next: &'a Files,
    pub next_record: Option<&'a Record>,
    /// Each path as laminate first found it.
    pub original: &'a Files,
    pub in_next_image: StateAt<'a>,
}

/// The fields of [`Revision`] of the same names.
#[derive(Default)]
pub struct Handover {
    pub released: Files,
    pub restored: Files,
}

/// What becomes of the paths that the next revision no longer manages.
pub fn handover(host: &Host, sides: &Sides<'_>) -> Result<Handover> {
    let mut handover = Handover::default();
    let Some(current) = sides.current else {
        return Ok(handover);
    };

    for key in answered_for(host, current)? {
        if sides.next.contains_key(key) {
            continue;
        }

        if let Some(own) = current
            .displaced
            .get(key)
            .filter(|own| has_room(sides, key, own))
        {
            handover.restored.insert(key.to_owned(), own.clone());
        } else {
            let state = as_in_image(host, sides, key)?;
            handover.released.insert(key.to_owned(), state);
            release_directories(sides, key, &mut handover.released)?;
        }
    }

    // Those that were restored live are looked after until the next boot.
    for (key, own) in &current.restored {
        if !sides.next.contains_key(key) && has_room(sides, key, own) && host.has(key, own)? {
            handover.restored.insert(key.clone(), own.clone());
        }
    }

    Ok(handover)
}

/// The node's own files at the paths that `to` manages. `found` is what the host has there now.
///
/// What a node has at its take-over is taken for an earlier copy of the same configs, as Ignition
/// or the MCO wrote it. So that is never brought back.
pub fn displaced(
    host: &Host,
    booted_tree: &Root,
    current: Option<&Revision>,
    to: &Revision,
    found: &Files,
) -> Result<Files> {
    let mut displaced = Files::new();
    let Some(current) = current else {
        return Ok(displaced);
    };
    let answered_for = answered_for(host, current)?;

    for (key, wanted) in &to.files {
        if let Some(own) = current.displaced.get(key) {
            displaced.insert(key.clone(), own.clone());
            continue;
        }

        let is_taken =
            !answered_for.contains(key.as_str()) && !matches!(wanted, FileState::Parent { .. });
        if !is_taken || grants_login(key) || is_built(current.record.as_ref(), key) {
            continue;
        }

        if let Some(state) = found.get(key)
            && !matches!(state, FileState::Absent | FileState::Special)
            && (current.restored.contains_key(key) || !is_images(host, booted_tree, key, state)?)
        {
            displaced.insert(key.clone(), state.clone());
        }
    }

    Ok(displaced)
}

/// The node's own directories above what changes in `/etc`. Where an image has such a directory too,
/// ostree would give it the image's mode and owner, and drop it with that image.
pub fn own_directories(
    host: &Host,
    booted_tree: &Root,
    wanted: &Files,
    original: &Files,
) -> Result<Files> {
    let above: BTreeSet<&str> = wanted
        .keys()
        .flat_map(|key| paths::ancestors(key))
        .collect();
    let mut own = Files::new();

    for path in above.into_iter().filter(|path| path.starts_with("/etc/")) {
        let was_made = original.get(path) == Some(&FileState::Absent);
        if was_made || wanted.contains_key(path) {
            continue;
        }

        let found = host.node(path, false)?;
        if matches!(found, FileState::Directory { .. })
            && !is_images(host, booted_tree, path, &found)?
        {
            own.insert(path.to_owned(), found);
        }
    }
    Ok(own)
}

/// Those of the `restored` that a boot must put back. To ostree, one that was the same as the last
/// image's was no change of the node's.
pub fn lost_in_boot(host: &Host, booted_tree: &Root, restored: &Files) -> Result<Files> {
    let mut lost = Files::new();

    for (key, own) in restored {
        let found = host.node(key, false)?;
        if found == FileState::Absent || is_images(host, booted_tree, key, &found)? {
            lost.insert(key.clone(), own.clone());
        }
    }
    Ok(lost)
}

/// Those of the `released` that a boot has brought back, since it was of an earlier revision's image.
pub fn revived_in_boot(host: &Host, booted_tree: &Root, released: &Files) -> Result<Files> {
    let mut revived = Files::new();

    for (key, state) in released {
        let found = host.node(key, false)?;
        if found != FileState::Absent && is_images(host, booted_tree, key, &found)? {
            revived.insert(key.clone(), state.clone());
        }
    }
    Ok(revived)
}

/// Whether this is what ostree has put at a path of `/etc`.
pub fn is_images(host: &Host, booted_tree: &Root, path: &str, found: &FileState) -> Result<bool> {
    if !path.starts_with("/etc/") {
        return Ok(false);
    }

    Ok(host.node_in(booted_tree, &in_tree(path), false)? == *found)
}

/// A warning for each file that lets in keys beside those of the configs.
pub fn other_keys(host: &Host, files: &Files) -> Result<Vec<String>> {
    let homes = files.keys().filter_map(|path| path.strip_suffix(KEYS_FILE));

    let mut warnings = Vec::new();
    for path in homes.flat_map(|home| OTHER_KEY_FILES.map(|file| format!("{home}{file}"))) {
        if files.contains_key(&path) {
            continue;
        }

        let text = host.root.text(&path)?.unwrap_or_default();
        let lines = text.lines().map(str::trim);
        let keys = lines
            .filter(|line| !line.is_empty() && !line.starts_with('#'))
            .count();
        if keys > 0 {
            warnings.push(format!(
                "{path} has {} that no config can revoke; declare that file, empty if need be",
                count(keys, "SSH key")
            ));
        }
    }

    Ok(warnings)
}

/// No password or SSH key ever comes back.
fn grants_login(key: &str) -> bool {
    key.starts_with(PASSWORD) || key == "/etc/shadow" || key.contains("/authorized_keys")
}

fn is_built(record: Option<&Record>, key: &str) -> bool {
    record.is_some_and(|record| record.built.contains_key(key))
}

/// Whether the next revision leaves a place for the node's own file.
fn has_room(sides: &Sides<'_>, key: &str, own: &FileState) -> bool {
    let is_directory = |state: &FileState| {
        matches!(
            state,
            FileState::Directory { .. } | FileState::Parent { .. }
        )
    };

    let mut above = paths::ancestors(key).filter_map(|above| sides.next.get(above));
    let mut beneath = sides.next.range(paths::range_beneath(key));

    above.all(is_directory)
        && (is_directory(own) || beneath.next().is_none())
        && !is_built(sides.next_record, key)
}

fn as_in_image(host: &Host, sides: &Sides<'_>, key: &str) -> Result<FileState> {
    if key.starts_with(PASSWORD) {
        let sha256 = host.keep(Host::NO_PASSWORD.as_bytes())?;
        return Ok(FileState::Password { sha256 });
    }

    (sides.in_next_image)(key)
}

/// The directories that laminate made only for this path go with it, once they are empty.
fn release_directories(sides: &Sides<'_>, key: &str, released: &mut Files) -> Result<()> {
    for above in paths::ancestors(key) {
        let was_made = sides.original.get(above) == Some(&FileState::Absent);
        let mut beneath = sides.next.range(paths::range_beneath(above));
        let is_needed = sides.next.contains_key(above) || beneath.next().is_some();

        if was_made && !is_needed && (sides.in_next_image)(above)? == FileState::Absent {
            released.insert(above.to_owned(), FileState::Absent);
        }
    }

    Ok(())
}

fn answered_for<'a>(host: &Host, current: &'a Revision) -> Result<BTreeSet<&'a str>> {
    let managed = current
        .files
        .iter()
        .filter(|(_, state)| !matches!(state, FileState::Parent { .. }));
    let mut keys: BTreeSet<&str> = managed.map(|(key, _)| key.as_str()).collect();

    // To ostree, a path released live is a local change until a reboot. It follows the image until
    // someone else writes it.
    for (key, state) in &current.released {
        if key.starts_with("/etc/") && host.has(key, state)? {
            keys.insert(key);
        }
    }

    Ok(keys)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::node::Goal;
    use crate::api::reference::ImageRef;
    use crate::host::root::Meta;

    fn revision(files: Files, displaced: Files) -> Revision {
        let fields = json!({
            "goal": Goal::Image(ImageRef::numbered(1)),
            "checksum": "",
            "kernelArguments": [],
            "files": files,
            "released": {},
            "displaced": displaced,
        });

        serde_json::from_value(fields).unwrap()
    }

    fn all(paths: &[&str]) -> Files {
        let link = FileState::Link {
            target: "a".into(),
            meta: Meta::root(0o777),
        };

        paths
            .iter()
            .map(|path| (path.to_string(), link.clone()))
            .collect()
    }

    #[test]
    fn no_login_and_nothing_from_before_the_take_over_is_kept_for_later() {
        let (_directory, host) = Host::temporary(&[]);
        let found = all(&[
            "/etc/own",
            "/etc/shadow",
            "/var/home/core/.ssh/authorized_keys",
        ]);
        let to = revision(found.clone(), Files::new());
        let kept = |current| displaced(&host, &host.root, current, &to, &found).unwrap();

        let current = revision(Files::new(), Files::new());
        assert_eq!(kept(Some(&current)), all(&["/etc/own"]));
        assert_eq!(kept(None), Files::new());
    }

    #[test]
    fn the_nodes_own_file_comes_back_unless_the_next_revision_needs_its_place() {
        let (_directory, host) = Host::temporary(&[]);
        let current = revision(all(&["/etc/a/b"]), all(&["/etc/a/b"]));
        let comes_back = |next: &[&str]| {
            let sides = Sides {
                current: Some(&current),
                next: &all(next),
                next_record: None,
                original: &Files::new(),
                in_next_image: &|_| Ok(FileState::Absent),
            };
            !handover(&host, &sides).unwrap().restored.is_empty()
        };

        assert!(comes_back(&["/etc/a/c"]));
        assert!(!comes_back(&["/etc/a"]));
        assert!(!comes_back(&["/etc/a/b/c"]));
    }

    #[test]
    fn a_boot_puts_back_what_it_lost_and_not_what_someone_has_edited() {
        let (_directory, host) = Host::temporary(&[("/etc/edited", "")]);

        let lost = lost_in_boot(&host, &host.root, &all(&["/etc/edited", "/etc/gone"]));

        assert_eq!(lost.unwrap(), all(&["/etc/gone"]));
    }

    #[test]
    fn keys_in_a_file_that_no_config_has_are_named() {
        let older = "/var/home/core/.ssh/authorized_keys";
        let (_directory, host) = Host::temporary(&[(older, "# mine\n\nssh-ed25519 AAAA\n")]);
        let mut files = Files::from([(format!("/var/home/core/{KEYS_FILE}"), FileState::Absent)]);

        assert!(other_keys(&host, &files).unwrap()[0].starts_with(&format!("{older} has 1 ")));

        files.insert(older.to_owned(), FileState::Absent);
        assert_eq!(other_keys(&host, &files).unwrap(), [""; 0]);
    }
}
