//! `laminate apiserver`: the flags of the role in `crate::apiserver`, and its start.

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::Result;

use crate::apiserver;
use crate::cluster::ClusterArgs;
use crate::cluster::server::{ServerArgs, stop_requested};

/// Run the role that offers streams and builds to oc
#[derive(clap::Args)]
pub struct Args {
    /// Serve the API on this address. The Service must have the same port
    #[arg(long, value_name = "IP:PORT")]
    serve: SocketAddr,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;
    let probes = args.server.start(Default::default()).await?;

    tokio::select! {
        ended = apiserver::run(cluster, args.serve, probes) => ended?,
        () = stop_requested() => tracing::info!("stopping"),
    }
    Ok(ExitCode::SUCCESS)
}
