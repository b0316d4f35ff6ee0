//! `laminate controller`: the flags of the role in `crate::controller`, and its start.

use std::process::ExitCode;

use anyhow::Result;

use crate::build::append::cache::CacheArgs;
use crate::cluster::ClusterArgs;
use crate::cluster::server::ServerArgs;
use crate::controller::{self, Options};

/// Run the role that builds images and rolls them out
#[derive(clap::Args)]
pub struct Args {
    /// This process's name in the leader election [default: a random one]
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    identity: Option<String>,
    /// The Node that this process runs on, which is updated last
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node: Option<String>,
    /// Keep the DaemonSet and its admission policy, with this image, as under OLM
    #[arg(long, value_name = "IMAGE")]
    daemon_image: Option<String>,
    /// Bring laminate's CRDs up to this release at the start, as under Helm
    #[arg(long)]
    upgrade_crds: bool,
    #[command(flatten)]
    cache: CacheArgs,
    #[command(flatten)]
    server: ServerArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let options = Options {
        identity: args.identity.unwrap_or_else(super::token),
        own_node: args.node,
        cache: args.cache,
        daemon_image: args.daemon_image,
        upgrades_crds: args.upgrade_crds,
    };
    let cluster = cluster.connect().await?;
    let probes = args.server.start(Default::default()).await?;

    controller::run(cluster, options, probes).await?;
    Ok(ExitCode::SUCCESS)
}
