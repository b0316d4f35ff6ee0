//! Ignition's rules for two configs that name the same path or unit.
//!
//! The later one wins in each field that it sets, and inherits the others.

use crate::config::decode::{File, Link, Node, NodeKind, Unit};

/// A node of another kind replaces the earlier one whole.
pub fn node(earlier: Node, later: Node) -> Node {
    let kind = match (earlier.kind, later.kind) {
        (NodeKind::File(earlier), NodeKind::File(later)) => NodeKind::File(file(earlier, later)),
        (NodeKind::Link(earlier), NodeKind::Link(later)) => NodeKind::Link(link(earlier, later)),
        (NodeKind::Directory, NodeKind::Directory) => NodeKind::Directory,
        (_, kind) => return Node { kind, ..later },
    };

    Node {
        path: later.path,
        pointer: later.pointer,
        kind,
        mode: later.mode.or(earlier.mode),
        user: later.user.or(earlier.user),
        group: later.group.or(earlier.group),
    }
}

pub fn unit(earlier: Unit, later: Unit) -> Unit {
    let mut dropins = earlier.dropins;
    for (name, contents) in later.dropins {
        let inherited = dropins.remove(&name).flatten();
        dropins.insert(name, contents.or(inherited));
    }

    Unit {
        name: later.name,
        pointer: later.pointer,
        contents: later.contents.or(earlier.contents),
        enabled: later.enabled.or(earlier.enabled),
        mask: later.mask.or(earlier.mask),
        dropins,
    }
}

fn file(earlier: File, later: File) -> File {
    let mut append = earlier.append;
    append.extend(later.append);

    File {
        contents: later.contents.or(earlier.contents),
        append,
        overwrite: later.overwrite.or(earlier.overwrite),
    }
}

fn link(earlier: Link, later: Link) -> Link {
    Link {
        target: later.target.or(earlier.target),
        hard: later.hard.or(earlier.hard),
    }
}
