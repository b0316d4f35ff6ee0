//! `laminate rebuild`

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::pools::PoolArg;
use super::wait::WaitArgs;
use super::{logs, output};
use crate::api::build::{self, Build, BuildConfig};
use crate::api::stream::{CONTENT, CUSTOM};
use crate::build::catalog::Kinds;
use crate::cluster::ClusterArgs;
use crate::plan::build::recipe;

/// Run a pool's container builds again, without the layer cache
#[derive(clap::Args)]
#[command(after_help = "Example:\n  laminate rebuild worker --follow --wait")]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Print the log, and fail if the build does
    #[arg(short, long)]
    follow: bool,
    /// A value for an ARG of the Dockerfile
    #[arg(long, value_name = "NAME=VALUE")]
    build_arg: Vec<String>,
    #[command(flatten)]
    wait: WaitArgs,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    pool.layered().await?;
    let argument = |pair: &String| {
        let (name, value) = pair
            .split_once('=')
            .with_context(|| format!("--build-arg {pair:?} has no value; write NAME=VALUE"))?;
        Ok(json!({"name": name, "value": value}))
    };
    let options = json!({"noCache": true, "buildArgs": args.build_arg.iter().map(argument).collect::<Result<Vec<_>>>()?});
    let request = json!({"dockerStrategyOptions": options, "triggeredBy": [{"message": "Manually triggered"}]});
    let kinds = Kinds::detect(&pool.cluster).await?;
    let mut configs = Vec::new();
    for name in [CONTENT, CUSTOM].map(|suffix| build::config_name(&pool.name, suffix)) {
        let config = BuildConfig(
            kinds
                .api("BuildConfig")
                .get(&name)
                .await
                .with_context(|| format!("reading BuildConfig {name}"))?,
        );
        match recipe::custom_dockerfile(config.dockerfile()) {
            Ok(None) => {}
            whole => configs.push((name, whole.unwrap_or_default())),
        }
    }
    if configs.is_empty() {
        output::progress(
            "the pool has no packages and no Dockerfile steps, so only its config layer is made again",
        );
        configs.push((build::config_name(&pool.name, CONTENT), None));
    }
    let mut builds: Vec<String> = Vec::new();
    for (config, whole) in configs {
        if let Some(below) = builds.last().filter(|_| kinds.is_native)
            && !comes_out_unchanged(&kinds, below).await?
        {
            break;
        }
        builds.push(
            kinds
                .instantiate(&config, whole.as_deref(), &request)
                .await?
                .name(),
        );
        output::print(&format!("build {} started\n", builds[builds.len() - 1]))?;
    }
    for name in builds.iter().filter(|_| args.follow) {
        logs::print(&kinds, name, true).await?;
        let build = Build(kinds.api("Build").get(name).await?);
        ensure!(
            build.phase() == "Complete" || !build.is_finished(),
            "{}",
            build.failure()
        );
    }
    args.wait
        .follow(&pool.cluster, &pool.name)
        .await
        .map(|()| ExitCode::SUCCESS)
}

/// OpenShift starts a Build at once, on the image that is below it then. Where the packages change,
/// the controller starts the custom build itself.
async fn comes_out_unchanged(kinds: &Kinds, name: &str) -> Result<bool> {
    output::progress(&format!(
        "waiting for build {name}, which the custom build stands on"
    ));
    loop {
        let build = Build(
            kinds
                .api("Build")
                .get(name)
                .await
                .with_context(|| format!("reading Build {name}"))?,
        );
        ensure!(
            build.phase() == "Complete" || !build.is_finished(),
            "{}",
            build.failure()
        );
        if let Some(verdict) = build.annotation(build::VERDICT) {
            return Ok(verdict == "unchanged");
        }
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
}
