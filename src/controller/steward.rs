//! One pool's history, nodes and status: observe, decide, act, report.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use jiff::Timestamp;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::context::Context;
use super::drain::Drains;
use super::mco::steer;
use super::revisions::{self, Book};
use super::status::{self, Reporter, Summary};
use super::{AFTER_ERROR, fleet};
use crate::api::layered_pool::{LayeredPool, LayeredPoolSpec};
use crate::api::node::{Goal, Order, PROTOCOL_VERSION};
use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::revision::{Outcome, PoolRevision, RevisionStatus};
use crate::api::{describe, lock, names};
use crate::plan::history::{History, Newest};
use crate::plan::mode::NodeUpdater;
use crate::plan::rollout::node::NodeView;
use crate::plan::rollout::{self, Plan, RolloutFacts, Target};

const RESYNC: Duration = Duration::from_secs(60);
/// A pass costs in proportion to the pool's size, and so does the gap in which changes gather for the next.
const GAP_PER_NODE: Duration = Duration::from_micros(400);
/// A registry that is slow to say whether it has the image does not hold up nodes that have staged it.
const LOOK_TIMEOUT: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_secs(3);

struct Steward {
    shared: Arc<Context>,
    name: String,
    book: Book,
    drains: Drains,
    reporter: Reporter,
    /// The target, when the registry was last asked for it, and whether it had lost it.
    looked: Option<(ImageRef, Instant, bool)>,
    /// The settings as last seen, for a LayeredPool that is deleted by mistake.
    last_settings: Option<Arc<LayeredPool>>,
}

pub async fn run(shared: Arc<Context>, name: String) {
    let (signals, (book, drains, reporter)) = (shared.signals.of(&name), Default::default());
    let mut steward = Steward {
        shared,
        name,
        book,
        drains,
        reporter,
        looked: None,
        last_settings: None,
    };
    steward.shared.look_for_mco().await;
    loop {
        let pause = steward.pass().await.unwrap_or_else(|error| {
            // The object has changed, and its watch brings the next pass.
            let is_conflict = error.downcast_ref().and_then(crate::cluster::refusal) == Some(409);
            if !is_conflict {
                tracing::warn!(pool = steward.name, "{}", describe(&error));
            }
            if is_conflict {
                AFTER_ERROR / 10
            } else {
                AFTER_ERROR
            }
        });
        let _ = tokio::time::timeout(pause, signals.steward.notified()).await;
    }
}

impl Steward {
    /// Returns how long the next pass can wait.
    async fn pass(&mut self) -> Result<Duration> {
        let shared = Arc::clone(&self.shared);
        let Some(pool) = shared.pool(&self.name) else {
            return Ok(RESYNC);
        };
        let (layered, choice) = (self.settings(&pool).await?, shared.choice());
        let made = lock(&shared.made)
            .get(&self.name)
            .cloned()
            .unwrap_or_default();
        let newest = made.newest.as_ref().map(|product| Newest {
            product,
            retriggered: made.retriggered,
        });
        let history = match choice.updater {
            NodeUpdater::Daemon | NodeUpdater::Mco if pool.is_layered() => {
                self.book
                    .extend(
                        &shared,
                        &pool,
                        &layered,
                        newest,
                        choice.updater == NodeUpdater::Mco,
                    )
                    .await?
            }
            _ => self.book.read(&shared, &self.name),
        };
        let mut summary = Summary::new(&shared, &pool, &layered, &made, choice.clone());
        let acted = match choice.updater {
            NodeUpdater::Daemon => self.drive(&pool, &layered, &history, &mut summary).await,
            _ => {
                self.drains = Drains::default();
                self.stand_aside(&pool, &history, &mut summary).await
            }
        };
        let history = self.book.read(&shared, &self.name);
        if history
            .next(newest, revisions::steering(&layered))
            .is_some()
            && pool.is_layered()
            && summary.is_acting()
            && acted.is_ok()
        {
            // The revision has just failed, and its rollback comes before any report.
            return self
                .book
                .save(&shared)
                .await
                .map(|()| Duration::from_millis(10));
        }
        if let Err(error) = &acted {
            summary.add_error(error, &pool, &layered);
        }
        summary.add_history(&history, &layered, self.book.last_number);
        let (saved, reported) = tokio::join!(
            self.book.save(&shared),
            self.reporter.report(&shared, &layered, &summary)
        );
        tokio::time::sleep(GAP_PER_NODE * summary.nodes.total).await;
        let wake_in = summary.wake_at.map(|time| {
            Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default()
                + Duration::from_millis(20)
        });
        let looks_again = summary.waiting.is_some().then_some(LOOK_EVERY);
        acted.and(saved).and(reported).map(|deferred| {
            [wake_in, deferred, looks_again]
                .into_iter()
                .flatten()
                .fold(RESYNC, Duration::min)
        })
    }

    async fn settings(&mut self, pool: &MachineConfigPool) -> Result<Arc<LayeredPool>> {
        let found = match self.shared.layered.get(&self.name) {
            Some(found) => found,
            None => {
                let mut fresh = LayeredPool::new(
                    &self.name,
                    self.last_settings
                        .as_ref()
                        .map_or_else(LayeredPoolSpec::default, |last| last.spec.clone()),
                );
                fresh.metadata.annotations = self
                    .last_settings
                    .as_ref()
                    .and_then(|last| last.metadata.annotations.clone());
                fresh.metadata.owner_references =
                    pool.controller_owner_ref(&()).map(|owner| vec![owner]);
                if !pool.is_layered() {
                    return Ok(Arc::new(fresh));
                }
                self.shared.layered.create(&fresh).await?
            }
        };
        match found.as_ref() {
            Ok(layered) => Ok(Arc::clone(self.last_settings.insert(Arc::clone(layered)))),
            Err((_, why)) => {
                self.shared.events.warning(
                    &pool.object_ref(&()),
                    "InvalidSettings",
                    &format!("LayeredPool {} cannot be read: {why}", self.name),
                );
                bail!("LayeredPool {} cannot be read: {why}", self.name)
            }
        }
    }

    /// Where the nodes are not laminate's to change.
    async fn stand_aside(
        &mut self,
        pool: &MachineConfigPool,
        history: &History,
        summary: &mut Summary,
    ) -> Result<()> {
        if !pool.is_layered() {
            steer::leave(&self.shared, pool).await?;
            return if pool.has_finalizer() {
                self.edit_pool(pool, false, json!({})).await
            } else {
                Ok(())
            };
        }
        let Some(target) = history
            .target()
            .filter(|_| summary.choice.updater == NodeUpdater::Mco)
        else {
            return Ok(());
        };
        let has_arrived = steer::hand_over(&self.shared, pool, target.image(), summary).await?;
        self.judge(pool, target, None, has_arrived.then_some((1, 1)), None);
        Ok(())
    }

    async fn drive(
        &mut self,
        pool: &MachineConfigPool,
        layered: &LayeredPool,
        history: &History,
        summary: &mut Summary,
    ) -> Result<()> {
        let shared = Arc::clone(&self.shared);
        steer::withdraw(&shared, &self.name).await?;
        let nodes = shared.members.of(&self.name, &shared.nodes);
        let revision = history.target().filter(|_| pool.is_layered());
        if pool.is_layered() {
            self.show_target(pool, history).await?;
        }
        let mut target = match revision {
            Some(revision) => Some(target_of(revision, history)),
            None if pool.is_layered() => {
                summary.add_unplanned(&nodes);
                return Ok(());
            }
            None => pool
                .annotations()
                .contains_key(names::RESTORE)
                .then_some(Target {
                    goal: Goal::Original,
                    has_secrets: false,
                    is_proven: true,
                    is_return: true,
                    soaking_since: None,
                    barred: None,
                }),
        };
        let steering = revisions::steering(layered);
        let settings = layered.spec.node_settings().fingerprint();
        let order = Order {
            version: PROTOCOL_VERSION,
            pool: self.name.clone(),
            settings,
            retry: history.retry_token(steering),
            ..Order::default()
        };
        let (views, drains): (Vec<&NodeView>, _) = (
            nodes.iter().map(Arc::as_ref).collect(),
            self.drains.states(),
        );
        let other_control_plane = &self.other_control_plane(&nodes);
        let decide = |target: Option<Target>| {
            let (spec, max_unavailable, own_node) = (
                &layered.spec.rollout,
                pool.spec.max_unavailable.as_ref(),
                shared.own_node.as_deref(),
            );
            rollout::decide(
                &RolloutFacts {
                    target,
                    spec,
                    is_paused: pool.spec.paused,
                    max_unavailable,
                    order: &order,
                    own_node,
                    other_control_plane,
                    drains: &drains,
                    now: Timestamp::now(),
                },
                &views,
            )
        };
        let mut plan = decide(target.clone());
        if let Some((revision, target)) = revision
            .zip(target.as_mut())
            .filter(|_| plan.waiting.is_some())
        {
            let cordons = views
                .iter()
                .zip(&plan.nodes)
                .any(|(node, planned)| planned.evict && node.turn.is_none());
            if self.is_lost(revision.image(), cordons).await {
                target.barred = Some((
                    "ImageMissing",
                    format!("waiting, since the registry has lost {}", revision.image()),
                ));
                plan = decide(Some(target.clone()));
            }
        }
        let carried = fleet::carry_out(
            &shared,
            &nodes,
            &plan,
            &order,
            revision.map(|revision| &revision.spec.product),
        )
        .await;
        // Only under a cordon that is really there.
        let evicted = views.iter().zip(&plan.nodes).filter(|(node, planned)| {
            planned.evict
                && shared
                    .nodes
                    .get(&node.name)
                    .is_some_and(|now| now.turn.is_some() && now.is_unschedulable)
        });
        let mut evicted: Vec<&str> = evicted.map(|(node, _)| node.name.as_str()).collect();
        // A drain that has finished stands until the permission that follows it has been written.
        evicted.extend(
            views
                .iter()
                .zip(&plan.nodes)
                .filter(|(node, planned)| {
                    carried.is_err()
                        && drains.contains_key(&node.name)
                        && planned
                            .wanted
                            .as_ref()
                            .is_some_and(|wanted| wanted.turn.is_some())
                })
                .map(|(node, _)| node.name.as_str()),
        );
        self.drains.keep(
            &shared,
            &self.name,
            &evicted,
            layered.spec.rollout.drain.force,
        );
        summary.add_plan(&views, &plan);
        if let Some(revision) = revision {
            let done = plan.nodes.iter().filter(|planned| planned.is_done).count();
            self.judge(
                pool,
                revision,
                Some(&plan),
                Some((done, nodes.len())),
                steering.resume,
            );
        } else if plan.waiting.is_none() && carried.is_ok() {
            return self.let_go(pool).await;
        }
        carried
    }

    /// Empty for a pool of workers, whose passes then cost only its own size.
    fn other_control_plane(&self, members: &[Arc<NodeView>]) -> Vec<Arc<NodeView>> {
        let own: Vec<&str> = members
            .iter()
            .filter(|node| node.is_control_plane())
            .map(|node| node.name.as_str())
            .collect();
        if own.is_empty() {
            return Vec::new();
        }

        let mut others = self.shared.nodes.all();
        others.retain(|node| node.is_control_plane() && !own.contains(&node.name.as_str()));
        others
    }

    /// Records how far the target has got. `progress` is the nodes that are done, and all of them.
    fn judge(
        &mut self,
        pool: &MachineConfigPool,
        revision: &PoolRevision,
        plan: Option<&Plan>,
        progress: Option<(usize, usize)>,
        resume: Option<&str>,
    ) {
        let (mut status, about) = (
            revision.status.clone().unwrap_or_default(),
            pool.object_ref(&()),
        );
        let (done, total) = progress.unwrap_or((0, 1));
        // What succeeded in an empty pool is tried when the first node joins.
        if status.outcome == Outcome::Succeeded && !status.proven && progress.is_some() && total > 0
        {
            (status.outcome, status.finished_at) = (Outcome::RollingOut, None);
        } else if status.outcome != Outcome::RollingOut {
            return;
        }
        (status.proven, status.widespread) = (
            status.proven || done > 0,
            status.widespread || 2 * done > total,
        );
        status.soaking_since = plan.and_then(|plan| plan.soaking_since);
        let finished_at = Some(Timestamp::now());
        if let Some(why) = plan.and_then(|plan| plan.condemned.clone()) {
            self.shared.events.warning(
                &about,
                "RevisionFailed",
                &format!("revision {} failed on {why}", revision.number()),
            );
            status = RevisionStatus {
                outcome: Outcome::Failed,
                message: why,
                failed_under: resume.map(str::to_owned),
                finished_at,
                ..status
            };
        } else if done == total {
            self.shared.events.normal(
                &about,
                "RolloutComplete",
                &format!("every node runs revision {}", revision.number()),
            );
            status = RevisionStatus {
                outcome: Outcome::Succeeded,
                finished_at,
                ..status
            };
        }
        if status.outcome != Outcome::RollingOut {
            self.shared
                .metrics
                .rollout_ended(&self.name, status.outcome, revision.spec.created_at);
        }
        self.book.set(revision, status);
    }

    async fn is_lost(&mut self, image: &ImageRef, before_a_cordon: bool) -> bool {
        match &self.looked {
            Some((known, at, is_lost))
                if known == image && !is_lost && !before_a_cordon && at.elapsed() < LOOK_EVERY =>
            {
                false
            }
            _ => {
                let exists = tokio::time::timeout(
                    LOOK_TIMEOUT,
                    self.shared.builder.appender.registry.exists(&image.into()),
                )
                .await;
                let is_lost = matches!(exists, Ok(Ok(false)));
                let was_lost = self
                    .looked
                    .replace((image.clone(), Instant::now(), is_lost))
                    .is_some_and(|(known, _, was_lost)| was_lost && known == *image);
                if is_lost && !was_lost {
                    let signals = self.shared.signals.of(&self.name);
                    signals.lost_image.store(true, Ordering::SeqCst);
                    signals.pipeline.notify_one();
                }
                is_lost
            }
        }
    }

    /// The finalizer goes on before any node is marked.
    async fn show_target(&self, pool: &MachineConfigPool, history: &History) -> Result<()> {
        let mut patch = json!({});
        let newest = history.latest_built().map(|built| &built.spec.product);
        let annotations = [
            (
                names::NEWEST_IMAGE,
                newest.map(|product| product.image.to_string()),
            ),
            (
                names::NEWEST_IMAGE_CONFIG,
                newest
                    .map(|product| product.rendered_config.clone())
                    .filter(|name| !name.is_empty()),
            ),
            (names::RESTORE, None),
        ];
        for (name, value) in annotations
            .into_iter()
            .filter(|(name, value)| pool.annotations().get(*name) != value.as_ref())
        {
            patch["metadata"]["annotations"][name] = json!(value);
        }
        if let Some(configuration) = history
            .target()
            .map(status::configuration)
            .filter(|wanted| *wanted != pool.spec.configuration)
        {
            patch["spec"] = json!({"configuration": configuration});
        }
        if patch == json!({}) && pool.has_finalizer() {
            Ok(())
        } else {
            self.edit_pool(pool, true, patch).await
        }
    }

    async fn let_go(&self, pool: &MachineConfigPool) -> Result<()> {
        if !pool.has_finalizer() && !pool.annotations().contains_key(names::RESTORE) {
            return Ok(());
        }
        let pool = &*status::sign_off(&self.shared, pool).await?;
        self.shared.events.normal(
            &pool.object_ref(&()),
            "Released",
            "laminate no longer manages this pool",
        );
        self.edit_pool(pool, false, json!({"metadata": {"annotations": {names::NEWEST_IMAGE: null, names::NEWEST_IMAGE_CONFIG: null, names::RESTORE: null}}})).await
    }

    async fn edit_pool(
        &self,
        pool: &MachineConfigPool,
        with_finalizer: bool,
        mut patch: Value,
    ) -> Result<()> {
        if with_finalizer != pool.has_finalizer() {
            let others = pool
                .finalizers()
                .iter()
                .map(String::as_str)
                .filter(|finalizer| *finalizer != names::FINALIZER);
            patch["metadata"]["finalizers"] = others
                .chain(with_finalizer.then_some(names::FINALIZER))
                .collect();
            patch["metadata"]["resourceVersion"] = json!(pool.resource_version());
        }
        self.shared.pools.patch(&self.name, &patch).await.map(drop)
    }
}

fn target_of(revision: &PoolRevision, history: &History) -> Target {
    let status = revision.status.clone().unwrap_or_default();
    Target {
        goal: Goal::Image(revision.image().clone()),
        has_secrets: revision.spec.product.secrets.is_some(),
        is_proven: status.proven,
        is_return: history.is_return(revision),
        soaking_since: status.soaking_since,
        barred: (status.outcome == Outcome::Failed).then(|| {
            (
                "Halted",
                format!("waiting, since revision {} failed", revision.number()),
            )
        }),
    }
}
