//! Kubernetes Events, sent in the background so that reporting never holds up or fails the work.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{ObjectMeta, PostParams};
use kube::{Api, Client};
use tokio::sync::mpsc;

use super::Cluster;
use crate::api::clip;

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

    pub fn normal(&self, about: &ObjectReference, reason: &str, message: &str) {
        self.record(about, "Normal", reason, message);
    }

    pub fn warning(&self, about: &ObjectReference, reason: &str, message: &str) {
        self.record(about, "Warning", reason, message);
    }

    fn record(&self, about: &ObjectReference, kind: &'static str, reason: &str, message: &str) {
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
    let mut last: HashMap<String, (String, Instant)> = HashMap::new();
    let mut swept = Instant::now();
    while let Some(notice) = notices.recv().await {
        if swept.elapsed() > QUIET {
            last.retain(|_, (_, sent)| sent.elapsed() < QUIET);
            swept = Instant::now();
        }
        let object = format!("{:?}/{:?}", notice.about.kind, notice.about.name);
        let text = format!("{}: {}", notice.reason, notice.message);
        if last
            .get(&object)
            .is_some_and(|(previous, sent)| *previous == text && sent.elapsed() < QUIET)
        {
            continue;
        }
        // The API server keeps events about cluster-scoped objects in `default`.
        let events: Api<Event> = Api::namespaced(
            client.clone(),
            notice.about.namespace.as_deref().unwrap_or("default"),
        );
        match events
            .create(&PostParams::default(), &event(notice, &component))
            .await
        {
            Ok(_) => drop(last.insert(object, (text, Instant::now()))),
            Err(error) => tracing::warn!("sending an event: {error}"),
        }
    }
}

fn event(notice: Notice, component: &str) -> Event {
    let name = format!(
        "{:.200}.{:x}",
        notice.about.name.as_deref().unwrap_or("laminate"),
        notice.at.as_nanosecond()
    );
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
