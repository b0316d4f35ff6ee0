//! `laminate doctor`: checks the installation, then each pool and its nodes.
//!
//! Each submodule makes the findings about its subject, and this one prints them.

mod installation;
mod node;
mod pool;
mod probes;
mod registry;

use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::completions;
use super::output::{self, BAD, BUSY, GOOD, OutputArgs, paint};
use crate::api::describe;
use crate::cluster::ClusterArgs;
use crate::install::checks;

const EXAMPLES: &str = "\
Examples:
  laminate doctor
  laminate enable worker --paused && laminate doctor worker";

/// Check an installation, and say how to cure what is wrong
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The pools to check [default: those that are layered]
    #[arg(value_name = "POOL", add = completions::pools())]
    pools: Vec<String>,
    #[command(flatten)]
    output: OutputArgs,
}

#[derive(Serialize)]
struct Finding {
    check: String,
    ok: bool,
    /// It is in order, but should be looked at. This does not fail the command.
    warning: bool,
    message: String,
}

impl Finding {
    fn new(check: &str, outcome: Result<String>) -> Self {
        Self {
            check: check.to_owned(),
            ok: outcome.is_ok(),
            warning: false,
            message: outcome.unwrap_or_else(|error| describe(&error)),
        }
    }

    fn warning(check: &str, message: String) -> Self {
        Self {
            warning: true,
            ..Self::new(check, Ok(message))
        }
    }

    fn row(&self) -> Vec<String> {
        let result = match (self.ok, self.warning) {
            (false, _) => paint(BAD, "FAILED"),
            (true, true) => paint(BUSY, "warning"),
            (true, false) => paint(GOOD, "ok"),
        };

        vec![self.check.clone(), result, self.message.clone()]
    }
}

pub async fn run(args: Args, cluster: &ClusterArgs) -> Result<ExitCode> {
    let cluster = cluster.connect().await?;
    let mut findings = vec![Finding::new("cluster", checks::version(&cluster).await)];

    match cluster.settings().await {
        Err(error) => findings.push(Finding::new("settings", Err(error))),
        Ok(settings) => {
            findings.extend(installation::findings(&cluster, &settings).await?);
            findings.extend(registry::findings(&cluster, &settings, &args.pools).await?);
            findings.extend(pool::findings(&cluster, &args.pools).await?);
        }
    }

    args.output.report(&findings, || for_people(&findings))?;

    if findings.iter().all(|finding| finding.ok) {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

fn for_people(findings: &[Finding]) -> String {
    let rows = findings.iter().map(Finding::row).collect();

    output::table(&["CHECK", "RESULT", "DETAIL"], rows)
}
