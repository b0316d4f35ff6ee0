//! Ignition's `systemd` section.

use std::collections::BTreeMap;

use anyhow::Result;

use super::Version;
use super::fields::Fields;
use crate::config::paths::{self, UNIT_DIRECTORY};
use crate::config::source::Budget;

#[derive(Clone, Debug, Default)]
pub struct Unit {
    pub name: String,
    pub contents: Option<String>,
    pub enabled: Option<bool>,
    pub mask: Option<bool>,
    pub dropins: BTreeMap<String, Option<String>>,
}

impl Unit {
    pub fn path(&self) -> String {
        format!("{UNIT_DIRECTORY}/{}", self.name)
    }

    pub fn dropin_path(&self, name: &str) -> String {
        format!("{}.d/{name}", self.path())
    }

    /// The paths that this gives contents for.
    pub fn written_paths(&self) -> Vec<String> {
        let dropins = self
            .dropins
            .iter()
            .filter(|(_, contents)| contents.is_some());
        let own = self
            .contents
            .as_ref()
            .filter(|contents| !contents.is_empty())
            .map(|_| self.path());
        own.into_iter()
            .chain(dropins.map(|(name, _)| self.dropin_path(name)))
            .collect()
    }
}

pub(super) fn units(
    section: &mut Fields<'_>,
    version: Version,
    budget: &mut Budget,
) -> Result<Vec<Unit>> {
    let units = section.list("units", |fields| unit(fields, version, budget))?;
    if !version.is_2() {
        return Ok(units);
    }
    // In spec 2.2 the last unit of a name wins, with the drop-ins of all.
    let mut by_name: BTreeMap<String, Unit> = BTreeMap::new();
    for mut unit in units {
        for (name, contents) in by_name.remove(&unit.name).unwrap_or_default().dropins {
            unit.dropins.entry(name).or_insert(contents);
        }
        by_name.insert(unit.name.clone(), unit);
    }
    Ok(by_name.into_values().collect())
}

fn unit(fields: &mut Fields<'_>, version: Version, budget: &mut Budget) -> Result<Unit> {
    let mut unit = Unit {
        name: fields.required("name")?.to_owned(),
        ..Unit::default()
    };
    let checked = paths::check_unit_name(&unit.name).and_then(|()| paths::clean(&unit.path()));
    checked
        .and_then(|path| paths::check_not_reserved(&path))
        .map_err(|error| fields.error("name", error))?;
    fields.call(&unit.name);
    unit.contents = contents(fields, version, budget)?;
    (unit.enabled, unit.mask) = (fields.flag("enabled")?, fields.flag("mask")?);
    if version.is_2() {
        unit.enabled = unit
            .enabled
            .or(fields.flag("enable")?.filter(|enable| *enable));
        unit.mask = unit.mask.filter(|mask| *mask);
    }
    fields.list("dropins", |dropin| {
        let name = dropin.required("name")?;
        if name.contains('/') || !name.ends_with(".conf") {
            return Err(dropin.error(
                "name",
                format!("{name:?} is no drop-in's name; end it in .conf, without slashes"),
            ));
        }
        paths::clean(&unit.dropin_path(name)).map_err(|error| dropin.error("name", error))?;
        if unit
            .dropins
            .insert(name.to_owned(), contents(dropin, version, budget)?)
            .is_some()
            && !version.is_2()
        {
            return Err(dropin.error(
                "name",
                format!("{name} is a duplicate: it is declared twice; keep one"),
            ));
        }
        Ok(())
    })?;
    Ok(unit)
}

fn contents(
    fields: &mut Fields<'_>,
    version: Version,
    budget: &mut Budget,
) -> Result<Option<String>> {
    let contents = fields
        .text("contents")?
        .filter(|text| !(version.is_2() && text.is_empty()));
    budget
        .spend(contents.map_or(0, str::len))
        .map_err(|error| fields.error("contents", error))?;
    Ok(contents.map(str::to_owned))
}
