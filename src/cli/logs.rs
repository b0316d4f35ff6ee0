//! `laminate logs`: prints the log of the newest Build of either of a pool's BuildConfigs.
//!
//! `rebuild --follow` prints logs too.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;

use super::output;
use super::pools::PoolArg;
use crate::api::build::{self, Build};
use crate::api::stream::{CONTENT, CUSTOM};
use crate::build::backend;
use crate::build::catalog::Kinds;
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
    let kinds = Kinds::detect(&pool.cluster).await?;

    let mut builds: Vec<Build> = kinds
        .list("Build")
        .await?
        .into_iter()
        .map(Build::from)
        .collect();
    if let Some(name) = &args.build {
        builds.retain(|build| build.name() == name);
    }

    let name = &pool.name;
    match newest_of(name, builds) {
        Some(build) => {
            output::progress(&format!("Build {} is {}", build.name(), build.phase()));
            print(&kinds, build.name(), args.follow).await?;
        }
        None if args.build.is_some() => {
            bail!("pool {name} has no Build of that name; `kubectl get builds` lists them")
        }
        None => output::progress(&format!(
            "pool {name} has run no container build: a config layer alone needs none"
        )),
    }

    Ok(ExitCode::SUCCESS)
}

pub async fn print(kinds: &Kinds, build: &str, follow: bool) -> Result<()> {
    let mut pieces = backend::for_client(kinds).log(build, follow);
    let context = || format!("reading the log of Build {build}");

    while let Some(piece) = pieces.try_next().await.with_context(context)? {
        output::print(&String::from_utf8_lossy(&piece))?;
    }
    Ok(())
}

/// Of two that were made in one second, the custom build is the later.
fn newest_of(pool: &str, builds: Vec<Build>) -> Option<Build> {
    let configs = [CONTENT, CUSTOM].map(|suffix| build::config_name(pool, suffix));
    let stage = |build: &Build| {
        configs
            .iter()
            .position(|config| build.annotation(build::CONFIG_NAME) == Some(config))
    };

    let ours = builds.into_iter().filter(|build| stage(build).is_some());
    ours.max_by_key(|build| {
        (
            build.metadata.creation_timestamp.clone(),
            stage(build),
            build.number(),
        )
    })
}
