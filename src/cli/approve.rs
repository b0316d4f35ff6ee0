//! `laminate approve`: shows what the base that waits would change, and lets the pool use it.
//!
//! The approval is an annotation on the LayeredPool. It names a digest, so it covers no later base.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::changes::update;
use super::image_args::ImageArgs;
use super::output::{self, OutputArgs};
use super::pools::{Pool, PoolArg};
use super::wait::WaitArgs;
use crate::api::names;
use crate::api::reference::ImageRef;
use crate::cluster::ClusterArgs;
use crate::plan::packages::Update;

const EXAMPLES: &str = "\
Examples:
  laminate approve worker --dry-run    See which packages it changes
  laminate approve worker --wait       Accept it, and follow it to the nodes";

/// Accept the base that waits under `baseUpdates: Manual`
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Only show what the base would change
    #[arg(long, conflicts_with = "wait")]
    dry_run: bool,
    #[command(flatten)]
    wait: WaitArgs,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    pool: &'a str,
    base: &'a ImageRef,
    approved: bool,
    #[serde(flatten)]
    update: Update,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let name = &pool.name;

    let status = pool.layered().await?.status;
    let Some(base) = status.and_then(|status| status.waiting_base) else {
        bail!(
            "no base waits for approval in pool {name}; `laminate status {name}` shows one that \
             does"
        );
    };

    // Whoever may approve can do so, even if the registry is out of their reach.
    let update = compare(&pool, &args.images, &base).await;
    let update = update.unwrap_or_else(Update::failed);

    if !args.dry_run {
        let approval = json!({"metadata": {"annotations": {names::APPROVED_BASE: base.digest()}}});
        pool.patch_settings(&approval).await?;
    }

    let report = Report {
        pool: name,
        base: &base,
        approved: !args.dry_run,
        update,
    };
    args.output.report(&report, || report.for_people())?;

    args.wait.follow(&pool.cluster, name).await?;
    Ok(ExitCode::SUCCESS)
}

/// With the base of the revision that the pool is on.
async fn compare(pool: &Pool, images: &ImageArgs, base: &ImageRef) -> Result<Update> {
    let (history, appender) = tokio::try_join!(pool.history(), images.appender(&pool.cluster))?;

    let target = history.target().with_context(|| pool.has_no_revision())?;
    Ok(appender.base_update(&target.spec.product, base).await)
}

impl Report<'_> {
    fn for_people(&self) -> String {
        let Self { pool, base, .. } = self;

        let mut lines = vec![if self.approved {
            format!("pool {pool} may use the base {base}")
        } else {
            format!("the base {base} waits for `laminate approve {pool}`")
        }];

        lines.extend(update::package_lines(&self.update));
        if self.update.changes_no_package() {
            lines.extend([String::new(), "No package changes.".to_owned()]);
        }
        if let Some(download) = update::download(&self.update) {
            lines.extend([String::new(), download]);
        }

        output::lines(&lines)
    }
}
