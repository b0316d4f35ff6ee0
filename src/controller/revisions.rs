//! Keeping a pool's history: adding entries, and recording how each ended.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use serde_json::json;

use super::context::Context;
use crate::api::layered_pool::LayeredPool;
use crate::api::names;
use crate::api::pool::MachineConfigPool;
use crate::api::revision::{BuiltImage, Outcome, PoolRevision, RevisionSpec, RevisionStatus};
use crate::plan::changes;
use crate::plan::diff::Snapshot;
use crate::plan::disruption::{self, Rules, Verdict};
use crate::plan::history::{Entry, History, Newest, Steering};

/// A pool's history as stored.
pub(super) fn history(shared: &Context, pool: &str) -> History {
    Book::default().read(shared, pool)
}

pub fn steering(layered: &LayeredPool) -> Steering<'_> {
    let resume = layered.annotations().get(names::RESUME).map(String::as_str);
    Steering {
        pin: layered.spec.pinned_revision,
        resume,
        on_failure: layered.spec.rollout.on_failure,
    }
}

/// Statuses count from the moment they are decided, so that a failed write changes nothing in the rollout.
#[derive(Default)]
pub(super) struct Book {
    unsaved: HashMap<String, RevisionStatus>,
    /// The highest number given out by this process.
    pub last_number: u64,
}

impl Book {
    pub fn read(&self, shared: &Context, pool: &str) -> History {
        let all = shared.revisions.all();
        let ours = all
            .iter()
            .filter_map(|revision| revision.as_ref().as_ref().ok())
            .filter(|revision| revision.spec.pool == pool);
        let current = |revision: &Arc<PoolRevision>| match self.unsaved.get(&revision.name_any()) {
            Some(status) => Arc::new(PoolRevision {
                status: Some(status.clone()),
                ..PoolRevision::clone(revision)
            }),
            None => Arc::clone(revision),
        };
        History::new(ours.map(current).collect())
    }

    /// Adds the entries that the history lacks, and returns it.
    pub async fn extend(
        &mut self,
        shared: &Context,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        newest: Option<Newest<'_>>,
        is_mcos: bool,
    ) -> Result<History> {
        let (name, mut added) = (pool.name_any(), BTreeSet::new());
        loop {
            let history = self.read(shared, &name);
            let remembered = layered
                .status
                .as_ref()
                .map_or(0, |status| status.last_revision);
            self.last_number = self.last_number.max(remembered).max(history.last_number());
            // One of each kind in a pass, so that no mistake here could fill etcd.
            let Some(entry) = history
                .next(newest, steering(layered))
                .filter(|entry| added.insert(format!("{:?}", entry.trigger)))
            else {
                let target = history.target().map(PoolRevision::number);
                for revision in history
                    .newest_first()
                    .filter(|revision| Some(revision.number()) != target)
                {
                    self.close(revision);
                }
                if let Some(newest) = newest {
                    credit(shared, &history, newest.product).await?;
                }
                return Ok(self.read(shared, &name));
            };
            let spec = describe(
                shared,
                layered,
                &history,
                entry,
                self.last_number + 1,
                is_mcos,
            )
            .await;
            let mut revision =
                PoolRevision::new(&PoolRevision::name_for(&name, spec.revision), spec);
            revision.metadata.labels = Some(
                [(names::MANAGED_BY, names::MANAGER), (names::POOL, &name)]
                    .map(|(key, value)| (key.to_owned(), value.to_owned()))
                    .into(),
            );
            revision.metadata.owner_references =
                pool.controller_owner_ref(&()).map(|owner| vec![owner]);
            shared.revisions.create(&revision).await?;
            let RevisionSpec {
                revision: number,
                cause,
                summary,
                trigger,
                ..
            } = &revision.spec;
            self.last_number = *number;
            shared.metrics.revision_made(&name, *trigger);
            shared.events.normal(
                &pool.object_ref(&()),
                "RevisionCreated",
                &format!("revision {number}: {cause} ({summary})"),
            );
        }
    }

    pub fn set(&mut self, revision: &PoolRevision, status: RevisionStatus) {
        if revision.status.as_ref() != Some(&status) {
            self.unsaved.insert(revision.name_any(), status);
        }
    }

    pub async fn save(&mut self, shared: &Context) -> Result<()> {
        for (name, status) in self.unsaved.clone() {
            if shared.revisions.get(&name).is_some() {
                shared.revisions.set_status(&name, &status).await?;
            }
            self.unsaved.remove(&name);
        }
        Ok(())
    }

    fn close(&mut self, revision: &PoolRevision) {
        let status = revision.status.clone().unwrap_or_default();
        match revision.outcome() {
            Outcome::Held => self.set(
                revision,
                RevisionStatus {
                    outcome: Outcome::Held,
                    ..status
                },
            ),
            Outcome::RollingOut => self.set(
                revision,
                RevisionStatus {
                    outcome: Outcome::Superseded,
                    finished_at: Some(Timestamp::now()),
                    ..status
                },
            ),
            _ => {}
        }
    }
}

/// A renamed or respelt config makes no revision, so the entries that stand for its image take the new names.
async fn credit(shared: &Context, history: &History, product: &BuiltImage) -> Result<()> {
    let standing = history.latest_built().into_iter().chain(
        history
            .target()
            .filter(|target| target.spec.trigger.is_move()),
    );
    for revision in standing.filter(|revision| *revision.image() == product.image) {
        let old = &revision.spec.product;
        if (&old.sources, &old.suppliers) != (&product.sources, &product.suppliers) {
            let suppliers = old
                .suppliers
                .keys()
                .chain(product.suppliers.keys())
                .map(|path| (path, product.suppliers.get(path)));
            let patch = json!({"spec": {"sources": product.sources, "suppliers": suppliers.collect::<HashMap<_, _>>()}});
            shared.revisions.patch(&revision.name_any(), &patch).await?;
        }
    }
    Ok(())
}

async fn describe(
    shared: &Context,
    layered: &LayeredPool,
    history: &History,
    entry: Entry,
    revision: u64,
    is_mcos: bool,
) -> RevisionSpec {
    let appender = &shared.builder.appender;
    let old = async {
        match history.target() {
            Some(target) => appender.snapshot(&target.spec.product).await,
            None => Ok(Snapshot::default()),
        }
    };
    // The description is for people. Each node decides for itself, so an unreadable image holds nothing up.
    let (summary, verdict) = match tokio::try_join!(old, appender.snapshot(&entry.product)) {
        Ok((old, new)) => (
            changes::summary(old.record(), new.record()),
            disruption::between(&old, &new, &Rules::or_defaults(&layered.spec.disruption)),
        ),
        Err(error) => (
            "unknown".to_owned(),
            Verdict::reboot(format!(
                "the images could not be compared: {}",
                crate::api::describe(&error)
            )),
        ),
    };
    let Verdict {
        disruption, reason, ..
    } = if is_mcos {
        Verdict::reboot("the MCO reboots for every new image")
    } else {
        verdict
    };
    let Entry {
        trigger,
        cause,
        restores,
        held,
        product,
    } = entry;
    let created_at = Timestamp::from_second(Timestamp::now().as_second()).unwrap_or_default();
    RevisionSpec {
        pool: layered.name_any(),
        revision,
        created_at,
        trigger,
        cause,
        restores,
        summary,
        disruption,
        disruption_reason: reason,
        held,
        product,
    }
}
