//! The optional role that offers laminate's streams and builds to `oc`, under OpenShift's API
//! groups.
//!
//! It stores nothing: each request is authorised, and then put to the CRD of the same name.

mod access;
mod discovery;
mod failure;
mod front_proxy;
mod present;
mod relay;
mod route;
mod serve;
mod strategic;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use base64::Engine;
use futures::FutureExt;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use self::front_proxy::{FrontProxy, Identity};
use crate::api::build::Platform;
use crate::api::{describe, lock, names};
use crate::build::catalog::Kinds;
use crate::cluster::Cluster;
use crate::cluster::server::{Probes, listen};
use crate::install;

/// How soon a rotated front-proxy CA is trusted.
const REFRESH: Duration = Duration::from_secs(30);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(cluster: Cluster, address: SocketAddr, probes: Probes) -> Result<()> {
    let identity = Identity::generate(&format!("{}.{}.svc", names::APISERVER, cluster.namespace))?;
    let proxy = Mutex::new(Arc::new(FrontProxy::read(&cluster, &identity).await?));
    let listener = listen(address).with_context(|| format!("--serve {address}"))?;

    register(&cluster, &identity, address.port()).await?;
    probes.set_ready(true);

    let kinds = Kinds {
        cluster: cluster.clone(),
        platform: Platform::Crd,
    };
    tokio::select! {
        ended = accept(&listener, &kinds, &proxy) => ended,
        ended = refresh(&cluster, &identity, &proxy) => ended,
    }
}

async fn accept(
    listener: &TcpListener,
    kinds: &Kinds,
    proxy: &Mutex<Arc<FrontProxy>>,
) -> Result<()> {
    loop {
        let (socket, _) = listener.accept().await.context("accepting a connection")?;

        tokio::spawn(connection(kinds.clone(), Arc::clone(&lock(proxy)), socket));
    }
}

async fn refresh(
    cluster: &Cluster,
    identity: &Identity,
    proxy: &Mutex<Arc<FrontProxy>>,
) -> Result<()> {
    loop {
        tokio::time::sleep(REFRESH).await;

        match FrontProxy::read(cluster, identity).await {
            Ok(fresh) => *lock(proxy) = Arc::new(fresh),
            Err(error) => tracing::warn!("{}", describe(&error)),
        }
    }
}

async fn connection(kinds: Kinds, proxy: Arc<FrontProxy>, socket: TcpStream) {
    let handshake = TlsAcceptor::from(Arc::clone(&proxy.tls)).accept(socket);
    let Ok(Ok(stream)) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await else {
        return;
    };

    let (_, session) = stream.get_ref();
    let certificate = session.peer_certificates().and_then(<[_]>::first);
    let is_proxy = certificate.is_some_and(|certificate| proxy.is_allowed(certificate));

    let service = service_fn(|request: http::Request<hyper::body::Incoming>| {
        // Only kube-apiserver is believed when it says who is asking.
        let user = if is_proxy {
            proxy.user(request.headers())
        } else {
            None
        };

        serve::answer(kinds.clone(), user, request.map(Body::new)).map(Ok::<_, Infallible>)
    });

    let served = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    if let Err(error) = served.await {
        tracing::debug!("serving: {error}");
    }
}

/// Creates the APIServices where they are absent, and gives them this process's certificate.
async fn register(cluster: &Cluster, identity: &Identity, port: u16) -> Result<()> {
    let role = cluster
        .dynamic("rbac.authorization.k8s.io/v1", "ClusterRole", None)
        .get(names::APISERVER)
        .await
        .context("reading its own ClusterRole")?;
    let owner = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "name": names::APISERVER,
        "uid": role.metadata.uid,
    });

    for name in install::API_SERVICES {
        let service = install::objects::labelled(json!({
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {
                "group": name.trim_start_matches("v1."),
                "version": "v1",
                // Above every CRD, so that oc's `builds` means these.
                "groupPriorityMinimum": 9900,
                "versionPriority": 15,
                "service": {"namespace": cluster.namespace, "name": names::APISERVER, "port": port},
                "caBundle": base64::engine::general_purpose::STANDARD.encode(&identity.pem),
            },
        }));

        let existing = install::find(cluster, &service).await?;
        ensure!(
            existing.is_none_or(|found| names::is_ours(&found.metadata)),
            "APIService {name} is another program's; run `laminate install --oc-api=false`"
        );
        install::apply(cluster, &service).await?;
    }
    Ok(())
}
