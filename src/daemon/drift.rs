//! Noticing when managed files change.
//!
//! A change only wakes the daemon, which then compares every managed path with the journal.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use inotify::{EventMask, Inotify, WatchMask, Watches};
use tokio::sync::Notify;

use crate::api::lock;
use crate::config::paths;
use crate::host::Host;
use crate::host::files::{Files, PASSWORD};

/// The MCO's way of saying "put this node right".
pub const FORCE_FILE: &str = "/run/machine-config-daemon-force";
/// An editor saves a file in several steps.
const SETTLE: Duration = Duration::from_millis(200);

pub struct Watcher {
    watches: Watches,
    /// The last names of the managed paths and their directories. Events on other names are not
    /// worth a look.
    names: Arc<Mutex<BTreeSet<String>>>,
}

impl Watcher {
    pub fn start(changed: Arc<Notify>) -> Result<Self> {
        let inotify = Inotify::init().context("watching files")?;
        let mut events = inotify
            .into_event_stream([0; 4096])
            .context("watching files")?;
        let watcher = Self {
            watches: events.watches(),
            names: Arc::default(),
        };

        let names = Arc::clone(&watcher.names);
        tokio::spawn(async move {
            while let Some(Ok(event)) = events.next().await {
                let is_ours = event
                    .name
                    .is_some_and(|name| lock(&names).contains(name.to_string_lossy().as_ref()));

                if is_ours || event.mask.contains(EventMask::Q_OVERFLOW) {
                    tokio::spawn(notify_when_settled(Arc::clone(&changed)));
                }
            }
        });

        Ok(watcher)
    }

    /// Watches every directory above these paths, since a file is usually replaced and not
    /// rewritten.
    pub fn follow(&mut self, host: &Host, files: &Files) {
        let paths: BTreeSet<&str> = files
            .keys()
            .map(|key| path_of(key))
            .chain([FORCE_FILE])
            .collect();
        let directories: BTreeSet<&str> = paths
            .iter()
            .flat_map(|path| paths::ancestors(path))
            .collect();

        let names = paths
            .iter()
            .chain(&directories)
            .map(|path| paths::split(path).1.to_owned());
        *lock(&self.names) = names.collect();

        let mask = WatchMask::ATTRIB
            | WatchMask::CLOSE_WRITE
            | WatchMask::CREATE
            | WatchMask::DELETE
            | WatchMask::MOVE
            | WatchMask::DONT_FOLLOW;
        for directory in directories {
            // One that is missing is seen from its parent when it comes.
            let _ = self.watches.add(host.root.join(directory), mask);
        }
    }
}

async fn notify_when_settled(changed: Arc<Notify>) {
    tokio::time::sleep(SETTLE).await;
    changed.notify_one();
}

/// The file that holds what a key of [`Files`] stands for.
fn path_of(key: &str) -> &str {
    if key.starts_with(PASSWORD) {
        "/etc/shadow"
    } else {
        key
    }
}
