//! What a node's own content adds to a rollout: limits on content that no node has passed with, and
//! what the node's order keeps of its variants.

use std::sync::Arc;

use super::facts::{RolloutFacts, Target};
use super::node::Health;
use super::progress::{Course, Member, NodeProgress};
use crate::api::node::{FailureKind, Goal, OwnContent};
use crate::api::reference::ImageRef;
use crate::api::wait::Wait;
use crate::api::{clip, some_of};
use crate::config::secrets::Secrets;
use crate::plan::content::route::{Leg, Readiness};

const LISTED_WARNINGS: usize = 3;
const WARNING_LIMIT: usize = 400;

/// A template can be wrong for every node, while the pool's image has passed on the others.
pub struct Untried<'a> {
    /// Whether some node has passed with the content that this revision changes.
    is_proven: bool,
    /// Until then: the node that is trying it.
    trying: Option<&'a str>,
    /// Set once too many nodes have failed with content of their own.
    stop: Option<Wait>,
}

/// The part of a node's order that is about its own content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnPlan {
    /// Without the secrets.
    pub kept: OwnContent,
    /// The variant that the node is on its way to, and so needs the secrets of.
    pub needs_secrets_of: Option<ImageRef>,
    /// Those secrets, if they are at hand.
    pub secrets: Option<Arc<Secrets>>,
}

impl<'a> Untried<'a> {
    pub fn new(facts: &RolloutFacts<'_>, target: &Target, members: &[Member<'a>]) -> Self {
        let mut edited = members
            .iter()
            .filter(|member| member.route.is_edited)
            .peekable();
        let is_proven = target.is_return || edited.peek().is_none() || edited.any(Member::is_done);

        let untried = members.iter().filter(|member| member.route.is_untried);
        let trying = untried.clone().find(|member| member.is_in_turn());

        let failed = untried.filter(|member| member.failed_check().is_some() && !member.is_held());
        let failed: Vec<&str> = failed.map(|member| member.node.name.as_str()).collect();
        let has_failed_often = failed.len() >= facts.spec.failure_threshold.max(1) as usize;

        Self {
            is_proven,
            trying: trying.map(|member| member.node.name.as_str()),
            stop: has_failed_often.then(|| Wait::OwnContentFailed {
                nodes: some_of(&failed, 3),
            }),
        }
    }

    /// Whether the node has content that no node has passed with.
    pub fn is_on_trial(&self, member: &Member<'_>) -> bool {
        member.route.is_untried && !self.is_proven
    }

    pub fn check(&self, member: &Member<'_>) -> Result<(), Wait> {
        if !member.route.is_untried {
            return Ok(());
        }

        match (&self.stop, self.trying) {
            (Some(stop), _) => Err(stop.clone()),
            (None, Some(node)) if !self.is_proven => Err(Wait::OwnContentTrial {
                node: node.to_owned(),
            }),
            (None, _) => Ok(()),
        }
    }

    pub fn take(&mut self, member: &Member<'a>) {
        if member.route.is_untried {
            self.trying.get_or_insert(&member.node.name);
        }
    }
}

/// Whether the node's variant must be made, or pushed again, before the node can get on.
pub fn needs_making(member: &Member<'_>, is_starting: bool) -> bool {
    if !matches!(member.leg.readiness, Readiness::Known | Readiness::Unmade) {
        return false;
    }

    let is_asked = member.node.annotations.goal_to_stage().as_ref() == Some(member.goal);
    let is_downloading =
        member.progress == NodeProgress::Staging || member.failure(FailureKind::Pull).is_some();

    match member.progress {
        NodeProgress::Unasked => is_starting,
        NodeProgress::Applying => !is_asked || !member.leg.is_known(),
        _ => is_downloading && member.node.health != Health::Silent,
    }
}

/// `has_passed` tells whether the node has passed every check on where it was headed.
pub fn plan(member: &Member<'_>, has_passed: bool) -> Option<Box<OwnPlan>> {
    let annotations = &member.node.annotations;
    let old = annotations
        .order
        .as_ref()
        .and_then(|order| order.own.as_deref());
    let is_impossible = matches!(member.progress, NodeProgress::Impossible(_));
    let has_key = member.leg.key.is_some() || member.route.forward.key.is_some();
    if old.is_none() && !has_key && !is_impossible {
        return None;
    }

    let mut kept = OwnContent {
        passed: old.and_then(|old| old.passed.clone()),
        left_on: left_on(member, old),
        warnings: warnings(member.leg, old),
        ..OwnContent::default()
    };
    if has_passed {
        kept.passed = member.leg.share.map(str::to_owned);
    } else {
        // What it runs stays known, so that undoing an edit needs nothing made.
        let runs = annotations.current_image.as_ref();
        let known = old.iter().flat_map(|old| &old.variants);
        let running = known.filter(|(_, variant)| Some(*variant) == runs).take(1);
        kept.variants
            .extend(running.map(|(key, variant)| (key.clone(), variant.clone())));
    }

    kept.variants.extend(known_variant(member.leg));
    if member.course != Course::Forward {
        kept.variants.extend(known_variant(&member.route.forward));
    }

    let has_arrived = matches!(member.progress, NodeProgress::Checking | NodeProgress::Done);
    let on_its_way = known_variant(member.leg).filter(|_| !has_arrived);

    Some(Box::new(OwnPlan {
        kept,
        needs_secrets_of: on_its_way.map(|(_, variant)| variant),
        secrets: member.leg.made.map(|made| Arc::clone(&made.secrets)),
    }))
}

/// The pool may go on without the node, and its last good revision with it.
fn left_on(member: &Member<'_>, old: Option<&OwnContent>) -> Option<u64> {
    if member.is_done() {
        return None;
    }

    let is_left = member.is_held()
        || member.failed_check().is_some()
        || matches!(member.progress, NodeProgress::Impossible(_));
    let back = member.route.back.as_ref().filter(|_| is_left);

    old.and_then(|old| old.left_on).or_else(|| back?.revision)
}

/// They are found as a variant is made, and stand for as long as the node is headed there.
fn warnings(leg: &Leg<'_>, old: Option<&OwnContent>) -> Vec<String> {
    match (leg.made, old) {
        (Some(made), _) => {
            let listed = made.warnings.iter().take(LISTED_WARNINGS);
            listed.map(|warning| clip(warning, WARNING_LIMIT)).collect()
        }
        (None, Some(old)) if leg.key.is_some() => old.warnings.clone(),
        (None, _) => Vec::new(),
    }
}

fn known_variant(leg: &Leg<'_>) -> Option<(String, ImageRef)> {
    match leg.goal.as_ref() {
        Goal::Image(variant) if leg.is_known() => Some((leg.key.clone()?, variant.clone())),
        _ => None,
    }
}
