//! Opening an image far enough to compare it with another.

use anyhow::Result;

use super::append::Appender;
use crate::api::reference::ImageRef;
use crate::api::revision::BuiltImage;
use crate::image::facts::Facts;
use crate::image::layer::ConfigLayer;
use crate::plan::diff::Snapshot;

impl Appender {
    pub async fn snapshot(&self, product: &BuiltImage) -> Result<Snapshot> {
        self.snapshot_over(self.layer_of(&product.image).await?, product.lower.as_ref())
            .await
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
        let is_beneath = |facts: &&Facts| {
            layer
                .as_ref()
                .is_none_or(|layer| layer.record.lower == facts.tree)
        };
        Ok(Snapshot {
            lower: lower
                .platforms
                .iter()
                .map(|platform| &platform.facts)
                .find(is_beneath)
                .cloned(),
            layer,
        })
    }
}
