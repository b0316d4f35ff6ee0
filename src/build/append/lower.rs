//! Getting to know an image once: its manifests, configs and facts, from the nearest place that has them.

use std::collections::BTreeSet;
use std::io::{BufRead, Read};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use serde_json::Value;

use super::Appender;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::{describe, lock, sha256_hex};
use crate::config::source::MAX_FILE_BYTES;
use crate::image::archive::{self, Blob};
use crate::image::facts::{self, Facts};
use crate::image::layer::Needs;
use crate::image::manifest::{Descriptor, Image, Manifest};
use crate::image::scan;
use crate::registry::unless_absent;

/// Facts of a real base take about 10 MB of memory, and a few milliseconds to read again from disk.
const REMEMBERED: usize = 4;
/// Each layer being read takes a core, and memory for its paths.
const PARALLEL_LAYERS: usize = 4;
const FACTS_FILE: &str = "/facts";

/// An image that a config layer can go on.
pub struct Lower {
    pub is_index: bool,
    pub platforms: Vec<Platform>,
}

pub struct Platform {
    /// As the index describes it; null without one.
    pub platform: Value,
    pub architecture: String,
    pub image: Image,
    pub facts: Facts,
}

impl Lower {
    /// Equal for two images whose files differ only in times and volatile paths.
    pub fn trees(&self) -> Vec<&str> {
        self.platforms
            .iter()
            .map(|platform| platform.facts.tree.as_str())
            .collect()
    }

    pub fn facts_of(&self, architecture: &str) -> Option<&Facts> {
        self.platforms
            .iter()
            .find(|platform| platform.architecture == architecture)
            .map(|platform| &platform.facts)
    }
}

impl Appender {
    pub async fn lower(&self, image: &ImageRef) -> Result<Arc<Lower>> {
        self.lower_of(image, &[]).await
    }

    /// With only these architectures, or with all if it has none of them.
    pub async fn lower_of(&self, image: &ImageRef, architectures: &[String]) -> Result<Arc<Lower>> {
        let key = format!("{} {}", image.digest(), architectures.join(","));
        let remembered = lock(&self.lowers)
            .iter()
            .find(|(known, _)| *known == key)
            .map(|(_, lower)| Arc::clone(lower));
        if let Some(lower) = remembered {
            return Ok(lower);
        }

        let (is_index, mut images) = self.images(image).await?;
        let is_wanted = |(_, one): &(Value, Image)| architectures.contains(&one.architecture());
        if images.iter().any(is_wanted) {
            images.retain(is_wanted);
        }

        let mut platforms = Vec::new();
        for (platform, one) in images {
            let facts = self.facts(&image.into(), &one.manifest.layers()?).await?;
            platforms.push(Platform {
                platform,
                architecture: one.architecture(),
                image: one,
                facts,
            });
        }

        let lower = Arc::new(Lower {
            is_index,
            platforms,
        });
        let mut lowers = lock(&self.lowers);
        lowers.insert(0, (key, Arc::clone(&lower)));
        lowers.truncate(REMEMBERED);
        Ok(lower)
    }

    pub async fn architectures(&self, image: &ImageRef) -> Result<BTreeSet<String>> {
        let (_, images) = self.images(image).await?;

        Ok(images.iter().map(|(_, one)| one.architecture()).collect())
    }

    /// Whether `image` is an index, and its image for each platform.
    pub async fn images(&self, image: &ImageRef) -> Result<(bool, Vec<(Value, Image)>)> {
        let name = Name::from(image);
        let top = self.manifest(&name).await?;
        let mut manifests = Vec::new();
        if top.is_index() {
            for entry in top.platforms().with_context(|| image.to_string())? {
                manifests.push((
                    entry.platform.clone(),
                    self.manifest(&name.at(&entry.digest)).await?,
                ));
            }
        } else {
            manifests.push((Value::Null, top.clone()));
        }
        let mut images = Vec::new();
        for (platform, manifest) in manifests {
            images.push((
                platform,
                Image {
                    config: self.blob(&name, &manifest.config()?).await?,
                    manifest,
                },
            ));
        }
        Ok((top.is_index(), images))
    }

    pub(super) async fn blob(&self, name: &Name, blob: &Descriptor) -> Result<Blob> {
        self.by_digest(&blob.digest, self.registry.blob(name, blob))
            .await
    }

    /// The bytes of a base file that the facts do not hold.
    pub(super) async fn base_file(
        &self,
        name: &Name,
        image: &Image,
        needs: &Needs,
    ) -> Result<Bytes> {
        let search = async {
            for layer in image.manifest.layers()?.iter().rev() {
                let facts = self.layer_facts(name, layer).await?;
                if facts
                    .beneath("")
                    .any(|(_, fact)| fact.detail == needs.sha256)
                {
                    let sha256 = needs.sha256.clone();
                    let find = move |layer: &mut dyn BufRead| {
                        scan::find(archive::decompress(layer)?, &sha256, MAX_FILE_BYTES as u64)
                    };
                    if let Some(bytes) = self.registry.read_blob(name, layer, find).await? {
                        return Ok(Blob::new(bytes));
                    }
                }
            }
            Err(crate::image::Unfit(format!(
                "{}: the base's file is larger than the limit of 64 MiB; change it in the Dockerfile",
                needs.path
            ))
            .into())
        };
        Ok(self
            .by_digest(&format!("sha256:{}", needs.sha256), search)
            .await?
            .bytes)
    }

    pub async fn manifest(&self, name: &Name) -> Result<Manifest> {
        Manifest::parse(
            self.by_digest(&name.reference, async {
                Ok(self.registry.manifest(name).await?.blob)
            })
            .await?,
        )
    }

    async fn by_digest(
        &self,
        digest: &str,
        fetch: impl Future<Output = Result<Blob>>,
    ) -> Result<Blob> {
        if let Some(blob) = self
            .cache
            .get(digest)
            .map(Blob::new)
            .filter(|blob| blob.digest == digest)
        {
            return Ok(blob);
        }
        let blob = fetch.await?;
        self.cache.put(digest, &blob.bytes);
        Ok(blob)
    }

    async fn facts(&self, name: &Name, layers: &[Descriptor]) -> Result<Facts> {
        let digests: Vec<&str> = layers.iter().map(|layer| layer.digest.as_str()).collect();
        let key = format!(
            "tree-v{}-{}",
            facts::VERSION,
            sha256_hex(digests.join(",").as_bytes())
        );
        if let Some(facts) = self.cached(&key) {
            return Ok(facts);
        }
        // Pools that share a new base wait for one reading of it.
        let _turn = self.reading.lock().await;
        if let Some(facts) = self.cached(&key) {
            return Ok(facts);
        }
        let parallel = std::thread::available_parallelism()
            .map_or(1, usize::from)
            .min(PARALLEL_LAYERS);
        let reads = layers
            .iter()
            .cloned()
            .enumerate()
            .map(|(index, layer)| async move {
                anyhow::Ok((index, self.layer_facts(name, &layer).await?))
            });
        let mut each: Vec<(usize, Facts)> =
            stream::iter(reads.map(FutureExt::boxed).collect::<Vec<_>>())
                .buffer_unordered(parallel)
                .try_collect()
                .boxed()
                .await?;
        each.sort_by_key(|(index, _)| *index);
        let each: Vec<Facts> = each.into_iter().map(|(_, facts)| facts).collect();
        let flat = tokio::task::spawn_blocking(move || Facts::flatten(&each)).await?;
        self.cache.put(&key, &flat);
        Facts::open(flat)
    }

    async fn layer_facts(&self, name: &Name, layer: &Descriptor) -> Result<Facts> {
        let key = format!(
            "layer-v{}-{}",
            facts::VERSION,
            layer.digest.trim_start_matches("sha256:")
        );
        if let Some(facts) = self.cached(&key) {
            return Ok(facts);
        }
        let shared = self
            .shared
            .as_ref()
            .filter(|_| layer.size >= super::WORTH_SHARING)
            .map(|shared| shared.at(&key));
        let stored = match &shared {
            Some(shared) => unless_absent(self.load(shared, FACTS_FILE).await)
                .ok()
                .flatten(),
            None => None,
        };
        let bytes = match stored.filter(|bytes| Facts::open(bytes.clone()).is_ok()) {
            Some(bytes) => bytes,
            None => {
                let cache = self.cache.clone();
                let scan = move |layer: &mut dyn BufRead| {
                    scan::layer(archive::decompress(layer)?.by_ref(), cache.scratch()?)
                };
                let bytes = self.registry.read_blob(name, layer, scan).await?;
                if let Some(shared) = shared.filter(|_| self.may_share)
                    && let Err(error) = self.store(&shared, FACTS_FILE, bytes.clone()).await
                {
                    tracing::warn!(
                        "keeping a layer's facts in the registry: {}",
                        describe(&error)
                    );
                }
                bytes
            }
        };
        self.cache.put(&key, &bytes);
        Facts::open(bytes)
    }

    fn cached(&self, key: &str) -> Option<Facts> {
        Facts::open(self.cache.get(key)?).ok()
    }
}
