//! Finding and running the programs that a lab is made of.
//!
//! `hack/tools.sh` puts them in `target/tools/bin`. [`Run`] is how every command in the lab is run
//! to its end.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

/// The variable that holds `PATH` for a lab node's stand-ins, whose own has nothing but them.
pub const REAL_PATH: &str = "LAB_REAL_PATH";

/// The root of this checkout.
pub fn repository() -> &'static Path {
    let e2e = Path::new(env!("CARGO_MANIFEST_DIR"));

    e2e.parent().unwrap_or(e2e)
}

/// A file of the test data that lies beside the checkout. Mark a test that calls this with
/// `#[cfg_attr(not(has_shared_data), ignore = "…")]`.
pub fn shared(relative: &str) -> Result<PathBuf> {
    let path = repository().join("../shared").join(relative);
    ensure!(path.exists(), "{} does not exist", path.display());

    Ok(path)
}

/// `PATH`, with what `hack/tools.sh` found in front.
pub fn path() -> OsString {
    let inherited = env::var_os(REAL_PATH).or_else(|| env::var_os("PATH"));

    let mut path = repository().join("target/tools/bin").into_os_string();
    path.push(":");
    path.push(inherited.unwrap_or_default());
    path
}

pub fn find(name: &str) -> Result<PathBuf> {
    for dir in env::split_paths(&path()) {
        let file = dir.join(name);
        if file.is_file() {
            return Ok(file);
        }
    }

    bail!("{name} is not installed; run hack/tools.sh")
}

/// A program that cargo built along with the running one.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let running = env::current_exe()?;

    // Tests run from `deps`, one level below the binaries.
    for dir in running.ancestors().skip(1).take(2) {
        let file = dir.join(name);
        if file.is_file() {
            return Ok(file);
        }
    }

    bail!("{name} has not been built; run `cargo build --workspace`")
}

/// The binary under test: `$LAMINATE_BIN`, or else the one built along with the running program.
pub fn laminate() -> Result<PathBuf> {
    let named = env::var_os("LAMINATE_BIN").unwrap_or_default();
    if named.is_empty() {
        return sibling("laminate");
    }

    let path = repository().join(named);
    path.canonicalize()
        .with_context(|| format!("LAMINATE_BIN names {}", path.display()))
}

/// A command that finds the lab's tools, and that can reach no cluster until it is given one.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", path());
    command.env("KUBECONFIG", "/dev/null");
    command.env_remove("KUBERNETES_SERVICE_HOST");

    command
}

/// What a finished command left.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Ways to run a command to its end. Errors quote the command and what it said.
pub trait Run {
    /// Feeds it `input`, and returns what happened, whether it succeeded or not.
    fn outcome_with(&mut self, input: &[u8]) -> Result<Outcome>;

    /// The command, for messages.
    fn quoted(&self) -> String;

    fn outcome(&mut self) -> Result<Outcome> {
        self.outcome_with(b"")
    }

    /// The standard output of a command that must succeed, without the final line break.
    fn run(&mut self) -> Result<String> {
        self.run_with(b"")
    }

    fn run_with(&mut self, input: &[u8]) -> Result<String> {
        let outcome = self.outcome_with(input)?;
        if outcome.code != Some(0) {
            let said = outcome.stdout + &outcome.stderr;
            bail!("`{}` failed:\n{said}", self.quoted());
        }

        Ok(outcome.stdout.trim_end_matches('\n').to_owned())
    }

    fn json(&mut self) -> Result<Value> {
        let text = self.run()?;

        serde_json::from_str(&text)
            .with_context(|| format!("`{}` printed no JSON:\n{text}", self.quoted()))
    }

    /// The standard error of a command that must fail.
    fn refusal(&mut self) -> Result<String> {
        let Outcome {
            code,
            stdout,
            stderr,
        } = self.outcome()?;
        if code == Some(0) {
            bail!("`{}` should have failed:\n{stdout}", self.quoted());
        }

        Ok(stderr)
    }
}

impl Run for Command {
    fn outcome_with(&mut self, input: &[u8]) -> Result<Outcome> {
        self.stdin(Stdio::piped());
        self.stdout(Stdio::piped());
        self.stderr(Stdio::piped());
        let mut child = self
            .spawn()
            .with_context(|| format!("starting `{}`; has hack/tools.sh run?", self.quoted()))?;

        let mut stdin = child.stdin.take().context("its input is not piped")?;
        let output = std::thread::scope(|scope| {
            // A command that leaves its input unread reports why through its own exit status.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output()
        })?;

        Ok(Outcome {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        })
    }

    fn quoted(&self) -> String {
        let mut words = vec![self.get_program().to_string_lossy()];
        words.extend(self.get_args().map(OsStr::to_string_lossy));

        words.join(" ")
    }
}
