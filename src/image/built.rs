//! What a container build added to a base, and how each part of it reaches a node.
//!
//! An update replaces `/usr` and merges `/etc`. It leaves `/var` alone, where `/opt` and
//! `/usr/local` also lead, and a node keeps its own `/etc/passwd`. The config layer therefore lists
//! the build's files in `/var` for the daemon, and declares its accounts to `systemd-sysusers`.

use std::collections::BTreeMap;

use anyhow::Result;

use super::archive::{Member, Members, ROOT};
use super::facts::{Fact, Facts, Shape};
use super::record::{self, Entry, Kind};
use super::sysusers::{self, Tables};
use super::view::View;
use crate::api::some_of;
use crate::config::paths;
use crate::config::rendered::{DIRECTORY_MODE, FILE_MODE};

const ACCOUNTS: &str = "/usr/lib/sysusers.d/00-laminate-build.conf";

/// What a booted host has behind its links into `/var`, and an image lacks.
const MADE_AT_BOOT: [&str; 12] = [
    "/home",
    "/mnt",
    "/opt",
    "/root",
    "/srv",
    "/usr/local",
    "/usr/local/bin",
    "/usr/local/etc",
    "/usr/local/lib",
    "/usr/local/libexec",
    "/usr/local/sbin",
    "/usr/local/share",
];

/// What package managers and tools leave behind in a build.
const LEFTOVERS: [&str; 14] = [
    "/var/cache/apt",
    "/var/cache/dnf",
    "/var/cache/libdnf5",
    "/var/cache/rpm-ostree",
    "/var/cache/yum",
    "/var/lib/apt",
    "/var/lib/dnf",
    "/var/lib/dpkg",
    "/var/lib/laminate",
    "/var/lib/rhsm",
    "/var/lib/rpm",
    "/var/roothome/.cache",
    "/var/run",
    "/var/tmp",
];

/// A service may need its directory in these, but not the build's own logs and caches.
const DIRECTORIES_ONLY: [&str; 2] = ["/var/cache", "/var/log"];

/// Directories to add before a build, so that its steps can write to `/opt` and the like.
pub fn scaffolding(base: &Facts) -> Members {
    let mut members = Members::new();

    for path in MADE_AT_BOOT {
        let Ok(target) = paths::resolve(path, true, |path| base.link_at(path)) else {
            continue;
        };

        if record::is_in_var(&target) && base.get(&target).is_none() {
            let mode = if path == "/root" {
                0o700
            } else {
                DIRECTORY_MODE
            };
            members.insert(target, Member::directory(mode, ROOT));
        }
    }

    members
}

/// Returns the entries for the record's `built`, and warns of what cannot arrive.
/// `view` lies over the build's result, and `base` is what the build started from.
pub fn carry(view: &mut View<'_>, base: &Facts) -> Result<BTreeMap<String, Entry>> {
    declare_accounts(view, base)?;
    warn_of_passwords(view, base);
    warn_of_dropped_files(view, base);

    Ok(entries_in_var(view, base))
}

fn entries_in_var(view: &mut View<'_>, base: &Facts) -> BTreeMap<String, Entry> {
    let scaffolding = scaffolding(base);
    let mut entries = BTreeMap::new();
    let mut lost = Vec::new();

    for (path, fact) in view.base.beneath("/var") {
        let is_from_build = is_changed(base, path, &fact) && !scaffolding.contains_key(path);
        let is_declared = view.entries.contains_key(path);
        if !is_from_build || is_declared || is_leftover(path, &fact) {
            continue;
        }

        match entry_of(&fact) {
            Some(entry) if is_printable(path) => {
                entries.insert(path.to_owned(), entry);
                if !fact.attributes.is_empty() {
                    lost.push(path);
                }
            }
            _ => lost.push(path),
        }
    }

    if !lost.is_empty() {
        view.warnings.push(format!(
            "the build made {}, and in /var no device, pipe, unprintable name or \
             extended attribute reaches nodes; install it under /usr",
            some_of(&lost, 3)
        ));
    }

    entries
}

/// buildah mounts its own `/etc/resolv.conf` over each step, and earlier releases let it mount
/// the other two as well. A step that writes one of them then changes nothing.
pub fn unwritten_mounts(dockerfile: &str, base: &Facts, image: &Facts) -> Vec<String> {
    let cures = [
        ("/etc/hostname", "run `laminate rebuild`"),
        ("/etc/hosts", "run `laminate rebuild`"),
        ("/etc/resolv.conf", "write it with a MachineConfig"),
    ];

    let mut warnings = Vec::new();
    for (path, cure) in cures {
        if names_path(dockerfile, path) && base.get(path) == image.get(path) {
            warnings.push(format!(
                "the Dockerfile names {path}, and the build left it unchanged; \
                 if a step writes it, {cure}"
            ));
        }
    }

    warnings
}

fn names_path(dockerfile: &str, path: &str) -> bool {
    let ends_word = |c: char| c.is_whitespace() || "\"';&|".contains(c);

    dockerfile
        .split(ends_word)
        .any(|word| word.trim_start_matches('>') == path)
}

fn is_changed(base: &Facts, path: &str, fact: &Fact) -> bool {
    base.get(path).as_ref() != Some(fact)
}

fn is_leftover(path: &str, fact: &Fact) -> bool {
    let is_log_or_cache =
        fact.shape != Shape::Directory && paths::within_any(path, &DIRECTORIES_ONLY);

    is_log_or_cache || paths::within_any(path, &LEFTOVERS)
}

/// Facts hold the replacement character where a name had bytes that they cannot.
fn is_printable(path: &str) -> bool {
    paths::clean(path).is_ok() && !path.contains(char::REPLACEMENT_CHARACTER)
}

fn entry_of(fact: &Fact) -> Option<Entry> {
    let kind = match fact.shape {
        Shape::File => Kind::File {
            sha256: fact.detail.clone(),
        },
        Shape::Link => Kind::Link {
            target: fact.detail.clone(),
        },
        Shape::Directory => Kind::Parent,
        _ => return None,
    };

    Some(Entry::new(kind, fact.mode, fact.owner))
}

fn declare_accounts(view: &mut View<'_>, base: &Facts) -> Result<()> {
    let tables = |facts: &Facts| Tables {
        passwd: text(facts, "/etc/passwd"),
        group: text(facts, "/etc/group"),
    };
    let additions = sysusers::additions(&tables(base), &tables(view.base));
    if additions.is_empty() {
        return Ok(());
    }

    let file = view.store_file(additions.into());

    view.put(ACCOUNTS.to_owned(), Entry::new(file, FILE_MODE, ROOT))
}

fn warn_of_passwords(view: &mut View<'_>, base: &Facts) {
    let before = text(base, "/etc/shadow");
    let after = text(view.base, "/etc/shadow");

    for row in sysusers::rows(&after) {
        let [user, hash, ..] = row[..] else {
            continue;
        };
        let old_row = sysusers::row(&before, user).unwrap_or_default();

        let is_password = hash.starts_with('$');
        let is_new = old_row.get(1) != Some(&hash);
        if is_password && is_new {
            view.warnings.push(format!(
                "the build set a password for {user}, and nodes keep their own /etc/shadow; \
                 set passwordHash in a MachineConfig"
            ));
        }
    }
}

fn warn_of_dropped_files(view: &mut View<'_>, base: &Facts) {
    let mut dropped = Vec::new();
    for (path, fact) in view.base.beneath("") {
        let is_directory = fact.shape == Shape::Directory;
        if !is_directory && paths::is_dropped_by_ostree(path) && is_changed(base, path, &fact) {
            dropped.push(path);
        }
    }

    if !dropped.is_empty() {
        view.warnings.push(format!(
            "the build made {}, and most ostree hosts drop what is outside /etc, /usr and /var; \
             move it",
            some_of(&dropped, 3)
        ));
    }
}

/// Empty if the facts have no bytes for the path.
fn text(facts: &Facts, path: &str) -> String {
    let content = facts.get(path).and_then(|fact| fact.content);

    String::from_utf8_lossy(&content.unwrap_or_default()).into_owned()
}
