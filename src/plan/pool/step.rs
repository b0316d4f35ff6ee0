//! What the rollout task can be told to do.
//!
//! `controller::rollout::execute` has one arm for each step, and chooses nothing.

use jiff::Timestamp;
use serde_json::Value;

use super::facts::{PoolFacts, Purpose, StepKind};
use crate::api::fault::Fault;
use crate::api::layered_pool::LayeredPool;
use crate::api::node::Order;
use crate::api::reference::ImageRef;
use crate::api::wait::Wait;
use crate::plan::handover::OverrideEdit;
use crate::plan::history::entry::Entry;
use crate::plan::history::outcome::StatusEdit;
use crate::plan::probe::Question;
use crate::plan::probe::jobs::JobEdit;
use crate::plan::rollout::VariantOrder;
use crate::plan::rollout::node_plan::NodePlan;
use crate::plan::rollout::patch::{Granter, Orders, Sealer};

#[derive(Debug)]
pub enum Next {
    /// Take this step, observe again, and ask again.
    Step(PoolStep),
    /// Carry this out and report it, which ends the pass.
    Finish(Box<PoolPlan>),
}

#[derive(Debug)]
pub enum PoolStep {
    /// With an empty spec, so that no field manager owns the defaults.
    CreateSettings,
    PutSettingsBack(Box<LayeredPool>),
    AddRevision(Box<Entry>),
    /// With a merge patch.
    UpdateSources {
        revision: u64,
        patch: Value,
    },
    /// A step of its own, since the rollback that follows must never be on record without it.
    FailRevision(Box<StatusEdit>),
    EditOverride(OverrideEdit),
    /// A merge patch of the MachineConfigPool.
    EditPool(Value),
    /// A merge patch of its status, as laminate lets it go.
    ClearConditions(Value),
    /// Asks the registry whether it still has the target.
    LookForImage(ImageRef),
    Ask(Purpose, Vec<Question>),
    /// Reads a revision's per-node content from the registry.
    LoadContent(u64),
    MakeVariants(Vec<VariantOrder>),
}

#[derive(Debug, Default)]
pub struct PoolPlan {
    pub outcomes: Vec<StatusEdit>,
    /// In the order of the facts' nodes. `None` if no node is to be touched.
    pub nodes: Option<Vec<NodePlan>>,
    /// What is the same in every node's order. `None` keeps each node's own.
    pub order: Option<Order>,
    pub jobs: Vec<JobEdit>,
    pub wait: Option<Wait>,
    pub fault: Option<Fault>,
    /// Whether the pool's target is in doubt, so that its status must keep the last known one.
    pub is_on_hold: bool,
    /// When time alone could change this plan.
    pub wake_at: Option<Timestamp>,
}

impl PoolStep {
    pub fn kind(&self) -> StepKind {
        match self {
            Self::CreateSettings | Self::PutSettingsBack(_) => StepKind::CreateSettings,
            Self::AddRevision(entry) => StepKind::AddRevision(entry.trigger),
            Self::UpdateSources { revision, .. } => StepKind::UpdateSources(*revision),
            Self::FailRevision(edit) => StepKind::FailRevision(edit.revision),
            Self::EditOverride(_) => StepKind::EditOverride,
            Self::EditPool(_) => StepKind::EditPool,
            Self::ClearConditions(_) => StepKind::ClearConditions,
            Self::LookForImage(_) => StepKind::LookForImage,
            Self::Ask(purpose, _) => StepKind::Ask(*purpose),
            Self::LoadContent(revision) => StepKind::LoadContent(*revision),
            Self::MakeVariants(_) => StepKind::MakeVariants,
        }
    }
}

impl PoolPlan {
    /// What goes into the order of every node of this plan.
    pub fn orders<'a>(
        &'a self,
        facts: &'a PoolFacts,
        grant: Granter<'a>,
        seal: Sealer<'a>,
    ) -> Orders<'a> {
        Orders {
            template: self.order.as_ref(),
            history: Some(facts.history()),
            grant,
            seal,
        }
    }

    pub fn waiting(wait: Wait) -> Self {
        Self {
            wait: Some(wait),
            ..Self::default()
        }
    }
}
