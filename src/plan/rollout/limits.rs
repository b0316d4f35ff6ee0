//! What holds for the whole pool in one pass, and whether the revision has failed.
//!
//! `turns` then shares these limits out among the nodes.

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::canary::Canary;
use super::facts::{RolloutFacts, Target};
use super::progress::{self, Member, NodeProgress};
use super::windows::{self, Opening};
use crate::api::node::{FailureKind, Goal};
use crate::api::rollout::RolloutSpec;
use crate::api::wait::Wait;
use crate::api::{describe, some_of};
use crate::config::paths;
use crate::plan::probe;

pub struct Limits {
    /// Stops every node that is headed for the target.
    pub barred: Option<Wait>,
    /// Stops every node.
    pub stop: Option<Wait>,
    /// Stops all but nodes that are joining.
    pub closed: Option<Wait>,
    pub max_unavailable: usize,
    pub max_live: usize,
    pub max_staging: usize,
    /// Until the canary has soaked: how many more nodes may go, and what the rest wait for.
    pub canary: Option<(usize, Wait)>,
    /// Whether any node has passed its check on the target.
    pub is_proven: bool,
    pub failure: Option<String>,
    /// When a window opens or closes.
    pub wake_at: Option<Timestamp>,
}

/// Refuses settings that a rollout would have to guess at.
pub fn check(
    spec: &RolloutSpec,
    max_unavailable: Option<&IntOrString>,
    now: Timestamp,
) -> Result<()> {
    windows::opening(&spec.windows, now)?;

    probe::settings::check(spec)?;

    check_share("spec.rollout.maxStaging", &spec.max_staging)?;
    check_share("spec.rollout.maxLive", &spec.max_live)?;

    for unit in &spec.healthy_units {
        paths::check_unit_name(unit).context("spec.rollout.healthyUnits")?;
    }

    match max_unavailable {
        Some(value) => check_share("the MachineConfigPool's spec.maxUnavailable", value),
        None => Ok(()),
    }
}

impl Limits {
    pub fn new(
        facts: &RolloutFacts<'_>,
        target: &Target,
        members: &[Member<'_>],
        canary: &Canary,
    ) -> Self {
        let is_proven = target.is_proven || members.iter().any(Member::is_proof);
        let is_on_trial = !is_proven || canary.wait.is_some();

        let mut failure = None;
        if target.can_fail {
            let threshold = if is_on_trial {
                1
            } else {
                facts.spec.failure_threshold.max(1)
            };
            failure = failed_checks(members, threshold as usize).or(canary.failure.clone());
        }

        let opening = windows::opening(&facts.spec.windows, facts.now).ok();
        let opening = opening.filter(|_| !target.is_hurried);
        let opening = opening.unwrap_or(Opening::Always);
        let (closed, wake_at) = match opening {
            Opening::Always => (None, None),
            Opening::Until(closes) => (None, Some(closes)),
            Opening::ClosedUntil(opens) => (Some(Wait::Window { opens }), Some(opens)),
        };

        let of_pool = |value: &IntOrString| share(value, members.len()).unwrap_or(1);

        Self {
            barred: barred(target, failure.is_some()),
            stop: stop(facts, target, members),
            closed,
            max_unavailable: facts.max_unavailable.map_or(1, of_pool),
            max_live: if is_proven {
                of_pool(&facts.spec.max_live)
            } else {
                1
            },
            max_staging: of_pool(&facts.spec.max_staging),
            canary: canary.places_left.zip(canary.wait.clone()),
            is_proven,
            failure,
            wake_at,
        }
    }
}

/// The nodes that failed their check, if there are enough to condemn the revision.
fn failed_checks(members: &[Member<'_>], threshold: usize) -> Option<String> {
    let failed = members
        .iter()
        .filter(|member| member.route.can_condemn)
        .filter_map(|member| Some(format!("{}: {}", member.node.name, member.failed_check()?)));
    let failed: Vec<String> = failed.collect();

    (failed.len() >= threshold).then(|| some_of(&failed, 2))
}

fn barred(target: &Target, has_failed: bool) -> Option<Wait> {
    let failed = has_failed.then_some(Wait::RevisionFailed);

    target.barred.clone().or(failed).or(target.after.clone())
}

fn stop(facts: &RolloutFacts<'_>, target: &Target, members: &[Member<'_>]) -> Option<Wait> {
    if let Err(error) = check(facts.spec, facts.max_unavailable, facts.now) {
        return Some(Wait::InvalidSettings(describe(&error)));
    }
    if facts.is_paused {
        return Some(Wait::Paused);
    }
    if target.goal != Goal::Original {
        return None;
    }

    // No node is drained for a restore until it is known that every node can be restored.
    let lacking = members.iter().find(|member| match member.progress {
        NodeProgress::Unasked | NodeProgress::Staging => !progress::is_absent(member.node, facts),
        NodeProgress::Failed(failure) => {
            matches!(failure.kind, FailureKind::Pull | FailureKind::Refused)
        }
        _ => false,
    })?;

    Some(Wait::OriginalImage {
        node: lacking.node.name.clone(),
    })
}

fn check_share(field: &str, value: &IntOrString) -> Result<()> {
    if share(value, 1).is_none() {
        bail!(
            "{field} is {}; write a number such as 2, or a percentage such as 10%",
            serde_json::json!(value)
        );
    }

    Ok(())
}

/// A number, or a percentage of `total`. Never less than one, or nothing would ever move.
fn share(value: &IntOrString, total: usize) -> Option<usize> {
    let count = match value {
        IntOrString::Int(count) => usize::try_from(*count).ok()?,
        IntOrString::String(text) => match text.strip_suffix('%') {
            Some(percent) => total * usize::from(percent.parse::<u16>().ok()?) / 100,
            None => text.parse().ok()?,
        },
    };

    Some(count.max(1))
}
