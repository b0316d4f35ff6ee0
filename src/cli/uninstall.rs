//! `laminate uninstall`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use serde_json::json;

use super::output;
use super::pools::{self, Pool};
use super::wait::{self, Timeout};
use crate::api::settings::Settings;
use crate::api::span::Span;
use crate::api::{describe, names};
use crate::cluster::{Cluster, ClusterArgs, unless};
use crate::install;
use crate::install::objects::Shape;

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
    let names: Vec<String> = held.iter().map(|pool| pool.name.clone()).collect();
    ensure!(
        held.is_empty() || args.leave_nodes,
        "laminate still manages the pools {}; run `laminate disable` on each, or pass --leave-nodes",
        names.join(", ")
    );
    // First: while one of these has no server behind it, no namespace in the cluster can be deleted.
    install::remove_api_services(&cluster).await?;
    for pool in &held {
        pool.patch(&json!({"metadata": {"labels": {names::LAYERED: null}, "annotations": {names::RESTORE: null}}}))
            .await?;
    }
    if !held.is_empty()
        && let Err(error) = wait::until_rest(
            &cluster,
            &names,
            Timeout {
                timeout: Some(args.timeout),
            },
        )
        .await
    {
        output::warning(&format!(
            "{}; some nodes keep laminate's annotations, and perhaps its cordon",
            describe(&error)
        ));
    }
    let settings = Settings {
        oc_api: true,
        ..Settings::default()
    };
    let shape = Shape {
        namespace: cluster.namespace.clone(),
        image: String::new(),
        settings,
        registry_image: Some(String::new()),
        is_openshift: false,
    };
    let mut removed = 0;
    for object in shape.objects()?.iter().rev() {
        removed += usize::from(install::remove(&cluster, object).await?);
    }
    // A namespace that stays stops admitting privileged pods.
    let bare =
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": cluster.namespace}});
    if install::find(&cluster, &bare)
        .await?
        .is_some_and(|found| !names::is_ours(&found.metadata))
    {
        install::apply(&cluster, &bare).await?;
    }
    for pool in held_pools(&cluster).await? {
        let others: Vec<&String> = pool
            .object
            .finalizers()
            .iter()
            .filter(|finalizer| *finalizer != names::FINALIZER)
            .collect();
        pool.patch(&json!({"metadata": {"finalizers": others, "resourceVersion": pool.object.resource_version()}}))
            .await?;
    }
    // An osImageURL MachineConfig stays, since the MCO would reboot the pool without it.
    let (configs, rendered) = (
        cluster.dynamic(
            "machineconfiguration.openshift.io/v1",
            "MachineConfig",
            None,
        ),
        ListParams::default().labels(&format!("{}=rendered", names::GENERATED)),
    );
    unless(
        404,
        configs
            .delete_collection(&DeleteParams::default(), &rendered)
            .await,
    )
    .context("deleting rendered configs")?;
    output::print(&format!(
        "laminate is uninstalled: {} removed\n",
        crate::api::count(removed, "object")
    ))
    .map(|()| ExitCode::SUCCESS)
}

async fn held_pools(cluster: &Cluster) -> Result<Vec<Pool>> {
    let all = match pools::all(cluster).await {
        Err(error) if !error.is::<kube::Error>() => Vec::new(),
        listed => listed?,
    };
    let held = all.into_iter().filter(|pool| pool.is_held());
    Ok(held
        .map(|object| Pool {
            cluster: cluster.clone(),
            name: object.name_any(),
            object,
        })
        .collect())
}
