//! `laminate repair`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::output;
use crate::api::names;
use crate::api::node::NodeAnnotations;
use crate::api::span::Span;
use crate::cluster::ClusterArgs;

/// Put a node's managed files back as its image has them
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate repair worker-3")]
pub struct Args {
    #[arg(value_name = "NODE")]
    node: String,
    /// How long to wait for the node's daemon
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Span,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let (nodes, name, token) = (
        cluster.connect().await?.all::<Node>(),
        &args.node,
        super::token(),
    );
    let read = async || {
        anyhow::Ok(NodeAnnotations::read(
            nodes
                .get(name)
                .await
                .with_context(|| format!("reading Node {name}"))?
                .annotations(),
        ))
    };
    ensure!(
        read().await?.order.is_some(),
        "laminate does not manage Node {name}; see `laminate status`"
    );
    nodes
        .patch(
            name,
            &PatchParams::default(),
            &Patch::Merge(json!({"metadata": {"annotations": {names::REPAIR: token}}})),
        )
        .await?;
    let answered = async {
        while read()
            .await?
            .report
            .is_none_or(|report| report.repaired.as_ref() != Some(&token))
        {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        anyhow::Ok(())
    };
    let silent = || {
        format!(
            "the daemon of {name} has not answered within {}; it repairs the node when it can",
            args.timeout
        )
    };
    tokio::time::timeout(args.timeout.duration(), answered)
        .await
        .ok()
        .with_context(silent)??;
    output::print(&format!("node {name} is repaired\n")).map(|()| ExitCode::SUCCESS)
}
