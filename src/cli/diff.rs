//! `laminate diff`: what differs between the images of two revisions.
//!
//! `plan::diff` compares their files, and `plan::packages` their packages. `changes` shows the
//! result.

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::changes::Changes;
use super::image_args::ImageArgs;
use super::output::{OutputArgs, STRONG, paint};
use super::pools::PoolArg;
use super::viewer::{NodeArg, Viewer, predecessors};
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::cluster::ClusterArgs;
use crate::plan::diff::{self, Snapshot};

const EXAMPLES: &str = "\
Examples:
  laminate diff worker        The newest revision
  laminate diff worker 7      Revision 7
  laminate diff worker 3 7    From revision 3 to revision 7";

/// Show what a revision changed, or what differs between two
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Alone, the revision to show; with B, the one to start from
    a: Option<u64>,
    /// The revision to end at
    b: Option<u64>,
    #[command(flatten)]
    node: NodeArg,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

#[derive(Serialize)]
struct Report {
    from: Option<u64>,
    to: u64,
    #[serde(flatten)]
    changes: Changes,
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let pool = args.pool.open(cluster).await?;
    let (history, appender) =
        tokio::try_join!(pool.history(), args.images.appender(&pool.cluster))?;

    let to = match args.b.or(args.a) {
        Some(number) => history.get(&pool.name, number)?,
        None => {
            let newest = history.newest_first().next();
            newest.with_context(|| pool.has_no_revision())?
        }
    };
    let from = match (args.a, args.b) {
        (Some(number), Some(_)) => Some(history.get(&pool.name, number)?),
        _ => predecessors(&history, to).next(),
    };

    let viewer = args.node.viewer(&pool, &appender).await?;
    let (old, new) = tokio::try_join!(snapshot(&viewer, from), snapshot(&viewer, Some(to)))?;
    let before = from.map(|from| &from.spec.product);
    let base = to.spec.product.base.as_ref();
    let platforms = appender.platforms(to.image()).await?;

    let files = diff::between(&old, &new);
    let changes = Changes {
        update: appender
            .revision_update(before, base, Some(&platforms))
            .await,
        ..Changes::new(before, base, &to.spec.product.packages, files)
    };
    let report = Report {
        from: from.map(PoolRevision::number),
        to: to.number(),
        changes,
    };

    args.output.report(&report, || {
        let title = format!("{} → {}", label(from), label(Some(to)));

        let mut text = paint(STRONG, &title) + "\n";
        if new.layer.is_none() {
            text += "\nThis image was built elsewhere, and has no record of its files.\n";
        }
        text += &report.changes.for_people();

        let old_content = before.and_then(BuiltImage::content_id);
        if old_content != to.content_id() && !viewer.is_of_node() {
            text += "\nPer-node content differs too; --node shows a node's.\n";
        }
        text
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn snapshot(viewer: &Viewer<'_>, revision: Option<&PoolRevision>) -> Result<Snapshot> {
    let Some(revision) = revision else {
        return Ok(Snapshot::default());
    };

    let open = async {
        match viewer.variant(revision).await? {
            Some(variant) => Ok(variant.snapshot),
            None => viewer.appender.snapshot(&revision.spec.product).await,
        }
    };
    open.await
        .with_context(|| format!("opening revision {}", revision.number()))
}

fn label(revision: Option<&PoolRevision>) -> String {
    match revision {
        Some(revision) => format!(
            "revision {} ({})",
            revision.number(),
            revision.image().short()
        ),
        None => "the base".to_owned(),
    }
}
