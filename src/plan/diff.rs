//! Two images → what differs between them, for people and scripts. No secret is ever in it.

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
        (from != to).then_some(Self { from, to })
    }
}

impl Snapshot {
    pub fn record(&self) -> Option<&Record> {
        self.layer.as_ref().map(|layer| &layer.record)
    }

    pub fn bytes(&self, path: &str) -> Option<Bytes> {
        self.item(
            path,
            self.record().and_then(|record| record.entries.get(path)),
        )?
        .bytes
    }

    fn item(&self, path: &str, entry: Option<&Entry>) -> Option<Item> {
        if let Some(entry) = entry {
            let bytes = self
                .layer
                .as_ref()
                .and_then(|layer| layer.content(path).cloned());
            return Some(Item {
                kind: entry.kind.clone(),
                mode: entry.mode,
                owner: (entry.uid, entry.gid),
                bytes,
            })
            .filter(|item| item.kind != Kind::Absent);
        }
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
    let (old, none) = (
        if old.lower.is_none() { &bare } else { old },
        Record::default(),
    );
    let (from, to) = (old.record().unwrap_or(&none), new.record().unwrap_or(&none));
    let changed = changes::paths(from, to);
    Diff {
        files: changed
            .iter()
            .filter(|change| !change.is_formal())
            .map(|change| file(change, old, new))
            .collect(),
        passwords: changes::passwords(from, to).into_iter().cloned().collect(),
        kernel_arguments: Pair::if_different(
            from.kernel_arguments.clone(),
            to.kernel_arguments.clone(),
        ),
        system_paths: old
            .lower
            .as_ref()
            .zip(new.lower.as_ref())
            .filter(|(old, new)| old.tree != new.tree)
            .map_or(0, |(old, new)| differing(old, new)),
    }
}

fn differing(old: &Facts, new: &Facts) -> usize {
    let mut before: BTreeMap<&str, _> = old.beneath("").collect();
    new.beneath("")
        .filter(|(path, fact)| before.remove(path).as_ref() != Some(fact))
        .count()
        + before.len()
}

fn file(change: &Change<'_>, old: &Snapshot, new: &Snapshot) -> FileDiff {
    let items = [
        old.item(change.path, change.old),
        new.item(change.path, change.new),
    ];
    let [from, to] = items.each_ref().map(Option::as_ref);
    let pair = |show: fn(&Item) -> String| {
        let [from, to] = [from, to].map(|item| {
            item.filter(|item| !matches!(item.kind, Kind::Link { .. }))
                .map(show)
        });
        Pair::if_different(from, to)
    };
    let text = |item: Option<&Item>| match item {
        None => Some(String::new()),
        Some(item) => String::from_utf8(item.bytes.as_ref()?.to_vec())
            .ok()
            .filter(|text| !text.contains('\0')),
    };
    // One secret side hides both: a file that has just been declared secret was no less so before.
    let is_secret = items
        .iter()
        .flatten()
        .any(|item| matches!(item.kind, Kind::Secret { .. }));
    let (diff, summary) = match text(from).zip(text(to)) {
        _ if from.map(|item| &item.kind) == to.map(|item| &item.kind) => (None, None),
        _ if is_secret => (None, Some("secret contents, not shown".to_owned())),
        Some((from, to)) => (
            Some(
                similar::TextDiff::configure()
                    .timeout(DIFF_TIMEOUT)
                    .diff_lines(&from, &to)
                    .unified_diff()
                    .to_string(),
            ),
            None,
        ),
        None => (None, Some(format!("{} → {}", describe(from), describe(to)))),
    };
    FileDiff {
        path: change.declared().to_owned(),
        change: if from.is_none() {
            "added"
        } else if to.is_none() {
            "removed"
        } else {
            "changed"
        },
        unit: change.entries().find_map(|entry| entry.unit.clone()),
        mode: pair(|item| format!("{:04o}", item.mode)),
        owner: pair(|item| format!("{}:{}", item.owner.0, item.owner.1)),
        diff,
        summary,
    }
}

fn describe(item: Option<&Item>) -> String {
    match item.map(|item| (&item.kind, &item.bytes)) {
        None => "nothing".to_owned(),
        Some((Kind::Link { target }, _)) if target == "/dev/null" => "masked".to_owned(),
        Some((Kind::Link { target }, _)) => format!("link to {target}"),
        Some((Kind::File { .. }, Some(bytes))) => {
            let kind = if bytes.contains(&0) || std::str::from_utf8(bytes).is_err() {
                "binary"
            } else {
                "text"
            };
            format!(
                "{kind} file of {} bytes ({:.12})",
                bytes.len(),
                sha256_hex(bytes)
            )
        }
        Some((Kind::File { sha256 }, None)) => format!("the base's file ({sha256:.12})"),
        Some(_) => "directory".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::secrets::{Patterns, take};
    use crate::config::tests::{file, files, render};
    use crate::image::tests::{base, facts};

    fn snapshot(entries: Value, secret: &[&str]) -> Snapshot {
        let (mut rendered, lower) = (
            render(&[files("a", entries)]).unwrap().rendered,
            facts(&[&base()]),
        );
        take(&mut rendered, &Patterns::new(secret).unwrap(), b"key").unwrap();
        Snapshot {
            layer: Some(
                crate::image::layer::make(
                    crate::image::layer::Reader::Node { built_on: None },
                    &rendered,
                    &lower,
                    &BTreeMap::new(),
                )
                .unwrap()
                .layer,
            ),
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
        assert!(
            diff.files[0]
                .summary
                .as_ref()
                .unwrap()
                .starts_with("nothing → binary file of 2 bytes")
        );
        assert_eq!(
            (diff.files[1].change, diff.files[1].diff.as_deref()),
            ("changed", Some("@@ -1 +1 @@\n-pool a\n+pool b\n"))
        );
        assert!(diff.files.len() == 3 && !format!("{diff:?}").contains("hunter"));
        assert_eq!(between(&new, &new), Diff::default());
    }
}
