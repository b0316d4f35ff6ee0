//! Opening an image far enough to compare it with another.
//!
//! This fetches the [`Snapshot`]s that `plan::diff` and `plan::disruption` compare.

use anyhow::Result;

use super::append::Appender;
use super::append::lower::Lower;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::image::facts::Facts;
use crate::image::layer::ConfigLayer;
use crate::plan::diff::Snapshot;

impl Appender {
    pub async fn snapshot(&self, product: &BuiltImage) -> Result<Snapshot> {
        let layer = self.layer_of(&product.image).await?;

        self.snapshot_over(layer, product.lower.as_ref()).await
    }

    pub async fn snapshot_over(
        &self,
        layer: Option<ConfigLayer>,
        lower: Option<&ImageRef>,
    ) -> Result<Snapshot> {
        let Some(lower) = lower else {
            return Ok(Snapshot { layer, lower: None });
        };

        let lower = self.lower(lower).await?;
        let facts = facts_beneath(layer.as_ref(), &lower).cloned();
        Ok(Snapshot {
            layer,
            lower: facts,
        })
    }
}

/// Those of the platform that the layer was made for, or with no layer those of the first.
fn facts_beneath<'a>(layer: Option<&ConfigLayer>, lower: &'a Lower) -> Option<&'a Facts> {
    let mut all = lower.platforms.iter().map(|platform| &platform.facts);

    match layer {
        Some(layer) => all.find(|facts| facts.tree == layer.record.lower),
        None => all.next(),
    }
}
