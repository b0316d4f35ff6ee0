//! What an image's layers hold: their facts, and now and then one file's bytes.
//!
//! A layer's facts come from the disk cache, else from the registry's facts repository, and only
//! else from streaming the layer itself. `lower` asks here for each platform.

use std::io::{BufRead, Read};

use anyhow::Result;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};

use super::Appender;
use crate::api::image_name::Name;
use crate::api::{describe, sha256_hex};
use crate::config::source::MAX_FILE_BYTES;
use crate::image::archive::{self, Blob};
use crate::image::facts::{self, Facts};
use crate::image::layer::Needs;
use crate::image::manifest::{Descriptor, Image};
use crate::image::packages::listing;
use crate::image::{Unfit, scan};

/// Each layer being read takes a core, and memory for its paths.
const PARALLEL_LAYERS: usize = 4;
/// A smaller layer is read again as quickly as its facts are fetched.
const WORTH_SHARING: u64 = 256 << 10;
const FACTS_FILE: &str = "/facts";

impl Appender {
    /// The facts of the file tree that these layers make together.
    pub(super) async fn facts(&self, name: &Name, layers: &[Descriptor]) -> Result<Facts> {
        let key = tree_key(layers);
        if let Some(facts) = self.cached_facts(&key) {
            return Ok(facts);
        }

        // Pools that share a new base wait for one reading of it.
        let _reading = self.reading.lock().await;
        if let Some(facts) = self.cached_facts(&key) {
            return Ok(facts);
        }

        let each = self.facts_of_each(name, layers).await?;
        let flat = tokio::task::spawn_blocking(move || Facts::flatten(&each)).await?;
        self.keep(&key, flat)
    }

    /// The bytes of a base file that the facts do not hold.
    pub(super) async fn base_file(
        &self,
        name: &Name,
        image: &Image,
        needs: &Needs,
    ) -> Result<Bytes> {
        let digest = format!("sha256:{}", needs.sha256);
        let search = self.search_layers(name, image, needs);

        Ok(self.cached_or(&digest, search).await?.bytes)
    }

    async fn search_layers(&self, name: &Name, image: &Image, needs: &Needs) -> Result<Blob> {
        for layer in image.manifest.layers()?.iter().rev() {
            let facts = self.layer_facts(name, layer).await?;
            if !has_file(&facts, &needs.sha256) {
                continue;
            }

            let sha256 = needs.sha256.clone();
            let find = move |layer: &mut dyn BufRead| {
                scan::find(archive::decompress(layer)?, &sha256, MAX_FILE_BYTES as u64)
            };
            if let Some(bytes) = self.registry.read_blob(name, layer, find).await? {
                return Ok(Blob::new(bytes));
            }
        }

        let message = format!(
            "{}: the base's file is larger than the limit of 64 MiB; change it in the Dockerfile",
            needs.path
        );
        Err(Unfit(message).into())
    }

    /// In the layers' order, although several are read at once.
    async fn facts_of_each(&self, name: &Name, layers: &[Descriptor]) -> Result<Vec<Facts>> {
        let mut reads = Vec::new();
        for (index, layer) in layers.iter().enumerate() {
            let read = async move { anyhow::Ok((index, self.layer_facts(name, layer).await?)) };
            reads.push(read.boxed());
        }

        let mut each: Vec<(usize, Facts)> = stream::iter(reads)
            .buffer_unordered(parallel_layers())
            .try_collect()
            .boxed()
            .await?;

        each.sort_by_key(|(index, _)| *index);
        Ok(each.into_iter().map(|(_, facts)| facts).collect())
    }

    async fn layer_facts(&self, name: &Name, layer: &Descriptor) -> Result<Facts> {
        let key = layer_key(layer);
        if let Some(facts) = self.cached_facts(&key) {
            return Ok(facts);
        }

        let shared = shared_name(self.shared.as_ref(), layer);
        if let Some(bytes) = self.load_shared(shared.as_ref()).await {
            return self.keep(&key, bytes);
        }

        let bytes = self.scan_layer(name, layer).await?;
        let facts = self.keep(&key, bytes.clone())?;
        if listing::are_final(&facts) {
            self.share(shared.as_ref(), &bytes).await;
        }
        Ok(facts)
    }

    /// Opens the facts, and caches them unless a passing fault has left out their packages.
    fn keep(&self, key: &str, bytes: Bytes) -> Result<Facts> {
        let facts = Facts::open(bytes.clone())?;
        if listing::are_final(&facts) {
            self.cache.put(key, &bytes);
        }

        Ok(facts)
    }

    async fn scan_layer(&self, name: &Name, layer: &Descriptor) -> Result<Bytes> {
        let cache = self.cache.clone();
        let scan = move |layer: &mut dyn BufRead| {
            let scratch = cache.scratch();
            let spool = tempfile::tempfile_in(&scratch)?;
            scan::layer(archive::decompress(layer)?.by_ref(), spool, &scratch)
        };

        self.registry.read_blob(name, layer, scan).await
    }

    /// Any failure counts as absence, since the layer can still be read.
    async fn load_shared(&self, shared: Option<&Name>) -> Option<Bytes> {
        let bytes = self.load(shared?, FACTS_FILE).await.ok()?;
        Facts::open(bytes.clone()).ok()?;

        Some(bytes)
    }

    async fn share(&self, shared: Option<&Name>, facts: &Bytes) {
        if self.may_share
            && let Some(shared) = shared
            && let Err(error) = self.store(shared, FACTS_FILE, facts.clone()).await
        {
            tracing::warn!(
                "keeping a layer's facts in the registry: {}",
                describe(&error)
            );
        }
    }

    fn cached_facts(&self, key: &str) -> Option<Facts> {
        Facts::open(self.cache.get(key)?).ok()
    }
}

fn tree_key(layers: &[Descriptor]) -> String {
    let digests: Vec<&str> = layers.iter().map(|layer| layer.digest.as_str()).collect();
    let hash = sha256_hex(digests.join(",").as_bytes());

    format!("tree-v{}-{hash}", facts::VERSION)
}

/// It names the layer's facts in the cache, and is their tag in the facts repository.
fn layer_key(layer: &Descriptor) -> String {
    let hex = layer.digest.trim_start_matches("sha256:");

    format!("layer-v{}-{hex}", facts::VERSION)
}

/// Where in the facts repository a layer's facts belong, if they are worth keeping there.
fn shared_name(repository: Option<&Name>, layer: &Descriptor) -> Option<Name> {
    if layer.size < WORTH_SHARING {
        return None;
    }

    Some(repository?.at(&layer_key(layer)))
}

fn has_file(facts: &Facts, sha256: &str) -> bool {
    facts.beneath("").any(|(_, fact)| fact.detail == sha256)
}

fn parallel_layers() -> usize {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    cores.min(PARALLEL_LAYERS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_large_layers_facts_are_shared_and_under_its_digest() {
        let repository: Name = "registry.example/laminate-facts".parse().unwrap();
        let small = Descriptor::of("", &Blob::new(Bytes::new()));
        let large = Descriptor {
            size: WORTH_SHARING,
            ..small.clone()
        };

        assert_eq!(shared_name(Some(&repository), &small), None);
        assert_eq!(shared_name(None, &large), None);

        let name = shared_name(Some(&repository), &large).unwrap();
        assert_eq!(name.repository(), repository.repository());
        assert!(name.reference.ends_with(&sha256_hex(b"")));
    }
}
