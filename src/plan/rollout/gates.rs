//! Whether the gates let a node go, once `turns` has a place for it.
//!
//! ```text
//! ask ─► each gate's Job, in order ─► ask again ─► cordon, or permit
//! ```
//!
//! A gate never fails a revision. The turn begins with the first Job, or else with the cordon.

use super::facts::RolloutFacts;
use super::probing::Probing;
use super::progress::Member;
use crate::api::probe::{Probe, Role};
use crate::api::span::Span;
use crate::api::turn::{FailedGate, Turn, TurnPhase};
use crate::api::wait::Wait;
use crate::plan::probe::jobs::JobState;
use crate::plan::probe::{self, Occasion, Question, Reply, trial};

/// After a gate's Job has failed. It doubles with each failure in the pool, up to 64 times this.
const FIRST_BACKOFF_SECONDS: u64 = 10;

pub enum Admission {
    /// With the turn that the gates' Jobs have prepared, if there are any.
    Open(Option<Turn>),
    /// The node has its place, and waits in its turn.
    Preparing(Turn, Wait),
    /// Its place is kept for it until the gates have been asked.
    Unasked,
    /// Its place goes to the next node. A turn that it had ends.
    Closed(Wait),
    Failed(FailedGate),
}

pub struct Gates<'a> {
    /// The failure whose back-off ends last, with its node. It holds every turn with a gate Job, or
    /// a broken Job would be tried on the whole fleet at once.
    latest_failure: Option<(&'a str, &'a FailedGate)>,
    failures: u32,
    trial_failures: Vec<trial::Failure<'a>>,
    /// How many nodes may be asked about beyond the free places. Each node that is turned away adds
    /// one, so an open node behind many closed ones is found in a few passes.
    look_ahead: usize,
}

/// Whether a gate objected to this node when it was last asked.
pub fn was_closed(member: &Member<'_>, occasion: Occasion, facts: &RolloutFacts<'_>) -> bool {
    questions(member, occasion, facts).any(|(_, question)| {
        let answer = facts.answers.get(&question);
        answer.is_some_and(|answer| answer.reply != Reply::Quiet)
    })
}

impl<'a> Gates<'a> {
    pub fn new(facts: &'a RolloutFacts<'a>, members: &[Member<'a>]) -> Self {
        let failures = members
            .iter()
            .filter_map(|member| Some((member.node.name.as_str(), member.failed_gate()?)));

        Self {
            latest_failure: failures.clone().max_by_key(|(_, failed)| failed.until),
            failures: failures.fold(0, |sum, (_, failed)| failed.tries.saturating_add(sum)),
            trial_failures: trial::failures(facts.spec, facts.answers),
            look_ahead: 0,
        }
    }

    /// For a node that has no turn yet.
    pub fn admit(&mut self, member: &Member<'_>, drains: bool, probing: &mut Probing) -> Admission {
        if member.node.skips_gates() {
            return Admission::Open(None);
        }

        let occasion = probing.occasion(member, drains);
        let first_job = jobs(occasion, probing.facts).next();

        if let Some(wait) = self.unanswerable(occasion) {
            return Admission::Closed(wait);
        }
        if let Some(wait) = first_job.and_then(|_| self.backoff(probing)) {
            return Admission::Closed(wait);
        }

        match (ask(member, occasion, probing), first_job) {
            (Ok(()), None) => Admission::Open(None),
            (Ok(()), Some(gate)) => Admission::Preparing(
                probing.new_turn(member, drains, TurnPhase::Preparing),
                preparing(member, gate, "its Job is starting".to_owned()),
            ),
            (Err(Wait::AskingGates), _) if self.look_ahead == 0 => Admission::Unasked,
            (Err(Wait::AskingGates), _) => {
                self.look_ahead -= 1;
                Admission::Closed(Wait::AskingGates)
            }
            (Err(wait), _) => {
                self.look_ahead += 1;
                Admission::Closed(wait)
            }
        }
    }

    /// For a node whose turn is being prepared.
    pub fn prepare(&self, member: &Member<'_>, turn: &Turn, probing: &mut Probing) -> Admission {
        let facts = probing.facts;
        let occasion = probing.occasion(member, turn.drains);
        let mut turn = turn.clone();

        for gate in jobs(occasion, facts) {
            if turn.passed.contains(&gate.name) {
                continue;
            }

            let doing = match (
                probing.job(&turn, Role::Gate, gate),
                facts.jobs.unfinished(),
            ) {
                (Some((_, JobState::Succeeded)), _) => {
                    turn.passed.insert(gate.name.clone());
                    continue;
                }
                (Some((_, JobState::Failed(why))), _) => {
                    return Admission::Failed(self.failure(member, gate, why, facts));
                }
                (Some((job, JobState::Running)), _) => format!("Job {job} is running"),
                (None, Some(job)) => format!(
                    "the turn of Job {} is still being undone; to go without that, delete the Job",
                    job.name
                ),
                (None, None) => {
                    probing.start_job(member, &turn, Role::Gate, gate);
                    "its Job is starting".to_owned()
                }
            };
            return Admission::Preparing(turn, preparing(member, gate, doing));
        }

        // A Job may take long, and much can happen meanwhile. But what it has prepared is not left
        // in place for ever.
        let gives_up_at = facts.spec.node_timeout.after(turn.since);
        match ask(member, occasion, probing) {
            Ok(()) => Admission::Open(Some(turn)),
            Err(wait) if wait == Wait::AskingGates || facts.now < gives_up_at => {
                Admission::Preparing(turn, wait)
            }
            Err(wait) => Admission::Closed(wait),
        }
    }

    /// No turn begins that a gate could not prepare, or a check could not judge.
    fn unanswerable(&self, occasion: Occasion) -> Option<Wait> {
        let mut failures = self.trial_failures.iter();
        let failure = failures.find(|failure| occasion.calls_for(failure.probe))?;

        Some(Wait::NoAnswer {
            probe: probe::title(failure.role, failure.probe),
            why: failure.why.to_owned(),
        })
    }

    fn backoff(&self, probing: &mut Probing) -> Option<Wait> {
        let (node, failed) = self.latest_failure?;
        if failed.until <= probing.facts.now {
            return None;
        }

        probing.asking.wake_by(failed.until);
        Some(after_failure(node, failed))
    }

    fn failure(
        &self,
        member: &Member<'_>,
        gate: &Probe,
        why: &str,
        facts: &RolloutFacts<'_>,
    ) -> FailedGate {
        let backoff = Span::seconds(FIRST_BACKOFF_SECONDS << self.failures.min(6));
        let earlier = member.failed_gate().map_or(0, |failed| failed.tries);

        FailedGate {
            goal: member.goal.clone(),
            gate: gate.name.clone(),
            message: why.to_owned(),
            tries: earlier.saturating_add(1),
            until: backoff.after(facts.now),
        }
    }
}

pub fn after_failure(node: &str, failed: &FailedGate) -> Wait {
    Wait::Gate {
        gate: failed.gate.clone(),
        seen: format!(
            "for {node}, {}; the next try is at {:.0}",
            failed.message, failed.until
        ),
    }
}

/// `Ok` if every gate without a Job has been quiet in this pass.
fn ask(member: &Member<'_>, occasion: Occasion, probing: &mut Probing) -> Result<(), Wait> {
    let facts = probing.facts;

    // While one objects, there is no use in asking the others.
    for (gate, question) in questions(member, occasion, facts) {
        match probing.asking.standing_objection(question) {
            Some(Reply::Objects(objection)) => {
                return Err(Wait::Gate {
                    gate: gate.name.clone(),
                    seen: objection.subject.clone(),
                });
            }
            Some(Reply::Refused(why) | Reply::Unavailable(why)) => {
                return Err(Wait::NoAnswer {
                    probe: probe::title(Role::Gate, gate),
                    why: why.clone(),
                });
            }
            Some(Reply::Quiet) | None => {}
        }
    }

    let mut are_quiet = true;
    for (_, question) in questions(member, occasion, facts) {
        are_quiet &= probing.asking.is_quiet_now(question);
    }
    are_quiet.then_some(()).ok_or(Wait::AskingGates)
}

fn questions<'a>(
    member: &Member<'a>,
    occasion: Occasion,
    facts: &RolloutFacts<'a>,
) -> impl Iterator<Item = (&'a Probe, Question)> + use<'a> {
    let is_asked = !member.node.skips_gates();
    let node = &member.node.name;
    let gates = occasion.gates(facts.spec);

    gates
        .filter(move |gate| is_asked && gate.job.is_none())
        .filter_map(move |gate| Some((gate, Question::of(gate, node)?)))
}

fn jobs<'a>(
    occasion: Occasion,
    facts: &RolloutFacts<'a>,
) -> impl Iterator<Item = &'a Probe> + use<'a> {
    occasion.gates(facts.spec).filter(|gate| gate.job.is_some())
}

fn preparing(member: &Member<'_>, gate: &Probe, doing: String) -> Wait {
    Wait::Preparing {
        node: member.node.name.clone(),
        gate: gate.name.clone(),
        doing,
    }
}
