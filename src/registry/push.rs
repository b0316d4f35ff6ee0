//! Writing images and manifests to registries, and deleting them. `upload` sends each blob.

use std::convert::identity;

use anyhow::{Context, Result};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, RequestBuilder};

use super::Registry;
use super::response::{may_be_immutable, refusal, unless_absent};
use super::retry::retrying;
use super::transport::Request;
use crate::api::image_name::Name;
use crate::image::archive::Blob;
use crate::image::manifest::{Image, Manifest};

const PARALLEL_BLOBS: usize = 12;

impl Registry {
    /// Puts every blob of `image` into `to`: its config and `own` from memory, and the rest from
    /// `from`.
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
                self.copy_blob(to, &layer, from).await.with_context(|| {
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
        let target = format!("manifests/{}", to.reference);
        let request = || Request::new(Method::PUT, to, target.clone());

        let put = retrying(|| transport.send(request(), finish)).await;

        // An immutable tag may refuse even the manifest that it has.
        if put.as_ref().is_err_and(may_be_immutable) && self.is_tagged(to, manifest).await {
            return Ok(());
        }
        if put.as_ref().is_err_and(|error| refusal(error).is_some()) {
            // A blob may have been collected since it was seen.
            self.forget();
        }

        put.with_context(|| format!("pushing {to}"))?;
        Ok(())
    }

    /// Deletes a manifest and its tags. One that is gone already is no error.
    pub async fn delete(&self, name: &Name) -> Result<()> {
        let transport = self.transport();
        let target = format!("manifests/{}", name.reference);
        let request = || Request::new(Method::DELETE, name, target.clone());

        let deleted = retrying(|| transport.send(request(), identity)).await;
        unless_absent(deleted).with_context(|| format!("deleting {name}"))?;
        Ok(())
    }

    async fn is_tagged(&self, tag: &Name, manifest: &Manifest) -> bool {
        if tag.is_pinned() {
            return false;
        }

        let tagged = self.resolve(tag).await;
        tagged.is_ok_and(|image| image.digest() == manifest.blob.digest)
    }
}
