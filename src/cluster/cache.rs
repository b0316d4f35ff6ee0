//! A watched copy of one kind, which also remembers this process's own writes.
//!
//! A watch lags. Without the answers to its own writes, a pass that follows another closely
//! would see the old state and repeat the write.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use kube::api::{DeleteParams, DynamicObject, Patch, PatchParams, PostParams};
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::backoff::Backoff;
use super::{refusal, unless};
use crate::api::lock;

/// A page of a list is in memory twice, whole.
const PAGE: u32 = 100;
/// Longer than any request, and so than any answer that could still be on its way.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(120);

/// Told of each object that comes, goes, or changes in what was kept of it: the old, then the new.
pub type Changed<T> = Box<dyn Fn(Option<&T>, Option<&T>) + Send + Sync>;

/// Keeps only `T` of each `K`. Users' kinds are watched untyped, so that a bad object spoils only itself.
pub struct Cache<T, K = DynamicObject> {
    api: Api<K>,
    kind: String,
    decode: fn(K) -> T,
    changed: Changed<T>,
    objects: Mutex<Objects<T>>,
}

struct Objects<T> {
    by_name: BTreeMap<String, (u64, Arc<T>)>,
    /// While the watch lists anew: the names that have not been written or listed since it began.
    unconfirmed: BTreeSet<String>,
    /// By name: the version at which an object was deleted, and when that was seen.
    deleted: BTreeMap<String, (u64, Instant)>,
}

impl<T, K> Cache<T, K>
where
    T: PartialEq + Send + Sync + 'static,
    K: Resource + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    /// Returns once the first list is in, or with the reason why it cannot be had.
    pub async fn start(
        api: Api<K>,
        kind: &str,
        decode: fn(K) -> T,
        changed: Changed<T>,
    ) -> Result<Arc<Self>> {
        let objects = Mutex::new(Objects {
            by_name: BTreeMap::new(),
            unconfirmed: BTreeSet::new(),
            deleted: BTreeMap::new(),
        });
        let cache = Arc::new(Self {
            api,
            kind: kind.to_owned(),
            decode,
            changed,
            objects,
        });
        let (listed, mut first_list) = tokio::sync::mpsc::channel(1);
        tokio::spawn(Arc::clone(&cache).follow(listed));
        first_list
            .recv()
            .await
            .context("the watch ended")?
            .with_context(|| format!("listing {kind}s"))?;
        Ok(cache)
    }

    pub fn get(&self, name: &str) -> Option<Arc<T>> {
        self.versioned(name).map(|(_, object)| object)
    }

    /// With its `resourceVersion`, for a write that must fail if the object has changed since.
    pub fn versioned(&self, name: &str) -> Option<(String, Arc<T>)> {
        lock(&self.objects)
            .by_name
            .get(name)
            .map(|(version, object)| (version.to_string(), Arc::clone(object)))
    }

    /// In name order.
    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.objects)
            .by_name
            .values()
            .map(|(_, object)| Arc::clone(object))
            .collect()
    }

    pub fn len(&self) -> usize {
        lock(&self.objects).by_name.len()
    }

    /// Asks the API server, for when the watch must not be behind.
    pub async fn refresh(&self, name: &str) -> Result<Arc<T>> {
        self.call("reading", name, self.api.get(name)).await
    }

    /// If it exists already, returns that one.
    pub async fn create(&self, object: &impl Serialize) -> Result<Arc<T>> {
        let object: K = serde_json::from_value(serde_json::to_value(object)?)?;
        let name = object.name_any();
        match self
            .call(
                "creating",
                &name,
                self.api.create(&PostParams::default(), &object),
            )
            .await
        {
            Err(error) if error.downcast_ref().and_then(refusal) == Some(409) => {
                self.refresh(&name).await
            }
            created => created,
        }
    }

    /// A JSON merge patch.
    pub async fn patch(&self, name: &str, patch: &Value) -> Result<Arc<T>> {
        self.call(
            "updating",
            name,
            self.api
                .patch(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
    }

    /// Replaces the whole status.
    pub async fn set_status(&self, name: &str, status: &impl Serialize) -> Result<Arc<T>> {
        let patch = serde_json::from_value(
            serde_json::json!([{"op": "add", "path": "/status", "value": status}]),
        )?;
        self.call(
            "updating the status of",
            name,
            self.api
                .patch_status(name, &PatchParams::default(), &Patch::<()>::Json(patch)),
        )
        .await
    }

    /// A JSON merge patch of the status, for one that has other writers too.
    pub async fn patch_status(&self, name: &str, patch: &Value) -> Result<Arc<T>> {
        self.call(
            "updating the status of",
            name,
            self.api
                .patch_status(name, &PatchParams::default(), &Patch::Merge(patch)),
        )
        .await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let deleted = unless(
            404,
            self.api.delete(name, &DeleteParams::background()).await,
        );
        deleted
            .with_context(|| format!("deleting {} {name}", self.kind))
            .map(|_| self.forget(name))
    }

    async fn call(
        &self,
        doing: &str,
        name: &str,
        request: impl Future<Output = kube::Result<K>>,
    ) -> Result<Arc<T>> {
        let context = || format!("{doing} {} {name}", self.kind);
        let answer = request.await;
        if answer
            .as_ref()
            .is_err_and(|error| refusal(error) == Some(404))
        {
            self.forget(name);
        }

        let object = answer.with_context(context)?;
        // The write that removes the last finalizer answers with an object that no longer exists.
        if object.meta().deletion_timestamp.is_some() && object.finalizers().is_empty() {
            self.forget(name);
            return Ok(Arc::new((self.decode)(object)));
        }
        Ok(self.store(self.decoded(object), false))
    }

    fn decoded(&self, mut object: K) -> (String, u64, T) {
        let version = version_of(&object);
        object.meta_mut().managed_fields = None;
        object
            .annotations_mut()
            .remove("kubectl.kubernetes.io/last-applied-configuration");
        (object.name_any(), version, (self.decode)(object))
    }

    /// Keeps the newer of this and the known version. A list is believed regardless, since
    /// versions start again when etcd is restored from a backup.
    fn store(&self, (name, version, new): (String, u64, T), listed: bool) -> Arc<T> {
        let (new, mut objects) = (Arc::new(new), lock(&self.objects));

        // The answer to a write may arrive after the watch has told of the object's deletion.
        if !listed
            && objects
                .deleted
                .get(&name)
                .is_some_and(|(deleted, _)| *deleted > version)
        {
            return new;
        }

        let superseded = objects.unconfirmed.remove(&name) && listed;
        if let Some((_, newer)) = objects
            .by_name
            .get(&name)
            .filter(|(known, _)| *known > version && !superseded)
        {
            return Arc::clone(newer);
        }
        let old = objects
            .by_name
            .insert(name, (version, Arc::clone(&new)))
            .map(|(_, old)| old);
        // Under the lock, so that changes are told in order. A listener must not call back.
        if old.as_ref() != Some(&new) {
            (self.changed)(old.as_deref(), Some(&new));
        }
        new
    }

    fn bury(&self, object: &K) {
        let mut objects = lock(&self.objects);
        objects
            .deleted
            .retain(|_, (_, seen)| seen.elapsed() < TOMBSTONE_LIFE);
        objects
            .deleted
            .insert(object.name_any(), (version_of(object), Instant::now()));
        drop(objects);

        self.forget(&object.name_any());
    }

    fn forget(&self, name: &str) {
        let mut objects = lock(&self.objects);
        if let Some((_, old)) = objects.by_name.remove(name) {
            (self.changed)(Some(&old), None);
        }
    }

    async fn follow(
        self: Arc<Self>,
        listed: tokio::sync::mpsc::Sender<Result<(), watcher::Error>>,
    ) {
        let mut events = watcher(
            self.api.clone(),
            watcher::Config::default()
                .page_size(PAGE)
                .timeout(super::WATCH_SECONDS),
        )
        .boxed();
        // kube's own backoff grows to 30 s, which an edit made just after an outage would have to wait out.
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        // A list is applied whole, so that no pass renders half of a set of edits.
        let mut list: Vec<(String, u64, T)> = Vec::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(object)) => drop(self.store(self.decoded(object), false)),
                Ok(Event::Delete(object)) => self.bury(&object),
                Ok(Event::Init) => {
                    list.clear();
                    let mut objects = lock(&self.objects);
                    objects.deleted.clear();
                    objects.unconfirmed = objects.by_name.keys().cloned().collect();
                }
                Ok(Event::InitApply(object)) => list.push(self.decoded(object)),
                Ok(Event::InitDone) => {
                    std::mem::take(&mut list)
                        .into_iter()
                        .for_each(|object| drop(self.store(object, true)));
                    let gone = std::mem::take(&mut lock(&self.objects).unconfirmed);
                    gone.iter().for_each(|name| self.forget(name));
                    backoff.reset();
                    let _ = listed.try_send(Ok(()));
                }
                Err(error) => {
                    tracing::warn!(kind = self.kind, "watching: {error}");
                    if matches!(&error, watcher::Error::InitialListFailed(cause) if refusal(cause).is_some_and(|status| status < 429))
                    {
                        let _ = listed.try_send(Err(error));
                    }
                    tokio::time::sleep(backoff.fail(())).await;
                }
            }
        }
    }
}

fn version_of(object: &impl ResourceExt) -> u64 {
    object
        .resource_version()
        .and_then(|version| version.parse().ok())
        .unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Node;
    use kube::api::ObjectMeta;

    use super::*;

    fn node(version: u64) -> Node {
        let metadata = ObjectMeta {
            name: Some("a".into()),
            resource_version: Some(version.to_string()),
            ..Default::default()
        };

        Node {
            metadata,
            ..Node::default()
        }
    }

    fn cache() -> Cache<Node, Node> {
        let client =
            kube::Client::try_from(kube::Config::new("http://127.0.0.1:1".parse().unwrap()))
                .unwrap();
        let objects = Objects {
            by_name: BTreeMap::new(),
            unconfirmed: BTreeSet::new(),
            deleted: BTreeMap::new(),
        };

        Cache {
            api: Api::all(client),
            kind: "Node".into(),
            decode: |node| node,
            changed: Box::new(|_, _| {}),
            objects: objects.into(),
        }
    }

    #[tokio::test]
    async fn a_late_answer_does_not_bring_back_what_was_deleted() {
        let cache = cache();
        cache.bury(&node(6));

        cache
            .call("updating", "a", async { Ok(node(5)) })
            .await
            .unwrap();
        assert_eq!(cache.len(), 0);

        cache
            .call("creating", "a", async { Ok(node(7)) })
            .await
            .unwrap();
        assert_eq!(cache.len(), 1);
    }

    #[tokio::test]
    async fn what_the_api_server_does_not_have_is_forgotten() {
        let cache = cache();
        cache.store(cache.decoded(node(1)), false);
        let not_found = serde_json::from_value(serde_json::json!({"code": 404})).unwrap();

        cache
            .call("updating", "a", async { Err(kube::Error::Api(not_found)) })
            .await
            .unwrap_err();

        assert_eq!(cache.len(), 0);
    }
}
