//! Which NodeConfigs are a node's, and what they come to for it.
//!
//! A node's share has a key, which changes only when what the node gets does. So a rollout knows
//! whom an edit concerns without making any image.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use kube::core::{Selector, SelectorExt};
use serde_json::json;

use super::template::{self, NodeScope, Scope};
use super::{Content, Fingerprint};
use crate::api::node_config::{NodeConfigSpec, SecretFile};
use crate::api::{describe, sha256_hex};
use crate::config::own::{OwnConfig, OwnFile};
use crate::plan::rollout::node::NodeView;

const SECRET_MODE: u32 = 0o600;

/// The key of what a node gets. `None` if no NodeConfig selects it, and `Err` if what it gets cannot
/// be worked out.
pub type Share = Result<Option<String>, String>;

/// Finds a node's NodeConfigs without looking at those of every other node.
pub struct Index<'a> {
    content: &'a Content,
    configs: Vec<Indexed<'a>>,
    by_node_name: BTreeMap<&'a str, Vec<usize>>,
    by_selector_alone: Vec<usize>,
}

pub struct Indexed<'a> {
    pub name: &'a str,
    pub spec: &'a NodeConfigSpec,
    /// Of the parts that are the same for all of its nodes.
    pub body: String,
    selector: Option<Selector>,
}

impl<'a> Index<'a> {
    /// A NodeConfig whose selector is not valid selects nothing. `update` lets none into a revision.
    pub fn new(content: &'a Content) -> Self {
        let mut index = Self {
            content,
            configs: Vec::new(),
            by_node_name: BTreeMap::new(),
            by_selector_alone: Vec::new(),
        };

        for (name, spec) in &content.configs {
            let selector = spec.node_selector.clone().map(Selector::try_from);
            let Ok(selector) = selector.transpose() else {
                continue;
            };

            let place = index.configs.len();
            for node in &spec.node_names {
                index.by_node_name.entry(node).or_default().push(place);
            }
            if spec.node_names.is_empty() && selector.is_some() {
                index.by_selector_alone.push(place);
            }

            let body = json!([
                spec.config,
                spec.kernel_arguments,
                spec.templates,
                spec.secrets
            ]);
            index.configs.push(Indexed {
                name,
                spec,
                body: sha256_hex(body.to_string().as_bytes()),
                selector,
            });
        }

        index
    }

    pub fn secret_paths(&self) -> &'a [String] {
        &self.content.secret_paths
    }

    /// In the order that they merge in.
    pub fn configs_of(&self, node: &NodeView) -> Vec<&Indexed<'a>> {
        let named = self.by_node_name.get(node.name.as_str());
        let mut places: Vec<usize> = named.into_iter().flatten().copied().collect();
        places.extend(&self.by_selector_alone);
        places.sort_unstable();
        places.dedup();

        let labels = node.users_labels();
        let candidates = places.into_iter().map(|place| &self.configs[place]);
        candidates
            .filter(|config| {
                config
                    .selector
                    .as_ref()
                    .is_none_or(|it| it.matches(&labels))
            })
            .collect()
    }

    /// The names of the NodeConfigs that select none of these nodes.
    pub fn unused<'n>(&self, nodes: impl Iterator<Item = &'n NodeView>) -> Vec<&'a str> {
        let mut unused: BTreeSet<&str> = self.configs.iter().map(|config| config.name).collect();

        for config in nodes.flat_map(|node| self.configs_of(node)) {
            unused.remove(config.name);
        }
        Vec::from_iter(unused)
    }

    /// With its templates worked out, and its own entries of the Secrets.
    pub fn own_configs(&self, node: &NodeView) -> Result<Vec<OwnConfig<'a>>> {
        let configs = self.configs_of(node).into_iter();

        configs
            .map(|config| self.own_config(config, node))
            .collect()
    }

    pub fn share(&self, node: &NodeView, fingerprint: Fingerprint<'_>) -> Share {
        let configs = self.configs_of(node);
        if configs.is_empty() {
            return Ok(None);
        }

        let mut parts = vec![json!(self.content.secret_paths)];
        for config in configs {
            let own = self.own_config(config, node);
            let own = own.map_err(|error| describe(&error))?;

            let files = own.files.iter().map(|file| sha256_hex(&file.bytes));
            parts.push(json!([config.body, own.is_by_name, Vec::from_iter(files)]));
        }

        Ok(Some(fingerprint(json!(parts).to_string().as_bytes())))
    }

    /// The entry of each Secret that the NodeConfig names.
    pub fn secret_entry(&self, file: &SecretFile, node: &str) -> Result<&'a bytes::Bytes> {
        let secret = &file.secret;
        let entries = self.content.secrets.get(secret).with_context(|| {
            format!("there is no Secret {secret} in laminate's namespace; create it")
        })?;

        let entry = entries.get(node).map(|entry| &entry.0);
        entry.with_context(|| format!("Secret {secret} has no entry {node}; add one"))
    }

    fn own_config(&self, config: &Indexed<'a>, node: &NodeView) -> Result<OwnConfig<'a>> {
        let spec = config.spec;
        let place = |field: &str| format!("NodeConfig {}: {field}", config.name);

        let labels = node.users_labels();
        let scope = Scope {
            node: NodeScope {
                name: &node.name,
                labels: labels
                    .iter()
                    .map(|(key, value)| (key.as_str(), value.as_str()))
                    .collect(),
            },
            values: spec
                .values
                .get(&node.name)
                .unwrap_or(const { &BTreeMap::new() }),
        };
        let mut files = Vec::new();

        for (index, one) in spec.templates.iter().enumerate() {
            let field = format!("spec.templates[{index}]");
            let text = template::render(&one.text, &scope);

            files.push(OwnFile {
                bytes: text
                    .with_context(|| place(&format!("{field}.text")))?
                    .into(),
                path: &one.path,
                mode: one.mode,
                is_from_secret: false,
                field,
            });
        }

        for (index, one) in spec.secrets.iter().enumerate() {
            let field = format!("spec.secrets[{index}]");
            let entry = self.secret_entry(one, &node.name);

            files.push(OwnFile {
                bytes: entry.with_context(|| place(&field))?.clone(),
                path: &one.path,
                mode: one.mode.or(Some(SECRET_MODE)),
                is_from_secret: true,
                field,
            });
        }

        Ok(OwnConfig {
            name: config.name,
            is_by_name: !spec.node_names.is_empty(),
            config: &spec.config,
            kernel_arguments: &spec.kernel_arguments,
            files,
        })
    }
}
