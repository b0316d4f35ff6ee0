//! A watched copy of one kind, which also remembers the controller's own writes.
//!
//! A watch lags. Without the answers to its own writes, a pass that follows another closely
//! would see the old state and repeat the write.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::api::{ApiResource, DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use kube::runtime::watcher::Event;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde::Serialize;
use serde_json::Value;
use tokio::sync::oneshot;

use crate::cluster::{Cluster, refusal};

/// Objects are watched untyped and decoded one by one, so that a bad one spoils only itself.
pub struct Cache<T> {
    api: Api<DynamicObject>,
    kind: String,
    decode: fn(DynamicObject) -> T,
    objects: Mutex<Objects<T>>,
}

struct Objects<T> {
    by_name: BTreeMap<String, (u64, Arc<T>)>,
    /// While the watch lists anew: the names that have not turned up again yet.
    unconfirmed: BTreeSet<String>,
}

impl<T: Send + Sync + 'static> Cache<T> {
    /// Returns once the first list is in. `changed` is told of each object that comes, changes or goes.
    pub async fn start(
        cluster: &Cluster,
        resource: &ApiResource,
        decode: fn(DynamicObject) -> T,
        changed: impl Fn(&str) + Send + 'static,
    ) -> Result<Arc<Self>> {
        let objects = Mutex::new(Objects { by_name: BTreeMap::new(), unconfirmed: BTreeSet::new() });
        let api = Api::all_with(cluster.client.clone(), resource);
        let cache = Arc::new(Self { api, kind: resource.kind.clone(), decode, objects });
        let (listed, first_list) = oneshot::channel();
        tokio::spawn(Arc::clone(&cache).follow(Box::new(changed), listed));
        first_list.await.context("the watch ended")?;
        Ok(cache)
    }

    pub fn get(&self, name: &str) -> Option<Arc<T>> {
        self.lock().by_name.get(name).map(|(_, object)| Arc::clone(object))
    }

    /// In name order.
    pub fn all(&self) -> Vec<Arc<T>> {
        self.lock().by_name.values().map(|(_, object)| Arc::clone(object)).collect()
    }

    pub async fn create(&self, object: &impl Serialize) -> Result<Arc<T>> {
        let object: DynamicObject = serde_json::from_value(serde_json::to_value(object)?)?;
        let created = self.api.create(&PostParams::default(), &object).await;
        self.written("creating", &object.name_any(), created)
    }

    /// A JSON merge patch.
    pub async fn patch(&self, name: &str, patch: &Value) -> Result<Arc<T>> {
        let patched = self.api.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await;
        self.written("updating", name, patched)
    }

    /// Replaces the whole status.
    pub async fn set_status(&self, name: &str, status: &impl Serialize) -> Result<Arc<T>> {
        let patch = serde_json::from_value(serde_json::json!([{"op": "add", "path": "/status", "value": status}]))?;
        self.write_status(name, &Patch::Json(patch)).await
    }

    /// A JSON merge patch of the status, for one that has other writers too.
    pub async fn patch_status(&self, name: &str, patch: &Value) -> Result<Arc<T>> {
        self.write_status(name, &Patch::Merge(patch)).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        match self.api.delete(name, &DeleteParams::default()).await {
            Err(error) if refusal(&error) != Some(404) => {
                Err(error).with_context(|| format!("deleting {} {name}", self.kind))
            }
            _ => {
                self.lock().by_name.remove(name);
                Ok(())
            }
        }
    }

    async fn write_status(&self, name: &str, patch: &Patch<&Value>) -> Result<Arc<T>> {
        let patched = self.api.patch_status(name, &PatchParams::default(), patch).await;
        self.written("updating the status of", name, patched)
    }

    fn written(&self, doing: &str, name: &str, answer: kube::Result<DynamicObject>) -> Result<Arc<T>> {
        let object = answer.with_context(|| format!("{doing} {} {name}", self.kind))?;
        // The write that removes the last finalizer answers with an object that no longer exists.
        if object.metadata.deletion_timestamp.is_some() && object.finalizers().is_empty() {
            self.lock().by_name.remove(name);
            return Ok(Arc::new((self.decode)(object)));
        }
        Ok(self.store(object, false))
    }

    /// Keeps the newer of this and the known version. A list is believed regardless, since
    /// versions start again when etcd is restored from a backup.
    fn store(&self, mut object: DynamicObject, listed: bool) -> Arc<T> {
        let name = object.name_any();
        let version = object.resource_version().and_then(|version| version.parse().ok()).unwrap_or(u64::MAX);
        object.metadata.managed_fields = None;
        object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
        let decoded = Arc::new((self.decode)(object));
        let mut objects = self.lock();
        let superseded = objects.unconfirmed.remove(&name) && listed;
        match objects.by_name.get(&name) {
            Some((known, newer)) if *known > version && !superseded => Arc::clone(newer),
            _ => {
                objects.by_name.insert(name, (version, Arc::clone(&decoded)));
                decoded
            }
        }
    }

    async fn follow(self: Arc<Self>, changed: Box<dyn Fn(&str) + Send>, listed: oneshot::Sender<()>) {
        let mut listed = Some(listed);
        let mut events = watcher(self.api.clone(), watcher::Config::default()).default_backoff().boxed();
        // A list is applied whole, so that no pass renders half of a set of edits.
        let mut list: Vec<DynamicObject> = Vec::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(object)) => {
                    let name = object.name_any();
                    self.store(object, false);
                    changed(&name);
                }
                Ok(Event::Delete(object)) => {
                    self.lock().by_name.remove(&object.name_any());
                    changed(&object.name_any());
                }
                Ok(Event::Init) => {
                    list.clear();
                    let mut objects = self.lock();
                    objects.unconfirmed = objects.by_name.keys().cloned().collect();
                }
                Ok(Event::InitApply(object)) => list.push(object),
                Ok(Event::InitDone) => {
                    self.replace(std::mem::take(&mut list)).iter().for_each(|name| changed(name));
                    if let Some(listed) = listed.take() {
                        let _ = listed.send(());
                    }
                }
                Err(error) => tracing::warn!(kind = self.kind, "watching: {error}"),
            }
        }
    }

    /// Returns the names of all that may have changed.
    fn replace(&self, list: Vec<DynamicObject>) -> Vec<String> {
        let mut names: Vec<String> = list.iter().map(ResourceExt::name_any).collect();
        for object in list {
            self.store(object, true);
        }
        let mut objects = self.lock();
        for gone in std::mem::take(&mut objects.unconfirmed) {
            objects.by_name.remove(&gone);
            names.push(gone);
        }
        names
    }

    fn lock(&self) -> MutexGuard<'_, Objects<T>> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
