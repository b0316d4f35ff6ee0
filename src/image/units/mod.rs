//! Enables and disables units, as the links that `systemctl` would make and remove.
//!
//! No program runs in the image, so its rules are followed here, once the config's files are in
//! place. A test compares the result with the real `systemctl`.

mod file;
pub mod name;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use self::file::{Problem, UnitFile};
pub use self::file::{candidates, logical_lines};
use super::facts::Shape;
use super::record::Entry;
use super::view::View;
use crate::config::paths::{self, MASK_TARGET, UNIT_DIRECTORY};

/// Each key of `[Install]`, with the suffix of the directory that its links go into.
const DEPENDENCIES: [(&str, &str); 3] = [
    ("WantedBy", "wants"),
    ("RequiredBy", "requires"),
    ("UpheldBy", "upholds"),
];

const NO_INSTANCE: Problem = "it is a template without a DefaultInstance; enable an instance of it";

/// By the link's path.
type Changes = BTreeMap<String, Change>;

struct Change {
    /// The unit that the config enables or disables.
    unit: String,
    /// `None` removes the link.
    target: Option<String>,
}

/// What enabling a unit comes to, with the units in its `Also=`.
#[derive(Default)]
struct Installation {
    /// Each link's target, by its path.
    links: BTreeMap<String, String>,
    /// Every name by which those units were reached.
    names: BTreeSet<String>,
}

pub fn enable_and_disable(view: &mut View<'_>, enabled: &BTreeMap<String, bool>) -> Result<()> {
    let mut changes = Changes::new();

    // Disabling comes first, so that a link that another unit's `Also=` wants is there in the end.
    for (unit, &is_enabled) in enabled {
        if !is_enabled {
            disable(view, unit, &mut changes);
        }
    }
    for (unit, &is_enabled) in enabled {
        if is_enabled {
            enable(view, unit, &mut changes);
        }
    }

    for (link, change) in changes {
        apply(view, &link, change)?;
    }

    Ok(())
}

fn disable(view: &mut View<'_>, unit: &str, changes: &mut Changes) {
    let mut installation = Installation::default();
    let outcome = installation.add(view, unit);
    let existing = links_in_base(view, &installation.names);

    if let Err(problem) = outcome
        && existing.is_empty()
    {
        view.warnings
            .push(format!("unit {unit} cannot be disabled: {problem}"));
    }

    for link in existing {
        changes.entry(link).or_insert(Change::removal(unit));
    }
    // These are named even if the base lacks them, since a node may have its own.
    for (link, target) in installation.links {
        if other_holder(view, changes, &link, &target).is_none() {
            changes.insert(link, Change::removal(unit));
        }
    }
}

fn enable(view: &mut View<'_>, unit: &str, changes: &mut Changes) {
    let mut installation = Installation::default();

    if let Err(problem) = installation.add(view, unit) {
        view.warnings
            .push(format!("unit {unit} cannot be enabled: {problem}"));
    } else if installation.links.is_empty() {
        view.warnings.push(format!(
            "unit {unit} is enabled, but its [Install] section asks for no link; \
             add WantedBy=multi-user.target"
        ));
    }

    // A unit with new contents drops the links of its old `[Install]` section.
    let has_new_contents = view
        .entries
        .contains_key(&format!("{UNIT_DIRECTORY}/{unit}"));
    if has_new_contents {
        for link in links_in_base(view, &BTreeSet::from([unit.to_owned()])) {
            changes.entry(link).or_insert(Change::removal(unit));
        }
    }

    for (link, target) in installation.links {
        if let Some(holder) = other_holder(view, changes, &link, &target) {
            let alias = paths::file_name(&link);
            view.warnings.push(format!(
                "unit {unit} does not get its alias {alias}, which {holder} has; disable {holder}"
            ));
            continue;
        }

        changes.insert(
            link,
            Change {
                unit: unit.to_owned(),
                target: Some(target),
            },
        );
    }
}

/// The unit that has this alias already, unless it is the one at `target`.
fn other_holder(view: &View<'_>, changes: &Changes, link: &str, target: &str) -> Option<String> {
    if paths::parent(link) != UNIT_DIRECTORY {
        return None;
    }

    let present = match changes.get(link) {
        Some(change) => change.target.clone()?,
        None => view.link_at(link)?,
    };
    let holder = paths::file_name(&present);

    // systemctl replaces a link that leads nowhere.
    let is_there = view.text(&paths::absolute_target(link, &present)).is_some();
    (is_there && holder != paths::file_name(target)).then(|| holder.to_owned())
}

/// Leaves alone what a config declares at the link's path, a mask, and anything that is no link.
fn apply(view: &mut View<'_>, link: &str, change: Change) -> Result<()> {
    let link = view.resolve(link, false)?;

    let is_declared = view.entries.contains_key(&link);
    let is_mask = view
        .link_at(&link)
        .is_some_and(|target| target == MASK_TARGET);
    let is_no_link = view
        .shape_at(&link)
        .is_some_and(|shape| shape != Shape::Link);
    if is_declared || is_mask || is_no_link {
        return Ok(());
    }

    let mut entry = match change.target {
        Some(target) => Entry::link(target),
        None => Entry::absent(),
    };
    entry.unit = Some(change.unit);

    view.put(link, entry)
}

/// The base's links that enable any of these units, or an instance of one.
fn links_in_base(view: &View<'_>, units: &BTreeSet<String>) -> Vec<String> {
    let mut links = Vec::new();

    for (path, fact) in view.base.beneath(UNIT_DIRECTORY) {
        if fact.shape != Shape::Link {
            continue;
        }

        let link_name = paths::file_name(path);
        let has_its_name = units.contains(link_name) || units.contains(&name::template(link_name));
        let leads_to_it = units.contains(paths::file_name(&fact.detail));
        if has_its_name || leads_to_it {
            links.push(path.to_owned());
        }
    }

    links
}

impl Change {
    fn removal(unit: &str) -> Self {
        Self {
            unit: unit.to_owned(),
            target: None,
        }
    }
}

impl Installation {
    /// Even after a problem, it holds the links that can be made.
    fn add(&mut self, view: &View<'_>, name: &str) -> Result<(), Problem> {
        let is_new = self.names.insert(name.to_owned());
        if !is_new {
            return Ok(());
        }

        let unit = UnitFile::find(view, name)?;
        self.names.insert(unit.name.clone());

        let outcome = self.add_dependency_links(&unit);
        self.add_alias_links(&unit);
        for also in unit.units_under("Also") {
            // A problem with one of these is not the named unit's.
            let _ = self.add(view, &also);
        }

        outcome
    }

    fn add_dependency_links(&mut self, unit: &UnitFile) -> Result<(), Problem> {
        let link_name = unit.name_when_enabled();
        let mut outcome = Ok(());

        for (key, suffix) in DEPENDENCIES {
            for dependent in unit.units_under(key) {
                if name::is_template(&link_name) && name::instance(&dependent).is_none() {
                    outcome = Err(NO_INSTANCE);
                } else if paths::check_unit_name(&link_name).is_ok() {
                    let link = format!("{UNIT_DIRECTORY}/{dependent}.{suffix}/{link_name}");
                    self.links.insert(link, unit.path.clone());
                }
            }
        }

        outcome
    }

    fn add_alias_links(&mut self, unit: &UnitFile) {
        for mut alias in unit.units_under("Alias") {
            if name::is_template(&alias)
                && let Some(instance) = name::instance(&unit.name)
            {
                alias = name::with_instance(&alias, instance);
            }

            let is_same_type = name::unit_type(&alias) == name::unit_type(&unit.name);
            if is_same_type && alias != unit.name {
                self.links
                    .insert(format!("{UNIT_DIRECTORY}/{alias}"), unit.path.clone());
            }
        }
    }
}
