//! One request to a registry: finding its scheme, trusting its CA, and logging in.
//!
//! `pull` and `push` send everything through here. `auth` gets the tokens, and `response` reads
//! the answers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::{AUTHORIZATION, WWW_AUTHENTICATE};
use reqwest::{
    Certificate, Client, Method, NoProxy, Proxy, RequestBuilder, Response, StatusCode, Url,
};
use tokio::sync::OnceCell;

use super::access::Access;
use super::auth::{Authorization, Challenge};
pub use super::response::body;
use super::response::{STALL_TIMEOUT, checked, refusal, within};
use crate::api::image_name::{Name, is_loopback};
use crate::api::{describe, lock};
use crate::config::paths;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Transport {
    pub access: Access,
    hosts: Mutex<HashMap<String, Arc<OnceCell<Host>>>>,
    /// By host and scopes.
    authorizations: tokio::sync::Mutex<HashMap<(String, Vec<String>), Authorization>>,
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
    /// Whether this read prepares a push, and so may be the first word of a new repository.
    pub will_push: bool,
}

impl<'a> Request<'a> {
    pub fn new(method: Method, name: &'a Name, target: String) -> Self {
        Self {
            method,
            name,
            target,
            also_pull: None,
            is_long: false,
            will_push: false,
        }
    }

    /// What a token must allow for this request.
    fn scopes(&self, access: &Access) -> Vec<String> {
        let is_own = |prefix: &String| paths::within(&self.name.repository(), prefix);
        let will_push = self.will_push || access.pushes_to.iter().any(is_own);

        let actions = match self.method {
            Method::GET | Method::HEAD if !will_push => "pull",
            Method::DELETE => "delete,pull,push",
            _ => "pull,push",
        };

        let mut scopes = vec![format!("repository:{}:{actions}", self.name.path)];
        if let Some(path) = self.also_pull {
            scopes.push(format!("repository:{path}:pull"));
        }
        scopes
    }

    fn timeout(&self) -> Duration {
        if self.is_long {
            Duration::MAX
        } else {
            STALL_TIMEOUT
        }
    }
}

impl Transport {
    pub fn new(access: Access) -> Self {
        Self {
            access,
            hosts: Mutex::default(),
            authorizations: tokio::sync::Mutex::default(),
        }
    }

    /// Sends once, and once more if the registry wants a new login. Any status but success is an
    /// error.
    pub async fn send(
        &self,
        request: Request<'_>,
        finish: impl Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let name = request.name;
        let cell = Arc::clone(lock(&self.hosts).entry(name.host.clone()).or_default());
        let host = cell.get_or_try_init(|| self.connect(&name.host)).await?;

        let repository = host.root.join(&format!("{}/", name.path))?;
        let url = repository.join(&request.target)?;
        let scopes = request.scopes(&self.access);

        let mut is_second_try = false;
        loop {
            let mut builder = finish(host.http.request(request.method.clone(), url.clone()));
            let authorization = self
                .authorization(host, name, &scopes, is_second_try)
                .await?;

            // An upload may be sent on to another host, which must not see the login.
            if let Some(authorization) = authorization
                && url.host() == host.root.host()
            {
                builder = builder.header(AUTHORIZATION, authorization.header);
            }

            let sent = within(request.timeout(), builder.send()).await?;
            let response = sent.map_err(connection_error)?;
            if response.status() != StatusCode::UNAUTHORIZED || is_second_try {
                return checked(response).await;
            }

            if let Some(challenge) = challenge_of(&response) {
                *lock(&host.challenge) = Some(challenge);
            }
            is_second_try = true;
        }
    }

    async fn authorization(
        &self,
        host: &Host,
        name: &Name,
        scopes: &[String],
        must_renew: bool,
    ) -> Result<Option<Authorization>> {
        let Some(challenge) = lock(&host.challenge).clone() else {
            return Ok(None);
        };

        // The lock is held over the login, so that parallel requests share one token.
        let key = (name.host.clone(), scopes.to_vec());
        let mut authorizations = self.authorizations.lock().await;
        if !must_renew
            && let Some(known) = authorizations.get(&key)
            && known.renew_at > Instant::now()
        {
            return Ok(Some(known.clone()));
        }

        let login = self.access.credentials.find(name).await;
        let is_plain = host.root.scheme() == "http";
        let ask = |scopes: Vec<String>| {
            let (challenge, login) = (&challenge, login.clone());
            within(STALL_TIMEOUT, async move {
                challenge.answer(&host.http, login, &scopes, is_plain).await
            })
        };

        // Quay knows no action `delete`, and lets those delete who may push.
        let plainer: Vec<String> = scopes
            .iter()
            .map(|scope| scope.replace(":delete,", ":"))
            .collect();
        let authorization = match ask(scopes.to_vec()).await? {
            Err(error) if refusal(&error) == Some(400) && plainer != scopes => {
                ask(plainer).await??
            }
            answer => answer?,
        };

        if let Some(authorization) = &authorization {
            authorizations.insert(key, authorization.clone());
        }
        Ok(authorization)
    }

    async fn connect(&self, host: &str) -> Result<Host> {
        let address = if host == "docker.io" {
            "registry-1.docker.io"
        } else {
            host
        };

        let mut first_failure = None;
        for scheme in self.schemes(host) {
            let http = self.client(host, scheme)?;
            let root = Url::parse(&format!("{scheme}://{address}/v2/"))?;

            match within(STALL_TIMEOUT, http.get(root.clone()).send()).await? {
                // A TLS server answers plain HTTP with 400.
                Ok(response)
                    if response.status() == StatusCode::BAD_REQUEST && *scheme == "http" => {}
                Ok(response) => {
                    let challenge = Mutex::new(challenge_of(&response));
                    return Ok(Host {
                        http,
                        root,
                        challenge,
                    });
                }
                Err(error) => {
                    first_failure.get_or_insert(connection_error(error));
                }
            }
        }

        Err(first_failure.unwrap_or_else(|| anyhow!("{host} is not a registry")))
    }

    /// In the order to try them.
    fn schemes(&self, host: &str) -> &'static [&'static str] {
        // Loopback tries plain HTTP first, which spares loading the system's certificates.
        if is_loopback(host) {
            return &["http", "https"];
        }

        let is_listed = self.access.insecure.iter().any(|other| other == host);
        if is_listed || self.access.mirrors.is_insecure(host) {
            &["https", "http"]
        } else {
            &["https"]
        }
    }

    fn proxy(&self, scheme: &str) -> Result<Option<Proxy>> {
        let variables = &self.access.proxy;
        let Some(url) = variables.get(&format!("{}_PROXY", scheme.to_uppercase())) else {
            return Ok(None);
        };

        // The cause is dropped, since it may quote a password.
        let proxy = Proxy::all(url)
            .ok()
            .context("the setting proxy holds something that is not a URL")?;
        let exceptions = variables
            .get("NO_PROXY")
            .and_then(|list| NoProxy::from_string(list));

        Ok(Some(proxy.no_proxy(exceptions)))
    }

    fn client(&self, host: &str, scheme: &str) -> Result<Client> {
        let mut builder = http_client();
        if is_loopback(host) {
            builder = builder.no_proxy();
        } else if let Some(proxy) = self.proxy(scheme)? {
            builder = builder.proxy(proxy);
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

/// URLs are left out, since those of uploads and redirects carry signatures.
fn connection_error(error: reqwest::Error) -> anyhow::Error {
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
