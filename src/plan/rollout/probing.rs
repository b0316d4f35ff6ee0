//! What `gates` and `checks` share in one pass: the questions to ask, and the Jobs to start.

use super::facts::{RolloutFacts, Target};
use super::progress::{Course, Member};
use crate::api::probe::{Probe, Role};
use crate::api::sha256_hex;
use crate::api::turn::{JobRecord, OwedCheck, Turn, TurnPhase};
use crate::plan::probe::Occasion;
use crate::plan::probe::answers::Asking;
use crate::plan::probe::jobs::{JobOrder, JobState};

pub struct Probing<'a> {
    pub facts: &'a RolloutFacts<'a>,
    pub target: &'a Target,
    pub asking: Asking<'a>,
    pub starts: Vec<JobOrder>,
}

impl<'a> Probing<'a> {
    pub fn new(facts: &'a RolloutFacts<'a>, target: &'a Target) -> Self {
        Self {
            facts,
            target,
            asking: Asking::new(facts.answers, facts.now),
            starts: Vec::new(),
        }
    }

    pub fn occasion(&self, member: &Member<'_>, drains: bool) -> Occasion {
        Occasion {
            drains,
            is_going_back: self.target.is_going_back || matches!(member.course, Course::Back(_)),
        }
    }

    pub fn new_turn(&self, member: &Member<'_>, drains: bool, phase: TurnPhase) -> Turn {
        let pool = &self.facts.order.pool;
        let now = self.facts.now;
        let unique = format!("{pool} {} {} {now}", member.node.name, member.goal);

        Turn {
            id: format!("{:.16}", sha256_hex(unique.as_bytes())),
            pool: pool.clone(),
            goal: member.goal.clone(),
            revision: member.leg.revision,
            drains,
            phase,
            since: now,
            passed: Default::default(),
        }
    }

    /// `None` until the Job has been started.
    pub fn job(&self, turn: &Turn, role: Role, probe: &Probe) -> Option<(&'a str, &'a JobState)> {
        let job = self.facts.jobs.get(&turn.id, role, &probe.name)?;

        Some((&job.name, &job.state))
    }

    /// Only for a turn that was read from the Node, since one that is not written yet may never be.
    pub fn start_job(&mut self, member: &Member<'_>, turn: &Turn, role: Role, probe: &Probe) {
        let Some(source) = &probe.job else {
            return;
        };

        let owed = match role {
            Role::Gate => self.owed_for(self.occasion(member, turn.drains)),
            Role::Check => Vec::new(),
        };
        self.starts.push(JobOrder {
            cron_job: source.cron_job.clone(),
            record: JobRecord {
                turn: turn.id.clone(),
                pool: turn.pool.clone(),
                node: member.node.name.clone(),
                revision: turn.revision,
                role,
                probe: probe.name.clone(),
                owed,
                only_undoes: false,
            },
        });
    }

    fn owed_for(&self, occasion: Occasion) -> Vec<OwedCheck> {
        let probes = occasion.checks(self.facts.spec).map(|check| &check.probe);
        let owed = probes.filter_map(|probe| {
            Some(OwedCheck {
                name: probe.name.clone(),
                cron_job: probe.job.as_ref()?.cron_job.clone(),
            })
        });

        owed.collect()
    }
}
