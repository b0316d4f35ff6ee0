//! One pool's objects, and how a test changes them, lets them run and reads the outcome.

mod controller;

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::controller::Memory;
use super::probes::Probes;
use super::{Machine, content};
use crate::api::condition::{self, Condition};
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolSpec, READY};
use crate::api::names;
use crate::api::pool::{DEGRADED, MachineConfigPool, PoolSpec};
use crate::api::revision::{BuiltImage, ImageMode, PoolRevision, Source};
use crate::api::rollout::RolloutSpec;
use crate::plan::daemon::journal::Journal;
use crate::plan::history::History;
use crate::plan::history::tests::product;
use crate::plan::mode::Mco;
use crate::plan::rollout::node::NodeView;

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
}

fn line(condition: &Condition) -> String {
    format!("{}: {}", condition.reason, condition.message)
}

fn merge<T: Serialize + DeserializeOwned>(object: &mut T, patch: &Value) {
    let mut json = serde_json::to_value(&*object).unwrap();
    json_patch::merge(&mut json, patch);

    *object = serde_json::from_value(json).unwrap();
}
