//! `laminate status`

use std::process::ExitCode;

use anyhow::{Context, Result};
use kube::ResourceExt;
use kube::api::ListParams;
use serde::Serialize;

use super::completions;
use super::output::{self, BAD, BUSY, GOOD, OutputArgs, paint};
use super::pools::{self, Pool};
use super::wait::{self, WaitArgs};
use crate::api::condition::{Condition, holding};
use crate::api::layered_pool::{IN_PROGRESS, READY};
use crate::api::reference::ImageRef;
use crate::api::rollout::NodeState;
use crate::api::{names, pool};
use crate::cluster::ClusterArgs;
use crate::cluster::nodes::{self, SlimNode};

/// Show where each pool and node stands, and what it waits for
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate status\n  laminate status worker infra --wait --timeout 30m"
)]
pub struct Args {
    /// The pools to show [default: all]
    #[arg(value_name = "POOL", add = completions::pools())]
    pools: Vec<String>,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Shown {
    pool: String,
    layered: bool,
    ready: bool,
    degraded: bool,
    state: String,
    message: String,
    mode: String,
    mode_reason: String,
    revision: Option<u64>,
    image: Option<ImageRef>,
    pinned_revision: Option<u64>,
    base: Option<ImageRef>,
    waiting_base: Option<ImageRef>,
    total: u32,
    installed: u32,
    warnings: Vec<String>,
    conditions: Vec<Condition>,
    nodes: Vec<ShownNode>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ShownNode {
    name: String,
    state: String,
    current_image: Option<ImageRef>,
    message: String,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;
    let names = if args.pools.is_empty() {
        pools::all(&cluster)
            .await?
            .iter()
            .map(ResourceExt::name_any)
            .collect()
    } else {
        args.pools
    };
    let open = || {
        futures::future::try_join_all(names.iter().map(|name| Pool::open(cluster.clone(), name)))
    };
    let (mut pools, mut waited) = (open().await?, Ok(()));
    if args.wait.wait {
        waited = wait::until_rest(&cluster, &names, args.wait.timeout).await;
        pools = open().await?;
    }
    let shown = futures::future::try_join_all(pools.iter().map(show)).await?;
    args.output.report(&shown, || for_people(&shown))?;
    waited.map(|()| ExitCode::SUCCESS)
}

async fn show(pool: &Pool) -> Result<Shown> {
    let is_managed = pool.object.is_held();
    let layered = pool.settings().await?.filter(|_| is_managed);
    let status = layered
        .as_ref()
        .and_then(|layered| layered.status.clone())
        .unwrap_or_default();
    let (state, message) = match status
        .conditions
        .iter()
        .find(|condition| condition.kind == IN_PROGRESS)
    {
        Some(progress) => (progress.reason.clone(), progress.message.clone()),
        None if is_managed => (
            "Pending".to_owned(),
            "waiting for the controller; see `laminate doctor`".to_owned(),
        ),
        None => (
            "NotLayered".to_owned(),
            format!("run `laminate enable {}` to hand it to laminate", pool.name),
        ),
    };
    let ours = ListParams::default().labels(&format!("{}={}", names::POOL, pool.name));
    let listed = pool
        .cluster
        .all::<SlimNode>()
        .list(&ours)
        .await
        .context("listing Nodes")?;
    let nodes = listed.into_iter().map(nodes::view).map(|node| ShownNode {
        state: node
            .labels
            .get(names::STATE_LABEL)
            .cloned()
            .unwrap_or_default(),
        message: status
            .nodes
            .messages
            .get(&node.name)
            .cloned()
            .unwrap_or(node.annotations.reason),
        current_image: node.annotations.current_image,
        name: node.name,
    });
    Ok(Shown {
        nodes: nodes.collect(),
        pool: pool.name.clone(),
        layered: pool.object.is_layered(),
        ready: holding(&status.conditions, READY).is_some(),
        degraded: holding(&status.conditions, pool::DEGRADED).is_some(),
        pinned_revision: layered.and_then(|layered| layered.spec.pinned_revision),
        installed: status.nodes.count(NodeState::Installed),
        total: status.nodes.total,
        state,
        message,
        mode: status.mode,
        mode_reason: status.mode_reason,
        revision: status.revision,
        image: status.image,
        base: status.base,
        waiting_base: status.waiting_base,
        warnings: status.warnings,
        conditions: status.conditions,
    })
}

fn for_people(pools: &[Shown]) -> String {
    let short = |image: &Option<ImageRef>| image.as_ref().map_or("-", ImageRef::short).to_owned();
    let rows = pools.iter().map(|shown| {
        let style = if shown.degraded {
            BAD
        } else if shown.ready {
            GOOD
        } else {
            BUSY
        };
        let revision = shown
            .revision
            .map_or_else(|| "-".to_owned(), |number| number.to_string());
        let (nodes, mode) = (
            format!("{}/{}", shown.installed, shown.total),
            if shown.mode.is_empty() {
                "-"
            } else {
                &shown.mode
            },
        );
        vec![
            shown.pool.clone(),
            paint(style, &shown.state),
            revision,
            short(&shown.image),
            if shown.layered { nodes } else { "-".to_owned() },
            mode.to_owned(),
        ]
    });
    let mut text = output::table(
        &["POOL", "STATE", "REVISION", "IMAGE", "NODES", "MODE"],
        rows.collect(),
    );
    let rows = pools
        .iter()
        .flat_map(|shown| shown.nodes.iter().map(move |node| (shown, node)))
        .map(|(shown, node)| {
            let style = if node.state.starts_with("failed") {
                BAD
            } else if node.state == NodeState::Installed.as_str() {
                GOOD
            } else {
                BUSY
            };
            vec![
                node.name.clone(),
                shown.pool.clone(),
                paint(style, &node.state),
                short(&node.current_image),
                node.message.replace('\n', " "),
            ]
        });
    let rows: Vec<Vec<String>> = rows.collect();
    if !rows.is_empty() {
        text += &format!(
            "\n{}",
            output::table(&["NODE", "POOL", "STATE", "IMAGE", "DETAIL"], rows)
        );
    }
    let notes: String = pools
        .iter()
        .flat_map(|shown| {
            notes(shown)
                .into_iter()
                .map(|note| format!("{}: {note}\n", shown.pool))
        })
        .collect();
    if notes.is_empty() {
        text
    } else {
        format!("{text}\n{notes}")
    }
}

fn notes(shown: &Shown) -> Vec<String> {
    let faults = shown.conditions.iter().filter(|condition| {
        condition.holds()
            && condition.kind.ends_with(pool::DEGRADED)
            && condition.kind != pool::DEGRADED
    });
    let mut notes: Vec<String> = faults
        .map(|fault| {
            format!(
                "{} {}",
                paint(BAD, &format!("{}:", fault.kind)),
                fault.message
            )
        })
        .collect();
    if shown.state != "UpToDate" && !notes.iter().any(|note| note.ends_with(&shown.message)) {
        notes.insert(0, shown.message.clone());
    }
    notes.extend(
        shown
            .pinned_revision
            .filter(|_| shown.state != "Pinned")
            .map(|pin| format!("pinned to revision {pin}")),
    );
    notes.extend(
        shown
            .waiting_base
            .iter()
            .filter(|_| shown.state != "WaitingForApproval")
            .map(|base| format!("the base {base} waits for `laminate approve`")),
    );
    notes.extend(
        (!shown.mode.is_empty()).then(|| format!("mode {}, as {}", shown.mode, shown.mode_reason)),
    );
    notes.extend(
        shown
            .warnings
            .iter()
            .map(|warning| format!("{} {warning}", paint(BUSY, "warning:"))),
    );
    notes
}
