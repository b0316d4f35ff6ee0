//! One node's progress and turn → its order, its cordon and its line in the status.
//!
//! There is one function here for each state that a node can be in.

use super::downloads::{self, Downloads};
use super::facts::{RolloutFacts, Target};
use super::limits::Limits;
use super::node::{CordonOwner, Health, NodeView, Wanted};
use super::progress::{self, Member, NodeProgress};
use super::turns::Turns;
use crate::api::disruption::Disruption;
use crate::api::node::{Failure, FailureKind, Goal};
use crate::api::rollout::NodeState;
use crate::api::wait::Wait;
use crate::plan::drain::Drain;

const NO_DAEMON: &str = "waiting for laminate's daemon to start on it";

#[derive(Clone, Debug, PartialEq)]
pub struct NodePlan {
    /// `None` removes all of laminate's marks.
    pub wanted: Option<Wanted>,
    pub state: NodeState,
    pub message: String,
    /// What keeps it from its turn, or from ending it.
    pub wait: Option<Wait>,
    pub evict: bool,
    /// Whether only its place in the line keeps it from being drained.
    pub is_drained_soon: bool,
    pub is_done: bool,
}

/// Plans the nodes one after another, in the rollout's order.
pub(super) struct Planner<'a> {
    facts: &'a RolloutFacts<'a>,
    target: &'a Target,
    turns: Turns<'a>,
    downloads: Downloads<'a>,
    /// Whether no node has passed on the target yet, so that the next is watched for longer.
    is_trial: bool,
    // The states have other names on the way back to the original image.
    waiting: NodeState,
    working: NodeState,
    failed: NodeState,
}

impl NodePlan {
    fn new(wanted: Wanted, state: NodeState, message: impl Into<String>) -> Self {
        Self {
            wanted: Some(wanted),
            state,
            message: message.into(),
            wait: None,
            evict: false,
            is_drained_soon: false,
            is_done: false,
        }
    }

    /// The cordon that the node is to have.
    pub fn cordon(&self) -> Option<CordonOwner> {
        self.wanted.as_ref()?.cordon
    }
}

impl<'a> Planner<'a> {
    pub fn new(
        facts: &'a RolloutFacts<'a>,
        target: &'a Target,
        members: &[Member<'a>],
        limits: &'a Limits,
    ) -> Self {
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

        Self {
            facts,
            target,
            turns: Turns::new(facts, members, limits),
            downloads: downloads::share_out(facts, target, members, limits.max_staging),
            is_trial: !limits.is_proven && !target.is_return,
            waiting,
            working,
            failed,
        }
    }

    pub fn plan(&mut self, member: &Member<'a>) -> NodePlan {
        let node = member.node;

        match member.progress {
            NodeProgress::Unasked => self.unasked(node),
            NodeProgress::Staging => self.staging(node),
            NodeProgress::Staged(disruption) => self.staged(node, disruption),
            NodeProgress::Applying => self.applying(node),
            NodeProgress::Done => self.done(node),
            NodeProgress::Failed(failure) => self.failed(node, failure),
            NodeProgress::Unreadable => self.waits_for(
                node.written(),
                Wait::NewerDaemon {
                    node: node.name.clone(),
                },
            ),
        }
    }

    fn unasked(&self, node: &NodeView) -> NodePlan {
        if self.downloads.starting.contains(node.name.as_str()) {
            let wanted = Wanted {
                since: Some(self.facts.now),
                ..self.asked(node)
            };
            return NodePlan::new(wanted, self.waiting, "downloading");
        }

        let idle = Wanted::idle(node, node.annotations.current_goal());
        if downloads::lacks_key(node, self.target) {
            return self.unstaged(node, idle, NO_DAEMON);
        }
        if let Some(wait) = &self.target.barred {
            return self.waits_for(idle, wait.clone());
        }

        let queued = Wanted {
            since: downloads::queued_since(node),
            ..idle
        };
        NodePlan::new(queued, self.waiting, "waiting for its turn to download")
    }

    fn staging(&self, node: &NodeView) -> NodePlan {
        let message = match node.annotations.report {
            Some(_) => own_words(node, "downloading"),
            None => NO_DAEMON,
        };

        self.unstaged(node, self.asked(node), message)
    }

    /// The pool's status names such a node once it is silent or late.
    fn unstaged(&self, node: &NodeView, wanted: Wanted, message: &str) -> NodePlan {
        let wanted = self.timed(node, wanted);
        let name = node.name.clone();
        if node.health == Health::Silent {
            return self.waits_for(wanted, Wait::Kubelet { node: name });
        }

        let wait = Wait::Staging {
            node: name,
            message: message.to_owned(),
        };

        NodePlan {
            wait: progress::is_late(node, self.facts).then_some(wait),
            ..NodePlan::new(wanted, self.waiting, message)
        }
    }

    fn staged(&mut self, node: &'a NodeView, disruption: Disruption) -> NodePlan {
        let is_being_drained = node.cordon.is_some() && disruption.needs_drain();
        let turn = if is_being_drained {
            self.turns.keep(node)
        } else {
            self.turns.take(node, disruption)
        };
        if let Err(wait) = turn {
            return NodePlan {
                is_drained_soon: disruption.needs_drain() && wait.is_in_line(),
                ..self.waits_for(self.asked(node), wait)
            };
        }

        let permitted = Wanted {
            desired: Some(self.target.goal.clone()),
            since: Some(self.facts.now),
            is_trial: self.is_trial,
            ..self.asked(node)
        };
        if !disruption.needs_drain() {
            return NodePlan::new(permitted, self.working, "applying");
        }

        let cordon = Some(node.cordon_for_turn());
        let cordoned = Wanted {
            cordon,
            ..self.asked(node)
        };
        let draining = NodePlan {
            evict: true,
            ..NodePlan::new(cordoned, self.working, "draining")
        };

        // A drain counts only under a cordon that is really there.
        if !is_being_drained || !node.is_unschedulable {
            return draining;
        }

        match self.facts.drains.get(&node.name) {
            Some(Drain::Finished) => {
                let drained = Wanted {
                    is_drained: true,
                    cordon,
                    ..permitted
                };
                NodePlan::new(drained, self.working, "applying")
            }
            Some(Drain::Evicting(Some(obstacle))) => NodePlan {
                message: format!("draining: {obstacle}"),
                wait: Some(Wait::Drain {
                    node: node.name.clone(),
                    obstacle: obstacle.clone(),
                }),
                ..draining
            },
            Some(Drain::Evicting(None)) | None => draining,
        }
    }

    fn applying(&self, node: &NodeView) -> NodePlan {
        let mut wanted = self.timed(node, node.written());
        wanted.stage = Some(self.target.goal.clone());
        wanted.cordon = wanted.is_drained.then(|| node.cordon_for_turn());

        if progress::is_overdue(node, self.facts) {
            let timeout = self.facts.spec.node_timeout;
            let message = format!(
                "has not come back within {timeout}; look at the machine, or delete its Node"
            );
            return NodePlan::new(wanted, self.failed, message);
        }
        if progress::is_late(node, self.facts) {
            let message = "has not passed within nodeTimeout, and should be on its way back";
            return NodePlan::new(wanted, self.working, message);
        }

        NodePlan::new(wanted, self.working, own_words(node, "applying"))
    }

    fn done(&self, node: &NodeView) -> NodePlan {
        if self.target.goal == Goal::Original {
            return release(node, self.facts);
        }

        let message = node.trouble().unwrap_or(&node.annotations.reason);
        NodePlan {
            is_done: true,
            ..NodePlan::new(self.asked(node), NodeState::Installed, message)
        }
    }

    fn failed(&self, node: &NodeView, failure: &Failure) -> NodePlan {
        let wanted = if self.downloads.requeued.contains(node.name.as_str()) {
            let idle = Wanted::idle(node, node.annotations.current_goal());
            Wanted {
                since: Some(self.facts.now),
                ..idle
            }
        } else if failure.kind == FailureKind::Pull {
            self.timed(node, self.asked(node))
        } else {
            self.asked(node)
        };

        NodePlan::new(wanted, self.failed, &failure.message)
    }

    /// Asked to stage the target, and no more.
    fn asked(&self, node: &NodeView) -> Wanted {
        Wanted::idle(node, Some(self.target.goal.clone()))
    }

    /// With the node's clock left running, or started.
    fn timed(&self, node: &NodeView, wanted: Wanted) -> Wanted {
        Wanted {
            since: node.written().since.or(Some(self.facts.now)),
            ..wanted
        }
    }

    fn waits_for(&self, wanted: Wanted, wait: Wait) -> NodePlan {
        let plan = NodePlan::new(wanted, self.waiting, wait.to_string());

        NodePlan {
            wait: Some(wait),
            ..plan
        }
    }
}

/// The daemon finishes what it has begun and says so; then every mark goes.
pub(super) fn release(node: &NodeView, facts: &RolloutFacts<'_>) -> NodePlan {
    let written = node.written();
    let since = match written.since {
        Some(since) if written.release => since,
        _ => facts.now,
    };

    let wanted = Wanted {
        stage: None,
        desired: None,
        since: Some(since),
        release: true,
        ..written
    };
    let plan = NodePlan::new(
        wanted,
        NodeState::Uninstalling,
        "waiting for its daemon to finish",
    );

    if is_free(node, facts) {
        return NodePlan {
            wanted: None,
            is_done: true,
            ..plan
        };
    }
    plan
}

/// Whether nothing more can be expected of the node's daemon.
fn is_free(node: &NodeView, facts: &RolloutFacts<'_>) -> bool {
    let annotations = &node.annotations;
    let has_daemon = annotations.report.is_some() || annotations.is_report_unreadable;
    if annotations.order.is_none() || !has_daemon {
        return true;
    }

    let is_idle = node.cordon.is_none() && annotations.desired_image == annotations.current_image;
    if is_idle && node.health == Health::Silent {
        return true;
    }

    let has_released = annotations
        .report
        .as_ref()
        .is_some_and(|report| report.released);
    node.written().release && (has_released || progress::is_overdue(node, facts))
}

/// A node that is applying carries on. Any other loses its cordon, and gets no permission.
pub fn hold(node: &NodeView) -> NodePlan {
    let written = node.written();
    let order = node.annotations.order.clone().unwrap_or_default();

    let is_busy = written.release
        || node.annotations.is_report_unreadable
        || progress::is_applying(node, &order);
    if is_busy {
        return NodePlan::new(written, NodeState::Installing, own_words(node, "applying"));
    }

    let idle = Wanted::idle(node, written.stage.clone());
    if written.stage.is_some() && written.stage == node.annotations.current_goal() {
        return NodePlan::new(idle, NodeState::Installed, "");
    }

    NodePlan::new(
        idle,
        NodeState::WaitingToInstall,
        "waiting, since the pool is on hold",
    )
}

/// What the node's daemon says that it is doing.
fn own_words<'a>(node: &'a NodeView, otherwise: &'a str) -> &'a str {
    match node.annotations.reason.as_str() {
        "" => otherwise,
        reason => reason,
    }
}
