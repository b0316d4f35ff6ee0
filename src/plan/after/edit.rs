//! What an image changes for the later pool, and which part of that the earlier pool shares.
//!
//! An image is taken apart into what it was made of. A part that differs from what the pool has run
//! is an edit, and the earlier pool must try it unless it is the later pool's alone.

use std::collections::BTreeMap;

use crate::api::revision::{BuiltImage, Outcome, PoolRevision};
use crate::plan::changes::differing_keys;
use crate::plan::history::History;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part<'a> {
    /// Its value is the MachineConfig's fingerprint.
    Config(&'a str),
    NodeConfig(&'a str),
    Package(&'a str),
    /// The base, or an image built elsewhere.
    Base,
    /// The last container build.
    Build,
}

/// Each part's value. A part that an image lacks has none.
type Parts<'a> = BTreeMap<Part<'a>, &'a str>;

struct Change<'a> {
    part: Part<'a>,
    /// `None` where no value tells that the change was undone.
    before: Option<Option<&'a str>>,
    after: Option<&'a str>,
}

/// The changes that the earlier pool must have tried.
pub struct Edit<'a> {
    shared: Vec<Change<'a>>,
    /// Whether anything was concluded from what the earlier pool does not have. That holds only
    /// once both pools have taken in all their inputs.
    pub rests_on_absence: bool,
}

/// `newest` is what the later pool's inputs make now. It tells which configs both pools select.
pub fn between<'a>(
    ran: Option<&'a BuiltImage>,
    wanted: &'a BuiltImage,
    newest: &'a BuiltImage,
    earlier: &'a History,
) -> Edit<'a> {
    let ran = ran.map(parts).unwrap_or_default();
    let wanted = parts(wanted);
    let newest = parts(newest);

    let earliers_newest = earlier.latest_built().map(of_revision).unwrap_or_default();
    let earliers_past: Vec<Parts<'a>> = earlier.newest_first().map(of_revision).collect();
    let has_had = |part: Part<'a>, value: Option<&str>| {
        let mut values = earliers_past.iter().filter_map(|parts| parts.get(&part));
        values.any(|had| value.is_none_or(|value| value == *had))
    };

    let mut edit = Edit {
        shared: Vec::new(),
        rests_on_absence: false,
    };

    for &part in differing_keys(&ran, &wanted) {
        let (before, after) = (ran.get(&part).copied(), wanted.get(&part).copied());

        let is_shared = match part {
            Part::Config(_) | Part::NodeConfig(_) | Part::Package(_) => {
                let do_pools_agree =
                    earliers_newest.contains_key(&part) == newest.contains_key(&part);
                (do_pools_agree && has_had(part, None)) || has_only_failed(earlier, part, after)
            }
            // Pools that have never had a base in common follow different ones.
            Part::Base => (before.is_some() && has_had(part, before)) || has_had(part, after),
            Part::Build => after.is_some() && has_had(part, after),
        };
        if is_shared {
            edit.shared.push(Change {
                part,
                before: Some(before),
                after,
            });
            continue;
        }
        edit.rests_on_absence = true;

        // Builds with different inputs cannot be compared, yet may have the same Dockerfile. So the
        // earlier pool's newest build on this base must have soaked.
        if part == Part::Build {
            let mut built = earlier
                .newest_first()
                .filter(|one| !one.spec.trigger.is_move());
            let on_base =
                built.find(|one| of_revision(one).get(&Part::Base) == wanted.get(&Part::Base));
            let newest_on_base = on_base.map_or_else(|| earliers_newest.clone(), of_revision);
            let build = newest_on_base.get(&part).copied();

            if build.is_some() == after.is_some() && has_had(part, None) {
                edit.shared.push(Change {
                    part,
                    before: None,
                    after: build,
                });
            }
        }
    }

    edit
}

/// What failed there is not the later pool's alone, just because the earlier one has dropped it.
fn has_only_failed(earlier: &History, part: Part<'_>, value: Option<&str>) -> bool {
    let has_value = |revision: &&PoolRevision| {
        value.is_some() && of_revision(revision).get(&part).copied() == value
    };
    let mut with_value = earlier.newest_first().filter(has_value);

    with_value.clone().all(|one| one.passed_at().is_none())
        && with_value.any(|one| one.outcome() == Outcome::Failed)
}

impl Edit<'_> {
    pub fn is_empty(&self) -> bool {
        self.shared.is_empty()
    }

    pub fn is_in(&self, revision: &PoolRevision) -> bool {
        let parts = of_revision(revision);

        self.shared
            .iter()
            .all(|change| parts.get(&change.part).copied() == change.after)
    }

    /// Whether the revision has some part as the later pool ran it. Such a revision is from before
    /// the edit, or undoes it.
    pub fn is_lacking_in(&self, revision: &PoolRevision) -> bool {
        let parts = of_revision(revision);

        self.shared
            .iter()
            .any(|change| Some(parts.get(&change.part).copied()) == change.before)
    }

    /// For people: the first of the changes that the revision does not have.
    pub fn first_missing(&self, revision: Option<&PoolRevision>) -> String {
        let parts = revision.map(of_revision).unwrap_or_default();
        let mut changes = self.shared.iter();
        let missing = changes.find(|change| parts.get(&change.part).copied() != change.after);

        match missing.map(|change| (change.part, change.after)) {
            Some((Part::Config(name), _)) => format!("the edit of MachineConfig {name}"),
            Some((Part::NodeConfig(name), _)) => format!("the edit of NodeConfig {name}"),
            Some((Part::Package(name), _)) => format!("the change of the package {name}"),
            Some((Part::Base, digest)) => format!("the base {:.19}", digest.unwrap_or_default()),
            Some((Part::Build, _)) => "the same build".to_owned(),
            None => "the edit".to_owned(),
        }
    }
}

fn of_revision(revision: &PoolRevision) -> Parts<'_> {
    parts(&revision.spec.product)
}

fn parts(image: &BuiltImage) -> Parts<'_> {
    let mut parts = Parts::new();

    for source in &image.sources {
        parts.insert(Part::Config(&source.name), &source.fingerprint);
    }
    for source in image
        .node_content
        .iter()
        .flat_map(|content| &content.sources)
    {
        parts.insert(Part::NodeConfig(&source.name), &source.fingerprint);
    }
    for package in &image.packages {
        parts.insert(Part::Package(package), "");
    }

    let base = image.base.as_ref().unwrap_or(&image.image).digest();
    parts.insert(Part::Base, base);

    let lower = image.lower.as_ref().map(|lower| lower.digest());
    if let Some(build) = lower.filter(|lower| *lower != base) {
        parts.insert(Part::Build, build);
    }

    parts
}
