//! A revision and a node → the image that the node is to run, and what its fate there says of the
//! revision.
//!
//! A variant's digest is known only once it has been made, which happens when the node comes up for
//! staging. The node's order then keeps it under a key, so that it is never worked out again.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::Timestamp;

use super::share::Share;
use crate::api::node::{Goal, VARIANT_VERSION};
use crate::api::reference::ImageRef;
use crate::api::sha256_hex;
use crate::config::secrets::Secrets;
use crate::plan::rollout::node::NodeView;

const OLD_DAEMON: &str =
    "its daemon is too old for content of its own; run `laminate install` to upgrade it";
const NO_WAY_BACK: &str = "the revision that it came from cannot be read, so it stays as it is";
const NOT_GATHERED: &str = "the pool's target lacks its NodeConfigs, so it keeps what it runs; \
    if this lasts, mend the pool's image or resume the pool";

/// By node. One that is not listed has no content.
pub type Shares = BTreeMap<String, Share>;

/// By [`Leg::key`]: the variants that this process has lately made or failed to make.
pub type Variants = BTreeMap<String, Result<Variant, String>>;

#[derive(Clone)]
pub struct Variant {
    pub image: ImageRef,
    /// Those of the node's own content.
    pub secrets: Arc<Secrets>,
    pub warnings: Vec<String>,
    pub pushed_at: Timestamp,
}

/// A revision that nodes may be sent to.
pub struct Stop<'a> {
    /// The pool's image.
    pub goal: Goal,
    /// The original image has no number.
    pub revision: Option<u64>,
    pub shares: Option<&'a Shares>,
}

pub struct Stops<'a> {
    pub target: Stop<'a>,
    pub last_good: Option<Stop<'a>>,
    /// By number: the revisions that are some node's [`NodeView::way_back`], and can be read.
    pub ways_back: BTreeMap<u64, Stop<'a>>,
    /// The nodes that come from another pool with content of their own, and are to keep some.
    pub newcomers: &'a BTreeSet<String>,
}

/// One node's way to one revision.
pub struct Leg<'a> {
    pub revision: Option<u64>,
    /// The pool's image, for as long as the node's variant is not known.
    pub goal: Cow<'a, Goal>,
    pub readiness: Readiness<'a>,
    /// The key of the node's share.
    pub share: Option<&'a str>,
    /// What its variant is known by: its share, and the pool's image.
    pub key: Option<String>,
    /// If this process has lately made it.
    pub made: Option<&'a Variant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Readiness<'a> {
    /// The node can download it.
    Ready,
    /// Its digest is known. It must be made again before a download, since it may have been collected.
    Known,
    Unmade,
    /// With why it cannot be made.
    Impossible(&'a str),
}

pub struct Route<'a> {
    pub forward: Leg<'a>,
    /// To its last good revision.
    pub back: Option<Leg<'a>>,
    /// Whether the revision changes anything for this node. Only such a node can prove it.
    pub is_affected: bool,
    /// Whether it changes the node's own content.
    pub is_edited: bool,
    /// Whether the node has yet to pass a check with that content.
    pub is_untried: bool,
    /// Whether a failure on this node counts against the revision.
    pub can_condemn: bool,
}

/// In the order of the nodes.
pub fn all<'a>(
    stops: &'a Stops<'a>,
    variants: &'a Variants,
    nodes: &[&'a NodeView],
) -> Vec<Route<'a>> {
    let target = &stops.target;
    let last_good = stops.last_good.as_ref();
    let is_pool_wide = last_good.is_none_or(|good| good.goal != target.goal);

    let route = |node: &&'a NodeView| {
        let forward = stops.forward(variants, node);
        let back = stops.back(variants, node);

        let is_edited = target.share_of(node) != last_good.map_or(Ok(None), |it| it.share_of(node));
        let is_untried = forward.share != node.passed_share();

        // One machine's wrong address must not take a fix away from the whole pool.
        let can_condemn = if is_pool_wide { !is_untried } else { is_edited };
        Route {
            is_affected: is_pool_wide || is_edited,
            forward,
            back,
            is_edited,
            is_untried,
            can_condemn,
        }
    };
    let mut routes: Vec<Route<'a>> = nodes.iter().map(route).collect();

    // A revision that changes nothing for anyone is proven by any node that runs it.
    if !routes.iter().any(|route| route.is_affected) {
        routes.iter_mut().for_each(|route| route.is_affected = true);
    }
    routes
}

/// See [`Leg::key`].
pub fn variant_key(of_pool: &Goal, share: &str) -> String {
    let hash = sha256_hex(format!("{of_pool} {share}").as_bytes());

    format!("{hash:.16}")
}

impl<'a> Stops<'a> {
    pub fn only(target: Stop<'a>) -> Self {
        static NOBODY: BTreeSet<String> = BTreeSet::new();

        Self {
            target,
            last_good: None,
            ways_back: BTreeMap::new(),
            newcomers: &NOBODY,
        }
    }

    fn forward(&'a self, variants: &'a Variants, node: &'a NodeView) -> Leg<'a> {
        let mut leg = Leg::new(&self.target, variants, node);

        // A revision leaves out what is said of other pools' nodes.
        if self.newcomers.contains(&node.name) && self.target.share_of(node) == Ok(None) {
            leg.readiness = Readiness::Impossible(NOT_GATHERED);
        }
        leg
    }

    fn back(&'a self, variants: &'a Variants, node: &'a NodeView) -> Option<Leg<'a>> {
        let Some(number) = node.way_back() else {
            return Some(Leg::new(self.last_good.as_ref()?, variants, node));
        };

        Some(match self.ways_back.get(&number) {
            Some(stop) => Leg::new(stop, variants, node),
            None => Leg {
                revision: None,
                readiness: Readiness::Impossible(NO_WAY_BACK),
                ..Leg::new(&self.target, variants, node)
            },
        })
    }
}

impl<'a> Stop<'a> {
    fn share_of(&self, node: &NodeView) -> Result<Option<&'a str>, &'a str> {
        match self.shares.and_then(|shares| shares.get(&node.name)) {
            Some(Ok(share)) => Ok(share.as_deref()),
            Some(Err(why)) => Err(why),
            None => Ok(None),
        }
    }
}

impl<'a> Leg<'a> {
    fn new(stop: &'a Stop<'a>, variants: &'a Variants, node: &'a NodeView) -> Self {
        let mut leg = Self {
            revision: stop.revision,
            goal: Cow::Borrowed(&stop.goal),
            readiness: Readiness::Ready,
            share: None,
            key: None,
            made: None,
        };

        match stop.share_of(node) {
            Ok(None) => {}
            Ok(Some(share)) => leg.lead_to_variant(share, variants, node),
            Err(why) => leg.readiness = Readiness::Impossible(why),
        }
        leg
    }

    /// Whether `goal` is what the node is to run.
    pub fn is_known(&self) -> bool {
        matches!(self.readiness, Readiness::Ready | Readiness::Known)
    }

    fn lead_to_variant(&mut self, share: &'a str, variants: &'a Variants, node: &'a NodeView) {
        let key = variant_key(&self.goal, share);

        // An older daemon would apply the pool's files, and ignore the node's own.
        let report = node.annotations.report.as_ref();
        let is_too_old =
            report.is_some_and(|report| report.variant_version < Some(VARIANT_VERSION));

        let mut image = None;
        self.readiness = match (variants.get(&key), node.known_variant(&key)) {
            _ if is_too_old => Readiness::Impossible(OLD_DAEMON),
            (Some(Ok(made)), _) => {
                image = Some(&made.image);
                self.made = Some(made);
                Readiness::Ready
            }
            (Some(Err(why)), _) => Readiness::Impossible(why),
            (None, Some(known)) => {
                image = Some(known);
                Readiness::Known
            }
            (None, None) => Readiness::Unmade,
        };

        if let Some(image) = image {
            self.goal = Cow::Owned(Goal::Image(image.clone()));
        }
        self.share = Some(share);
        self.key = Some(key);
    }
}
