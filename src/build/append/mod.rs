//! Appends the config layer in-process: no build pod, and no download of a base that was seen
//! before.
//!
//! [`Appender::assemble`] makes an image in memory, and [`Appender::push`] sends it. `image::layer`
//! decides what the layer holds, from the facts that `lower` gathers about the image beneath.

mod artifact;
pub mod cache;
pub mod inventory;
mod layers;
pub mod lower;
mod manifests;
pub mod variant;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use futures::future::try_join_all;
use serde_json::Value;

use self::cache::Cache;
use self::lower::{Lower, Platform};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::config::rendered::Rendered;
use crate::image::archive::{Blob, Packed};
use crate::image::facts::Facts;
use crate::image::layer::{self, ConfigLayer, Made, Needs};
use crate::image::manifest::{Image, Manifest, own_architecture};
use crate::registry::Registry;

pub struct Appender {
    pub registry: Registry,
    cache: Cache,
    /// The facts repository, if there is one.
    shared: Option<Name>,
    may_share: bool,
    /// By digest and architectures, the most recent first.
    lowers: Mutex<Vec<(String, Arc<Lower>)>>,
    /// Held while an image's layers are read.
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
    /// For each platform, the image and its config layer.
    images: Vec<(Image, Packed)>,
}

impl<'a> Recipe<'a> {
    /// The pool's base, if container builds lie between it and the config layer.
    fn base_beneath_builds(self) -> Option<&'a ImageRef> {
        self.base
            .filter(|base| base.digest() != self.lower.digest())
    }

    fn reader(self, built_on: Option<&'a Facts>) -> layer::Reader<'a> {
        if self.rendered_name.is_empty() {
            layer::Reader::Build
        } else {
            layer::Reader::Node { built_on }
        }
    }
}

impl Assembled {
    /// An index takes the tag, and its images go by digest. A lone image takes the tag itself.
    fn destination(&self, image: &Image, to: &Name) -> Name {
        if self.top.is_index() {
            to.at(&image.manifest.blob.digest)
        } else {
            to.clone()
        }
    }
}

/// Collects each platform's config layer, in the order of the lower image's platforms.
#[derive(Default)]
struct Assembly {
    images: Vec<(Image, Packed)>,
    warnings: Vec<String>,
    layer: Option<ConfigLayer>,
}

impl Assembly {
    fn add(&mut self, recipe: Recipe<'_>, platform: &Platform, made: Made) -> Result<()> {
        let image = platform
            .image
            .append(&made.packed, recipe.pool, recipe.rendered_name)?;
        self.images.push((image, made.packed));

        // Most warnings are the same for every platform.
        let mut warnings = made.warnings;
        warnings.retain(|warning| !self.warnings.contains(warning));
        self.warnings.extend(warnings);

        if self.layer.is_none() || is_own(&platform.platform) {
            self.layer = Some(made.layer);
        }
        Ok(())
    }

    fn finish(self, recipe: Recipe<'_>, lower: &Lower) -> Assembled {
        let mut entries = Vec::new();
        for (platform, (image, _)) in lower.platforms.iter().zip(&self.images) {
            entries.push((platform.platform.clone(), &image.manifest));
        }

        Assembled {
            top: top_manifest(&entries, lower.is_index),
            layer: self.layer.unwrap_or_default(),
            warnings: self.warnings,
            is_bootable: lower.is_bootable(),
            lower: recipe.lower.clone(),
            images: self.images,
        }
    }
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

    /// Keeps an image's own parts at hand, so that it can be compared and rebuilt without the
    /// registry.
    pub fn remember(&self, assembled: &Assembled) {
        let keep = |blob: &Blob| self.cache.put(&blob.digest, &blob.bytes);

        for (image, layer) in &assembled.images {
            keep(&image.manifest.blob);
            keep(&image.config);
            keep(&layer.gzip);
        }
        keep(&assembled.top.blob);
    }

    /// Writes nothing to any registry.
    pub async fn assemble(&self, recipe: Recipe<'_>) -> Result<Assembled> {
        let lower = self.lower_of(recipe.lower, recipe.architectures).await?;
        let base = self.built_on(&lower, recipe).await?;

        let mut assembly = Assembly::default();
        for platform in &lower.platforms {
            let built_on = base
                .as_ref()
                .and_then(|base| base.facts_of(&platform.architecture));
            let made = self.make_layer(recipe, platform, built_on).await?;
            assembly.add(recipe, platform, made)?;
        }

        Ok(assembly.finish(recipe, &lower))
    }

    /// The base beneath a build, in the architectures that were built.
    pub async fn built_on(&self, lower: &Lower, recipe: Recipe<'_>) -> Result<Option<Arc<Lower>>> {
        let Some(base) = recipe.base_beneath_builds() else {
            return Ok(None);
        };

        self.lower_of(base, &lower.architectures()).await.map(Some)
    }

    /// Pushes under the tag of `to`. Returns each platform's image, and last the whole.
    pub async fn push(&self, assembled: &Assembled, to: &Name) -> Result<Vec<ImageRef>> {
        let from = Name::from(&assembled.lower);
        let push_one = async |(image, layer): &(Image, Packed)| {
            self.registry
                .put_blobs(to, image, &[&layer.gzip], &from)
                .await?;

            let destination = assembled.destination(image, to);
            self.registry
                .put_manifest(&destination, &image.manifest)
                .await?;
            to.pinned(&image.manifest.blob.digest)
        };

        let mut pushes = Vec::new();
        for image in &assembled.images {
            pushes.push(push_one(image));
        }
        let mut pushed = try_join_all(pushes).await?;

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
            images.push((Value::Null, self.with_config(&from, manifest).await?));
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
        let chosen = own_or_first(&images).context("the index is empty")?;
        let Some(descriptor) = chosen.config_layer()? else {
            return Ok(None);
        };

        let blob = self.blob(&image.into(), &descriptor).await?;
        let layer = ConfigLayer::open(&blob.bytes).with_context(|| image.to_string())?;
        Ok(Some(layer))
    }

    /// Making a layer stops at each base file whose bytes it needs, and starts again with them.
    async fn make_layer(
        &self,
        recipe: Recipe<'_>,
        platform: &Platform,
        built_on: Option<&Facts>,
    ) -> Result<Made> {
        let reader = recipe.reader(built_on);
        let lower = Name::from(recipe.lower);
        let mut base_files = BTreeMap::new();

        loop {
            let make = || layer::make(reader, recipe.rendered, &platform.facts, &base_files);
            let needs = match tokio::task::block_in_place(make) {
                Ok(made) => return Ok(made),
                Err(error) => error.downcast::<Needs>()?,
            };

            let bytes = self.base_file(&lower, &platform.image, &needs).await?;
            base_files.insert(needs.sha256, bytes);
        }
    }
}

/// The result is an index wherever the lower image was, even if only one platform is kept.
fn top_manifest(entries: &[(Value, &Manifest)], is_lower_an_index: bool) -> Manifest {
    match entries {
        [(_, only)] if !is_lower_an_index => (*only).clone(),
        _ => Manifest::index(entries),
    }
}

fn own_or_first<T>(by_platform: &[(Value, T)]) -> Option<&T> {
    let own = by_platform.iter().find(|(platform, _)| is_own(platform));
    let (_, chosen) = own.or(by_platform.first())?;

    Some(chosen)
}

fn is_own(platform: &Value) -> bool {
    platform["architecture"] == own_architecture()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::image::manifest::canonical;

    #[test]
    fn one_platform_of_an_index_stays_an_index() {
        let image = Image::of_parts(canonical(json!({})), &[]);
        let entries = [(json!({"architecture": "arm64"}), &image.manifest)];

        assert!(top_manifest(&entries, true).is_index());
        assert_eq!(
            top_manifest(&entries, false).blob.digest,
            image.manifest.blob.digest
        );
    }

    #[test]
    fn this_machines_architecture_is_chosen_and_else_the_first() {
        let entry = |architecture| (json!({"architecture": architecture}), architecture);
        let own = own_architecture();

        assert_eq!(own_or_first(&[entry("m68k"), entry(own)]), Some(&own));
        assert_eq!(own_or_first(&[entry("m68k"), entry("vax")]), Some(&"m68k"));
        assert_eq!(own_or_first::<&str>(&[]), None);
    }
}
