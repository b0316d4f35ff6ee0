//! A node with nothing to apply: it keeps its deployment in step with its files, and watches for drift.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio::task::block_in_place;

use super::drift::FORCE_FILE;
use super::journal::{Journal, LockedJournal};
use super::pass::Seen;
use super::{DOWNLOAD_LIMIT, Daemon, Pause, attempt, credentials, examine, staging};
use crate::api::layered_pool::Drift;
use crate::api::node::Goal;
use crate::api::{describe, some_of};
use crate::plan::disruption::{self, Rules};
use crate::plan::kubelet::{self, KUBELET};

/// Keeps a fight with a process that rewrites a file from spinning.
const REPAIR_PAUSE: Duration = Duration::from_secs(5);

impl Daemon {
    pub(super) async fn rest(&mut self, seen: &Seen<'_>, journal: &Journal) -> Result<Pause> {
        // Settling may take a download, and the pool's rollback must not wait for that.
        if !self.is_settled && !journal.failures.is_empty() {
            self.publish(seen.node, seen.annotations, journal).await?;
        }

        if !std::mem::replace(&mut self.is_settled, true) && journal.original.is_some() {
            // The files are right without it, so a failure only waits for the next revision.
            self.settle(seen, journal)
                .await
                .unwrap_or_else(|error| tracing::warn!("settling: {}", describe(&error)));
            return Ok(Pause::None);
        }
        self.watch_files(seen, journal).await
    }

    async fn settle(&mut self, seen: &Seen<'_>, journal: &Journal) -> Result<()> {
        let Some(current) = &journal.current else {
            return block_in_place(|| {
                let mut open = LockedJournal::new(&self.host)?;
                open.journal.staged = None;
                open.save()?;

                let is_layered = seen.backend.status(&self.host)?.layering.is_some();
                if is_layered {
                    Ok(())
                } else {
                    seen.backend.discard(&self.host)
                }
            });
        };
        self.mismatch = block_in_place(|| {
            examine::mismatch(
                &self.host,
                &seen.backend.status(&self.host)?.booted,
                current,
            )
        })?;
        if self.mismatch.is_some() {
            return Ok(());
        }
        self.heartbeat.next_within(DOWNLOAD_LIMIT);
        let access = credentials::access(&self.cluster, &self.host, &Goal::Original).await?;
        block_in_place(|| {
            let mut open = LockedJournal::new(&self.host)?;
            super::adoption::install_guard(&self.host)?;
            staging::restage_current(&mut open, seen.backend, &access)
        })
    }

    pub(super) async fn watch_files(
        &mut self,
        seen: &Seen<'_>,
        journal: &Journal,
    ) -> Result<Pause> {
        let current = journal
            .current
            .as_ref()
            .filter(|current| current.goal != Goal::Original);
        let files = current
            .map(|current| current.files.clone())
            .unwrap_or_default();
        self.watcher.follow(&self.host, &files);
        let mut drifted = block_in_place(|| self.host.differing(&files))?;
        let is_forced = self.host.root.find(FORCE_FILE)?.is_some();
        let is_asked = is_forced
            || (seen.annotations.repair.is_some() && seen.annotations.repair != journal.repaired);
        let is_automatic = self.settings.drift == Drift::Repair && !drifted.is_empty();
        let wait = self.repaired.map_or(Duration::ZERO, |last| {
            REPAIR_PAUSE.saturating_sub(last.elapsed())
        });
        if is_asked || (is_automatic && wait.is_zero()) {
            self.repaired = Some(Instant::now());
            block_in_place(|| self.repair(seen, is_asked))?;
            return Ok(Pause::None);
        }
        drifted.extend(
            self.mismatch
                .clone()
                .filter(|_| journal.current_goal().is_some()),
        );
        self.metrics
            .drifted
            .set(drifted.len().try_into().unwrap_or(i64::MAX));
        self.findings.drifted = drifted;
        Ok(if is_automatic {
            Pause::For(wait)
        } else {
            Pause::Idle
        })
    }

    /// When asked for, it also forgets failures, and has the controller bring back a wrong image or command line.
    fn repair(&mut self, seen: &Seen<'_>, is_asked: bool) -> Result<()> {
        let mut open = LockedJournal::new(&self.host)?;
        if let Some(current) = open
            .journal
            .current
            .as_mut()
            .filter(|current| current.goal != Goal::Original)
        {
            let changed = attempt::set_files(&self.host, &current.files)?;
            let rules = Rules::or_defaults(&self.settings.disruption);
            let steps = current
                .record
                .iter()
                .flat_map(|record| disruption::repair_steps(record, &changed, &rules));
            for step in steps {
                let kubelet =
                    kubelet::unit(&self.host.unit_states(&kubelet::UNITS)?).unwrap_or(KUBELET);
                if let Err(error) = self.host.take_step(&step.renamed(KUBELET, kubelet)) {
                    tracing::warn!("repairing: {}", describe(&error));
                }
            }
            if !changed.is_empty() {
                self.metrics.repairs.inc();
                self.event(
                    seen.node,
                    "DriftRepaired",
                    &format!("put back {}", some_of(&changed, 10)),
                );
            }
            current.is_void |= is_asked && self.mismatch.take().is_some();
        }
        if is_asked {
            open.journal.failures.clear();
            (open.journal.repaired, open.journal.interrupted) =
                (seen.annotations.repair.clone(), None);
            self.backoff.reset();
            self.host.root.remove(FORCE_FILE)?;
        }
        open.save()
    }
}
