//! The next image → the revision that the node would run: its files and kernel arguments.
//!
//! The files are copied into the host's store here, so that applying them needs no network.

use anyhow::{Context, Result, bail, ensure};

use super::journal::LockedJournal;
use super::{built, ownership, refusals};
use crate::api::describe;
use crate::api::node::{BootFallback, Goal};
use crate::config::kernel_arguments;
use crate::config::secrets::Secrets;
use crate::host::Host;
use crate::host::backend::{Backend, Deployment, Refused};
use crate::host::files::{FileState, Files, PASSWORD};
use crate::host::root::{Meta, NotADirectory, Root};
use crate::host::tree::{self, in_tree, record_in};
use crate::image::record::{self, Kind, Record};
use crate::plan::changes;
use crate::plan::daemon::journal::{Revision, Staged};
use crate::plan::kernel_line::{self, Edit};

/// What the next image has, wherever that is read from.
pub struct NextImage<'a> {
    pub record: Option<Record>,
    /// A tree with all of it that lies outside `/etc` and laminate's own files.
    pub system: &'a Root,
    /// What it has for a path of the host. A file's bytes go into the store.
    pub state_at: StateAt<'a>,
}

pub type StateAt<'a> = &'a dyn Fn(&str) -> Result<FileState>;

pub struct Examined {
    /// It has no commit yet.
    pub revision: Revision,
    pub needs_reboot: Option<String>,
    pub kernel_edit: Option<Edit>,
}

/// Also gives the staged deployment its kernel arguments.
pub fn staged(
    locked: &LockedJournal<'_>,
    backend: &dyn Backend,
    goal: &Goal,
    secrets: &Secrets,
) -> Result<Staged> {
    let host = locked.host;
    let mut status = backend.status(host)?;
    let deployment = status.staged.as_ref().unwrap_or(&status.booted);
    let tree = deployment.tree(host)?;

    if *goal != Goal::Original {
        refusals::check_bound_images(backend.name(), &status.booted.tree(host)?, &tree)?;
    }

    let next = NextImage {
        record: match goal {
            Goal::Image(_) => record_in(&tree)?,
            Goal::Original => None,
        },
        system: &tree,
        state_at: &|path| host.node_in(&tree, &in_tree(path), true),
    };
    let examined = revision(locked, &status.booted, goal, &next, secrets)?;

    if let Some(edit) = &examined.kernel_edit {
        backend.set_arguments(host, edit)?;
        status = backend.status(host)?;
    }

    let deployment = status.staged.as_ref().unwrap_or(&status.booted);
    Ok(Staged {
        revision: Revision {
            checksum: deployment.checksum.clone(),
            ..examined.revision
        },
        deployment: status.staged,
        boot_id: host.boot_id()?,
        needs_reboot: examined.needs_reboot,
    })
}

/// Changes nothing on the host but its store.
pub fn revision(
    locked: &LockedJournal<'_>,
    booted: &Deployment,
    goal: &Goal,
    next: &NextImage<'_>,
    secrets: &Secrets,
) -> Result<Examined> {
    let host = locked.host;
    let joined = locked.journal.joined();
    let current = locked.journal.current.as_ref().or(joined);
    let original = locked
        .journal
        .original
        .as_ref()
        .context("the node was not adopted")?;
    let is_restore = *goal == Goal::Original;

    let booted_tree = booted.tree(host)?;
    let record = next.record.as_ref();
    let old_record = current.and_then(|current| current.record.as_ref());

    if !is_restore {
        refusals::check_image(host, &booted_tree, next.system, record)?;
    }

    let mut files = match record {
        Some(record) => managed(host, next.state_at, record, secrets)?,
        None if is_restore => original.files.clone(),
        None => Files::new(),
    };
    make_room(host, current, &mut files)?;
    refusals::check_appends(host, &booted_tree, current, record, &files)?;

    let sides = ownership::Sides {
        current: locked.journal.managed().or(joined),
        next: &files,
        next_record: record,
        original: &original.files,
        in_next_image: next.state_at,
    };
    let handover = ownership::handover(host, &sides)?;
    let sides = built::Sides {
        old: old_record,
        new: record.or(original.record().filter(|_| is_restore)),
        original: &original.files,
        released: &handover.released,
    };
    let built = built::changes(host, next.system, sides)?;

    let mut needs_reboot = match current {
        Some(current) => mismatch(host, booted, current)?,
        None => None,
    };
    let has_same_system = old_record
        .zip(record)
        .is_some_and(|(old, new)| old.lower == new.lower);
    let arguments = kernel_line::decide(kernel_line::Facts {
        line: &host.command_line()?,
        old: current.map_or(&[], |current| &current.kernel_arguments),
        new: record.map_or(&[], |record| &record.kernel_arguments),
        // What could not be read was never applied.
        booted_image: &tree::kernel_arguments(&booted_tree).unwrap_or_default(),
        next_image: &tree::kernel_arguments(next.system)
            .map_err(|error| Refused(describe(&error)))?,
        is_rebooting: needs_reboot.is_some() || !has_same_system,
        has_boot_fallback: host.boot_fallback()? != BootFallback::None,
        original: is_restore.then_some(&original.command_line),
    });
    if arguments.edit.is_some() {
        needs_reboot.get_or_insert_with(|| "the kernel arguments change".to_owned());
    }

    let revision = Revision {
        goal: goal.clone(),
        checksum: String::new(),
        record: record.cloned(),
        kernel_arguments: arguments.managed,
        warnings: [built.warnings, ownership::other_keys(host, &files)?].concat(),
        files,
        released: handover.released,
        displaced: Files::new(),
        restored: handover.restored,
        built: built.files,
        is_void: false,
    };
    if !is_restore {
        refusals::check_clashes(host, &booted_tree, &revision)?;
    }

    Ok(Examined {
        revision,
        needs_reboot,
        kernel_edit: arguments.edit,
    })
}

/// Where a directory is needed, a file or link of laminate's own gives way, and nobody else's.
fn make_room(host: &Host, current: Option<&Revision>, files: &mut Files) -> Result<()> {
    for (key, state) in files {
        let FileState::Parent { meta } = *state else {
            continue;
        };
        if matches!(
            host.node(key, false)?,
            FileState::Absent | FileState::Directory { .. }
        ) {
            continue;
        }

        let managed = current.and_then(|current| current.files.get(key));
        if managed.is_none_or(|own| matches!(own, FileState::Parent { .. })) {
            bail!(Refused(NotADirectory(key.clone()).to_string()));
        }
        *state = FileState::Directory { meta };
    }

    Ok(())
}

/// How the running system differs from `current` beyond its files, if it does.
pub fn mismatch(host: &Host, booted: &Deployment, current: &Revision) -> Result<Option<String>> {
    if !kernel_arguments::satisfied(&host.command_line()?, &[], &current.kernel_arguments) {
        return Ok(Some(
            "the kernel arguments were changed on the host".to_owned(),
        ));
    }

    if booted.checksum == current.checksum {
        return Ok(None);
    }

    let booted_record = record_in(&booted.tree(host)?)?;
    match (&booted_record, &current.record) {
        (Some(booted), Some(current)) if differ_only_live(booted, current) => Ok(None),
        _ => Ok(Some(
            "the host has booted another image than laminate gave it".to_owned(),
        )),
    }
}

/// Whether live changes alone lead from one image to the other.
fn differ_only_live(booted: &Record, current: &Record) -> bool {
    let changes = changes::paths(booted, current);
    let is_live = changes
        .iter()
        .all(|change| change.is_formal() || record::is_writable(change.path));

    booted.lower == current.lower && is_live
}

/// Copies what the record lists into the host's store, and checks it against the record.
fn managed(
    host: &Host,
    state_at: StateAt<'_>,
    record: &Record,
    secrets: &Secrets,
) -> Result<Files> {
    ensure!(
        record.secret_ids().all(|id| secrets.contains_key(id)),
        "the controller has not granted this node the image's secrets"
    );

    let secret = |id: &String| host.keep(secrets.get(id).map_or(&[], |bytes| bytes));
    let mut files = Files::new();
    for (path, entry) in record
        .entries
        .iter()
        .filter(|(path, _)| record::is_writable(path))
    {
        refusals::check_path(path)?;
        let meta = Meta::of(entry);
        let node = match &entry.kind {
            Kind::File { sha256 } => match state_at(path)? {
                FileState::File { sha256: found, .. } if found == *sha256 => FileState::File {
                    sha256: found,
                    meta,
                },
                // An image that was built further on one of laminate's has the last word.
                other => other,
            },
            Kind::Secret { id } => FileState::File {
                sha256: secret(id)?,
                meta,
            },
            Kind::Link { target } => FileState::Link {
                target: target.clone(),
                meta,
            },
            Kind::Directory => FileState::Directory { meta },
            Kind::Parent => FileState::Parent { meta },
            Kind::Absent => FileState::Absent,
        };
        files.insert(path.clone(), node);
    }

    for (user, id) in &record.passwords {
        files.insert(
            format!("{PASSWORD}{user}"),
            FileState::Password {
                sha256: secret(id)?,
            },
        );
    }

    Ok(files)
}
