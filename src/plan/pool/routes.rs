//! Joins a pool's facts to `plan::content::route`: the revisions that its nodes may be sent to.

use std::collections::BTreeMap;

use super::facts::PoolFacts;
use super::step::PoolStep;
use super::{Decision, first};
use crate::api::node::Goal;
use crate::api::revision::PoolRevision;
use crate::plan::content::route::{Stop, Stops};

/// `None` if the target's per-node content could not be read. No node may move then, since each
/// would lose its own.
pub fn stops<'a>(facts: &'a PoolFacts, target: &PoolRevision) -> Decision<Option<Stops<'a>>> {
    let Some(target) = stop(facts, target)? else {
        return Ok(None);
    };

    let last_good = match facts.history().last_tried() {
        Some(good) => stop(facts, good)?,
        None => None,
    };

    let mut ways_back = BTreeMap::new();
    for revision in facts.history().ways_back(&facts.nodes) {
        ways_back.extend(stop(facts, revision)?.map(|stop| (revision.number(), stop)));
    }

    Ok(Some(Stops {
        target,
        last_good,
        ways_back,
        newcomers: &facts.content.newcomers,
    }))
}

fn stop<'a>(facts: &'a PoolFacts, revision: &PoolRevision) -> Decision<Option<Stop<'a>>> {
    let mut stop = Stop {
        goal: Goal::Image(revision.image().clone()),
        revision: Some(revision.number()),
        shares: None,
    };
    let Some(id) = revision.content_id() else {
        return Ok(Some(stop));
    };

    if let Some(shares) = facts.content.shares.get(id) {
        stop.shares = Some(shares);
        return Ok(Some(stop));
    }

    let is_target = facts.history().target().map(PoolRevision::number) == stop.revision;
    if is_target || !facts.content.unreadable.contains(id) {
        first(facts, Some(PoolStep::LoadContent(revision.number())))?;
    }
    Ok(None)
}
