//! `laminate diff`: what differs between the images of two revisions.
//!
//! `plan::diff` compares their files, and `plan::packages` their packages. [`Changes`] shows the
//! result, here and in `laminate plan`.

use std::fmt::Display;
use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::image_args::ImageArgs;
use super::node_arg::{NodeArg, Viewer};
use super::output::{self, BAD, GOOD, OutputArgs, STRONG, paint};
use super::pools::PoolArg;
use super::update;
use crate::api::count;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::cluster::ClusterArgs;
use crate::plan::diff::{self, Diff, FileDiff, Pair, Snapshot};
use crate::plan::history::History;
use crate::plan::packages::Update;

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

/// What differs between two images, in and beneath their config layers.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    pub base: Option<Pair<Option<ImageRef>>>,
    pub packages: Option<Pair<Vec<String>>>,
    #[serde(flatten)]
    pub diff: Diff,
    #[serde(flatten)]
    pub update: Update,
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
        _ => predecessor(&history, to),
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

/// The revision that the pool was on before. One that a pin held back does not count.
fn predecessor<'a>(history: &'a History, revision: &PoolRevision) -> Option<&'a PoolRevision> {
    history
        .newest_first()
        .find(|earlier| earlier.number() < revision.number() && !earlier.spec.held)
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

impl Changes {
    pub fn new(
        old: Option<&BuiltImage>,
        base: Option<&ImageRef>,
        packages: &[String],
        diff: Diff,
    ) -> Self {
        let old_packages = old.map(|old| old.packages.clone()).unwrap_or_default();

        Self {
            base: old.and_then(|old| Pair::if_different(old.base.clone(), base.cloned())),
            packages: Pair::if_different(old_packages, packages.to_vec()),
            diff,
            update: Update::default(),
        }
    }

    pub fn for_people(&self) -> String {
        let mut lines = self.system_lines();
        for user in &self.diff.passwords {
            lines.extend(heading(&format!("password of {user}: changed, not shown")));
        }
        for file in &self.diff.files {
            lines.extend(file_lines(file));
        }

        if lines.is_empty() {
            lines.extend([
                String::new(),
                "No file, unit or setting differs.".to_owned(),
            ]);
        }
        if let Some(download) = update::download(&self.update) {
            lines.extend([String::new(), download]);
        }

        output::lines(&lines)
    }

    /// What lies beneath the config layer, and the kernel arguments.
    fn system_lines(&self) -> Vec<String> {
        let mut lines = Vec::new();

        if let Some(Pair { from, to }) = &self.base {
            lines.extend(heading("base"));
            lines.extend(from.iter().map(removed));
            lines.extend(to.iter().map(added));
        }

        if let Some(Pair { from, to }) = &self.packages {
            lines.extend(heading("packages"));
            lines.extend(from.iter().filter(|name| !to.contains(name)).map(removed));
            lines.extend(to.iter().filter(|name| !from.contains(name)).map(added));
        }

        lines.extend(update::package_lines(&self.update));

        if self.diff.system_paths > 0 {
            let paths = count(self.diff.system_paths, "changed path");
            lines.extend(heading(&format!("{paths} beneath the config layer")));
        }

        if let Some(Pair { from, to }) = &self.diff.kernel_arguments {
            lines.extend(heading("kernel arguments"));
            if !from.is_empty() {
                lines.push(removed(from.join(" ")));
            }
            if !to.is_empty() {
                lines.push(added(to.join(" ")));
            }
        }
        lines
    }
}

fn heading(title: &str) -> Vec<String> {
    vec![String::new(), paint(STRONG, title)]
}

fn removed(what: impl Display) -> String {
    paint(BAD, &format!("-{what}"))
}

fn added(what: impl Display) -> String {
    paint(GOOD, &format!("+{what}"))
}

fn file_lines(file: &FileDiff) -> Vec<String> {
    let mut title = format!("{} {}", file.change, file.path);
    if let Some(unit) = &file.unit {
        title += &format!(" (unit {unit})");
    }

    let mut lines = heading(&title);
    lines.extend(attribute_line("mode", file.mode.as_ref()));
    lines.extend(attribute_line("owner", file.owner.as_ref()));
    lines.extend(file.summary.clone());

    if let Some(hunks) = &file.diff
        && !hunks.is_empty()
    {
        lines.extend(unified_lines(file, hunks));
    }
    lines
}

/// That a new file is root's goes without saying.
fn attribute_line(what: &str, change: Option<&Pair<Option<String>>>) -> Option<String> {
    let change = change?;
    let to = change.to.as_ref()?;

    match &change.from {
        Some(from) => Some(format!("{what} {from} → {to}")),
        None if to == "0:0" => None,
        None => Some(format!("{what} {to}")),
    }
}

fn unified_lines(file: &FileDiff, hunks: &str) -> Vec<String> {
    let old_name = match file.change {
        "added" => "/dev/null".to_owned(),
        _ => format!("a{}", file.path),
    };
    let new_name = match file.change {
        "removed" => "/dev/null".to_owned(),
        _ => format!("b{}", file.path),
    };
    let mut lines = vec![format!("--- {old_name}"), format!("+++ {new_name}")];

    // Printing would drop colours and carriage returns, which may be the very change.
    let hunks = hunks.replace(output::steers_terminal, "\u{fffd}");
    for line in hunks.lines() {
        lines.push(match line.chars().next() {
            Some('+') => paint(GOOD, line),
            Some('-') => paint(BAD, line),
            _ => line.to_owned(),
        });
    }
    lines
}
