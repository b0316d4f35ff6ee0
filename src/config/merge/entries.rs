//! Turns merged files, directories, links and units into the entries of a rendered config.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytes::Bytes;

use crate::config::budget::Budget;
use crate::config::decode::{File, Link, Node, NodeKind, Unit};
use crate::config::paths::MASK_TARGET;
use crate::config::rendered::{Entry, Kind};
use crate::config::source::Fetched;

pub fn of_node(node: Node, fetched: &Fetched, budget: &mut Budget) -> Result<Entry> {
    let kind = match node.kind {
        NodeKind::File(file) => file_kind(file, fetched, budget)?,
        NodeKind::Directory => Kind::Directory,
        NodeKind::Link(link) => link_kind(link)?,
    };
    let entry = Entry {
        kind,
        mode: node.mode,
        user: node.user,
        group: node.group,
    };

    Ok(entry.normalised())
}

/// The ways in which an entry may not do what its author expects.
pub fn warnings(path: &str, entry: &Entry) -> Vec<String> {
    let Kind::Appended(bytes) = &entry.kind else {
        return Vec::new();
    };

    let mut warnings = Vec::new();
    if bytes.is_empty() {
        let problem = "has no contents.source, so it keeps the base's bytes or is empty";
        warnings.push(problem.to_owned());
    }
    if let Some(cure) = alternative_to_appending(path) {
        warnings.push(format!(
            "this appends to the image's copy, \
             and a node with lines of its own there will refuse it; {cure}"
        ));
    }

    warnings
}

/// Adds a unit's file or mask, and its drop-ins.
///
/// As on an MCO node, a unit wins over a file at its path. One that only removes something
/// leaves such a file alone. Returns the paths where its text took the place of something else.
pub fn add_unit(entries: &mut BTreeMap<String, Entry>, unit: &Unit) -> Vec<String> {
    let mut overridden = Vec::new();

    if let Some(file) = unit_file(unit.contents.as_deref()) {
        overridden.extend(replace(entries, unit.path(), file));
    }

    if unit.is_masked() {
        let mask = Kind::Link(MASK_TARGET.to_owned());
        entries.insert(unit.path(), Entry::plain(mask));
    } else if unit.mask == Some(false) {
        entries
            .entry(unit.path())
            .or_insert(Entry::plain(Kind::Unmasked));
    }

    for (name, contents) in &unit.dropins {
        let path = unit.dropin_path(name);
        if let Some(file) = unit_file(contents.as_deref()) {
            overridden.extend(replace(entries, path, file));
        } else {
            entries.entry(path).or_insert(Entry::plain(Kind::Absent));
        }
    }

    overridden
}

/// Returns the path if something different was declared there.
fn replace(entries: &mut BTreeMap<String, Entry>, path: String, file: Entry) -> Option<String> {
    let declared = entries.insert(path.clone(), file)?;

    (declared.kind != entries[&path].kind).then_some(path)
}

fn file_kind(file: File, fetched: &Fetched, budget: &mut Budget) -> Result<Kind> {
    let is_emptied = file.overwrite == Some(true) && file.append.is_empty();
    let replaces_base = file.contents.is_some() || is_emptied;

    let mut parts = Vec::new();
    for source in file.contents.into_iter().chain(file.append) {
        parts.push(source.into_bytes(fetched, budget)?);
    }
    let bytes = match &parts[..] {
        // Shared, not copied.
        [only] => only.clone(),
        _ => Bytes::from(parts.concat()),
    };

    if replaces_base {
        Ok(Kind::File(bytes))
    } else {
        Ok(Kind::Appended(bytes))
    }
}

fn link_kind(link: Link) -> Result<Kind> {
    let target = link.target.context("the link has no target; add one")?;

    if link.hard == Some(true) {
        Ok(Kind::HardLink(target))
    } else {
        Ok(Kind::Link(target))
    }
}

/// Empty contents make no file.
fn unit_file(contents: Option<&str>) -> Option<Entry> {
    match contents {
        None | Some("") => None,
        Some(text) => Some(Entry::plain(Kind::File(text.to_owned().into()))),
    }
}

/// Installers write these files on each machine, and an append starts from the image's copy.
fn alternative_to_appending(path: &str) -> Option<&'static str> {
    match path {
        "/etc/passwd" | "/etc/group" => Some("declare the account in a file in /etc/sysusers.d"),
        "/etc/fstab" => Some("declare a mount unit"),
        _ => None,
    }
}
