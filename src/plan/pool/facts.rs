//! All that the rollout task has observed of one pool, and what it has tried in this pass.
//!
//! `controller::rollout::observe` fills this in from its caches, before each step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::objects::PoolObjects;
use crate::api::error::StepError;
use crate::api::layered_pool::LayeredPool;
use crate::api::machine_config::MachineConfig;
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::Trigger;
use crate::plan::after::Earlier;
use crate::plan::content::route::{Shares, Variants};
use crate::plan::drain::Drain;
use crate::plan::history::{History, Newest, Steering};
use crate::plan::image_task::ImageState;
use crate::plan::inputs::ObservedInputs;
use crate::plan::mode::ModeChoice;
use crate::plan::probe::answers::Answers;
use crate::plan::probe::jobs::Jobs;
use crate::plan::rollout::node::NodeView;

#[derive(Clone)]
pub struct PoolFacts {
    pub objects: PoolObjects,
    /// The pool's LayeredPool, or one of defaults where `objects` has none.
    pub layered: Arc<LayeredPool>,
    /// The LayeredPool as this process last saw it.
    pub last_settings: Option<Arc<LayeredPool>>,
    /// The highest revision number that this process has seen.
    pub last_number: u64,
    pub mode: ModeChoice,
    pub image: Arc<ImageState>,
    /// The inputs as they are now. The image task may be behind.
    pub inputs: ObservedInputs,
    pub nodes: Vec<Arc<NodeView>>,
    /// Empty for a pool of workers.
    pub other_control_plane: Vec<Arc<NodeView>>,
    /// Where the controller runs.
    pub own_node: Option<String>,
    pub drains: BTreeMap<String, Drain>,
    /// What gates and checks have answered, and the Jobs of the pool's turns.
    pub answers: Arc<Answers>,
    pub jobs: Jobs,
    /// What `spec.rollout.after` names, if it is set.
    pub earlier: Option<Earlier>,
    pub content: ContentFacts,
    /// Of nodes that the pool selects, and does not manage.
    pub membership_warnings: Vec<String>,
    pub image_lookup: Option<ImageLookup>,
    pub mco: McoFacts,
    /// No step is tried twice in a pass, so that no mistake here could spin or fill etcd.
    pub tried: Vec<(StepKind, Option<StepError>)>,
    pub now: Timestamp,
}

#[derive(Clone, Default)]
pub struct ContentFacts {
    /// By the ID of a revision's per-node content, once that has been loaded.
    pub shares: BTreeMap<String, Arc<Shares>>,
    /// The IDs of earlier revisions' content that could not be read a moment ago.
    pub unreadable: BTreeSet<String>,
    /// The nodes that run another pool's variant, and that some NodeConfig selects now.
    pub newcomers: BTreeSet<String>,
    pub variants: Arc<Variants>,
}

/// The registry's last word on whether it has an image.
#[derive(Clone, Debug)]
pub struct ImageLookup {
    pub image: ImageRef,
    pub is_lost: bool,
    pub at: Timestamp,
}

#[derive(Clone, Default)]
pub struct McoFacts {
    /// The MachineConfig that has the name of the pool's override.
    pub existing: Option<Arc<MachineConfig>>,
    /// All pools and configs, where there is an MCO.
    pub pools: Vec<Arc<MachineConfigPool>>,
    pub configs: Vec<Arc<MachineConfig>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StepKind {
    CreateSettings,
    AddRevision(Trigger),
    UpdateSources(u64),
    FailRevision(u64),
    EditOverride,
    EditPool,
    ClearConditions,
    LookForImage,
    Ask(Purpose),
    LoadContent(u64),
    MakeVariants,
    /// The writes to nodes, Jobs and outcomes that end a pass.
    Finish,
}

/// Each of these depends on the answers to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Whether each gate and check can be answered at all.
    Trial,
    /// Whether the earlier pool is still well at the end of its soak.
    Earlier,
    /// The nodes' gates and checks.
    Turns,
}

impl PoolFacts {
    pub fn name(&self) -> String {
        self.pool().name_any()
    }

    pub fn pool(&self) -> &MachineConfigPool {
        &self.objects.pool.object
    }

    pub fn history(&self) -> &History {
        &self.objects.history
    }

    pub fn steering(&self) -> Steering<'_> {
        Steering::of(&self.layered)
    }

    /// The image task's newest image, unless that was made before the mode changed.
    pub fn newest(&self) -> Option<Newest<'_>> {
        let product = self.image.newest.as_ref()?;
        if product.mode.is_some() && product.mode != self.mode.updater.image_mode() {
            return None;
        }

        Some(Newest {
            product,
            retriggered: self.image.retriggered,
        })
    }

    /// Whether the image task has come to rest on the inputs as they are now.
    pub fn is_image_current(&self) -> bool {
        self.image.observed.as_ref() == Some(&self.inputs)
    }

    /// The highest revision number that was ever given out. The revision itself may be gone.
    pub fn highest_number(&self) -> u64 {
        let in_status = self
            .layered
            .status
            .as_ref()
            .map_or(0, |status| status.last_revision);

        self.last_number
            .max(in_status)
            .max(self.history().last_number())
    }

    /// Whether the registry has said that it does not have the image.
    pub fn is_lost(&self, image: &ImageRef) -> bool {
        self.image_lookup
            .as_ref()
            .is_some_and(|lookup| lookup.is_lost && lookup.image == *image)
    }

    pub fn has_tried(&self, kind: StepKind) -> bool {
        self.tried.iter().any(|(tried, _)| *tried == kind)
    }

    pub fn errors(&self) -> impl Iterator<Item = (StepKind, &StepError)> {
        self.tried
            .iter()
            .filter_map(|(kind, error)| Some((*kind, error.as_ref()?)))
    }

    pub fn views(&self) -> Vec<&NodeView> {
        self.nodes.iter().map(Arc::as_ref).collect()
    }
}
