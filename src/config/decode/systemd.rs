//! Decodes Ignition's `systemd` section: units and their drop-ins.
//!
//! A field that a config leaves out stays `None`, so that `merge` can take it from an earlier one.

use std::collections::BTreeMap;

use anyhow::Result;

use super::duplicate;
use super::version::Version;
use crate::config::budget::Budget;
use crate::config::fields::Fields;
use crate::config::paths::{self, UNIT_DIRECTORY};

#[derive(Clone, Debug, Default)]
pub struct Unit {
    pub name: String,
    /// Where its config has it, for messages.
    pub pointer: String,
    pub contents: Option<String>,
    pub enabled: Option<bool>,
    pub mask: Option<bool>,
    /// Each drop-in's contents, by its name.
    pub dropins: BTreeMap<String, Option<String>>,
}

impl Unit {
    pub fn path(&self) -> String {
        format!("{UNIT_DIRECTORY}/{}", self.name)
    }

    pub fn dropin_path(&self, name: &str) -> String {
        format!("{}.d/{name}", self.path())
    }

    pub fn is_masked(&self) -> bool {
        self.mask == Some(true)
    }

    /// The paths that this gives contents for.
    pub fn written_paths(&self) -> Vec<String> {
        let mut paths = Vec::new();

        if self.contents.as_ref().is_some_and(|text| !text.is_empty()) {
            paths.push(self.path());
        }
        for (name, contents) in &self.dropins {
            if contents.is_some() {
                paths.push(self.dropin_path(name));
            }
        }

        paths
    }
}

pub fn units(section: &mut Fields<'_>, version: Version, budget: &mut Budget) -> Vec<Unit> {
    let units = section.list("units", |fields| unit(fields, version, budget));

    if version.is_2() {
        return join_duplicates(units);
    }

    units
}

/// In spec 2.2 the last unit of a name wins, with the drop-ins of all.
fn join_duplicates(units: Vec<Unit>) -> Vec<Unit> {
    let mut by_name: BTreeMap<String, Unit> = BTreeMap::new();

    for mut unit in units {
        let earlier = by_name.remove(&unit.name).unwrap_or_default();
        for (name, contents) in earlier.dropins {
            unit.dropins.entry(name).or_insert(contents);
        }
        by_name.insert(unit.name.clone(), unit);
    }

    by_name.into_values().collect()
}

fn unit(fields: &mut Fields<'_>, version: Version, budget: &mut Budget) -> Option<Unit> {
    let mut unit = Unit {
        name: fields.required("name")?.to_owned(),
        pointer: fields.pointer(),
        ..Unit::default()
    };
    fields.check("name", check_name(&unit))?;
    fields.set_name(&unit.name);

    unit.contents = contents(fields, version, budget);
    unit.enabled = fields.flag("enabled");
    unit.mask = fields.flag("mask");

    // Spec 2.2 also has the older `enable`. There and in `mask`, false is the same as unset.
    if version.is_2() {
        let enable = fields.flag("enable");
        if unit.enabled.is_none() && enable == Some(true) {
            unit.enabled = Some(true);
        }
        if unit.mask == Some(false) {
            unit.mask = None;
        }
    }

    fields.list("dropins", |dropin| {
        add_dropin(&mut unit, dropin, version, budget)
    });

    Some(unit)
}

fn check_name(unit: &Unit) -> Result<()> {
    paths::check_unit_name(&unit.name)?;
    let path = paths::clean(&unit.path())?;

    paths::check_not_reserved(&path)
}

fn add_dropin(
    unit: &mut Unit,
    dropin: &mut Fields<'_>,
    version: Version,
    budget: &mut Budget,
) -> Option<()> {
    let name = dropin.required("name")?;
    if name.contains('/') || !name.ends_with(".conf") {
        let problem = format!("{name:?} is no drop-in's name; end it in .conf, without slashes");
        dropin.refuse("name", problem);
        return None;
    }
    dropin.check("name", paths::clean(&unit.dropin_path(name)))?;

    let contents = contents(dropin, version, budget);
    if unit.dropins.contains_key(name) && !version.is_2() {
        dropin.refuse("name", duplicate(name));
    }
    unit.dropins.insert(name.to_owned(), contents);

    Some(())
}

fn contents(fields: &mut Fields<'_>, version: Version, budget: &mut Budget) -> Option<String> {
    let text = fields.text("contents")?;
    if budget.is_exceeded() || (version.is_2() && text.is_empty()) {
        return None;
    }

    fields.check("contents", budget.spend(text.len()))?;

    Some(text.to_owned())
}
