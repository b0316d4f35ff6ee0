//! Makes a node's own layer: the difference between two configs that are placed on the same base.
//!
//! The node's config is the pool's with its own merged over it. So every rule of `place` holds for
//! it, and the layer has only what comes out differently.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bytes::Bytes;

use super::{members, needs_or_unfit, place};
use crate::config::paths;
use crate::config::rendered::Rendered;
use crate::image::archive::{self, Body, Member, Members, Packed, ROOT};
use crate::image::error::Unfit;
use crate::image::facts::Facts;
use crate::image::own_record::{self, OwnRecord};
use crate::image::record::{self, Record};
use crate::image::view::View;

/// A config, fitted to a base.
pub struct Placed {
    record: Record,
    members: Members,
    contents: BTreeMap<String, Bytes>,
    warnings: Vec<String>,
}

pub struct OwnLayer {
    pub record: OwnRecord,
    pub packed: Packed,
    /// By SHA-256, with the pool's.
    pub contents: BTreeMap<String, Bytes>,
    /// Those that the pool's config does not give.
    pub warnings: Vec<String>,
}

/// Fails as [`make`](super::make) does.
pub fn place(
    rendered: &Rendered,
    base: &Facts,
    fetched: &BTreeMap<String, Bytes>,
) -> Result<Placed> {
    let mut view = View::over(base);
    let passwords = place::config(&mut view, rendered, fetched).map_err(needs_or_unfit)?;
    let members = members::of_entries(&view);

    let mut record = Record {
        entries: view.entries,
        passwords,
        kernel_arguments: rendered.kernel_arguments.clone(),
        ..Record::default()
    };
    record.entries.retain(|path, _| !paths::is_volatile(path));

    Ok(Placed {
        record,
        members,
        contents: view.contents,
        warnings: view.warnings,
    })
}

pub fn between(pool: &Placed, node: Placed, base: &Facts) -> Result<OwnLayer> {
    let record = OwnRecord::between(&pool.record, &node.record);
    let mut members = Members::new();

    for (path, member) in &node.members {
        let of_pool = pool.members.get(path);
        check_same_shape(path, of_pool, member)?;

        if of_pool != Some(member) {
            members.insert(path.clone(), member.clone());
        }
    }
    for path in pool.members.keys() {
        if !node.members.contains_key(path) {
            members.extend(removal(path, &node.record, base)?);
        }
    }

    let json = serde_json::to_vec(&record)?;
    members.insert(own_record::PATH.to_owned(), Member::file(json));
    add_declared_parents(&mut members, &node.members);
    members::add_parents(&mut members, base);

    let mut warnings = node.warnings;
    warnings.retain(|warning| !pool.warnings.contains(warning));

    Ok(OwnLayer {
        record,
        packed: archive::pack(&members)?,
        contents: node.contents,
        warnings,
    })
}

/// The hosts' tools do not agree on how a later layer replaces a directory.
fn check_same_shape(path: &str, of_pool: Option<&Member>, own: &Member) -> Result<()> {
    let is_directory = |member: &Member| member.body == Body::Directory;

    if of_pool.is_some_and(|of_pool| is_directory(of_pool) != is_directory(own)) {
        bail!(Unfit(format!(
            "{path} is a directory for only one of the pool and the node; choose another path"
        )));
    }
    Ok(())
}

/// For what the pool's layer has, and the node is not to. A directory may stay.
fn removal(path: &str, node: &Record, base: &Facts) -> Result<Option<(String, Member)>> {
    let is_managed = node
        .entries
        .keys()
        .any(|own| record::carried_at(own) == path);
    if base.get(path).is_some() && !is_managed {
        bail!(Unfit(format!(
            "{path} cannot be as the base has it on one node alone; change it for the pool instead"
        )));
    }

    let whiteout = Member {
        body: Body::Whiteout,
        mode: 0,
        owner: ROOT,
    };
    Ok(Some((path.to_owned(), whiteout)))
}

/// A directory that a config declares keeps that mode and owner in this layer too.
fn add_declared_parents(members: &mut Members, all: &Members) {
    let parents = members.keys().flat_map(|path| paths::ancestors(path));
    let declared: Vec<(String, Member)> = parents
        .filter_map(|parent| Some((parent.to_owned(), all.get(parent)?.clone())))
        .collect();

    members.extend(declared);
}
