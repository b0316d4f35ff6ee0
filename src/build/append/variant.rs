//! Makes a node's variant: the pool's image, with a layer of that node's own content on top.
//!
//! A [`Workbench`] has all that a pool's variants share, so that each costs little more than its own
//! layer.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::lower::{Lower, Platform};
use super::{Appender, Assembled, is_own, top_manifest};
use crate::api::describe;
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::cluster::sealing::ClusterKey;
use crate::config::own::{self, Merged, OwnConfig};
use crate::config::rendered::Rendered;
use crate::image::Unfit;
use crate::image::layer::own::{self as own_layer, Placed};
use crate::image::layer::{ConfigLayer, Needs};
use crate::image::manifest::{Image, Manifest};
use crate::plan::content::share::Index;
use crate::plan::rollout::node::NodeView;

/// What a node's own secrets may come to. They travel in an annotation of its Node.
const SECRETS_LIMIT: usize = 64 << 10;

pub struct Workbench {
    pool: String,
    image: ImageRef,
    rendered_name: String,
    rendered: Rendered,
    lower_image: ImageRef,
    lower: Arc<Lower>,
    /// For each of `lower`'s platforms: the pool's image, and its config as placed there.
    platforms: Vec<(Image, Placed)>,
    /// The pool's config layer, of this machine's architecture or else the first.
    layer: ConfigLayer,
}

/// A variant that exists only in memory so far.
pub struct Made {
    /// Its `layer` is of the pool's content and the node's together.
    pub assembled: Assembled,
    pub merged: Merged,
}

/// What a pool's image was made of.
pub struct PoolImage<'a> {
    pub pool: &'a str,
    pub image: &'a ImageRef,
    pub lower: &'a ImageRef,
    pub rendered_name: &'a str,
    pub rendered: Rendered,
}

impl Workbench {
    pub fn image(&self) -> &ImageRef {
        &self.image
    }
}

impl Appender {
    pub async fn workbench(&self, pool: &str, built: &BuiltImage) -> Result<Workbench> {
        let (Some(lower), Some(rendered)) = (&built.lower, &built.rendered_image) else {
            bail!(Unfit(format!("{} was built elsewhere", built.image)));
        };

        let parts = PoolImage {
            pool,
            image: &built.image,
            lower,
            rendered_name: &built.rendered_config,
            rendered: self.load_rendered(rendered).await?,
        };
        let (_, images) = self.images(&built.image).await?;
        let layer = self.layer_of(&built.image).await?;

        let images = images.into_iter().map(|(_, image)| image).collect();
        self.set_up(parts, images, layer.unwrap_or_default()).await
    }

    /// The same for an image that no registry has.
    pub async fn workbench_for(
        &self,
        parts: PoolImage<'_>,
        assembled: &Assembled,
    ) -> Result<Workbench> {
        let images = assembled.images.iter().map(|(image, _)| image.clone());

        self.set_up(parts, images.collect(), assembled.layer.clone())
            .await
    }

    /// Writes nothing to any registry. Fails with [`Unfit`] if the node's content is at fault.
    pub async fn variant(
        &self,
        bench: &Workbench,
        index: &Index<'_>,
        node: &NodeView,
        key: &ClusterKey,
    ) -> Result<Made> {
        let configs = index.own_configs(node);
        let configs = configs.map_err(|error| Unfit(describe(&error)))?;

        let secret_paths = index.secret_paths();
        let merged = own::merge_over(&bench.rendered, &configs, secret_paths, &key.naming_key());
        let merged = merged.map_err(|error| Unfit(describe(&error)))?;
        check_size_of_secrets(&merged, &configs)?;

        let blamed = |error: anyhow::Error| match error.is::<Unfit>() {
            true => Unfit(describe(&merged.blame(error))).into(),
            false => error,
        };
        let mut images = Vec::new();
        let mut whole = None;
        let mut warnings = merged.warnings.clone();

        for (platform, (image, of_pool)) in bench.lower.platforms.iter().zip(&bench.platforms) {
            let placed = self.place(&bench.lower_image, platform, &merged.rendered);
            let placed = placed.await.map_err(blamed)?;
            let layer = own_layer::between(of_pool, placed, &platform.facts).map_err(blamed)?;

            let variant = image.append(&layer.packed, &bench.pool, &bench.rendered_name)?;
            images.push((variant, layer.packed));

            if whole.is_none() || is_own(&platform.platform) {
                warnings.truncate(merged.warnings.len());
                warnings.extend(layer.warnings);
                whole = Some(ConfigLayer {
                    record: layer.record.over(bench.layer.record.clone()),
                    contents: layer.contents,
                });
            }
        }

        let platforms = bench.lower.platforms.iter().zip(&images);
        let entries: Vec<(Value, &Manifest)> = platforms
            .map(|(platform, (image, _))| (platform.platform.clone(), &image.manifest))
            .collect();

        let assembled = Assembled {
            top: top_manifest(&entries, bench.lower.is_index),
            layer: whole.unwrap_or_default(),
            warnings,
            is_bootable: bench.lower.is_bootable(),
            lower: bench.image.clone(),
            images,
        };
        Ok(Made { assembled, merged })
    }

    /// As [`Self::push`]. The node's own layer is not sent again if a variant on an earlier image of
    /// the pool has it.
    pub async fn push_variant(&self, assembled: &Assembled, to: &Name) -> Result<Vec<ImageRef>> {
        for (_, layer) in &assembled.images {
            self.registry.has_blob(to, &layer.gzip.digest).await?;
        }

        self.push(assembled, to).await
    }

    async fn set_up(
        &self,
        parts: PoolImage<'_>,
        images: Vec<Image>,
        layer: ConfigLayer,
    ) -> Result<Workbench> {
        let lower = self.lower(parts.lower).await?;

        let mut platforms = Vec::new();
        for platform in &lower.platforms {
            let is_its = |image: &&Image| image.architecture() == platform.architecture;
            let image = images.iter().find(is_its).with_context(|| {
                format!("{} has no image for {}", parts.image, platform.architecture)
            })?;

            let placed = self.place(parts.lower, platform, &parts.rendered).await?;
            platforms.push((image.clone(), placed));
        }

        Ok(Workbench {
            pool: parts.pool.to_owned(),
            image: parts.image.clone(),
            rendered_name: parts.rendered_name.to_owned(),
            rendered: parts.rendered,
            lower_image: parts.lower.clone(),
            lower,
            platforms,
            layer,
        })
    }

    /// It stops at each base file whose bytes it needs, and starts again with them.
    async fn place(
        &self,
        lower: &ImageRef,
        platform: &Platform,
        rendered: &Rendered,
    ) -> Result<Placed> {
        let mut base_files = BTreeMap::new();

        loop {
            let needs = match own_layer::place(rendered, &platform.facts, &base_files) {
                Ok(placed) => return Ok(placed),
                Err(error) => error.downcast::<Needs>()?,
            };

            let lower = Name::from(lower);
            let bytes = self.base_file(&lower, &platform.image, &needs).await?;
            base_files.insert(needs.sha256, bytes);
        }
    }
}

fn check_size_of_secrets(merged: &Merged, configs: &[OwnConfig<'_>]) -> Result<()> {
    let size: usize = merged.secrets.values().map(|bytes| bytes.len()).sum();

    if size > SECRETS_LIMIT {
        let names: Vec<&str> = configs.iter().map(|config| config.name).collect();
        bail!(Unfit(format!(
            "NodeConfig {}: the node's secret files come to {size} bytes, and the limit is \
             {SECRETS_LIMIT}; move what all nodes share to a MachineConfig",
            names.join(", ")
        )));
    }
    Ok(())
}
