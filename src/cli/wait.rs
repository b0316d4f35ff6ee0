//! Following pools until they come to rest.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};

use super::output;
use crate::api::condition::holding;
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolStatus};
use crate::api::pool::{self, MachineConfigPool};
use crate::api::rollout::NodeState;
use crate::api::span::Span;
use crate::api::{lock, names};
use crate::build::catalog::{Catalog, Kinds};
use crate::cluster::{Cluster, is_outage};
use crate::plan::inputs;

const POLL: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, clap::Args)]
pub struct WaitArgs {
    /// Follow the rollout, and fail if it does
    #[arg(long)]
    pub wait: bool,
    #[command(flatten)]
    pub timeout: Timeout,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Timeout {
    /// Give up waiting after this long, such as 90s or 1h
    #[arg(long, value_name = "DURATION")]
    pub timeout: Option<Span>,
}

impl WaitArgs {
    pub async fn follow(self, cluster: &Cluster, pool: &str) -> Result<()> {
        if self.wait {
            until_rest(cluster, &[pool.to_owned()], self.timeout).await
        } else {
            Ok(())
        }
    }
}

/// Fails as soon as one pool does.
pub async fn until_rest(cluster: &Cluster, pools: &[String], timeout: Timeout) -> Result<()> {
    let said: std::sync::Mutex<BTreeMap<String, String>> = Default::default();
    let say = |about: &str, line: &str| {
        if lock(&said)
            .insert(about.to_owned(), line.to_owned())
            .as_deref()
            != Some(line)
        {
            output::progress(&format!("{about}: {line}"));
        }
    };
    let all = async {
        let catalog = Catalog::start(Kinds::detect(cluster).await?, Arc::new(|_| {})).await?;
        futures::future::try_join_all(
            pools
                .iter()
                .map(|pool| follow(cluster, &catalog, pool, &say)),
        )
        .await
        .map(drop)
    };
    let Some(limit) = timeout.timeout.filter(|limit| !limit.duration().is_zero()) else {
        return all.await;
    };
    tokio::time::timeout(limit.duration(), all)
        .await
        .unwrap_or_else(|_| {
            let last: Vec<String> = pools
                .iter()
                .filter_map(|pool| Some(format!("{pool}: {}", lock(&said).get(pool)?)))
                .collect();
            Err(anyhow!("timed out after {limit}; {}", last.join("; ")))
        })
}

async fn follow(
    cluster: &Cluster,
    catalog: &Catalog,
    name: &str,
    say: &impl Fn(&str, &str),
) -> Result<()> {
    loop {
        match look(cluster, catalog, name, say).await {
            Ok(true) => return Ok(()),
            Err(error) if is_outage(&error) => say(name, "waiting for the API server"),
            Err(error) => return Err(error),
            Ok(false) => {}
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Says whether the pool is at rest.
async fn look(
    cluster: &Cluster,
    catalog: &Catalog,
    name: &str,
    say: &impl Fn(&str, &str),
) -> Result<bool> {
    let (pools, settings) = (
        cluster.all::<MachineConfigPool>(),
        cluster.all::<LayeredPool>(),
    );
    let (pool, layered) = tokio::try_join!(pools.get_opt(name), settings.get_opt(name))
        .with_context(|| format!("reading pool {name}"))?;
    let is_leaving = |pool: &MachineConfigPool| {
        pool.has_finalizer() || pool.annotations().contains_key(names::RESTORE)
    };
    let Some(pool) = pool.filter(|pool| pool.is_layered() || is_leaving(pool)) else {
        say(name, "not managed by laminate");
        return Ok(true);
    };
    let Some((layered, status)) = layered
        .as_ref()
        .and_then(|layered| Some((layered, layered.status.as_ref()?)))
    else {
        say(name, "waiting for the controller");
        return Ok(false);
    };
    let (nodes, progress) = (
        &status.nodes,
        status
            .conditions
            .iter()
            .find(|condition| condition.kind == IN_PROGRESS),
    );
    let is_busy = progress.is_some_and(|progress| progress.holds());
    if !pool.is_layered()
        && nodes.count(NodeState::FailedToUninstall) > 0
        && pool.annotations().contains_key(names::RESTORE)
    {
        bail!(
            "pool {name} cannot be restored: {}",
            holding(&status.conditions, pool::NODE_DEGRADED).map_or("", |fault| &fault.message)
        );
    }
    let fault = fault(status, is_busy);
    if is_busy {
        for node in nodes.installing.iter().chain(&nodes.uninstalling) {
            say(
                &format!("{name}/{node}"),
                nodes.messages.get(node).map_or("", String::as_str),
            );
        }
        say(name, progress.map_or("", |progress| &progress.message));
    }
    if !pool.is_layered() || (is_busy && fault.is_none()) {
        return Ok(false);
    }
    // The status may be of the inputs as they were before the edit that this command follows.
    let configs = cluster
        .dynamic(
            "machineconfiguration.openshift.io/v1",
            "MachineConfig",
            None,
        )
        .list_metadata(&ListParams::default())
        .await?;
    let configs: Vec<DynamicObject> = configs
        .into_iter()
        .map(|config| DynamicObject {
            types: None,
            metadata: config.metadata,
            data: Default::default(),
        })
        .collect();
    let inputs = inputs::fingerprint(&pool, layered, &inputs::of_configs(&pool, &configs));
    if (&status.observed_inputs, &status.observed_build_inputs)
        != (&inputs, &catalog.fingerprint(name))
        || progress.is_some_and(|progress| progress.reason == "NotLayered")
    {
        if !is_busy {
            say(name, "waiting for the controller");
        }
        return Ok(false);
    }
    if let Some(fault) = fault {
        bail!("pool {name} is degraded: {fault}");
    }
    if nodes.total == 0 {
        output::warning(&pool::no_nodes(name));
    }
    say(
        name,
        &format!(
            "revision {} is on {}",
            status.revision.unwrap_or(0),
            crate::api::count(nodes.total as usize, "node")
        ),
    );
    Ok(true)
}

/// Drift alone fails nothing while a rollout, which puts it right, is under way.
fn fault(status: &LayeredPoolStatus, is_busy: bool) -> Option<&str> {
    let degraded = holding(&status.conditions, pool::DEGRADED)?;
    let is_drift =
        degraded.reason == "NodesFailed" && status.nodes.count(NodeState::FailedToInstall) == 0;
    (!is_drift || !is_busy).then_some(&degraded.message)
}
