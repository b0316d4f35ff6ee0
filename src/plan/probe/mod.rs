//! Gates and checks → the questions to ask, and the Jobs to start.
//!
//! ```text
//! settings     what is wrong with a probe on its face
//! trial        asking each probe once, so that a mistake shows before a rollout needs it
//! answers      what was heard, and what a pass must ask now
//! prometheus   a query for one node, and the meaning of the server's answer
//! jobs         the Jobs of turns: what is still owed, and what is collected
//! template     a CronJob → the Job of one turn
//! ```
//!
//! `plan::rollout` decides what follows from an answer, and `cluster::probes` does the asking.

pub mod answers;
pub mod jobs;
pub mod prometheus;
pub mod settings;
pub mod template;
pub mod trial;

use kube::core::Selector;

use crate::api::probe::{Check, Only, Probe, Prometheus, Role};
use crate::api::rollout::RolloutSpec;

/// Probes that ask the same thing share one answer. So a query without `$node` is asked once for
/// the whole pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Question {
    /// With `$node` filled in.
    Prometheus(Prometheus),
    Pods {
        selector: String,
        node: String,
    },
    /// Whether Jobs can be made from this CronJob.
    CronJob(String),
}

/// What was heard.
#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Quiet,
    Objects(Objection),
    /// The probe is wrong, and will be until someone corrects it.
    Refused(String),
    /// No answer came, for a reason that may pass.
    Unavailable(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Objection {
    /// The series or the pod. This is all that a status shows, so that it is not written anew for
    /// each sample.
    pub subject: String,
    /// The value of the first series.
    pub value: Option<String>,
}

/// What kind of turn the probes are for.
#[derive(Clone, Copy, Debug)]
pub struct Occasion {
    pub drains: bool,
    /// On the way back, what Prometheus sees may be the very revision that is being left.
    pub is_going_back: bool,
}

impl Question {
    /// `None` for a probe that is not valid.
    pub fn of(probe: &Probe, node: &str) -> Option<Self> {
        if let Some(source) = &probe.prometheus {
            return Some(Self::Prometheus(Prometheus {
                query: prometheus::for_node(&source.query, node),
                ..source.clone()
            }));
        }
        if let Some(job) = &probe.job {
            return Some(Self::CronJob(job.cron_job.clone()));
        }

        let selector = Selector::try_from(probe.pods.clone()?).ok()?;
        Some(Self::Pods {
            selector: selector.to_string(),
            node: node.to_owned(),
        })
    }
}

impl Reply {
    /// Why there is no answer, if there is none.
    pub fn silence(&self) -> Option<&str> {
        match self {
            Self::Refused(why) | Self::Unavailable(why) => Some(why),
            Self::Quiet | Self::Objects(_) => None,
        }
    }
}

impl Objection {
    pub fn in_full(&self) -> String {
        match &self.value {
            Some(value) => format!("{}, with the value {value}", self.subject),
            None => self.subject.clone(),
        }
    }
}

impl Occasion {
    pub fn gates(self, spec: &RolloutSpec) -> impl Iterator<Item = &Probe> {
        spec.gates.iter().filter(move |gate| self.calls_for(gate))
    }

    pub fn checks(self, spec: &RolloutSpec) -> impl Iterator<Item = &Check> {
        let checks = spec.checks.iter();

        checks.filter(move |check| self.calls_for(&check.probe))
    }

    /// The checks that are asked again at the end of a soak.
    pub fn rechecks(self, spec: &RolloutSpec) -> impl Iterator<Item = &Check> {
        self.checks(spec)
            .filter(|check| check.probe.prometheus.is_some())
    }

    pub fn calls_for(self, probe: &Probe) -> bool {
        let suits_turn = self.drains || probe.only != Some(Only::Drain);
        let is_skipped = self.is_going_back && probe.prometheus.is_some();

        suits_turn && !is_skipped
    }
}

/// The pool's gates, and then its checks.
pub fn all(spec: &RolloutSpec) -> impl Iterator<Item = (Role, &Probe)> {
    let gates = spec.gates.iter().map(|gate| (Role::Gate, gate));
    let checks = spec.checks.iter().map(|check| (Role::Check, &check.probe));

    gates.chain(checks)
}

/// As status and history name a probe: `gate quiet`.
pub fn title(role: Role, probe: &Probe) -> String {
    format!("{} {}", role.as_str(), probe.name)
}
