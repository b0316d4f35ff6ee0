//! Running the host's programs. Arguments are never joined into a shell line.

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
        let words: Vec<_> = args
            .iter()
            .map(|arg| arg.as_ref().to_string_lossy())
            .collect();
        let shown = crate::api::clip(&format!("{program} {}", words.join(" ")), 300);
        tracing::debug!("running {shown}");
        let mut command = Command::new(if self.enter {
            "/proc/self/exe"
        } else {
            program
        });
        if self.enter {
            command
                .args([ENTER, program])
                .env_clear()
                .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        }
        command
            .args(args)
            .envs(environment)
            .env("LC_ALL", "C.UTF-8");

        let output =
            output_within(command, limit).with_context(|| format!("starting {program}"))?;
        let Some(output) = output else {
            bail!("`{shown}` did not finish within {} s", limit.as_secs());
        };
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }

        let said = String::from_utf8_lossy(&output.stderr);
        let said = said.trim();
        let tail = &said[said.ceil_char_boundary(said.len().saturating_sub(QUOTED_BYTES))..];
        Err(Failed {
            command: shown,
            said: tail.replace('\n', "; "),
        }
        .into())
    }

    pub fn has_program(&self, name: &str) -> bool {
        ["/usr/bin", "/usr/sbin"].iter().any(|directory| {
            self.root
                .join(&format!("{directory}/{name}"))
                .symlink_metadata()
                .is_ok()
        })
    }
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
    Err(Command::new(&program).args(argv).exec())
        .with_context(|| format!("starting {}", program.display()))
}
