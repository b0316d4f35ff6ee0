//! An image, opened far enough to be compared with another.

use std::collections::BTreeSet;

use anyhow::Result;
use bytes::Bytes;

use super::append::Appender;
use crate::api::reference::ImageRef;
use crate::api::revision::Product;
use crate::image::facts::Facts;
use crate::image::layer::ConfigLayer;
use crate::image::record::Record;
use crate::plan::disruption::{self, REGISTRIES_CONF, Rules, Side, Verdict};

/// The default stands for no image at all.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// `None` for an image that laminate did not make.
    pub layer: Option<ConfigLayer>,
    /// Of what lies beneath that layer.
    pub lower: Option<Facts>,
}

impl Snapshot {
    pub async fn of(appender: &Appender, product: &Product) -> Result<Self> {
        Self::over(appender, appender.layer_of(&product.image).await?, product.lower.as_ref()).await
    }

    pub async fn over(appender: &Appender, layer: Option<ConfigLayer>, lower: Option<&ImageRef>) -> Result<Self> {
        let Some(lower) = lower else { return Ok(Self { layer, lower: None }) };
        let lower = appender.lower(lower).await?;
        let is_beneath = |facts: &&Facts| layer.as_ref().is_none_or(|layer| layer.record.lower == facts.tree);
        Ok(Self { lower: lower.platforms.iter().map(|platform| &platform.facts).find(is_beneath).cloned(), layer })
    }

    pub fn record(&self) -> Option<&Record> {
        self.layer.as_ref().map(|layer| &layer.record)
    }

    /// What a node that runs this image does to run `next`.
    pub fn verdict(&self, next: &Self, rules: &Rules) -> Verdict {
        let (old, new) = (self.registries(), next.registries());
        disruption::decide(
            Side { record: self.record(), registries: &old },
            Side { record: next.record(), registries: &new },
            rules,
            &BTreeSet::new(),
        )
    }

    fn registries(&self) -> Bytes {
        let declared = self.layer.as_ref().and_then(|layer| layer.content(REGISTRIES_CONF).cloned());
        declared.or_else(|| self.lower.as_ref()?.get(REGISTRIES_CONF)?.content).unwrap_or_default()
    }
}
