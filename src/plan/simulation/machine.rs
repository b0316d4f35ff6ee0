//! One Node, its host and its daemon. Every choice is made by `plan::daemon`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;

use super::{is_bad, number};
use crate::api::disruption::Disruption;
use crate::api::names;
use crate::api::node::{Goal, Leave, NodeAnnotations, Prepared, VARIANT_VERSION};
use crate::plan::daemon::attempt::{self, AttemptStep, Boot, BootFacts};
use crate::plan::daemon::journal::{Attempt, Journal, Phase, Staged};
use crate::plan::daemon::report::{self, Findings};
use crate::plan::daemon::staging::{self, Cause, StagingError};
use crate::plan::daemon::tests::{deployment, staged, start, terms};
use crate::plan::daemon::turn::{self, CheckFacts, CheckOutcome, Start};
use crate::plan::daemon::{self, NodeFacts, NodeStep};
use crate::plan::health::{Severity, Symptom};
use crate::plan::host::{Deployment, Status};
use crate::plan::rollout::node::{CordonOwner, Health, NodeView};
use crate::plan::rollout::patch::{Changes, NodePatch};

const MOST_STEPS_IN_A_PASS: usize = 20;

#[derive(Default)]
pub struct Machine {
    // The Node.
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub is_unschedulable: bool,
    pub taints: Vec<Taint>,
    /// What its kubelet reports while the machine is up.
    pub health: Health,
    /// How often the controller has written to it.
    pub patches: usize,
    last_read: RefCell<Reading>,

    // The host.
    pub is_off: bool,
    /// Whether its daemon does not run, while its kubelet does.
    pub is_daemon_down: bool,
    /// Whether its daemon is from before variants.
    pub is_old: bool,
    pub cannot_pull: bool,
    pub fails_checks: bool,
    /// Whether something on the host makes even a live change take a reboot.
    pub needs_reboot: bool,
    pub has_pods: bool,
    pub boots: u32,
    pub journal: Journal,
    booted: Deployment,
    /// What a reboot that is under way will start.
    booting: Option<Deployment>,

    // What the daemon loses when it restarts.
    findings: Findings,
    settings: String,
    is_restaged: bool,
}

/// A Node's annotations, and the view that they and its labels make. Parsing those anew for each look
/// would be a third of a simulation's time.
#[derive(Default)]
struct Reading {
    annotations: BTreeMap<String, String>,
    view: Option<NodeView>,
}

/// Whether the pass goes on after a step.
#[derive(PartialEq)]
enum Flow {
    Continue,
    Pause,
}

impl Machine {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            journal: Journal::empty(),
            booted: deployment(&Goal::Original),
            ..Self::default()
        }
    }

    pub fn view(&self) -> NodeView {
        let is_silent = self.is_off || self.booting.is_some();

        NodeView {
            name: self.name.clone(),
            health: if is_silent {
                Health::Silent
            } else {
                self.health
            },
            is_unschedulable: self.is_unschedulable,
            is_unconfigured: self
                .taints
                .iter()
                .any(|taint| taint.key == names::UNCONFIGURED_TAINTS[0]),
            taints: self.taints.clone(),
            ..self.read_metadata()
        }
    }

    fn read_metadata(&self) -> NodeView {
        let mut last = self.last_read.borrow_mut();

        let has_labels = |view: &NodeView| view.labels == self.labels;
        if last.annotations != self.annotations || !last.view.as_ref().is_some_and(has_labels) {
            last.annotations.clone_from(&self.annotations);
            last.view = None;
        }

        let read = || NodeView::new(self.labels.clone(), &self.annotations);
        last.view.get_or_insert_with(read).clone()
    }

    pub fn cordon(&self) -> Option<CordonOwner> {
        let owner = self.annotations.get(names::CORDONED)?;

        Some(CordonOwner::parse(owner))
    }

    /// The image that it has passed its check on.
    pub fn runs(&self) -> Option<u64> {
        number(self.journal.current_goal()?)
    }

    pub fn label(&mut self, name: &str, value: &str) {
        self.labels.insert(name.to_owned(), value.to_owned());
    }

    pub fn hold(&mut self) {
        self.annotations
            .insert(names::HOLD.to_owned(), "new disk".to_owned());
    }

    pub fn taint(&mut self, key: &str) {
        self.taints.push(Taint {
            key: key.to_owned(),
            ..Taint::default()
        });
    }

    pub fn patch(&mut self, patch: NodePatch) {
        self.patches += 1;
        merge(&mut self.annotations, patch.annotations);
        merge(&mut self.labels, patch.labels);

        self.is_unschedulable = patch.unschedulable.unwrap_or(self.is_unschedulable);
        if let Some(taints) = patch.taints {
            self.taints = taints;
        }
    }

    pub fn restart_daemon(&mut self) {
        self.findings = Findings::default();
        self.settings.clear();
        self.is_restaged = false;
    }

    /// ostree forgets what was staged, so the same deployment boots again.
    pub fn cut_power(&mut self) {
        self.booting = Some(self.booted.clone());
    }

    /// One pass of the daemon, or the end of a reboot.
    pub fn pass(&mut self, now: Timestamp) {
        if self.is_off {
            return;
        }
        if let Some(deployment) = self.booting.take() {
            self.booted = deployment;
            self.boots += 1;
            return self.restart_daemon();
        }

        self.has_pods |= !self.is_unschedulable;
        if self.is_daemon_down {
            return;
        }

        let mut has_reported = false;
        for _ in 0..MOST_STEPS_IN_A_PASS {
            if self.step(&mut has_reported, now) == Flow::Pause {
                return self.report();
            }
        }
        panic!("the daemon of {} spins: {:#?}", self.name, self.journal);
    }

    fn step(&mut self, has_reported: &mut bool, now: Timestamp) -> Flow {
        let annotations = self.read_metadata().annotations;
        let order = annotations.order.clone().unwrap_or_default();
        let journal = self.journal.clone();

        self.findings.released &= order.leave == Some(Leave::Release);
        let step = daemon::next(&NodeFacts {
            annotations: &annotations,
            journal: &journal,
            boot_id: &self.boot_id(),
            has_settings: self.settings == order.settings,
            is_restage_due: !self.is_restaged,
            has_released: self.findings.released,
            has_reported: *has_reported,
            download_wait: &|_| None,
        });
        *has_reported = step == NodeStep::Report;
        self.findings.prepared = None;

        match step {
            NodeStep::Report => self.report(),
            NodeStep::TakeOrder => self.journal.take_order(&order, now),
            NodeStep::LoadSettings => self.settings = order.settings,
            NodeStep::Restage => self.is_restaged = true,
            NodeStep::Release => self.release(),
            NodeStep::Download(goal) => return self.download(goal),
            NodeStep::Offer(staged) => return self.offer(&annotations, staged, now),
            NodeStep::FollowAttempt => return self.follow_attempt(&annotations, now),
            NodeStep::Idle
            | NodeStep::AwaitUpgrade
            | NodeStep::AwaitRetry(_)
            | NodeStep::WatchFiles => return Flow::Pause,
        }
        Flow::Continue
    }

    fn download(&mut self, goal: Goal) -> Flow {
        if self.cannot_pull {
            let error = StagingError {
                cause: Cause::Pull,
                message: "the registry does not answer".to_owned(),
            };
            self.findings.obstacle = error.failure(goal);
            return Flow::Pause;
        }

        self.findings.obstacle = None;
        self.journal.staged = Some(staged(&goal, &self.boot_id()));
        Flow::Continue
    }

    fn offer(&mut self, annotations: &NodeAnnotations, staged: &Staged, now: Timestamp) -> Flow {
        let goal = &staged.revision.goal;
        let is_live = self.runs().map(|image| image / 10) == number(goal).map(|image| image / 10);

        let mut terms = terms(if is_live && !self.needs_reboot {
            Disruption::Live
        } else {
            Disruption::Reboot
        });
        terms.verdict = staging::verdict(staged, terms.verdict);
        let disruption = terms.verdict.disruption;

        self.findings.prepared = Some(Prepared {
            goal: goal.clone(),
            disruption,
            reason: String::new(),
            settings: self.settings.clone(),
        });
        if !turn::may_begin(annotations, goal, disruption) {
            return Flow::Pause;
        }

        let is_drained = self.is_unschedulable && !self.has_pods;
        assert!(
            is_drained || !disruption.needs_drain(),
            "{} reboots under its pods",
            self.name
        );

        let start = Start {
            booted: self.booted.clone(),
            now,
            ..start(&self.boot_id())
        };
        self.journal.begin(turn::attempt(staged, terms, start));
        Flow::Continue
    }

    /// The pass pauses after each phase, so that a fault can strike between any two.
    fn follow_attempt(&mut self, annotations: &NodeAnnotations, now: Timestamp) -> Flow {
        let attempt = self.journal.attempt.clone().unwrap();
        let boot_id = self.boot_id();

        match attempt::next(&attempt, &boot_id) {
            AttemptStep::ApplyLive(_) => self.journal.enter(Phase::Checking, &boot_id),
            AttemptStep::PrepareReboot => self.journal.enter(Phase::Rebooting, &boot_id),
            AttemptStep::Enter(phase) => self.journal.enter(phase, &boot_id),
            AttemptStep::InspectBoot => self.journal.enter(self.inspect_boot(&attempt), &boot_id),
            AttemptStep::Reboot if attempt.phase == Phase::Rebooting => {
                self.booting = Some(deployment(&attempt.to.goal));
            }
            AttemptStep::Reboot => self.booting = Some(attempt.from.clone()),
            AttemptStep::Undo { failure, .. } if self.booted != attempt.from => {
                self.journal
                    .enter(Phase::Returning(failure.cloned()), &boot_id);
            }
            AttemptStep::Undo { failure, .. } | AttemptStep::FinishReturn(failure) => {
                self.journal.give_up(failure.cloned(), now);
                return Flow::Continue;
            }
            AttemptStep::Check => return self.check(&attempt, annotations, now),
        }
        Flow::Pause
    }

    fn inspect_boot(&self, attempt: &Attempt) -> Phase {
        let facts = BootFacts {
            status: &Status {
                booted: self.booted.clone(),
                ..Status::default()
            },
            command_line: &[],
            finalisation_failure: &|| None,
        };

        match attempt::after_boot(&self.journal, attempt, &facts) {
            Boot::Arrived => Phase::Checking,
            Boot::Astray(phase) => phase,
        }
    }

    fn check(&mut self, attempt: &Attempt, annotations: &NodeAnnotations, now: Timestamp) -> Flow {
        let fails = self.fails_checks || number(&attempt.to.goal).is_some_and(is_bad);
        let symptom = Symptom {
            severity: Severity::Final,
            message: "kubelet.service has failed".to_owned(),
            unit: None,
        };
        let facts = CheckFacts {
            attempt,
            annotations,
            connected_for: Duration::ZERO,
            now,
        };

        match turn::check(&facts, fails.then_some(symptom)) {
            CheckOutcome::Passed => self.journal.confirm(),
            CheckOutcome::Failed(symptom) => self.journal.fail_check(&symptom.message, None),
            CheckOutcome::Waiting(_) => return Flow::Pause,
        }
        Flow::Continue
    }

    fn release(&mut self) {
        self.journal.staged = None;
        self.journal.is_released = true;
        self.findings.released = true;
    }

    fn report(&mut self) {
        self.findings.variant_version = (!self.is_old).then_some(VARIANT_VERSION);
        let changes = report::changes(&self.annotations, &self.journal, &self.findings);

        merge(&mut self.annotations, changes);
    }

    fn boot_id(&self) -> String {
        self.boots.to_string()
    }
}

fn merge(map: &mut BTreeMap<String, String>, changes: Changes) {
    for (name, value) in changes {
        match value {
            Some(value) => map.insert(name.to_owned(), value),
            None => map.remove(name),
        };
    }
}
