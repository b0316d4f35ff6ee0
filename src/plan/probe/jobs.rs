//! The Jobs of a pool's turns: which are still owed, and which are collected.
//!
//! A Job's name follows from its turn, so starting it again changes nothing. A gate's Job lists the
//! checks that are owed for it. However the turn ends, even with its Node, those are started.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use crate::api::probe::Role;
use crate::api::rollout::RolloutSpec;
use crate::api::sha256_hex;
use crate::api::turn::{JobRecord, OwedCheck};

/// Finished Jobs that stay, for their logs: this many that succeeded, and as many that failed.
const KEPT: usize = 10;

#[derive(Clone, Debug, PartialEq)]
pub struct TurnJob {
    pub name: String,
    pub record: JobRecord,
    pub state: JobState,
    pub created: Timestamp,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobState {
    Running,
    Succeeded,
    /// With why, and where to read more.
    Failed(String),
}

#[derive(Clone, Debug, Default)]
pub struct Jobs {
    by_name: BTreeMap<String, Arc<TurnJob>>,
    /// Those of their turns that a Node still has open, in whichever pool it is now.
    open_turns: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobEdit {
    Start(JobOrder),
    /// Writes a gate Job's record, in which nothing is owed any more.
    Settle(String, JobRecord),
    Delete(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobOrder {
    pub cron_job: String,
    pub record: JobRecord,
}

/// It fits in a label, as Kubernetes requires.
pub fn name(turn: &str, role: Role, probe: &str) -> String {
    let hash = sha256_hex(format!("{turn} {} {probe}", role.as_str()).as_bytes());

    format!("{}-{probe:.40}-{hash:.12}", role.as_str())
}

impl JobOrder {
    pub fn name(&self) -> String {
        name(&self.record.turn, self.record.role, &self.record.probe)
    }
}

impl Jobs {
    pub fn new(jobs: Vec<Arc<TurnJob>>, is_open: impl Fn(&JobRecord) -> bool) -> Self {
        let open = jobs.iter().filter(|job| is_open(&job.record));

        Self {
            open_turns: open.map(|job| job.record.turn.clone()).collect(),
            by_name: jobs
                .into_iter()
                .map(|job| (job.name.clone(), job))
                .collect(),
        }
    }

    pub fn get(&self, turn: &str, role: Role, probe: &str) -> Option<&TurnJob> {
        self.by_name.get(&name(turn, role, probe)).map(Arc::as_ref)
    }

    /// A Job of a turn that has ended, which still runs or is still owed for. No gate's Job starts
    /// meanwhile, or the undoing of one turn could undo the preparation of the next.
    pub fn unfinished(&self) -> Option<&TurnJob> {
        self.of_ended_turns()
            .find(|job| job.state == JobState::Running || !job.record.owed.is_empty())
    }

    /// A gate's Job for which some check's Job has yet to be started.
    pub fn indebted(&self) -> Option<&TurnJob> {
        self.all().find(|job| !job.record.owed.is_empty())
    }

    /// Nothing else would tell of it, since such a Job judges nothing.
    pub fn warning(&self) -> Option<String> {
        let is_made_good = |failed: &TurnJob| {
            self.all().any(|later| {
                let (one, other) = (&later.record, &failed.record);
                let is_same =
                    (&one.node, one.role, &one.probe) == (&other.node, other.role, &other.probe);

                is_same && later.created >= failed.created && later.state == JobState::Succeeded
            })
        };

        let mut undoing = self.all().filter(|job| job.record.only_undoes);
        undoing.find_map(|job| match &job.state {
            JobState::Failed(why) if !is_made_good(job) => Some(format!(
                "what a gate prepared for Node {} may not be undone: {why}. Delete the Job to \
                 dismiss this",
                job.record.node
            )),
            _ => None,
        })
    }

    /// Pays what is owed, and collects what is old.
    pub fn upkeep(&self, spec: &RolloutSpec) -> Vec<JobEdit> {
        let mut edits = Vec::new();

        for job in self.all().filter(|job| !job.record.owed.is_empty()) {
            for edit in self.pay(job, spec) {
                // Each gate's Job of a turn lists the same checks.
                if matches!(edit, JobEdit::Settle(..)) || !edits.contains(&edit) {
                    edits.push(edit);
                }
            }
        }

        edits.extend(self.collect());
        edits
    }

    fn pay(&self, gate: &TurnJob, spec: &RolloutSpec) -> Vec<JobEdit> {
        let record = &gate.record;
        let is_missing =
            |check: &&OwedCheck| self.get(&record.turn, Role::Check, &check.name).is_none();
        let missing: Vec<&OwedCheck> = record.owed.iter().filter(is_missing).collect();

        if missing.is_empty() {
            let settled = JobRecord {
                owed: Vec::new(),
                ..record.clone()
            };
            return vec![JobEdit::Settle(gate.name.clone(), settled)];
        }

        // An open turn starts its own checks, and nothing is undone while it is still being done.
        let is_preparing = |job: &TurnJob| {
            let is_gate = job.record.turn == record.turn && job.record.role == Role::Gate;
            is_gate && job.state == JobState::Running
        };
        if self.open_turns.contains(&record.turn) || self.all().any(is_preparing) {
            return Vec::new();
        }

        let start = |check: &OwedCheck| {
            // Its CronJob may have been renamed since.
            let current = spec.checks.iter().find(|one| one.probe.name == check.name);
            let current = current.and_then(|current| current.probe.job.as_ref());

            JobEdit::Start(JobOrder {
                cron_job: current.map_or(&check.cron_job, |job| &job.cron_job).clone(),
                record: JobRecord {
                    role: Role::Check,
                    probe: check.name.clone(),
                    owed: Vec::new(),
                    only_undoes: true,
                    ..record.clone()
                },
            })
        };
        missing.into_iter().map(start).collect()
    }

    /// While a turn's debt is on record, its checks' Jobs are the proof that it is paid.
    fn collect(&self) -> Vec<JobEdit> {
        let indebted = self.all().filter(|job| !job.record.owed.is_empty());
        let indebted: BTreeSet<&String> = indebted.map(|job| &job.record.turn).collect();

        let mut finished: Vec<&TurnJob> = self.of_ended_turns().collect();
        finished.retain(|job| job.state != JobState::Running);
        finished.retain(|job| !indebted.contains(&job.record.turn));
        finished.sort_by_key(|job| std::cmp::Reverse(job.created));

        let (succeeded, failed): (Vec<&TurnJob>, Vec<&TurnJob>) = finished
            .into_iter()
            .partition(|job| job.state == JobState::Succeeded);
        let old = succeeded.iter().skip(KEPT).chain(failed.iter().skip(KEPT));

        old.map(|job| JobEdit::Delete(job.name.clone())).collect()
    }

    fn all(&self) -> impl Iterator<Item = &TurnJob> {
        self.by_name.values().map(Arc::as_ref)
    }

    fn of_ended_turns(&self) -> impl Iterator<Item = &TurnJob> {
        self.all()
            .filter(|job| !self.open_turns.contains(&job.record.turn))
    }
}
