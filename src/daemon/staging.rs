//! Downloading a goal while the node still serves, and working out what applying it will take.
//!
//! Whatever is staged here is locked, so nothing changes for the node until an attempt begins.

use anyhow::{Context, Result, ensure};

use super::journal::LockedJournal;
use super::{adoption, examine, guard_files, refusals};
use crate::api::describe;
use crate::api::node::{Failure, FailureKind, Goal};
use crate::config::secrets::Secrets;
use crate::host::Host;
use crate::host::backend::{self, Backend, Busy, Deployment, Refused, Source, Stage};
use crate::plan::daemon::journal::{Journal, Original, RecordedFailure, Staged};
use crate::plan::daemon::staging;
use crate::plan::disruption::{Rules, Verdict};
use crate::registry::access::Access;

pub fn stage(
    locked: &mut LockedJournal<'_>,
    backend: &dyn Backend,
    goal: &Goal,
    access: &Access,
    secrets: &Secrets,
) -> Result<()> {
    let host = locked.host;
    let before = backend.status(host)?;
    ensure!(!before.is_busy, Busy(backend.name()));

    match (goal, &before.layering) {
        (Goal::Image(image), Some(layering)) => {
            backend.check_layering(host, layering, image, access)?;
            refusals::check_not_live(&layering.requests)?;
        }
        (Goal::Original, Some(layering)) => {
            refusals::check_restore(layering, locked.journal.original.as_ref())?
        }
        (_, None) => {}
    }

    adoption::adopt(locked, &before)?;
    guard_files::install(host)?;
    locked.journal.staged = None;
    locked.save()?;

    let plain = backend::plain();
    let original = locked
        .journal
        .original
        .as_ref()
        .context("the node was not adopted")?;
    let stager = match goal {
        Goal::Image(image) => {
            backend.stage(
                host,
                &Stage {
                    source: &Source::Image(image.clone()),
                    access,
                },
            )?;
            backend
        }
        Goal::Original => {
            stage_original(host, backend, original, access)?;
            if original.origin.is_some() {
                &plain
            } else {
                backend
            }
        }
    };

    let mut staged = match examine::staged(locked, stager, goal, secrets) {
        Ok(staged) => staged,
        Err(error) => {
            // What is refused must not stay staged.
            backend.discard(host)?;
            remember_refusal(locked, goal, &error)?;
            return Err(error);
        }
    };
    if before.layering.is_some() {
        staged.needs_reboot.get_or_insert_with(|| {
            "the image's packages take the place of layered ones".to_owned()
        });
    }

    locked.journal.staged = Some(staged);
    locked.save()
}

/// Finding this out took a download, so it is not tried again until someone asks.
fn remember_refusal(
    locked: &mut LockedJournal<'_>,
    goal: &Goal,
    error: &anyhow::Error,
) -> Result<()> {
    if !error.is::<Refused>() {
        return Ok(());
    }

    let message = format!(
        "{}; after a change on the host, run `laminate repair`",
        describe(error)
    );
    let failure = Failure {
        goal: goal.clone(),
        kind: FailureKind::Refused,
        message,
    };
    locked.journal.remember(RecordedFailure {
        failure,
        doubtful_after: None,
    });
    locked.save()
}

/// The very commit that the node had, with the origin file that says what it follows and how that
/// is verified. A node that an earlier release adopted has no record of that file.
fn stage_original(
    host: &Host,
    backend: &dyn Backend,
    original: &Original,
    access: &Access,
) -> Result<()> {
    let source = original.source.as_ref().context(Refused(
        "what the node first ran cannot be had again".to_owned(),
    ))?;
    let stage = Stage { source, access };
    let Some(origin) = &original.origin else {
        return backend.stage(host, &stage);
    };

    // The tool needs an image's layers too, even where laminate has held the commit.
    match source {
        Source::Image(_) => backend.stage(host, &stage)?,
        Source::Commit { .. } => backend.discard(host)?,
    }

    let status = backend.status(host)?;
    let checksum = match (&original.layered_commit, source) {
        (Some(checksum), _) | (None, Source::Commit { checksum, .. }) => checksum,
        (None, Source::Image(_)) => &status.staged.as_ref().unwrap_or(&status.booted).checksum,
    };

    let commit = Deployment {
        checksum: checksum.clone(),
        ..status.booted.clone()
    };
    backend::stage_commit(host, &commit, Some(origin), None)
}

/// What applying the staged goal takes, on this host as it is now.
pub fn verdict(host: &Host, journal: &Journal, staged: &Staged, rules: &Rules) -> Result<Verdict> {
    let by_rules = super::rules::verdict(host, journal, &staged.revision, rules)?;

    Ok(staging::verdict(staged, by_rules))
}
