//! Writing and removing the MachineConfig that hands the MCO a pool's image.

use std::sync::Arc;

use anyhow::Result;
use kube::{Resource, ResourceExt};
use serde_json::json;

use crate::api::pool::MachineConfigPool;
use crate::api::reference::ImageRef;
use crate::api::{condition, names, pool};
use crate::controller::context::Context;
use crate::controller::status::Summary;
use crate::plan::handover;

/// Says whether the MCO has brought every node to the image.
pub async fn hand_over(
    shared: &Context,
    pool: &MachineConfigPool,
    image: &ImageRef,
    summary: &mut Summary,
) -> Result<bool> {
    let pools: Vec<Arc<MachineConfigPool>> = shared
        .pools
        .all()
        .iter()
        .filter_map(|pool| pool.as_ref().clone().ok())
        .collect();
    let name = handover::name(&pool.name_any());
    let wanted = handover::machine_config(pool, image, &pools, &shared.configs.all());
    match (wanted, shared.configs.get(&name)) {
        (Err(why), _) => summary.refusal = Some(why),
        (_, Some(existing)) if !handover::is_override(&existing) => {
            summary.refusal = Some(format!("MachineConfig {name} is not laminate's; rename it"))
        }
        (Ok(wanted), Some(existing))
            if handover::os_image(&existing) != Some(image.as_str())
                || wanted
                    .labels()
                    .iter()
                    .any(|(key, value)| existing.labels().get(key) != Some(value)) =>
        {
            shared
                .configs
                .patch(
                    &name,
                    &json!({"metadata": {"labels": wanted.labels()}, "spec": wanted.data["spec"]}),
                )
                .await?;
        }
        (Ok(_), Some(_)) => {}
        (Ok(mut wanted), None) => {
            wanted.metadata.owner_references = pool.owner_ref(&()).map(|owner| vec![owner]);
            shared.configs.create(&wanted).await?;
        }
    }
    let status = pool.status.clone().unwrap_or_default();
    summary.add_counts(&status);
    summary.node_fault = condition::holding(&status.conditions, pool::DEGRADED)
        .map(|degraded| format!("the MCO reports: {}", degraded.message));
    let has_arrived = handover::arrived(
        pool,
        image,
        shared.configs.get(&status.configuration.name).as_deref(),
    );
    summary.waiting = (!has_arrived).then(|| {
        (
            "WaitingForMco",
            format!("the MCO rolls the image out, through MachineConfig {name}"),
        )
    });
    Ok(has_arrived)
}

/// Without the label the override stays, since removing it would reboot the pool. `--restore` asks for just that.
pub async fn leave(shared: &Context, pool: &MachineConfigPool) -> Result<()> {
    if pool.annotations().contains_key(names::RESTORE) {
        if shared.has_override(&pool.name_any()) {
            shared
                .configs
                .delete(&handover::name(&pool.name_any()))
                .await?;
        }
        shared
            .pools
            .patch(
                &pool.name_any(),
                &json!({"metadata": {"annotations": {names::RESTORE: null}}}),
            )
            .await?;
    }
    Ok(())
}

/// Where laminate's daemon changes the nodes, the override is redundant.
pub async fn withdraw(shared: &Context, pool: &str) -> Result<()> {
    let name = handover::name(pool);
    match shared.configs.get(&name) {
        Some(config)
            if handover::is_override(&config)
                && !config.annotations().contains_key(names::KEEP) =>
        {
            shared.configs.delete(&name).await
        }
        _ => Ok(()),
    }
}
