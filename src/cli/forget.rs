//! `laminate forget`: deletes all that laminate keeps of one pool.
//!
//! None of it goes with the MachineConfigPool, so that a pool of the same name can take it up.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use kube::api::{DeleteParams, DynamicObject, ListParams};
use kube::{Api, ResourceExt};

use super::output;
use super::pools::{PoolArg, PoolList};
use crate::api::{build, count, names, stream};
use crate::build::catalog::Kinds;
use crate::cluster::{Cluster, ClusterArgs, unless};

const OWN_API: &str = "laminate.dev/v1alpha1";

/// Delete the settings, Dockerfile and history of a pool that is gone or disabled. Images stay
#[derive(clap::Args)]
#[command(after_help = "Example:\n  kubectl delete mcp infra && laminate forget infra")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;
    let name = &args.pool.pool;

    let list = PoolList::read(&cluster).await?;
    let mut pools = list.held_unreadable().into_iter().chain(list.readable);
    if pools.any(|pool| pool.name_any() == *name && pool.is_held()) {
        bail!("laminate still manages pool {name}; run `laminate disable {name}` first");
    }

    let mut removed = 0;
    if names::is_pool_name(name) {
        removed += remove_labelled(&cluster, &format!("{}={name}", names::POOL)).await?;
    }

    // The user may have made these two, without the label. The settings go last, since nodes of a
    // deleted pool wait for as long as those exist.
    let configs = Kinds::detect(&cluster).await?.api("BuildConfig");
    let settings = cluster.dynamic(OWN_API, "LayeredPool", None);
    removed += remove(&configs, &build::config_name(name, stream::CUSTOM)).await?;
    removed += remove(&settings, name).await?;

    ensure!(
        removed > 0,
        "laminate has nothing of pool {name}; `kubectl get layeredpools` lists those that it knows"
    );

    let objects = count(removed, "object");
    output::print(&format!("pool {name} is forgotten: {objects} removed\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// Deletes the history, streams, BuildConfigs and sealed secrets that the selector picks. Returns
/// how many there were.
pub async fn remove_labelled(cluster: &Cluster, selector: &str) -> Result<usize> {
    let kinds = Kinds::detect(cluster).await?;
    let ours = format!("{selector},{}={}", names::MANAGED_BY, names::MANAGER);

    let mut removed = 0;
    for api in [
        cluster.dynamic(OWN_API, "PoolRevision", None),
        kinds.api("BuildConfig"),
        kinds.api("ImageStream"),
        cluster.dynamic("v1", "ConfigMap", Some(&cluster.namespace)),
    ] {
        let listed = api
            .list_metadata(&ListParams::default().labels(&ours))
            .await;
        let listed = unless(404, listed).with_context(|| format!("listing {}", api.resource_url()));

        for object in listed?.into_iter().flatten() {
            delete(&api, &object.name_any()).await?;
            removed += 1;
        }
    }
    Ok(removed)
}

/// Returns 1 if the object was there, and else 0.
async fn remove(api: &Api<DynamicObject>, name: &str) -> Result<usize> {
    // By a selector, so that what the user typed never becomes part of a path.
    let named = ListParams::default().fields(&format!("metadata.name={name}"));
    let listed = api.list_metadata(&named).await;
    let mut listed = listed
        .with_context(|| format!("listing {}", api.resource_url()))?
        .items;
    listed.retain(|object| object.name_any() == name);

    for object in &listed {
        delete(api, &object.name_any()).await?;
    }
    Ok(listed.len())
}

async fn delete(api: &Api<DynamicObject>, name: &str) -> Result<()> {
    let deleted = unless(404, api.delete(name, &DeleteParams::background()).await);

    deleted
        .map(drop)
        .with_context(|| format!("deleting {}/{name}", api.resource_url()))
}
