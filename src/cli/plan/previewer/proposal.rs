//! One pool as it would be: all that a preview of it starts from.

use std::sync::Arc;

use crate::api::condition;
use crate::api::layered_pool::LayeredPool;
use crate::api::pool::{IMAGE_BUILD_DEGRADED, MachineConfigPool};
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::config::Input;
use crate::plan::content::Content;
use crate::plan::history::{History, Steering};
use crate::plan::release::McoBase;
use crate::plan::rollout::node::NodeView;

pub struct Proposal<'a> {
    pub pool: &'a MachineConfigPool,
    pub layered: LayeredPool,
    pub inputs: Vec<Input>,
    pub dockerfile: Option<&'a str>,
    pub content: Arc<Content>,
    pub nodes: Vec<&'a NodeView>,
    /// Whether `nodes` is the one node that the user has asked about.
    pub is_of_one_node: bool,
    pub architectures: &'a [String],
    pub history: History,
    /// The images of other pools that its nodes may come from.
    pub elsewhere: Vec<BuiltImage>,
    pub mco_base: Option<McoBase>,
}

impl Proposal<'_> {
    pub fn members(&self) -> Vec<Arc<NodeView>> {
        self.nodes.iter().copied().cloned().map(Arc::new).collect()
    }

    pub fn rolled_back(&self) -> Option<&PoolRevision> {
        let failed = self.history.rolled_back(Steering::of(&self.layered))?;

        self.pool.is_layered().then_some(failed)
    }

    pub fn build_fault(&self) -> Option<&str> {
        let conditions = &self.layered.status.as_ref()?.conditions;

        condition::holding(conditions, IMAGE_BUILD_DEGRADED).map(|fault| fault.message.as_str())
    }

    /// The image to compare with, and the nodes that would move.
    ///
    /// What failed is still in the configs. It goes out again with any other edit, and not alone.
    pub fn starting_point(&self, is_changed: bool) -> (Option<&BuiltImage>, &[&NodeView]) {
        if self.rolled_back().is_none() {
            return (self.built(), &self.nodes);
        }

        match self.history.target() {
            Some(target) if is_changed => (Some(&target.spec.product), &self.nodes),
            _ => (self.built(), &[]),
        }
    }

    /// How an image that a node runs was made, here or in another pool.
    pub fn product_of(&self, image: Option<&ImageRef>) -> Option<&BuiltImage> {
        let revisions = self.history.newest_first();
        let own = revisions.map(|revision| &revision.spec.product);

        own.chain(&self.elsewhere)
            .find(|built| Some(&built.image) == image)
    }

    /// The last image that was made from the pool's inputs, while it is layered.
    pub fn built(&self) -> Option<&BuiltImage> {
        let built = self.history.latest_built()?;

        self.pool.is_layered().then_some(&built.spec.product)
    }
}
