//! Gathers a pool's facts from the caches, and from the little that its task remembers.
//!
//! No request is made here, so it is cheap to do before every step.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::variants::Workshop;
use crate::api::error::StepError;
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::turn::JobRecord;
use crate::controller::context::Context;
use crate::controller::earlier;
use crate::plan::drain::Drain;
use crate::plan::handover;
use crate::plan::image_task::ImageState;
use crate::plan::mode::NodeUpdater;
use crate::plan::pool::facts::{ImageLookup, McoFacts, PoolFacts, StepKind};
use crate::plan::probe::answers::Answers;
use crate::plan::probe::jobs::Jobs;
use crate::plan::rollout::node::NodeView;

/// Each of these may be lost at any time.
#[derive(Default)]
pub struct Memory {
    last_settings: Option<Arc<LayeredPool>>,
    last_number: u64,
    pub image_lookup: Option<ImageLookup>,
    pub answers: Arc<Answers>,
    pub workshop: Workshop,
}

impl Memory {
    /// `None` if the pool is gone.
    pub fn observe(
        &mut self,
        context: &Context,
        name: &str,
        image: Arc<ImageState>,
        drains: BTreeMap<String, Drain>,
        tried: Vec<(StepKind, Option<StepError>)>,
    ) -> Option<PoolFacts> {
        let objects = context.objects_of(name)?;
        let layered = match &objects.settings {
            Some(settings) => Arc::clone(&settings.object),
            None => Arc::new(LayeredPool::new(name, LayeredPoolSpec::default())),
        };

        // What cannot be read cannot be put back, and what was read before that is out of date.
        if let Some(settings) = &objects.settings {
            self.last_settings = settings.problem.is_none().then(|| Arc::clone(&layered));
        }

        let inputs = context.inputs_of(&objects.pool.object, &layered);
        let nodes = context.members.of(name, &context.caches.nodes);

        let facts = PoolFacts {
            last_settings: self.last_settings.clone(),
            last_number: self.last_number,
            image_lookup: self.image_lookup.clone(),
            answers: Arc::clone(&self.answers),
            content: self
                .workshop
                .observe(context, name, &objects.history, &nodes),
            jobs: jobs(context, name),
            earlier: earlier::observe(context, &layered),
            mode: inputs.mode.clone(),
            mco: mco_facts(context, name, inputs.mode.updater),
            other_control_plane: other_control_plane(context, &nodes),
            own_node: context.own_node.clone(),
            membership_warnings: context.members.warnings(name),
            now: Timestamp::now(),
            objects,
            layered,
            image,
            inputs,
            nodes,
            drains,
            tried,
        };

        self.last_number = facts.highest_number();
        Some(facts)
    }
}

fn jobs(context: &Context, pool: &str) -> Jobs {
    let all = context.caches.jobs.all();
    let of_turns = all.iter().filter_map(|job| job.as_ref().clone());

    let is_open = |record: &JobRecord| {
        let node = context.caches.nodes.get(&record.node);
        let open = node.as_ref().and_then(|node| node.turns.open.as_ref());

        open.is_some_and(|turn| turn.id == record.turn)
    };

    let own = of_turns.filter(|job| job.record.pool == pool);
    Jobs::new(own.collect(), is_open)
}

fn mco_facts(context: &Context, pool: &str, updater: NodeUpdater) -> McoFacts {
    let caches = &context.caches;
    let mut facts = McoFacts {
        existing: caches.configs.get(&handover::name(pool)),
        ..McoFacts::default()
    };

    if updater == NodeUpdater::Mco {
        facts.pools = context.pools();
        facts.configs = caches.configs.all();
    }
    facts
}

/// Empty for a pool of workers, whose passes then cost only its own size.
fn other_control_plane(context: &Context, members: &[Arc<NodeView>]) -> Vec<Arc<NodeView>> {
    let own = members.iter().filter(|node| node.is_control_plane());
    let own: Vec<&str> = own.map(|node| node.name.as_str()).collect();
    if own.is_empty() {
        return Vec::new();
    }

    let mut others = context.caches.nodes.all();
    others.retain(|node| node.is_control_plane() && !own.contains(&node.name.as_str()));
    others
}
