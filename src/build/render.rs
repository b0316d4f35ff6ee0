//! MachineConfigs → a rendered config, with remote sources fetched and secrets taken out.
//!
//! `config` checks and merges, and knows nothing of the network. This adds the fetching, and hands
//! the result to `append`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use kube::ResourceExt;
use reqwest::redirect::Policy;
use reqwest::{RequestBuilder, Url};

use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::machine_config::MachineConfig;
use crate::api::revision::Source;
use crate::api::{describe, lock};
use crate::cluster::sealing::ClusterKey;
use crate::config::rendered::Rendered;
use crate::config::secrets::{self, Patterns, Secrets};
use crate::config::source::{Budget, Fetched, MAX_FILE_BYTES, Remote};
use crate::config::{self, Input, Rendering, paths};
use crate::registry::transport::{body, http_client};

const FETCH_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REDIRECTS: usize = 5;

/// Renders one pool. A remote source is fetched once, and again only after its entry changes.
#[derive(Default)]
pub struct Renderer {
    allowed: Vec<String>,
    fetched: Mutex<Fetched>,
}

/// A rendered config that is safe to push.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub name: String,
    pub rendered: Rendered,
    pub secrets: Secrets,
    pub sources: Vec<Source>,
    pub suppliers: BTreeMap<String, Vec<String>>,
    pub warnings: Vec<String>,
}

/// A remote source could not be had. Unlike the other faults of a config, this may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unfetched(String);

pub fn input_of(config: &MachineConfig) -> Input {
    Input {
        name: config.name_any(),
        origin: None,
        labels: config.labels().clone(),
        spec: config.data["spec"].clone(),
        strays: Vec::new(),
    }
}

impl Renderer {
    /// `allowed` are the URL prefixes that may be fetched.
    pub fn new(allowed: Vec<String>) -> Self {
        Self {
            allowed,
            fetched: Mutex::default(),
        }
    }

    pub async fn render(&self, inputs: &[Input]) -> Result<Rendering> {
        let checked = tokio::task::block_in_place(|| config::check(inputs))?;

        let mut fetched = Fetched::new();
        let mut warnings = Vec::new();
        let mut budget = Budget::default();
        for remote in checked.remotes() {
            let place = || remote.place.clone();
            let bytes = self.fetch_once(remote).await.with_context(place)?;
            budget.spend(bytes.len()).with_context(place)?;

            if remote.packing.hash.is_none() {
                warnings.push(format!(
                    "{}: has no verification.hash, so a change at the server changes the image",
                    remote.place
                ));
            }
            fetched.insert(remote.clone(), bytes);
        }

        let mut rendering = tokio::task::block_in_place(|| checked.merge(&fetched))?;
        *lock(&self.fetched) = fetched;
        rendering.warnings.extend(warnings);
        Ok(rendering)
    }

    pub async fn prepare(
        &self,
        pool: &str,
        spec: &LayeredPoolSpec,
        inputs: &[Input],
        key: &ClusterKey,
    ) -> Result<Prepared> {
        let extra = Patterns::new(&spec.secret_paths)
            .with_context(|| format!("LayeredPool {pool}: spec.secretPaths"))?;

        let Rendering {
            mut rendered,
            order,
            suppliers,
            warnings,
            ..
        } = self.render(inputs).await?;
        let secrets = secrets::take(&mut rendered, &extra, &key.naming_key())?;
        let sources = fingerprints(order, inputs, key);

        Ok(Prepared {
            name: rendered.name(pool),
            rendered,
            secrets,
            sources,
            suppliers,
            warnings,
        })
    }

    async fn fetch_once(&self, remote: &Remote) -> Result<Bytes> {
        let known = lock(&self.fetched).get(remote).cloned();

        match known {
            Some(bytes) => Ok(bytes),
            None => self.fetch(remote).await,
        }
    }

    async fn fetch(&self, remote: &Remote) -> Result<Bytes> {
        let url = Url::parse(&remote.url).context("it is not a URL")?;
        // Without the login and the query, which may be secret.
        let shown = format!("{}{}", url.origin().ascii_serialization(), url.path());
        ensure!(
            is_allowed(&url, &self.allowed),
            "the remote source {shown} is not allowed; put the contents in a data: URL, or allow \
             its prefix with --allow-remote (the setting remoteSources)"
        );

        let client = http_client()
            .timeout(FETCH_TIMEOUT)
            .redirect(self.redirect_policy(remote, &url))
            .build()?;
        let mut request = client.get(url);
        for (name, value) in &remote.headers {
            request = request.header(name, value);
        }

        match download(request).await {
            Ok(bytes) => Ok(bytes),
            Err(error) => Err(Unfetched(format!("fetching {shown}: {}", describe(&error))).into()),
        }
    }

    fn redirect_policy(&self, remote: &Remote, url: &Url) -> Policy {
        let allowed = self.allowed.clone();
        let origin = url.origin();
        let has_headers = !remote.headers.is_empty();

        Policy::custom(move |attempt| {
            // Headers may hold a token, which another server must not see.
            let leaks_headers = has_headers && attempt.url().origin() != origin;
            let is_safe = is_allowed(attempt.url(), &allowed) && !leaks_headers;

            if is_safe && attempt.previous().len() <= MAX_REDIRECTS {
                attempt.follow()
            } else {
                attempt.stop()
            }
        })
    }
}

async fn download(request: RequestBuilder) -> Result<Bytes> {
    let response = request.send().await.map_err(reqwest::Error::without_url)?;

    let status = response.status();
    if status.is_redirection() {
        bail!("it redirects to a URL that is not allowed; use the final URL");
    }
    ensure!(status.is_success(), "the server answered {status}");

    body(response, MAX_FILE_BYTES).await
}

/// Each MachineConfig that `order` names, with a fingerprint of its spec.
fn fingerprints(order: Vec<String>, inputs: &[Input], key: &ClusterKey) -> Vec<Source> {
    let by_name: BTreeMap<&str, &Input> = inputs
        .iter()
        .map(|input| (input.name.as_str(), input))
        .collect();

    let mut sources = Vec::new();
    for name in order {
        let spec = match by_name.get(name.as_str()) {
            Some(input) => input.spec.to_string(),
            None => String::new(),
        };
        let fingerprint = key.fingerprint(spec.as_bytes());
        sources.push(Source { name, fingerprint });
    }
    sources
}

/// Compares parsed URLs, so that neither `host.evil` nor `/allowed/../` passes for a prefix.
fn is_allowed(url: &Url, prefixes: &[String]) -> bool {
    let lower_case = url.path().to_lowercase();
    let hides_a_slash = lower_case.contains("%2f") || lower_case.contains("%5c");

    let mut prefixes = prefixes.iter().filter_map(|prefix| Url::parse(prefix).ok());
    prefixes.any(|prefix| {
        let covers_server = prefix.path() == "/";
        let covers_path = paths::within(url.path(), prefix.path()) && !hides_a_slash;
        prefix.origin() == url.origin() && (covers_server || covers_path)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_covers_only_its_own_server_and_directory() {
        let prefixes = ["https://files.example/os".to_owned()];
        let allowed = |url| is_allowed(&Url::parse(url).unwrap(), &prefixes);

        assert!(allowed("https://files.example:443/os/a?b"));
        for url in [
            "http://files.example/os/a",
            "https://files.example.org/os/a",
            "https://files.example@other.example/os/a",
            "https://files.example/os/../a",
            "https://files.example/os/..%2Fa",
            "https://files.example/osx",
        ] {
            assert!(!allowed(url), "{url}");
        }
    }
}
