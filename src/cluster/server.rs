//! What every long-running role has: probes, metrics and a clean stop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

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
}

impl ServerArgs {
    /// Starts serving, not yet ready.
    pub async fn start(&self, metrics: Registry) -> Result<Probes> {
        let probes = Probes(Arc::new(Shared { ready: AtomicBool::new(false), metrics: metrics.into() }));
        if let Some(address) = self.listen {
            let listener = TcpListener::bind(address).await.with_context(|| format!("--listen {address}"))?;
            let routes = Router::new()
                .route("/healthz", get("ok\n"))
                .route("/readyz", get(readiness))
                .route("/metrics", get(scrape))
                .with_state(probes.clone());
            tokio::spawn(axum::serve(listener, routes).into_future());
        }
        Ok(probes)
    }
}

impl Probes {
    pub fn set_ready(&self, ready: bool) {
        self.0.ready.store(ready, Ordering::Relaxed);
    }

    /// For metrics that come to exist after start-up, such as a leader's.
    pub async fn register(&self, add: impl FnOnce(&mut Registry)) {
        add(&mut *self.0.metrics.write().await);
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
    let mut text = String::new();
    match prometheus_client::encoding::text::encode(&mut text, &*probes.0.metrics.read().await) {
        Ok(()) => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

/// Completes on SIGTERM or SIGINT. Keep one such future for the life of the role: a signal that
/// arrives between two of them is lost.
pub async fn stop_requested() {
    match (signal(SignalKind::terminate()), signal(SignalKind::interrupt())) {
        (Ok(mut terminate), Ok(mut interrupt)) => {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        }
        // Without handlers the signals end the process, which every role survives.
        _ => std::future::pending().await,
    }
}
