//! Running the host's programs. Arguments are never joined into a shell line.
//!
//! From a pod, laminate starts a copy of itself, which enters the host's mount namespace and then
//! becomes the program. `capture` waits for it and collects its output.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::Host;
use super::capture::output_within;

/// As the first argument, makes this program [`enter_and_run`] the rest.
pub const ENTER: &str = "--run-on-host";
/// Longer than systemd gives a unit to stop and to start.
const TIMEOUT: Duration = Duration::from_secs(240);
/// For a whole image over a slow link.
pub const DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(2 * 3600);
/// How much of a command line, and of the end of its standard error, a message quotes.
const QUOTED_COMMAND: usize = 300;
const QUOTED_BYTES: usize = 1000;

/// A program ran, and failed.
#[derive(Debug, thiserror::Error)]
#[error("`{command}` failed: {said}")]
pub struct Failed {
    command: String,
    pub said: String,
}

impl Host {
    /// Returns the program's standard output.
    pub fn run(&self, program: &str, args: &[impl AsRef<OsStr>]) -> Result<String> {
        self.run_within(TIMEOUT, program, args)
    }

    pub fn run_within(
        &self,
        limit: Duration,
        program: &str,
        args: &[impl AsRef<OsStr>],
    ) -> Result<String> {
        self.run_with(&BTreeMap::new(), limit, program, args)
    }

    /// `environment` is for what must not show among the arguments, such as a proxy's password.
    pub fn run_with(
        &self,
        environment: &BTreeMap<String, String>,
        limit: Duration,
        program: &str,
        args: &[impl AsRef<OsStr>],
    ) -> Result<String> {
        let shown = command_text(program, args);
        tracing::debug!("running {shown}");

        let mut command = self.command(program);
        command
            .args(args)
            .envs(environment)
            .env("LC_ALL", "C.UTF-8");

        let output =
            output_within(command, limit).with_context(|| format!("starting {program}"))?;
        let Some(output) = output else {
            bail!("`{shown}` did not finish within {} s", limit.as_secs());
        };
        if !output.status.success() {
            let said = tail_on_one_line(&output.stderr);
            return Err(Failed {
                command: shown,
                said,
            }
            .into());
        }

        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn command(&self, program: &str) -> Command {
        if !self.enter {
            return Command::new(program);
        }

        let mut command = Command::new("/proc/self/exe");
        command
            .args([ENTER, program])
            .env_clear()
            .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    }

    pub fn has_program(&self, name: &str) -> bool {
        ["/usr/bin", "/usr/sbin"].iter().any(|directory| {
            let path = self.root.join(&format!("{directory}/{name}"));
            path.symlink_metadata().is_ok()
        })
    }
}

fn command_text(program: &str, args: &[impl AsRef<OsStr>]) -> String {
    let words: Vec<_> = args
        .iter()
        .map(|arg| arg.as_ref().to_string_lossy())
        .collect();

    crate::api::clip(&format!("{program} {}", words.join(" ")), QUOTED_COMMAND)
}

fn tail_on_one_line(stderr: &[u8]) -> String {
    let text = String::from_utf8_lossy(stderr);
    let text = text.trim();
    let start = text.ceil_char_boundary(text.len().saturating_sub(QUOTED_BYTES));

    text[start..].replace('\n', "; ")
}

/// For a program that was started through another, which its message need not name.
pub fn shown_as(mut error: anyhow::Error, program: &str, args: &[&str]) -> anyhow::Error {
    if let Some(failed) = error.downcast_mut::<Failed>() {
        failed.command = command_text(program, args);
    }

    error
}

/// Whether a program failed with these words.
pub fn said(error: &anyhow::Error, words: &str) -> bool {
    error
        .downcast_ref::<Failed>()
        .is_some_and(|failed| failed.said.contains(words))
}

/// Joins the mount namespace of process 1 and becomes the program. The kernel allows that only
/// before a second thread exists. Returns only on failure.
pub fn enter_and_run(mut argv: impl Iterator<Item = OsString>) -> Result<std::convert::Infallible> {
    let namespace =
        std::fs::File::open("/proc/1/ns/mnt").context("opening the host's mount namespace")?;
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount)).context(
        "entering the host's mount namespace, which needs a privileged pod with hostPID",
    )?;

    let program = argv.next().context("no program is named")?;
    let error = Command::new(&program).args(argv).exec();
    Err(error).with_context(|| format!("starting {}", program.display()))
}
