//! The plan of a node that has staged its goal: it waits, is prepared by a gate, drains, or may go.

use super::{Planner, asked};
use crate::api::disruption::Disruption;
use crate::api::turn::{Turn, TurnPhase};
use crate::api::wait::Wait;
use crate::plan::drain::Drain;
use crate::plan::rollout::checks::Followed;
use crate::plan::rollout::gates::{self, Admission};
use crate::plan::rollout::node::{NodeView, Wanted};
use crate::plan::rollout::node_plan::NodePlan;
use crate::plan::rollout::progress::{Course, Member};

impl<'a> Planner<'a> {
    pub(super) fn staged(
        &mut self,
        member: &Member<'a>,
        disruption: Disruption,
        followed: &mut Followed,
    ) -> NodePlan {
        let drains = disruption.needs_drain();
        let unfinished_job = followed.wait.clone().filter(|_| followed.awaits_job);
        let admission = match unfinished_job {
            Some(wait) => Admission::Closed(wait),
            None => self.admit(member, disruption),
        };

        let record = &mut followed.record;
        let wait = match admission {
            Admission::Open(turn) => {
                record.open = self.moving_turn(member, disruption, turn).map(Box::new);
                return self.in_turn(member, disruption);
            }
            Admission::Preparing(turn, wait) => {
                record.open = Some(Box::new(turn));
                return NodePlan {
                    state: self.working,
                    is_drained_soon: drains,
                    ..self.waits_for(asked(member), wait)
                };
            }
            Admission::Failed(failed) => {
                let wait = gates::after_failure(&member.node.name, &failed);
                record.failed_gate = Some(Box::new(failed));
                wait
            }
            Admission::Unasked => Wait::AskingGates,
            Admission::Closed(wait) => wait,
        };

        NodePlan {
            is_drained_soon: drains && wait.is_in_line(),
            ..self.waits_for(asked(member), wait)
        }
    }

    /// The pool's own rules first, and then the gates, which are not asked once a drain has begun.
    fn admit(&mut self, member: &Member<'a>, disruption: Disruption) -> Admission {
        let drains = disruption.needs_drain();

        if is_being_drained(member.node, disruption) {
            return match self.turns.keep(member) {
                Ok(()) => Admission::Open(member.turn_in(TurnPhase::Moving).cloned()),
                Err(wait) => Admission::Closed(wait),
            };
        }

        let preparing = member.turn_in(TurnPhase::Preparing);
        if let Some(turn) = preparing.filter(|turn| turn.drains == drains) {
            return match self.turns.keep_preparing(member, drains) {
                Ok(()) => self.gates.prepare(member, turn, &mut self.probing),
                Err(wait) => Admission::Closed(wait),
            };
        }

        let admission = match self.turns.check(member, disruption) {
            Err(wait) => Admission::Closed(wait),
            Ok(()) if disruption == Disruption::None => Admission::Open(None),
            Ok(()) => self.gates.admit(member, drains, &mut self.probing),
        };
        if !matches!(admission, Admission::Closed(_)) {
            self.turns.take(member, disruption);
        }
        admission
    }

    /// A turn that nothing has prepared and nothing will check needs no record.
    fn moving_turn(
        &self,
        member: &Member<'_>,
        disruption: Disruption,
        begun: Option<Turn>,
    ) -> Option<Turn> {
        if let Some(turn) = begun {
            return Some(turn.enter(TurnPhase::Moving, self.facts.now));
        }

        // A change of nothing needs no check, unless it stands on one that has not passed.
        let unjudged = member.node.open_turn_drains();
        let is_unproven = unjudged.is_some() || member.node.turns.failed_check.is_some();
        if disruption == Disruption::None && !is_unproven {
            return None;
        }

        let drains = disruption.needs_drain() || unjudged == Some(true);
        let occasion = self.probing.occasion(member, drains);
        occasion.checks(self.facts.spec).next()?;

        Some(self.probing.new_turn(member, drains, TurnPhase::Moving))
    }

    pub(super) fn in_turn(&self, member: &Member<'_>, disruption: Disruption) -> NodePlan {
        let node = member.node;
        let is_trial = self.is_trial || self.turns.untried.is_on_trial(member);

        let permitted = Wanted {
            desired: Some(member.goal.clone()),
            since: Some(self.facts.now),
            is_trial: is_trial && member.course == Course::Forward,
            ..asked(member)
        };
        if !disruption.needs_drain() {
            return NodePlan::new(permitted, self.working, "applying");
        }

        let cordon = Some(node.cordon_for_turn());
        let cordoned = Wanted {
            cordon,
            ..asked(member)
        };
        let draining = NodePlan {
            evict: true,
            ..NodePlan::new(cordoned, self.working, "draining")
        };

        // A drain counts only under a cordon that is really there.
        if !is_being_drained(node, disruption) || !node.is_unschedulable {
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
}

fn is_being_drained(node: &NodeView, disruption: Disruption) -> bool {
    node.cordon.is_some() && disruption.needs_drain()
}
