//! What a pool asks of its image, and the streams and BuildConfig that have a say in it.
//!
//! The controller fills this in from the cluster, and `laminate plan` from the files that it is
//! given.

use std::sync::Arc;

use kube::ResourceExt;

use crate::api::layered_pool::LayeredPool;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::BuiltImage;
use crate::api::stream::Stream;
use crate::config::rendered::Rendered;
use crate::plan::release::McoBase;

/// Finds a stream by its name.
pub type Streams<'a> = &'a (dyn Fn(&str) -> Option<Arc<Stream>> + Sync);

#[derive(Clone, Copy)]
pub struct ImageFacts<'a> {
    pub pool: &'a MachineConfigPool,
    pub layered: &'a LayeredPool,
    pub rendered: &'a Rendered,
    /// What an MCO would boot the pool from, where there is one.
    pub mco_base: Option<&'a McoBase>,
    /// The last image that was made from the pool's inputs.
    pub previous: Option<&'a BuiltImage>,
    /// What container builds are for. With none, all that the base has.
    pub architectures: &'a [String],
    /// For a preview: a custom Dockerfile to use instead of the BuildConfig's.
    pub dockerfile: Option<&'a str>,
    /// Whether the pool that this one comes after may yet finish a build that both need.
    pub is_earlier_making_image: bool,
}

impl ImageFacts<'_> {
    pub fn name(&self) -> String {
        self.pool.name_any()
    }
}
