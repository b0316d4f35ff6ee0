//! A watched copy of all that `--wait` decides from.
//!
//! Unlike `cluster::cache`, this tells its reader of an outage. A watch that breaks lists anew, and
//! nothing is decided until it has.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::StreamExt;
use kube::api::{ListParams, PartialObjectMeta};
use kube::core::DeserializeGuard;
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};
use tokio::task::JoinSet;

use super::decision::Facts;
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::{self, MachineConfig};
use crate::api::node_config::NodeConfig;
use crate::api::pool::MachineConfigPool;
use crate::build::catalog::{Catalog, Kinds};
use crate::cluster::backoff::Backoff;
use crate::cluster::{Cluster, WATCH_SECONDS, is_outage, refusal};
use crate::plan::inputs;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
/// The API server's status for a watch that has fallen too far behind.
const GONE: u16 = 410;
/// It holds a whole second copy of the object.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

pub enum Event {
    /// Every watch is running, and there is something new to decide from.
    Changed,
    Outage,
}

/// From one watch to [`Watches`]. Those with a name tell of that kind.
enum Message {
    Changed,
    Listed(String),
    Expired(String),
    Outage(String),
    Refused(anyhow::Error),
}

pub struct Watches {
    pools: Store<DeserializeGuard<MachineConfigPool>>,
    layered: Store<DeserializeGuard<LayeredPool>>,
    configs: Store<PartialObjectMeta<MachineConfig>>,
    node_configs: Option<Store<PartialObjectMeta<NodeConfig>>>,
    catalog: Catalog,
    tasks: Tasks,
}

/// The running watches, which end when this is dropped.
pub(super) struct Tasks {
    running: JoinSet<()>,
    sender: UnboundedSender<Message>,
    receiver: UnboundedReceiver<Message>,
    /// The kinds that have not been listed since their watch began or broke.
    unlisted: BTreeSet<String>,
}

impl Watches {
    pub async fn start(cluster: &Cluster) -> Result<Self> {
        let mut tasks = Tasks::new();
        let pools = tasks.watch(cluster.all(), ());
        let layered = tasks.watch(cluster.all(), ());

        let resource = machine_config::resource();
        let configs = tasks.watch(Api::all_with(cluster.client.clone(), &resource), resource);

        let can_read = can_read_node_configs(cluster).await?;
        let node_configs = can_read.then(|| tasks.watch(cluster.all(), ()));

        let sender = tasks.sender.clone();
        let wake = Arc::new(move |_pool: &str| {
            let _ = sender.send(Message::Changed);
        });
        let catalog = Catalog::start(Kinds::detect(cluster).await?, wake).await?;

        Ok(Self {
            pools,
            layered,
            configs,
            node_configs,
            catalog,
            tasks,
        })
    }

    /// Sleeps until something happens. Fails if the API server refuses a watch.
    pub async fn next(&mut self) -> Result<Event> {
        self.tasks.next().await
    }

    /// Whether no watch has to list anew.
    pub fn are_listed(&self) -> bool {
        self.tasks.unlisted.is_empty()
    }

    /// Every MachineConfig, without its spec.
    pub fn configs(&self) -> Vec<MachineConfig> {
        let mut configs = Vec::new();
        for config in self.configs.state() {
            configs.push(MachineConfig {
                types: None,
                metadata: config.metadata.clone(),
                data: Default::default(),
            });
        }
        configs
    }

    pub fn facts<'a>(&self, name: &'a str, configs: &'a [MachineConfig]) -> Facts<'a> {
        let node_configs = self.node_configs.as_ref().map(|store| {
            inputs::of_node_configs(store.state().iter().map(|config| &config.metadata))
        });

        Facts {
            name,
            pool: self.pools.get(&ObjectRef::new(name)),
            layered: self.layered.get(&ObjectRef::new(name)),
            configs,
            build_inputs: self.catalog.fingerprint(name),
            node_configs,
        }
    }
}

impl Tasks {
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();

        Self {
            running: JoinSet::new(),
            sender,
            receiver,
            unlisted: BTreeSet::new(),
        }
    }

    pub(super) fn watch<K>(&mut self, api: Api<K>, resource: K::DynamicType) -> Store<K>
    where
        K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
        K::DynamicType: Clone + Eq + Hash + Send + Sync,
    {
        let kind = K::kind(&resource).into_owned();
        let writer = Writer::new(resource);
        let store = writer.as_reader();

        self.unlisted.insert(kind.clone());
        let sender = self.sender.clone();
        self.running.spawn(keep_watching(api, kind, writer, sender));

        store
    }

    /// Takes all the messages that have gathered, so that a burst of changes is decided once.
    pub(super) async fn next(&mut self) -> Result<Event> {
        loop {
            let mut messages = Vec::new();
            self.receiver.recv_many(&mut messages, usize::MAX).await;

            let mut saw_outage = false;
            for message in messages {
                match message {
                    Message::Changed => {}
                    Message::Listed(kind) => {
                        self.unlisted.remove(&kind);
                    }
                    Message::Expired(kind) => {
                        self.unlisted.insert(kind);
                    }
                    Message::Outage(kind) => {
                        self.unlisted.insert(kind);
                        saw_outage = true;
                    }
                    Message::Refused(error) => return Err(error),
                }
            }

            if self.unlisted.is_empty() {
                return Ok(Event::Changed);
            }
            if saw_outage {
                return Ok(Event::Outage);
            }
        }
    }
}

/// A cluster or a role from an earlier release has none.
async fn can_read_node_configs(cluster: &Cluster) -> Result<bool> {
    let api: Api<NodeConfig> = cluster.all();

    match api.list_metadata(&ListParams::default().limit(1)).await {
        Ok(_) => Ok(true),
        Err(error) if matches!(refusal(&error), Some(403 | 404)) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// After any error this lists again, where kube would resume in silence. That tells the reader when
/// an outage is over, and also works when etcd was restored from a backup.
async fn keep_watching<K>(
    api: Api<K>,
    kind: String,
    mut writer: Writer<K>,
    sender: UnboundedSender<Message>,
) where
    K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    let config = watcher::Config::default().timeout(WATCH_SECONDS);
    let mut events = watcher(api.clone(), config.clone()).boxed();
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY);

    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => event.modify(drop_unread_metadata),
            Err(error) => {
                let _ = sender.send(message_for(&kind, error));
                tokio::time::sleep(backoff.fail(())).await;
                events = watcher(api.clone(), config.clone()).boxed();
                continue;
            }
        };
        writer.apply_watcher_event(&event);

        let message = match event {
            watcher::Event::Init | watcher::Event::InitApply(_) => continue,
            watcher::Event::InitDone => Message::Listed(kind.clone()),
            watcher::Event::Apply(_) | watcher::Event::Delete(_) => {
                backoff.reset();
                Message::Changed
            }
        };
        let _ = sender.send(message);
    }
}

fn drop_unread_metadata<K: Resource>(object: &mut K) {
    object.meta_mut().managed_fields = None;
    object.annotations_mut().remove(LAST_APPLIED);
}

fn message_for(kind: &str, error: watcher::Error) -> Message {
    let cause = match error {
        watcher::Error::InitialListFailed(cause)
        | watcher::Error::WatchStartFailed(cause)
        | watcher::Error::WatchFailed(cause) => cause,
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        watcher::Error::NoResourceVersion => return Message::Expired(kind.to_owned()),
    };
    if refusal(&cause) == Some(GONE) {
        return Message::Expired(kind.to_owned());
    }

    let error = anyhow::Error::from(cause).context(format!("watching {kind}s"));
    if is_outage(&error) {
        Message::Outage(kind.to_owned())
    } else {
        Message::Refused(error)
    }
}
