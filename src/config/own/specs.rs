//! A node's configs, and the pool's entries beneath them, as the specs that `merge` takes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde_json::json;

use super::{OwnConfig, OwnFile};
use crate::config::Input;
use crate::config::budget::Budget;
use crate::config::decode::{self, File, Link, Node, NodeKind, Spec};
use crate::config::input::Title;
use crate::config::paths;
use crate::config::rendered::{Entry, Kind, Rendered};
use crate::config::source::Source;

/// Its `config`, and then those of its files that are wanted.
pub fn decode_config(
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
pub fn inherited(pool: &Rendered, specs: &[Spec]) -> Result<Spec> {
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
