//! Two records → what differs between them.
//!
//! A record lists what a config layer manages. `diff` shows these changes to people, and
//! `disruption` decides what they cost a node.

use std::collections::{BTreeMap, BTreeSet};

use crate::api::count;
use crate::image::record::{Entry, Kind, Record};

#[derive(Clone, Copy, Debug)]
pub struct Change<'a> {
    pub path: &'a str,
    /// `None` where the path is as the base has it.
    pub old: Option<&'a Entry>,
    pub new: Option<&'a Entry>,
}

impl Change<'_> {
    /// Whether only who answers for the path changes, and not what is there.
    pub fn is_formal(&self) -> bool {
        [self.old, self.new]
            .into_iter()
            .flatten()
            .all(|entry| entry.as_in_base)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        [self.new, self.old].into_iter().flatten()
    }

    /// The path as a config spelt it.
    pub fn declared(&self) -> &str {
        self.entries()
            .find_map(|entry| entry.declared.as_deref())
            .unwrap_or(self.path)
    }
}

pub fn paths<'a>(old: &'a Record, new: &'a Record) -> Vec<Change<'a>> {
    let all: BTreeSet<&String> = old.entries.keys().chain(new.entries.keys()).collect();

    let mut changes = Vec::new();
    for path in all {
        let change = Change {
            path,
            old: managed_entry(old, path),
            new: managed_entry(new, path),
        };
        if !is_same(change.old, change.new) {
            changes.push(change);
        }
    }
    changes
}

/// A directory that is listed only as another path's parent does not count.
fn managed_entry<'a>(record: &'a Record, path: &str) -> Option<&'a Entry> {
    let entry = record.entries.get(path);
    entry.filter(|entry| entry.kind != Kind::Parent)
}

/// In what is on disk: contents, mode and owner.
fn is_same(old: Option<&Entry>, new: Option<&Entry>) -> bool {
    match (old, new) {
        (Some(old), Some(new)) => {
            old.kind == new.kind && old.mode == new.mode && old.uid == new.uid && old.gid == new.gid
        }
        (None, None) => true,
        _ => false,
    }
}

/// The users whose password is set, changed or removed.
pub fn passwords<'a>(old: &'a Record, new: &'a Record) -> BTreeSet<&'a String> {
    differing_keys(&old.passwords, &new.passwords).collect()
}

/// The keys whose value is added, changed or removed, in order.
pub fn differing_keys<'a, K: Ord, V: PartialEq>(
    old: &'a BTreeMap<K, V>,
    new: &'a BTreeMap<K, V>,
) -> impl Iterator<Item = &'a K> {
    let keys: BTreeSet<&K> = old.keys().chain(new.keys()).collect();

    keys.into_iter()
        .filter(|key| old.get(*key) != new.get(*key))
}

/// A few words, for the history. `None` stands for an image without a record, or for no image.
/// `packages` is what `packages::summary` says.
pub fn summary(old: Option<&Record>, new: Option<&Record>, packages: Option<String>) -> String {
    let Some(new) = new else {
        return "an image built elsewhere".to_owned();
    };
    let nothing = Record {
        lower: new.lower.clone(),
        ..Record::default()
    };
    let old = old.unwrap_or(&nothing);

    let mut changed = paths(old, new);
    changed.retain(|change| !change.is_formal());

    let mut parts: Vec<String> = Vec::new();
    let is_same_system = old.lower == new.lower && old.built == new.built;
    match packages {
        Some(words) if !words.is_empty() => parts.push(words),
        _ if is_same_system => {}
        Some(_) => parts.push("system files".to_owned()),
        None => parts.push("base or packages".to_owned()),
    }
    match &changed[..] {
        [] => {}
        [only] => parts.push(only.declared().to_owned()),
        many => parts.push(count(many.len(), "path")),
    }
    if !passwords(old, new).is_empty() {
        parts.push("passwords".to_owned());
    }
    if old.kernel_arguments != new.kernel_arguments {
        parts.push("kernel arguments".to_owned());
    }

    if parts.is_empty() {
        "nothing on the host".to_owned()
    } else {
        parts.join(", ")
    }
}
