//! The command line: parses the arguments, and runs one command or role.
//!
//! Each command is a module with its `Args` and a `run`. They share `output` for all that they
//! print, `pools` for reading the cluster, `input` for reading files, `image_args` for reading
//! images, `viewer` and `changes` for comparing revisions, and `wait` for `--wait`.

mod apiserver;
mod approve;
mod blame;
mod build;
mod changes;
mod completions;
mod controller;
mod convert;
mod daemon;
mod diff;
mod disable;
mod doctor;
mod enable;
mod first_boot;
mod forget;
mod history;
mod hold;
mod ignition;
mod image_args;
mod input;
mod install;
mod logs;
mod output;
mod packages;
mod plan;
mod pools;
mod rebuild;
#[cfg(test)]
mod reference;
mod render;
mod repair;
mod resume;
mod rollback;
mod runtime;
mod status;
mod uninstall;
mod viewer;
mod wait;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::cluster::ClusterArgs;
use crate::host;

const EXAMPLES: &str = "\
Examples:
  laminate enable worker                 Hand a pool to laminate
  laminate plan worker -f chrony.yaml    See what an edit would do
  laminate status worker --wait          Follow it to the nodes
  laminate rollback worker               Undo it";

/// Build bootable OS images from MachineConfigs, and roll them out to nodes.
#[derive(Parser)]
#[command(name = "laminate", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// Each command's help is on its `Args`.
#[derive(Subcommand)]
enum Command {
    Install(Box<install::Args>),
    Uninstall(uninstall::Args),
    Doctor(doctor::Args),
    Enable(enable::Args),
    Disable(disable::Args),
    Forget(forget::Args),
    Status(status::Args),
    History(history::Args),
    Diff(diff::Args),
    Blame(blame::Args),
    Packages(packages::Args),
    Plan(plan::Args),
    Rollback(rollback::Args),
    Resume(resume::Args),
    Hold(hold::HoldArgs),
    Release(hold::ReleaseArgs),
    Rebuild(rebuild::Args),
    Logs(logs::Args),
    Approve(approve::Args),
    Repair(repair::Args),
    Ignition(ignition::Args),
    Render(render::Args),
    Convert(convert::Args),
    Build(build::Args),
    Completions(completions::Args),
    Controller(controller::Args),
    Daemon(daemon::Args),
    FirstBoot(first_boot::Args),
    Apiserver(apiserver::Args),
}

/// Runs the command that this process's arguments name.
pub fn run() -> ExitCode {
    // The daemon starts this binary again to run a program in the host's mount namespace.
    let mut arguments = std::env::args_os().skip(1);
    let first = arguments.next().unwrap_or_default();
    if first == host::command::ENTER {
        let Err(error) = host::command::enter_and_run(arguments);
        output::error(&crate::api::describe(&error));
        return ExitCode::FAILURE;
    }

    // If a shell is asking for completions, this answers and exits.
    clap_complete::CompleteEnv::with_factory(Cli::command).complete();

    let Cli { command, cluster } = Cli::parse();
    let is_role = matches!(
        command,
        Command::Controller(_) | Command::Daemon(_) | Command::FirstBoot(_) | Command::Apiserver(_)
    );
    runtime::run(is_role, dispatch(command, &cluster))
}

async fn dispatch(command: Command, cluster: &ClusterArgs) -> Result<ExitCode> {
    match command {
        Command::Install(args) => install::run(*args, cluster).await,
        Command::Uninstall(args) => uninstall::run(args, cluster).await,
        Command::Doctor(args) => doctor::run(args, cluster).await,
        Command::Enable(args) => enable::run(args, cluster).await,
        Command::Disable(args) => disable::run(args, cluster).await,
        Command::Forget(args) => forget::run(args, cluster).await,
        Command::Status(args) => status::run(args, cluster).await,
        Command::History(args) => history::run(args, cluster).await,
        Command::Diff(args) => diff::run(args, cluster).await,
        Command::Blame(args) => blame::run(args, cluster).await,
        Command::Packages(args) => packages::run(args, cluster).await,
        Command::Plan(args) => plan::run(args, cluster).await,
        Command::Rollback(args) => rollback::run(args, cluster).await,
        Command::Resume(args) => resume::run(args, cluster).await,
        Command::Hold(args) => hold::hold(args, cluster).await,
        Command::Release(args) => hold::release(args, cluster).await,
        Command::Rebuild(args) => rebuild::run(args, cluster).await,
        Command::Logs(args) => logs::run(args, cluster).await,
        Command::Approve(args) => approve::run(args, cluster).await,
        Command::Repair(args) => repair::run(args, cluster).await,
        Command::Ignition(args) => ignition::run(args, cluster).await,
        Command::Render(args) => render::run(args).await,
        Command::Convert(args) => convert::run(&args),
        Command::Build(args) => build::run(args).await,
        Command::Completions(args) => completions::run(&args),
        Command::Controller(args) => controller::run(args, cluster).await,
        Command::Daemon(args) => daemon::run(args, cluster).await,
        Command::FirstBoot(args) => first_boot::run(args).await,
        Command::Apiserver(args) => apiserver::run(args, cluster).await,
    }
}

/// A value that differs from every earlier one.
fn token() -> String {
    format!("{}-{}", jiff::Timestamp::now(), std::process::id())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_is_consistent() {
        Cli::command().debug_assert();
    }
}
