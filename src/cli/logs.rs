//! `laminate logs`

use std::process::ExitCode;

use anyhow::{Context, Result};
use futures::TryStreamExt;
use kube::ResourceExt;

use super::output;
use super::pools::PoolArg;
use crate::api::build::{self, Build};
use crate::api::stream::{CONTENT, CUSTOM};
use crate::build::catalog::Kinds;
use crate::build::logs;
use crate::cluster::ClusterArgs;

/// Show the log of a pool's newest container build
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate logs worker --follow")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Keep printing until the build ends
    #[arg(short, long)]
    follow: bool,
    /// An earlier Build instead
    #[arg(long, value_name = "NAME")]
    build: Option<String>,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let (kinds, configs) = (
        Kinds::detect(&pool.cluster).await?,
        [CONTENT, CUSTOM].map(|suffix| build::config_name(&pool.name, suffix)),
    );
    let stage = |build: &Build| {
        configs
            .iter()
            .position(|config| build.annotation(build::CONFIG_NAME) == Some(config))
    };
    let builds = kinds
        .list("Build")
        .await?
        .into_iter()
        .map(Build)
        .filter(|build| stage(build).is_some());
    let newest = builds
        .filter(|build| args.build.as_ref().is_none_or(|name| *name == build.name()))
        .max_by_key(|build| (build.0.creation_timestamp(), stage(build), build.number()));
    match newest {
        Some(build) => {
            output::progress(&format!("Build {} is {}", build.name(), build.phase()));
            print(&kinds, &build.name(), args.follow).await?;
        }
        None if args.build.is_some() => {
            anyhow::bail!(
                "pool {} has no Build of that name; `kubectl get builds` lists them",
                pool.name
            )
        }
        None => output::progress(&format!(
            "pool {} has run no container build: a config layer alone needs none",
            pool.name
        )),
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn print(kinds: &Kinds, build: &str, follow: bool) -> Result<()> {
    let mut pieces = logs::read(kinds.clone(), build.to_owned(), follow);
    while let Some(piece) = pieces
        .try_next()
        .await
        .with_context(|| format!("reading the log of Build {build}"))?
    {
        output::print(&String::from_utf8_lossy(&piece))?;
    }
    Ok(())
}
