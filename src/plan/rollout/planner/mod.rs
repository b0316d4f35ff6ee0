//! One node's progress and turn → its order, its cordon and its line in the status.
//!
//! There is one function here for each state that a node can be in.

mod staged;

use super::checks::{self, Followed};
use super::downloads::{self, Downloads};
use super::facts::{RolloutFacts, Target};
use super::gates::Gates;
use super::limits::Limits;
use super::node::{Health, NodeView, Wanted};
use super::node_plan::{NodePlan, own_words};
use super::own_content;
use super::probing::Probing;
use super::progress::{self, Course, Member, NodeProgress};
use super::standstill::release;
use super::turns::{self, Turns};
use super::{VariantOrder, ahead};
use crate::api::disruption::Disruption;
use crate::api::node::{Failure, FailureKind, Goal};
use crate::api::rollout::NodeState;
use crate::api::wait::Wait;
use crate::plan::content::route::Readiness;

const NO_DAEMON: &str = "waiting for laminate's daemon to start on it";
/// In one pass, which they delay.
const MOST_VARIANTS: usize = 64;

/// Plans the nodes one after another, in the rollout's order.
pub(super) struct Planner<'a> {
    facts: &'a RolloutFacts<'a>,
    target: &'a Target,
    turns: Turns<'a>,
    gates: Gates<'a>,
    pub probing: Probing<'a>,
    /// The nodes whose `prometheus` checks are to judge them anew.
    doubted: &'a [String],
    downloads: Downloads<'a>,
    /// The variants that are to be made, in the rollout's order.
    pub to_make: Vec<VariantOrder>,
    /// Whether no node has passed on the target yet, so that the next is watched for longer.
    is_trial: bool,
    // The states have other names on the way back to the original image.
    waiting: NodeState,
    working: NodeState,
    failed: NodeState,
}

impl<'a> Planner<'a> {
    pub fn new(
        members: &[Member<'a>],
        limits: &'a Limits,
        doubted: &'a [String],
        probing: Probing<'a>,
    ) -> Self {
        let Probing { facts, target, .. } = probing;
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
            turns: Turns::new(members, limits, &probing),
            gates: Gates::new(facts, members),
            probing,
            doubted,
            to_make: Vec::new(),
            downloads: downloads::share_out(facts, target, members, limits.max_staging),
            is_trial: !limits.is_proven && !target.is_return,
            waiting,
            working,
            failed,
        }
    }

    pub fn plan(&mut self, member: &Member<'a>) -> NodePlan {
        let node = member.node;
        let is_doubted = self.doubted.contains(&node.name);
        let mut followed = checks::follow(member, is_doubted, &mut self.probing);
        self.order_variant(member);

        let plan = match member.progress {
            NodeProgress::Unasked => self.unasked(member),
            NodeProgress::Staging => self.staging(member),
            NodeProgress::Staged(disruption) => self.staged(member, disruption, &mut followed),
            NodeProgress::Applying => self.applying(member),
            NodeProgress::Checking | NodeProgress::Done => self.arrived(member, &followed),
            NodeProgress::Failed(failure) => self.failed(member, failure),
            NodeProgress::Impossible(why) => NodePlan::new(idle(node), self.failed, why),
            NodeProgress::Unreadable => self.waits_for(
                node.written(),
                Wait::NewerDaemon {
                    node: node.name.clone(),
                },
            ),
        };

        let stage = plan
            .wanted
            .as_ref()
            .and_then(|wanted| wanted.stage.as_ref());
        let is_asked = member.leg.is_known() && stage == Some(member.goal);
        let is_back = member.course != Course::Forward && member.progress == NodeProgress::Done;

        NodePlan {
            turns: Some(followed.record),
            own: own_content::plan(member, plan.is_done || (is_back && member.is_on_detour())),
            staged_revision: member.leg.revision.filter(|_| is_asked),
            ..self.explained(member, plan)
        }
    }

    fn order_variant(&mut self, member: &Member<'_>) {
        let is_starting = self.downloads.starting.contains(member.node.name.as_str());

        if own_content::needs_making(member, is_starting)
            && let (Some(key), Some(revision)) = (&member.leg.key, member.leg.revision)
            && self.to_make.len() < MOST_VARIANTS
            && self.to_make.iter().all(|order| order.key != *key)
        {
            self.to_make.push(VariantOrder {
                key: key.clone(),
                revision,
                node: member.node.clone(),
            });
        }
    }

    /// A failed check or a hold says more than the step that the node is at.
    fn explained(&self, member: &Member<'_>, mut plan: NodePlan) -> NodePlan {
        if let Course::Back(failed) = member.course {
            plan.state = self.failed;
            plan.message = match (member.is_on_detour(), member.progress) {
                (false, _) => failed.message.clone(),
                (_, NodeProgress::Done) => format!("{}; it went back", failed.message),
                _ => format!("{}; it is going back: {}", failed.message, plan.message),
            };
        } else if let Some(held) = turns::held(member.node).filter(|_| member.is_held()) {
            if !plan.state.is_failed() {
                plan.message = held.to_string();
            }
            plan.wait = (!plan.is_done).then_some(held);
            plan.is_drained_soon = false;
        }

        plan
    }

    fn unasked(&mut self, member: &Member<'a>) -> NodePlan {
        let node = member.node;

        if self.downloads.starting.contains(node.name.as_str()) {
            if member.leg.readiness != Readiness::Ready {
                return NodePlan::new(idle(node), self.waiting, "its image is being made");
            }

            if ahead::suits(member, &self.probing) && self.turns.allows_ahead(member) {
                self.turns.take(member, Disruption::Live);
                return self.in_turn(member, Disruption::Live);
            }

            let wanted = Wanted {
                since: Some(self.facts.now),
                ..asked(member)
            };
            return NodePlan::new(wanted, self.waiting, "downloading");
        }

        let idle = idle(node);
        if downloads::lacks_key(member, self.target) {
            return self.unstaged(node, idle, NO_DAEMON);
        }
        if let Some(wait) = &self.target.barred {
            return self.waits_for(idle, wait.clone());
        }

        let queued = Wanted {
            since: downloads::queued_since(node),
            ..idle
        };

        // `laminate status` can tell such a node by its image, unless that is a variant.
        let is_plain = node.own_content().is_none();
        NodePlan {
            is_passing: self.downloads.is_moving && is_plain && ahead::suits(member, &self.probing),
            ..NodePlan::new(queued, self.waiting, "waiting for its turn to download")
        }
    }

    fn staging(&self, member: &Member<'_>) -> NodePlan {
        let node = member.node;
        let message = match node.annotations.report {
            Some(_) => own_words(node, "downloading"),
            None => NO_DAEMON,
        };

        self.unstaged(node, asked(member), message)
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

    fn applying(&self, member: &Member<'_>) -> NodePlan {
        let node = member.node;
        let mut wanted = self.timed(node, node.written());
        if member.leg.readiness == Readiness::Ready {
            wanted.stage = Some(member.goal.clone());
        }
        wanted.cordon = wanted.is_drained.then(|| node.cordon_for_turn());

        if ahead::is_unanswered(node) {
            let may_begin = self.turns.keep(member).is_ok();
            wanted = ahead::follow(member, wanted, may_begin, self.facts.now);

            if node.is_ready() && node.written().withdrawn.is_some() {
                return NodePlan::new(wanted, self.working, "waiting for its daemon to answer");
            }
        }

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

    fn arrived(&self, member: &Member<'_>, followed: &Followed) -> NodePlan {
        let node = member.node;
        let plan = |state: NodeState, message: &str| NodePlan {
            has_arrived: true,
            ..NodePlan::new(asked(member), state, message)
        };

        if let Some(wait) = &followed.wait {
            return NodePlan {
                wait: Some(wait.clone()),
                ..plan(self.working, &wait.to_string())
            };
        }
        if let Some(failed) = &followed.record.failed_check {
            return plan(self.failed, &failed.message);
        }
        if member.course == Course::Meanwhile {
            return plan(self.waiting, "it runs the last good image");
        }
        if self.target.goal == Goal::Original {
            return release(node, self.facts);
        }

        let message = node.trouble().unwrap_or(&node.annotations.reason);
        NodePlan {
            is_done: true,
            ..plan(NodeState::Installed, message)
        }
    }

    fn failed(&self, member: &Member<'_>, failure: &Failure) -> NodePlan {
        let node = member.node;
        let wanted = if self.downloads.requeued.contains(node.name.as_str()) {
            Wanted {
                since: Some(self.facts.now),
                ..idle(node)
            }
        } else if failure.kind == FailureKind::Pull {
            self.timed(node, asked(member))
        } else {
            asked(member)
        };

        NodePlan::new(wanted, self.failed, &failure.message)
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

/// Asked for nothing but what it runs.
fn idle(node: &NodeView) -> Wanted {
    Wanted::idle(node, node.annotations.current_goal())
}

/// Asked to stage its goal, and no more.
fn asked(member: &Member<'_>) -> Wanted {
    Wanted::idle(member.node, Some(member.goal.clone()))
}
