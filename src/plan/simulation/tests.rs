//! Seeded runs. Faults strike a pool at random while it is edited; then they stop, or one stays.
//!
//! A run that fails prints its seed.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::json;

use super::{Cluster, Machine, is_bad, job, number, pods, query};
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::api::revision::Outcome;
use crate::api::rollout::{Canary, OnFailure};
use crate::api::span::Span;
use crate::plan::mode::Mco;
use crate::plan::rollout::node::Health;

const SEEDS: u64 = 150;
const STRIKES: usize = 60;

/// A pool of random size and settings, after a random run of edits and faults.
fn struck(seed: u64, has_variants: bool) -> Cluster {
    println!("seed {seed}");
    let mut random = fastrand::Rng::with_seed(seed);

    let mut cluster = Cluster::new(random.usize(1..=5));
    cluster.random = random.fork();
    configure(&mut cluster, &mut random);
    cluster.edit(10);

    for _ in 0..STRIKES {
        strike(&mut cluster, &mut random);
        if has_variants && random.u8(0..8) == 0 {
            let own = [0; 7].map(|_| random.choice([-1, 0, 0, 1, 1, 2, 8, 9]).unwrap());
            cluster.edit_own(&own);
        }
        cluster.wait(random.i64(0..60));

        // Each side goes at its own pace.
        for _ in 0..random.usize(0..3) {
            cluster.pass();
            cluster.probes.run_jobs();
            for machine in &mut cluster.machines {
                (0..random.usize(0..3)).for_each(|_| machine.pass(cluster.now));
            }
        }
    }

    cluster
}

fn configure(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    cluster.pool.spec.max_unavailable = Some(IntOrString::Int(random.i32(1..=2)));
    cluster.own_node = random.bool().then(|| "node-0".to_owned());

    let rollout = cluster.rollout();
    rollout.max_staging = IntOrString::Int(random.i32(1..=3));
    rollout.max_live = IntOrString::Int(random.i32(1..=3));
    rollout.on_failure = random
        .choice([OnFailure::Rollback, OnFailure::Halt])
        .unwrap();
    rollout.canary = random.bool().then(|| Canary {
        nodes: random.u32(1..=2),
        soak: Span::seconds(random.u64(0..100)),
    });

    if random.bool() {
        steer(cluster, random);
    }

    let is_control_plane = random.u8(0..4) == 0;
    for machine in &mut cluster.machines {
        machine.label(
            "topology.kubernetes.io/zone",
            random.choice(["a", "b"]).unwrap(),
        );
        machine.label("tier", random.choice(["test", "main"]).unwrap());
        if is_control_plane {
            machine.label(names::CONTROL_PLANE_ROLES[0], "");
        }
    }
}

fn steer(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    let mut gates = vec![query("quiet", "all"), pods("training"), job("set")];
    let mut checks = vec![query("errors", "$node"), job("unset")];
    checks[0]["for"] = json!("0");
    let mut order = vec![json!({"matchLabels": {"tier": "test"}})];

    for list in [&mut gates, &mut checks, &mut order] {
        list.retain(|_| random.bool());
    }
    cluster.steer(json!({"gates": gates, "checks": checks, "order": order}));
}

fn strike(cluster: &mut Cluster, random: &mut fastrand::Rng) {
    let index = random.usize(..cluster.machines.len());

    match random.u8(0..36) {
        0..=2 => drop(cluster.edit(random.choice([10, 11, 12, 18, 19, 20, 21, 28, 29]).unwrap())),
        3 => drop(cluster.restart_controller()),
        4 => cluster.refusals = 0.5,
        5 => cluster.mco = Mco::Forbidden("ControllerConfig".to_owned()),
        6 => cluster.is_registry_wiped = true,
        7 => cluster.has_cluster_key = false,
        8 => cluster.pool.spec.paused = true,
        9 => drop(cluster.undrainable.insert(format!("node-{index}"))),
        10 => drop(cluster.wait(1000)),
        11 => cluster
            .revisions
            .truncate(cluster.revisions.len().saturating_sub(1)),
        12 if cluster.machines.len() < 7 => {
            let name = format!("node-{}", cluster.machines.len());
            cluster.machines.push(Machine::new(&name));
        }
        13..=19 => strike_machine(&mut cluster.machines[index], random),
        20..=24 => strike_probes(cluster, index, random),
        _ => mend(cluster),
    }
}

fn strike_probes(cluster: &mut Cluster, index: usize, random: &mut fastrand::Rng) {
    let probes = &mut cluster.probes;
    let cron_job = random.choice(["set", "unset"]).unwrap().to_owned();

    match random.u8(0..6) {
        0 => probes.is_alert_firing = true,
        1 => probes.is_prometheus_down = true,
        2 => drop(probes.busy.insert(format!("node-{index}"))),
        3 => drop(probes.failing.insert(cron_job)),
        4 => drop(probes.hanging.insert(cron_job)),
        _ => cluster.machines[index].hold(),
    }
}

fn strike_machine(machine: &mut Machine, random: &mut fastrand::Rng) {
    match random.u8(0..8) {
        0 => machine.restart_daemon(),
        1 => machine.cut_power(),
        2 => machine.is_off = true,
        3 => machine.cannot_pull = true,
        4 => machine.health = Health::Impaired,
        5 => machine.health = Health::NotReady,
        6 => machine.is_daemon_down = true,
        _ => machine.is_unschedulable = true,
    }
}

fn mend(cluster: &mut Cluster) {
    cluster.refusals = 0.0;
    cluster.mco = Mco::Absent;
    cluster.is_registry_wiped = false;
    cluster.has_cluster_key = true;
    cluster.pool.spec.paused = false;
    cluster.undrainable.clear();

    let probes = &mut cluster.probes;
    probes.is_alert_firing = false;
    probes.is_prometheus_down = false;
    probes.busy.clear();
    probes.failing.clear();
    probes.hanging.clear();

    for machine in &mut cluster.machines {
        machine.annotations.remove(names::HOLD);
        machine.is_off = false;
        machine.is_daemon_down = false;
        machine.cannot_pull = false;
        machine.health = Health::Good;
        machine.is_unschedulable &= machine.cordon().is_some();
    }
}

/// Lets turns end, soaks pass and deadlines expire. Cordons that outlast their turn are lifted.
fn calm_down(cluster: &mut Cluster) {
    for round in 0..20 {
        let is_busy =
            cluster.settle().has_open_turn() || cluster.waits_for().starts_with("Soaking");
        if round >= 3 && !is_busy {
            return;
        }

        cluster.wait(2000);
        for machine in &mut cluster.machines {
            machine.is_unschedulable &= machine.cordon().is_some();
        }
    }
}

/// A gate that an earlier image has closed holds up its fix too, until a person acts.
fn open_for_good(cluster: &mut Cluster) {
    let gates = &mut cluster.rollout().gates;

    gates.retain(|gate| gate.prometheus.is_none());
}

#[test]
fn once_faults_stop_every_node_runs_the_target_or_the_status_says_why_not() {
    for seed in 0..SEEDS {
        let mut cluster = struck(seed, false);
        mend(&mut cluster);
        calm_down(&mut cluster);

        let history = cluster.history();
        let target = history.target().unwrap();
        let is_on_target = |image: &u64| ImageRef::numbered(*image) == *target.image();

        assert_eq!(cluster.cordoned(), [0; 0]);
        assert!(!cluster.images().into_iter().any(is_bad));
        assert!(cluster.probes.forgotten().is_empty());

        if target.outcome() == Outcome::Failed {
            assert!(
                cluster.fault().starts_with("Halted"),
                "{:#?}",
                cluster.layered
            );
        } else if !cluster.images().iter().all(is_on_target) {
            let is_named = cluster.fault().contains("node-")
                || cluster.waits_for().starts_with("WaitingForGate");
            assert!(is_named, "{:#?}", cluster.layered);
        }

        // Whatever has gone before, a good edit is all that it takes.
        open_for_good(&mut cluster);
        calm_down(cluster.edit(30));
        assert!(cluster.is_ready(), "{:#?}", cluster.layered);
        assert!(cluster.images().iter().all(|image| *image == 30));
    }
}

#[test]
fn a_pool_that_cannot_finish_names_what_it_waits_for() {
    for seed in SEEDS..2 * SEEDS {
        let mut cluster = struck(seed, false);
        mend(&mut cluster);
        open_for_good(&mut cluster);

        let index = seed as usize % cluster.machines.len();
        let mut cause = cluster.machines[index].name.clone();
        match seed % 5 {
            0 => cluster.machines[index].is_off = true,
            1 => cluster.machines[index].cannot_pull = true,
            2 => {
                cluster.undrainable.insert(cause.clone());
                calm_down(&mut cluster);
                cluster.machines[index].has_pods = true;
            }
            3 => {
                cluster.pool.spec.paused = true;
                cause = "paused".to_owned();
            }
            _ => {
                cluster.is_registry_wiped = true;
                cause = "the registry has lost".to_owned();
            }
        }
        calm_down(cluster.edit(30));

        let said = cluster.waits_for() + &cluster.fault();
        assert!(!cluster.is_ready());
        assert!(said.contains(&cause), "{cause}: {:#?}", cluster.layered);
    }
}

#[test]
fn a_pool_can_be_restored_from_any_state_and_no_mark_is_left() {
    for seed in 2 * SEEDS..3 * SEEDS {
        let mut cluster = struck(seed, false);
        mend(&mut cluster);

        cluster.pool.labels_mut().clear();
        cluster
            .pool
            .annotations_mut()
            .insert(names::RESTORE.to_owned(), String::new());
        calm_down(&mut cluster);

        assert!(!cluster.pool.has_finalizer(), "{:#?}", cluster.layered);
        assert!(cluster.probes.forgotten().is_empty());
        for machine in &cluster.machines {
            assert_eq!(machine.runs(), None, "{}", machine.name);
            assert!(machine.annotations.is_empty(), "{:#?}", machine.annotations);
        }
    }
}

#[test]
fn whatever_strikes_a_pool_with_variants_each_node_ends_on_its_own() {
    for seed in 4 * SEEDS..4 * SEEDS + SEEDS / 5 {
        let mut cluster = struck(seed, true);
        mend(&mut cluster);
        open_for_good(&mut cluster);

        let own = [1, 0, 2, 2, 0, 3, 4];
        calm_down(cluster.edit(30).edit_own(&own));

        let expected = own.iter().take(cluster.machines.len());
        let expected: Vec<u64> = expected.map(|own| 30 + *own as u64).collect();
        assert_eq!(cluster.images(), expected, "{:#?}", cluster.layered);
        assert!(cluster.is_ready() && cluster.probes.forgotten().is_empty());
    }
}

#[test]
fn a_later_pool_runs_only_what_has_soaked_in_the_earlier_one_and_catches_up_in_the_end() {
    const SOAK: i64 = 600;

    for seed in 3 * SEEDS..3 * SEEDS + SEEDS / 10 {
        println!("seed {seed}");
        let mut random = fastrand::Rng::with_seed(seed);
        let mut cluster = Cluster::new(2);
        cluster.come_after(Cluster::named("staging", 2), "10m");
        calm_down(cluster.edit_both(10));

        // By image: when all of the earlier pool first ran it.
        let mut tried = BTreeMap::from([(10, Timestamp::MIN)]);

        for _ in 0..STRIKES {
            let image = random.choice([10, 11, 12, 19, 20, 21, 29]).unwrap();
            match random.u8(0..12) {
                0 => drop(cluster.edit_both(image)),
                1 => {
                    // The later pool's image is there first.
                    cluster.earlier().is_image_behind = true;
                    cluster.edit(image).round();
                    cluster.earlier().edit(image).is_image_behind = false;
                }
                2 => drop(cluster.restart_controller()),
                3 => strike_machine(&mut cluster.earlier().machines[0], &mut random),
                4 => cluster.earlier().pool.spec.paused = true,
                _ => mend(cluster.earlier()),
            }

            cluster.wait(random.i64(0..200));
            for _ in 0..random.usize(0..15) {
                cluster.round();

                if let [first, second] = cluster.earlier().images()[..]
                    && first == second
                {
                    tried.entry(first).or_insert(cluster.now);
                }
                for node in &cluster.machines {
                    let desired = node.view().annotations.desired_goal();
                    let since = tried[&number(&desired.unwrap()).unwrap()];
                    assert!(Span::seconds(SOAK as u64).after(since) <= cluster.now);
                }
            }
        }

        mend(cluster.earlier());
        calm_down(cluster.edit_both(30));
        assert_eq!(cluster.images(), [30; 2], "{:#?}", cluster.layered);
    }
}
