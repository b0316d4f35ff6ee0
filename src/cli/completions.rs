//! `laminate completions`

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompletionCandidate};
use kube::ResourceExt;

use super::output;
use crate::cluster::ClusterArgs;

/// A shell that waits longer for a Tab seems to hang.
const PATIENCE: Duration = Duration::from_secs(2);

/// Print the script that completes commands, flags and pool names
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(laminate completions bash)")]
pub struct Args {
    #[arg(value_parser = ["bash", "zsh", "fish", "elvish", "powershell"])]
    shell: String,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let (shells, mut script) = (Shells::builtins(), Vec::new());
    shells
        .completer(&args.shell)
        .context("that shell is not known")?
        .write_registration("COMPLETE", "laminate", "laminate", "laminate", &mut script)?;
    output::print(&String::from_utf8(script)?).map(|()| ExitCode::SUCCESS)
}

/// Completes a pool's name from the current cluster.
pub fn pools() -> ArgValueCandidates {
    ArgValueCandidates::new(|| {
        let list = async {
            super::pools::all(
                &ClusterArgs {
                    kubeconfig: None,
                    context: None,
                    namespace: String::new(),
                }
                .connect()
                .await?,
            )
            .await
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let found = runtime.ok().and_then(|runtime| {
            runtime
                .block_on(async { tokio::time::timeout(PATIENCE, list).await })
                .ok()?
                .ok()
        });
        found
            .iter()
            .flatten()
            .map(|pool| CompletionCandidate::new(pool.name_any()))
            .collect::<Vec<_>>()
    })
}
