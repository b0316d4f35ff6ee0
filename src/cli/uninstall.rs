//! `laminate uninstall`: lets go of the pools, then deletes what `install` made.
//!
//! Nodes keep running what they run.

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use kube::api::{DeleteParams, ListParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::pools::{Pool, PoolList, Unreadable};
use super::wait::{self, Timeout};
use super::{forget, output};
use crate::api::machine_config::{self, MachineConfig};
use crate::api::span::Span;
use crate::api::{count, describe, names};
use crate::cluster::{Cluster, ClusterArgs, unless};
use crate::install;
use crate::install::objects::Shape;
use crate::plan::handover;

/// Remove laminate. MachineConfigs, pools, their CRDs and the images stay
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate disable worker --restore && laminate uninstall")]
pub struct Args {
    /// Go ahead although pools are layered, and leave their nodes running what they run
    #[arg(long)]
    leave_nodes: bool,
    /// How long to wait for nodes in mid-update
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Span,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;
    install::checks::not_elsewhere(&cluster).await?;

    let held = held_pools(&cluster).await?;
    let names: Vec<&str> = held.iter().map(|pool| pool.name.as_str()).collect();
    ensure!(
        held.is_empty() || args.leave_nodes,
        "laminate still manages the pools {}; run `laminate disable` on each, or pass \
         --leave-nodes",
        names.join(", ")
    );

    // First: while one of these has no server behind it, no namespace can be deleted.
    install::remove_api_services(&cluster).await?;
    disable_pools(&cluster, &held, args.timeout).await?;

    let mut removed = remove_objects(&cluster).await?;
    removed += forget::remove_labelled(&cluster, names::POOL).await?;
    remove_namespace_labels(&cluster).await?;
    remove_finalizers(&cluster).await?;
    remove_rendered_configs(&cluster).await?;

    let objects = count(removed, "object");
    output::print(&format!("laminate is uninstalled: {objects} removed\n"))?;
    Ok(ExitCode::SUCCESS)
}

/// Includes those that cannot be parsed, whose nodes are laminate's all the same.
async fn held_pools(cluster: &Cluster) -> Result<Vec<Pool>> {
    let list = match PoolList::read(cluster).await {
        Ok(list) => list,
        Err(error) if error.is::<kube::Error>() => return Err(error),
        // The cluster does not have the kind.
        Err(_) => return Ok(Vec::new()),
    };

    let mut held = list.held_unreadable();
    held.extend(list.readable.into_iter().filter(|pool| pool.is_held()));

    let pools = held.into_iter().map(|object| Pool::new(cluster, object));
    Ok(pools.collect())
}

async fn disable_pools(cluster: &Cluster, pools: &[Pool], timeout: Span) -> Result<()> {
    let unlabel = json!({"metadata": {
        "labels": {names::LAYERED: null},
        "annotations": {names::RESTORE: null},
    }});

    let mut leaving = Vec::new();
    for pool in pools {
        pool.patch(&unlabel).await?;

        // One that cannot be parsed would end the wait for all the others.
        match check_readable(pool).await {
            Err(error) if error.is::<Unreadable>() => warn_of_leftovers(&error),
            _ => leaving.push(pool.name.clone()),
        }
    }
    if leaving.is_empty() {
        return Ok(());
    }

    let timeout = Timeout {
        timeout: Some(timeout),
    };
    if let Err(error) = wait::until_rest(cluster, &leaving, timeout).await {
        warn_of_leftovers(&error);
    }
    Ok(())
}

async fn check_readable(pool: &Pool) -> Result<()> {
    let opened = Pool::open(pool.cluster.clone(), &pool.name).await?;
    opened.settings().await?;

    Ok(())
}

fn warn_of_leftovers(error: &anyhow::Error) {
    output::warning(&format!(
        "{}; some nodes keep laminate's annotations, and perhaps its cordon",
        describe(error)
    ));
}

/// Tries every object that any installation can have. Returns how many there were.
async fn remove_objects(cluster: &Cluster) -> Result<usize> {
    let mut shape = Shape::new(&cluster.namespace, "");
    shape.settings.oc_api = true;
    shape.has_openshift_config = true;
    shape.registry_image = Some(String::new());

    let mut removed = 0;
    for object in shape.objects()?.iter().rev() {
        if install::remove(cluster, object).await? {
            removed += 1;
        }
    }
    Ok(removed)
}

/// A namespace that stays stops admitting privileged pods.
async fn remove_namespace_labels(cluster: &Cluster) -> Result<()> {
    let bare = json!({
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": cluster.namespace},
    });

    let found = install::find(cluster, &bare).await?;
    if found.is_some_and(|namespace| !names::is_ours(&namespace.metadata)) {
        install::apply(cluster, &bare).await?;
    }
    Ok(())
}

/// No controller is left to do this.
async fn remove_finalizers(cluster: &Cluster) -> Result<()> {
    for pool in held_pools(cluster).await? {
        let mut finalizers = pool.object.finalizers().to_vec();
        finalizers.retain(|finalizer| finalizer != names::FINALIZER);

        let patch = json!({"metadata": {
            "finalizers": finalizers,
            "resourceVersion": pool.object.resource_version(),
        }});
        pool.patch(&patch).await?;
    }
    Ok(())
}

/// An osImageURL MachineConfig stays, since the MCO would reboot the pool without it.
async fn remove_rendered_configs(cluster: &Cluster) -> Result<()> {
    let configs: Api<MachineConfig> =
        Api::all_with(cluster.client.clone(), &machine_config::resource());
    let rendered = ListParams::default().labels(&format!("{}=rendered", names::GENERATED));

    let deleted = configs
        .delete_collection(&DeleteParams::default(), &rendered)
        .await;
    unless(404, deleted).context("deleting rendered configs")?;

    let generated = ListParams::default().labels(names::GENERATED);
    let left = unless(404, configs.list(&generated).await).context("listing MachineConfigs")?;
    for config in left.into_iter().flatten().filter(handover::is_override) {
        output::warning(&handover::left_behind(&config.name_any()));
    }

    Ok(())
}
