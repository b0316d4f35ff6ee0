//! `laminate completions`: prints the script that makes a shell ask laminate at each Tab.
//!
//! `cli::run` answers those questions, with pool names from `pools::candidates`.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::env::Shells;

use super::output;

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
