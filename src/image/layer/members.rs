//! Turns placed entries into the members of the layer's tar, and adds those that no config
//! declares: laminate's own files, and parent directories.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::tmpfiles;
use crate::config::paths;
use crate::config::rendered::DIRECTORY_MODE;
use crate::image::archive::{Body, Member, Members, ROOT};
use crate::image::built;
use crate::image::facts::{Facts, Shape};
use crate::image::record::{self, Entry, Kind, Record};
use crate::image::view::View;

const BOOTC_ARGUMENTS: &str = "/usr/lib/bootc/kargs.d/laminate.toml";

pub fn of_entries(view: &View<'_>) -> Members {
    let mut members = Members::new();

    for (path, entry) in &view.entries {
        if let Some(body) = body(view, path, entry) {
            let member = Member {
                body,
                mode: entry.mode,
                owner: entry.owner(),
            };
            members.insert(record::carried_at(path), member);
        }
    }

    members
}

/// `None` for what takes no room in the layer.
fn body(view: &View<'_>, path: &str, entry: &Entry) -> Option<Body> {
    match &entry.kind {
        Kind::File { sha256 } => view.contents.get(sha256).cloned().map(Body::File),
        Kind::Directory | Kind::Parent => Some(Body::Directory),
        Kind::Link { target } => Some(Body::Link(target.clone())),
        Kind::Absent if !record::is_in_var(path) && view.base.get(path).is_some() => {
            Some(Body::Whiteout)
        }
        Kind::Absent | Kind::Secret { .. } => None,
    }
}

/// Gives a container build the `/var` that a booted node would have.
pub fn add_var_for_build(members: &mut Members, view: &View<'_>) {
    members.extend(built::scaffolding(view.base));

    for path in view.entries.keys() {
        if record::is_in_var(path)
            && let Some(carried) = members.get(&record::carried_at(path))
        {
            members.insert(path.clone(), carried.clone());
        }
    }
}

/// Adds the record, and the files that tell systemd and bootc of it.
pub fn add_generated_files(members: &mut Members, record: &Record, base: &Facts) -> Result<()> {
    let json = serde_json::to_vec(record)?;
    members.insert(record::PATH.to_owned(), Member::file(json));

    // Even when empty, if a config layer further down has lines that must no longer apply.
    let lines = tmpfiles::lines(record);
    if !lines.is_empty() || base.get(tmpfiles::PATH).is_some() {
        members.insert(tmpfiles::PATH.to_owned(), Member::file(lines));
    }

    // Even when empty: bootc removes no argument if an image lacks the directory.
    if base.get("/usr/bin/bootc").is_some() {
        let settings = BTreeMap::from([("kargs", &record.kernel_arguments)]);
        let toml = toml::to_string(&settings)?;
        members.insert(BOOTC_ARGUMENTS.to_owned(), Member::file(toml));
    }

    Ok(())
}

/// Every parent is spelt out, as the base has it: an implied one would reset its mode.
pub fn add_parents(members: &mut Members, base: &Facts) {
    let mut missing = BTreeSet::new();
    for path in members.keys() {
        for parent in paths::ancestors(path) {
            // Whatever is above these is found from them.
            if members.contains_key(parent) || missing.contains(parent) {
                break;
            }
            missing.insert(parent.to_owned());
        }
    }

    for path in missing {
        let directory = parent_directory(&path, base);
        members.insert(path, directory);
    }
}

fn parent_directory(path: &str, base: &Facts) -> Member {
    match base.get(path) {
        Some(fact) if fact.shape == Shape::Directory => Member::directory(fact.mode, fact.owner),
        // It is closed, since its files have lost the protection of their own directories.
        _ if path == record::VAR_STASH => Member::directory(0o700, ROOT),
        _ => Member::directory(DIRECTORY_MODE, ROOT),
    }
}
