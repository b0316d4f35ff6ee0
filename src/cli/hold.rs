//! `laminate hold` and `laminate release`: keep nodes out of rollouts, and let them back in.
//!
//! Both only set an annotation of the Node, which the controller reads before each turn.

use std::process::ExitCode;

use anyhow::{Context, Result};
use futures::future::try_join_all;
use kube::api::Patch;
use serde_json::json;

use super::output;
use crate::api::names;
use crate::cluster::nodes::{self, SlimNode};
use crate::cluster::{Cluster, ClusterArgs, patch_params};
use crate::plan::rollout::node::NodeView;

/// Keep nodes from having a turn. They still download
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate hold worker-3 --reason 'training until Friday'")]
pub struct HoldArgs {
    /// The Nodes to hold
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
    /// What `laminate status` says of them
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

/// Let held nodes have their turns again
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate release worker-3")]
pub struct ReleaseArgs {
    /// The Nodes to release
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
}

pub async fn hold(args: HoldArgs, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;

    for node in read_all(&cluster, &args.nodes).await? {
        let name = &node.name;
        let reason = args.reason.clone().or(node.hold.clone());

        let node = annotate(&cluster, name, Some(reason.unwrap_or_default())).await?;
        output::print(&format!("node {name} is held\n"))?;

        if node.annotations.desired_goal() != node.annotations.current_goal() {
            output::warning(&format!(
                "{name} may be applying an image, and finishes that"
            ));
        }
    }

    Ok(ExitCode::SUCCESS)
}

pub async fn release(args: ReleaseArgs, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;

    for node in read_all(&cluster, &args.nodes).await? {
        let name = &node.name;
        if node.hold.is_none() {
            output::print(&format!("node {name} was not held\n"))?;
            continue;
        }

        annotate(&cluster, name, None).await?;
        output::print(&format!("node {name} is released\n"))?;
    }

    Ok(ExitCode::SUCCESS)
}

/// With one name misspelt, no node is changed.
async fn read_all(cluster: &Cluster, names: &[String]) -> Result<Vec<NodeView>> {
    let api = &cluster.all::<SlimNode>();
    let read = async |name: &String| {
        let found = api.get_opt(name).await;
        let found = found.with_context(|| format!("reading Node {name}"))?;

        let missing = || format!("there is no Node {name}; `kubectl get nodes` lists them");
        found.map(nodes::view).with_context(missing)
    };

    try_join_all(names.iter().map(read)).await
}

async fn annotate(cluster: &Cluster, name: &str, reason: Option<String>) -> Result<NodeView> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {names::HOLD: reason}}}));

    let api = cluster.all::<SlimNode>();
    let patched = api.patch(name, &patch_params(), &patch).await;
    patched
        .map(nodes::view)
        .with_context(|| format!("updating Node {name}"))
}
