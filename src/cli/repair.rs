//! `laminate repair`: asks one node's daemon to undo drift, and waits for it.
//!
//! The request is a token in an annotation of the Node. The daemon's report repeats it when done.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::output;
use crate::api::names;
use crate::api::node::NodeAnnotations;
use crate::api::span::Span;
use crate::cluster::ClusterArgs;

const POLL: Duration = Duration::from_millis(100);

/// Put a node's managed files back as its image has them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate repair worker-3")]
pub struct Args {
    /// The Node to repair
    #[arg(value_name = "NODE")]
    node: String,
    /// How long to wait for the node's daemon
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Span,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let nodes = cluster.connect().await?.all::<Node>();
    let name = &args.node;
    ensure!(
        annotations(&nodes, name).await?.order.is_some(),
        "laminate does not manage Node {name}; see `laminate status`"
    );

    let token = super::token();
    let request = Patch::Merge(json!({"metadata": {"annotations": {names::REPAIR: token}}}));
    nodes.patch(name, &PatchParams::default(), &request).await?;

    let timeout = args.timeout;
    match tokio::time::timeout(timeout.duration(), until_repaired(&nodes, name, &token)).await {
        Ok(repaired) => repaired?,
        Err(_) => bail!(
            "the daemon of {name} has not answered within {timeout}; it repairs the node when it \
             can"
        ),
    }

    output::print(&format!("node {name} is repaired\n"))?;
    Ok(ExitCode::SUCCESS)
}

async fn until_repaired(nodes: &Api<Node>, name: &str, token: &str) -> Result<()> {
    loop {
        let report = annotations(nodes, name).await?.report;
        if report.is_some_and(|report| report.repaired.as_deref() == Some(token)) {
            return Ok(());
        }

        tokio::time::sleep(POLL).await;
    }
}

async fn annotations(nodes: &Api<Node>, name: &str) -> Result<NodeAnnotations> {
    let found = nodes.get(name).await;
    let node = found.with_context(|| format!("reading Node {name}"))?;

    Ok(NodeAnnotations::read(node.annotations()))
}
