//! `laminate completions`: prints the script that makes a shell ask laminate at each Tab.
//!
//! `cli::run` answers those questions, with pool names from [`pools`].

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompletionCandidate};

use super::output;
use super::pools::PoolList;
use crate::cluster::ClusterArgs;

/// A shell that waits longer for a Tab seems to hang.
const COMPLETION_TIMEOUT: Duration = Duration::from_secs(2);

/// Print the script that completes commands, flags and pool names
#[derive(clap::Args)]
#[command(after_help = "Example:\n  source <(laminate completions bash)")]
pub struct Args {
    /// The shell that will read the script
    #[arg(value_parser = ["bash", "zsh", "fish", "elvish", "powershell"])]
    shell: String,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let shells = Shells::builtins();
    let shell = shells
        .completer(&args.shell)
        .context("that shell is not known")?;

    let mut script = Vec::new();
    shell.write_registration("COMPLETE", "laminate", "laminate", "laminate", &mut script)?;

    output::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

/// Completes a pool's name from the current cluster.
pub fn pools() -> ArgValueCandidates {
    ArgValueCandidates::new(|| -> Vec<CompletionCandidate> {
        let names = names_in_current_cluster().unwrap_or_default();
        names.into_iter().map(CompletionCandidate::new).collect()
    })
}

/// Completion runs before the command's own runtime exists.
fn names_in_current_cluster() -> Result<Vec<String>> {
    let current = ClusterArgs {
        kubeconfig: None,
        context: None,
        namespace: String::new(),
    };
    let listing = async { PoolList::read(&current.connect().await?).await };

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let list =
        runtime.block_on(async { tokio::time::timeout(COMPLETION_TIMEOUT, listing).await })??;

    Ok(list.names())
}
