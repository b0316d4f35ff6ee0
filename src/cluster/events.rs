//! Kubernetes Events, sent in the background so that reporting never holds up or fails the work.
//!
//! [`Events`] logs each one and puts it in a queue. One task sends them, and leaves out repeats.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::mpsc;

use super::Cluster;
use crate::api::{clip, event};

/// The API server's limit for an event's note.
const MESSAGE_LIMIT: usize = 1024;
/// Past this many unsent events, new ones are only logged.
const QUEUE: usize = 1024;
/// An object's last event is not repeated within this time.
const QUIET: Duration = Duration::from_secs(600);

#[derive(Clone)]
pub struct Events {
    queue: mpsc::Sender<Notice>,
}

struct Notice {
    about: ObjectReference,
    kind: &'static str,
    reason: String,
    message: String,
    at: Timestamp,
}

impl Events {
    pub fn new(cluster: &Cluster, component: &str) -> Self {
        let (queue, notices) = mpsc::channel(QUEUE);
        tokio::spawn(send_all(
            cluster.client.clone(),
            component.to_owned(),
            notices,
        ));
        Self { queue }
    }

    pub fn send(&self, about: &ObjectReference, event: &event::Event) {
        let event::Event {
            is_warning,
            reason,
            message,
        } = event;
        let kind = if *is_warning { "Warning" } else { "Normal" };
        tracing::info!(kind = about.kind, name = about.name, reason, "{message}");

        let message = clip(message, MESSAGE_LIMIT);
        let notice = Notice {
            about: about.clone(),
            kind,
            reason: reason.to_owned(),
            message,
            at: Timestamp::now(),
        };

        if self.queue.try_send(notice).is_err() {
            tracing::debug!("the event queue is full");
        }
    }
}

async fn send_all(client: Client, component: String, mut notices: mpsc::Receiver<Notice>) {
    // By object: its last event, and when that was sent.
    let mut last: HashMap<String, (String, Instant)> = HashMap::new();
    let mut pruned_at = Instant::now();

    while let Some(notice) = notices.recv().await {
        if pruned_at.elapsed() > QUIET {
            last.retain(|_, (_, sent)| sent.elapsed() < QUIET);
            pruned_at = Instant::now();
        }

        let object = format!("{:?}/{:?}", notice.about.kind, notice.about.name);
        let text = format!("{}: {}", notice.reason, notice.message);
        if let Some((previous, sent)) = last.get(&object)
            && *previous == text
            && sent.elapsed() < QUIET
        {
            continue;
        }

        match send(&client, notice, &component).await {
            Ok(_) => {
                last.insert(object, (text, Instant::now()));
            }
            Err(error) => tracing::warn!("sending an event: {error}"),
        }
    }
}

async fn send(client: &Client, notice: Notice, component: &str) -> kube::Result<Event> {
    // The API server keeps events about cluster-scoped objects in `default`.
    let namespace = notice.about.namespace.as_deref().unwrap_or("default");
    let events: Api<Event> = Api::namespaced(client.clone(), namespace);

    events
        .create(&PostParams::default(), &event(notice, component))
        .await
}

fn event(notice: Notice, component: &str) -> Event {
    let object = notice.about.name.as_deref().unwrap_or("laminate");
    let name = format!("{object:.200}.{:x}", notice.at.as_nanosecond());

    Event {
        metadata: ObjectMeta {
            name: Some(name),
            ..ObjectMeta::default()
        },
        involved_object: notice.about,
        type_: Some(notice.kind.to_owned()),
        reason: Some(notice.reason),
        message: Some(notice.message),
        count: Some(1),
        first_timestamp: Some(Time(notice.at)),
        last_timestamp: Some(Time(notice.at)),
        source: Some(EventSource {
            component: Some(component.to_owned()),
            host: None,
        }),
        reporting_component: Some(component.to_owned()),
        ..Event::default()
    }
}
