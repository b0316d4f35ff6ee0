//! `laminate status`: where each pool and node stands.
//!
//! It shows what the controller wrote on the LayeredPool and the Nodes, and judges nothing itself.

use std::process::ExitCode;

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use kube::ResourceExt;
use serde::Serialize;

use super::completions;
use super::output::{self, BAD, BUSY, GOOD, OutputArgs, paint};
use super::pools::{self, Pool, PoolList, Unreadable};
use super::wait::{self, WaitArgs};
use crate::api::condition::{Condition, holding};
use crate::api::layered_pool::{IN_PROGRESS, LayeredPool, LayeredPoolStatus, READY};
use crate::api::pool::{self, MachineConfigPool};
use crate::api::reference::ImageRef;
use crate::api::rollout::{NodeState, NodesStatus, NodesWaiting};
use crate::api::wait::Wait;
use crate::api::{count, names, stream};
use crate::cluster::{Cluster, ClusterArgs};
use crate::plan::rollout::node::NodeView;

const EXAMPLES: &str = "\
Examples:
  laminate status
  laminate status --watch
  laminate status worker infra --wait --timeout 30m";

/// Show where each pool and node stands, and what it waits for
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The pools to show [default: all]
    #[arg(value_name = "POOL", add = completions::pools())]
    pools: Vec<String>,
    /// Keep showing each pool's progress; with --wait, until all are at rest
    #[arg(short, long, conflicts_with = "output")]
    watch: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PoolReport {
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
    waits: Vec<NodesWaiting>,
    warnings: Vec<String>,
    conditions: Vec<Condition>,
    nodes: Vec<NodeReport>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeReport {
    name: String,
    state: String,
    current_image: Option<ImageRef>,
    /// That image, if it has content of the node's own.
    variant: Option<ImageRef>,
    /// The reason, if it is held.
    hold: Option<String>,
    message: String,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;

    if args.watch {
        let names = names_to_wait_for(&cluster, &args.pools).await?;
        ensure!(
            !names.is_empty(),
            "no pool is layered; `laminate enable POOL` hands one to laminate"
        );

        args.wait.watch(&cluster, &names).await?;
        return Ok(ExitCode::SUCCESS);
    }

    // A failed wait is told last, after the report that explains it.
    let mut waited = Ok(());
    if args.wait.wait {
        let names = names_to_wait_for(&cluster, &args.pools).await?;
        waited = wait::until_rest(&cluster, &names, args.wait.timeout).await;
    }

    let reports = if args.pools.is_empty() {
        report_all(&cluster).await?
    } else {
        let pools = open(&cluster, &args.pools).await?;
        try_join_all(pools.iter().map(report)).await?
    };
    args.output.report(&reports, || for_people(&reports))?;

    waited?;
    Ok(ExitCode::SUCCESS)
}

async fn open(cluster: &Cluster, names: &[String]) -> Result<Vec<Pool>> {
    try_join_all(names.iter().map(|name| Pool::open(cluster.clone(), name))).await
}

async fn names_to_wait_for(cluster: &Cluster, named: &[String]) -> Result<Vec<String>> {
    if !named.is_empty() {
        // The wait would take a misspelt name for a pool that is not managed.
        open(cluster, named).await?;
        return Ok(named.to_vec());
    }

    let list = PoolList::read(cluster).await?;
    let mut names = list.names();
    names.extend(list.held_unreadable().iter().map(ResourceExt::name_any));

    Ok(names)
}

/// Leaves out, with a warning, the pools that cannot be parsed.
async fn report_all(cluster: &Cluster) -> Result<Vec<PoolReport>> {
    let mut pools = Vec::new();
    for object in pools::all(cluster).await? {
        pools.push(Pool::new(cluster, object));
    }

    let mut reports = Vec::new();
    for outcome in join_all(pools.iter().map(report)).await {
        match outcome {
            Ok(report) => reports.push(report),
            Err(error) if error.is::<Unreadable>() => output::warning(&error.to_string()),
            Err(error) => return Err(error),
        }
    }
    Ok(reports)
}

async fn report(pool: &Pool) -> Result<PoolReport> {
    // A pool that laminate has let go keeps its LayeredPool, whose status is then out of date.
    let layered = if pool.object.is_held() {
        pool.settings().await?
    } else {
        None
    };

    Ok(PoolReport::new(&pool.object, layered, pool.nodes().await?))
}

/// A node in the queue for a live change is not relabelled until it has its turn.
fn state_of<'a>(node: &'a NodeView, status: &LayeredPoolStatus) -> &'a str {
    let label = node.labels.get(names::STATE_LABEL);
    let label = label.map_or("", String::as_str);

    let is_behind = node.own_content().is_none() && node.annotations.current_image != status.image;
    let has_queue = status.nodes.count(NodeState::WaitingToInstall) > 0;

    if label == NodeState::Installed.as_str() && is_behind && has_queue {
        return NodeState::WaitingToInstall.as_str();
    }
    label
}

impl PoolReport {
    fn new(pool: &MachineConfigPool, layered: Option<LayeredPool>, nodes: Vec<NodeView>) -> Self {
        let missing_settings = match layered {
            Some(_) => None,
            None => pools::settings_missing(pool),
        };
        let pinned_revision = layered
            .as_ref()
            .and_then(|found| found.spec.pinned_revision);
        let status = layered.and_then(|found| found.status).unwrap_or_default();

        let state = match missing_settings {
            Some(fault) => fault.clone(),
            None => progress(pool, &status),
        };
        let fault = missing_settings.or(holding(&status.conditions, pool::DEGRADED));
        let nodes = nodes.into_iter().map(|node| NodeReport::new(node, &status));

        Self {
            nodes: nodes.collect(),
            pool: pool.name_any(),
            layered: pool.is_layered(),
            ready: holding(&status.conditions, READY).is_some(),
            degraded: fault.is_some(),
            pinned_revision,
            installed: status.nodes.count(NodeState::Installed),
            total: status.nodes.total,
            waits: status.nodes.waits,
            state: state.reason,
            message: state.message,
            mode: status.mode,
            mode_reason: status.mode_reason,
            revision: status.revision,
            image: status.image,
            base: status.base,
            waiting_base: status.waiting_base,
            warnings: status.warnings,
            conditions: status.conditions,
        }
    }

    fn row(&self) -> Vec<String> {
        let style = if self.degraded {
            BAD
        } else if self.ready {
            GOOD
        } else {
            BUSY
        };
        let revision = match self.revision {
            Some(number) => number.to_string(),
            None => "-".to_owned(),
        };
        let nodes = if self.layered {
            format!("{}/{}", self.installed, self.total)
        } else {
            "-".to_owned()
        };
        let mode = if self.mode.is_empty() {
            "-"
        } else {
            &self.mode
        };

        vec![
            self.pool.clone(),
            paint(style, &self.state),
            revision,
            image_cell(self.image.as_ref()),
            nodes,
            mode.to_owned(),
        ]
    }

    /// What the tables have no room for.
    fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        for fault in self.conditions.iter().filter(|one| is_specific_fault(one)) {
            let label = paint(BAD, &format!("{}:", fault.kind));
            notes.push(format!("{label} {}", fault.message));
        }

        let is_told = notes.iter().any(|note| note.ends_with(&self.message));
        if self.state != "UpToDate" && !is_told {
            notes.insert(0, self.message.clone());
        }

        // The status has no room for the message of each node of a large pool.
        if self.total as usize > NodesStatus::LISTED {
            for wait in &self.waits {
                let nodes = count(wait.count as usize, "node");
                notes.push(format!("{nodes}: {}", wait.message));
            }
        }

        if let Some(pin) = self.pinned_revision
            && self.state != "Pinned"
        {
            notes.push(format!("pinned to revision {pin}"));
        }
        if let Some(base) = &self.waiting_base
            && self.state != "WaitingForApproval"
        {
            notes.push(format!("the base {base} waits for `laminate approve`"));
        }
        if !self.mode.is_empty() {
            notes.push(format!("mode {}, as {}", self.mode, self.mode_reason));
        }

        for warning in &self.warnings {
            notes.push(output::labelled_warning(warning));
        }
        notes
    }
}

impl NodeReport {
    fn new(node: NodeView, status: &LayeredPoolStatus) -> Self {
        let state = state_of(&node, status).to_owned();
        let message = status.nodes.messages.get(&node.name).cloned();
        let message = message.unwrap_or(node.annotations.reason);

        let held = node.hold.clone().map(|reason| Wait::Held {
            node: node.name.clone(),
            reason,
        });
        let message = match held {
            Some(held) if message.is_empty() => held.to_string(),
            _ => message,
        };

        let current_image = node.annotations.current_image;

        Self {
            name: node.name,
            state,
            variant: current_image.clone().filter(stream::is_variant),
            current_image,
            hold: node.hold,
            message,
        }
    }

    fn row(&self, pool: &str) -> Vec<String> {
        let style = if self.state.starts_with("failed") {
            BAD
        } else if self.state == NodeState::Installed.as_str() {
            GOOD
        } else {
            BUSY
        };

        let mut image = image_cell(self.current_image.as_ref());
        if self.variant.is_some() {
            image += " (variant)";
        }

        vec![
            self.name.clone(),
            pool.to_owned(),
            paint(style, &self.state),
            image,
            self.message.clone(),
        ]
    }
}

/// The `InProgress` condition, or one in its place where the controller has written none.
fn progress(pool: &MachineConfigPool, status: &LayeredPoolStatus) -> Condition {
    if let Some(written) = status.conditions.iter().find(|one| one.kind == IN_PROGRESS) {
        return written.clone();
    }

    if pool.is_held() {
        let message = "waiting for the controller; see `laminate doctor`";
        return Condition::new(IN_PROGRESS, true, "Pending", message);
    }

    let name = pool.name_any();
    let message = format!("run `laminate enable {name}` to hand it to laminate");
    Condition::new(IN_PROGRESS, false, "NotLayered", &message)
}

/// `Degraded` itself only repeats one of these.
fn is_specific_fault(condition: &Condition) -> bool {
    condition.holds()
        && condition.kind.ends_with(pool::DEGRADED)
        && condition.kind != pool::DEGRADED
}

fn image_cell(image: Option<&ImageRef>) -> String {
    image.map_or("-", ImageRef::short).to_owned()
}

fn for_people(pools: &[PoolReport]) -> String {
    let mut node_rows = Vec::new();
    let mut notes = String::new();
    for pool in pools {
        node_rows.extend(pool.nodes.iter().map(|node| node.row(&pool.pool)));
        for note in pool.notes() {
            notes += &format!("{}: {}\n", pool.pool, output::indent_later_lines(&note));
        }
    }

    let header = ["POOL", "STATE", "REVISION", "IMAGE", "NODES", "MODE"];
    let pool_rows = pools.iter().map(PoolReport::row).collect();
    let mut sections = vec![output::table(&header, pool_rows)];

    if !node_rows.is_empty() {
        let header = ["NODE", "POOL", "STATE", "IMAGE", "DETAIL"];
        sections.push(output::table(&header, node_rows));
    }
    if !notes.is_empty() {
        sections.push(notes);
    }

    sections.join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn pool_that_misses_its_settings() -> MachineConfigPool {
        let fault = Condition::new("Degraded", true, "SettingsMissing", "create it\nagain");
        let pool = json!({
            "metadata": {"name": "worker", "labels": {names::LAYERED: ""}},
            "spec": {},
            "status": {"conditions": [fault]},
        });

        serde_json::from_value(pool).unwrap()
    }

    #[test]
    fn missing_settings_are_shown_with_the_controllers_message() {
        let report = PoolReport::new(&pool_that_misses_its_settings(), None, Vec::new());

        assert!(report.degraded);
        assert_eq!(report.state, "SettingsMissing");
        assert!(for_people(&[report]).ends_with("\nworker: create it\n  again\n"));
    }

    #[test]
    fn settings_that_are_back_are_no_longer_missing() {
        let layered = LayeredPool::new("worker", Default::default());

        let report = PoolReport::new(&pool_that_misses_its_settings(), Some(layered), Vec::new());

        assert!(!report.degraded);
        assert_eq!(report.state, "Pending");
    }
}
