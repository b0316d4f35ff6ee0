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
use kube::api::{DeleteParams, DynamicObject, Patch, PostParams};
use kube::runtime::watcher;
use kube::runtime::watcher::Event;
use kube::{Api, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::backoff::Backoff;
use super::{is_conflict, patch_params, refusal, unless};
use crate::api::{lock, names};

/// A page of a list is in memory twice, whole.
const PAGE: u32 = 100;
/// Longer than any request, and so than any answer that could still be on its way.
const TOMBSTONE_LIFE: Duration = Duration::from_secs(120);

/// Told of each object that comes, goes, or changes in what was kept of it: the old, then the new.
pub type Changed<T> = Box<dyn Fn(Option<&T>, Option<&T>) + Send + Sync>;

/// Keeps only `T` of each `K`. Users' kinds are watched untyped, so that a bad object spoils only
/// itself.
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

impl<T> Objects<T> {
    fn new() -> Self {
        Self {
            by_name: BTreeMap::new(),
            unconfirmed: BTreeSet::new(),
            deleted: BTreeMap::new(),
        }
    }

    fn was_deleted_after(&self, name: &str, version: u64) -> bool {
        let deleted = self.deleted.get(name);
        deleted.is_some_and(|(deleted_at, _)| *deleted_at > version)
    }
}

/// What is kept of an object.
struct Decoded<T> {
    name: String,
    version: u64,
    value: T,
}

/// How an object reached the cache.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    List,
    /// A watch event, or the answer to a request.
    Update,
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
        let objects = Mutex::new(Objects::new());
        let cache = Arc::new(Self {
            api,
            kind: kind.to_owned(),
            decode,
            changed,
            objects,
        });

        let (listed, mut first_list) = mpsc::channel(1);
        tokio::spawn(Arc::clone(&cache).watch(listed));

        let outcome = first_list.recv().await.context("the watch ended")?;
        outcome.with_context(|| format!("listing {kind}s"))?;
        Ok(cache)
    }

    pub fn get(&self, name: &str) -> Option<Arc<T>> {
        self.versioned(name).map(|(_, object)| object)
    }

    /// With its `resourceVersion`, for a write that must fail if the object has changed since.
    pub fn versioned(&self, name: &str) -> Option<(String, Arc<T>)> {
        let objects = lock(&self.objects);
        let (version, object) = objects.by_name.get(name)?;

        Some((version.to_string(), Arc::clone(object)))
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

        let params = PostParams {
            field_manager: Some(names::MANAGER.to_owned()),
            ..PostParams::default()
        };
        let request = self.api.create(&params, &object);
        match self.call("creating", &name, request).await {
            Err(error) if is_conflict(&error) => self.refresh(&name).await,
            created => created,
        }
    }

    /// A server-side apply, which leaves what others have written.
    pub async fn apply(&self, name: &str, object: &Value) -> Result<Arc<T>> {
        let params = patch_params();
        let patch = Patch::Apply(object);

        self.call("creating", name, self.api.patch(name, &params, &patch))
            .await
    }

    /// A JSON merge patch.
    pub async fn patch(&self, name: &str, patch: &Value) -> Result<Arc<T>> {
        let params = patch_params();
        let patch = Patch::Merge(patch);

        self.call("updating", name, self.api.patch(name, &params, &patch))
            .await
    }

    /// Replaces the whole status.
    pub async fn set_status(&self, name: &str, status: &impl Serialize) -> Result<Arc<T>> {
        let operations = json!([{"op": "add", "path": "/status", "value": status}]);
        let patch = Patch::<()>::Json(serde_json::from_value(operations)?);
        let params = patch_params();

        let request = self.api.patch_status(name, &params, &patch);
        self.call("updating the status of", name, request).await
    }

    /// A JSON merge patch of the status, for one that has other writers too.
    pub async fn patch_status(&self, name: &str, patch: &Value) -> Result<Arc<T>> {
        let params = patch_params();
        let patch = Patch::Merge(patch);

        let request = self.api.patch_status(name, &params, &patch);
        self.call("updating the status of", name, request).await
    }

    pub async fn delete(&self, name: &str) -> Result<()> {
        let answer = self.api.delete(name, &DeleteParams::background()).await;
        unless(404, answer).with_context(|| format!("deleting {} {name}", self.kind))?;

        self.forget(name);
        Ok(())
    }

    /// Makes a request, and brings the cache up to date with its answer.
    async fn call(
        &self,
        doing: &str,
        name: &str,
        request: impl Future<Output = kube::Result<K>>,
    ) -> Result<Arc<T>> {
        let context = || format!("{doing} {} {name}", self.kind);
        let answer = request.await;
        if let Err(error) = &answer
            && refusal(error) == Some(404)
        {
            self.forget(name);
        }

        let object = answer.with_context(context)?;
        // The write that removes the last finalizer answers with an object that no longer exists.
        if object.meta().deletion_timestamp.is_some() && object.finalizers().is_empty() {
            self.forget(name);
            return Ok(Arc::new((self.decode)(object)));
        }

        Ok(self.store(self.decoded(object), Origin::Update))
    }

    fn decoded(&self, mut object: K) -> Decoded<T> {
        object.meta_mut().managed_fields = None;
        object
            .annotations_mut()
            .remove("kubectl.kubernetes.io/last-applied-configuration");

        Decoded {
            name: object.name_any(),
            version: version_of(&object),
            value: (self.decode)(object),
        }
    }

    /// Keeps the newer of this and the known version. A list is believed regardless, since
    /// versions start again when etcd is restored from a backup.
    fn store(&self, object: Decoded<T>, origin: Origin) -> Arc<T> {
        let Decoded {
            name,
            version,
            value,
        } = object;
        let new = Arc::new(value);
        let mut objects = lock(&self.objects);

        // The answer to a write may arrive after the watch has told of the object's deletion.
        if origin == Origin::Update && objects.was_deleted_after(&name, version) {
            return new;
        }

        let was_unconfirmed = objects.unconfirmed.remove(&name);
        let overrules_known = was_unconfirmed && origin == Origin::List;
        if !overrules_known
            && let Some((known_version, known)) = objects.by_name.get(&name)
            && *known_version > version
        {
            return Arc::clone(known);
        }

        let replaced = objects.by_name.insert(name, (version, Arc::clone(&new)));
        let old = replaced.map(|(_, old)| old);

        // Under the lock, so that changes are told in order. A listener must not call back.
        if old.as_ref() != Some(&new) {
            (self.changed)(old.as_deref(), Some(&new));
        }
        new
    }

    fn record_deletion(&self, object: &K) {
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

    /// Runs for ever. `listed` is told of each whole list, and of a list that is refused.
    async fn watch(self: Arc<Self>, listed: mpsc::Sender<Result<(), watcher::Error>>) {
        let config = watcher::Config::default()
            .page_size(PAGE)
            .timeout(super::WATCH_SECONDS);
        let mut events = watcher(self.api.clone(), config).boxed();

        // kube's own backoff grows to 30 s, which an edit made just after an outage would have to
        // wait out.
        let mut backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(5));
        // A list is applied whole, so that no pass renders half of a set of edits.
        let mut list = Vec::new();

        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Apply(object)) => {
                    self.store(self.decoded(object), Origin::Update);
                }
                Ok(Event::Delete(object)) => self.record_deletion(&object),
                Ok(Event::Init) => {
                    list.clear();
                    self.begin_list();
                }
                Ok(Event::InitApply(object)) => list.push(self.decoded(object)),
                Ok(Event::InitDone) => {
                    self.finish_list(std::mem::take(&mut list));
                    backoff.reset();
                    let _ = listed.try_send(Ok(()));
                }
                Err(error) => {
                    tracing::warn!(kind = self.kind, "watching: {error}");
                    if is_list_refused(&error) {
                        let _ = listed.try_send(Err(error));
                    }
                    tokio::time::sleep(backoff.fail(())).await;
                }
            }
        }
    }

    fn begin_list(&self) {
        let mut objects = lock(&self.objects);
        objects.deleted.clear();
        objects.unconfirmed = objects.by_name.keys().cloned().collect();
    }

    fn finish_list(&self, list: Vec<Decoded<T>>) {
        for object in list {
            self.store(object, Origin::List);
        }

        let gone = std::mem::take(&mut lock(&self.objects).unconfirmed);
        for name in &gone {
            self.forget(name);
        }
    }
}

/// Whether the API server turned the list down for a reason that waiting will not cure.
fn is_list_refused(error: &watcher::Error) -> bool {
    let watcher::Error::InitialListFailed(cause) = error else {
        return false;
    };

    refusal(cause).is_some_and(|status| status < 429)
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
        let config = kube::Config::new("http://127.0.0.1:1".parse().unwrap());
        let client = kube::Client::try_from(config).unwrap();

        Cache {
            api: Api::all(client),
            kind: "Node".into(),
            decode: |node| node,
            changed: Box::new(|_, _| {}),
            objects: Mutex::new(Objects::new()),
        }
    }

    #[tokio::test]
    async fn a_late_answer_does_not_bring_back_what_was_deleted() {
        let cache = cache();
        cache.record_deletion(&node(6));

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
        cache.store(cache.decoded(node(1)), Origin::Update);
        let not_found = serde_json::from_value(json!({"code": 404})).unwrap();

        cache
            .call("updating", "a", async { Err(kube::Error::Api(not_found)) })
            .await
            .unwrap_err();

        assert_eq!(cache.len(), 0);
    }
}
