//! How the journal changes over an attempt: from its beginning, until it is confirmed or given up.

use jiff::Timestamp;

use super::{Attempt, Journal, MAX_TRIES, Phase, RecordedFailure, Revision};
use crate::api::node::{FailureKind, Goal};
use crate::plan::host::{FileState, Files};

impl Journal {
    /// Records an attempt at what was staged. Nothing on the host has changed yet.
    pub fn begin(&mut self, attempt: Attempt) {
        self.remember_originals(&attempt.to, &attempt.undo);
        self.staged = None;
        self.attempt = Some(attempt);
    }

    /// Moves the attempt on, in this boot.
    pub fn enter(&mut self, phase: Phase, boot_id: &str) {
        let Some(attempt) = &mut self.attempt else {
            return;
        };

        if attempt.boot_id != boot_id {
            attempt.boots += 1;
            attempt.boot_id = boot_id.to_owned();
        }
        attempt.phase = phase;
    }

    /// Makes the attempt the current revision. Call it only once the node is healthy.
    pub fn confirm(&mut self) {
        let Some(Attempt { mut to, steps, .. }) = self.attempt.take() else {
            return;
        };
        let is_live = steps.is_some();

        // A path that laminate added and has now removed is the node's own again, and no restore's
        // business.
        if let Some(original) = &mut self.original
            && to.goal != Goal::Original
        {
            original
                .files
                .retain(|key, state| *state != FileState::Absent || !to.released.contains_key(key));
        }

        to.built.clear();
        if !is_live {
            to.released.clear();
            to.restored.clear();
        }

        if let Some(Revision {
            goal: Goal::Image(previous),
            ..
        }) = self.current.replace(to)
        {
            // The first is what the bootloader would fall back to, and the second the last
            // revision.
            self.holds.truncate(usize::from(is_live));
            self.holds.push(previous);
        }

        // The pool has moved on, so a return to an image that failed here is a new request.
        self.forgive();
        self.has_failed = false;
    }

    /// Turns round an attempt that is being checked. `doubtful_after` is set if the only evidence
    /// is that the API server was not reached.
    pub fn fail_check(&mut self, message: &str, doubtful_after: Option<Timestamp>) {
        let Some(attempt) = &mut self.attempt else {
            return;
        };
        if attempt.phase != Phase::Checking {
            return;
        }

        // The boot stays as it was, so that an undo can tell whether services have seen the new
        // files.
        let failure = attempt.failure(FailureKind::Check, message);
        attempt.phase = Phase::Undoing(Some(RecordedFailure {
            doubtful_after,
            ..failure
        }));
    }

    /// Call it once a live change's files and steps have been taken back, wholly or not. What that
    /// has left behind goes with a reboot, in the node's next turn.
    pub fn note_undone(&mut self, is_whole: bool) {
        let Some(attempt) = &self.attempt else {
            return;
        };

        let original = self.original.as_mut();
        let joined = original.and_then(|original| original.joined.as_mut());
        let running = self.current.as_mut().or(joined);

        // A boot in between has read the new files.
        if let (Some(procedure), Some(running)) = (&attempt.procedure, running) {
            running.is_void |= !is_whole || attempt.boots > 0 || procedure.needs_reboot_to_undo();
        }
    }

    /// Ends an attempt that has been undone. With no failure, it was only cut short.
    pub fn give_up(&mut self, failure: Option<RecordedFailure>, now: Timestamp) {
        let Some(attempt) = self.attempt.take() else {
            return;
        };

        let mut failure = match failure {
            Some(failure) => failure,
            None if self.count_interruption(&attempt.to.goal) => return,
            None => attempt.failure(
                FailureKind::Host,
                &format!("the node came back on its old revision {MAX_TRIES} times"),
            ),
        };

        // The old revision gets as long to reach the API server as the new one had.
        if failure.doubtful_after.is_some() {
            failure.doubtful_after = Some(attempt.timeout.after(now));
        }

        self.has_failed = true;
        self.remember(failure);
    }

    /// Keeps, for a restore, each path as it was before laminate first touched it.
    fn remember_originals(&mut self, to: &Revision, found: &Files) {
        let Some(original) = &mut self.original else {
            return;
        };
        let record = self
            .current
            .as_ref()
            .and_then(|current| current.record.as_ref());

        for (key, state) in found {
            let is_first_touch = if to.files.contains_key(key) {
                true
            } else if to.built.contains_key(key) {
                // A build's own files go when the build does, unless the node has changed them.
                *state != FileState::Absent
                    && record.is_none_or(|record| !record.built.contains_key(key))
            } else {
                !to.released.contains_key(key)
            };

            if is_first_touch {
                original
                    .files
                    .entry(key.clone())
                    .or_insert_with(|| state.clone());
            }
        }
    }
}
