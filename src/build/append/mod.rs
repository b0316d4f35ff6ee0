//! Appends the config layer in-process: no build pod, and no download of a base that was seen before.

pub mod cache;
pub mod lower;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use bytes::Bytes;
use futures::future::try_join_all;
use serde_json::Value;

use self::cache::Cache;
use self::lower::{Lower, Platform};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::config::rendered::Rendered;
use crate::image::archive::{self, Member};
use crate::image::bootable;
use crate::image::facts::Facts;
use crate::image::layer::{self, ConfigLayer, Made, Needs};
use crate::image::manifest::{Image, Manifest, own_architecture};
use crate::registry::Registry;

/// The repository, beside the image streams', that keeps facts for the next controller and for `plan`.
pub const FACTS_REPOSITORY: &str = "laminate-facts";
/// A smaller layer is read again as quickly as its facts are fetched.
const WORTH_SHARING: u64 = 256 << 10;
const RENDERED_FILE: &str = "/rendered-config.json";

pub struct Appender {
    pub registry: Registry,
    cache: Cache,
    shared: Option<Name>,
    may_share: bool,
    /// By digest and architectures, the most recent first.
    lowers: Mutex<Vec<(String, Arc<Lower>)>>,
    reading: tokio::sync::Mutex<()>,
}

/// What to append, and what to stamp on it.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    pub lower: &'a ImageRef,
    /// The pool's base. Where `lower` is another image, container builds made it of this.
    pub base: Option<&'a ImageRef>,
    /// Those of `lower`'s to keep. With none, all.
    pub architectures: &'a [String],
    pub rendered: &'a Rendered,
    pub pool: &'a str,
    /// Empty for the image that a container build starts from.
    pub rendered_name: &'a str,
}

/// An image that exists only in memory so far.
pub struct Assembled {
    pub top: Manifest,
    /// Of this machine's architecture, or else the first.
    pub layer: ConfigLayer,
    pub warnings: Vec<String>,
    /// Whether each architecture has a kernel.
    pub is_bootable: bool,
    lower: ImageRef,
    images: Vec<(Image, archive::Packed)>,
}

impl Appender {
    pub fn new(registry: Registry, cache: Cache) -> Self {
        Self {
            registry,
            cache,
            shared: None,
            may_share: false,
            lowers: Mutex::default(),
            reading: tokio::sync::Mutex::default(),
        }
    }

    /// Also looks for facts in a repository, and if `may_share` leaves them there.
    pub fn with_shared_facts(self, repository: Name, may_share: bool) -> Self {
        Self {
            shared: Some(repository),
            may_share,
            ..self
        }
    }

    /// Keeps an image's own parts at hand, so that it can be compared and rebuilt without the registry.
    pub fn remember(&self, assembled: &Assembled) {
        let parts = assembled
            .images
            .iter()
            .flat_map(|(image, layer)| [&image.manifest.blob, &image.config, &layer.gzip]);
        parts
            .chain([&assembled.top.blob])
            .for_each(|blob| self.cache.put(&blob.digest, &blob.bytes));
    }

    /// Writes nothing to any registry.
    pub async fn assemble(&self, recipe: Recipe<'_>) -> Result<Assembled> {
        let lower = self.lower_of(recipe.lower, recipe.architectures).await?;
        let base = self.built_on(&lower, recipe).await?;
        let (mut images, mut warnings, mut shown) = (Vec::new(), Vec::new(), None);
        for platform in &lower.platforms {
            let built_on = base
                .as_ref()
                .and_then(|base| base.facts_of(&platform.architecture));
            let made = self.make(recipe, platform, built_on).await?;
            images.push((
                platform
                    .image
                    .append(&made.packed, recipe.pool, recipe.rendered_name)?,
                made.packed,
            ));
            let fresh: Vec<String> = made
                .warnings
                .into_iter()
                .filter(|warning| !warnings.contains(warning))
                .collect();
            warnings.extend(fresh);
            if shown.is_none() || is_own(&platform.platform) {
                shown = Some(made.layer);
            }
        }
        let entries: Vec<(Value, &Manifest)> = lower
            .platforms
            .iter()
            .zip(&images)
            .map(|(platform, (image, _))| (platform.platform.clone(), &image.manifest))
            .collect();
        let top = match entries[..] {
            [(_, only)] if !lower.is_index => only.clone(),
            _ => Manifest::index(&entries),
        };
        let is_bootable = lower
            .platforms
            .iter()
            .all(|platform| bootable::has_kernel(&platform.facts));

        Ok(Assembled {
            top,
            layer: shown.unwrap_or_default(),
            warnings,
            is_bootable,
            lower: recipe.lower.clone(),
            images,
        })
    }

    /// The base beneath a build, in the architectures that were built.
    pub async fn built_on(&self, lower: &Lower, recipe: Recipe<'_>) -> Result<Option<Arc<Lower>>> {
        let Some(base) = recipe
            .base
            .filter(|base| base.digest() != recipe.lower.digest())
        else {
            return Ok(None);
        };
        let built: Vec<String> = lower
            .platforms
            .iter()
            .map(|platform| platform.architecture.clone())
            .collect();

        self.lower_of(base, &built).await.map(Some)
    }

    /// Pushes under the tag of `to`. Returns each platform's image, and last the whole.
    pub async fn push(&self, assembled: &Assembled, to: &Name) -> Result<Vec<ImageRef>> {
        let from = Name::from(&assembled.lower);
        let push_one = async |(image, layer): &(Image, archive::Packed)| {
            self.registry
                .put_blobs(to, image, &[&layer.gzip], &from)
                .await?;
            let digest = &image.manifest.blob.digest;
            self.registry
                .put_manifest(
                    &if assembled.top.is_index() {
                        to.at(digest)
                    } else {
                        to.clone()
                    },
                    &image.manifest,
                )
                .await?;
            to.pinned(digest)
        };
        let mut pushed = Vec::new();
        for image in &assembled.images {
            pushed.push(push_one(image));
        }
        let mut pushed = try_join_all(pushed).await?;
        if assembled.top.is_index() {
            self.registry.put_manifest(to, &assembled.top).await?;
            pushed.push(to.pinned(&assembled.top.blob.digest)?);
        }
        Ok(pushed)
    }

    /// Makes `image` available under the tag of `to`, with its digest unchanged.
    pub async fn copy(&self, image: &ImageRef, to: &Name) -> Result<ImageRef> {
        let from = Name::from(image);
        let top = self.manifest(&from).await?;
        let (_, mut images) = self.images(image).await?;
        // An index is accepted only with all that it lists, attestations included.
        for other in top.others()? {
            let manifest = self.manifest(&from.at(&other.digest)).await?;
            images.push((
                Value::Null,
                Image {
                    config: self.blob(&from, &manifest.config()?).await?,
                    manifest,
                },
            ));
        }
        for (_, one) in &images {
            self.registry.put_blobs(to, one, &[], &from).await?;
            if top.is_index() {
                self.registry
                    .put_manifest(&to.at(&one.manifest.blob.digest), &one.manifest)
                    .await?;
            }
        }
        self.registry.put_manifest(to, &top).await?;
        to.pinned(image.digest())
    }

    /// The config layer of an image, or `None` for one that was built elsewhere.
    pub async fn layer_of(&self, image: &ImageRef) -> Result<Option<ConfigLayer>> {
        let (_, images) = self.images(image).await?;
        let (_, chosen) = images
            .iter()
            .find(|(platform, _)| is_own(platform))
            .or(images.first())
            .context("the index is empty")?;
        let Some(layer) = chosen.config_layer()? else {
            return Ok(None);
        };
        ConfigLayer::open(&self.blob(&image.into(), &layer).await?.bytes)
            .map(Some)
            .with_context(|| image.to_string())
    }

    pub async fn store_rendered(&self, to: &Name, rendered: &Rendered) -> Result<ImageRef> {
        self.store(to, RENDERED_FILE, rendered.to_bytes().into())
            .await
    }

    pub async fn load_rendered(&self, image: &ImageRef) -> Result<Rendered> {
        Rendered::parse(&self.load(&image.into(), RENDERED_FILE).await?)
    }

    async fn make(
        &self,
        recipe: Recipe<'_>,
        platform: &Platform,
        built_on: Option<&Facts>,
    ) -> Result<Made> {
        let mut fetched = BTreeMap::new();
        let reader = if recipe.rendered_name.is_empty() {
            layer::Reader::Build
        } else {
            layer::Reader::Node { built_on }
        };
        loop {
            let needs = match tokio::task::block_in_place(|| {
                layer::make(reader, recipe.rendered, &platform.facts, &fetched)
            }) {
                Ok(made) => return Ok(made),
                Err(error) => error.downcast::<Needs>()?,
            };
            fetched.insert(
                needs.sha256.clone(),
                self.base_file(&recipe.lower.into(), &platform.image, &needs)
                    .await?,
            );
        }
    }

    /// Keeps one file in a registry, as an image that any tool can unpack.
    async fn store(&self, to: &Name, path: &str, bytes: Bytes) -> Result<ImageRef> {
        let layer = tokio::task::block_in_place(|| {
            archive::pack(&[(path.to_owned(), Member::file(bytes))].into())
        })?;
        let image = Image::of_layer(&layer);
        self.registry.put_image(to, &image, &[&layer.gzip]).await?;
        to.pinned(&image.manifest.blob.digest)
    }

    async fn load(&self, from: &Name, path: &str) -> Result<Bytes> {
        let layer = self
            .registry
            .manifest(from)
            .await?
            .layers()?
            .pop()
            .with_context(|| format!("{from} has no layer"))?;
        let mut files = archive::files(&self.registry.blob(from, &layer).await?.bytes)?;
        files
            .remove(path)
            .with_context(|| format!("{from} has no {path}"))
    }
}

fn is_own(platform: &Value) -> bool {
    platform["architecture"] == own_architecture()
}
