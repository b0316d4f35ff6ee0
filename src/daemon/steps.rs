//! Takes the steps of a live change around the writing of its files, and takes them back.
//!
//! `attempt` says when. What undoes a step is in the journal before the step is taken.

use anyhow::Result;

use super::health;
use super::journal::LockedJournal;
use crate::api::describe;
use crate::api::node::FailureKind;
use crate::host::Host;
use crate::plan::daemon::journal::{Attempt, Phase};
use crate::plan::disruption::Step;
use crate::plan::health::{Severity, Symptom};

#[derive(Clone, Copy, PartialEq)]
pub enum When {
    BeforeFiles,
    AfterFiles,
}

impl When {
    fn of(step: &Step) -> Self {
        if step.is_before_files() {
            Self::BeforeFiles
        } else {
            Self::AfterFiles
        }
    }
}

/// Takes the steps that are due. Returns those that started or reloaded a unit, or the phase that
/// follows a failure.
pub fn take(
    locked: &mut LockedJournal<'_>,
    attempt: &Attempt,
    steps: &[Step],
    when: When,
) -> Result<Vec<Step>, Box<Phase>> {
    let host = locked.host;
    let mut taken = Vec::new();

    for (index, step) in steps.iter().enumerate() {
        if When::of(step) != when {
            continue;
        }

        if let Err(error) = note_undo(locked, index) {
            return Err(attempt.undoing(FailureKind::Host, &describe(&error)).into());
        }

        match host.take_step(step) {
            Ok(true) => taken.push(step.as_taken()),
            Ok(false) => {}
            Err(error) => return Err(failed(host, attempt, step, &error).into()),
        }
    }

    Ok(taken)
}

fn note_undo(locked: &mut LockedJournal<'_>, index: usize) -> Result<()> {
    let attempt = locked.journal.attempt.as_mut();
    if let Some(procedure) = attempt.and_then(|attempt| attempt.procedure.as_mut()) {
        procedure.note_undo(index, locked.host)?;
    }

    locked.save()
}

fn failed(host: &Host, attempt: &Attempt, step: &Step, error: &anyhow::Error) -> Phase {
    // A validator quotes the line that it refuses.
    let symptom = Symptom {
        severity: Severity::Final,
        message: health::without_secrets(host, attempt, describe(error)),
        unit: step.unit().map(str::to_owned),
    };

    attempt.undoing(
        FailureKind::Check,
        &health::explain(host, attempt, &symptom),
    )
}

/// As [`take`], on the way back, so that each service sees its old files. No failure bars the way.
/// Says whether all went well.
pub fn take_back(host: &Host, attempt: &Attempt, when: When) -> bool {
    let steps = match &attempt.procedure {
        Some(procedure) => procedure.undo_steps(),
        None => attempt.steps.clone().unwrap_or_default(),
    };

    let mut is_whole = true;
    for step in steps {
        // Early in a boot no service runs yet, and one that is asked for would wait for the guard.
        if When::of(&step) != when || !host.is_up() {
            continue;
        }

        if let Some(unit) = step.unit() {
            host.forget_starts(unit);
        }
        if let Err(error) = host.take_step(&step) {
            tracing::warn!("undoing: {}", describe(&error));
            is_whole = false;
        }
    }

    is_whole
}

/// After drift was put back. Only a validator's refusal keeps the other steps from being taken.
pub fn take_for_repair(host: &Host, steps: impl Iterator<Item = Step>) {
    for step in steps {
        let Err(error) = host.take_step(&step) else {
            continue;
        };

        if matches!(step, Step::Validate(_)) {
            // Its own words might quote a secret.
            tracing::warn!("repairing: nothing is reloaded, after a failure to {step}");
            return;
        }
        tracing::warn!("repairing: {}", describe(&error));
    }
}
