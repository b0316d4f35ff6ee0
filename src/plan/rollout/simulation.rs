//! Thousands of seeded rollouts against model nodes that fail, vanish and join.
//!
//! The decision has no memory, so a controller's restart loses only its drains and unsent writes.

use super::*;
use crate::api::disruption::Disruption;
use crate::api::node::{Failure, Prepared, Report};
use crate::api::reference::ImageRef;
use crate::api::rollout::Canary;
use crate::api::span::Span;

struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % limit
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }
}

#[derive(Default)]
struct Machine {
    view: NodeView,
    current: Option<Goal>,
    staged: Option<Goal>,
    attempt: Option<Goal>,
    failed: Vec<Goal>,
    retry: Option<String>,
    is_admins: bool,
    is_dead: bool,
}

struct World {
    random: Random,
    machines: Vec<Machine>,
    other_control_plane: Vec<Arc<NodeView>>,
    spec: RolloutSpec,
    budget: IntOrString,
    image: u64,
    order: Order,
    soaking_since: Option<Timestamp>,
    drains: BTreeMap<String, Drain>,
    now: i64,
    joined: usize,
}

fn goal(image: u64) -> Goal {
    Goal::Image(ImageRef::numbered(image))
}

fn disruption(of: &Goal) -> Disruption {
    if of.to_string().ends_with(['0', '1', '2', '3', '4']) {
        Disruption::Live
    } else {
        Disruption::Reboot
    }
}

impl Machine {
    /// One step of the daemon. It acts on the Node as it is, and reports only now and then.
    fn step(&mut self, random: &mut Random, may_fail: bool) {
        let order = self.view.annotations.order.clone();
        let (Some(order), false) = (order, self.is_dead) else {
            return;
        };
        let (asked, desired) = (
            self.view.annotations.goal_to_stage(),
            self.view.annotations.desired_goal(),
        );
        if self.retry != order.retry {
            (self.retry, self.failed) = (order.retry.clone(), Vec::new());
        }
        let open = asked
            .clone()
            .filter(|asked| Some(asked) != self.current.as_ref() && !self.failed.contains(asked));
        if let Some(attempt) = self.attempt.take() {
            assert!(
                disruption(&attempt) == Disruption::Live || self.view.is_unschedulable,
                "uncordoned during a reboot"
            );
            self.view.health = Health::Good;
            if may_fail && random.one_in(8) {
                self.failed.push(attempt)
            } else {
                self.current = Some(attempt)
            }
        } else if open.is_some() && self.staged != open {
            if !order.drained || desired == open {
                assert!(
                    self.view.turn != Some(CordonOwner::Ours) || desired == open,
                    "cordoned while it downloads"
                );
                self.staged = open.clone();
            }
        } else if let Some(goal) = open.clone().filter(|goal| {
            desired.as_ref() == Some(goal)
                && (order.drained || disruption(goal) == Disruption::Live)
        }) {
            self.view.health = if disruption(&goal) == Disruption::Live {
                Health::Good
            } else {
                Health::Silent
            };
            (self.attempt, self.staged) = (Some(goal), None);
            return;
        }
        let failure = |goal: Goal| Failure {
            goal,
            kind: FailureKind::Check,
            message: "unhealthy".into(),
        };
        let prepared = |goal: Goal| Prepared {
            disruption: disruption(&goal),
            goal,
            reason: String::new(),
            settings: order.settings.clone(),
        };
        self.view.annotations.report = Some(Report {
            prepared: self
                .staged
                .clone()
                .filter(|_| self.staged == open)
                .map(prepared),
            failure: asked
                .clone()
                .filter(|asked| self.failed.contains(asked))
                .map(failure),
            at_rest_for: asked,
            retry: self.retry.clone(),
            ..Report::default()
        });
        self.view.annotations.current_image = self
            .current
            .as_ref()
            .and_then(|goal| goal.to_string().parse().ok());
    }
}

impl World {
    fn new(seed: u64, nodes: usize) -> Self {
        let mut world = Self {
            random: Random(seed),
            machines: Vec::new(),
            other_control_plane: Vec::new(),
            spec: RolloutSpec {
                node_timeout: Span::seconds(100),
                ..RolloutSpec::default()
            },
            budget: IntOrString::Int(1),
            image: seed * 100,
            order: Order::default(),
            soaking_since: None,
            drains: BTreeMap::new(),
            now: 0,
            joined: 0,
        };
        (0..nodes).for_each(|_| world.join(false));
        world
    }

    fn join(&mut self, is_unconfigured: bool) {
        self.joined += 1;
        let mut view = NodeView {
            name: format!("n{:02}", self.joined),
            is_unconfigured,
            ..NodeView::default()
        };
        view.labels.insert(
            "topology.kubernetes.io/zone".into(),
            self.random.below(3).to_string(),
        );
        if self.random.one_in(4) {
            view.labels.insert(
                "node-role.kubernetes.io/control-plane".into(),
                String::new(),
            );
        }
        self.machines.push(Machine {
            view,
            ..Machine::default()
        });
    }

    fn plan(&self) -> Plan {
        let target = Target {
            goal: goal(self.image),
            has_secrets: self.image.is_multiple_of(2),
            is_proven: false,
            is_return: false,
            soaking_since: self.soaking_since,
            barred: None,
        };
        let situation = RolloutFacts {
            target: Some(target),
            spec: &self.spec,
            is_paused: false,
            max_unavailable: Some(&self.budget),
            order: &self.order,
            own_node: Some("n01"),
            other_control_plane: &self.other_control_plane,
            drains: &self.drains,
            now: Timestamp::from_second(self.now).unwrap(),
        };
        decide(
            &situation,
            &self
                .machines
                .iter()
                .map(|machine| &machine.view)
                .collect::<Vec<_>>(),
        )
    }

    /// A pass of the controller, whose every write may be lost while `is_faulty`.
    fn pass(&mut self, is_faulty: bool) -> Plan {
        let (plan, limit) = (
            self.plan(),
            share("", &self.budget, self.machines.len()).unwrap(),
        );
        self.soaking_since = plan.soaking_since;
        for (index, planned) in plan.nodes.iter().enumerate() {
            let name = self.machines[index].view.name.clone();
            if !planned.evict {
                self.drains.remove(&name);
            }
            if is_faulty && self.random.one_in(6) {
                continue;
            }
            let (wanted, view) = (
                planned.wanted.clone().unwrap(),
                &mut self.machines[index].view,
            );
            let takes_down = wanted.turn.is_some() && !view.is_down() && !view.is_unconfigured;
            view.is_unschedulable = wanted.turn.is_some()
                || (view.is_unschedulable && view.turn != Some(CordonOwner::Ours));
            (view.turn, view.annotations) =
                (wanted.turn, wanted.exchange(&view.annotations, &self.order));
            view.is_unconfigured &= !planned.is_done;
            if planned.evict {
                self.drains.insert(
                    name,
                    if self.random.one_in(2) {
                        Drain::Finished
                    } else {
                        Drain::Evicting(None)
                    },
                );
            }
            let counted = || {
                self.machines
                    .iter()
                    .map(|machine| &machine.view)
                    .filter(|view| !view.is_unconfigured)
            };
            assert!(
                !takes_down || counted().filter(|view| view.is_down()).count() <= limit,
                "the budget is exceeded"
            );
            if takes_down && self.machines[index].view.is_control_plane() {
                assert_eq!(
                    counted()
                        .filter(|view| view.is_control_plane() && view.turn.is_some())
                        .count(),
                    1
                );
            }
        }
        plan
    }

    fn tick(&mut self, is_faulty: bool) -> Plan {
        self.now += 5;
        for machine in &mut self.machines {
            if !self.random.one_in(3) {
                machine.step(&mut self.random, is_faulty);
            }
        }
        self.pass(is_faulty)
    }

    fn disturb(&mut self) {
        let index = self.random.below(self.machines.len());
        let (count, machine) = (self.machines.len(), &mut self.machines[index]);
        match self.random.below(40) {
            0 => (machine.is_dead, machine.view.health) = (true, Health::Silent),
            1 if count > 1 => drop(self.machines.remove(index)),
            2 | 3 => self.join(self.now % 2 == 0),
            4 | 5 => (self.image, self.soaking_since) = (self.image + 1, None),
            6 => (self.image, self.soaking_since) = (self.image.saturating_sub(1), None),
            7 => self.drains.clear(),
            8 if !machine.view.is_unschedulable && machine.view.turn.is_none() => {
                (machine.is_admins, machine.view.is_unschedulable) = (true, true)
            }
            9 => self.order.retry = Some(self.now.to_string()),
            10 => self.order.settings = self.now.to_string(),
            _ => {}
        }
    }
}

#[test]
fn the_budget_holds_and_the_pool_converges_once_faults_stop() {
    for seed in 0..2000 {
        let mut world = World::new(seed, 1 + seed as usize % 7);
        world.budget = [
            IntOrString::Int(1),
            IntOrString::Int(2),
            IntOrString::String("50%".into()),
        ][world.random.below(3)]
        .clone();
        world.spec.canary = world.random.one_in(3).then_some(Canary {
            nodes: 1,
            soak: Span::seconds(20),
        });
        world.spec.max_staging = IntOrString::Int(2);
        for _ in 0..40 {
            world.disturb();
            world.tick(true);
        }
        for machine in &mut world.machines {
            assert!(
                !machine.is_admins || machine.view.is_unschedulable,
                "seed {seed}: an administrator's cordon was lifted"
            );
            (machine.is_dead, machine.view.health) = (false, Health::Good);
        }
        world.order.retry = Some("last".into());
        world.budget = IntOrString::Int(
            1 + world
                .machines
                .iter()
                .filter(|machine| machine.is_admins)
                .count() as i32,
        );
        assert!(
            (0..400).any(|_| world.tick(false).waiting.is_none()),
            "seed {seed}: {:#?}",
            world.plan()
        );
        for machine in &world.machines {
            assert_eq!(
                (&machine.current, machine.view.is_unschedulable),
                (&Some(goal(world.image)), machine.is_admins),
                "seed {seed}"
            );
        }
        let again = world.plan().nodes.into_iter().zip(&world.machines);
        assert!(
            again
                .into_iter()
                .all(|(planned, machine)| planned.wanted == Some(machine.view.written())),
            "seed {seed}: a second pass writes"
        );
    }
}

/// A pool of staged nodes in one zone, with a change that needs a reboot.
fn staged(nodes: usize) -> World {
    let mut world = World::new(0, nodes);
    world.image = (0..)
        .find(|image| disruption(&goal(*image)) == Disruption::Reboot && image % 2 == 1)
        .unwrap();
    world
        .machines
        .iter_mut()
        .for_each(|machine| machine.view.labels.clear());
    world.pass(false);
    world
        .machines
        .iter_mut()
        .for_each(|machine| machine.step(&mut world.random, false));
    world
}

fn evicted(world: &World) -> Vec<usize> {
    world
        .plan()
        .nodes
        .iter()
        .enumerate()
        .filter(|(_, planned)| planned.evict)
        .map(|(index, _)| index)
        .collect()
}

#[test]
fn zones_go_one_after_another_and_the_controllers_node_last() {
    let mut world = staged(4);
    world.budget = IntOrString::Int(4);
    for (machine, zone) in world.machines.iter_mut().zip(["a", "b", "a", "a"]) {
        machine
            .view
            .labels
            .insert("topology.kubernetes.io/zone".into(), zone.into());
    }
    assert_eq!(evicted(&world), [2, 3]);
}

#[test]
fn a_broken_node_goes_first_although_the_budget_is_used_up() {
    let mut world = staged(3);
    world.machines[2].view.health = Health::Bad;
    assert_eq!(evicted(&world), [2]);
}

#[test]
fn a_node_that_never_returns_is_named_and_holds_the_pool_until_it_is_deleted() {
    let mut world = staged(3);
    while world.machines[1].view.written().desired.is_none() {
        world.pass(false);
    }
    (world.machines[1].view.health, world.now) = (Health::Silent, 1000);
    let plan = world.pass(false);
    assert!(
        plan.waiting
            .unwrap()
            .1
            .starts_with("n02: has not come back")
            && plan.condemned.is_none()
    );
    assert!(evicted(&world).is_empty());
    world.machines.remove(1);
    assert_eq!(evicted(&world), [1]);
}

#[test]
fn one_failure_condemns_only_a_revision_that_no_node_has_passed() {
    let mut world = staged(3);
    let fail = |world: &mut World, index: usize| {
        world.machines[index].failed.push(goal(world.image));
        world.machines[index].step(&mut world.random, false);
        world.plan().condemned.is_some()
    };
    assert!(fail(&mut world, 0));
    world.machines[2].view.annotations.current_image = Some(ImageRef::numbered(world.image));
    assert!(world.plan().condemned.is_none());
    assert!(fail(&mut world, 1));
}

fn control_plane(nodes: usize) -> World {
    let mut world = staged(nodes);
    world.budget = IntOrString::Int(3);
    for machine in &mut world.machines {
        machine.view.labels.insert(
            "node-role.kubernetes.io/control-plane".into(),
            String::new(),
        );
    }
    world
}

#[test]
fn a_drained_control_plane_node_does_not_reboot_if_another_has_gone_down_meanwhile() {
    let mut world = control_plane(3);
    world.pass(false);
    world.drains.insert("n02".into(), Drain::Finished);
    assert!(
        world.plan().nodes[1]
            .wanted
            .as_ref()
            .unwrap()
            .desired
            .is_some()
    );

    world.machines[2].view.health = Health::Silent;

    let planned = world.plan().nodes.remove(1);
    assert_eq!(
        (planned.wanted.unwrap().desired, planned.message),
        (None, "waiting for control-plane node n03".into())
    );
}

#[test]
fn control_plane_nodes_of_other_pools_count_too() {
    let down = NodeView {
        health: Health::Bad,
        ..NodeView::default()
    };
    let in_its_turn = NodeView {
        turn: Some(CordonOwner::Ours),
        ..NodeView::default()
    };

    for (other, expected) in [
        (NodeView::default(), vec![1]),
        (down, vec![]),
        (in_its_turn, vec![]),
    ] {
        let mut world = control_plane(2);
        world.other_control_plane = vec![Arc::new(other)];
        assert_eq!(evicted(&world), expected);
    }
}

#[test]
fn only_the_first_node_is_on_trial() {
    let mut world = staged(3);
    let mut trials = BTreeMap::new();

    while world.tick(false).waiting.is_some() {
        let permitted = world
            .machines
            .iter()
            .map(|machine| &machine.view)
            .filter(|view| view.written().is_drained);
        trials.extend(permitted.map(|view| (view.name.clone(), view.written().is_trial)));
    }

    assert_eq!(
        trials.into_values().collect::<Vec<_>>(),
        [false, true, false]
    );
}

#[test]
fn a_node_has_time_to_reboot_back_before_it_is_called_lost() {
    let mut world = staged(1);
    while world.machines[0].view.written().desired.is_none() {
        world.pass(false);
    }
    world.machines[0].view.health = Health::Silent;

    let places = [101, 259, 261].map(|now| {
        world.now = now;
        world.plan().nodes[0].place
    });

    assert_eq!(
        places,
        [
            NodeState::Installing,
            NodeState::Installing,
            NodeState::FailedToInstall
        ]
    );
}
