//! Bringing a node the files that a container build put in `/var`, where ostree updates nothing.
//!
//! They are set when the image changes them, and are not watched for drift: a network plugin writes
//! to `/opt/cni/bin`, and a service to its state. Programs, in `/opt` and `/usr/local`, follow the
//! image. Any other file does so only until the node changes it, as in `/etc`.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::refusals;
use crate::api::some_of;
use crate::config::paths;
use crate::host::Host;
use crate::host::backend::Refused;
use crate::host::files::{FileState, Files};
use crate::host::root::{Meta, Root};
use crate::image::record::{Kind, Record};

const PROGRAMS: [&str; 2] = ["/var/opt/", "/var/usrlocal/"];

#[derive(Clone, Copy)]
pub struct Sides<'a> {
    pub old: Option<&'a Record>,
    pub new: Option<&'a Record>,
    /// What the node had before laminate replaced it.
    pub original: &'a Files,
    /// What a config has just let go of.
    pub released: &'a Files,
}

#[derive(Default)]
pub struct Changes {
    pub files: Files,
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq)]
enum Action {
    Nothing,
    Write,
    Remove,
    /// The image's file does not arrive.
    KeepTheNodes,
}

/// Copies what must be written from `tree` into the host's store.
pub fn changes(host: &Host, tree: &Root, sides: Sides<'_>) -> Result<Changes> {
    let records = [sides.old, sides.new].into_iter().flatten();
    let all: BTreeSet<&String> = records.flat_map(|record| record.built.keys()).collect();
    let mut changes = Changes::default();
    let mut kept = Vec::new();

    for path in all {
        let old = listed(sides.old, path);
        let new = listed(sides.new, path);
        let is_beneath_kept = kept
            .iter()
            .any(|above: &&String| paths::within(path, above));
        if old == new || is_beneath_kept {
            continue;
        }

        refusals::check_path(path)?;
        let found = if sides.released.contains_key(path) {
            FileState::Absent
        } else {
            host.node(path, false)?
        };

        let node = match decide(path, &old, &new, &found) {
            Action::Nothing => continue,
            Action::Write => stored(host, tree, path, new)?,
            Action::Remove => sides
                .original
                .get(path)
                .cloned()
                .unwrap_or(FileState::Absent),
            Action::KeepTheNodes => {
                kept.push(path);
                continue;
            }
        };
        changes.files.insert(path.clone(), node);
    }

    if !kept.is_empty() {
        changes.warnings.push(format!(
            "it keeps its own {} in place of the build's; declare in a MachineConfig what must be \
             the same everywhere",
            some_of(&kept, 3)
        ));
    }
    Ok(changes)
}

/// `old` and `new` differ.
fn decide(path: &str, old: &FileState, new: &FileState, found: &FileState) -> Action {
    let is_program = PROGRAMS.iter().any(|directory| path.starts_with(directory));

    match (old, new, found) {
        _ if found == new => Action::Nothing,
        (_, FileState::Parent { .. }, FileState::Directory { .. }) => Action::Nothing,
        // It goes only if it is empty.
        (FileState::Parent { .. }, FileState::Absent, FileState::Directory { .. }) => {
            Action::Remove
        }
        (_, FileState::Absent, _) if found == old => Action::Remove,
        (_, FileState::Absent, _) => Action::Nothing,
        (_, _, FileState::Absent) => Action::Write,
        _ if found == old => Action::Write,
        (
            _,
            FileState::File { .. } | FileState::Link { .. },
            FileState::File { .. } | FileState::Link { .. },
        ) if is_program => Action::Write,
        (FileState::Parent { .. }, _, FileState::Directory { .. }) if is_program => Action::Write,
        _ => Action::KeepTheNodes,
    }
}

fn listed(record: Option<&Record>, path: &str) -> FileState {
    let Some(entry) = record.and_then(|record| record.built.get(path)) else {
        return FileState::Absent;
    };
    let meta = Meta::of(entry);

    match &entry.kind {
        Kind::File { sha256 } => FileState::File {
            sha256: sha256.clone(),
            meta,
        },
        Kind::Link { target } => FileState::Link {
            target: target.clone(),
            meta,
        },
        _ => FileState::Parent { meta },
    }
}

fn stored(host: &Host, tree: &Root, path: &str, wanted: FileState) -> Result<FileState> {
    let sha256 = match &wanted {
        FileState::File { sha256, .. } => sha256,
        // Unlike a parent, it may take the place of a file.
        FileState::Parent { meta } => return Ok(FileState::Directory { meta: *meta }),
        _ => return Ok(wanted),
    };

    // Before ostree 2024.3, rpm-ostree and bootc move an image's /var to the second.
    for place in [path.to_owned(), format!("/usr/share/factory{path}")] {
        let state = host.node_in(tree, &place, true)?;
        if matches!(state, FileState::File { sha256: found, .. } if found == *sha256) {
            return Ok(wanted);
        }
    }

    bail!(Refused(format!(
        "the build made {path}, and the host's import of the image left it out; install it under \
         /usr"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(word: &str) -> FileState {
        let meta = Meta::root(0o755);
        match word {
            "-" => FileState::Absent,
            "parent" => FileState::Parent { meta },
            "directory" => FileState::Directory { meta },
            text => FileState::File {
                sha256: text.into(),
                meta,
            },
        }
    }

    #[test]
    fn programs_follow_the_image_and_state_stays_the_nodes() {
        for (old, new, found, program, state) in [
            ("-", "v1", "-", Action::Write, Action::Write),
            ("v1", "v2", "v1", Action::Write, Action::Write),
            ("v1", "v2", "own", Action::Write, Action::KeepTheNodes),
            ("v1", "v2", "v2", Action::Nothing, Action::Nothing),
            ("v1", "-", "v1", Action::Remove, Action::Remove),
            ("v1", "-", "own", Action::Nothing, Action::Nothing),
            ("-", "parent", "directory", Action::Nothing, Action::Nothing),
            (
                "-",
                "parent",
                "own",
                Action::KeepTheNodes,
                Action::KeepTheNodes,
            ),
            (
                "-",
                "v1",
                "directory",
                Action::KeepTheNodes,
                Action::KeepTheNodes,
            ),
            ("parent", "-", "directory", Action::Remove, Action::Remove),
        ] {
            let actions = ["/var/opt/a", "/var/lib/a"]
                .map(|path| decide(path, &node(old), &node(new), &node(found)));
            assert_eq!(
                actions,
                [program, state],
                "{old} to {new}, with {found} on the node"
            );
        }
    }
}
