//! Checks every version of every Node against the rollout's promises, as a watch delivers it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::{Api, annotation, api, lock, objects};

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
        let (seen, api) = (Arc::new(Mutex::new(Seen::default())), api.clone());
        let weak = Arc::downgrade(&seen);
        std::thread::spawn(move || {
            while let Some(seen) = weak.upgrade() {
                lock(&seen).cordoned.clear();
                drop(seen);
                for event in api.watch(&api::path("nodes", "")).into_iter().flatten() {
                    let Some(seen) = weak.upgrade() else { return };
                    lock(&seen).note(&event["object"], event["type"] == "MODIFIED");
                }
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        Self(seen)
    }

    pub fn seen(&self) -> Seen {
        lock(&self.0).clone()
    }
}

impl Seen {
    fn note(&mut self, node: &Value, is_change: bool) {
        let name = objects::name(node).to_owned();
        self.permitted
            .entry(annotation(node, "mco/desiredImage"))
            .or_default()
            .insert(name.clone());
        if annotation(node, "laminate.dev/cordoned") != "true"
            || node["spec"]["unschedulable"] != true
        {
            self.cordoned.remove(&name);
            return;
        }
        let [asked, staged] = ["stageImage", "stagedImage"]
            .map(|key| annotation(node, &format!("laminate.dev/{key}")));
        if self.cordoned.insert(name.clone()) && is_change && asked != staged {
            self.early_cordons
                .push(format!("{name} was asked for {asked:?} and had {staged:?}"));
        }
        self.most_cordoned = self.most_cordoned.max(self.cordoned.len());
        self.ever_cordoned.insert(name);
    }
}
