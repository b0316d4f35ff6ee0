//! The image beneath a config layer, with the facts of each of its platforms.
//!
//! `manifests` and `layers` fetch the parts. The last few images are kept in memory, so that a
//! config edit reads nothing again.

use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use super::Appender;
use crate::api::lock;
use crate::api::reference::ImageRef;
use crate::image::bootable;
use crate::image::facts::Facts;
use crate::image::manifest::Image;

/// Facts of a real base take about 10 MB of memory, and a few milliseconds to read again from disk.
const REMEMBERED: usize = 4;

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
    pub(super) fn architectures(&self) -> Vec<String> {
        self.platforms
            .iter()
            .map(|platform| platform.architecture.clone())
            .collect()
    }

    pub(super) fn is_bootable(&self) -> bool {
        self.platforms
            .iter()
            .all(|platform| bootable::has_kernel(&platform.facts))
    }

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
        if let Some(lower) = self.remembered_lower(&key) {
            return Ok(lower);
        }

        let (is_index, mut images) = self.images(image).await?;
        keep_architectures(&mut images, architectures);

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
        self.remember_lower(key, &lower);
        Ok(lower)
    }

    fn remembered_lower(&self, key: &str) -> Option<Arc<Lower>> {
        let lowers = lock(&self.lowers);
        let (_, lower) = lowers.iter().find(|(known, _)| known == key)?;

        Some(Arc::clone(lower))
    }

    fn remember_lower(&self, key: String, lower: &Arc<Lower>) {
        let mut lowers = lock(&self.lowers);
        lowers.insert(0, (key, Arc::clone(lower)));
        lowers.truncate(REMEMBERED);
    }
}

/// Keeps the images of these architectures, or all if none is of them.
pub(super) fn keep_architectures(images: &mut Vec<(Value, Image)>, architectures: &[String]) {
    let is_wanted = |(_, image): &(Value, Image)| architectures.contains(&image.architecture());

    if images.iter().any(is_wanted) {
        images.retain(is_wanted);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::image::manifest::canonical;

    fn kept(wanted: &[String]) -> Vec<String> {
        let image = |architecture| {
            let config = canonical(json!({"architecture": architecture}));
            (Value::Null, Image::of_parts(config, &[]))
        };
        let mut images = vec![image("amd64"), image("arm64")];

        keep_architectures(&mut images, wanted);
        images.iter().map(|(_, one)| one.architecture()).collect()
    }

    #[test]
    fn an_image_with_none_of_the_wanted_architectures_keeps_all_of_its_own() {
        assert_eq!(kept(&["arm64".into(), "s390x".into()]), ["arm64"]);
        assert_eq!(kept(&["s390x".into()]), ["amd64", "arm64"]);
        assert_eq!(kept(&[]), ["amd64", "arm64"]);
    }
}
