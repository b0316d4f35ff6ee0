//! Finding and running the programs that a lab is made of.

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

/// A file of the test data that lies beside the checkout. Where it is absent, says so: the test should skip.
pub fn shared(relative: &str) -> Option<PathBuf> {
    let path = repository().join("../shared").join(relative);
    if !path.exists() {
        eprintln!("skipped: {} does not exist", path.display());
        return None;
    }
    Some(path)
}

/// `PATH`, with what `hack/tools.sh` found in front.
pub fn path() -> OsString {
    let mut path = repository().join("target/tools/bin").into_os_string();
    path.push(":");
    path.push(
        std::env::var_os(REAL_PATH)
            .or_else(|| std::env::var_os("PATH"))
            .unwrap_or_default(),
    );
    path
}

pub fn find(name: &str) -> Result<PathBuf> {
    let mut candidates = std::env::split_paths(&path())
        .map(|dir| dir.join(name))
        .collect::<Vec<_>>()
        .into_iter();
    candidates
        .find(|file| file.is_file())
        .with_context(|| format!("{name} is not installed; run hack/tools.sh"))
}

/// A program that cargo built along with the running one.
pub fn sibling(name: &str) -> Result<PathBuf> {
    let running = std::env::current_exe()?;
    // Tests run from `deps`, one level below the binaries.
    let found = running
        .ancestors()
        .skip(1)
        .take(2)
        .map(|dir| dir.join(name))
        .find(|file| file.is_file());
    found.with_context(|| format!("{name} has not been built; run `cargo build --workspace`"))
}

/// The binary under test: `$LAMINATE_BIN`, or else the one built along with the running program.
pub fn laminate() -> Result<PathBuf> {
    match std::env::var_os("LAMINATE_BIN").filter(|path| !path.is_empty()) {
        Some(path) => {
            let path = repository().join(path);
            path.canonicalize()
                .with_context(|| format!("LAMINATE_BIN names {}", path.display()))
        }
        None => sibling("laminate"),
    }
}

/// A command that finds the lab's tools, and that can reach no cluster until it is given one.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command
        .env("PATH", path())
        .env("KUBECONFIG", "/dev/null")
        .env_remove("KUBERNETES_SERVICE_HOST");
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
        let Outcome {
            code,
            stdout,
            stderr,
        } = self.outcome_with(input)?;
        ensure!(
            code == Some(0),
            "`{}` failed:\n{stdout}{stderr}",
            self.quoted()
        );
        Ok(stdout.trim_end_matches('\n').to_owned())
    }

    fn json(&mut self) -> Result<Value> {
        let text = self.run()?;
        serde_json::from_str(&text)
            .with_context(|| format!("`{}` printed no JSON:\n{text}", self.quoted()))
    }

    /// The standard error of a command that must fail.
    fn refusal(&mut self) -> Result<String> {
        match self.outcome()? {
            Outcome {
                code: Some(0),
                stdout,
                ..
            } => bail!("`{}` should have failed:\n{stdout}", self.quoted()),
            failed => Ok(failed.stderr),
        }
    }
}

impl Run for Command {
    fn outcome_with(&mut self, input: &[u8]) -> Result<Outcome> {
        let spawned = self
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn();
        let mut child = spawned
            .with_context(|| format!("starting `{}`; has hack/tools.sh run?", self.quoted()))?;
        let stdin = child.stdin.take();
        let output = std::thread::scope(|scope| {
            // A command that leaves its input unread reports why through its own exit status.
            scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
            child.wait_with_output()
        })?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Outcome {
            code: output.status.code(),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        })
    }

    fn quoted(&self) -> String {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        words
            .map(OsStr::to_string_lossy)
            .collect::<Vec<_>>()
            .join(" ")
    }
}
