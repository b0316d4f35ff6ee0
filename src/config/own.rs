//! A node's own configs, merged over its pool's rendered config.
//!
//! They merge as later MachineConfigs would, field by field. But they need only the pool's rendered
//! config and not its MachineConfigs, so a rollback can make a node's variant again.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde_json::{Value, json};

use super::budget::Budget;
use super::decode::{self, File, Link, Node, NodeKind, Spec};
use super::input::Title;
use super::paths::{self, MASK_TARGET};
use super::rendered::{Entry, Kind, Password, Rendered};
use super::secrets::{self, Patterns, Secrets};
use super::source::{Fetched, Source};
use super::{Input, Rendering, Written, merge};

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
    suppliers
        .values_mut()
        .for_each(|names| names.retain(|name| !name.is_empty()));
    suppliers.values_mut().for_each(Vec::dedup);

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

/// Its `config`, and then those of its files that are wanted.
fn decode_config(
    config: &OwnConfig<'_>,
    is_wanted: impl Fn(&OwnFile<'_>) -> bool,
    budget: &mut Budget,
) -> Result<[Spec; 2]> {
    let title = Title::of_node_config(config.name);
    let input = Input {
        name: config.name.to_owned(),
        spec: json!({"config": config.config, "kernelArguments": config.kernel_arguments}),
        ..Input::default()
    };

    let spec = decode::titled_spec(&input, title.clone(), budget)?;
    if let Some(remote) = spec.remotes().next() {
        bail!(
            "{}: a NodeConfig takes no remote source; put the contents in a data: URL",
            remote.place
        );
    }

    let mut nodes: Vec<Node> = Vec::new();
    for file in config.files.iter().filter(|file| is_wanted(file)) {
        let place = || format!("{title}: {}", file.field);
        let node = node_of(file).with_context(place)?;

        ensure!(
            nodes.iter().all(|other| other.path != node.path),
            "{}: {} is declared twice; keep one",
            place(),
            node.path
        );
        nodes.push(node);
    }

    let files = Spec {
        name: input.name,
        title,
        nodes,
        ..Spec::default()
    };
    Ok([spec, files])
}

fn node_of(file: &OwnFile<'_>) -> Result<Node> {
    if let Some(problem) = file.mode.and_then(decode::mode_problem) {
        bail!("mode: {problem}");
    }

    Ok(Node {
        path: paths::clean(file.path).context("path")?,
        pointer: String::new(),
        kind: file_of(Some(file.bytes.clone()), None),
        mode: file.mode,
        user: None,
        group: None,
    })
}

/// The pool's entries at the paths that the node's configs name, as a config that comes before them.
fn inherited(pool: &Rendered, specs: &[Spec]) -> Result<Spec> {
    let mut nodes: BTreeMap<&str, Node> = BTreeMap::new();

    for spec in specs {
        for own in &spec.nodes {
            let Some(entry) = pool.entries.get(&own.path) else {
                continue;
            };
            if nodes.contains_key(own.path.as_str()) {
                continue;
            }

            let keeps_bytes = matches!(&own.kind, NodeKind::File(file) if file.contents.is_none());
            ensure!(
                !(keeps_bytes && matches!(entry.kind, Kind::Secret(_))),
                "{}: spec.config: {} is secret in the pool; give the whole file",
                spec.title,
                own.path
            );
            nodes.extend(as_node(&own.path, entry).map(|node| (own.path.as_str(), node)));
        }
    }

    Ok(Spec {
        nodes: nodes.into_values().collect(),
        ..Spec::default()
    })
}

fn as_node(path: &str, entry: &Entry) -> Option<Node> {
    let link = |target: &String, hard: bool| {
        NodeKind::Link(Link {
            target: Some(target.clone()),
            hard: Some(hard),
        })
    };

    let kind = match &entry.kind {
        Kind::File(bytes) => file_of(Some(bytes.clone()), None),
        Kind::Appended(bytes) => file_of(None, Some(bytes.clone())),
        Kind::Secret(_) => file_of(None, None),
        Kind::Directory => NodeKind::Directory,
        Kind::Link(target) => link(target, false),
        Kind::HardLink(target) => link(target, true),
        Kind::Absent | Kind::Unmasked => return None,
    };

    Some(Node {
        path: path.to_owned(),
        pointer: String::new(),
        kind,
        mode: entry.mode,
        user: entry.user.clone(),
        group: entry.group.clone(),
    })
}

fn file_of(contents: Option<Bytes>, append: Option<Bytes>) -> NodeKind {
    NodeKind::File(File {
        contents: contents.map(Source::Inline),
        append: Vec::from_iter(append.map(Source::Inline)),
        overwrite: None,
    })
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
