//! Checks one MachineConfig's spec, and decodes it into values that are the same for every
//! Ignition version. `merge` then joins the results.
//!
//! There is a file for each section of the spec. All of them read their JSON through `fields`.

mod contents;
mod fields;
mod machine;
mod mode;
mod storage;
mod systemd;
mod users;
mod version;

use std::collections::BTreeSet;

use anyhow::Result;

use self::fields::{Fields, Warnings};
pub use self::machine::Machine;
pub use self::storage::{File, Link, Node, NodeKind};
pub use self::systemd::Unit;
pub use self::users::User;
use self::version::Version;
use super::budget::Budget;
use super::input::Input;
use super::source::{Remote, Source};

#[derive(Debug, Default)]
pub struct Spec {
    pub name: String,
    /// How messages name the config.
    pub title: String,
    pub nodes: Vec<Node>,
    pub units: Vec<Unit>,
    pub users: Vec<User>,
    pub machine: Machine,
    pub warnings: Vec<String>,
}

impl Spec {
    pub fn remotes(&self) -> impl Iterator<Item = &Remote> {
        let sources = self.nodes.iter().flat_map(Node::sources);

        sources.filter_map(|source| match source {
            Source::Remote(remote) => Some(remote.as_ref()),
            Source::Inline(_) => None,
        })
    }
}

pub fn spec(input: &Input, budget: &mut Budget) -> Result<Spec> {
    let mut spec = Spec {
        name: input.name.clone(),
        title: input.title(),
        ..Spec::default()
    };

    let warnings = Warnings::default();
    for field in &input.strays {
        let warning = format!("{field}: a MachineConfig has no such field, so it is ignored");
        warnings.borrow_mut().push(warning);
    }

    let fields = Fields::new("spec".to_owned(), Some(&input.spec), &warnings)?;
    fields.read(|fields| {
        fields.object("config", |config| ignition(config, &mut spec, budget))?;
        spec.machine = machine::machine(fields)?;
        Ok(())
    })?;

    for warning in warnings.into_inner() {
        spec.warnings.push(format!("{}: {warning}", spec.title));
    }

    Ok(spec)
}

/// Reads `spec.config`.
fn ignition(config: &mut Fields<'_>, spec: &mut Spec, budget: &mut Budget) -> Result<()> {
    let is_blank = config.is_blank();
    let version = config.object("ignition", |section| header(section, is_blank))?;

    spec.nodes = config.object("storage", |section| {
        storage::nodes(section, version, &spec.title, budget)
    })?;
    spec.units = config.object("systemd", |section| {
        systemd::units(section, version, budget)
    })?;
    spec.users = config.object("passwd", |section| users::users(section, version))?;

    if config.has("networkd") {
        let problem = "Ignition 3 has no networkd units; declare them under storage.files";
        return Err(config.error("networkd", problem));
    }
    config.warn_if_given(
        &["kernelArguments"],
        "only a first boot acts on this, so it is not applied; use spec.kernelArguments",
    );

    // Spec 2.2 lets the last of two entries win. Spec 3 allows no such pair within one config.
    if !version.is_2() {
        check_no_duplicates(config, spec)?;
    }

    Ok(())
}

/// Reads `spec.config.ignition`. A config that says nothing needs no version.
fn header(header: &mut Fields<'_>, config_is_blank: bool) -> Result<Version> {
    header.warn_if_given(
        &["config", "proxy", "security", "timeouts"],
        "only a machine's first boot acts on this, so it is not applied",
    );

    let text = header.text("version")?.unwrap_or_default();
    if text.is_empty() && config_is_blank {
        return Ok(Version::V3_5);
    }

    Version::parse(text).map_err(|error| header.error("version", error))
}

fn check_no_duplicates(config: &Fields<'_>, spec: &Spec) -> Result<()> {
    let unit_names = spec.units.iter().map(|unit| unit.name.clone());
    check_unique(config, "systemd.units", unit_names)?;

    let user_names = spec.users.iter().map(|user| user.name.clone());
    check_unique(config, "passwd.users", user_names)?;

    let node_paths = spec.nodes.iter().map(|node| node.path.clone());
    let unit_paths = spec.units.iter().flat_map(Unit::written_paths);
    check_unique(config, "storage", node_paths.chain(unit_paths))
}

fn check_unique(
    config: &Fields<'_>,
    field: &str,
    keys: impl Iterator<Item = String>,
) -> Result<()> {
    let mut seen = BTreeSet::new();
    for key in keys {
        if seen.contains(&key) {
            return Err(config.duplicate(field, &key));
        }
        seen.insert(key);
    }

    Ok(())
}
