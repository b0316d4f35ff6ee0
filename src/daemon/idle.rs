//! The step of a node with nothing to apply: it watches its files for drift.
//!
//! `plan::daemon::drift` decides whether a changed file is put back.

use std::time::Instant;

use anyhow::Result;

use super::attempt;
use super::drift::FORCE_FILE;
use super::journal::LockedJournal;
use super::state::{Daemon, Observed, Pause};
use crate::api::some_of;
use crate::plan::daemon::drift::{self, DriftFacts, DriftStep};
use crate::plan::daemon::journal::Revision;
use crate::plan::disruption::{Rules, Step};
use crate::plan::kubelet::{self, KUBELET};

impl Daemon {
    pub(super) fn watch_files(&mut self, observed: &Observed<'_>) -> Result<Pause> {
        let journal = observed.journal;
        let files = journal
            .managed()
            .map(|current| current.files.clone())
            .unwrap_or_default();
        self.watcher.follow(&self.host, &files);

        let step = drift::next(DriftFacts {
            journal,
            setting: self.settings.drift,
            differing: self.host.differing(&files)?,
            mismatch: self.mismatch.as_deref(),
            requested: observed.annotations.repair.as_deref(),
            is_forced: self.host.root.find(FORCE_FILE)?.is_some(),
            since_last_repair: self.repaired.map(|at| at.elapsed()),
        });

        match step {
            DriftStep::Repair { is_asked } => self.repair(observed, is_asked).map(|()| Pause::None),
            DriftStep::Report { drifted, again_in } => {
                self.metrics
                    .drifted
                    .set(drifted.len().try_into().unwrap_or(i64::MAX));
                self.findings.drifted = drifted;
                Ok(again_in.map_or(Pause::Idle, Pause::For))
            }
        }
    }

    fn repair(&mut self, observed: &Observed<'_>, is_asked: bool) -> Result<()> {
        self.repaired = Some(Instant::now());
        let mut locked = LockedJournal::new(&self.host)?;

        if let Some(current) = locked.journal.managed() {
            self.put_back(observed, current)?;
        }

        if is_asked {
            let is_managed = locked.journal.managed().is_some();
            let has_mismatch = self.mismatch.take_if(|_| is_managed).is_some();
            locked
                .journal
                .take_repair(observed.annotations.repair.clone(), has_mismatch);
            self.download_backoff.reset();
            self.host.root.remove(FORCE_FILE)?;
        }

        locked.save()
    }

    fn put_back(&self, observed: &Observed<'_>, current: &Revision) -> Result<()> {
        let changed = attempt::set_files(&self.host, &current.files)?;
        if changed.is_empty() {
            return Ok(());
        }

        let rules = Rules::or_defaults(&self.settings.disruption);
        let steps = super::rules::repair_steps(&self.host, current, &changed, &rules);
        self.take_repair_steps(steps)?;

        self.metrics.repairs.inc();
        self.warn(
            observed.node,
            "DriftRepaired",
            format!("put back {}", some_of(&changed, 10)),
        );
        Ok(())
    }

    fn take_repair_steps(&self, steps: Vec<Step>) -> Result<()> {
        if steps.is_empty() {
            return Ok(());
        }

        let kubelet = kubelet::unit(&self.host.unit_states(&kubelet::UNITS)?).unwrap_or(KUBELET);
        let steps = steps.into_iter().map(|step| step.renamed(KUBELET, kubelet));
        super::steps::take_for_repair(&self.host, steps);
        Ok(())
    }
}
