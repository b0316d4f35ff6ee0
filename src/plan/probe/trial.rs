//! Asks each probe once about a node that does not exist.
//!
//! So a bad query or a missing CronJob shows when the LayeredPool is applied, and no turn begins
//! that a check could not judge. An objection says nothing here, but that the probe works.

use super::answers::{Answers, Asking};
use super::{Occasion, Question, Reply, settings};
use crate::api::probe::{Probe, Role};
use crate::api::rollout::RolloutSpec;
use crate::api::span::Span;

const NO_NODE: &str = "laminate-trial";
const AFTER_SUCCESS: Span = Span::seconds(5 * 60);
const AFTER_FAILURE: Span = Span::seconds(5);

/// A probe whose trial got no answer.
pub struct Failure<'a> {
    pub role: Role,
    pub probe: &'a Probe,
    pub why: &'a str,
    /// Whether it takes a person to put right.
    pub is_mistake: bool,
}

pub fn question(probe: &Probe) -> Option<Question> {
    Question::of(probe, NO_NODE)
}

/// Notes the trials that are due. A hanging Prometheus must not slow down a pool that goes back.
pub fn keep_up(spec: &RolloutSpec, is_going_back: bool, answers: &Answers, asking: &mut Asking) {
    if settings::check(spec).is_err() {
        return;
    }

    let occasion = Occasion {
        drains: true,
        is_going_back,
    };
    let probes = super::all(spec).filter(|(_, probe)| occasion.calls_for(probe));

    for question in probes.filter_map(|(_, probe)| question(probe)) {
        let due = match answers.get(&question) {
            Some(last) if last.reply.silence().is_some() => AFTER_FAILURE.after(last.at),
            Some(last) => AFTER_SUCCESS.after(last.at),
            None => jiff::Timestamp::MIN,
        };

        asking.ask_at(question, due);
    }
}

pub fn failures<'a>(spec: &'a RolloutSpec, answers: &'a Answers) -> Vec<Failure<'a>> {
    let failure = |(role, probe): (Role, &'a Probe)| {
        let reply = &answers.get(&question(probe)?)?.reply;

        Some(Failure {
            role,
            probe,
            why: reply.silence()?,
            is_mistake: matches!(reply, Reply::Refused(_)),
        })
    };

    super::all(spec).filter_map(failure).collect()
}

impl Failure<'_> {
    pub fn message(&self, pool: &str) -> String {
        let field = settings::field(self.role, self.probe);

        format!("LayeredPool {pool}: {field}: {}", self.why)
    }
}
