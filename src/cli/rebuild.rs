//! `laminate rebuild`: runs a pool's container builds again, without the layer cache.
//!
//! It only creates Builds, as `oc start-build` does. The controller, or OpenShift, runs them.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::pools::PoolArg;
use super::wait::WaitArgs;
use super::{logs, output};
use crate::api::build::{self, BuildArg, BuildRequest, StrategyOptions, Verdict, Volume};
use crate::api::layered_pool::LayeredPoolSpec;
use crate::api::stream::{CONTENT, CUSTOM};
use crate::build::backend;
use crate::build::catalog::Kinds;
use crate::cluster::ClusterArgs;
use crate::plan::build::{context, recipe};

const POLL: Duration = Duration::from_secs(1);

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

/// A BuildConfig to start.
struct Stage {
    config: String,
    /// Its Dockerfile, with a `FROM`.
    whole: Option<String>,
    context: Vec<Volume>,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let spec = pool.layered().await?.spec;

    let request = request(&args.build_arg)?;
    let kinds = Kinds::detect(&pool.cluster).await?;
    let backend = backend::for_client(&kinds);

    let mut builds: Vec<String> = Vec::new();
    for stage in stages(&kinds, &pool.name, &spec).await? {
        if let Some(below) = builds.last()
            && kinds.is_openshift()
            && !comes_out_unchanged(&kinds, below).await?
        {
            break;
        }

        let request = BuildRequest {
            context: stage.context,
            ..request.clone()
        };
        let build = backend
            .instantiate(&stage.config, stage.whole.as_deref(), request)
            .await?;
        output::print(&format!("build {} started\n", build.name()))?;
        builds.push(build.name().to_owned());
    }

    if args.follow {
        for name in &builds {
            logs::print(&kinds, name, true).await?;

            let build = kinds.build(name).await?;
            ensure!(!build.has_failed(), "{}", build.failure());
        }
    }

    args.wait.follow(&pool.cluster, &pool.name).await?;
    Ok(ExitCode::SUCCESS)
}

fn request(pairs: &[String]) -> Result<BuildRequest> {
    let mut build_args = Vec::new();
    for pair in pairs {
        let no_value = || format!("--build-arg {pair:?} has no value; write NAME=VALUE");
        let (name, value) = pair.split_once('=').with_context(no_value)?;

        build_args.push(BuildArg {
            name: name.to_owned(),
            value: value.to_owned(),
        });
    }

    Ok(BuildRequest {
        docker_strategy_options: StrategyOptions {
            build_args,
            no_cache: Some(true),
        },
        ..BuildRequest::because("Manually triggered")
    })
}

/// Those that have steps. With none, an empty Build still asks for this release's corrections.
async fn stages(kinds: &Kinds, pool: &str, spec: &LayeredPoolSpec) -> Result<Vec<Stage>> {
    let mut stages = Vec::new();

    for (suffix, of_pool, context) in [
        (CONTENT, None, Vec::new()),
        (CUSTOM, spec.dockerfile.as_deref(), context::sources(spec)?),
    ] {
        let config = build::config_name(pool, suffix);
        let stored = kinds.config(&config).await?;

        match recipe::custom_dockerfile(of_pool.unwrap_or(stored.spec.dockerfile())) {
            Ok(None) => {}
            // The Build will say what is wrong with it.
            whole => stages.push(Stage {
                config,
                whole: whole.unwrap_or_default(),
                context,
            }),
        }
    }

    if stages.is_empty() {
        output::progress(
            "the pool has no packages and no Dockerfile steps, so only its config layer is made \
             again",
        );
        stages.push(Stage {
            config: build::config_name(pool, CONTENT),
            whole: None,
            context: Vec::new(),
        });
    }
    Ok(stages)
}

/// OpenShift starts a Build at once, on the image that is below it then. Where the packages change,
/// the controller starts the custom build itself.
async fn comes_out_unchanged(kinds: &Kinds, name: &str) -> Result<bool> {
    output::progress(&format!(
        "waiting for build {name}, which the custom build stands on"
    ));

    loop {
        let build = kinds.build(name).await?;
        ensure!(!build.has_failed(), "{}", build.failure());

        if let Some(verdict) = build.verdict() {
            return Ok(verdict == Verdict::Unchanged);
        }
        tokio::time::sleep(POLL).await;
    }
}
