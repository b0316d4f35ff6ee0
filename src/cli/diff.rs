//! `laminate diff`

use std::process::ExitCode;

use anyhow::{Context, Result};
use serde::Serialize;

use super::output::{BAD, GOOD, OutputArgs, STRONG, paint};
use super::pools::{ImageArgs, PoolArg};
use crate::api::count;
use crate::api::reference::ImageRef;
use crate::api::revision::{BuiltImage, PoolRevision};
use crate::cluster::ClusterArgs;
use crate::plan::diff::{self, Diff, FileDiff, Pair, Snapshot};

/// Show what a revision changed, or what differs between two
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  laminate diff worker        The newest revision\n  laminate diff worker 7      Revision 7\n  laminate diff worker 3 7    From revision 3 to revision 7"
)]
pub struct Args {
    #[command(flatten)]
    pool: PoolArg,
    /// Alone, the revision to show; with B, the one to start from
    a: Option<u64>,
    b: Option<u64>,
    #[command(flatten)]
    output: OutputArgs,
    #[command(flatten)]
    images: ImageArgs,
}

/// What differs between two products, in and beneath their config layers.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    pub base: Option<Pair<Option<ImageRef>>>,
    pub packages: Option<Pair<Vec<String>>>,
    #[serde(flatten)]
    pub diff: Diff,
}

#[derive(Serialize)]
struct Shown {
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
        None => history
            .newest_first()
            .next()
            .with_context(|| pool.has_no_revision())?,
    };
    let from = match args.a.filter(|_| args.b.is_some()) {
        Some(number) => Some(history.get(&pool.name, number)?),
        None => history
            .newest_first()
            .find(|earlier| earlier.number() < to.number() && !earlier.spec.held),
    };
    let open = async |revision: Option<&PoolRevision>| match revision {
        Some(revision) => appender
            .snapshot(&revision.spec.product)
            .await
            .with_context(|| format!("opening revision {}", revision.number())),
        None => Ok(Snapshot::default()),
    };
    let (old, new) = tokio::try_join!(open(from), open(Some(to)))?;
    let product = &to.spec.product;
    let changes = Changes::new(
        from.map(|from| &from.spec.product),
        product.base.as_ref(),
        &product.packages,
        diff::between(&old, &new),
    );
    let shown = Shown {
        from: from.map(PoolRevision::number),
        to: to.number(),
        changes,
    };
    let start = from.map_or_else(
        || "the base".to_owned(),
        |from| format!("revision {} ({})", from.number(), from.image().short()),
    );
    let title = paint(
        STRONG,
        &format!(
            "{start} → revision {} ({})",
            to.number(),
            to.image().short()
        ),
    );
    let elsewhere = if new.layer.is_none() {
        "\nThis image was built elsewhere, and has no record of its files.\n"
    } else {
        ""
    };
    args.output.report(&shown, || {
        format!("{title}\n{elsewhere}{}", shown.changes.for_people())
    })?;
    Ok(ExitCode::SUCCESS)
}

impl Changes {
    pub fn new(
        old: Option<&BuiltImage>,
        base: Option<&ImageRef>,
        packages: &[String],
        diff: Diff,
    ) -> Self {
        Self {
            base: old.and_then(|old| Pair::if_different(old.base.clone(), base.cloned())),
            packages: Pair::if_different(
                old.map(|old| old.packages.clone()).unwrap_or_default(),
                packages.to_vec(),
            ),
            diff,
        }
    }

    pub fn for_people(&self) -> String {
        let mut lines: Vec<String> = Vec::new();
        let mut section = |title: &str, from: Vec<String>, to: Vec<String>| {
            lines.extend([String::new(), paint(STRONG, title)]);
            lines.extend(
                from.iter()
                    .map(|line| paint(BAD, &format!("-{line}")))
                    .chain(to.iter().map(|line| paint(GOOD, &format!("+{line}")))),
            );
        };
        let only = |these: &[String], others: &[String]| {
            these
                .iter()
                .filter(|one| !others.contains(one))
                .cloned()
                .collect::<Vec<_>>()
        };
        if let Some(Pair { from, to }) = &self.base {
            section(
                "base",
                from.iter().map(ImageRef::to_string).collect(),
                to.iter().map(ImageRef::to_string).collect(),
            );
        }
        if let Some(Pair { from, to }) = &self.packages {
            section("packages", only(from, to), only(to, from));
        }
        if self.diff.system_paths > 0 {
            section(
                &format!(
                    "{} beneath the config layer",
                    count(self.diff.system_paths, "changed path")
                ),
                Vec::new(),
                Vec::new(),
            );
        }
        if let Some(Pair { from, to }) = &self.diff.kernel_arguments {
            let line = |all: &Vec<String>| {
                Some(all.join(" "))
                    .filter(|line| !line.is_empty())
                    .into_iter()
                    .collect()
            };
            section("kernel arguments", line(from), line(to));
        }
        self.diff.passwords.iter().for_each(|user| {
            section(
                &format!("password of {user}: changed, not shown"),
                Vec::new(),
                Vec::new(),
            )
        });
        lines.extend(self.diff.files.iter().flat_map(file_lines));
        if lines.is_empty() {
            "\nNo file, unit or setting differs.\n".to_owned()
        } else {
            lines.join("\n") + "\n"
        }
    }
}

fn file_lines(file: &FileDiff) -> Vec<String> {
    let unit = file
        .unit
        .as_ref()
        .map(|unit| format!(" (unit {unit})"))
        .unwrap_or_default();
    let mut lines = vec![
        String::new(),
        paint(STRONG, &format!("{} {}{unit}", file.change, file.path)),
    ];
    for (what, pair) in [("mode", &file.mode), ("owner", &file.owner)] {
        match pair.as_ref().map(|pair| (&pair.from, &pair.to)) {
            Some((Some(from), Some(to))) => lines.push(format!("{what} {from} → {to}")),
            Some((None, Some(to))) if to != "0:0" => lines.push(format!("{what} {to}")),
            _ => {}
        }
    }
    lines.extend(file.summary.clone());
    if let Some(hunks) = file.diff.as_ref().filter(|hunks| !hunks.is_empty()) {
        let side = |prefix: &str, absent: &str| {
            if file.change == absent {
                "/dev/null".to_owned()
            } else {
                format!("{prefix}{}", file.path)
            }
        };
        lines.extend([
            format!("--- {}", side("a", "added")),
            format!("+++ {}", side("b", "removed")),
        ]);
        // A file's text must not steer the terminal.
        let hunks = hunks.replace(
            |c: char| c.is_control() && !matches!(c, '\n' | '\t'),
            "\u{fffd}",
        );
        lines.extend(hunks.lines().map(|line| match line.chars().next() {
            Some('+') => paint(GOOD, line),
            Some('-') => paint(BAD, line),
            _ => line.to_owned(),
        }));
    }
    lines
}
