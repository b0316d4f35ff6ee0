//! A controller whose every choice is made by `plan::pool`, and whose writes go to the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Cluster, merge};
use crate::api::disruption::Disruption;
use crate::api::error::{ErrorKind, StepError};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::node::Goal;
use crate::api::parsed::Parsed;
use crate::api::reference::ImageRef;
use crate::api::revision::PoolRevision;
use crate::api::settings::Mode;
use crate::plan::after::{Earlier, EarlierPool};
use crate::plan::drain::Drain;
use crate::plan::history::entry::{Entry, EntryFacts};
use crate::plan::history::outcome::StatusEdit;
use crate::plan::image_task::ImageState;
use crate::plan::inputs::ObservedInputs;
use crate::plan::mode;
use crate::plan::pool::facts::{ContentFacts, ImageLookup, McoFacts, PoolFacts, StepKind};
use crate::plan::pool::objects::PoolObjects;
use crate::plan::pool::step::{Next, PoolPlan, PoolStep};
use crate::plan::pool::{self, status};
use crate::plan::probe::Question;
use crate::plan::probe::answers::Answers;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::patch;
use crate::plan::simulation::content::Workshop;
use crate::plan::simulation::{Machine, invariants, number};

/// What the controller loses when it restarts.
#[derive(Default)]
pub(super) struct Memory {
    last_settings: Option<Arc<LayeredPool>>,
    last_number: u64,
    image_lookup: Option<ImageLookup>,
    drains: BTreeMap<String, Drain>,
    answers: Arc<Answers>,
    workshop: Workshop,
}

impl Cluster {
    /// One pass of the controller's rollout task.
    pub fn pass(&mut self) {
        Arc::make_mut(&mut self.memory.answers).begin_pass(self.now);
        let mut facts = self.observe(Vec::new());

        let plan = loop {
            match pool::next(&facts) {
                Next::Finish(plan) => break plan,
                Next::Step(step) => {
                    let outcome = (step.kind(), self.execute(&facts, step).err());
                    facts.tried.push(outcome);
                    facts = self.observe(facts.tried);
                }
            }
        };

        let finished = self.finish(&facts, &plan);
        facts.tried.push((StepKind::Finish, finished.err()));
        invariants::check_pass(&facts, &self.machines, &self.probes);

        self.drain(&facts, &plan);
        self.report(&facts, &plan);
    }

    pub fn observe(&mut self, tried: Vec<(StepKind, Option<StepError>)>) -> PoolFacts {
        let settings = self.layered.clone().map(Parsed::whole);
        let layered = match &settings {
            Some(settings) => Arc::clone(
                self.memory
                    .last_settings
                    .insert(Arc::clone(&settings.object)),
            ),
            None => Arc::new(LayeredPool::new("worker", LayeredPoolSpec::default())),
        };

        let inputs = ObservedInputs {
            config_epoch: 0,
            settings: String::new(),
            builds: String::new(),
            mode: mode::choose(Mode::DaemonSetFallback, &self.mco),
        };
        let image = ImageState {
            observed: Some(inputs.clone()),
            newest: self.newest.clone(),
            ..ImageState::default()
        };

        let facts = PoolFacts {
            objects: PoolObjects {
                pool: Parsed::whole(self.pool.clone()),
                settings,
                history: self.history(),
                unreadable_revision: None,
                has_cluster_key: self.has_cluster_key,
                name_problem: None,
            },
            layered,
            last_settings: self.memory.last_settings.clone(),
            last_number: self.memory.last_number,
            mode: inputs.mode.clone(),
            image: Arc::new(image),
            inputs,
            nodes: self.views(),
            other_control_plane: self.other_control_plane.clone(),
            own_node: self.own_node.clone(),
            drains: self.memory.drains.clone(),
            answers: Arc::clone(&self.memory.answers),
            jobs: self.probes.observe(&self.machines),
            earlier: Some(
                self.earlier
                    .as_ref()
                    .map_or(Earlier::Missing, |pool| pool.as_earlier()),
            ),
            content: ContentFacts {
                newcomers: self.newcomers.clone(),
                ..self.memory.workshop.observe()
            },
            membership_warnings: Vec::new(),
            image_lookup: self.memory.image_lookup.clone(),
            mco: McoFacts::default(),
            tried,
            now: self.now,
        };

        self.memory.last_number = facts.highest_number();
        facts
    }

    fn as_earlier(&self) -> Earlier {
        let layered = self.layered.clone().unwrap();
        let has_newest = self
            .history()
            .latest_built()
            .map(|built| &built.spec.product)
            == self.newest.as_ref();

        Earlier::Found(EarlierPool {
            pool: Arc::new(self.pool.clone()),
            is_status_current: has_newest && !self.is_image_behind,
            layered: Arc::new(layered),
            history: self.history(),
            nodes: self.views(),
        })
    }

    fn views(&self) -> Vec<Arc<NodeView>> {
        let views = self.machines.iter().map(Machine::view);

        views.map(Arc::new).collect()
    }

    fn execute(&mut self, facts: &PoolFacts, step: PoolStep) -> Result<(), StepError> {
        match step {
            PoolStep::LoadContent(_) | PoolStep::MakeVariants(_) if self.is_registry_wiped => {
                return Err(ErrorKind::Refused.error("the registry has lost it"));
            }
            PoolStep::LoadContent(_) | PoolStep::MakeVariants(_) => {}
            PoolStep::LookForImage(_) | PoolStep::Ask(..) => {}
            _ => self.admit()?,
        }

        match step {
            PoolStep::CreateSettings => self.layered = Some((*facts.layered).clone()),
            PoolStep::PutSettingsBack(layered) => self.layered = Some(*layered),
            PoolStep::AddRevision(entry) => self.add_revision(facts, *entry),
            PoolStep::UpdateSources { revision, patch } => merge(self.revision(revision), &patch),
            PoolStep::FailRevision(edit) => self.set_outcome(&edit),
            PoolStep::EditPool(patch) | PoolStep::ClearConditions(patch) => {
                merge(&mut self.pool, &patch)
            }
            PoolStep::LookForImage(image) => self.look_for(image),
            PoolStep::Ask(_, questions) => self.ask(questions),
            PoolStep::LoadContent(revision) => self.memory.workshop.load(facts, revision),
            PoolStep::MakeVariants(orders) => {
                self.variants_made += orders.len();
                for order in &orders {
                    self.memory.workshop.make(facts, order);
                }
            }
            PoolStep::EditOverride(_) => unreachable!("no MCO runs here"),
        }
        Ok(())
    }

    /// The API server's answer to one write.
    fn admit(&mut self) -> Result<(), StepError> {
        if self.random.f32() < self.refusals {
            return Err(ErrorKind::Refused.error("forbidden"));
        }

        self.writes += 1;
        Ok(())
    }

    fn add_revision(&mut self, facts: &PoolFacts, entry: Entry) {
        let ten = |image: &ImageRef| number(&Goal::Image(image.clone())).map(|image| image / 10);
        let target = facts.history().target();
        let is_live = target.is_some_and(|target| ten(target.image()) == ten(&entry.product.image));

        let mut revision = entry.into_revision(&EntryFacts {
            pool: facts.pool(),
            layered: &facts.layered,
            number: facts.highest_number() + 1,
            mode: facts.mode.updater.image_mode(),
            images: Err("an image here is only a number".to_owned()),
            now: self.now,
        });
        if is_live {
            revision.spec.disruption = Disruption::Live;
        }

        self.revisions.push(revision);
    }

    fn revision(&mut self, number: u64) -> &mut PoolRevision {
        self.revisions
            .iter_mut()
            .find(|revision| revision.number() == number)
            .unwrap()
    }

    fn set_outcome(&mut self, edit: &StatusEdit) {
        self.revision(edit.revision).status = Some(edit.status.clone());
    }

    fn look_for(&mut self, image: ImageRef) {
        self.memory.image_lookup = Some(ImageLookup {
            image,
            is_lost: self.is_registry_wiped,
            at: self.now,
        });
    }

    fn ask(&mut self, questions: Vec<Question>) {
        for question in questions {
            let reply = self.probes.reply(&question, &self.all_machines());

            self.probes.asked.push(question.clone());
            Arc::make_mut(&mut self.memory.answers).record(question, reply, self.now);
        }
    }

    /// The writes are independent, so any of them may fail while the others are made.
    fn finish(&mut self, facts: &PoolFacts, plan: &PoolPlan) -> Result<(), StepError> {
        let orders = plan.orders(facts, &|_, _| None, &|_, _, _| None);
        let mut outcomes = Vec::new();

        for edit in &plan.jobs {
            let admitted = self.admit();
            outcomes.push(admitted.map(|()| self.probes.edit(edit, &self.machines, self.now)));
        }
        for (index, node_plan) in plan.nodes.iter().flatten().enumerate() {
            if let Some(patch) = patch::of(&facts.nodes[index], node_plan, orders) {
                outcomes.push(self.admit().map(|()| self.machines[index].patch(patch)));
            }
        }
        for edit in &plan.outcomes {
            outcomes.push(self.admit().map(|()| self.set_outcome(edit)));
        }

        outcomes.into_iter().collect()
    }

    /// A drain takes one pass, unless a disruption budget is in its way.
    fn drain(&mut self, facts: &PoolFacts, plan: &PoolPlan) {
        let is_cordoned = |name: &str| {
            let machine = self
                .machines
                .iter()
                .find(|machine| machine.name == name)
                .unwrap();
            machine.cordon().is_some() && machine.is_unschedulable
        };
        let wanted = pool::drains(facts, plan, is_cordoned);

        self.memory.drains.clear();
        for machine in &mut self.machines {
            if !wanted.contains(&machine.name.as_str()) {
                continue;
            }

            machine.has_pods &= self.undrainable.contains(&machine.name);
            let drain = if machine.has_pods {
                Drain::Evicting(Some("a disruption budget keeps a pod".to_owned()))
            } else {
                Drain::Finished
            };
            self.memory.drains.insert(machine.name.clone(), drain);
        }
    }

    fn report(&mut self, facts: &PoolFacts, plan: &PoolPlan) {
        let statuses = status::of(facts, plan, None);

        if statuses.pool.is_some() && self.admit().is_ok() {
            self.pool.status = statuses.pool;
        }
        if statuses.writes_layered && self.admit().is_ok() {
            self.layered.as_mut().unwrap().status = Some(statuses.layered);
        }
    }
}
