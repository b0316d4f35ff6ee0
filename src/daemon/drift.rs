//! Noticing when managed files change.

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
    /// The last names of the managed paths and their directories. Events on other names are not worth a look.
    names: Arc<Mutex<BTreeSet<String>>>,
}

impl Watcher {
    pub fn start(changed: Arc<Notify>) -> Result<Self> {
        let mut events = Inotify::init()
            .and_then(|inotify| inotify.into_event_stream([0; 4096]))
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
                    let changed = Arc::clone(&changed);
                    tokio::spawn(async move {
                        tokio::time::sleep(SETTLE).await;
                        changed.notify_one();
                    });
                }
            }
        });
        Ok(watcher)
    }

    /// Watches every directory above these paths, since a file is usually replaced and not rewritten.
    pub fn follow(&mut self, host: &Host, files: &Files) {
        let keys = files.keys().map(|key| {
            if key.starts_with(PASSWORD) {
                "/etc/shadow"
            } else {
                key.as_str()
            }
        });
        let watched: BTreeSet<&str> = keys.chain([FORCE_FILE]).collect();
        let directories: BTreeSet<&str> = watched
            .iter()
            .flat_map(|path| paths::ancestors(path))
            .collect();
        *lock(&self.names) = watched
            .iter()
            .chain(&directories)
            .map(|path| paths::split(path).1.to_owned())
            .collect();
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
