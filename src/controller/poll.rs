//! The loops for what no watch reports: an MCO, rotated Secrets, the settings, and moved tags.
//!
//! The controller may not list Secrets or other namespaces, and a registry sends no events.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use k8s_openapi::api::core::v1::ConfigMap;
use tokio::time::{sleep, timeout};

use super::context::Context;
use crate::api::{describe, names};
use crate::cluster::backoff::Backoff;
use crate::cluster::parse_settings;
use crate::install;

/// How soon a new MCO, a rotated Secret or a changed setting is noticed.
const INTERVAL: Duration = Duration::from_secs(3);
/// For a round, each of whose requests has a deadline.
const ROUND_LIMIT: Duration = Duration::from_secs(10 * 60);
const SHORTEST_IMPORT_INTERVAL: Duration = Duration::from_secs(1);

/// Ends when the settings or the cluster key have changed, so that the next process starts from
/// them.
pub async fn unwatched(context: Arc<Context>) -> Result<()> {
    let heartbeat = context.probes.heartbeat("the poll of settings and Secrets");

    loop {
        heartbeat.next_within(ROUND_LIMIT);
        sleep(INTERVAL).await;

        context.look_for_mco().await;
        Context::warn(context.refresh_logins().await);

        match context.refresh_key().await {
            Ok(true) => break,
            outcome => Context::warn(outcome.map(drop)),
        }
        match have_settings_changed(&context).await {
            Ok(true) => break,
            outcome => Context::warn(outcome.map(drop)),
        }
    }

    tracing::info!("the settings have changed, or the cluster key; restarting");
    Ok(())
}

pub async fn import_tags(context: Arc<Context>) -> Result<()> {
    let interval = context
        .settings()
        .builds
        .base_poll_interval
        .duration()
        .max(SHORTEST_IMPORT_INTERVAL);
    let mut backoff = Backoff::new(SHORTEST_IMPORT_INTERVAL, interval);

    loop {
        let pause = match context.builder.import().await {
            Ok(()) => {
                backoff.reset();
                interval
            }
            Err(error) => {
                tracing::warn!("importing tags: {}", describe(&error));
                backoff.fail(())
            }
        };

        // Each pool asks for its own base, which may be in no stream.
        if timeout(pause, context.wakeups.importer.notified())
            .await
            .is_err()
        {
            context.wakeups.all_image_tasks();
        }
    }
}

/// Settings that were deleted are put back.
async fn have_settings_changed(context: &Context) -> Result<bool> {
    let stored = context
        .cluster
        .own::<ConfigMap>()
        .get_opt(names::SETTINGS_CONFIG_MAP)
        .await;

    let Some(stored) = stored.context("reading the settings")? else {
        install::ensure_settings(&context.cluster, context.settings()).await?;
        return Ok(false);
    };

    let settings = parse_settings(&stored).context("the edited settings are ignored")?;
    Ok(settings != *context.settings())
}
