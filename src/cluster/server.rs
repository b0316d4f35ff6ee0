//! What every long-running role has: probes, metrics and a clean stop.
//!
//! A role starts the HTTP server, says when it is ready, and takes a [`Heartbeat`] for each of its
//! loops, so that the kubelet restarts a process that is stuck.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus_client::registry::Registry;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

use crate::api::lock;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Clone, Debug, clap::Args)]
pub struct ServerArgs {
    /// Serve /healthz, /readyz and /metrics on this address
    #[arg(long, value_name = "IP:PORT")]
    pub listen: Option<SocketAddr>,
}

/// What the probes and `/metrics` answer.
#[derive(Clone)]
pub struct Probes(Arc<Shared>);

struct Shared {
    ready: AtomicBool,
    metrics: tokio::sync::RwLock<Registry>,
    loops: Mutex<Vec<Weak<Heartbeat>>>,
}

/// A loop's promise to come round again. `/healthz` fails while one is broken.
pub struct Heartbeat {
    name: String,
    due: Mutex<Option<Instant>>,
}

impl Heartbeat {
    pub fn next_within(&self, limit: Duration) {
        *lock(&self.due) = Some(Instant::now() + limit);
    }

    fn is_overdue(&self, now: Instant) -> bool {
        lock(&self.due).is_some_and(|due| due < now)
    }
}

impl ServerArgs {
    /// Starts serving, not yet ready.
    pub async fn start(&self, metrics: Registry) -> Result<Probes> {
        let probes = Probes(Arc::new(Shared {
            ready: AtomicBool::new(false),
            metrics: metrics.into(),
            loops: Mutex::default(),
        }));

        if let Some(address) = self.listen {
            let listener = listen(address).with_context(|| format!("--listen {address}"))?;
            let routes = Router::new()
                .route("/healthz", get(liveness))
                .route("/readyz", get(readiness))
                .route("/metrics", get(scrape))
                .with_state(probes.clone());
            tokio::spawn(axum::serve(listener, routes).into_future());
        }

        Ok(probes)
    }
}

/// `[::]` stands for every address of both families, or of IPv4 where the kernel has no other.
pub fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    const BACKLOG: u32 = 1024;
    let is_any = address.ip() == Ipv6Addr::UNSPECIFIED;

    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => match TcpSocket::new_v6() {
            Err(_) if is_any => return listen((Ipv4Addr::UNSPECIFIED, address.port()).into()),
            socket => socket?,
        },
    };
    if is_any {
        SockRef::from(&socket).set_only_v6(false)?;
    }

    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Probes {
    pub fn set_ready(&self, ready: bool) {
        self.0.ready.store(ready, Ordering::Relaxed);
    }

    /// It counts until it is dropped.
    pub fn heartbeat(&self, name: &str) -> Arc<Heartbeat> {
        let heartbeat = Arc::new(Heartbeat {
            name: name.to_owned(),
            due: Mutex::default(),
        });

        let mut loops = lock(&self.0.loops);
        loops.retain(|other| other.strong_count() > 0);
        loops.push(Arc::downgrade(&heartbeat));

        heartbeat
    }

    fn stalled_loop(&self, now: Instant) -> Option<String> {
        let loops = lock(&self.0.loops);

        loops
            .iter()
            .filter_map(Weak::upgrade)
            .find(|heartbeat| heartbeat.is_overdue(now))
            .map(|stalled| stalled.name.clone())
    }

    /// For metrics that come to exist after start-up, such as a leader's.
    pub async fn register(&self, add: impl FnOnce(&mut Registry)) {
        add(&mut *self.0.metrics.write().await);
    }
}

async fn liveness(State(probes): State<Probes>) -> (StatusCode, String) {
    match probes.stalled_loop(Instant::now()) {
        Some(name) => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!("{name} has stopped making passes\n"),
        ),
        None => (StatusCode::OK, "ok\n".to_owned()),
    }
}

async fn readiness(State(probes): State<Probes>) -> (StatusCode, &'static str) {
    if probes.0.ready.load(Ordering::Relaxed) {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "starting\n")
    }
}

async fn scrape(State(probes): State<Probes>) -> Response {
    let metrics = probes.0.metrics.read().await;
    let mut text = String::new();

    match prometheus_client::encoding::text::encode(&mut text, &metrics) {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Completes on SIGTERM or SIGINT. Keep one such future for the life of the role: a signal that
/// arrives between two of them is lost.
pub async fn stop_requested() {
    let terminate = signal(SignalKind::terminate());
    let interrupt = signal(SignalKind::interrupt());
    let (Ok(mut terminate), Ok(mut interrupt)) = (terminate, interrupt) else {
        // Without handlers the signals end the process, which every role survives.
        return std::future::pending().await;
    };

    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_loop_that_is_late_is_named_until_it_comes_round_or_ends() {
        let probes = ServerArgs { listen: None }
            .start(Registry::default())
            .await
            .unwrap();
        let heartbeat = probes.heartbeat("the daemon");
        let in_an_hour = Instant::now() + Duration::from_secs(3600);

        heartbeat.next_within(Duration::from_secs(7200));
        assert_eq!(probes.stalled_loop(in_an_hour), None);

        heartbeat.next_within(Duration::from_secs(60));
        assert_eq!(
            probes.stalled_loop(in_an_hour).as_deref(),
            Some("the daemon")
        );

        drop(heartbeat);
        assert_eq!(probes.stalled_loop(in_an_hour), None);
    }
}
