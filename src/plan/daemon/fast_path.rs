//! Whether a change needs no more than its config layer, and what the rest of its image then holds.
//!
//! Two images whose records agree on `lower` differ only in what those records list. So the booted
//! deployment can stand for all of the next image that neither config layer touches.

use super::journal::Revision;
use crate::config::paths;
use crate::image::record::{self, Kind, Record};
use crate::plan::changes;
use crate::plan::host::{FileState, Status};

/// It says how ostree mounts `/etc`, which is checked on a staged image.
const OSTREE_SETTINGS: &str = "/etc/ostree";

/// The three images that the fast path knows by their records.
#[derive(Clone, Copy)]
pub struct Images<'a> {
    pub booted: &'a Record,
    pub current: &'a Revision,
    pub next: &'a Record,
}

/// Where to learn what the next image has at a path that its own layers do not hold.
#[derive(Debug, PartialEq)]
pub enum Beneath<'a> {
    Known(&'a FileState),
    InBootedTree,
    /// The booted config layer covers it, so only the host's tool can tell.
    Hidden,
}

/// Why this host's tool must stage whatever comes, if it must.
pub fn host_obstacle(status: &Status) -> Option<&'static str> {
    if status.layering.is_some() {
        Some("packages are layered on this host")
    } else if status.is_displaced {
        Some("another deployment is set to boot next")
    } else if status.is_busy {
        Some("the host's tool is at work for someone else")
    } else {
        None
    }
}

impl<'a> Images<'a> {
    /// Why the config layer is not enough, if it is not.
    pub fn obstacle(self) -> Option<String> {
        if self.booted.lower != self.next.lower || self.booted.built != self.next.built {
            return Some("more than the config layer changes".to_owned());
        }

        let changes = changes::paths(self.booted, self.next);
        let needs_deployment = changes.iter().find(|change| {
            let is_live = change.is_formal() || record::is_writable(change.path);

            !is_live || paths::within(change.path, OSTREE_SETTINGS)
        });
        needs_deployment.map(|change| format!("{} changes", change.path))
    }

    pub fn beneath(self, path: &str) -> Beneath<'a> {
        let is_removed = |entry: &record::Entry| entry.kind == Kind::Absent;
        if is_shadowed(self.next, path) || self.next.entries.get(path).is_some_and(is_removed) {
            return Beneath::Known(&FileState::Absent);
        }

        // What the current image has there is the base's, unless its own layer covers it.
        let current = self.current.record.as_ref();
        if let Some(state) = self.current.released.get(path)
            && current.is_some_and(|current| !covers(current, path))
        {
            return Beneath::Known(state);
        }

        if covers(self.booted, path) {
            return Beneath::Hidden;
        }
        Beneath::InBootedTree
    }
}

/// Whether an image may differ from its base at this path, if only by a directory that it implies.
fn covers(record: &Record, path: &str) -> bool {
    let inner = record.entries.range(paths::range_beneath(path));
    let mut touching = record.entries.get_key_value(path).into_iter().chain(inner);

    is_shadowed(record, path) || touching.any(|(_, entry)| !entry.as_in_base)
}

/// Whether the record puts something other than a directory above this path.
fn is_shadowed(record: &Record, path: &str) -> bool {
    let mut above = paths::ancestors(path).filter_map(|above| record.entries.get(above));

    above.any(|entry| !matches!(entry.kind, Kind::Directory | Kind::Parent))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::image::record::Entry;
    use crate::plan::daemon::tests::staged;
    use crate::plan::simulation::goal;

    fn record(paths: &[&str]) -> Record {
        let entry = |path: &&str| ((*path).to_owned(), Entry::link("target".into()));

        Record {
            entries: paths.iter().map(entry).collect(),
            ..Record::default()
        }
    }

    #[test]
    fn only_writable_paths_on_the_booted_system_need_no_deployment() {
        let current = staged(&goal(1), "").revision;
        let booted = record(&["/usr/bin/tool"]);
        let other_base = Record {
            lower: "other".into(),
            ..booted.clone()
        };

        for (next, is_enough) in [
            (record(&["/usr/bin/tool", "/etc/a", "/var/b"]), true),
            (record(&["/etc/a"]), false),
            (record(&["/usr/bin/tool", "/etc/ostree/a.conf"]), false),
            (other_base, false),
        ] {
            let images = Images {
                booted: &booted,
                current: &current,
                next: &next,
            };

            assert_eq!(images.obstacle().is_none(), is_enough, "{next:?}");
        }
    }

    #[test]
    fn the_base_is_read_from_the_booted_tree_only_where_no_layer_covers_it() {
        let mut current = staged(&goal(1), "").revision;
        current.record = Some(record(&["/etc/was-link", "/etc/implied/inner"]));
        for path in ["/etc/released", "/etc/was-link/inner", "/etc/implied"] {
            current.released.insert(path.into(), FileState::Special);
        }

        let images = Images {
            booted: &record(&["/etc/dir/booted", "/etc/released", "/etc/link"]),
            current: &current,
            next: &record(&["/etc/new-link"]),
        };

        for (path, expected) in [
            ("/etc/untouched", Beneath::InBootedTree),
            ("/etc/dir/booted", Beneath::Hidden),
            ("/etc/dir", Beneath::Hidden),
            ("/etc/link/inner", Beneath::Hidden),
            ("/etc/released", Beneath::Known(&FileState::Special)),
            ("/etc/was-link/inner", Beneath::InBootedTree),
            ("/etc/implied", Beneath::InBootedTree),
            ("/etc/new-link/inner", Beneath::Known(&FileState::Absent)),
        ] {
            assert_eq!(images.beneath(path), expected, "{path}");
        }
    }
}
