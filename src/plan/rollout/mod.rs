//! A pool, its nodes and the time → what each node should be told next.
//!
//! Nothing is remembered between passes: every fact is on a Node or a PoolRevision.

pub mod node;
mod progress;
#[cfg(test)]
mod simulation;
mod turns;
pub mod windows;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use self::node::{CordonOwner, Health, NodeView, Wanted};
use self::progress::NodeProgress;
use self::turns::{Gates, Hold, Turns, share};
use self::windows::Opening;
use crate::api::node::{FailureKind, Goal, Order};
use crate::api::rollout::{NodeState, RolloutSpec};
use crate::api::some_of;

pub struct RolloutFacts<'a> {
    /// `None` lets the nodes go as they are.
    pub target: Option<Target>,
    pub spec: &'a RolloutSpec,
    pub is_paused: bool,
    pub max_unavailable: Option<&'a IntOrString>,
    /// The parts of an order that are the same for every node.
    pub order: &'a Order,
    /// Where the controller runs.
    pub own_node: Option<&'a str>,
    /// The control-plane nodes that are in other pools, or in none. They share the quorum.
    pub other_control_plane: &'a [Arc<NodeView>],
    pub drains: &'a BTreeMap<String, Drain>,
    pub now: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Target {
    pub goal: Goal,
    /// A node must have published its key before it can be given these.
    pub has_secrets: bool,
    pub is_proven: bool,
    /// A return to an image that the pool has run needs no canary.
    pub is_return: bool,
    pub soaking_since: Option<Timestamp>,
    /// Why no further node may take it.
    pub barred: Option<Hold>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Drain {
    /// With what it waits for, if that may be long.
    Evicting(Option<String>),
    Finished,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodePlan {
    /// `None` removes all of laminate's marks.
    pub wanted: Option<Wanted>,
    pub place: NodeState,
    pub message: String,
    pub evict: bool,
    pub is_done: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// In the order of the nodes given.
    pub nodes: Vec<NodePlan>,
    /// What the rollout as a whole waits for. `None` once it is complete.
    pub waiting: Option<Hold>,
    /// Why the revision is bad, if it is.
    pub condemned: Option<String>,
    pub soaking_since: Option<Timestamp>,
    /// When time alone could change this plan.
    pub wake_at: Option<Timestamp>,
}

/// Refuses settings that [`decide`] would have to guess at.
pub fn check(
    spec: &RolloutSpec,
    max_unavailable: Option<&IntOrString>,
    now: Timestamp,
) -> Result<()> {
    windows::opening(&spec.windows, now)?;
    share("spec.rollout.maxStaging", &spec.max_staging, 1)?;
    share("spec.rollout.maxLive", &spec.max_live, 1)?;
    for unit in &spec.healthy_units {
        crate::config::paths::check_unit_name(unit)
            .map_err(|error| error.context("spec.rollout.healthyUnits"))?;
    }
    max_unavailable
        .map_or(Ok(1), |value| {
            share("the MachineConfigPool's spec.maxUnavailable", value, 1)
        })
        .map(drop)
}

pub fn decide(situation: &RolloutFacts<'_>, nodes: &[&NodeView]) -> Plan {
    let Some(target) = &situation.target else {
        return finish(
            Plan {
                nodes: nodes.iter().map(|node| release(node, situation)).collect(),
                ..Plan::default()
            },
            situation,
            nodes,
            None,
        );
    };
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|index| rank(nodes[*index], situation));
    let is_gone = |node: &NodeView| {
        target.goal == Goal::Original
            && (node.annotations.order.is_none() || node.written().release)
    };
    let stand = |node| {
        if is_gone(node) {
            NodeProgress::Done
        } else {
            progress::of(node, &target.goal, situation)
        }
    };
    let ranked: Vec<(&NodeView, NodeProgress<'_>)> = order
        .iter()
        .map(|index| (nodes[*index], stand(nodes[*index])))
        .collect();

    let mut plan = Plan::default();
    let gates = gates(situation, target, &ranked, &mut plan);
    let mut turns = Turns::new(situation, target, &ranked, &gates);
    let downloading = ranked.iter().filter(|(node, standing)| {
        *standing == NodeProgress::Staging && !progress::is_absent(node, situation)
    });
    let mut slots = share("", &situation.spec.max_staging, nodes.len())
        .unwrap_or(1)
        .saturating_sub(downloading.count());
    let mut holds: Vec<Hold> = Vec::new();
    let mut planned: Vec<(usize, NodePlan)> = Vec::with_capacity(nodes.len());
    for (index, (node, standing)) in order.into_iter().zip(&ranked) {
        let (node_plan, hold) = match standing {
            NodeProgress::Done if target.goal == Goal::Original => (release(node, situation), None),
            _ => advance(node, standing, situation, target, &mut turns, &mut slots),
        };
        holds.extend(hold);
        planned.push((index, node_plan));
    }
    planned.sort_by_key(|(index, _)| *index);
    plan.nodes = planned
        .into_iter()
        .map(|(_, node_plan)| node_plan)
        .collect();
    finish(
        plan,
        situation,
        nodes,
        holds
            .into_iter()
            .min_by_key(|(reason, _)| *reason != "DrainBlocked"),
    )
}

/// Joining and broken nodes first; then zone by zone, oldest first; the controller's own last.
fn rank<'a>(node: &'a NodeView, situation: &RolloutFacts<'_>) -> impl Ord + use<'a> {
    let is_urgent = node.is_unconfigured || node.health == Health::Bad || turns::has_failed(node);
    (
        !is_urgent,
        situation.own_node == Some(&node.name),
        node.zone().is_none(),
        node.zone(),
        node.created,
        &node.name,
    )
}

/// Also judges the revision and the canary's soak, into `plan`.
fn gates(
    situation: &RolloutFacts<'_>,
    target: &Target,
    nodes: &[(&NodeView, NodeProgress<'_>)],
    plan: &mut Plan,
) -> Gates {
    let spec = situation.spec;
    let done: Vec<&NodeView> = nodes
        .iter()
        .filter(|(_, standing)| *standing == NodeProgress::Done)
        .map(|(node, _)| *node)
        .collect();
    let canary = spec
        .canary
        .as_ref()
        .filter(|canary| canary.nodes > 0 && !target.is_return && target.goal != Goal::Original);
    let canaries = canary.and_then(|canary| {
        let wanted = (canary.nodes as usize).min(nodes.len());
        let has_soaked = |since: Timestamp| canary.soak.after(since) <= situation.now;
        // The soak starts again if a canary turns unhealthy.
        let is_well = done.len() >= wanted && done.iter().all(|node| node.health == Health::Good);
        let since = target
            .soaking_since
            .filter(|since| is_well || has_soaked(*since))
            .or(is_well.then_some(situation.now));
        plan.soaking_since = since;
        plan.wake_at = since.map(|since| canary.soak.after(since));
        Some(wanted).filter(|_| !since.is_some_and(has_soaked))
    });
    let failures = nodes.iter().filter_map(|(node, standing)| match standing {
        NodeProgress::Failed(failure) if failure.kind == FailureKind::Check => {
            Some(format!("{}: {}", node.name, failure.message))
        }
        _ => None,
    });
    let failures: Vec<String> = failures.collect();
    let is_untried = (!target.is_proven && done.is_empty()) || canaries.is_some();
    if failures.len()
        >= if is_untried {
            1
        } else {
            spec.failure_threshold.max(1) as usize
        }
    {
        plan.condemned = Some(some_of(&failures, 2));
    }
    let invalid = check(spec, situation.max_unavailable, situation.now)
        .err()
        .map(|error| ("InvalidSettings", crate::api::describe(&error)));
    let halted = plan
        .condemned
        .as_ref()
        .map(|_| ("Halted", "waiting, since the revision failed".to_owned()));
    let paused = situation
        .is_paused
        .then(|| ("Paused", "waiting, since the pool is paused".to_owned()));
    // No node is drained for a restore until it is known that every node can be restored.
    let unready =
        nodes
            .iter()
            .filter(|_| target.goal == Goal::Original)
            .find(|(node, standing)| match standing {
                NodeProgress::Unasked | NodeProgress::Staging => {
                    !progress::is_absent(node, situation)
                }
                NodeProgress::Failed(_) => !standing.is_setback(),
                _ => false,
            });
    let unready = unready.map(|(node, _)| {
        (
            "RollingOut",
            format!("waiting until {} has its original image", node.name),
        )
    });
    let opening = windows::opening(&spec.windows, situation.now).unwrap_or(Opening::Always);
    if let Opening::Until(time) | Opening::ClosedUntil(time) = opening {
        plan.wake_at = plan
            .wake_at
            .into_iter()
            .filter(|soaked| *soaked > situation.now)
            .chain([time])
            .min();
    }
    Gates {
        stop: target
            .barred
            .clone()
            .or(halted)
            .or(invalid)
            .or(paused)
            .or(unready),
        opening,
        budget: situation
            .max_unavailable
            .and_then(|value| share("", value, nodes.len()).ok())
            .unwrap_or(1),
        live: share("", &spec.max_live, nodes.len()).unwrap_or(1),
        canaries,
    }
}

fn advance<'a>(
    node: &'a NodeView,
    standing: &NodeProgress<'_>,
    situation: &RolloutFacts<'_>,
    target: &Target,
    turns: &mut Turns<'a>,
    slots: &mut usize,
) -> (NodePlan, Option<Hold>) {
    let [waiting, working, failed] = match target.goal {
        Goal::Original => [
            NodeState::WaitingToUninstall,
            NodeState::Uninstalling,
            NodeState::FailedToUninstall,
        ],
        Goal::Image(_) => [
            NodeState::WaitingToInstall,
            NodeState::Installing,
            NodeState::FailedToInstall,
        ],
    };
    let (goal, written, now) = (
        Some(target.goal.clone()),
        node.written(),
        Some(situation.now),
    );
    // Asked to stage, with no cordon and no permission beyond what it runs.
    let idle = Wanted {
        stage: goal.clone(),
        desired: node.annotations.current_goal(),
        is_drained: false,
        is_trial: false,
        since: None,
        turn: None,
        release: false,
    };
    let plan = |wanted: Wanted, place: NodeState, message: &str| NodePlan {
        wanted: Some(wanted),
        place,
        message: message.to_owned(),
        evict: false,
        is_done: false,
    };
    let held = |wanted: Wanted, hold: Hold| (plan(wanted, waiting, &hold.1), Some(hold));
    let turn = Some(node.turn.filter(|_| node.is_unschedulable).unwrap_or(
        if node.is_unschedulable {
            CordonOwner::Theirs
        } else {
            CordonOwner::Ours
        },
    ));
    let said = |fallback: &str| {
        if node.annotations.reason.is_empty() {
            fallback.to_owned()
        } else {
            node.annotations.reason.clone()
        }
    };
    let planned = match standing {
        NodeProgress::Done => {
            let message = node.trouble().unwrap_or(&node.annotations.reason);
            NodePlan {
                is_done: true,
                ..plan(idle, NodeState::Installed, message)
            }
        }
        NodeProgress::Failed(failure) => plan(idle, failed, &failure.message),
        NodeProgress::Applying => {
            let wanted = Wanted {
                stage: goal,
                turn: turn.filter(|_| written.is_drained),
                since: written.since.or(now),
                ..written.clone()
            };
            match progress::due(node, situation).filter(|due| *due < situation.now) {
                Some(_) => plan(
                    wanted,
                    failed,
                    &format!(
                        "has not come back within {}; look at the machine, or delete its Node",
                        situation.spec.node_timeout
                    ),
                ),
                None if progress::deadline(node, situation)
                    .is_some_and(|deadline| deadline < situation.now) =>
                {
                    plan(
                        wanted,
                        working,
                        "has not passed within nodeTimeout, and should be on its way back",
                    )
                }
                None => plan(wanted, working, &said("applying")),
            }
        }
        NodeProgress::Staging if node.annotations.report.is_none() => plan(
            Wanted {
                since: written.since.or(now),
                ..idle
            },
            waiting,
            "waiting for laminate's daemon to start on it",
        ),
        NodeProgress::Staging => plan(
            Wanted {
                since: written.since.or(now),
                ..idle
            },
            waiting,
            &said("downloading"),
        ),
        NodeProgress::Unasked => {
            let unasked = Wanted {
                stage: idle.desired.clone(),
                ..idle.clone()
            };
            if target.has_secrets && node.annotations.report.is_none() {
                plan(
                    Wanted {
                        since: written.since.or(now),
                        ..unasked
                    },
                    waiting,
                    "waiting for laminate's daemon to start on it",
                )
            } else if let Some(hold) = target.barred.clone() {
                return held(unasked, hold);
            } else if *slots == 0 && !node.is_unconfigured && node.health == Health::Good {
                plan(unasked, waiting, "waiting for its turn to download")
            } else {
                *slots = slots.saturating_sub(usize::from(node.health != Health::Silent));
                plan(Wanted { since: now, ..idle }, waiting, "downloading")
            }
        }
        NodeProgress::Ready(disruption) => {
            let has_turn = node.turn.is_some() && disruption.needs_drain();
            if let Err(hold) = if has_turn {
                turns.keep(node)
            } else {
                turns.take(node, *disruption)
            } {
                return held(idle, hold);
            }
            let permitted = Wanted {
                desired: goal,
                since: now,
                is_trial: turns.is_trial,
                ..idle.clone()
            };
            match situation
                .drains
                .get(&node.name)
                .filter(|_| has_turn && node.is_unschedulable)
            {
                _ if !disruption.needs_drain() => plan(permitted, working, "applying"),
                Some(Drain::Finished) => plan(
                    Wanted {
                        is_drained: true,
                        turn,
                        ..permitted
                    },
                    working,
                    "applying",
                ),
                Some(Drain::Evicting(Some(blocked))) => {
                    let draining = NodePlan {
                        evict: true,
                        ..plan(
                            Wanted { turn, ..idle },
                            working,
                            &format!("draining: {blocked}"),
                        )
                    };
                    return (
                        draining,
                        Some(("DrainBlocked", format!("draining {}: {blocked}", node.name))),
                    );
                }
                _ => NodePlan {
                    evict: true,
                    ..plan(Wanted { turn, ..idle }, working, "draining")
                },
            }
        }
    };
    (planned, None)
}

/// The daemon finishes what it has begun and says so; then every mark goes.
fn release(node: &NodeView, situation: &RolloutFacts<'_>) -> NodePlan {
    let (exchange, written) = (&node.annotations, node.written());
    let is_idle = node.turn.is_none() && exchange.desired_image == exchange.current_image;
    let is_free = exchange.order.is_none()
        || exchange
            .report
            .as_ref()
            .is_none_or(|report| report.released && written.release)
        || (is_idle && node.health == Health::Silent)
        || (written.release
            && progress::due(node, situation).is_some_and(|due| due < situation.now));
    let since = written
        .since
        .filter(|_| written.release)
        .or(Some(situation.now));
    let wanted = Wanted {
        stage: None,
        desired: None,
        since,
        release: true,
        ..written
    };
    let message = "waiting for its daemon to finish".to_owned();
    NodePlan {
        wanted: Some(wanted).filter(|_| !is_free),
        place: NodeState::Uninstalling,
        message,
        evict: false,
        is_done: is_free,
    }
}

fn finish(
    mut plan: Plan,
    situation: &RolloutFacts<'_>,
    nodes: &[&NodeView],
    hold: Option<Hold>,
) -> Plan {
    let dues = nodes
        .iter()
        .flat_map(|node| {
            [
                progress::deadline(node, situation),
                progress::due(node, situation),
            ]
        })
        .flatten();
    plan.wake_at = dues
        .chain(plan.wake_at)
        .filter(|time| *time >= situation.now)
        .min();
    let done = plan.nodes.iter().filter(|node| node.is_done).count();
    let is_moving = plan.nodes.iter().any(|node| {
        !node.is_done && matches!(node.place, NodeState::Installing | NodeState::Uninstalling)
    });
    let failed = nodes
        .iter()
        .zip(&plan.nodes)
        .find(|(_, planned)| planned.place.is_failed());
    let progress = (
        "RollingOut",
        format!("{done} of {} done", crate::api::count(nodes.len(), "node")),
    );
    plan.waiting = match (hold, failed) {
        _ if done == nodes.len() => None,
        (Some(hold), _) if hold.0 == "DrainBlocked" => Some(hold),
        _ if is_moving => Some(progress),
        (Some(hold), _) if matches!(hold.0, "Halted" | "ImageMissing") => Some(hold),
        (_, Some((node, planned))) => {
            Some(("NodeFailed", format!("{}: {}", node.name, planned.message)))
        }
        (hold, None) => hold.or(Some(progress)),
    };
    plan
}
