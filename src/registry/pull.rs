//! Reading from registries and their mirrors.
//!
//! These are the methods of [`Registry`] that change nothing. What is asked for by digest is
//! checked against that digest.

use std::collections::BTreeSet;
use std::convert::identity;
use std::io::{BufRead, BufReader, Read};

use anyhow::{Context, Result, anyhow, ensure};
use reqwest::header::ACCEPT;
use reqwest::{Method, RequestBuilder, Response};
use serde::Deserialize;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::Registry;
use super::download::verified;
use super::response::{Broken, body, refusal, unless_absent};
use super::retry::retrying;
use super::transport::Request;
use crate::api::describe;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::manifest::{self, Descriptor, Image, Manifest};

/// What the distribution specification lets a registry refuse.
const MANIFEST_LIMIT: usize = 4 << 20;
/// For a blob that is held in memory: a config, a config layer, or facts.
const BLOB_LIMIT: usize = 512 << 20;
const TAGS_A_PAGE: usize = 1000;

impl Registry {
    /// The digest behind a name.
    pub async fn resolve(&self, name: &Name) -> Result<ImageRef> {
        if name.is_pinned() {
            return name.pinned(&name.reference);
        }

        // A HEAD costs nothing against a pull quota, but need not say the digest.
        let ask = |source: Name| async move { self.ask_manifest(Method::HEAD, &source).await };
        if let Ok(head) = self.try_sources(name, ask).await
            && let Some(digest) = content_digest(&head)
            && let Ok(image) = name.pinned(digest)
        {
            return Ok(image);
        }

        let manifest = self.manifest(name).await?;
        name.pinned(&manifest.blob.digest)
    }

    /// Whether the registry itself has this manifest.
    pub async fn exists(&self, name: &Name) -> Result<bool> {
        let found = retrying(|| self.ask_manifest(Method::HEAD, name)).await;
        let found = unless_absent(found).with_context(|| format!("looking for {name}"))?;

        Ok(found.is_some())
    }

    /// Whether the registry accepts the login that there is for this repository.
    pub async fn check_login(&self, name: &Name) -> Result<()> {
        let transport = self.transport();
        let request = || Request::new(Method::GET, name, "/v2/".to_owned());

        retrying(|| transport.send(request(), identity)).await?;
        Ok(())
    }

    /// The manifests that name this image as their subject. A registry without the API for that
    /// keeps their index under a tag.
    pub async fn referrers(&self, image: &ImageRef) -> Result<Vec<Descriptor>> {
        let name = Name::from(image);
        let ask = |source: Name| async move {
            let target = format!("referrers/{}", source.reference);
            let request = Request::new(Method::GET, &source, target);
            let response = self.transport().send(request, identity).await?;

            Manifest::parse(Blob::new(body(response, MANIFEST_LIMIT).await?))
        };

        let listed = match self.try_sources(&name, ask).await {
            Ok(index) => index.entries()?,
            Err(error) if matches!(refusal(&error), Some(400 | 404..=406)) => Vec::new(),
            Err(error) => return Err(error.context(format!("listing the referrers of {image}"))),
        };
        if !listed.is_empty() {
            return Ok(listed);
        }

        let tag = name.at(&image.digest().replace(':', "-"));
        match unless_absent(self.manifest(&tag).await)? {
            Some(index) => index.entries(),
            None => Ok(Vec::new()),
        }
    }

    /// All the tags of a repository, or none if the registry does not know it.
    pub async fn tags(&self, repository: &Name) -> Result<Vec<String>> {
        let mut tags: BTreeSet<String> = BTreeSet::new();
        let mut target = format!("tags/list?n={TAGS_A_PAGE}");

        loop {
            let page = retrying(|| self.page_of_tags(repository, &target)).await;
            let page = unless_absent(page)
                .with_context(|| format!("listing the tags of {}", repository.repository()))?;
            let page = page.unwrap_or_default();

            // A registry that ignores `last` sends the same page again.
            let last = page.last().filter(|last| !tags.contains(*last)).cloned();
            tags.extend(page);

            match last {
                Some(last) => target = format!("tags/list?n={TAGS_A_PAGE}&last={last}"),
                None => return Ok(Vec::from_iter(tags)),
            }
        }
    }

    async fn page_of_tags(&self, repository: &Name, target: &str) -> Result<Vec<String>> {
        #[derive(Deserialize)]
        struct Page {
            tags: Option<Vec<String>>,
        }

        let request = Request::new(Method::GET, repository, target.to_owned());
        let response = self.transport().send(request, identity).await?;

        let page: Page = serde_json::from_slice(&body(response, MANIFEST_LIMIT).await?)?;
        Ok(page.tags.unwrap_or_default())
    }

    pub async fn manifest(&self, name: &Name) -> Result<Manifest> {
        let fetch = |source: Name| async move {
            let response = self.ask_manifest(Method::GET, &source).await?;
            let blob = Blob::new(body(response, MANIFEST_LIMIT).await?);
            ensure!(
                !name.is_pinned() || blob.digest == name.reference,
                "the registry sent another manifest"
            );
            Manifest::parse(blob)
        };

        self.try_sources(name, fetch)
            .await
            .with_context(|| format!("reading {name}"))
    }

    /// The image for an architecture, or else an index's first if `or_any`.
    pub async fn image(&self, image: &ImageRef, architecture: &str, or_any: bool) -> Result<Image> {
        let name = Name::from(image);
        let mut manifest = self.manifest(&name).await?;

        if manifest.is_index() {
            let entries = manifest.platforms()?;
            let mut chosen = entries
                .iter()
                .find(|entry| entry.architecture() == architecture);
            if or_any {
                chosen = chosen.or(entries.first());
            }

            let chosen = chosen.with_context(|| {
                format!("{image} has no image for {architecture}; use a base that has")
            })?;
            manifest = self.manifest(&name.at(&chosen.digest)).await?;
        }

        let config = self.blob(&name, &manifest.config()?).await?;
        Ok(Image { config, manifest })
    }

    pub async fn blob(&self, name: &Name, blob: &Descriptor) -> Result<Blob> {
        let fetch = |source: Name| async move {
            let response = self.ask_blob(&source, blob).await?;
            let fetched = Blob::new(body(response, BLOB_LIMIT).await?);
            ensure!(
                fetched.digest == blob.digest,
                Broken("the registry sent other bytes".to_owned())
            );
            Ok(fetched)
        };

        let fetched = self.try_sources(&name.at(&blob.digest), fetch).await;
        fetched.with_context(|| format!("reading blob {} of {}", blob.digest, name.repository()))
    }

    /// Streams a blob through `read` on a thread of its own. It may run again after a broken
    /// transfer, and its result counts only once the digest has been checked.
    pub async fn read_blob<T: Send + 'static>(
        &self,
        name: &Name,
        blob: &Descriptor,
        read: impl Fn(&mut dyn BufRead) -> Result<T> + Clone + Send + Sync + 'static,
    ) -> Result<T> {
        let attempt = |source: Name| {
            let read = read.clone();
            async move {
                let response = self.ask_blob(&source, blob).await?;
                let pieces = verified(response, blob, "reading", self.0.progress.clone());
                let reader = SyncIoBridge::new(StreamReader::new(Box::pin(pieces)));

                tokio::task::spawn_blocking(move || read_to_end(reader, read)).await?
            }
        };

        let result = self.try_sources(&name.at(&blob.digest), attempt).await;
        result.with_context(|| format!("reading layer {} of {}", blob.digest, name.repository()))
    }

    /// Each mirror gets one try, and the last source all retries. laminate's own copy comes last.
    pub(super) async fn try_sources<T, F>(
        &self,
        name: &Name,
        attempt: impl Fn(Name) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        let mut sources = self.transport().access.mirrors.sources(name)?;
        let last = sources
            .pop()
            .ok_or_else(|| anyhow!("there is nowhere to pull from"))?;

        for mirror in sources {
            match attempt(mirror.clone()).await {
                Ok(value) => return Ok(value),
                Err(error) => tracing::debug!("mirror {mirror}: {}", describe(&error)),
            }
        }

        let error = match retrying(|| attempt(last.clone())).await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };

        match self.transport().access.copy_of(name) {
            Some(copy) => attempt(copy).await.map_err(|_| error),
            None => Err(error),
        }
    }

    pub(super) async fn ask_blob(&self, name: &Name, blob: &Descriptor) -> Result<Response> {
        let request = Request::new(Method::GET, name, format!("blobs/{}", blob.digest));

        self.transport().send(request, identity).await
    }

    async fn ask_manifest(&self, method: Method, name: &Name) -> Result<Response> {
        let accepted = [
            manifest::OCI_MANIFEST,
            manifest::OCI_INDEX,
            manifest::DOCKER_MANIFEST,
            manifest::DOCKER_LIST,
        ];
        let request = Request::new(method, name, format!("manifests/{}", name.reference));
        let accept = |request: RequestBuilder| request.header(ACCEPT, accepted.join(", "));

        self.transport().send(request, accept).await
    }
}

fn content_digest(response: &Response) -> Option<&str> {
    let header = response.headers().get("docker-content-digest")?;
    header.to_str().ok()
}

/// Runs `read`, and then takes what it left, since the digest is checked only at the end.
fn read_to_end<T>(blob: impl Read, read: impl Fn(&mut dyn BufRead) -> Result<T>) -> Result<T> {
    let mut reader = BufReader::with_capacity(256 << 10, blob);
    let value = read(&mut reader);

    // A fault of the transfer explains any that `read` met.
    std::io::copy(&mut reader, &mut std::io::sink()).map_err(|error| Broken(error.to_string()))?;
    value
}
