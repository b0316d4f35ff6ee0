//! What gates and checks ask: a Prometheus, the pods of the cluster, and Kubernetes' Job controller.
//!
//! A query is the name of a node, or anything else for the whole pool. It returns a series while
//! that node, or any node, runs an image that ends in 8.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::{Machine, is_noisy};
use crate::api::probe::Role;
use crate::api::turn::JobRecord;
use crate::plan::probe::jobs::{JobEdit, JobState, Jobs, TurnJob};
use crate::plan::probe::{Objection, Question, Reply};

#[derive(Default)]
pub struct Probes {
    /// An alert that no image has caused.
    pub is_alert_firing: bool,
    pub is_prometheus_down: bool,
    /// The nodes on which a pod runs that a `pods` probe selects.
    pub busy: BTreeSet<String>,
    /// The CronJobs whose Jobs fail. The CronJob `missing` does not exist.
    pub failing: BTreeSet<String>,
    /// Those whose Jobs keep running.
    pub hanging: BTreeSet<String>,

    /// Each with its CronJob.
    pub jobs: Vec<(String, TurnJob)>,
    /// Every Job that was ever started, and every question that was ever asked.
    pub started: Vec<JobRecord>,
    pub asked: Vec<Question>,
}

impl Probes {
    pub fn reply(&self, question: &Question, machines: &[&Machine]) -> Reply {
        let objects_if = |is_so: bool, subject: &str| {
            let objection = Objection {
                subject: subject.to_owned(),
                value: Some("1".to_owned()),
            };
            if is_so {
                Reply::Objects(objection)
            } else {
                Reply::Quiet
            }
        };

        match question {
            Question::Prometheus(_) if self.is_prometheus_down => {
                Reply::Unavailable("connection refused".to_owned())
            }
            Question::Prometheus(source) => {
                let is_about =
                    |machine: &&&Machine| source.query == "all" || source.query == machine.name;
                let mut machines = machines.iter().filter(is_about);
                let is_caused = machines.any(|machine| machine.runs().is_some_and(is_noisy));

                objects_if(self.is_alert_firing || is_caused, "ALERTS{}")
            }
            Question::Pods { node, .. } => objects_if(self.busy.contains(node), "pod a/trainer"),
            Question::CronJob(name) if name == "missing" => {
                Reply::Refused("CronJob missing does not exist".to_owned())
            }
            Question::CronJob(_) => Reply::Quiet,
        }
    }

    pub fn observe(&self, machines: &[Machine]) -> Jobs {
        let jobs = self.jobs.iter().map(|(_, job)| Arc::new(job.clone()));

        Jobs::new(jobs.collect(), |record| is_open(record, machines))
    }

    pub fn edit(&mut self, edit: &JobEdit, machines: &[Machine], now: Timestamp) {
        match edit {
            JobEdit::Start(order) => {
                self.check_start(&order.record, machines);
                self.started.push(order.record.clone());

                let job = TurnJob {
                    name: order.name(),
                    record: order.record.clone(),
                    state: JobState::Running,
                    created: now,
                };
                self.jobs.push((order.cron_job.clone(), job));
            }
            JobEdit::Settle(name, record) => {
                let (_, job) = self
                    .jobs
                    .iter_mut()
                    .find(|(_, job)| job.name == *name)
                    .unwrap();
                job.record = record.clone();
            }
            JobEdit::Delete(name) => self.jobs.retain(|(_, job)| job.name != *name),
        }
    }

    pub fn run_jobs(&mut self) {
        for (cron_job, job) in &mut self.jobs {
            if job.state != JobState::Running || self.hanging.contains(cron_job) {
                continue;
            }

            job.state = if self.failing.contains(cron_job) {
                JobState::Failed(format!("Job {} failed", job.name))
            } else {
                JobState::Succeeded
            };
        }
    }

    /// The turns that a gate's Job has prepared, and for which some check's Job never ran.
    pub fn forgotten(&self) -> Vec<&JobRecord> {
        let has_run = |turn: &str, check: &str| {
            let mut checks = self.started.iter().filter(|job| job.role == Role::Check);
            checks.any(|job| job.turn == turn && job.probe == check)
        };

        let gates = self.started.iter();
        gates
            .filter(|gate| {
                gate.owed
                    .iter()
                    .any(|check| !has_run(&gate.turn, &check.name))
            })
            .collect()
    }

    fn check_start(&self, record: &JobRecord, machines: &[Machine]) {
        let is_same = |other: &JobRecord| {
            (&other.turn, other.role, &other.probe) == (&record.turn, record.role, &record.probe)
        };
        assert!(!self.started.iter().any(is_same), "{record:?} starts twice");

        if record.role == Role::Check {
            let is_preparing = self.jobs.iter().any(|(_, job)| {
                let is_gate = job.record.turn == record.turn && job.record.role == Role::Gate;
                is_gate && job.state == JobState::Running
            });
            assert!(!is_preparing, "{record:?} undoes what is still being done");
            return;
        }

        // A turn that ends in the very pass that starts this Job is still on its Node.
        assert!(is_open(record, machines), "{record:?} has no turn");
        for gate in self.forgotten() {
            assert!(
                is_open(gate, machines),
                "{record:?} starts before {gate:?} is undone"
            );
        }
    }
}

fn is_open(record: &JobRecord, machines: &[Machine]) -> bool {
    let node = machines.iter().find(|machine| machine.name == record.node);
    let open = node.and_then(|machine| machine.view().turns.open);

    open.is_some_and(|turn| turn.id == record.turn)
}
