//! Whether the NodeConfigs as they are now make a revision of a pool.
//!
//! They do if they say anything new about one of its nodes. So an edit for one pool leaves the others
//! alone, and a node that comes, goes or is relabelled makes no revision by itself.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use kube::ResourceExt;
use serde_json::json;

use super::share::Index;
use super::{Content, Fingerprint};
use crate::api::node_config::{NodeConfig, NodeConfigSpec};
use crate::api::parsed::Parsed;
use crate::api::revision::{BuiltImage, ImageMode, NodeContent, Source};
use crate::api::{sha256_hex, some_of};
use crate::plan::changes::differing_keys;
use crate::plan::probe::settings::check_selector;
use crate::plan::rollout::node::NodeView;

/// How many NodeConfigs a cause names, and how many a revision lists for a pool that comes after it.
const NAMED: usize = 3;
const LISTED: usize = 500;

pub struct Sources<'a> {
    pub configs: &'a [Arc<Parsed<NodeConfig>>],
    pub secret_paths: &'a [String],
    /// Whether a node of this name is in another pool. What is said of those is left out.
    pub is_elsewhere: &'a dyn Fn(&str) -> bool,
}

pub enum Update {
    /// What the pool's last image has stands.
    Keep,
    /// No NodeConfig selects any of its nodes now.
    Remove,
    Replace(NodeContent),
}

/// Without the Secrets' entries. Fails if it cannot be told whom some NodeConfig is for, since
/// leaving that out would take its files off its nodes.
pub fn gather(sources: &Sources<'_>) -> Result<Content> {
    let mut content = Content {
        secret_paths: sources.secret_paths.to_vec(),
        ..Content::default()
    };

    for parsed in sources.configs {
        if let Some(problem) = &parsed.problem {
            bail!("{problem}");
        }
        let name = parsed.object.name_any();
        let spec = &parsed.object.spec;
        check_selection(spec).with_context(|| format!("NodeConfig {name}"))?;

        content
            .configs
            .extend(without_others(spec, sources.is_elsewhere).map(|spec| (name, spec)));
    }

    Ok(content)
}

pub fn check_selection(spec: &NodeConfigSpec) -> Result<()> {
    ensure!(
        !spec.node_names.is_empty() || spec.node_selector.is_some(),
        "it is for no node; give it spec.nodeNames or spec.nodeSelector"
    );

    if let Some(selector) = &spec.node_selector {
        check_selector(selector).context("spec.nodeSelector")?;
    }
    Ok(())
}

impl Content {
    /// Warns of names that have no effect: those of no node, and of `values` for a node that is left
    /// out of `nodeNames`.
    pub fn slips(&self, exists: impl Fn(&str) -> bool) -> Option<String> {
        let mut slips = Vec::new();

        for (name, spec) in &self.configs {
            let named: BTreeSet<&String> = spec.node_names.iter().collect();
            let is_named = |node: &String| named.is_empty() || named.contains(node);

            let mut nodes: BTreeSet<&String> = spec.values.keys().chain(&spec.node_names).collect();
            nodes.retain(|node| !exists(node) || !is_named(node));
            if !nodes.is_empty() {
                slips.push(format!(
                    "{name} names {}",
                    some_of(&Vec::from_iter(nodes), NAMED)
                ));
            }
        }

        (!slips.is_empty()).then(|| {
            format!(
                "NodeConfig {}, and selects no such node; unless that is yet to join, check the \
                 spelling in nodeNames and values",
                some_of(&slips, NAMED)
            )
        })
    }

    pub fn secret_names(&self) -> BTreeSet<String> {
        let files = self.configs.values().flat_map(|spec| &spec.secrets);

        files.map(|file| file.secret.clone()).collect()
    }
}

/// `last` is the content of the pool's last image.
pub fn decide(
    last: &Content,
    fresh: &Content,
    members: &[Arc<NodeView>],
    fingerprint: Fingerprint<'_>,
) -> Update {
    let (old, new) = (Index::new(last), Index::new(fresh));
    let (mut was_selecting, mut is_selecting) = (BTreeSet::new(), BTreeMap::new());
    let mut changed = BTreeSet::new();

    for node in members {
        let (before, now) = (said_of(&old, node), said_of(&new, node));
        changed.extend(differing_keys(&before, &now).copied());

        was_selecting.extend(before.into_keys());
        is_selecting.extend(new.configs_of(node).into_iter().map(|one| (one.name, one)));
    }

    let has_other_paths = !is_selecting.is_empty() && last.secret_paths != fresh.secret_paths;
    if changed.is_empty() && !has_other_paths {
        return Update::Keep;
    }
    if is_selecting.is_empty() {
        return Update::Remove;
    }

    // One for a single node cannot be tried in another pool.
    let for_several = is_selecting
        .values()
        .filter(|one| one.spec.node_names.len() != 1);
    let sources = for_several.take(LISTED).map(|one| Source {
        name: one.name.to_owned(),
        fingerprint: fingerprint(one.body.as_bytes()),
    });

    Update::Replace(NodeContent {
        id: fingerprint(&fresh.to_json()),
        cause: cause(&changed, last, fresh, &was_selecting),
        sources: sources.collect(),
    })
}

/// Why no variant can be made of this image.
pub fn why_not_applied(image: &BuiltImage) -> Option<&'static str> {
    why_not(
        image.mode == Some(ImageMode::MachineConfig),
        image.is_external(),
    )
}

/// The same, for an image that is not made yet.
pub fn why_not(is_for_mco: bool, is_external: bool) -> Option<&'static str> {
    if is_for_mco {
        return Some("the MCO gives all of a pool's nodes the same image");
    }

    is_external.then_some("the pool follows an image built elsewhere")
}

/// Names the NodeConfigs that select any of these nodes, and are not applied.
pub fn warning(content: &Content, members: &[Arc<NodeView>], why: &str) -> Option<String> {
    let index = Index::new(content);
    let configs = members.iter().flat_map(|node| index.configs_of(node));
    let names: BTreeSet<&str> = configs.map(|config| config.name).collect();

    let names = Vec::from_iter(names);
    (!names.is_empty()).then(|| {
        format!(
            "NodeConfig {} is not applied, since {why}",
            some_of(&names, NAMED)
        )
    })
}

/// `None` if it names only nodes of other pools.
fn without_others(
    spec: &NodeConfigSpec,
    is_elsewhere: &dyn Fn(&str) -> bool,
) -> Option<NodeConfigSpec> {
    let names = spec.node_names.iter().filter(|node| !is_elsewhere(node));
    let node_names: Vec<String> = names.cloned().collect();
    if node_names.is_empty() && !spec.node_names.is_empty() {
        return None;
    }

    let values = spec.values.iter().filter(|(node, _)| !is_elsewhere(node));
    Some(NodeConfigSpec {
        node_names,
        node_selector: spec.node_selector.clone(),
        config: spec.config.clone(),
        kernel_arguments: spec.kernel_arguments.clone(),
        values: values
            .map(|(node, values)| (node.clone(), values.clone()))
            .collect(),
        templates: spec.templates.clone(),
        secrets: spec.secrets.clone(),
    })
}

impl Index<'_> {
    /// Whether the two differ in what they say of the node. This works out no template.
    pub fn says_otherwise(&self, other: &Index<'_>, node: &NodeView) -> bool {
        said_of(self, node) != said_of(other, node)
    }
}

/// By NodeConfig: all that it says of the node.
fn said_of<'a>(index: &Index<'a>, node: &NodeView) -> BTreeMap<&'a str, String> {
    let mut said = BTreeMap::new();

    for config in index.configs_of(node) {
        let spec = config.spec;
        let entries = spec.secrets.iter().map(|file| {
            let entry = index.secret_entry(file, &node.name).ok();
            entry.map(|bytes| sha256_hex(bytes))
        });

        let values = spec.values.get(&node.name);
        let is_by_name = !spec.node_names.is_empty();
        let all = json!([config.body, is_by_name, values, Vec::from_iter(entries)]);
        said.insert(config.name, all.to_string());
    }

    said
}

fn cause(
    changed: &BTreeSet<&str>,
    last: &Content,
    fresh: &Content,
    was_selecting: &BTreeSet<&str>,
) -> String {
    let mut by_verb: BTreeMap<&str, Vec<&str>> = BTreeMap::new();

    for name in changed {
        let verb = match (last.configs.get(*name), fresh.configs.get(*name)) {
            (_, None) => "deleted",
            _ if !was_selecting.contains(name) => "added",
            (old, new) if old == new => "changed a Secret of",
            _ => "edited",
        };
        by_verb.entry(verb).or_default().push(name);
    }

    let words = by_verb
        .iter()
        .map(|(verb, names)| format!("{verb} NodeConfig {}", some_of(names, NAMED)));
    match Vec::from_iter(words).join("; ") {
        words if words.is_empty() => "secret paths changed".to_owned(),
        words => words,
    }
}
