//! Gets one blob into a repository.
//!
//! A blob is sent only if the repository lacks it. One that another repository of the same
//! registry has is mounted, and any other is streamed across.

use std::convert::identity;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::StreamExt;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode};

use super::Registry;
use super::download::verified;
use super::response::{Broken, STALL_TIMEOUT, refusal, unless_absent, within};
use super::retry::retrying;
use super::transport::Request;
use crate::api::image_name::Name;
use crate::api::lock;
use crate::image::archive::Blob;
use crate::image::manifest::Descriptor;

/// A registry may take this long over a large blob once it has all of it.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(120);
/// Bounds the memory of what is known to be present.
const REMEMBERED: usize = 10_000;
/// Below this size, asking first costs as much as sending.
const WORTH_ASKING: usize = 256 << 10;
/// The slowest upload that is waited for.
const MIN_BYTES_PER_SECOND: u64 = 64 << 10;

/// A blob to take from another repository of the same registry.
#[derive(Clone, Copy)]
struct Mount<'a> {
    from: &'a str,
    digest: &'a str,
}

impl Registry {
    /// Whether a push would be accepted. It starts an upload and gives it up.
    pub async fn check_push(&self, to: &Name) -> Result<()> {
        let started = self
            .start_upload(to, None)
            .await
            .with_context(|| format!("pushing to {}", to.repository()))?;

        // The registry collects an upload that it will not cancel.
        let cancel = Request::new(Method::DELETE, to, location(&started)?);
        let _ = self.transport().send(cancel, identity).await;
        Ok(())
    }

    pub(super) async fn put_blob(&self, to: &Name, blob: &Blob) -> Result<()> {
        if self.remembers(to, &blob.digest) {
            return Ok(());
        }
        let is_large = blob.bytes.len() > WORTH_ASKING;
        if is_large && self.has_blob(to, &blob.digest).await? {
            return Ok(());
        }

        let descriptor = Descriptor::of("", blob);
        let limit = COMMIT_TIMEOUT + Duration::from_secs(descriptor.size / MIN_BYTES_PER_SECOND);
        let body = || Body::from(blob.bytes.clone());
        let upload = || async {
            let started = self.start_upload(to, None).await?;
            let finished = self.finish_upload(to, &started, &descriptor, is_large, body);
            within(limit, finished).await?
        };

        retrying(upload).await
    }

    /// Mounts the blob where the registry can, and else streams it across.
    pub(super) async fn copy_blob(&self, to: &Name, blob: &Descriptor, from: &Name) -> Result<()> {
        if self.remembers(to, &blob.digest) || self.has_blob(to, &blob.digest).await? {
            return Ok(());
        }

        let copy = |source: Name| async move { self.mount_or_stream(to, blob, &source).await };

        // A neighbour of `to` that has the blob spares a second download.
        let mut neighbours = self.seen_in(&blob.digest);
        neighbours.retain(|other| other.host == to.host && from.host != to.host);
        let is_copied = match neighbours.pop() {
            Some(neighbour) => copy(neighbour).await.is_ok(),
            None => false,
        };
        if !is_copied {
            self.try_sources(&from.at(&blob.digest), copy).await?;
        }

        self.remember(to, &blob.digest);
        Ok(())
    }

    async fn mount_or_stream(&self, to: &Name, blob: &Descriptor, source: &Name) -> Result<()> {
        let mount = if source.host == to.host {
            Some(Mount {
                from: &source.path,
                digest: &blob.digest,
            })
        } else {
            None
        };

        let started = match self.start_upload(to, mount).await {
            Ok(mounted) if mounted.status() == StatusCode::CREATED => return Ok(()),
            Err(error) if mount.is_some() && refusal(&error).is_some() => {
                self.start_upload(to, None).await?
            }
            started => started?,
        };

        let download = self.ask_blob(source, blob).await?;
        self.stream_across(to, &started, blob, download).await
    }

    async fn stream_across(
        &self,
        to: &Name,
        started: &Response,
        blob: &Descriptor,
        source: Response,
    ) -> Result<()> {
        let last_piece_at = Arc::new(Mutex::new(Instant::now()));
        let shared = Arc::clone(&last_piece_at);
        let pieces = verified(source, blob, "copying", self.0.progress.clone())
            .inspect(move |_| *lock(&shared) = Instant::now());

        // The stream can be sent only once; a second try sends nothing, is refused, and starts
        // anew.
        let body = Mutex::new(Some(Body::wrap_stream(pieces)));
        let take_body = || lock(&body).take().unwrap_or_default();

        let stalled = async {
            while lock(&last_piece_at).elapsed() < COMMIT_TIMEOUT {
                tokio::time::sleep(STALL_TIMEOUT).await;
            }
            Broken("the registry stopped taking the upload".to_owned())
        };

        tokio::select! {
            sent = self.finish_upload(to, started, blob, true, take_body) => sent,
            error = stalled => Err(error.into()),
        }
    }

    async fn start_upload(&self, to: &Name, mount: Option<Mount<'_>>) -> Result<Response> {
        let mut request = Request::new(Method::POST, to, "blobs/uploads/".to_owned());
        let mut query = Vec::new();
        if let Some(mount) = mount {
            request.also_pull = Some(mount.from);
            query = vec![("mount", mount.digest), ("from", mount.from)];
        }

        let finish = |request: RequestBuilder| request.query(&query).header(CONTENT_LENGTH, 0);
        self.transport().send(request, finish).await
    }

    async fn finish_upload(
        &self,
        to: &Name,
        started: &Response,
        blob: &Descriptor,
        is_long: bool,
        body: impl Fn() -> Body,
    ) -> Result<()> {
        let request = Request {
            is_long,
            ..Request::new(Method::PUT, to, location(started)?)
        };
        let finish = |request: RequestBuilder| {
            request
                .query(&[("digest", &blob.digest)])
                .header(CONTENT_TYPE, "application/octet-stream")
                .header(CONTENT_LENGTH, blob.size)
                .body(body())
        };

        match self.transport().send(request, finish).await {
            // The upload was cut short, or the registry has forgotten it.
            Err(error) if matches!(refusal(&error), Some(400 | 404 | 416)) => {
                Err(Broken(error.to_string()).into())
            }
            Err(error) => Err(error),
            Ok(_) => {
                self.remember(to, &blob.digest);
                Ok(())
            }
        }
    }

    pub async fn has_blob(&self, name: &Name, digest: &str) -> Result<bool> {
        let transport = self.transport();
        let request = || Request {
            will_push: true,
            ..Request::new(Method::HEAD, name, format!("blobs/{digest}"))
        };

        let answer = retrying(|| transport.send(request(), identity)).await;
        let is_present = unless_absent(answer)?.is_some();
        if is_present {
            self.remember(name, digest);
        }

        Ok(is_present)
    }

    fn remembers(&self, name: &Name, digest: &str) -> bool {
        self.seen_in(digest).contains(&name.at(digest))
    }

    fn seen_in(&self, digest: &str) -> Vec<Name> {
        let present = lock(&self.0.present);

        present.get(digest).cloned().unwrap_or_default()
    }

    fn remember(&self, name: &Name, digest: &str) {
        let mut present = lock(&self.0.present);
        if present.len() >= REMEMBERED {
            present.clear();
        }

        let places = present.entry(digest.to_owned()).or_default();
        if !places.contains(&name.at(digest)) {
            places.push(name.at(digest));
        }
    }
}

/// Where an upload goes on. The registry may give it relative to the request.
fn location(started: &Response) -> Result<String> {
    let header = started.headers().get(LOCATION);
    let location = header
        .and_then(|value| value.to_str().ok())
        .context("the registry started an upload without saying where")?;

    Ok(started.url().join(location)?.into())
}
