//! One pool's objects, and a controller whose every choice is made by `plan::pool`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::content::{self, Workshop};
use super::probes::Probes;
use super::{Machine, invariants, number};
use crate::api::condition::{self, Condition};
use crate::api::disruption::Disruption;
use crate::api::error::{ErrorKind, StepError};
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolSpec, READY};
use crate::api::names;
use crate::api::node::Goal;
use crate::api::parsed::Parsed;
use crate::api::pool::{DEGRADED, MachineConfigPool, PoolSpec};
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, ImageMode, PoolRevision, Source};
use crate::api::rollout::RolloutSpec;
use crate::api::settings::Mode;
use crate::plan::after::{Earlier, EarlierPool};
use crate::plan::daemon::journal::Journal;
use crate::plan::drain::Drain;
use crate::plan::history::History;
use crate::plan::history::entry::{Entry, EntryFacts};
use crate::plan::history::outcome::StatusEdit;
use crate::plan::history::tests::product;
use crate::plan::image_task::ImageState;
use crate::plan::inputs::ObservedInputs;
use crate::plan::mode::{self, Mco};
use crate::plan::pool::facts::{ContentFacts, ImageLookup, McoFacts, PoolFacts, StepKind};
use crate::plan::pool::objects::PoolObjects;
use crate::plan::pool::step::{Next, PoolPlan, PoolStep};
use crate::plan::pool::{self, status};
use crate::plan::probe::Question;
use crate::plan::probe::answers::Answers;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::patch;

/// A rollout of the largest pool here takes about a third of these.
const MOST_ROUNDS: usize = 400;
/// A reboot changes nothing that others can see for this many rounds.
const QUIET_ROUNDS: usize = 3;

pub struct Cluster {
    // What the API server has.
    pub pool: MachineConfigPool,
    pub layered: Option<LayeredPool>,
    pub revisions: Vec<PoolRevision>,
    pub machines: Vec<Machine>,
    pub other_control_plane: Vec<Arc<NodeView>>,
    pub has_cluster_key: bool,
    pub mco: Mco,
    pub probes: Probes,
    /// The pool that this one comes after. It has a round in each of this one's.
    pub earlier: Option<Box<Cluster>>,

    /// What the pool's inputs make. `None` if they do not render.
    pub newest: Option<BuiltImage>,
    /// Whether the inputs have changed, and the image task has not said so yet.
    pub is_image_behind: bool,
    pub is_registry_wiped: bool,
    pub newcomers: BTreeSet<String>,
    /// The nodes on which a disruption budget keeps a pod.
    pub undrainable: BTreeSet<String>,
    /// The share of the controller's writes that get a 403.
    pub refusals: f32,

    pub own_node: Option<String>,
    pub now: Timestamp,
    pub random: fastrand::Rng,
    /// How many writes the controller has made.
    pub writes: usize,
    pub variants_made: usize,
    memory: Memory,
}

/// What the controller loses when it restarts.
#[derive(Default)]
struct Memory {
    last_settings: Option<Arc<LayeredPool>>,
    last_number: u64,
    image_lookup: Option<ImageLookup>,
    drains: BTreeMap<String, Drain>,
    answers: Arc<Answers>,
    workshop: Workshop,
}

impl Cluster {
    /// A pool that has just been labelled, with nodes `node-0` and so on.
    pub fn new(nodes: usize) -> Self {
        Self::named("worker", nodes)
    }

    pub fn named(name: &str, nodes: usize) -> Self {
        let prefix = if name == "worker" { "node" } else { name };
        let mut pool = MachineConfigPool::new(name, PoolSpec::default());
        pool.labels_mut()
            .insert(names::LAYERED.to_owned(), String::new());

        Self {
            pool,
            layered: Some(LayeredPool::new(name, LayeredPoolSpec::default())),
            revisions: Vec::new(),
            machines: (0..nodes)
                .map(|index| Machine::new(&format!("{prefix}-{index}")))
                .collect(),
            other_control_plane: Vec::new(),
            has_cluster_key: true,
            mco: Mco::Absent,
            probes: Probes::default(),
            earlier: None,
            newest: None,
            is_image_behind: false,
            is_registry_wiped: false,
            newcomers: BTreeSet::new(),
            undrainable: BTreeSet::new(),
            refusals: 0.0,
            own_node: None,
            now: Timestamp::UNIX_EPOCH,
            random: fastrand::Rng::with_seed(0),
            writes: 0,
            variants_made: 0,
            memory: Memory::default(),
        }
    }

    /// A pool at rest on image 10, which is its first revision.
    pub fn running(nodes: usize) -> Self {
        let mut cluster = Self::new(nodes);
        cluster.edit(10).settle();
        assert!(cluster.is_ready(), "{:#?}", cluster.layered);

        cluster
    }

    /// Changes the configs, so that they make this image.
    pub fn edit(&mut self, image: u64) -> &mut Self {
        let source = Source {
            name: "shared".to_owned(),
            fingerprint: image.to_string(),
        };

        self.newest = Some(BuiltImage {
            mode: Some(ImageMode::DaemonSet),
            sources: vec![source],
            ..product(image)
        });
        self
    }

    /// Gives `node-0` and so on this content of their own, until the next [`Self::edit`].
    pub fn edit_own(&mut self, numbers: &[i64]) -> &mut Self {
        self.newest.as_mut().unwrap().node_content = Some(content::of(numbers));
        self
    }

    /// The same, of a config that the earlier pool selects too.
    pub fn edit_both(&mut self, image: u64) -> &mut Self {
        if let Some(earlier) = &mut self.earlier {
            earlier.edit(image);
        }
        self.edit(image)
    }

    /// Merges these settings into `spec.rollout`.
    pub fn steer(&mut self, settings: Value) -> &mut Self {
        merge(self.rollout(), &settings);
        self
    }

    pub fn come_after(&mut self, earlier: Cluster, soak: &str) {
        self.steer(json!({"after": {"pool": earlier.pool.name_any(), "soak": soak}}));
        self.earlier = Some(Box::new(earlier));
    }

    pub fn earlier(&mut self) -> &mut Cluster {
        self.earlier.as_mut().unwrap()
    }

    pub fn resume(&mut self) -> &mut Self {
        let token = self.writes.to_string();
        let annotations = self.layered.as_mut().unwrap().annotations_mut();

        annotations.insert(names::RESUME.to_owned(), token);
        self
    }

    pub fn spec(&mut self) -> &mut LayeredPoolSpec {
        &mut self.layered.as_mut().unwrap().spec
    }

    pub fn rollout(&mut self) -> &mut RolloutSpec {
        &mut self.spec().rollout
    }

    pub fn restart_controller(&mut self) -> &mut Self {
        self.memory = Memory::default();
        self
    }

    pub fn wait(&mut self, seconds: i64) -> &mut Self {
        self.now += SignedDuration::from_secs(seconds);
        self
    }

    /// Lets this much time go by, and comes to rest at each step of it. The steps are longer while
    /// no node has a turn open.
    #[track_caller]
    pub fn live(&mut self, seconds: i64) -> &mut Self {
        let end = self.now + SignedDuration::from_secs(seconds);

        while self.settle().now < end {
            let left = end.duration_since(self.now).as_secs();
            let step = if self.has_open_turn() {
                10
            } else {
                10.max(left / 4)
            };

            self.wait(left.min(step));
        }
        self
    }

    pub fn has_open_turn(&self) -> bool {
        let mut machines = self.all_machines().into_iter();

        machines.any(|machine| machine.view().turns.open.is_some())
    }

    /// The controller, the Jobs and every daemon get one pass. No time goes by.
    pub fn round(&mut self) {
        if let Some(earlier) = &mut self.earlier {
            earlier.now = self.now;
            earlier.round();
        }

        self.pass();
        self.probes.run_jobs();

        for machine in &mut self.machines {
            machine.pass(self.now);
        }
    }

    #[track_caller]
    pub fn run_until(&mut self, has_happened: impl Fn(&Self) -> bool) {
        for _ in 0..MOST_ROUNDS {
            if has_happened(self) {
                return;
            }
            self.round();
        }
        panic!("it did not happen: {:#?}", self.layered);
    }

    /// Runs until nobody has anything left to write.
    #[track_caller]
    pub fn settle(&mut self) -> &mut Self {
        let mut quiet = 0;

        for _ in 0..MOST_ROUNDS {
            let before = self.activity();
            self.round();

            quiet = if before == self.activity() {
                quiet + 1
            } else {
                0
            };
            if quiet == QUIET_ROUNDS {
                return self;
            }
        }
        panic!("the pool never comes to rest: {:#?}", self.layered);
    }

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

    pub fn history(&self) -> History {
        History::new(self.revisions.iter().cloned().map(Arc::new).collect())
    }

    /// The image that each node runs.
    pub fn images(&self) -> Vec<u64> {
        self.machines
            .iter()
            .map(|machine| machine.runs().unwrap_or(0))
            .collect()
    }

    /// The indices of the nodes that laminate has cordoned.
    pub fn cordoned(&self) -> Vec<usize> {
        let indices = 0..self.machines.len();

        indices
            .filter(|index| self.machines[*index].cordon().is_some())
            .collect()
    }

    pub fn is_ready(&self) -> bool {
        self.condition(READY).is_some()
    }

    /// `InProgress`, as `Reason: message`. Empty if that is false.
    pub fn waits_for(&self) -> String {
        self.condition(IN_PROGRESS).map(line).unwrap_or_default()
    }

    /// The same for `Degraded`.
    pub fn fault(&self) -> String {
        self.condition(DEGRADED).map(line).unwrap_or_default()
    }

    pub fn warnings(&self) -> String {
        let status = self
            .layered
            .as_ref()
            .and_then(|found| found.status.as_ref());

        status.unwrap().warnings.join("\n")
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

    /// Those of the earlier pool too.
    fn all_machines(&self) -> Vec<&Machine> {
        let earlier = self.earlier.iter().flat_map(|earlier| &earlier.machines);

        self.machines.iter().chain(earlier).collect()
    }

    fn condition(&self, kind: &str) -> Option<&Condition> {
        let conditions = match &self.layered {
            Some(layered) => &layered.status.as_ref()?.conditions,
            None => &self.pool.status.as_ref()?.conditions,
        };

        condition::holding(conditions, kind)
    }

    /// What differs after a round in which anything has happened.
    fn activity(&self) -> (usize, Vec<Journal>) {
        let earlier_writes = self.earlier.as_ref().map_or(0, |earlier| earlier.writes);
        let machines = self.all_machines().into_iter();
        let journals = machines.map(|machine| machine.journal.clone());

        (self.writes + earlier_writes, journals.collect())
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

fn line(condition: &Condition) -> String {
    format!("{}: {}", condition.reason, condition.message)
}

fn merge<T: Serialize + DeserializeOwned>(object: &mut T, patch: &Value) {
    let mut json = serde_json::to_value(&*object).unwrap();
    json_patch::merge(&mut json, patch);

    *object = serde_json::from_value(json).unwrap();
}
