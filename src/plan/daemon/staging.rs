//! The decisions around a download: whether it may begin, what its failure means, and what is
//! staged again after a live change.
//!
//! `daemon::staging` drives the host's tool.

use super::journal::{Journal, Revision, Staged};
use crate::api::disruption::Disruption;
use crate::api::names;
use crate::api::node::{Failure, FailureKind, Goal};
use crate::plan::disruption::Verdict;
use crate::plan::host::Status;

/// The file that the MCO's daemon keeps on each of its hosts.
pub const MCO_STATE: &str = "/etc/machine-config-daemon/currentconfig";

/// Why a goal was not staged.
#[derive(Clone, Debug, PartialEq)]
pub struct StagingError {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    /// The API server is out, or the host's tool is busy. That is no fault of the node or the
    /// image.
    Passing,
    Refused,
    /// The image lacks these packages, which are layered on the host.
    MissingPackages(Vec<String>),
    Pull,
}

/// What makes the current revision the one that boots next.
#[derive(Debug, PartialEq)]
pub enum Restaging {
    Nothing,
    Discard,
    Unlock,
    Stage,
}

impl StagingError {
    /// What the controller is told. `None` if the node only waits.
    pub fn failure(&self, goal: Goal) -> Option<Failure> {
        let kind = match self.cause {
            Cause::Passing => return None,
            Cause::Refused | Cause::MissingPackages(_) => FailureKind::Refused,
            Cause::Pull => FailureKind::Pull,
        };

        Some(Failure {
            goal,
            kind,
            message: self.message.clone(),
        })
    }
}

/// Why laminate does not take a host that an MCO has managed, unless its Node says that it may.
pub fn mco_refusal(
    node: &str,
    journal: &Journal,
    has_mco_state: bool,
    may_adopt: bool,
) -> Option<String> {
    let is_mcos = journal.original.is_none() && has_mco_state && !may_adopt;

    is_mcos.then(|| {
        format!(
            "{MCO_STATE} shows that an MCO has managed this host; if none does now, run `kubectl \
             annotate node {node} {}=true`",
            names::ADOPT
        )
    })
}

/// What applying the staged goal takes, given what the rules say of its files.
pub fn verdict(staged: &Staged, by_rules: Verdict) -> Verdict {
    if staged.revision.goal == Goal::Original {
        return Verdict::reboot("the node returns to its original image");
    }

    match &staged.needs_reboot {
        Some(reason) if by_rules.disruption != Disruption::Reboot => Verdict::reboot(reason),
        _ => by_rules,
    }
}

/// A revision that was applied live may never have had a deployment, and loses one in a crash or to
/// another staging.
pub fn restaging(status: &Status, current: Option<&Revision>) -> Restaging {
    // Packages that a person has layered since are dropped only for an image that has them.
    if status.layering.is_some() {
        return Restaging::Nothing;
    }

    let checksum = match current {
        None => return Restaging::Discard,
        Some(current) if current.goal == Goal::Original => return Restaging::Nothing,
        Some(current) => current.checksum.as_str(),
    };

    let is_booted = status.booted.checksum == checksum;
    match &status.staged {
        Some(staged) if staged.checksum == checksum => Restaging::Unlock,
        Some(_) if is_booted => Restaging::Discard,
        None if is_booted => Restaging::Nothing,
        _ => Restaging::Stage,
    }
}
