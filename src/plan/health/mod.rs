//! What is seen of a node after a change → whether it has passed, has failed, or needs more time.
//!
//! A Node's Ready condition lags its machine by half a minute or more. So where a change could have
//! broken the node, it passes only after a watch that is longer than that lag, in which its kubelet
//! was heard from. The daemon and the host's guard observe; the guard sees only the units.

#[cfg(test)]
pub mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::disruption::Step;
use super::kubelet;
use crate::api::span::Span;
use crate::config::paths;

/// A kubelet takes 30 s to notice that its runtime is down, and up to 10 s more to say so.
const LONG_WATCH: Duration = Duration::from_secs(45);
/// A service counts as active the moment it is started, even if it is about to choke on its
/// settings.
const SHORT_WATCH: Duration = Duration::from_secs(10);
/// A restarted kubelet says for a moment that it is not Ready.
const NOT_READY_LIMIT: Duration = Duration::from_secs(30);

const RESTART_LIMIT: u32 = 3;
/// Early in a boot, a sound service may exit a few times while it waits for the network.
const RESTART_LIMIT_AT_BOOT: u32 = 10;

const RUNTIMES: [&str; 4] = [
    "containerd.service",
    "cri-docker.service",
    "crio.service",
    "docker.service",
];

/// By name.
pub type Units = BTreeMap<String, UnitState>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnitState {
    /// `loaded`, `masked` or `not-found`, among others.
    pub load: String,
    /// `active`, `activating`, `inactive` or `failed`, among others.
    pub active: String,
    /// Another for each start of the unit.
    pub invocation: String,
    /// How often systemd has started it again after it ended.
    pub restarts: u32,
}

/// The mirror pods of a control-plane node that are Ready: by name, their containers' IDs.
pub type StaticPods = BTreeMap<String, Vec<String>>;

/// How the node was around the change. It is kept in the node's journal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Baseline {
    /// Whether this is the first node to take the revision.
    pub is_trial: bool,
    pub was_ready: bool,
    pub static_pods: StaticPods,
    /// Whether the change writes or removes a static pod's manifest.
    pub changes_manifests: bool,
    /// The steps of a live change that restarted or reloaded a unit.
    pub taken: Vec<Step>,
    /// Each watched unit's restarts, just after those steps.
    pub restarts: BTreeMap<String, u32>,
}

/// What a node must meet.
pub struct Check<'a> {
    pub baseline: &'a Baseline,
    pub healthy_units: &'a [String],
    /// Whether the node has booted since the change began.
    pub has_booted: bool,
    pub timeout: Span,
}

/// One look at a node.
#[derive(Clone, Default)]
pub struct Observation {
    pub units: Units,
    /// The kubelet's words, unless it has said in this boot that the Node is Ready.
    pub not_ready: Option<String>,
    /// Changes each time that the kubelet renews its Lease.
    pub heartbeat: Option<String>,
    /// Each mirror pod that exists, and its containers' IDs if it is Ready.
    pub static_pods: BTreeMap<String, Option<Vec<String>>>,
    /// On a clock that only goes forward.
    pub at: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Symptom {
    pub severity: Severity,
    pub message: String,
    /// The unit whose log may say why.
    pub unit: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// All is well so far, and the watch is not over.
    Watching,
    /// It may still come right.
    Unwell,
    /// Waiting will not cure it.
    Final,
}

/// What is remembered between looks. If it is lost, the watch starts again.
#[derive(Default)]
pub struct Watch {
    /// The first look of the present run of good ones.
    well_since: Option<Observation>,
    not_ready_since: Option<Duration>,
}

impl UnitState {
    pub fn exists(&self) -> bool {
        self.load != "not-found"
    }
}

impl Symptom {
    fn new(severity: Severity, message: String) -> Self {
        Self {
            severity,
            message,
            unit: None,
        }
    }
}

impl Baseline {
    /// From the mirror pods as [`Observation`] has them, and the paths that are about to change.
    pub fn of_static_pods(
        pods: BTreeMap<String, Option<Vec<String>>>,
        changing: &[String],
    ) -> Self {
        let is_manifest = |path: &String| paths::split(path).0.ends_with("manifests");
        let changes_manifests = !pods.is_empty() && changing.iter().any(is_manifest);

        // One that is broken already must not hold up its own fix.
        let ready = pods
            .into_iter()
            .filter_map(|(name, containers)| Some((name, containers?)));

        Self {
            changes_manifests,
            static_pods: ready.collect(),
            ..Self::default()
        }
    }
}

impl Check<'_> {
    /// After a quick reboot, Ready may still be the last boot's word.
    pub fn stale_report(&self, is_of_this_boot: bool) -> Option<String> {
        let is_stale = self.has_booted && !is_of_this_boot;

        is_stale.then(|| "the kubelet has not reported since the boot".to_owned())
    }

    /// The healthy units, and those that the change restarted or reloaded.
    pub fn units(&self) -> Vec<&str> {
        let mut units: Vec<&str> = self.healthy_units.iter().map(String::as_str).collect();
        units.extend(self.touched());

        units.sort_unstable();
        units.dedup();
        units
    }

    /// How long the node must stay well. A boot needs no watch, since all that follows it is new
    /// evidence.
    pub fn watch(&self) -> Duration {
        let baseline = self.baseline;
        let is_disturbed = !baseline.taken.is_empty() || baseline.changes_manifests;
        if self.has_booted || !is_disturbed {
            return Duration::ZERO;
        }

        let restarts_runtime = baseline.taken.iter().any(|step| {
            step.is_restart() && step.unit().is_some_and(|unit| RUNTIMES.contains(&unit))
        });
        let is_vital = |unit: &str| {
            self.is_healthy_unit(unit) || RUNTIMES.contains(&unit) || kubelet::UNITS.contains(&unit)
        };

        let wanted = if baseline.is_trial || restarts_runtime || !baseline.static_pods.is_empty() {
            LONG_WATCH
        } else if self.touched().any(is_vital) {
            SHORT_WATCH
        } else {
            Duration::ZERO
        };

        wanted.min(self.timeout.duration() / 2)
    }

    /// The worst that can be told from systemd alone.
    pub fn unit_symptom(&self, units: &Units) -> Option<Symptom> {
        let symptoms = self.units().into_iter().filter_map(|name| {
            let (severity, message) = self.judge_unit(name, units.get(name)?)?;
            Some(Symptom {
                severity,
                message,
                unit: Some(name.to_owned()),
            })
        });

        symptoms.max_by_key(|symptom| symptom.severity)
    }

    fn judge_unit(&self, name: &str, state: &UnitState) -> Option<(Severity, String)> {
        let is_required = self.is_healthy_unit(name);
        let restarts = self.restarts(name, state);
        let limit = if self.has_booted {
            RESTART_LIMIT_AT_BOOT
        } else {
            RESTART_LIMIT
        };

        // A masked unit may still run, and would never start again.
        if is_required && state.load == "masked" {
            return Some((
                Severity::Final,
                format!("{name} is masked, and healthyUnits needs it active"),
            ));
        }
        if state.active == "failed" {
            return Some((Severity::Final, format!("{name} has failed")));
        }

        // One that has come right after a slow start at boot is well.
        let has_recovered = self.has_booted && state.active == "active";
        if restarts >= limit && !has_recovered {
            return Some((Severity::Final, format!("{name} keeps exiting")));
        }

        let may_be_stopped = !is_required && state.active != "activating";
        if state.active == "active" || may_be_stopped {
            return None;
        }
        if !self.watch().is_zero() && state.active == "activating" {
            return Some((Severity::Unwell, self.unsteady()));
        }

        let how = if state.load == "loaded" {
            &state.active
        } else {
            &state.load
        };
        let why = if is_required {
            ", and healthyUnits needs it active"
        } else {
            ""
        };
        Some((Severity::Unwell, format!("{name} is {how}{why}")))
    }

    /// Since the change.
    fn restarts(&self, name: &str, state: &UnitState) -> u32 {
        if self.has_booted {
            return state.restarts;
        }

        match self.baseline.restarts.get(name) {
            Some(before) => state.restarts.saturating_sub(*before),
            None => 0,
        }
    }

    /// A mirror pod keeps its status over a quick reboot, so only other containers are evidence.
    fn static_pod_fault(&self, seen: &Observation) -> Option<Symptom> {
        let is_back = |name: &String, before: &Vec<String>| match seen.static_pods.get(name) {
            None => self.baseline.changes_manifests,
            Some(None) => false,
            Some(Some(now)) => !self.has_booted || now.iter().all(|id| !before.contains(id)),
        };

        let mut pods = self.baseline.static_pods.iter();
        let (name, _) = pods.find(|(name, before)| !is_back(name, before))?;

        let message = format!("the static pod {name} is not Ready");
        Some(Symptom::new(Severity::Unwell, message))
    }

    /// The same words whether a crashing unit is up or down, so that the Node is not written at
    /// each crash.
    fn unsteady(&self) -> String {
        let touched: Vec<&str> = self.touched().collect();
        let subject = if touched.is_empty() {
            "the node".to_owned()
        } else {
            touched.join(", ")
        };

        format!(
            "{subject} has not run steadily for {} s",
            self.watch().as_secs()
        )
    }

    fn touched(&self) -> impl Iterator<Item = &str> {
        self.baseline.taken.iter().filter_map(Step::unit)
    }

    fn is_healthy_unit(&self, name: &str) -> bool {
        self.healthy_units.iter().any(|unit| unit == name)
    }
}

impl Watch {
    /// `None` once the node has passed.
    pub fn judge(&mut self, check: &Check<'_>, seen: &Observation) -> Option<Symptom> {
        let symptoms = [
            check.static_pod_fault(seen),
            self.readiness_fault(check, seen),
            check.unit_symptom(&seen.units),
        ];
        let symptoms = symptoms.into_iter().flatten();
        if let Some(symptom) = symptoms.max_by_key(|symptom| symptom.severity) {
            self.well_since = None;
            return Some(symptom);
        }

        let watch = check.watch();
        if watch.is_zero() {
            return None;
        }

        if let Some(first) = &self.well_since
            && has_restarted(first, seen)
        {
            self.well_since = None;
        }
        let first = self.well_since.get_or_insert_with(|| seen.clone());

        if seen.at.saturating_sub(first.at) < watch {
            return Some(Symptom::new(Severity::Watching, check.unsteady()));
        }
        if seen.heartbeat == first.heartbeat {
            return Some(Symptom::new(
                Severity::Unwell,
                "the kubelet has not reached the API server since the change".to_owned(),
            ));
        }

        None
    }

    fn readiness_fault(&mut self, check: &Check<'_>, seen: &Observation) -> Option<Symptom> {
        let Some(words) = &seen.not_ready else {
            self.not_ready_since = None;
            return None;
        };

        let since = *self.not_ready_since.get_or_insert(seen.at);
        let is_the_changes_doing = check.baseline.was_ready && !check.has_booted;
        if is_the_changes_doing && seen.at.saturating_sub(since) >= NOT_READY_LIMIT {
            return Some(Symptom::new(
                Severity::Final,
                format!("the Node turned NotReady: {words}"),
            ));
        }

        Some(Symptom::new(
            Severity::Unwell,
            "the Node is not Ready".to_owned(),
        ))
    }
}

/// A unit that has ended for good, as a one-shot does, has not restarted.
fn has_restarted(first: &Observation, now: &Observation) -> bool {
    now.units.iter().any(|(name, state)| {
        let before = first.units.get(name).map(|state| &state.invocation);
        state.active == "active" && before != Some(&state.invocation)
    })
}
