//! `laminate daemon`: the flags of the role in `crate::daemon`, and its start.
//!
//! The host's own systemd units run this command too, with `--guard`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio::task::block_in_place;

use crate::cluster::ClusterArgs;
use crate::cluster::server::{ServerArgs, stop_requested};
use crate::daemon::{self, guard};
use crate::host::Host;

/// Run the role that changes one node
#[derive(clap::Args)]
pub struct Args {
    /// The Node that this host is
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: Option<String>,
    /// Where the host's root directory is
    #[arg(long, value_name = "DIR")]
    root: PathBuf,
    /// Run the host's programs in the mount namespace of process 1, as a pod must
    #[arg(long)]
    enter_host: bool,
    /// Do the work of one of the host's own units instead, with no cluster
    #[arg(long, value_name = "UNIT")]
    guard: Option<Guard>,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Guard {
    /// Put the files right, early in a boot
    Boot,
    /// Undo a revision that is not confirmed in time
    Deadline,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let host = Host::open(&args.root, args.enter_host).context("--root")?;

    match args.guard {
        Some(Guard::Boot) => block_in_place(|| guard::boot(&host))?,
        Some(Guard::Deadline) => block_in_place(|| guard::deadline(&host))?,
        None => run_until_stopped(args, cluster.clone(), host).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn run_until_stopped(args: Args, cluster: ClusterArgs, host: Host) -> Result<()> {
    let node = args
        .node
        .context("name this host's Node with --node, or in NODE_NAME")?;
    let probes = args.server.start(Default::default()).await?;

    // On a thread of its own, so that a stop is heard during a long download. The journal makes
    // that safe.
    let runtime = tokio::runtime::Handle::current();
    let work = tokio::task::spawn_blocking(move || {
        runtime.block_on(daemon::run(&cluster, host, node, probes))
    });

    tokio::select! {
        ended = work => ended??,
        () = stop_requested() => {
            tracing::info!("stopping");
            // Shutting the runtime down beneath that thread would make it panic.
            std::process::exit(0);
        }
    }
    Ok(())
}
