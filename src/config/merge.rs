//! Checked configs, in order → a rendered config. Later wins, field by field.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;

use super::decode::{Node, NodeKind, OwnerSpec, Spec, Unit};
use super::rendered::{Entry, Kind, Owner, Password, Rendered};
use super::source::{Budget, Fetched};
use super::{Rendering, UnitSwitches, Written, kernel_arguments, paths};

const MAX_ENTRIES: usize = 100_000;

/// The configs that name each key, by their index in merge order.
type Namers = BTreeMap<String, Vec<usize>>;

#[derive(Default)]
struct Merged {
    nodes: BTreeMap<String, Node>,
    units: BTreeMap<String, Unit>,
    namers: Namers,
    rendered: Rendered,
    written: Written,
    warnings: Vec<String>,
}

pub fn merge(specs: Vec<Spec>, fetched: &Fetched, mut budget: Budget) -> Result<Rendering> {
    let (order, titles): (Vec<String>, Vec<String>) = specs
        .iter()
        .map(|spec| (spec.name.clone(), spec.title.clone()))
        .unzip();
    let mut merged = Merged::default();
    for (index, spec) in specs.into_iter().enumerate() {
        merged.add(index, spec);
    }
    let Merged {
        nodes,
        units,
        namers,
        mut rendered,
        mut written,
        mut warnings,
    } = merged;
    ensure!(
        namers.len() <= MAX_ENTRIES,
        "the configs declare {} paths, and the limit is {MAX_ENTRIES}",
        namers.len()
    );
    let blame = |path: &str| {
        let last = namers
            .get(path)
            .and_then(|indices| titles.get(*indices.last()?));
        last.map_or_else(|| path.to_owned(), |title| format!("{title}: {path}"))
    };
    for (path, node) in nodes {
        let entry = entry(node, fetched, &mut budget).with_context(|| blame(&path))?;
        if entry.kind == Kind::Appended(Bytes::new()) {
            warnings.push(format!(
                "{}: has no contents.source, so it keeps the base's bytes or is empty",
                blame(&path)
            ));
        }
        if let Some(advice) = advice_on_appending(&path, &entry.kind) {
            warnings.push(format!("{}: {advice}", blame(&path)));
        }
        rendered.entries.insert(path, entry);
    }
    for unit in units.into_values() {
        if unit.mask == Some(true) && unit.enabled == Some(true) {
            warnings.push(format!(
                "{}: the unit is masked, so enabling it has no effect",
                blame(&unit.path())
            ));
        }
        add_unit(unit, &mut rendered, &mut written);
    }
    check_tree(&rendered, blame)?;
    finish_machine(&mut rendered, &written)?;
    let mut seen = std::collections::BTreeSet::new();
    warnings.retain(|warning| seen.insert(warning.clone()));
    let named = |indices: Vec<usize>| {
        indices
            .into_iter()
            .map(|index| order[index].clone())
            .collect()
    };
    let suppliers = namers
        .into_iter()
        .map(|(path, indices)| (path, named(indices)))
        .collect();
    Ok(Rendering {
        rendered,
        written,
        order,
        suppliers,
        warnings,
    })
}

impl Merged {
    fn add(&mut self, index: usize, spec: Spec) {
        let mut name = |path: String| {
            let indices = self.namers.entry(path).or_default();
            indices.extend(Some(index).filter(|index| indices.last() != Some(index)));
        };
        for node in spec.nodes {
            name(node.path.clone());
            let node = match self.nodes.remove(&node.path) {
                Some(earlier) => overlay(earlier, node),
                None => node,
            };
            self.nodes.insert(node.path.clone(), node);
        }
        for unit in spec.units {
            unit.dropins
                .keys()
                .for_each(|dropin| name(unit.dropin_path(dropin)));
            if unit.contents.is_some() || unit.enabled.is_some() || unit.mask.is_some() {
                name(unit.path());
            }
            overlay_unit(self.units.entry(unit.name.clone()).or_default(), unit);
        }
        for user in spec.users {
            if !user.ssh_keys.is_empty() {
                name(super::SSH_KEYS.to_owned());
            }
            let merged = self.rendered.users.entry(user.name).or_default();
            merged.ssh_keys.extend(user.ssh_keys);
            if let Some(hash) = user.password_hash {
                // An empty hash in /etc/shadow would let anyone in.
                merged.password = Some(hash)
                    .filter(|hash| !hash.is_empty())
                    .map(Password::Hash);
            }
        }
        let written = &mut self.written;
        written.kernel_arguments.extend(spec.kernel_arguments);
        written.extensions.extend(spec.extensions);
        written.fips = written.fips.max(spec.fips);
        if spec.kernel_type.is_some()
            && (is_special(&spec.kernel_type) || !is_special(&written.kernel_type))
        {
            written.kernel_type = spec.kernel_type;
        }
        self.rendered.os_image_url = spec.os_image_url.or(self.rendered.os_image_url.take());
        self.warnings.extend(spec.warnings);
    }
}

/// Installers write these files on each machine, and an append starts from the image's copy.
fn advice_on_appending(path: &str, kind: &Kind) -> Option<String> {
    let instead = match path {
        "/etc/passwd" | "/etc/group" => "declare the account in a file in /etc/sysusers.d",
        "/etc/fstab" => "declare a mount unit",
        _ => return None,
    };
    if !matches!(kind, Kind::Appended(_)) {
        return None;
    }

    Some(format!(
        "this appends to the image's copy, and a node with lines of its own there will refuse it; {instead}"
    ))
}

fn is_special(kernel_type: &Option<String>) -> bool {
    kernel_type
        .as_deref()
        .is_some_and(|kind| !matches!(kind, "" | "default"))
}

/// An entry of another kind replaces the earlier one whole.
fn overlay(earlier: Node, later: Node) -> Node {
    let kind = match (earlier.kind, later.kind) {
        (
            NodeKind::File {
                contents: old,
                append: mut all,
                overwrite: was,
            },
            NodeKind::File {
                contents,
                append,
                overwrite,
            },
        ) => {
            all.extend(append);
            NodeKind::File {
                contents: contents.or(old),
                append: all,
                overwrite: overwrite.or(was),
            }
        }
        (
            NodeKind::Link {
                target: old,
                hard: was,
            },
            NodeKind::Link { target, hard },
        ) => NodeKind::Link {
            target: target.or(old),
            hard: hard.or(was),
        },
        (NodeKind::Directory, NodeKind::Directory) => NodeKind::Directory,
        (_, kind) => return Node { kind, ..later },
    };
    let owner = |old: OwnerSpec, new: OwnerSpec| {
        if new.id.is_some() || new.name.is_some() {
            new
        } else {
            old
        }
    };
    Node {
        path: later.path,
        kind,
        mode: later.mode.or(earlier.mode),
        user: owner(earlier.user, later.user),
        group: owner(earlier.group, later.group),
    }
}

fn overlay_unit(merged: &mut Unit, later: Unit) {
    merged.name = later.name;
    merged.contents = later.contents.or(merged.contents.take());
    merged.enabled = later.enabled.or(merged.enabled);
    merged.mask = later.mask.or(merged.mask);
    for (name, contents) in later.dropins {
        let slot = merged.dropins.entry(name).or_default();
        *slot = contents.or(slot.take());
    }
}

fn entry(node: Node, fetched: &Fetched, budget: &mut Budget) -> Result<Entry> {
    let kind = match node.kind {
        NodeKind::Directory => Kind::Directory,
        NodeKind::Link { target: None, .. } => bail!("the link has no target; add one"),
        NodeKind::Link {
            target: Some(target),
            hard: Some(true),
        } => Kind::HardLink(target),
        NodeKind::Link {
            target: Some(target),
            ..
        } => Kind::Link(target),
        NodeKind::File {
            contents,
            append,
            overwrite,
        } => {
            let replaces = contents.is_some() || (overwrite == Some(true) && append.is_empty());
            let parts = contents
                .into_iter()
                .chain(append)
                .map(|source| source.into_bytes(fetched, budget));
            let mut parts = parts.collect::<Result<Vec<Bytes>>>()?;
            let bytes = if parts.len() == 1 {
                parts.remove(0)
            } else {
                parts.concat().into()
            };
            if replaces {
                Kind::File(bytes)
            } else {
                Kind::Appended(bytes)
            }
        }
    };
    let owner = |spec: OwnerSpec| match (spec.id, spec.name) {
        (Some(id), _) => Some(Owner::Id(id)),
        (None, name) => name.map(|name| {
            if name == "root" {
                Owner::Id(0)
            } else {
                Owner::Name(name)
            }
        }),
    };
    Ok(Entry {
        kind,
        mode: node.mode,
        user: owner(node.user),
        group: owner(node.group),
    }
    .normalised())
}

/// As on an MCO node, a unit wins over a file at its path.
fn add_unit(unit: Unit, rendered: &mut Rendered, written: &mut Written) {
    let mut put = |path: String, kind: Kind| {
        if !matches!(kind, Kind::Absent | Kind::Unmasked) || !rendered.entries.contains_key(&path) {
            rendered.entries.insert(path, Entry::plain(kind));
        }
    };
    let file = |contents: &Option<String>| {
        contents
            .clone()
            .filter(|text| !text.is_empty())
            .map(|text| Kind::File(text.into()))
    };
    match (unit.mask, file(&unit.contents)) {
        (Some(true), _) => put(unit.path(), Kind::Link("/dev/null".to_owned())),
        (_, Some(file)) => put(unit.path(), file),
        (Some(false), None) => put(unit.path(), Kind::Unmasked),
        (None, None) => {}
    }
    for (name, contents) in &unit.dropins {
        put(
            unit.dropin_path(name),
            file(contents).unwrap_or(Kind::Absent),
        );
    }
    if let Some(enabled) = unit
        .enabled
        .filter(|enabled| !(*enabled && unit.mask == Some(true)))
    {
        rendered.enabled.insert(unit.name.clone(), enabled);
    }
    written.units.insert(
        unit.name,
        UnitSwitches {
            enabled: unit.enabled,
            mask: unit.mask == Some(true),
        },
    );
}

/// What can be told without the base: nothing lies beneath a file, and no declared link leads to itself.
fn check_tree(rendered: &Rendered, blame: impl Fn(&str) -> String) -> Result<()> {
    let kind_at = |path: &str| rendered.entries.get(path).map(|entry| &entry.kind);
    for (path, entry) in &rendered.entries {
        let is_file = |above: &&str| {
            matches!(
                kind_at(above),
                Some(Kind::File(_) | Kind::Appended(_) | Kind::HardLink(_))
            )
        };
        if let Some(file) = paths::ancestors(path).find(is_file) {
            bail!(
                "{}: it lies beneath {file}, which is declared as a file; move one of them",
                blame(path)
            );
        }
        if matches!(entry.kind, Kind::Link(_)) {
            let link_at = |path: &str| match kind_at(path) {
                Some(Kind::Link(target)) => Some(target.as_str()),
                _ => None,
            };
            paths::resolve(path, true, link_at).with_context(|| blame(path))?;
        }
    }
    Ok(())
}

fn finish_machine(rendered: &mut Rendered, written: &Written) -> Result<()> {
    rendered
        .users
        .retain(|_, user| !user.ssh_keys.is_empty() || user.password.is_some());
    rendered.kernel_arguments = written
        .kernel_arguments
        .iter()
        .flat_map(|entry| kernel_arguments::split(entry))
        .collect();
    rendered.extensions = written.extensions.iter().cloned().collect();
    rendered.kernel_type = written
        .kernel_type
        .clone()
        .filter(|_| is_special(&written.kernel_type));
    rendered.fips = written.fips == Some(true);
    if let Some(kernel) = rendered
        .kernel_type
        .as_ref()
        .filter(|_| rendered.extensions.contains("kernel-devel"))
    {
        bail!(
            "spec.extensions: kernel-devel is for the default kernel, and spec.kernelType is {kernel}; remove one"
        );
    }
    Ok(())
}
