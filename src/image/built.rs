//! What a container build added to a base, and how each part of it reaches a node.
//!
//! An update replaces `/usr` and merges `/etc`. It leaves `/var` alone, where `/opt` and
//! `/usr/local` also lead, and a node keeps its own `/etc/passwd`. The config layer therefore lists
//! the build's files in `/var` for the daemon, and declares its accounts to `systemd-sysusers`.

use std::collections::BTreeMap;

use anyhow::Result;

use super::archive::{Body, Member};
use super::facts::{Fact, Facts, Shape};
use super::record::{Entry, Kind};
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
const LITTER: [&str; 14] = [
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
pub fn scaffolding(base: &Facts) -> BTreeMap<String, Member> {
    let link_at = |path: &str| {
        base.get(path)
            .filter(|fact| fact.shape == Shape::Link)
            .map(|fact| fact.detail)
    };
    let mut members = BTreeMap::new();

    for path in MADE_AT_BOOT {
        let Ok(target) = paths::resolve(path, true, link_at) else {
            continue;
        };
        if target.starts_with("/var/") && base.get(&target).is_none() {
            let mode = if path == "/root" {
                0o700
            } else {
                DIRECTORY_MODE
            };
            members.insert(
                target,
                Member {
                    body: Body::Directory,
                    mode,
                    owner: (0, 0),
                },
            );
        }
    }

    members
}

/// Returns the entries for the record's `built`, and warns of what cannot arrive.
/// `view` stands on the build's result.
pub fn carry(view: &mut View<'_>, base: &Facts) -> Result<BTreeMap<String, Entry>> {
    declare_accounts(view, base)?;
    warn_of_top_level(view, base);

    let scaffolding = scaffolding(base);
    let mut built = BTreeMap::new();
    let mut lost = Vec::new();

    for (path, fact) in view.base.beneath("/var") {
        let is_the_builds =
            base.get(path).as_ref() != Some(&fact) && !scaffolding.contains_key(path);
        if !is_the_builds || is_litter(path, &fact) || view.entries.contains_key(path) {
            continue;
        }

        let entry =
            entry_of(&fact).filter(|_| paths::clean(path).is_ok() && !path.contains('\u{fffd}'));
        if entry.is_none() || !fact.attributes.is_empty() {
            lost.push(path);
        }
        built.extend(entry.map(|entry| (path.to_owned(), entry)));
    }

    if !lost.is_empty() {
        view.warnings.push(format!(
            "the build made {}, and in /var no device, pipe, unprintable name or extended attribute reaches nodes; install it under /usr",
            some_of(&lost, 3)
        ));
    }

    Ok(built)
}

/// buildah mounts its own `/etc/resolv.conf` over each step, and earlier releases let it mount
/// the other two as well. A step that writes one of them then changes nothing.
pub fn unwritten_mounts(dockerfile: &str, base: &Facts, image: &Facts) -> Vec<String> {
    let cures = [
        ("/etc/hostname", "run `laminate rebuild`"),
        ("/etc/hosts", "run `laminate rebuild`"),
        ("/etc/resolv.conf", "write it with a MachineConfig"),
    ];
    let is_written = |path: &str| {
        let words: Vec<&str> = dockerfile
            .split(|c: char| c.is_whitespace() || "\"';&|".contains(c))
            .collect();
        let is_named = words
            .iter()
            .any(|word| word.trim_start_matches('>') == path);

        is_named && base.get(path) == image.get(path)
    };

    let unwritten = cures.into_iter().filter(|(path, _)| is_written(path));
    unwritten
        .map(|(path, cure)| {
            format!("the Dockerfile names {path}, and the build left it unchanged; if a step writes it, {cure}")
        })
        .collect()
}

fn is_litter(path: &str, fact: &Fact) -> bool {
    let is_within = |directories: &[&str]| {
        directories
            .iter()
            .any(|directory| paths::within(path, directory))
    };

    is_within(&LITTER) || (fact.shape != Shape::Directory && is_within(&DIRECTORIES_ONLY))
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
    if !additions.is_empty() {
        let file = view.file(additions.into());
        view.put(ACCOUNTS.to_owned(), Entry::new(file, FILE_MODE, (0, 0)))?;
    }

    let before = text(base, "/etc/shadow");
    for row in sysusers::rows(&text(view.base, "/etc/shadow")) {
        if let [user, hash, ..] = row[..]
            && hash.starts_with('$')
            && sysusers::row(&before, user).is_none_or(|old| old.get(1) != Some(&hash))
        {
            view.warnings.push(format!(
                "the build set a password for {user}, and nodes keep their own /etc/shadow; set passwordHash in a MachineConfig"
            ));
        }
    }

    Ok(())
}

fn warn_of_top_level(view: &mut View<'_>, base: &Facts) {
    let is_deployed = |path: &str| {
        ["/etc", "/usr", "/var"]
            .iter()
            .any(|top| paths::within(path, top))
    };
    let is_new = |path: &str, fact: &Fact| {
        fact.shape != Shape::Directory && base.get(path).as_ref() != Some(fact)
    };

    let files = view
        .base
        .beneath("")
        .filter(|(path, _)| !is_deployed(path) && !paths::is_volatile(path));
    let stray: Vec<&str> = files
        .filter(|(path, fact)| is_new(path, fact))
        .map(|(path, _)| path)
        .collect();

    if !stray.is_empty() {
        view.warnings.push(format!(
            "the build made {}, and most ostree hosts drop what is outside /etc, /usr and /var; move it",
            some_of(&stray, 3)
        ));
    }
}

fn text(facts: &Facts, path: &str) -> String {
    let bytes = facts
        .get(path)
        .and_then(|fact| fact.content)
        .unwrap_or_default();

    String::from_utf8_lossy(&bytes).into_owned()
}
