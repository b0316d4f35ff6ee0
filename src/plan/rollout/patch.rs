//! A node's plan → the write that brings its Node there, and the events that tell of it.
//!
//! A Node that is as planned gets no write. `controller::rollout::nodes` sends the others.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;

use super::hints;
use super::node::{CordonOwner, NodeView, Wanted};
use super::node_plan::NodePlan;
use crate::api::event::Event;
use crate::api::names;
use crate::api::node::{Goal, Grant, Leave, Order, OwnContent, OwnSecrets, Report};
use crate::api::reference::ImageRef;
use crate::config::secrets::Secrets;
use crate::plan::history::History;

/// By name. `None` removes one.
pub type Changes = BTreeMap<&'static str, Option<String>>;

/// Makes a grant of the named ConfigMap for the daemon that sent the report.
pub type Granter<'a> = &'a (dyn Fn(&str, &Report) -> Option<Grant> + Sync);

/// Encrypts the secrets of the variant with this digest, for the daemon that sent the report.
pub type Sealer<'a> = &'a (dyn Fn(&Secrets, &str, &Report) -> Option<OwnSecrets> + Sync);

#[derive(Debug, Default, PartialEq)]
pub struct NodePatch {
    pub annotations: Changes,
    pub labels: Changes,
    pub unschedulable: Option<bool>,
    /// All of them, since the list is written whole.
    pub taints: Option<Vec<Taint>>,
    /// A turn, a cordon or a permission is given only to the Node as it was seen: an administrator
    /// may have cordoned or held it since.
    pub needs_same_version: bool,
}

/// What goes into every order of a pool.
#[derive(Clone, Copy)]
pub struct Orders<'a> {
    /// `None` keeps each node's own, and leaves alone a node that has none.
    pub template: Option<&'a Order>,
    /// Says which secrets the nodes that stage a revision are granted.
    pub history: Option<&'a History>,
    pub grant: Granter<'a>,
    pub seal: Sealer<'a>,
}

pub fn of(node: &NodeView, plan: &NodePlan, orders: Orders<'_>) -> Option<NodePatch> {
    let mut patch = match &plan.wanted {
        Some(wanted) => mark(node, plan, wanted, orders)?,
        None => unmark(node),
    };

    let cordon = plan.cordon();
    if cordon != node.cordon {
        patch.annotations.insert(
            names::CORDONED,
            cordon.map(|owner| owner.as_str().to_owned()),
        );
        patch.needs_same_version = true;
    }

    let has_their_cordon = node.is_unschedulable && node.cordon != Some(CordonOwner::Ours);
    let is_unschedulable = cordon.is_some() || has_their_cordon;
    if is_unschedulable != node.is_unschedulable {
        patch.unschedulable = Some(is_unschedulable);
    }

    hints::protect_during_turn(node, plan, &mut patch);
    patch.taints = hints::taints(node, plan);
    patch.needs_same_version |= patch.taints.is_some();

    patch
        .labels
        .retain(|name, value| node.labels.get(*name) != value.as_ref());

    is_worth_writing(&patch, plan).then_some(patch)
}

fn is_worth_writing(patch: &NodePatch, plan: &NodePlan) -> bool {
    let can_wait = |label: &&str| plan.is_passing && *label == names::STATE_LABEL;

    !patch.annotations.is_empty()
        || !patch.labels.keys().all(can_wait)
        || patch.unschedulable.is_some()
        || patch.taints.is_some()
}

/// A live change gets no event of its own for each node, which in a large pool would double the
/// writes.
pub fn events(node: &NodeView, plan: &NodePlan) -> Vec<Event> {
    let mut events = Vec::new();

    let shown = node.labels.get(names::STATE_LABEL).map(String::as_str);
    if plan.state.is_failed() && shown != Some(plan.state.as_str()) {
        events.push(Event::warning("UpdateFailed", &plan.message));
    }

    let is_drained = plan.wanted.as_ref().is_some_and(|wanted| wanted.is_drained);
    events.extend(match (node.cordon, plan.cordon()) {
        (None, Some(_)) => Some(Event::normal(
            "Draining",
            "the image is staged, and the node's turn has come",
        )),
        (Some(_), Some(_)) if is_drained && !node.written().is_drained => Some(Event::normal(
            "Drained",
            "the node is drained, and may apply the image",
        )),
        (Some(_), None) if plan.is_done => {
            Some(Event::normal("Updated", "the node has passed its check"))
        }
        (Some(_), None) => Some(Event::normal("TurnEnded", &plan.message)),
        _ => None,
    });

    events
}

fn mark(
    node: &NodeView,
    plan: &NodePlan,
    wanted: &Wanted,
    orders: Orders<'_>,
) -> Option<NodePatch> {
    let old = &node.annotations;
    let template = orders.template.or(old.order.as_ref())?;
    let order = Order {
        drained: wanted.is_drained,
        trial: wanted.is_trial,
        withdrawn: wanted.withdrawn.clone(),
        since: wanted.since,
        leave: leave(wanted),
        secrets: grant(node, plan, orders),
        own: own_content(node, plan, orders),
        ..template.clone()
    };

    let mut annotations = Changes::new();
    if old.order.as_ref() != Some(&order) {
        annotations.insert(names::ORDER, serde_json::to_string(&order).ok());
    }

    let stage = image(&wanted.stage);
    if stage != old.stage_image.as_ref() {
        annotations.insert(names::STAGE_IMAGE, stage.map(ImageRef::to_string));
    }

    let desired = image(&wanted.desired);
    if desired != old.desired_image.as_ref() && !wanted.release {
        annotations.insert(names::DESIRED_IMAGE, desired.map(ImageRef::to_string));
    }

    let turns = plan.turns.as_ref().filter(|turns| **turns != node.turns);
    if let Some(turns) = turns {
        annotations.insert(names::TURN, turns.to_annotation());
    }
    let opens_turn = turns.is_some_and(|turns| turns.open.is_some() && node.turns.open.is_none());

    if plan.is_done && node.names_a_config {
        annotations.extend([(names::DESIRED_CONFIG, None), (names::CURRENT_CONFIG, None)]);
    }

    let labels = [
        (names::POOL, Some(order.pool)),
        (names::STATE_LABEL, Some(plan.state.as_str().to_owned())),
    ];

    Some(NodePatch {
        annotations,
        labels: labels.into(),
        unschedulable: None,
        taints: None,
        needs_same_version: opens_turn || wanted.desired != old.desired_goal(),
    })
}

fn unmark(node: &NodeView) -> NodePatch {
    if !node.is_marked() {
        return NodePatch::default();
    }

    NodePatch {
        annotations: names::NODE_ANNOTATIONS.map(|name| (name, None)).into(),
        labels: [(names::POOL, None), (names::STATE_LABEL, None)].into(),
        ..NodePatch::default()
    }
}

fn leave(wanted: &Wanted) -> Option<Leave> {
    match (&wanted.stage, &wanted.desired) {
        _ if wanted.release => Some(Leave::Release),
        (Some(Goal::Original), Some(Goal::Original)) => Some(Leave::ApplyOriginal),
        (Some(Goal::Original), _) => Some(Leave::StageOriginal),
        _ => None,
    }
}

/// No two grants are alike, so one that still serves is kept.
fn grant(node: &NodeView, plan: &NodePlan, orders: Orders<'_>) -> Option<Grant> {
    let held = node
        .annotations
        .order
        .as_ref()
        .and_then(|order| order.secrets.clone());

    let mut revisions = orders.history.into_iter().flat_map(History::newest_first);
    let staged = revisions.find(|revision| Some(revision.number()) == plan.staged_revision);
    let (Some(staged), Some(report)) = (staged, &node.annotations.report) else {
        return held;
    };

    let config_map = staged.spec.product.secrets.as_ref()?;
    let still_serves = |grant: &Grant| {
        grant.config_map == *config_map
            && grant.recipient == report.public_key
            && grant.version <= report.grant_version
    };

    held.filter(still_serves)
        .or_else(|| (orders.grant)(config_map, report))
}

/// The secrets go once the node has arrived, since its host then has them.
fn own_content(node: &NodeView, plan: &NodePlan, orders: Orders<'_>) -> Option<Box<OwnContent>> {
    let held = node.own_content();
    let Some(planned) = &plan.own else {
        return held.cloned().map(Box::new);
    };

    let report = node.annotations.report.as_ref();
    let secrets = planned.needs_secrets_of.as_ref().zip(report);
    let secrets = secrets.and_then(|(variant, report)| {
        let still_serves = |sealed: &OwnSecrets| {
            sealed.variant == variant.digest() && sealed.recipient == report.public_key
        };
        let at_hand = planned.secrets.as_ref().filter(|all| !all.is_empty());

        let held = held
            .and_then(|held| held.secrets.clone())
            .filter(still_serves);
        held.or_else(|| (orders.seal)(at_hand?, variant.digest(), report))
    });

    let own = OwnContent {
        secrets,
        ..planned.kept.clone()
    };
    (own != OwnContent::default()).then(|| Box::new(own))
}

fn image(goal: &Option<Goal>) -> Option<&ImageRef> {
    match goal {
        Some(Goal::Image(image)) => Some(image),
        _ => None,
    }
}
