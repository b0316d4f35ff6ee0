//! The daemon's decisions, one case at a time. `plan::simulation` runs them in sequence.
//!
//! This file has the values that the cases share.

mod attempt;
mod drift;
mod guard;
mod journal;
mod report;
mod staging;
mod step;
mod turn;

use jiff::Timestamp;

use super::journal::{Attempt, Journal, Original, Phase, Revision, Staged};
use super::turn::{HealthyUnits, Start, Terms};
use crate::api::disruption::Disruption;
use crate::api::node::{Goal, NodeAnnotations, Order};
use crate::api::reference::ImageRef;
use crate::api::span::Span;
use crate::plan::disruption::Verdict;
use crate::plan::health::Baseline;
use crate::plan::host::{Deployment, Files};
use crate::plan::simulation::goal;

const BOOT: &str = "this boot";

pub fn deployment(goal: &Goal) -> Deployment {
    Deployment {
        checksum: goal.to_string(),
        ..Deployment::default()
    }
}

pub fn staged(goal: &Goal, boot_id: &str) -> Staged {
    let revision = Revision {
        goal: goal.clone(),
        checksum: goal.to_string(),
        record: None,
        kernel_arguments: Vec::new(),
        files: Files::new(),
        released: Files::new(),
        displaced: Files::new(),
        restored: Files::new(),
        built: Files::new(),
        warnings: Vec::new(),
        is_void: false,
    };

    Staged {
        revision,
        deployment: Some(deployment(goal)),
        boot_id: boot_id.to_owned(),
        needs_reboot: None,
    }
}

pub fn terms(disruption: Disruption) -> Terms {
    Terms {
        verdict: Verdict {
            disruption,
            ..Verdict::nothing()
        },
        units: HealthyUnits::default(),
        boot_check: None,
        timeout: Span::seconds(900),
        baseline: Baseline::default(),
    }
}

pub fn start(boot_id: &str) -> Start {
    Start {
        booted: deployment(&goal(1)),
        command_line: Vec::new(),
        boot_id: boot_id.to_owned(),
        files: Files::new(),
        now: second(0),
    }
}

fn original() -> Original {
    Original {
        source: None,
        command_line: Vec::new(),
        files: Files::new(),
        updaters: Vec::new(),
        origin: None,
        layered_commit: None,
        joined: None,
    }
}

fn second(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// From image 1 to image 2, begun at second 0.
fn attempt_in(phase: Phase, disruption: Disruption) -> Attempt {
    Attempt {
        phase,
        ..super::turn::attempt(&staged(&goal(2), BOOT), terms(disruption), start(BOOT))
    }
}

fn on_image_1(attempt: Option<Attempt>) -> Journal {
    Journal {
        current: Some(staged(&goal(1), BOOT).revision),
        attempt,
        ..Journal::empty()
    }
}

fn failed_on_image_2(doubtful_after: Option<Timestamp>) -> Journal {
    let mut journal = on_image_1(Some(attempt_in(Phase::Checking, Disruption::Live)));
    journal.fail_check("not Ready", doubtful_after);

    let Phase::Undoing(failure) = journal.attempt.clone().unwrap().phase else {
        panic!("a failed check is not undone");
    };
    journal.give_up(failure, second(0));
    journal
}

fn told(stage: u64, desired: u64, drained: bool) -> NodeAnnotations {
    NodeAnnotations {
        order: Some(Order {
            drained,
            ..Order::default()
        }),
        stage_image: Some(ImageRef::numbered(stage)),
        desired_image: Some(ImageRef::numbered(desired)),
        ..NodeAnnotations::default()
    }
}
