//! All the images of one revision: the pool's, and on demand each node's variant.
//!
//! The variants are made anew in memory, since the registry has only those that nodes run. Previews,
//! `diff`, `blame` and a revision's summary read them from here.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::append::Appender;
use super::append::variant::Workbench;
use crate::api::revision::BuiltImage;
use crate::cluster::sealing::ClusterKey;
use crate::image::Unfit;
use crate::plan::content::Content;
use crate::plan::content::share::Index;
use crate::plan::diff::Snapshot;
use crate::plan::rollout::node::NodeView;

/// The default stands for no revision at all.
#[derive(Default)]
pub struct RevisionImages {
    pub of_pool: Snapshot,
    pub content: Arc<Content>,
    /// `None` if the revision has no per-node content.
    pub bench: Option<Workbench>,
}

pub struct NodeImage {
    pub snapshot: Snapshot,
    /// For each of the node's own paths, the NodeConfigs that name it, in merge order.
    pub suppliers: BTreeMap<String, Vec<String>>,
    pub warnings: Vec<String>,
}

impl RevisionImages {
    pub async fn open(
        appender: &Appender,
        pool: &str,
        built: &BuiltImage,
        key: &ClusterKey,
    ) -> Result<Self> {
        let content = appender.content_of(built, key).await?;

        Self::with_content(appender, pool, built, Arc::new(content)).await
    }

    /// The same, for a caller that has the revision's content.
    pub async fn with_content(
        appender: &Appender,
        pool: &str,
        built: &BuiltImage,
        content: Arc<Content>,
    ) -> Result<Self> {
        let bench = match built.node_content {
            Some(_) => Some(appender.workbench(pool, built).await?),
            None => None,
        };

        Ok(Self {
            of_pool: appender.snapshot(built).await?,
            content,
            bench,
        })
    }

    /// `index` is of `self.content`. Fails with [`Unfit`] if the node's content is at fault.
    pub async fn of_node(
        &self,
        appender: &Appender,
        index: &Index<'_>,
        node: &NodeView,
        key: &ClusterKey,
    ) -> Result<NodeImage> {
        if index.configs_of(node).is_empty() {
            return Ok(self.without_own_content());
        }

        let bench = self.bench.as_ref().context("the image takes no variants")?;
        let made = appender.variant(bench, index, node, key).await?;

        Ok(NodeImage {
            snapshot: Snapshot {
                layer: Some(made.assembled.layer),
                lower: self.of_pool.lower.clone(),
            },
            suppliers: made.merged.suppliers,
            warnings: made.assembled.warnings,
        })
    }

    /// A node's image here, and in the `next` revision. `indexes` are of their contents. Fails with
    /// [`Unfit`] if the node's next content is at fault.
    pub async fn before_and_after(
        &self,
        next: &Self,
        appender: &Appender,
        [index, next_index]: &[Index<'_>; 2],
        node: &NodeView,
        key: &ClusterKey,
    ) -> Result<[NodeImage; 2]> {
        let after = next.of_node(appender, next_index, node, key).await?;

        // A node whose content was at fault never got it.
        let before = match self.of_node(appender, index, node, key).await {
            Err(error) if error.is::<Unfit>() => self.without_own_content(),
            made => made?,
        };

        Ok([before, after])
    }

    fn without_own_content(&self) -> NodeImage {
        NodeImage {
            snapshot: self.of_pool.clone(),
            suppliers: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }
}
