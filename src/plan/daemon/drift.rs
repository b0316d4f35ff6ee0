//! Managed files that have changed on the node → whether to put them back, or only to say so.
//!
//! `daemon::drift` notices the changes, and `daemon::idle` repairs them.

use std::time::Duration;

use super::journal::Journal;
use crate::api::layered_pool::Drift;

/// Keeps a fight with a process that rewrites a file from spinning.
const REPAIR_PAUSE: Duration = Duration::from_secs(5);

pub struct DriftFacts<'a> {
    pub journal: &'a Journal,
    pub setting: Drift,
    /// The managed paths that differ.
    pub differing: Vec<String>,
    /// How the running system differs beyond its files, if it does.
    pub mismatch: Option<&'a str>,
    /// The Node's repair annotation.
    pub requested: Option<&'a str>,
    /// Whether the MCO's force file is there.
    pub is_forced: bool,
    pub since_last_repair: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum DriftStep {
    Repair {
        /// Such a repair also forgets failures, and has a wrong image or command line brought back.
        is_asked: bool,
    },
    Report {
        drifted: Vec<String>,
        /// When the next repair is due.
        again_in: Option<Duration>,
    },
}

pub fn next(facts: DriftFacts<'_>) -> DriftStep {
    let is_new_request =
        facts.requested.is_some() && facts.requested != facts.journal.repaired.as_deref();
    if facts.is_forced || is_new_request {
        return DriftStep::Repair { is_asked: true };
    }

    let mut again_in = None;
    if facts.setting == Drift::Repair && !facts.differing.is_empty() {
        again_in = facts
            .since_last_repair
            .and_then(|since| REPAIR_PAUSE.checked_sub(since));
        if again_in.is_none() {
            return DriftStep::Repair { is_asked: false };
        }
    }

    let mut drifted = facts.differing;
    if facts.journal.current_goal().is_some() {
        drifted.extend(facts.mismatch.map(str::to_owned));
    }

    DriftStep::Report { drifted, again_in }
}
