//! Downloading a goal while the node still serves, and working out what applying it will take.

use std::collections::BTreeSet;
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};

use super::adoption;
use super::journal::{Journal, Open, Original, Revision, Staged};
use crate::api::disruption::Disruption;
use crate::api::node::Goal;
use crate::api::some_of;
use crate::config::secrets::Secrets;
use crate::config::{kernel_arguments, paths};
use crate::host::Host;
use crate::host::backend::{Arguments, Backend, Busy, Deployment, Refused, Source, Stage};
use crate::host::files::{Files, Node, PASSWORD};
use crate::host::root::{Meta, NotADirectory, Root};
use crate::image::record::{self, Kind, Record};
use crate::plan::changes;
use crate::plan::disruption::{self, REGISTRIES_CONF, Rules, Side, Verdict};
use crate::registry::access::Access;

pub fn stage(
    open: &mut Open<'_>,
    backend: &dyn Backend,
    goal: &Goal,
    access: &Access,
    secrets: &Secrets,
) -> Result<()> {
    let host = open.host;
    let before = backend.status(host)?;
    ensure!(!before.is_busy, Busy(backend.name()));
    ensure!(
        before.local_changes.is_empty(),
        Refused(format!(
            "the host has packages of its own ({}); add them to spec.packages, and run `rpm-ostree reset` on the host",
            some_of(&before.local_changes, 10)
        ))
    );
    adoption::adopt(open, &before)?;
    adoption::install_guard(host)?;
    open.journal.staged = None;
    open.save()?;
    let original = open.journal.original.clone().context("the node was not adopted")?;
    let source = match goal {
        Goal::Image(image) => Source::Image(image.clone()),
        Goal::Original => {
            original.source.clone().ok_or_else(|| Refused("what the node first ran cannot be had again".to_owned()))?
        }
    };
    backend.stage(host, &Stage { source: &source, access })?;
    // What is refused must not stay staged.
    let staged =
        examine(open, backend, goal, &original, secrets).or_else(|error| backend.discard(host).and(Err(error)))?;
    open.journal.staged = Some(staged);
    open.save()
}

/// Stages again a revision that was applied live, after a crash or another staging took its deployment.
pub fn restage_current(open: &mut Open<'_>, backend: &dyn Backend, access: &Access) -> Result<()> {
    let Some(Revision { goal: Goal::Image(image), checksum, .. }) = open.journal.current.clone() else { return Ok(()) };
    let status = backend.status(open.host)?;
    open.journal.staged = None;
    open.save()?;
    match status.staged.map(|staged| staged.checksum == checksum) {
        Some(true) => {}
        None if status.booted.checksum == checksum => return Ok(()),
        Some(false) if status.booted.checksum == checksum => return backend.discard(open.host),
        _ => backend.stage(open.host, &Stage { source: &Source::Image(image), access })?,
    }
    open.host.unlock_staged()
}

fn examine(
    open: &Open<'_>,
    backend: &dyn Backend,
    goal: &Goal,
    original: &Original,
    secrets: &Secrets,
) -> Result<Staged> {
    let (host, current) = (open.host, open.journal.current.as_ref());
    let mut status = backend.status(host)?;
    let tree = status.staged.as_ref().unwrap_or(&status.booted).tree(host)?;
    let record = if *goal == Goal::Original { None } else { record_in(&tree)? };
    if record.as_ref().is_some_and(|record| record.fips) && !host.is_fips()? {
        bail!(Refused(
            "spec.fips is true, and this host was not installed in FIPS mode; reinstall it, or remove that field"
                .to_owned()
        ));
    }
    let old = current.map_or(&[][..], |current| &current.kernel_arguments);
    let (new, mut files) = match (&record, goal) {
        (Some(record), _) => (record.kernel_arguments.clone(), managed(host, &tree, record, secrets)?),
        // Of laminate's arguments, those that the node had of its own stay.
        (None, Goal::Original) => (
            old.iter().filter(|argument| original.command_line.contains(argument)).cloned().collect(),
            original.files.clone(),
        ),
        (None, Goal::Image(_)) => (Vec::new(), Files::new()),
    };
    make_room(host, current, &mut files)?;
    let released = released(host, &tree, current, &files)?;
    let mut needs_reboot =
        current.and_then(|current| mismatch(host, &status.booted, current).transpose()).transpose()?;
    if !kernel_arguments::satisfied(&host.command_line()?, old, &new) {
        backend.set_arguments(host, Arguments { old, new: &new })?;
        status = backend.status(host)?;
        needs_reboot.get_or_insert_with(|| "the kernel arguments change".to_owned());
    }
    let checksum = status.staged.as_ref().unwrap_or(&status.booted).checksum.clone();
    let revision =
        Revision { goal: goal.clone(), checksum, record, kernel_arguments: new, files, released, is_void: false };
    Ok(Staged { revision, deployment: status.staged, boot_id: host.boot_id()?, needs_reboot })
}

/// Where a directory is needed, a file or link of laminate's own gives way, and nobody else's.
fn make_room(host: &Host, current: Option<&Revision>, files: &mut Files) -> Result<()> {
    for (key, node) in files {
        let Node::Parent { meta } = *node else { continue };
        match host.node(key, false)? {
            Node::Absent | Node::Directory { .. } => {}
            _ if current.is_some_and(|current| {
                current.files.get(key).is_some_and(|own| !matches!(own, Node::Parent { .. }))
            }) =>
            {
                *node = Node::Directory { meta }
            }
            _ => bail!(Refused(NotADirectory(key.clone()).to_string())),
        }
    }
    Ok(())
}

/// How the running system differs from `current` beyond its files, if it does.
pub fn mismatch(host: &Host, booted: &Deployment, current: &Revision) -> Result<Option<String>> {
    if !kernel_arguments::satisfied(&host.command_line()?, &[], &current.kernel_arguments) {
        return Ok(Some("the kernel arguments were changed on the host".to_owned()));
    }
    let same_system = |booted: &Record, current: &Record| {
        booted.lower == current.lower
            && changes::paths(booted, current)
                .iter()
                .all(|change| change.is_formal() || record::is_writable(change.path))
    };
    let is_right = booted.checksum == current.checksum
        || record_in(&booted.tree(host)?)?
            .zip(current.record.as_ref())
            .is_some_and(|(booted, current)| same_system(&booted, current));
    Ok((!is_right).then(|| "the host has booted another image than laminate gave it".to_owned()))
}

pub fn verdict(host: &Host, journal: &Journal, staged: &Staged, rules: &Rules) -> Result<Verdict> {
    let wanted = staged.revision.wanted();
    let running = host.root.read(REGISTRIES_CONF)?.unwrap_or_default();
    let mut next = Vec::new();
    if let Some(Node::File { sha256, .. }) = wanted.get(REGISTRIES_CONF) {
        host.stored(sha256)?.read_to_end(&mut next)?;
    }
    let differing = host.differing(&wanted)?;
    let old =
        Side { record: journal.current.as_ref().and_then(|current| current.record.as_ref()), registries: &running };
    let new = Side { record: staged.revision.record.as_ref(), registries: &next };
    let verdict = disruption::decide(old, new, rules, &differing.iter().map(String::as_str).collect());
    Ok(match &staged.needs_reboot {
        _ if staged.revision.goal == Goal::Original => Verdict::reboot("the node returns to its original image"),
        Some(reason) if verdict.disruption != Disruption::Reboot => Verdict::reboot(reason),
        _ => verdict,
    })
}

pub fn record_in(tree: &Root) -> Result<Option<Record>> {
    let bytes = tree.read(record::PATH)?;
    bytes.map(|bytes| Record::parse(&bytes).map_err(|error| Refused(crate::api::describe(&error)).into())).transpose()
}

/// Where a deployment's tree holds what belongs at `path`.
pub fn in_tree(path: &str) -> String {
    if paths::within(path, "/etc") { format!("/usr{path}") } else { record::carried_at(path) }
}

/// Copies what the record lists into the host's store, and checks it against the record.
fn managed(host: &Host, tree: &Root, record: &Record, secrets: &Secrets) -> Result<Files> {
    ensure!(
        record.secret_ids().all(|id| secrets.contains_key(id)),
        "the controller has not granted this node the image's secrets"
    );
    let secret = |id: &String| host.keep(secrets.get(id).map_or(&[], |bytes| bytes));
    let mut files = Files::new();
    for (path, entry) in record.entries.iter().filter(|(path, _)| record::is_writable(path)) {
        let is_sound = paths::clean(path).is_ok_and(|clean| clean == *path) && paths::check_not_reserved(path).is_ok();
        ensure!(is_sound, Refused(format!("the image's record names {path:?}, which no config may")));
        let meta = Meta { mode: entry.mode, uid: entry.uid, gid: entry.gid };
        let node = match &entry.kind {
            Kind::File { sha256 } => match host.node_in(tree, &in_tree(path), true)? {
                Node::File { sha256: found, .. } if found == *sha256 => Node::File { sha256: found, meta },
                // An image that was built further on one of laminate's has the last word.
                other => other,
            },
            Kind::Secret { id } => Node::File { sha256: secret(id)?, meta },
            Kind::Link { target } => Node::Link { target: target.clone(), meta },
            Kind::Directory => Node::Directory { meta },
            Kind::Parent => Node::Parent { meta },
            Kind::Absent => Node::Absent,
        };
        files.insert(path.clone(), node);
    }
    for (user, id) in &record.passwords {
        files.insert(format!("{PASSWORD}{user}"), Node::Password { sha256: secret(id)? });
    }
    Ok(files)
}

/// What `current` answers for and the next revision does not, as the next image has it.
fn released(host: &Host, tree: &Root, current: Option<&Revision>, next: &Files) -> Result<Files> {
    let Some(current) = current.filter(|current| current.goal != Goal::Original) else { return Ok(Files::new()) };
    let mut keys: BTreeSet<&str> = current
        .files
        .iter()
        .filter(|(_, node)| !matches!(node, Node::Parent { .. }))
        .map(|(key, _)| key.as_str())
        .collect();
    // To ostree, a path released live is a local change until a reboot. It follows the image until someone else writes it.
    for (key, node) in &current.released {
        if key.starts_with("/etc/") && host.has(key, node)? {
            keys.insert(key);
        }
    }
    let mut released = Files::new();
    for key in keys.into_iter().filter(|key| !next.contains_key(*key)) {
        let node = match key.starts_with(PASSWORD) {
            true => Node::Password { sha256: host.keep(Host::NO_PASSWORD.as_bytes())? },
            false => host.node_in(tree, &in_tree(key), true)?,
        };
        released.insert(key.to_owned(), node);
        // Directories of /etc that were there only for this path go with it, once they are empty.
        for above in paths::ancestors(key).filter(|above| above.starts_with("/etc/") && !next.contains_key(*above)) {
            if tree.find(&in_tree(above))?.is_none() {
                released.insert(above.to_owned(), Node::Absent);
            }
        }
    }
    Ok(released)
}
