//! Follows every version of an object as a watch delivers it.
//!
//! A promise such as "never two nodes at once" can be broken for a moment only, which asking now
//! and then would miss. [`NodeWatch`] gathers what is needed to check a rollout's promises.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::Value;

use crate::{Api, annotation, api, lock, objects};

const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

/// Gathers something from a watch.
pub(crate) trait Observer: Default + Send + 'static {
    /// A new watch begins, which will first deliver all that exists.
    fn begin(&mut self) {}

    fn note(&mut self, event: &Value);
}

/// Watches a collection, also after a restart of the API server, until the result is dropped.
pub(crate) fn observe<T: Observer>(api: &Api, resource: &str) -> Arc<Mutex<T>> {
    let observer = Arc::new(Mutex::new(T::default()));

    let api = api.clone();
    let path = api::path(resource, "");
    let weak = Arc::downgrade(&observer);
    thread::spawn(move || -> Option<()> {
        loop {
            lock(&*weak.upgrade()?).begin();
            if let Ok(events) = api.watch(&path) {
                for event in events {
                    lock(&*weak.upgrade()?).note(&event);
                }
            }
            thread::sleep(RECONNECT_PAUSE);
        }
    });

    observer
}

#[derive(Clone, Debug, Default)]
pub struct Seen {
    /// The most nodes that were cordoned at once.
    pub most_cordoned: usize,
    pub ever_cordoned: BTreeSet<String>,
    /// For each image, the nodes that were allowed to apply it.
    pub permitted: BTreeMap<String, BTreeSet<String>>,
    /// Cordons that were placed on a node that had not finished its download.
    pub early_cordons: Vec<String>,
    cordoned: BTreeSet<String>,
}

pub struct NodeWatch(Arc<Mutex<Seen>>);

impl NodeWatch {
    /// It carries on after a restart of the API server, until it is dropped.
    pub fn start(api: &Api) -> Self {
        Self(observe(api, "nodes"))
    }

    pub fn seen(&self) -> Seen {
        lock(&self.0).clone()
    }
}

impl Observer for Seen {
    fn begin(&mut self) {
        self.cordoned.clear();
    }

    fn note(&mut self, event: &Value) {
        // An error's object is a Status.
        if event["type"] == "ERROR" {
            return;
        }

        let node = &event["object"];
        let name = objects::name(node).to_owned();

        let desired = annotation(node, "mco/desiredImage");
        let permitted = self.permitted.entry(desired).or_default();
        permitted.insert(name.clone());

        if !is_cordoned_by_laminate(node) {
            self.cordoned.remove(&name);
            return;
        }

        let is_new = self.cordoned.insert(name.clone());
        if is_new && event["type"] == "MODIFIED" {
            self.note_if_early(node);
        }
        self.most_cordoned = self.most_cordoned.max(self.cordoned.len());
        self.ever_cordoned.insert(name);
    }
}

impl Seen {
    fn note_if_early(&mut self, node: &Value) {
        let name = objects::name(node);
        let asked = annotation(node, "laminate.dev/stageImage");
        let staged = annotation(node, "laminate.dev/stagedImage");

        if asked != staged {
            let cordon = format!("{name} was asked for {asked:?} and had {staged:?}");
            self.early_cordons.push(cordon);
        }
    }
}

pub fn is_cordoned_by_laminate(node: &Value) -> bool {
    annotation(node, "laminate.dev/cordoned") == "true" && node["spec"]["unschedulable"] == true
}
