//! Two images → what differs between them, for people and scripts. No secret is ever in it.
//!
//! `changes` says which paths differ. This adds their contents, modes and owners, and takes the
//! base's file for a side that no config supplies.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use serde::Serialize;

use super::changes::{self, Change};
use crate::api::sha256_hex;
use crate::image::facts::{Facts, Shape};
use crate::image::layer::ConfigLayer;
use crate::image::record::{Entry, Kind, Record};

/// After this, a large file's diff is still right, but may not be the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

/// The default stands for no image at all.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// `None` for an image that laminate did not make.
    pub layer: Option<ConfigLayer>,
    /// Of what lies beneath that layer.
    pub lower: Option<Facts>,
}

#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Diff {
    pub files: Vec<FileDiff>,
    /// The users whose password changes.
    pub passwords: Vec<String>,
    pub kernel_arguments: Option<Pair<Vec<String>>>,
    /// How many paths differ beneath the config layer.
    pub system_paths: usize,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Pair<T> {
    pub from: T,
    pub to: T,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FileDiff {
    pub path: String,
    /// `added`, `removed` or `changed`.
    pub change: &'static str,
    pub unit: Option<String>,
    pub mode: Option<Pair<Option<String>>>,
    pub owner: Option<Pair<Option<String>>>,
    /// Unified hunks, for text.
    pub diff: Option<String>,
    /// A few words, for all else.
    pub summary: Option<String>,
}

/// What is at a path, whether a config or the base put it there.
struct Item {
    kind: Kind,
    mode: u32,
    owner: (u32, u32),
    bytes: Option<Bytes>,
}

impl<T: PartialEq> Pair<T> {
    pub fn if_different(from: T, to: T) -> Option<Self> {
        if from == to {
            return None;
        }

        Some(Self { from, to })
    }
}

impl Snapshot {
    pub fn record(&self) -> Option<&Record> {
        self.layer.as_ref().map(|layer| &layer.record)
    }

    pub fn has(&self, path: &str) -> bool {
        let entry = self.record().and_then(|record| record.entries.get(path));

        self.item(path, entry).is_some()
    }

    pub fn bytes(&self, path: &str) -> Option<Bytes> {
        let entry = self.record().and_then(|record| record.entries.get(path));

        self.item(path, entry)?.bytes
    }

    fn item(&self, path: &str, entry: Option<&Entry>) -> Option<Item> {
        match entry {
            Some(entry) => self.item_in_layer(path, entry),
            None => self.item_in_base(path),
        }
    }

    fn item_in_layer(&self, path: &str, entry: &Entry) -> Option<Item> {
        if entry.kind == Kind::Absent {
            return None;
        }

        let bytes = self.layer.as_ref().and_then(|layer| layer.content(path));
        Some(Item {
            kind: entry.kind.clone(),
            mode: entry.mode,
            owner: (entry.uid, entry.gid),
            bytes: bytes.cloned(),
        })
    }

    fn item_in_base(&self, path: &str) -> Option<Item> {
        let fact = self.lower.as_ref()?.get(path)?;
        let kind = match fact.shape {
            Shape::Link => Kind::Link {
                target: fact.detail,
            },
            Shape::Directory => Kind::Directory,
            _ => Kind::File {
                sha256: fact.detail,
            },
        };

        Some(Item {
            kind,
            mode: fact.mode,
            owner: fact.owner,
            bytes: fact.content,
        })
    }
}

pub fn between(old: &Snapshot, new: &Snapshot) -> Diff {
    // With no image before, the comparison is with the new one's base.
    let bare = Snapshot {
        layer: None,
        lower: new.lower.clone(),
    };
    let old = if old.lower.is_none() { &bare } else { old };

    let empty = Record::default();
    let from = old.record().unwrap_or(&empty);
    let to = new.record().unwrap_or(&empty);

    let mut changed = changes::paths(from, to);
    changed.retain(|change| !change.is_formal());

    let system_paths = match (&old.lower, &new.lower) {
        (Some(old), Some(new)) if old.tree != new.tree => count_differing(old, new),
        _ => 0,
    };

    Diff {
        files: changed
            .iter()
            .map(|change| file(change, old, new))
            .collect(),
        passwords: changes::passwords(from, to).into_iter().cloned().collect(),
        kernel_arguments: Pair::if_different(
            from.kernel_arguments.clone(),
            to.kernel_arguments.clone(),
        ),
        system_paths,
    }
}

fn count_differing(old: &Facts, new: &Facts) -> usize {
    let mut only_in_old: BTreeMap<&str, _> = old.beneath("").collect();

    let mut added_or_changed = 0;
    for (path, fact) in new.beneath("") {
        if only_in_old.remove(path) != Some(fact) {
            added_or_changed += 1;
        }
    }

    added_or_changed + only_in_old.len()
}

fn file(change: &Change<'_>, old: &Snapshot, new: &Snapshot) -> FileDiff {
    let from = old.item(change.path, change.old);
    let to = new.item(change.path, change.new);
    let from = from.as_ref();
    let to = to.as_ref();

    let mut file = FileDiff {
        path: change.declared().to_owned(),
        change: match (from, to) {
            (None, _) => "added",
            (_, None) => "removed",
            _ => "changed",
        },
        unit: change.entries().find_map(|entry| entry.unit.clone()),
        mode: Pair::if_different(mode(from), mode(to)),
        owner: Pair::if_different(owner(from), owner(to)),
        diff: None,
        summary: None,
    };

    let has_same_contents = from.map(|item| &item.kind) == to.map(|item| &item.kind);
    if has_same_contents {
        return file;
    }

    // One secret side hides both: a file that has just been declared secret was no less so before.
    if is_secret(from) || is_secret(to) {
        file.summary = Some("secret contents, not shown".to_owned());
    } else if let (Some(from), Some(to)) = (text(from), text(to)) {
        file.diff = Some(unified_diff(from, to));
    } else {
        file.summary = Some(format!("{} → {}", describe(from), describe(to)));
    }
    file
}

fn mode(item: Option<&Item>) -> Option<String> {
    Some(format!("{:04o}", unless_link(item)?.mode))
}

fn owner(item: Option<&Item>) -> Option<String> {
    let (uid, gid) = unless_link(item)?.owner;
    Some(format!("{uid}:{gid}"))
}

/// A link's mode and owner mean nothing, and are not shown.
fn unless_link(item: Option<&Item>) -> Option<&Item> {
    item.filter(|item| !matches!(item.kind, Kind::Link { .. }))
}

fn is_secret(item: Option<&Item>) -> bool {
    item.is_some_and(|item| matches!(item.kind, Kind::Secret { .. }))
}

/// A missing file counts as empty text.
fn text(item: Option<&Item>) -> Option<&str> {
    match item {
        Some(item) => as_text(item.bytes.as_ref()?),
        None => Some(""),
    }
}

fn as_text(bytes: &[u8]) -> Option<&str> {
    if bytes.contains(&0) {
        return None;
    }

    std::str::from_utf8(bytes).ok()
}

pub fn unified_diff(from: &str, to: &str) -> String {
    let diff = similar::TextDiff::configure()
        .timeout(DIFF_TIMEOUT)
        .diff_lines(from, to);

    diff.unified_diff().to_string()
}

fn describe(item: Option<&Item>) -> String {
    let Some(item) = item else {
        return "nothing".to_owned();
    };

    match (&item.kind, &item.bytes) {
        (Kind::Link { target }, _) if target == "/dev/null" => "masked".to_owned(),
        (Kind::Link { target }, _) => format!("link to {target}"),
        (Kind::File { .. }, Some(bytes)) => {
            let kind = if as_text(bytes).is_some() {
                "text"
            } else {
                "binary"
            };
            let sha256 = sha256_hex(bytes);
            format!("{kind} file of {} bytes ({sha256:.12})", bytes.len())
        }
        (Kind::File { sha256 }, None) => format!("the base's file ({sha256:.12})"),
        _ => "directory".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::secrets::{Patterns, take};
    use crate::config::tests::{file, files, render};
    use crate::image::layer::{self, Reader};
    use crate::image::tests::{base, facts};

    fn snapshot(entries: Value, secret: &[&str]) -> Snapshot {
        let mut rendered = render(&[files("a", entries)]).unwrap().rendered;
        take(&mut rendered, &Patterns::new(secret).unwrap(), b"key").unwrap();

        let lower = facts(&[&base()]);
        let reader = Reader::Node { built_on: None };
        let made = layer::make(reader, &rendered, &lower, &BTreeMap::new()).unwrap();

        Snapshot {
            layer: Some(made.layer),
            lower: Some(lower),
        }
    }

    #[test]
    fn text_is_compared_with_the_base_binaries_are_summarised_and_secrets_masked() {
        let old = snapshot(json!([file("/etc/key", "hunter1")]), &[]);
        let new = snapshot(
            json!([
                file("/etc/blob", "\0\0"),
                file("/etc/chrony.conf", "pool b\n"),
                file("/etc/key", "hunter2")
            ]),
            &["/etc/key"],
        );

        let diff = between(&old, &new);

        let [binary, text, _secret] = &diff.files[..] else {
            panic!("{diff:?}");
        };
        let summary = binary.summary.as_ref().unwrap();
        assert!(summary.starts_with("nothing → binary file of 2 bytes"));
        assert_eq!(text.change, "changed");
        assert_eq!(
            text.diff.as_deref(),
            Some("@@ -1 +1 @@\n-pool a\n+pool b\n")
        );
        assert!(!format!("{diff:?}").contains("hunter"));
        assert_eq!(between(&new, &new), Diff::default());
    }
}
