//! Decodes Ignition's `storage` section: files, directories and links.
//!
//! A field that a config leaves out stays `None`, so that `merge` can take it from an earlier one.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::contents::source;
use super::mode::mode;
use super::version::Version;
use crate::api::clip;
use crate::config::budget::Budget;
use crate::config::fields::Fields;
use crate::config::paths::{self, MAX_PATH_BYTES};
use crate::config::rendered::Owner;
use crate::config::source::Source;

/// Ignition's word for a file, directory or link. It is not a Kubernetes node.
#[derive(Clone, Debug)]
pub struct Node {
    pub path: String,
    /// Where its config has it, for messages.
    pub pointer: String,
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

pub fn nodes(storage: &mut Fields<'_>, version: Version, budget: &mut Budget) -> Vec<Node> {
    storage.warn_if_given(
        &["disks", "raid", "filesystems", "luks"],
        "an image cannot carry this, so it is not applied; set it up when a machine is installed",
    );

    let mut nodes = storage.list("files", |fields| {
        node(fields, version, |fields| file(fields, version, budget))
    });
    let directories = storage.list("directories", |fields| {
        node(fields, version, |_| NodeKind::Directory)
    });
    let links = storage.list("links", |fields| node(fields, version, link));
    nodes.extend(directories);
    nodes.extend(links);

    if version.is_2() {
        return join_duplicates(nodes);
    }

    nodes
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
    read_kind: impl FnOnce(&mut Fields<'_>) -> NodeKind,
) -> Option<Node> {
    let path = path(fields);
    if version.is_2() {
        check_filesystem(fields);
    }
    // Valid on every kind, though it matters only to a file.
    fields.flag("overwrite");

    let kind = read_kind(fields);
    let mode = match kind {
        NodeKind::Link(_) => None,
        NodeKind::File(_) | NodeKind::Directory => mode(fields, "mode", version),
    };
    let user = fields.object("user", owner);
    let group = fields.object("group", owner);

    Some(Node {
        path: path?,
        pointer: fields.pointer(),
        kind,
        mode,
        user,
        group,
    })
}

fn path(fields: &mut Fields<'_>) -> Option<String> {
    let written = fields.required("path")?;
    let path = fields.check("path", paths::clean(written))?;
    fields.check("path", paths::check_not_reserved(&path))?;

    fields.set_name(&path);
    if paths::is_volatile(&path) {
        fields.warn(
            "path",
            "nothing here will outlive a reboot, so nodes do not get it; use /etc or /var",
        );
    }

    Some(path)
}

fn check_filesystem(fields: &mut Fields<'_>) {
    let problem = match fields.non_empty("filesystem") {
        Some("root") => return,
        Some(other) => format!("{other:?} is not in an image; use root"),
        None => "spec 2.2 requires it; add `filesystem: root`".to_owned(),
    };

    fields.refuse("filesystem", problem);
}

fn file(fields: &mut Fields<'_>, version: Version, budget: &mut Budget) -> NodeKind {
    let contents = fields.object("contents", |contents| source(contents, budget));
    let mut file = File {
        contents,
        append: Vec::new(),
        overwrite: fields.flag("overwrite"),
    };

    if version.is_2() {
        // Here a file without a source is empty, and `append` is a flag on the contents.
        let contents = file.contents.take().unwrap_or(Source::Inline(Bytes::new()));
        if fields.flag("append") == Some(true) {
            file.append.push(contents);
            file.overwrite = Some(false);
        } else {
            file.contents = Some(contents);
        }
    } else {
        file.append = fields.list("append", |item| source(item, budget));
    }

    NodeKind::File(file)
}

fn link(fields: &mut Fields<'_>) -> NodeKind {
    let target = fields.non_empty("target");

    if let Some(target) = target
        && (target.contains(char::is_control) || target.len() > MAX_PATH_BYTES)
    {
        let shown = clip(target, 200);
        let problem =
            format!("{shown:?} holds a control character or exceeds {MAX_PATH_BYTES} bytes");
        fields.refuse("target", problem);
    }

    NodeKind::Link(Link {
        target: target.map(str::to_owned),
        hard: fields.flag("hard"),
    })
}

/// An ID wins over a name.
fn owner(fields: &mut Fields<'_>) -> Option<Owner> {
    let id = fields.number("id");
    let name = fields.non_empty("name");

    match (id, name) {
        (Some(id), _) => Some(Owner::Id(id)),
        (None, Some("root")) => Some(Owner::Id(0)),
        (None, Some(name)) => Some(Owner::Name(name.to_owned())),
        (None, None) => None,
    }
}
