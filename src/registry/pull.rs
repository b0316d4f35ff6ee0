//! Reading from registries and their mirrors.

use std::io::{BufRead, BufReader};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{Stream, StreamExt, stream};
use reqwest::header::ACCEPT;
use reqwest::{Method, Response};
use sha2::{Digest, Sha256};
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::transport::{Broken, Request, STALL_TIMEOUT, body, retrying, within};
use super::{Progress, Registry, refusal};
use crate::api::describe;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::image::archive::Blob;
use crate::image::manifest::{self, Descriptor, Image, Manifest};

/// What the distribution specification lets a registry refuse.
const MANIFEST_LIMIT: usize = 4 << 20;
/// For a blob that is held in memory: a config, a config layer, or facts.
const BLOB_LIMIT: usize = 512 << 20;

impl Registry {
    /// The digest behind a name.
    pub async fn resolve(&self, name: &Name) -> Result<ImageRef> {
        if name.is_pinned() {
            return name.pinned(&name.reference);
        }
        // A HEAD costs nothing against a pull quota, but need not say the digest.
        let head = self
            .try_sources(name, |source| async move {
                self.ask_manifest(Method::HEAD, &source).await
            })
            .await;
        match head.ok().and_then(|head| {
            name.pinned(head.headers().get("docker-content-digest")?.to_str().ok()?)
                .ok()
        }) {
            Some(image) => Ok(image),
            None => name.pinned(&self.manifest(name).await?.blob.digest),
        }
    }

    /// Whether the registry itself has this manifest.
    pub async fn exists(&self, name: &Name) -> Result<bool> {
        let found = retrying(|| self.ask_manifest(Method::HEAD, name)).await;
        Ok(unless_absent(found)
            .with_context(|| format!("looking for {name}"))?
            .is_some())
    }

    pub async fn manifest(&self, name: &Name) -> Result<Manifest> {
        let fetch = |source: Name| async move {
            let blob = Blob::new(
                body(
                    self.ask_manifest(Method::GET, &source).await?,
                    MANIFEST_LIMIT,
                )
                .await?,
            );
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
            let all = manifest.platforms()?;
            let chosen = all
                .iter()
                .find(|entry| entry.architecture() == architecture)
                .or(all.first().filter(|_| or_any));
            let chosen = chosen.with_context(|| {
                format!("{image} has no image for {architecture}; use a base that has")
            })?;
            manifest = self.manifest(&name.at(&chosen.digest)).await?;
        }
        Ok(Image {
            config: self.blob(&name, &manifest.config()?).await?,
            manifest,
        })
    }

    pub async fn blob(&self, name: &Name, blob: &Descriptor) -> Result<Blob> {
        let fetch = |source: Name| async move {
            let fetched = Blob::new(body(self.ask_blob(&source, blob).await?, BLOB_LIMIT).await?);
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
                let pieces = verified(
                    self.ask_blob(&source, blob).await?,
                    blob,
                    "reading",
                    self.0.progress.clone(),
                );
                let bridge = SyncIoBridge::new(StreamReader::new(Box::pin(pieces)));
                let work = move || {
                    let mut reader = BufReader::with_capacity(256 << 10, bridge);
                    let value = read(&mut reader);
                    // A fault of the transfer explains any that `read` met.
                    std::io::copy(&mut reader, &mut std::io::sink())
                        .map_err(|error| Broken(error.to_string()))?;
                    value
                };
                tokio::task::spawn_blocking(work).await?
            }
        };
        let result = self.try_sources(&name.at(&blob.digest), attempt).await;
        result.with_context(|| format!("reading layer {} of {}", blob.digest, name.repository()))
    }

    /// Each mirror gets one try, and the last source all retries.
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
        retrying(|| attempt(last.clone())).await
    }

    pub(super) async fn ask_blob(&self, name: &Name, blob: &Descriptor) -> Result<Response> {
        self.transport()
            .send(
                Request::new(Method::GET, name, format!("blobs/{}", blob.digest)),
                |request| request,
            )
            .await
    }

    async fn ask_manifest(&self, method: Method, name: &Name) -> Result<Response> {
        let accepted = [
            manifest::OCI_MANIFEST,
            manifest::OCI_INDEX,
            manifest::DOCKER_MANIFEST,
            manifest::DOCKER_LIST,
        ];
        let request = Request::new(method, name, format!("manifests/{}", name.reference));
        self.transport()
            .send(request, |request| {
                request.header(ACCEPT, accepted.join(", "))
            })
            .await
    }
}

/// Turns "not found" into `None`.
pub fn unless_absent<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if refusal(&error) == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

/// A blob's pieces, with progress. If it stalls or is not what its digest says, it ends in an
/// error, and gives that error again when asked once more.
pub(super) fn verified(
    response: Response,
    blob: &Descriptor,
    doing: &str,
    progress: Progress,
) -> impl Stream<Item = std::io::Result<Bytes>> + Send + use<> {
    struct Transfer {
        response: Result<Response, String>,
        hasher: Sha256,
        done: u64,
    }
    let (digest, size) = (blob.digest.clone(), blob.size);
    let what = format!("{doing} layer {:.12}", digest.trim_start_matches("sha256:"));
    progress(&what, 0, size);
    let start = Transfer {
        response: Ok(response),
        hasher: Sha256::new(),
        done: 0,
    };
    stream::unfold(start, move |mut transfer| {
        let (digest, what, progress) = (digest.clone(), what.clone(), progress.clone());
        async move {
            let piece = match &mut transfer.response {
                Ok(response) => match within(STALL_TIMEOUT, response.chunk()).await {
                    Ok(piece) => piece.map_err(|error| describe(&error.without_url().into())),
                    Err(stalled) => Err(stalled.0),
                },
                Err(fault) => Err(fault.clone()),
            };
            let fault = match piece {
                Ok(Some(piece)) if transfer.done + piece.len() as u64 <= size => {
                    transfer.hasher.update(&piece);
                    transfer.done += piece.len() as u64;
                    progress(&what, transfer.done, size);
                    return Some((Ok(piece), transfer));
                }
                Ok(None)
                    if digest
                        == format!(
                            "sha256:{}",
                            hex::encode(transfer.hasher.clone().finalize())
                        ) =>
                {
                    return None;
                }
                Ok(_) => "the registry sent other bytes than the digest names".to_owned(),
                Err(fault) => fault,
            };
            transfer.response = Err(fault.clone());
            Some((Err(std::io::Error::other(fault)), transfer))
        }
    })
    // Readers ask again after the end, which a bare `unfold` does not survive.
    .fuse()
}
