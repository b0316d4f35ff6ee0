//! Runs laminate's controller, daemon and API server as plain processes, and keeps them running.

use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::exits::Role;
use crate::{ControlPlane, Process};

const TEND_PAUSE: Duration = Duration::from_millis(25);

/// Starts a role under its ServiceAccount, and starts it again whenever it ends by itself.
pub fn role(plane: &ControlPlane, name: &str, role: &str, args: &[&str]) -> Result<Arc<Process>> {
    let command = role_command(plane, role, args)?;
    let role = match role {
        "controller" => Role::Controller,
        "apiserver" => Role::OcServer,
        "daemon" => Role::Daemon,
        _ => bail!("laminate has no role {role}"),
    };

    let process = Process::supervised(&plane.sandbox, name, command, &plane.exits, role)?;
    process.start()?;

    let process = Arc::new(process);
    keep(&process, Process::revive);
    Ok(process)
}

/// Calls `tend` again and again, for as long as anyone else holds `subject`. A failure is tried
/// again, and is shown if `LAB_VERBOSE` is set.
pub fn keep<T: Send + Sync + 'static>(
    subject: &Arc<T>,
    mut tend: impl FnMut(&T) -> Result<()> + Send + 'static,
) {
    let weak = Arc::downgrade(subject);
    let is_verbose = std::env::var_os("LAB_VERBOSE").is_some();

    thread::spawn(move || {
        while let Some(subject) = weak.upgrade() {
            if let Err(error) = tend(&subject)
                && is_verbose
            {
                eprintln!("lab: {error:#}");
            }

            drop(subject);
            thread::sleep(TEND_PAUSE);
        }
    });
}

pub fn role_command(plane: &ControlPlane, role: &str, args: &[&str]) -> Result<Command> {
    let kubeconfig = plane.account_kubeconfig(&format!("laminate-{role}"), None)?;

    let mut command = plane.sandbox.laminate(&[role])?;
    command.args(args).env("KUBECONFIG", kubeconfig);
    Ok(command)
}
