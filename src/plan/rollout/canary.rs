//! The nodes that go first, and the soak that the others wait for.
//!
//! A node becomes a canary by being seen Ready on its way to the revision, or on it. So a machine
//! that was dead already says nothing about the revision, and one that dies afterwards does.

use jiff::Timestamp;

use super::facts::Soak;
use super::node::Health;
use super::probing::Probing;
use super::progress::{Course, Member};
use crate::api::probe::Role;
use crate::api::wait::Wait;
use crate::plan::probe::{self, Occasion, Question, Reply};

#[derive(Default)]
pub struct Canary {
    pub soak: Soak,
    /// Until the soak is over: how many more nodes may take the revision.
    pub places_left: Option<usize>,
    /// Until the soak is over: what the others wait for.
    pub wait: Option<Wait>,
    pub failure: Option<String>,
    /// Canaries that a check objects to at the end of the soak. They are judged anew.
    pub doubted: Vec<String>,
    pub wake_at: Option<Timestamp>,
}

pub fn follow(members: &[Member<'_>], probing: &mut Probing) -> Canary {
    let Probing { facts, target, .. } = *probing;
    let over = |soak: Soak| Canary {
        soak,
        ..Canary::default()
    };

    let Some(settings) = &facts.spec.canary else {
        return over(target.soak.clone());
    };
    let candidates = members.iter().filter(|member| may_be_canary(member));
    let wanted = candidates.count().min(settings.nodes as usize);
    if wanted == 0 || target.is_return || target.is_hurried || target.soak.is_over {
        return over(target.soak.clone());
    }

    let canaries = choose(&target.soak.canaries, members, wanted);
    let passed: Vec<&Member<'_>> = canaries
        .iter()
        .copied()
        .filter(|member| member.is_done())
        .collect();
    let unwell = passed
        .iter()
        .find(|member| member.node.health != Health::Good);

    // One that has been short of disk or network all along says nothing about the revision.
    let was_well = target.soak.since.is_some() || target.soak.down_since.is_some();
    let down = if was_well {
        unwell
    } else {
        passed.iter().find(|member| !member.node.is_ready())
    };

    let mut soak = Soak {
        canaries: canaries
            .iter()
            .map(|member| member.node.name.clone())
            .collect(),
        ..Soak::default()
    };
    if passed.len() == wanted && unwell.is_none() {
        soak.since = target.soak.since.or(Some(facts.now));
    }
    if down.is_some() {
        soak.down_since = target.soak.down_since.or(Some(facts.now));
    }

    let soaked_at = soak.since.map(|since| settings.soak.after(since));
    if let Some(soaked_at) = soaked_at.filter(|time| *time <= facts.now) {
        return end_soak(soak, soaked_at, probing);
    }

    let timeout = facts.spec.node_timeout;
    let fails_at = soak.down_since.map(|since| timeout.after(since));
    let failure = match (down, fails_at) {
        (Some(member), Some(time)) if time <= facts.now => Some(format!(
            "{}: the canary passed its check, and was then unhealthy for {timeout}",
            member.node.name
        )),
        _ => None,
    };

    Canary {
        soak,
        places_left: Some(wanted - canaries.len()),
        wait: Some(unwell.map_or(Wait::Canary, |member| Wait::UnwellCanary {
            node: member.node.name.clone(),
        })),
        failure,
        doubted: Vec::new(),
        wake_at: soaked_at.or(fails_at),
    }
}

/// The soak is over once the `prometheus` checks are still quiet about every canary.
fn end_soak(mut soak: Soak, soaked_at: Timestamp, probing: &mut Probing) -> Canary {
    let occasion = Occasion {
        drains: probing.target.drains,
        is_going_back: probing.target.is_going_back,
    };
    let mut wait = None;
    let mut doubted = Vec::new();

    for check in occasion.rechecks(probing.facts.spec) {
        for node in &soak.canaries {
            let question = Question::of(&check.probe, node);

            match question.and_then(|question| probing.asking.once_since(question, soaked_at)) {
                Some(Reply::Quiet) => continue,
                Some(Reply::Objects(_)) => doubted.push(node.clone()),
                Some(Reply::Refused(why) | Reply::Unavailable(why)) => {
                    wait = Some(Wait::NoAnswer {
                        probe: probe::title(Role::Check, &check.probe),
                        why: why.clone(),
                    });
                }
                None => {}
            }
            wait.get_or_insert(Wait::Canary);
        }
    }

    soak.is_over = wait.is_none();
    Canary {
        soak,
        places_left: wait.is_some().then_some(0),
        wait,
        doubted,
        ..Canary::default()
    }
}

fn may_be_canary(member: &Member<'_>) -> bool {
    member.route.is_affected && !member.is_left_out()
}

/// Those that were named and are still on their way, and then any that have set out since.
fn choose<'m, 'a>(
    named: &[String],
    members: &'m [Member<'a>],
    wanted: usize,
) -> Vec<&'m Member<'a>> {
    let under_way = members
        .iter()
        .filter(|member| member.course == Course::Forward && may_be_canary(member))
        .filter(|member| member.is_done() || member.is_in_turn());
    let (mut canaries, mut others): (Vec<_>, Vec<_>) =
        under_way.partition(|member| named.contains(&member.node.name));

    // One that is rebooting is quiet, and may have set out while the controller was away.
    others.retain(|member| {
        member.node.is_ready() || (member.is_in_turn() && member.node.health == Health::Silent)
    });
    canaries.extend(others);
    canaries.truncate(wanted);
    canaries.sort_by_key(|member| &member.node.name);

    canaries
}
