//! `laminate status`: where each pool and node stands.
//!
//! It shows what the controller wrote on the LayeredPool and the Nodes, and judges nothing itself.
//! `report` gathers that, and `text` lays it out for people.

mod report;
mod text;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use futures::future::{join_all, try_join_all};
use kube::ResourceExt;

use self::report::PoolReport;
use super::completions;
use super::output::{self, OutputArgs};
use super::pools::{self, Pool, PoolList, Unreadable};
use super::wait::{self, WaitArgs};
use crate::cluster::{Cluster, ClusterArgs};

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
        try_join_all(pools.iter().map(read_report)).await?
    };
    args.output
        .report(&reports, || text::for_people(&reports))?;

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
    for outcome in join_all(pools.iter().map(read_report)).await {
        match outcome {
            Ok(report) => reports.push(report),
            Err(error) if error.is::<Unreadable>() => output::warning(&error.to_string()),
            Err(error) => return Err(error),
        }
    }
    Ok(reports)
}

async fn read_report(pool: &Pool) -> Result<PoolReport> {
    // A pool that laminate has let go keeps its LayeredPool, whose status is then out of date.
    let layered = if pool.object.is_held() {
        pool.settings().await?
    } else {
        None
    };

    Ok(PoolReport::new(&pool.object, layered, pool.nodes().await?))
}
