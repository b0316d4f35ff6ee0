//! A pool's nodes → which of them run which image.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::api::node::{Goal, OwnContent};
use crate::api::reference::ImageRef;
use crate::api::revision::PoolRevision;
use crate::plan::content::route::variant_key;
use crate::plan::history::History;
use crate::plan::rollout::node::NodeView;

pub struct Running {
    pub node: String,
    /// `None` if the node does not say.
    pub image: Option<ImageRef>,
    pub architecture: Option<String>,
    pub own: Option<OwnContent>,
}

/// The nodes of one architecture that run one image.
#[derive(Debug, PartialEq)]
pub struct Group {
    pub image: Option<ImageRef>,
    pub architecture: Option<String>,
    pub revision: Option<u64>,
    pub is_target: bool,
    pub nodes: Vec<String>,
}

/// What laminate's daemon has checked the node to run.
pub fn image_of(node: &NodeView) -> Option<ImageRef> {
    match node.annotations.current_goal()? {
        Goal::Image(image) => Some(image),
        Goal::Original => None,
    }
}

/// The newest first. The pool's target is among them even before any node runs it.
pub fn groups(nodes: Vec<Running>, history: &History) -> Vec<Group> {
    let target = history.target().map(|target| target.image().clone());
    let mut by_image: BTreeMap<_, Vec<String>> = BTreeMap::new();

    if target.is_some() && nodes.is_empty() {
        by_image.insert((target.clone(), None), Vec::new());
    }
    for running in nodes {
        if target.is_some() {
            let key = (target.clone(), running.architecture.clone());
            by_image.entry(key).or_default();
        }

        let image = beneath_variant(&running, history).or(running.image);
        let key = (image, running.architecture);
        by_image.entry(key).or_default().push(running.node);
    }

    let mut groups = Vec::new();
    for ((image, architecture), nodes) in by_image {
        groups.push(Group {
            revision: image.as_ref().and_then(|image| revision_of(image, history)),
            is_target: image.is_some() && image == target,
            image,
            architecture,
            nodes,
        });
    }

    groups.sort_by_key(|group| Reverse(group.revision));
    groups
}

/// A variant has the packages of the pool's image that it was made of.
fn beneath_variant(running: &Running, history: &History) -> Option<ImageRef> {
    let own = running.own.as_ref()?;
    let share = own.passed.as_deref()?;

    let is_beneath = |image: &&ImageRef| {
        let key = variant_key(&Goal::Image((*image).clone()), share);
        own.variants
            .get(&key)
            .is_some_and(|it| Some(it) == running.image.as_ref())
    };
    let mut images = history.newest_first().map(PoolRevision::image);
    images.find(is_beneath).cloned()
}

/// The last to have been rolled out with this image.
fn revision_of(image: &ImageRef, history: &History) -> Option<u64> {
    let has_image = |revision: &&PoolRevision| revision.image() == image && !revision.spec.held;

    let revision = history.newest_first().find(has_image)?;
    Some(revision.number())
}
