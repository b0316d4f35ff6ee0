//! Keeps two tasks for each pool that is layered or still leaving, and each node in its pool.
//!
//! A task that ends has panicked, and takes the process with it: the next one starts from what it
//! observes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::context::Context;
use super::{image, rollout};
use crate::api::parsed::Parsed;
use crate::api::pool::MachineConfigPool;
use crate::plan::{handover, membership};

const RESYNC: Duration = Duration::from_secs(3);
const PASS_LIMIT: Duration = Duration::from_secs(5 * 60);

/// Dropping it stops both tasks.
struct PoolTasks {
    /// A pool that is made again is another pool.
    uid: Option<String>,
    tasks: [AbortOnDropHandle<()>; 2],
}

pub async fn run(context: Arc<Context>) -> Result<()> {
    let heartbeat = context.probes.heartbeat("the supervisor");
    let mut running = HashMap::new();

    loop {
        heartbeat.next_within(PASS_LIMIT);
        pass(&context, &mut running)?;

        let _ = timeout(RESYNC, context.wakeups.supervisor.notified()).await;
    }
}

fn pass(context: &Arc<Context>, running: &mut HashMap<String, PoolTasks>) -> Result<()> {
    let pools: Vec<Parsed<MachineConfigPool>> = context
        .caches
        .pools
        .all()
        .iter()
        .map(|pool| pool.as_ref().clone())
        .collect();

    let mut active: Vec<&MachineConfigPool> =
        pools.iter().map(|pool| pool.object.as_ref()).collect();
    active.retain(|pool| membership::is_active(pool, has_override(context, pool)));

    // Before any task starts, so that none takes its pool for empty.
    let names: BTreeSet<String> = active.iter().map(|pool| pool.name_any()).collect();
    let settings = context.caches.layered.all();
    let settings = settings.iter().map(|layered| layered.object.name_any());
    let deleted = membership::deleted(&pools, settings.collect());
    let has_relabelled = context.wakeups.has_relabelled.swap(false, Ordering::SeqCst);
    context.members.update(
        &pools,
        names,
        deleted,
        &context.caches.nodes,
        &context.wakeups,
    );

    if has_relabelled && context.caches.node_configs.len() > 0 {
        context.wakeups.all_image_tasks();
    }

    let is_active = |name: &String, tasks: &PoolTasks| {
        active
            .iter()
            .any(|pool| pool.name_any() == *name && pool.uid() == tasks.uid)
    };
    for (name, _) in running.extract_if(|name, tasks| !is_active(name, tasks)) {
        context.metrics.forget(&name);
    }

    for pool in active {
        let name = pool.name_any();
        let tasks = &running
            .entry(name.clone())
            .or_insert_with(|| start(context, pool))
            .tasks;

        ensure!(
            !tasks.iter().any(AbortOnDropHandle::is_finished),
            "a task of pool {name} ended"
        );
    }

    Ok(())
}

fn start(context: &Arc<Context>, pool: &MachineConfigPool) -> PoolTasks {
    let (sender, receiver) = watch::channel(Arc::default());

    let image = tokio::spawn(image::run(Arc::clone(context), pool.name_any(), sender));
    let rollout = tokio::spawn(rollout::run(Arc::clone(context), pool.name_any(), receiver));

    PoolTasks {
        uid: pool.uid(),
        tasks: [image, rollout].map(AbortOnDropHandle::new),
    }
}

fn has_override(context: &Context, pool: &MachineConfigPool) -> bool {
    let config = context
        .caches
        .configs
        .get(&handover::name(&pool.name_any()));

    config.is_some_and(|config| handover::is_override(&config))
}
