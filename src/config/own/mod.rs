//! A node's own configs, merged over its pool's rendered config.
//!
//! They merge as later MachineConfigs would, field by field. But they need only the pool's rendered
//! config and not its MachineConfigs, so a rollback can make a node's variant again.

mod specs;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use serde_json::Value;

use self::specs::{decode_config, inherited};
use super::budget::Budget;
use super::input::Title;
use super::paths::{self, MASK_TARGET};
use super::rendered::{Kind, Password, Rendered};
use super::secrets::{self, Patterns, Secrets};
use super::source::Fetched;
use super::{Rendering, Written, merge};

/// One NodeConfig, as it is for one node.
pub struct OwnConfig<'a> {
    pub name: &'a str,
    /// Whether it names the node. A kubelet can set some of its own labels, but not its name.
    pub is_by_name: bool,
    pub config: &'a Value,
    pub kernel_arguments: &'a [String],
    /// Its templates and secrets, which win over its `config`.
    pub files: Vec<OwnFile<'a>>,
}

pub struct OwnFile<'a> {
    /// Such as `spec.templates[0]`.
    pub field: String,
    pub path: &'a str,
    pub mode: Option<u32>,
    pub bytes: Bytes,
    pub is_from_secret: bool,
}

/// What a node is to have, with the secrets taken out.
pub struct Merged {
    /// The pool's and the node's own.
    pub rendered: Rendered,
    /// The node's own alone.
    pub secrets: Secrets,
    /// For each of its own paths, the NodeConfigs that name it, in merge order.
    pub suppliers: BTreeMap<String, Vec<String>>,
    /// The node's own alone.
    pub written: Written,
    pub warnings: Vec<String>,
    /// By path: the last NodeConfig that names it, and the field.
    places: BTreeMap<String, String>,
}

/// `secret_paths` are the pool's, and `key` names secrets as it does for the pool.
pub fn merge_over(
    pool: &Rendered,
    configs: &[OwnConfig<'_>],
    secret_paths: &[String],
    key: &[u8],
) -> Result<Merged> {
    let patterns = secret_patterns(pool, configs, secret_paths)?;
    for config in configs.iter().filter(|config| !config.is_by_name) {
        check_has_no_secret(config, &patterns)?;
    }

    let mut budget = Budget::default();
    let mut specs = Vec::new();
    for config in configs {
        specs.extend(decode_config(config, |_| true, &mut budget)?);
    }
    specs.insert(0, inherited(pool, &specs)?);

    let Rendering {
        rendered: mut own,
        mut suppliers,
        mut warnings,
        written,
        ..
    } = merge::merge(specs, &Fetched::new(), budget)?;

    // What is inherited from the pool has no name, and each NodeConfig is two specs.
    for names in suppliers.values_mut() {
        names.retain(|name| !name.is_empty());
        names.dedup();
    }

    let places = places(configs, &suppliers);
    let secrets = secrets::take(&mut own, &patterns, key);
    let secrets = secrets.map_err(|error| blame(&places, error))?;

    let rendered = lay_over(pool.clone(), own);
    let names: Vec<&str> = configs.iter().map(|config| config.name).collect();
    let title = Title::of_node_config(&names.join(", "));
    warnings.extend(merge::check_command_line(
        &title,
        &rendered.kernel_arguments,
    )?);

    Ok(Merged {
        rendered,
        secrets,
        suppliers,
        written,
        warnings,
        places,
    })
}

impl Merged {
    /// Names the NodeConfig and the field in an error that is about one of the node's paths.
    pub fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        blame(&self.places, error)
    }
}

fn blame(places: &BTreeMap<String, String>, error: anyhow::Error) -> anyhow::Error {
    let message = format!("{error:#}");
    let mentioned = places.iter().filter(|(path, _)| message.contains(*path));

    match mentioned.max_by_key(|(path, _)| path.len()) {
        Some((_, place)) => error.context(place.clone()),
        None => error,
    }
}

fn places(
    configs: &[OwnConfig<'_>],
    suppliers: &BTreeMap<String, Vec<String>>,
) -> BTreeMap<String, String> {
    let place = |path: &str, name: &str| {
        let config = configs.iter().find(|config| config.name == name);
        let mut files = config
            .into_iter()
            .flat_map(|config| config.files.iter().rev());
        let file = files.find(|file| paths::clean(file.path).is_ok_and(|clean| clean == path));

        let field = file.map_or("spec.config", |file| &file.field);
        format!("NodeConfig {name}: {field}")
    };

    let last_suppliers = suppliers
        .iter()
        .filter_map(|(path, names)| Some((path, names.last()?)));
    last_suppliers
        .map(|(path, name)| (path.clone(), place(path, name)))
        .collect()
}

/// A file from a Secret is secret wherever it goes, and one that is secret in the pool stays so.
fn secret_patterns(
    pool: &Rendered,
    configs: &[OwnConfig<'_>],
    secret_paths: &[String],
) -> Result<Patterns> {
    let files = configs.iter().flat_map(|config| &config.files);
    let from_secrets = files.filter(|file| file.is_from_secret);
    let from_secrets = from_secrets.filter_map(|file| paths::clean(file.path).ok());

    let of_pool = pool.entries.iter();
    let of_pool = of_pool.filter(|(_, entry)| matches!(entry.kind, Kind::Secret(_)));

    let patterns = Patterns::new(secret_paths).context("the pool's spec.secretPaths")?;
    Ok(patterns.and_paths(from_secrets.chain(of_pool.map(|(path, _)| path.clone()))))
}

/// Whoever holds a node could give it the labels that a selector asks for.
fn check_has_no_secret(config: &OwnConfig<'_>, patterns: &Patterns) -> Result<()> {
    let mut budget = Budget::default();
    let specs = Vec::from(decode_config(
        config,
        |file| !file.is_from_secret,
        &mut budget,
    )?);
    let mut rendered = merge::merge(specs, &Fetched::new(), budget)?.rendered;

    // One that only gives a mode or an owner has no content.
    let no_bytes = Kind::Appended(Bytes::new());
    rendered.entries.retain(|_, entry| entry.kind != no_bytes);

    let name = config.name;
    let found = secrets::leave_out(&mut rendered, patterns);
    let found = found.with_context(|| format!("NodeConfig {name}"))?;

    if let Some(secret) = found.first() {
        bail!(
            "NodeConfig {name}: {secret} is secret, and a kubelet can set some of its own labels; \
             add spec.nodeNames, or give it under spec.secrets"
        );
    }
    Ok(())
}

fn lay_over(mut merged: Rendered, own: Rendered) -> Rendered {
    let mask = Kind::Link(MASK_TARGET.to_owned());

    for (path, entry) in own.entries {
        // Unmasking a unit leaves the pool's file for it in place.
        let of_pool = merged.entries.get(&path);
        if entry.kind == Kind::Unmasked && of_pool.is_some_and(|entry| entry.kind != mask) {
            continue;
        }

        // A unit that is masked cannot be enabled.
        if entry.kind == mask && paths::parent(&path) == paths::UNIT_DIRECTORY {
            merged.enabled.remove(paths::file_name(&path));
        }
        merged.entries.insert(path, entry);
    }

    for (name, user) in own.users {
        let merged = merged.users.entry(name).or_default();
        let password: Option<Password> = user.password.or(merged.password.take());

        merged.ssh_keys.extend(user.ssh_keys);
        merged.password = password;
    }

    merged.enabled.extend(own.enabled);
    merged.kernel_arguments.extend(own.kernel_arguments);
    merged
}
