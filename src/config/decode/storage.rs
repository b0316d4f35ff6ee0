//! Decodes Ignition's `storage` section: files, directories and links.
//!
//! A field that a config leaves out stays `None`, so that `merge` can take it from an earlier one.

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::Bytes;

use super::contents::source;
use super::fields::Fields;
use super::mode::mode;
use super::version::Version;
use crate::api::clip;
use crate::config::budget::Budget;
use crate::config::paths::{self, MAX_PATH_BYTES};
use crate::config::rendered::Owner;
use crate::config::source::Source;

/// Ignition's word for a file, directory or link. It is not a Kubernetes node.
#[derive(Clone, Debug)]
pub struct Node {
    pub path: String,
    pub kind: NodeKind,
    pub mode: Option<u32>,
    pub user: Option<Owner>,
    pub group: Option<Owner>,
}

#[derive(Clone, Debug)]
pub enum NodeKind {
    File(File),
    Directory,
    Link(Link),
}

#[derive(Clone, Debug)]
pub struct File {
    pub contents: Option<Source>,
    pub append: Vec<Source>,
    pub overwrite: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct Link {
    pub target: Option<String>,
    pub hard: Option<bool>,
}

impl Node {
    pub fn sources(&self) -> Vec<&Source> {
        match &self.kind {
            NodeKind::File(file) => file.contents.iter().chain(&file.append).collect(),
            NodeKind::Directory | NodeKind::Link(_) => Vec::new(),
        }
    }
}

pub fn nodes(
    storage: &mut Fields<'_>,
    version: Version,
    title: &str,
    budget: &mut Budget,
) -> Result<Vec<Node>> {
    storage.warn_if_given(
        &["disks", "raid", "filesystems", "luks"],
        "an image cannot carry this, so it is not applied; set it up when a machine is installed",
    );

    let mut nodes = storage.list("files", |fields| {
        node(fields, version, |fields| {
            file(fields, version, title, budget)
        })
    })?;
    let directories = storage.list("directories", |fields| {
        node(fields, version, |_| Ok(NodeKind::Directory))
    })?;
    let links = storage.list("links", |fields| node(fields, version, link))?;
    nodes.extend(directories);
    nodes.extend(links);

    if version.is_2() {
        return Ok(join_duplicates(nodes));
    }

    Ok(nodes)
}

/// Spec 2.2 may name a path twice, and writes each entry in turn: a later one replaces, or appends.
fn join_duplicates(nodes: Vec<Node>) -> Vec<Node> {
    let mut by_path: BTreeMap<String, Node> = BTreeMap::new();

    for node in nodes {
        if let Some(earlier) = by_path.get_mut(&node.path)
            && let NodeKind::File(earlier_file) = &mut earlier.kind
            && let NodeKind::File(file) = &node.kind
            && file.contents.is_none()
        {
            earlier_file.append.extend_from_slice(&file.append);
            earlier.mode = node.mode.or(earlier.mode);
            earlier.user = node.user.or(earlier.user.take());
            earlier.group = node.group.or(earlier.group.take());
        } else {
            by_path.insert(node.path.clone(), node);
        }
    }

    by_path.into_values().collect()
}

/// Reads the fields that all kinds share, and leaves the others to `read_kind`.
fn node(
    fields: &mut Fields<'_>,
    version: Version,
    read_kind: impl FnOnce(&mut Fields<'_>) -> Result<NodeKind>,
) -> Result<Node> {
    let path = path(fields)?;
    if version.is_2() {
        check_filesystem(fields)?;
    }
    // Valid on every kind, though it matters only to a file.
    fields.flag("overwrite")?;

    let kind = read_kind(fields)?;
    let mode = match kind {
        NodeKind::Link(_) => None,
        NodeKind::File(_) | NodeKind::Directory => mode(fields, version)?,
    };

    Ok(Node {
        path,
        kind,
        mode,
        user: fields.object("user", owner)?,
        group: fields.object("group", owner)?,
    })
}

fn path(fields: &mut Fields<'_>) -> Result<String> {
    let written = fields.required("path")?;
    let path = paths::clean(written).map_err(|error| fields.error("path", error))?;
    paths::check_not_reserved(&path).map_err(|error| fields.error("path", error))?;

    fields.set_name(&path);
    if paths::is_volatile(&path) {
        fields.warn(
            "path",
            "nothing here will outlive a reboot, so nodes do not get it; use /etc or /var",
        );
    }

    Ok(path)
}

fn check_filesystem(fields: &mut Fields<'_>) -> Result<()> {
    let problem = match fields.non_empty("filesystem")? {
        Some("root") => return Ok(()),
        Some(other) => format!("{other:?} is not in an image; use root"),
        None => "spec 2.2 requires it; add `filesystem: root`".to_owned(),
    };

    Err(fields.error("filesystem", problem))
}

fn file(
    fields: &mut Fields<'_>,
    version: Version,
    title: &str,
    budget: &mut Budget,
) -> Result<NodeKind> {
    let contents = fields.object("contents", |contents| source(contents, title, budget))?;
    let mut file = File {
        contents,
        append: Vec::new(),
        overwrite: fields.flag("overwrite")?,
    };

    if version.is_2() {
        // Here a file without a source is empty, and `append` is a flag on the contents.
        let contents = file.contents.take().unwrap_or(Source::Inline(Bytes::new()));
        if fields.flag("append")? == Some(true) {
            file.append.push(contents);
            file.overwrite = Some(false);
        } else {
            file.contents = Some(contents);
        }
    } else {
        let sources = fields.list("append", |item| source(item, title, budget))?;
        file.append = sources.into_iter().flatten().collect();
    }

    Ok(NodeKind::File(file))
}

fn link(fields: &mut Fields<'_>) -> Result<NodeKind> {
    let target = fields.non_empty("target")?;

    if let Some(target) = target
        && (target.contains(char::is_control) || target.len() > MAX_PATH_BYTES)
    {
        let shown = clip(target, 200);
        let problem =
            format!("{shown:?} holds a control character or exceeds {MAX_PATH_BYTES} bytes");
        return Err(fields.error("target", problem));
    }

    Ok(NodeKind::Link(Link {
        target: target.map(str::to_owned),
        hard: fields.flag("hard")?,
    }))
}

/// An ID wins over a name.
fn owner(fields: &mut Fields<'_>) -> Result<Option<Owner>> {
    let id = fields.number("id")?;
    let name = fields.non_empty("name")?;

    Ok(match (id, name) {
        (Some(id), _) => Some(Owner::Id(id)),
        (None, Some("root")) => Some(Owner::Id(0)),
        (None, Some(name)) => Some(Owner::Name(name.to_owned())),
        (None, None) => None,
    })
}
