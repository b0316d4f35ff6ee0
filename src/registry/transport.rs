//! One request to a registry: the scheme, the login, timeouts, and what is worth another try.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use reqwest::header::{AUTHORIZATION, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{Certificate, Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::access::Access;
use super::auth::{Challenge, Pass};
use super::{Refusal, refusal};
use crate::api::image_name::{Name, is_loopback};
use crate::api::{clip, describe, lock};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// For an answer, and between two pieces of one. A whole blob may take as long as it needs.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(30);
/// With the delays below, about eight seconds in all.
const RETRIES: usize = 5;
const FIRST_DELAY: Duration = Duration::from_millis(200);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Transport {
    pub access: Access,
    hosts: Mutex<HashMap<String, Arc<OnceCell<Host>>>>,
    /// By host and scopes.
    passes: tokio::sync::Mutex<HashMap<(String, Vec<String>), Pass>>,
}

struct Host {
    http: Client,
    root: Url,
    challenge: Mutex<Option<Challenge>>,
}

pub struct Request<'a> {
    pub method: Method,
    pub name: &'a Name,
    /// Beneath `/v2/<repository>/`, or a `Location` that the registry gave.
    pub target: String,
    /// Another repository of the same host to read from.
    pub also_pull: Option<&'a str>,
    /// An upload takes as long as it takes, and is watched by its sender.
    pub is_long: bool,
}

/// How long the registry asked to be left alone.
#[derive(Debug, thiserror::Error)]
#[error("the registry is busy")]
struct Busy(Duration);

/// A transfer stopped, or delivered other bytes than it should.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Broken(pub String);

impl<'a> Request<'a> {
    pub fn new(method: Method, name: &'a Name, target: String) -> Self {
        Self {
            method,
            name,
            target,
            also_pull: None,
            is_long: false,
        }
    }
}

impl Transport {
    pub fn new(access: Access) -> Self {
        Self {
            access,
            hosts: Mutex::default(),
            passes: tokio::sync::Mutex::default(),
        }
    }

    /// Sends once, and once more if the registry wants a new login. Any status but success is an error.
    pub async fn send(
        &self,
        request: Request<'_>,
        finish: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let Request { method, name, .. } = &request;
        let cell = Arc::clone(lock(&self.hosts).entry(name.host.clone()).or_default());
        let host = cell.get_or_try_init(|| self.connect(&name.host)).await?;
        let url = host
            .root
            .join(&format!("{}/", name.path))?
            .join(&request.target)?;
        let actions = match *method {
            Method::GET | Method::HEAD => "pull",
            Method::DELETE => "delete,pull,push",
            _ => "pull,push",
        };
        let mut scopes = vec![format!("repository:{}:{actions}", name.path)];
        scopes.extend(
            request
                .also_pull
                .map(|path| format!("repository:{path}:pull")),
        );
        let mut is_fresh = false;
        loop {
            let mut builder = finish(host.http.request(method.clone(), url.clone()));
            // An upload may be sent on to another host, which must not see the login.
            if let Some(pass) = self
                .pass(host, name, &scopes, is_fresh)
                .await?
                .filter(|_| url.host() == host.root.host())
            {
                builder = builder.header(AUTHORIZATION, pass.header);
            }
            let patience = if request.is_long {
                Duration::MAX
            } else {
                STALL_TIMEOUT
            };
            let response = within(patience, builder.send())
                .await?
                .map_err(unreachable)?;
            if response.status() != StatusCode::UNAUTHORIZED || is_fresh {
                return checked(response).await;
            }
            if let Some(challenge) = challenge_of(&response) {
                *lock(&host.challenge) = Some(challenge);
            }
            is_fresh = true;
        }
    }

    async fn pass(
        &self,
        host: &Host,
        name: &Name,
        scopes: &[String],
        anew: bool,
    ) -> Result<Option<Pass>> {
        let Some(challenge) = lock(&host.challenge).clone() else {
            return Ok(None);
        };
        let (key, mut passes) = (
            (name.host.clone(), scopes.to_vec()),
            self.passes.lock().await,
        );
        if let Some(pass) = passes
            .get(&key)
            .filter(|pass| !anew && pass.renew_at > Instant::now())
        {
            return Ok(Some(pass.clone()));
        }
        let login = self.access.credentials.find(name).await;
        let pass = within(
            STALL_TIMEOUT,
            challenge.answer(&host.http, login, scopes, host.root.scheme() == "http"),
        )
        .await??;
        passes.extend(pass.clone().map(|pass| (key, pass)));
        Ok(pass)
    }

    async fn connect(&self, host: &str) -> Result<Host> {
        let address = if host == "docker.io" {
            "registry-1.docker.io"
        } else {
            host
        };
        let may_be_plain = self.access.insecure.iter().any(|other| other == host)
            || self.access.mirrors.is_insecure(host);
        // Loopback tries plain HTTP first, which spares loading the system's certificates.
        let schemes: &[&str] = match (is_loopback(host), may_be_plain) {
            (true, _) => &["http", "https"],
            (false, true) => &["https", "http"],
            (false, false) => &["https"],
        };
        let mut failure = None;
        for scheme in schemes {
            let (http, root) = (
                self.client(host, scheme)?,
                Url::parse(&format!("{scheme}://{address}/v2/"))?,
            );
            match within(STALL_TIMEOUT, http.get(root.clone()).send()).await? {
                // A TLS server answers plain HTTP with 400.
                Ok(response)
                    if response.status() == StatusCode::BAD_REQUEST && *scheme == "http" => {}
                Ok(response) => {
                    return Ok(Host {
                        challenge: challenge_of(&response).into(),
                        http,
                        root,
                    });
                }
                Err(error) => failure = failure.or(Some(unreachable(error))),
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("{host} is not a registry")))
    }

    fn client(&self, host: &str, scheme: &str) -> Result<Client> {
        let mut builder = http_client();
        if is_loopback(host) {
            builder = builder.no_proxy();
        } else if let Some(url) = self
            .access
            .proxy
            .get(&format!("{}_PROXY", scheme.to_uppercase()))
        {
            let proxy = reqwest::Proxy::all(url)
                .ok()
                .context("the setting proxy holds something that is not a URL")?;
            builder = builder.proxy(
                proxy.no_proxy(
                    self.access
                        .proxy
                        .get("NO_PROXY")
                        .and_then(|list| reqwest::NoProxy::from_string(list)),
                ),
            );
        }
        if is_loopback(host) && scheme == "http" {
            return Ok(builder.tls_certs_only([]).build()?);
        }
        for pem in &self.access.authorities {
            let certificates = Certificate::from_pem_bundle(pem.as_bytes()).unwrap_or_default();
            ensure!(
                !certificates.is_empty(),
                "a CA bundle holds no PEM certificate; give the CA's certificate, not its key"
            );
            builder = builder.tls_certs_merge(certificates);
        }
        builder.build().context("loading CA certificates")
    }
}

pub fn http_client() -> reqwest::ClientBuilder {
    Client::builder()
        .user_agent(concat!("laminate/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(CONNECT_TIMEOUT)
}

/// Runs `attempt` again, with backoff, while it fails in a way that may pass.
pub async fn retrying<T, F: Future<Output = Result<T>>>(attempt: impl FnMut() -> F) -> Result<T> {
    attempt
        .retry(
            ExponentialBuilder::new()
                .with_min_delay(FIRST_DELAY)
                .with_max_times(RETRIES)
                .with_jitter(),
        )
        .when(may_pass)
        .adjust(|error, delay| {
            Some(
                delay?.max(
                    error
                        .downcast_ref::<Busy>()
                        .map_or(Duration::ZERO, |busy| busy.0),
                ),
            )
        })
        .notify(|error, _| tracing::debug!("trying again: {}", describe(error)))
        .await
}

fn may_pass(error: &anyhow::Error) -> bool {
    match refusal(error) {
        Some(status) => matches!(status, 408 | 429 | 500 | 502..=599),
        None => error.is::<Broken>() || error.is::<reqwest::Error>(),
    }
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = T>) -> Result<T, Broken> {
    tokio::time::timeout(limit, work)
        .await
        .map_err(|_| Broken(format!("no answer for {} s", limit.as_secs())))
}

/// The whole body, if it is within `limit`.
pub async fn body(mut response: Response, limit: usize) -> Result<Bytes> {
    let mut bytes = Vec::new();
    while let Some(piece) = within(STALL_TIMEOUT, response.chunk())
        .await?
        .map_err(reqwest::Error::without_url)?
    {
        ensure!(
            bytes.len() + piece.len() <= limit,
            "it is larger than the limit of {} MiB",
            limit >> 20
        );
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes.into())
}

pub async fn checked(response: Response) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let retry_after = response
        .headers()
        .get(RETRY_AFTER)
        .and_then(|value| value.to_str().ok()?.parse().ok());
    let answer: Value = serde_json::from_slice(&body(response, 1 << 20).await.unwrap_or_default())
        .unwrap_or_default();
    let said = answer["errors"][0]["message"]
        .as_str()
        .map(|message| format!(" ({})", clip(message, 200)));
    let cure = match status.as_u16() {
        401 | 403 => "; check the login for this registry, and that it may use this repository",
        404 => "; check the name and the tag",
        _ => "",
    };
    let message = format!(
        "the registry answered {status}{}{cure}",
        said.unwrap_or_default()
    );
    let error = anyhow::Error::new(Refusal {
        status: status.as_u16(),
        message,
    });
    Err(match retry_after {
        Some(seconds) => error.context(Busy(Duration::from_secs(seconds).min(LONGEST_RETRY_AFTER))),
        None => error,
    })
}

/// URLs are left out, since those of uploads and redirects carry signatures.
fn unreachable(error: reqwest::Error) -> anyhow::Error {
    let error = anyhow::Error::new(error.without_url());
    let text = describe(&error);
    if text.contains("certificate") {
        anyhow!(
            "{text}; name the registry's CA with --ca-file, or in the setting registry.caConfigMap"
        )
    } else if text.contains("corrupt message") {
        anyhow!("it does not speak TLS; allow plain HTTP with --insecure-registry")
    } else {
        error
    }
}

fn challenge_of(response: &Response) -> Option<Challenge> {
    response
        .headers()
        .get_all(WWW_AUTHENTICATE)
        .iter()
        .find_map(|value| Challenge::parse(value.to_str().ok()?))
}
