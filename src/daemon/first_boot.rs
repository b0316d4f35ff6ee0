//! Moving a new machine to its pool's image before it joins, with no cluster.
//!
//! The unit that `laminate ignition` prints runs this in each boot until it has arrived.
//! `plan::daemon::first_boot` decides. No journal is left, so the daemon later adopts the machine
//! like one that was installed from the image.

use anyhow::{Context, Result, bail};
use tokio::task::block_in_place;

use super::{attempt, built, journal, ownership, refusals};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::api::versioned;
use crate::host::backend::{self, Backend, Source, Stage};
use crate::host::files::{FileState, Files};
use crate::host::root::{Meta, Root};
use crate::host::tree::{self, in_tree, record_in};
use crate::host::{Host, STATE};
use crate::image::record::{self, Record};
use crate::plan::daemon::first_boot::{self, FirstBootStep, Note, VERSION};
use crate::plan::daemon::joining;
use crate::plan::daemon::journal::MAX_TRIES;
use crate::plan::kernel_line;
use crate::registry::access::Access;
use crate::registry::signing::Verifier;

pub struct Job {
    pub image: Name,
    pub access: Access,
    /// With any, one of them must have signed the image.
    pub public_keys: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Arrived,
    /// The image boots next, and the caller reboots.
    Staged,
}

pub async fn run(host: &Host, job: &Job) -> Result<Outcome> {
    let backend = backend::detect(host)
        .context("this machine has not booted with rpm-ostree, bootc or ostree")?;
    let backend = backend.as_ref();

    if journal::read(host)?.original.is_some() {
        tracing::info!("this machine has joined already, and is its daemon's to change");
        return Ok(Outcome::Arrived);
    }
    host.end_pull()?;

    let booted = block_in_place(|| backend.status(host))?.booted;
    let note = read_note(host)?;
    match first_boot::next(note.as_ref(), &booted.checksum, &host.command_line()?) {
        FirstBootStep::Finish => {}
        FirstBootStep::GiveUp => bail!(gave_up(host)),
        FirstBootStep::Stage { reboots } => {
            let image = find_image(host, job).await?;
            let outcome = block_in_place(|| stage(host, backend, &image, &job.access, reboots))?;
            if outcome == Outcome::Staged {
                return Ok(outcome);
            }
        }
    }

    block_in_place(|| finish(host, &booted.tree(host)?))?;
    Ok(Outcome::Arrived)
}

/// The tag is read once, so that what is pulled is what was checked.
async fn find_image(host: &Host, job: &Job) -> Result<ImageRef> {
    let registry = host.registry(&job.access)?;

    let image = registry.resolve(&job.image).await?;
    if let Some(verifier) = Verifier::new(&job.public_keys)? {
        verifier.verify(&registry, &image).await?;
    }
    Ok(image)
}

/// What is refused stays staged and locked, so that the next try downloads nothing.
fn stage(
    host: &Host,
    backend: &dyn Backend,
    image: &ImageRef,
    access: &Access,
    reboots: u32,
) -> Result<Outcome> {
    tracing::info!("staging {image}");
    host.make_state_directory()?;
    if let Some(layering) = backend.status(host)?.layering {
        backend.check_layering(host, &layering, image, access)?;
    }
    let source = &Source::Image(image.clone());
    backend.stage(host, &Stage { source, access })?;

    let status = backend.status(host)?;
    let next = status.staged.as_ref().unwrap_or(&status.booted);
    let (booted_tree, next_tree) = (status.booted.tree(host)?, next.tree(host)?);
    let record = record_in(&next_tree)?.unwrap_or_default();
    let files = files_of(host, &next_tree, &record)?;

    refusals::check_image(host, &booted_tree, &next_tree, Some(&record))?;
    refusals::check_bound_images(backend.name(), &booted_tree, &next_tree)?;
    refusals::check_appends(host, &booted_tree, None, Some(&record), &files)?;

    let is_other_image = next.checksum != status.booted.checksum;
    let arguments = kernel_line::decide(kernel_line::Facts {
        line: &host.command_line()?,
        old: &record_in(&booted_tree)?
            .unwrap_or_default()
            .kernel_arguments,
        new: &record.kernel_arguments,
        booted_image: &tree::kernel_arguments(&booted_tree).unwrap_or_default(),
        next_image: &tree::kernel_arguments(&next_tree)?,
        is_rebooting: is_other_image,
        // Nobody counts these boots, so a panic must not reboot.
        has_boot_fallback: false,
        original: None,
    });
    if let Some(edit) = &arguments.edit {
        backend.set_arguments(host, edit)?;
    }

    let changed = host.converge(&beyond_the_merge(host, &booted_tree, files)?)?;
    let needs_boot = changed.iter().any(|path| !record::is_in_var(path));
    if !is_other_image && arguments.edit.is_none() && !needs_boot {
        backend.discard(host)?;
        return Ok(Outcome::Arrived);
    }

    let note = Note {
        version: VERSION,
        checksum: next.checksum.clone(),
        kernel_arguments: arguments.managed,
        reboots: reboots + 1,
    };
    let bytes = serde_json::to_vec(&note)?;
    host.write(&note_path(), &bytes[..], Meta::root(0o600))?;

    if host.has_staged() {
        host.unlock_staged()?;
    }
    Ok(Outcome::Staged)
}

/// In the first boot of the image, whose SELinux policy and CA anchors now count.
fn finish(host: &Host, booted_tree: &Root) -> Result<()> {
    let record = record_in(booted_tree)?.unwrap_or_default();
    let files = files_of(host, booted_tree, &record)?;
    host.converge(&files)?;

    let all = files.keys().chain(record.built.keys());
    let paths: Vec<&str> = all.map(String::as_str).collect();
    host.relabel(&paths)?;
    attempt::refresh_trust_or_warn(host);

    host.sweep(std::iter::empty())?;
    host.root.remove(&note_path())?;
    tracing::info!("this machine runs its pool's image");
    Ok(())
}

/// All that the image wants in `/etc` and `/var`, but for its secrets. The bytes go into the store.
fn files_of(host: &Host, tree: &Root, record: &Record) -> Result<Files> {
    let sides = built::Sides {
        old: None,
        new: Some(record),
        original: &Files::new(),
        released: &Files::new(),
    };
    let mut files = built::changes(host, tree, sides)?.files;

    for (path, mut state) in joining::declared(record) {
        refusals::check_path(&path)?;

        if let FileState::File { sha256, .. } = &state {
            let found = host.node_in(tree, &in_tree(&path), true)?;
            let is_as_listed =
                matches!(&found, FileState::File { sha256: hash, .. } if hash == sha256);

            // An image that was built further on one of laminate's has the last word.
            if !is_as_listed {
                state = found;
            }
        }
        files.insert(path, state);
    }

    Ok(files)
}

/// Those that the reboot would not put right: ostree leaves `/var` alone, and in `/etc` it keeps
/// what Ignition or a person has written.
fn beyond_the_merge(host: &Host, booted_tree: &Root, files: Files) -> Result<Files> {
    let mut left = Files::new();

    for (path, state) in files {
        if !ownership::is_images(host, booted_tree, &path, &host.node(&path, false)?)? {
            left.insert(path, state);
        }
    }
    Ok(left)
}

fn gave_up(host: &Host) -> String {
    let reason = host.finalisation_failure();
    let reason = reason.map_or(String::new(), |reason| format!(": {reason}"));

    format!(
        "{MAX_TRIES} reboots have not brought this machine to its image{reason}; mend that, and \
         delete {} to try again",
        note_path()
    )
}

fn read_note(host: &Host) -> Result<Option<Note>> {
    let path = note_path();
    let bytes = host.root.read(&path)?;

    bytes
        .map(|bytes| versioned(&path, VERSION, &bytes))
        .transpose()
}

fn note_path() -> String {
    format!("{STATE}/first-boot.json")
}
