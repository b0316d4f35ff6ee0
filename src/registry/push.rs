//! Writing to registries.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, LOCATION};
use reqwest::{Body, Method, RequestBuilder, Response, StatusCode};

use super::pull::{unless_absent, verified};
use super::transport::{Broken, Request, STALL_TIMEOUT, retrying};
use super::{Registry, refusal};
use crate::api::image_name::Name;
use crate::api::lock;
use crate::image::archive::Blob;
use crate::image::manifest::{Descriptor, Image, Manifest};

const PARALLEL_BLOBS: usize = 12;
/// A registry may take this long over a large blob once it has all of it.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(120);
/// Bounds the memory of what is known to be present.
const REMEMBERED: usize = 10_000;

impl Registry {
    /// Puts every blob of `image` into `to`: its config and `own` from memory, and the rest from `from`.
    pub async fn put_blobs(
        &self,
        to: &Name,
        image: &Image,
        own: &[&Blob],
        from: &Name,
    ) -> Result<()> {
        let mut foreign = image.manifest.layers()?;
        foreign.retain(|layer| own.iter().all(|blob| blob.digest != layer.digest));
        let mut transfers: Vec<BoxFuture<'_, Result<()>>> =
            vec![self.put_blob(to, &image.config).boxed()];
        for blob in own {
            transfers.push(self.put_blob(to, blob).boxed());
        }
        for layer in foreign {
            let copy = async move {
                self.bring_blob(to, &layer, from).await.with_context(|| {
                    format!("copying layer {} from {}", layer.digest, from.repository())
                })
            };
            transfers.push(copy.boxed());
        }
        let done: BoxFuture<'_, Result<()>> = stream::iter(transfers)
            .buffer_unordered(PARALLEL_BLOBS)
            .try_collect()
            .boxed();
        done.await
            .with_context(|| format!("pushing to {}", to.repository()))
    }

    /// Pushes an image whose blobs are all in memory, under the tag or digest of `to`.
    pub async fn put_image(&self, to: &Name, image: &Image, own: &[&Blob]) -> Result<()> {
        self.put_blobs(to, image, own, to).await?;
        self.put_manifest(to, &image.manifest).await
    }

    pub async fn put_manifest(&self, to: &Name, manifest: &Manifest) -> Result<()> {
        let transport = self.transport();
        let finish = |request: RequestBuilder| {
            request
                .header(CONTENT_TYPE, manifest.media_type())
                .body(manifest.blob.bytes.clone())
        };
        let put = retrying(|| {
            transport.send(
                Request::new(Method::PUT, to, format!("manifests/{}", to.reference)),
                finish,
            )
        })
        .await;
        if put.as_ref().is_err_and(|error| refusal(error).is_some()) {
            // A blob may have been collected since it was seen.
            self.forget();
        }
        put.map(drop).with_context(|| format!("pushing {to}"))
    }

    /// Deletes a manifest and its tags. One that is gone already is no error.
    pub async fn delete(&self, name: &Name) -> Result<()> {
        let transport = self.transport();
        let request = || {
            Request::new(
                Method::DELETE,
                name,
                format!("manifests/{}", name.reference),
            )
        };
        let deleted = retrying(|| transport.send(request(), |request| request)).await;
        unless_absent(deleted)
            .map(drop)
            .with_context(|| format!("deleting {name}"))
    }

    /// Whether a push would be accepted. It starts an upload and gives it up.
    pub async fn check_push(&self, to: &Name) -> Result<()> {
        let started = self
            .start_upload(to, None)
            .await
            .with_context(|| format!("pushing to {}", to.repository()))?;
        // The registry collects an upload that it will not cancel.
        let _ = self
            .transport()
            .send(
                Request::new(Method::DELETE, to, location(&started)?),
                |request| request,
            )
            .await;
        Ok(())
    }

    async fn put_blob(&self, to: &Name, blob: &Blob) -> Result<()> {
        /// Below this size, asking first costs as much as sending.
        const WORTH_ASKING: usize = 256 << 10;
        if self.remembers(to, &blob.digest)
            || (blob.bytes.len() > WORTH_ASKING && self.has_blob(to, &blob.digest).await?)
        {
            return Ok(());
        }
        let described = Descriptor::of("", blob);
        let upload = || async {
            let started = self.start_upload(to, None).await?;
            let finished = self.finish_upload(
                to,
                &started,
                &described,
                blob.bytes.len() > WORTH_ASKING,
                || blob.bytes.clone().into(),
            );
            super::transport::within(
                COMMIT_TIMEOUT + Duration::from_secs(described.size >> 16),
                finished,
            )
            .await?
        };
        retrying(upload).await
    }

    /// Mounts the blob where the registry can, and else streams it across.
    async fn bring_blob(&self, to: &Name, blob: &Descriptor, from: &Name) -> Result<()> {
        if self.remembers(to, &blob.digest) || self.has_blob(to, &blob.digest).await? {
            return Ok(());
        }
        let copy = |source: Name| async move {
            let mount = Some((source.path.as_str(), blob.digest.as_str()))
                .filter(|_| source.host == to.host);
            let started = match self.start_upload(to, mount).await {
                Ok(mounted) if mounted.status() == StatusCode::CREATED => return Ok(()),
                Err(error) if mount.is_some() && refusal(&error).is_some() => {
                    self.start_upload(to, None).await?
                }
                started => started?,
            };
            self.stream_across(to, &started, blob, self.ask_blob(&source, blob).await?)
                .await
        };
        self.try_sources(&from.at(&blob.digest), copy).await?;
        self.remember(to, &blob.digest);
        Ok(())
    }

    async fn stream_across(
        &self,
        to: &Name,
        started: &Response,
        blob: &Descriptor,
        source: Response,
    ) -> Result<()> {
        let moved = Arc::new(Mutex::new(Instant::now()));
        let mark = Arc::clone(&moved);
        let pieces = verified(source, blob, "copying", self.0.progress.clone())
            .inspect(move |_| *lock(&mark) = Instant::now());
        // The stream can be sent only once; a second try sends nothing, is refused, and starts anew.
        let body = Mutex::new(Some(Body::wrap_stream(pieces)));
        let stalled = async {
            while lock(&moved).elapsed() < COMMIT_TIMEOUT {
                tokio::time::sleep(STALL_TIMEOUT).await;
            }
        };
        tokio::select! {
            sent = self.finish_upload(to, started, blob, true, || lock(&body).take().unwrap_or_default()) => sent,
            () = stalled => Err(Broken("the registry stopped taking the upload".to_owned()).into()),
        }
    }

    async fn start_upload(&self, to: &Name, mount: Option<(&str, &str)>) -> Result<Response> {
        let request = Request {
            also_pull: mount.map(|(path, _)| path),
            ..Request::new(Method::POST, to, "blobs/uploads/".to_owned())
        };
        let query: Vec<(&str, &str)> = mount
            .into_iter()
            .flat_map(|(path, digest)| [("mount", digest), ("from", path)])
            .collect();
        self.transport()
            .send(request, |request| {
                request.query(&query).header(CONTENT_LENGTH, 0)
            })
            .await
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
            let request = request
                .query(&[("digest", &blob.digest)])
                .header(CONTENT_TYPE, "application/octet-stream");
            request.header(CONTENT_LENGTH, blob.size).body(body())
        };
        match self.transport().send(request, finish).await {
            // The upload was cut short, or the registry has forgotten it.
            Err(error) if matches!(refusal(&error), Some(400 | 404 | 416)) => {
                Err(Broken(error.to_string()).into())
            }
            sent => sent.map(|_| self.remember(to, &blob.digest)),
        }
    }

    async fn has_blob(&self, name: &Name, digest: &str) -> Result<bool> {
        let transport = self.transport();
        let ask = || {
            transport.send(
                Request::new(Method::HEAD, name, format!("blobs/{digest}")),
                |request| request,
            )
        };
        Ok(unless_absent(retrying(ask).await)?
            .map(|_| self.remember(name, digest))
            .is_some())
    }

    fn remembers(&self, name: &Name, digest: &str) -> bool {
        lock(&self.0.present).contains(&name.at(digest).to_string())
    }

    fn remember(&self, name: &Name, digest: &str) {
        let mut present = lock(&self.0.present);
        if present.len() >= REMEMBERED {
            present.clear();
        }
        present.insert(name.at(digest).to_string());
    }
}

fn location(started: &Response) -> Result<String> {
    let given = started
        .headers()
        .get(LOCATION)
        .and_then(|value| value.to_str().ok());
    Ok(started
        .url()
        .join(given.context("the registry started an upload without saying where")?)?
        .into())
}
