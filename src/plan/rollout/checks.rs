//! How the checks judge a node that has arrived, and what its record then says.
//!
//! The node takes pods again by then, since those are what a check is about. It keeps its place in
//! the budget until the verdict. A check fails only on what it has seen, never on its silence.

use jiff::Timestamp;

use super::probing::Probing;
use super::progress::{Course, Member, NodeProgress};
use crate::api::probe::{Check, Role};
use crate::api::turn::{FailedCheck, Turn, TurnPhase, TurnRecord};
use crate::api::wait::Wait;
use crate::plan::probe::jobs::JobState;
use crate::plan::probe::{self, Question, Reply};

/// A node's record as this pass leaves it, unless the node is given a turn.
pub struct Followed {
    pub record: TurnRecord,
    /// While its checks are under way.
    pub wait: Option<Wait>,
    /// Whether one of them is a Job, which no further turn may cut short.
    pub awaits_job: bool,
}

enum Verdict {
    Passed,
    Pending(Wait),
    Failed(String),
}

/// `is_doubted` asks the `prometheus` checks again, for a node that had passed them.
pub fn follow(member: &Member<'_>, is_doubted: bool, probing: &mut Probing) -> Followed {
    let mut followed = Followed {
        record: what_still_stands(member),
        wait: None,
        awaits_job: false,
    };

    let open = member.node.turns.open.as_deref();
    if member.is_out_of_sight() {
        followed.record.open = open.cloned().map(Box::new);
        return followed;
    }

    if let Some(turn) = turn_to_judge(member, is_doubted, probing) {
        judge(member, turn, probing, &mut followed);
    }
    followed
}

/// The failures that still matter, and no turn.
fn what_still_stands(member: &Member<'_>) -> TurnRecord {
    let current = member.node.annotations.current_goal();
    let failed_check = member.node.turns.failed_check.clone();

    // While the node runs an image that it failed on, it goes first, and is not taken for done.
    let failed_check = failed_check.filter(|failed| match member.course {
        Course::Back(_) => true,
        _ if !member.route.forward.is_known() => true,
        _ => failed.goal != *member.route.forward.goal && current.as_ref() == Some(&failed.goal),
    });
    let failed_gate = member
        .failed_gate()
        .filter(|_| current.as_ref() != Some(member.goal));

    TurnRecord {
        open: None,
        failed_check,
        failed_gate: failed_gate.cloned().map(Box::new),
    }
}

/// A turn that has brought the node to its goal is judged even if the pool has moved on. One that
/// has not simply ends, and `probe::jobs` starts what it owes.
fn turn_to_judge(member: &Member<'_>, is_doubted: bool, probing: &Probing) -> Option<Turn> {
    if let Some(turn) = member.arrived_turn(probing.facts) {
        return Some(turn.enter(TurnPhase::Checking, probing.facts.now));
    }

    let is_retried = member.progress == NodeProgress::Checking;
    if !is_retried && !is_doubted {
        return None;
    }

    let mut turn = probing.new_turn(member, probing.target.drains, TurnPhase::Checking);
    if !is_retried {
        let probes = probing.facts.spec.checks.iter().map(|check| &check.probe);
        let settled = probes.filter(|probe| probe.prometheus.is_none());
        turn.passed.extend(settled.map(|probe| probe.name.clone()));
    }
    Some(turn)
}

fn judge(member: &Member<'_>, mut turn: Turn, probing: &mut Probing, followed: &mut Followed) {
    let occasion = probing.occasion(member, turn.drains);
    let mut waits = Vec::new();

    for check in occasion.checks(probing.facts.spec) {
        let probe = &check.probe;
        if turn.passed.contains(&probe.name) {
            continue;
        }

        let verdict = match probe.job {
            Some(_) => by_job(member, &turn, check, probing),
            None => by_answer(member, &turn, check, probing),
        };
        match verdict {
            Verdict::Passed => drop(turn.passed.insert(probe.name.clone())),
            Verdict::Pending(wait) => {
                followed.awaits_job |= probe.job.is_some();
                waits.push(wait);
            }
            Verdict::Failed(seen) => {
                let message = format!("{} failed: {seen}", probe::title(Role::Check, probe));
                followed.record.failed_check = Some(failure(member, &turn, message, probing));
                followed.awaits_job = false;
                return;
            }
        }
    }

    followed.wait = waits.into_iter().rev().max_by_key(Wait::priority);
    if followed.wait.is_some() {
        followed.record.open = Some(Box::new(turn));
    }
}

fn by_job(member: &Member<'_>, turn: &Turn, check: &Check, probing: &mut Probing) -> Verdict {
    let pending = |seen: String| Verdict::Pending(checking(member, check, seen));

    match probing.job(turn, Role::Check, &check.probe) {
        Some((_, JobState::Succeeded)) => Verdict::Passed,
        Some((_, JobState::Failed(why))) => Verdict::Failed(why.clone()),
        Some((job, JobState::Running)) => pending(format!("Job {job} is running")),
        None => {
            // The write that begins this phase also lifts the cordon.
            let written = member.node.turns.open.as_ref();
            if written.is_some_and(|written| written.id == turn.id && written.phase == turn.phase) {
                probing.start_job(member, turn, Role::Check, &check.probe);
            }
            pending("its Job is starting".to_owned())
        }
    }
}

fn by_answer(member: &Member<'_>, turn: &Turn, check: &Check, probing: &mut Probing) -> Verdict {
    let pending = |seen: String| Verdict::Pending(checking(member, check, seen));
    let quiet_for = check.quiet_for();
    let is_quiet_so_far = pending(format!("it must be quiet for {quiet_for}"));

    let Some(question) = Question::of(&check.probe, &member.node.name) else {
        return pending("it is not valid".to_owned());
    };
    let Some(answer) = probing.asking.since(&question, turn.since) else {
        return is_quiet_so_far;
    };

    let quiet_since = answer.quiet_since.unwrap_or(Timestamp::MAX);
    let passes_at = quiet_for.after(quiet_since.max(turn.since));
    let fails_at = probing.facts.spec.node_timeout.after(turn.since);

    let verdict = match &answer.reply {
        Reply::Quiet if answer.at >= passes_at => return Verdict::Passed,
        Reply::Quiet => is_quiet_so_far,
        Reply::Objects(objection) if answer.at >= fails_at => {
            return Verdict::Failed(objection.in_full());
        }
        Reply::Objects(objection) => pending(objection.subject.clone()),
        Reply::Refused(why) | Reply::Unavailable(why) => Verdict::Pending(Wait::NoAnswer {
            probe: probe::title(Role::Check, &check.probe),
            why: why.clone(),
        }),
    };

    probing.asking.poll(question, answer);
    verdict
}

/// A node goes back only from a revision that is still on trial, and never from the way back.
fn failure(
    member: &Member<'_>,
    turn: &Turn,
    message: String,
    probing: &Probing,
) -> Box<FailedCheck> {
    if let Course::Back(first) = member.course {
        return Box::new(FailedCheck {
            message: format!("{}; and on the way back, {message}", first.message),
            ..first.clone()
        });
    }

    let target = probing.target;
    let may_go_back = target.can_fail && !target.is_going_back;
    let back = member.route.back.as_ref().filter(|_| may_go_back);

    Box::new(FailedCheck {
        goal: turn.goal.clone(),
        retry: probing.facts.order.retry.clone(),
        back_to: back.and_then(|back| back.revision),
        message,
    })
}

fn checking(member: &Member<'_>, check: &Check, seen: String) -> Wait {
    Wait::Check {
        node: member.node.name.clone(),
        check: check.probe.name.clone(),
        seen,
    }
}
