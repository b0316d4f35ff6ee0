//! Checks one MachineConfig's spec, and decodes it into values that are the same for every
//! Ignition version. `merge` then joins the results.
//!
//! There is a file for each section of the spec. All of them read their JSON through `fields`.

mod contents;
mod machine;
mod mode;
mod storage;
mod systemd;
mod users;
mod version;

use std::collections::BTreeSet;

pub use self::contents::source;
pub use self::machine::Machine;
pub use self::mode::{mode, mode_problem};
pub use self::storage::{File, Link, Node, NodeKind};
pub use self::systemd::Unit;
pub use self::users::User;
pub use self::version::Version;
use super::budget::Budget;
use super::errors::Errors;
use super::fields::Fields;
use super::findings::{Findings, Place};
use super::input::{Form, Input, Title};
use super::source::{Remote, Source};

#[derive(Debug, Default)]
pub struct Spec {
    pub name: String,
    pub title: Title,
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

pub fn spec(input: &Input, budget: &mut Budget) -> Result<Spec, Errors> {
    titled_spec(input, input.title(), budget)
}

/// The same, under another name in messages.
pub fn titled_spec(input: &Input, title: Title, budget: &mut Budget) -> Result<Spec, Errors> {
    let mut spec = Spec {
        name: input.name.clone(),
        title: title.clone(),
        ..Spec::default()
    };

    let findings = Findings::new(title);
    for field in &input.strays {
        let problem = "a MachineConfig has no such field, so it is ignored";
        findings.warn(&Place::top_level(field), problem);
    }

    // Butane and Ignition have the config at the top, and Butane has a section for the rest.
    let is_wrapped = input.form() == Form::MachineConfig;
    let place = Place::top_level(if is_wrapped { "spec" } else { "openshift" });

    Fields::new(place, Some(&input.spec), &findings).read(|fields| {
        let read = |config: &mut Fields<'_>| ignition(config, &mut spec, budget);
        if is_wrapped {
            fields.object("config", read);
        } else {
            fields.object_at("config", Place::default(), read);
        }

        spec.machine = machine::machine(fields);
    });

    let (errors, warnings) = findings.finish();
    errors.into_result()?;

    Ok(Spec { warnings, ..spec })
}

/// Reads `spec.config`.
fn ignition(config: &mut Fields<'_>, spec: &mut Spec, budget: &mut Budget) {
    let is_blank = config.is_blank();
    let version = config.object("ignition", |section| header(section, is_blank));

    spec.nodes = config.object("storage", |section| {
        storage::nodes(section, version, budget)
    });
    spec.units = config.object("systemd", |section| {
        systemd::units(section, version, budget)
    });
    spec.users = config.object("passwd", |section| users::users(section, version));

    if config.has("networkd") {
        let problem = "Ignition 3 has no networkd units; declare them under storage.files";
        config.refuse("networkd", problem);
    }
    config.warn_if_given(
        &["kernelArguments"],
        "only a first boot acts on this, so it is not applied; use spec.kernelArguments, \
         or in Butane the variant openshift and its openshift.kernel_arguments",
    );

    // Spec 2.2 lets the last of two entries win. Spec 3 allows no such pair within one config.
    if !version.is_2() {
        refuse_duplicates(config, spec);
    }
}

/// Reads `spec.config.ignition`. A config that says nothing needs no version. One with a wrong
/// version is read on as the newest.
fn header(header: &mut Fields<'_>, config_is_blank: bool) -> Version {
    header.warn_if_given(
        &["config", "proxy", "security", "timeouts"],
        "only a machine's first boot acts on this, so it is not applied",
    );

    let text = header.text("version").unwrap_or_default();
    if text.is_empty() && config_is_blank {
        return Version::V3_6;
    }

    let version = header.check("version", Version::parse(text));
    version.unwrap_or(Version::V3_6)
}

fn refuse_duplicates(config: &Fields<'_>, spec: &Spec) {
    let unit_names = spec
        .units
        .iter()
        .map(|unit| (unit.name.clone(), &unit.pointer));
    let repeated_units = refuse_repeats(config, "systemd.units", unit_names);

    let user_names = spec
        .users
        .iter()
        .map(|user| (user.name.clone(), &user.pointer));
    refuse_repeats(config, "passwd.users", user_names);

    let mut paths = Vec::new();
    for node in &spec.nodes {
        paths.push((node.path.clone(), &node.pointer));
    }
    for unit in &spec.units {
        if !repeated_units.contains(&unit.name) {
            let written = unit.written_paths().into_iter();
            paths.extend(written.map(|path| (path, &unit.pointer)));
        }
    }
    refuse_repeats(config, "storage", paths);
}

/// Each key comes with the pointer to its entry. Returns those that were repeated.
fn refuse_repeats<'a>(
    config: &Fields<'_>,
    section: &str,
    keys: impl IntoIterator<Item = (String, &'a String)>,
) -> BTreeSet<String> {
    let mut seen = BTreeSet::new();
    let mut repeated = BTreeSet::new();

    for (key, pointer) in keys {
        if let Some(key) = seen.replace(key) {
            config.refuse_entry(section, pointer, duplicate(&key));
            repeated.insert(key);
        }
    }

    repeated
}

/// The problem of a name or path that is declared twice.
fn duplicate(name: &str) -> String {
    format!("{name} is a duplicate: it is declared twice; keep one")
}
