//! One MachineConfig's spec → checked values, the same for every Ignition version.

mod fields;
mod storage;
mod systemd;
mod users;

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use self::fields::{Fields, Warnings};
pub use self::storage::{Node, NodeKind, OwnerSpec};
pub use self::systemd::Unit;
pub use self::users::User;
use super::source::{Budget, Remote, Source};
use super::{Input, kernel_arguments};

/// x86's limit for the whole command line is 2,048 bytes, and others have less.
const MAX_ARGUMENT_BYTES: usize = 2048;

#[derive(Debug, Default)]
pub struct Spec {
    pub name: String,
    pub title: String,
    pub nodes: Vec<Node>,
    pub units: Vec<Unit>,
    pub users: Vec<User>,
    pub kernel_arguments: Vec<String>,
    pub extensions: Vec<String>,
    pub kernel_type: Option<String>,
    pub fips: Option<bool>,
    pub os_image_url: Option<String>,
    pub warnings: Vec<String>,
}

/// Major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Version(u8, u8);

impl Version {
    fn is_2(self) -> bool {
        self.0 == 2
    }
}

impl Spec {
    pub fn remotes(&self) -> impl Iterator<Item = &Remote> {
        self.nodes
            .iter()
            .flat_map(Node::sources)
            .filter_map(|source| match source {
                Source::Remote(remote) => Some(remote.as_ref()),
                Source::Inline(_) => None,
            })
    }
}

pub fn spec(input: &Input, budget: &mut Budget) -> Result<Spec> {
    let warnings = Warnings::default();
    let mut spec = Spec {
        name: input.name.clone(),
        title: input.title(),
        ..Spec::default()
    };
    Fields::new("spec".to_owned(), Some(&input.spec), &warnings)?.read(|fields| {
        fields.object("config", |config| ignition(config, &mut spec, budget))?;
        machine(fields, &mut spec)
    })?;
    let strays = input
        .strays
        .iter()
        .map(|key| format!("{key}: a MachineConfig has no such field, so it is ignored"));
    spec.warnings = strays
        .chain(warnings.into_inner())
        .map(|warning| format!("{}: {warning}", spec.title))
        .collect();
    Ok(spec)
}

fn machine(fields: &mut Fields<'_>, spec: &mut Spec) -> Result<()> {
    for entry in fields.texts("kernelArguments")? {
        if let Some(problem) = argument_problem(entry) {
            return Err(fields.error(
                "kernelArguments",
                format!("{:?} {problem}", crate::api::clip(entry, 200)),
            ));
        }
        spec.kernel_arguments.push(entry.to_owned());
    }
    for name in fields.texts("extensions")? {
        crate::api::layered_pool::check_package(name)
            .map_err(|error| fields.error("extensions", error))?;
        spec.extensions.push(name.to_owned());
    }
    spec.kernel_type = fields.text("kernelType")?.map(str::to_owned);
    if let Some(other) = spec
        .kernel_type
        .as_deref()
        .filter(|kind| !["", "default", "realtime", "64k-pages"].contains(kind))
    {
        return Err(fields.error(
            "kernelType",
            format!("{other:?} is unknown; use default, realtime or 64k-pages"),
        ));
    }
    spec.fips = fields.flag("fips")?;
    if spec.fips == Some(true) {
        fields.warn(
            "fips",
            "FIPS mode is chosen when a machine is installed; a node without it refuses this image",
        );
    }
    spec.os_image_url = fields
        .filled("osImageURL")?
        .map(|url| url.trim().to_owned());
    if fields.has("baseOSExtensionsContainerImage") {
        fields.warn(
            "baseOSExtensionsContainerImage",
            "not used; name that image in the setting builds.extensionsImage",
        );
    }
    Ok(())
}

fn argument_problem(entry: &str) -> Option<&'static str> {
    let arguments = kernel_arguments::split(entry);
    if entry.matches('"').count() % 2 == 1 {
        Some("has a quote that is never closed; close it")
    } else if arguments
        .iter()
        .any(|argument| argument.contains(char::is_control))
    {
        Some("holds a control character; remove it")
    } else if arguments
        .iter()
        .any(|argument| argument.len() > MAX_ARGUMENT_BYTES)
    {
        Some("is longer than the limit of 2048 bytes; shorten it")
    } else if arguments
        .iter()
        .any(|argument| argument.starts_with("ostree="))
    {
        Some("sets ostree=, which selects the deployment to boot; remove it")
    } else {
        None
    }
}

fn ignition(config: &mut Fields<'_>, spec: &mut Spec, budget: &mut Budget) -> Result<()> {
    let is_blank = config.is_blank();
    let version = config.object("ignition", |header| {
        for field in ["config", "proxy", "security", "timeouts"] {
            if header.has(field) {
                header.warn(
                    field,
                    "only a machine's first boot acts on this, so it is not applied",
                );
            }
        }
        match header.text("version")?.unwrap_or_default() {
            "" if is_blank => Ok(Version(3, 5)),
            text => version(text).map_err(|error| header.error("version", error)),
        }
    })?;
    spec.nodes = config.object("storage", |storage| {
        storage::nodes(storage, version, &spec.title, budget)
    })?;
    spec.units = config.object("systemd", |section| {
        systemd::units(section, version, budget)
    })?;
    spec.users = config.object("passwd", |passwd| users::users(passwd, version))?;
    if config.has("networkd") {
        return Err(config.error(
            "networkd",
            "Ignition 3 has no networkd units; declare them under storage.files",
        ));
    }
    if config.has("kernelArguments") {
        config.warn(
            "kernelArguments",
            "only a first boot acts on this, so it is not applied; use spec.kernelArguments",
        );
    }
    if !version.is_2() {
        check_unique(config, spec)?;
    }
    Ok(())
}

fn version(text: &str) -> Result<Version> {
    let known = (0..=5)
        .map(|minor| Version(3, minor))
        .chain([Version(2, 2)]);
    match known
        .into_iter()
        .find(|Version(major, minor)| text == format!("{major}.{minor}.0"))
    {
        Some(version) => Ok(version),
        None if text.is_empty() => {
            bail!("it is missing; set it to 3.4.0, or to 2.2.0 or any of 3.0.0 to 3.5.0")
        }
        None => bail!("{text:?} is not supported; use 2.2.0, or one of 3.0.0 to 3.5.0"),
    }
}

/// Spec 2.2 lets the last of two entries win. Spec 3 allows no such pair within one config.
fn check_unique(config: &Fields<'_>, spec: &Spec) -> Result<()> {
    let paths = spec
        .nodes
        .iter()
        .map(|node| node.path.clone())
        .chain(spec.units.iter().flat_map(Unit::written_paths));
    let lists: [(&str, Vec<String>); 3] = [
        (
            "systemd.units",
            spec.units.iter().map(|unit| unit.name.clone()).collect(),
        ),
        (
            "passwd.users",
            spec.users.iter().map(|user| user.name.clone()).collect(),
        ),
        ("storage", paths.collect()),
    ];
    for (field, keys) in lists {
        let mut seen = BTreeSet::new();
        if let Some(twice) = keys.iter().find(|key| !seen.insert(*key)) {
            return Err(config.error(
                field,
                format!("{twice} is a duplicate: it is declared twice; keep one"),
            ));
        }
    }
    Ok(())
}
