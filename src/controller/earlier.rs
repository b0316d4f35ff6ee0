//! Finds the pool that a pool's `spec.rollout.after` names, in the caches.
//!
//! The rollout task waits for that pool's trial, and the image task for its builds.

use std::sync::Arc;

use kube::ResourceExt;

use super::context::Context;
use crate::api::layered_pool::LayeredPool;
use crate::plan::after::{self, Earlier, EarlierPool};
use crate::plan::inputs;

/// `None` if the pool comes after none.
pub fn observe(context: &Context, later: &LayeredPool) -> Option<Earlier> {
    let name = &later.spec.rollout.after.as_ref()?.pool;

    let after_of = |pool: &str| {
        let layered = context.caches.layered.get(pool)?;
        Some(layered.object.spec.rollout.after.as_ref()?.pool.clone())
    };
    if let Some(circle) = after::circle(&later.name_any(), after_of) {
        return Some(Earlier::Circle(circle));
    }

    Some(find(context, name).map_or(Earlier::Missing, Earlier::Found))
}

/// The status is read before the history, which therefore has all that the status speaks of.
fn find(context: &Context, name: &str) -> Option<EarlierPool> {
    let objects = context.objects_of(name)?;
    if !objects.pool.object.is_layered() || objects.obstacle().is_some() {
        return None;
    }

    let pool = objects.pool.object;
    let layered = Arc::clone(&objects.settings?.object);

    let configs = inputs::of_configs(&pool, &context.caches.configs.all());
    let is_status_current = layered.status.as_ref().is_some_and(|status| {
        status.observed_inputs == inputs::fingerprint(&pool, &layered, &configs)
            && status.observed_build_inputs == context.catalog().fingerprint(name)
            && status.observed_node_configs == context.node_configs_fingerprint()
    });

    Some(EarlierPool {
        nodes: context.members.of(name, &context.caches.nodes),
        history: objects.history,
        pool,
        layered,
        is_status_current,
    })
}
