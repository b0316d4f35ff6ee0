//! A server in a sandbox, which a test can stop, kill and start again.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::{Run, Sandbox, lock, wait_for};

/// Keeps a program that exits at once from filling its log.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

pub struct Process {
    name: String,
    log: PathBuf,
    state: Mutex<State>,
    sandbox: Sandbox,
}

struct State {
    command: Command,
    child: Option<Child>,
    /// Whether it should run: set by `start`, cleared by `stop` and `kill`.
    wanted: bool,
    started: Option<Instant>,
    starts: u32,
}

impl Process {
    /// A process that has not been started.
    pub fn new(sandbox: &Sandbox, name: &str, mut command: Command) -> Result<Self> {
        let log = sandbox.dir().join(format!("logs/{name}.log"));
        let file = File::options().create(true).append(true).open(&log)?;
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(file.try_clone()?)
            .stderr(file);
        let state = State {
            command,
            child: None,
            wanted: false,
            started: None,
            starts: 0,
        };
        Ok(Self {
            name: name.to_owned(),
            log,
            state: Mutex::new(state),
            sandbox: sandbox.clone(),
        })
    }

    /// Does nothing if it runs already.
    pub fn start(&self) -> Result<()> {
        let mut state = lock(&self.state);
        state.wanted = true;
        if self.is_alive(&mut state) {
            Ok(())
        } else {
            self.launch(&mut state)
        }
    }

    /// Asks it to end, and waits until it has. It stays down until `start`.
    pub fn stop(&self) -> Result<ExitStatus> {
        let mut state = lock(&self.state);
        state.wanted = false;
        let child = state
            .child
            .as_mut()
            .with_context(|| format!("{} is not running", self.name))?;
        send("TERM", &child.id().to_string())?;
        let status = wait_for(&format!("{} to stop", self.name), || {
            child.try_wait()?.context("it still runs")
        })?;
        self.bury(&mut state);
        Ok(status)
    }

    /// Kills it and its children. It stays down until `start`.
    pub fn kill(&self) {
        let mut state = lock(&self.state);
        state.wanted = false;
        self.bury(&mut state);
    }

    /// Kills it and starts it again.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        self.start()
    }

    /// Kills it and its children, leaving it to `revive`.
    pub fn interrupt(&self) {
        let mut state = lock(&self.state);
        self.bury(&mut state);
        state.started = None;
    }

    /// Starts it again if it ended by itself, as a kubelet would.
    pub fn revive(&self) -> Result<()> {
        let mut state = lock(&self.state);
        let is_due = state
            .started
            .is_none_or(|started| started.elapsed() > RESTART_PAUSE);
        if state.wanted && !self.is_alive(&mut state) && is_due {
            self.launch(&mut state)
        } else {
            Ok(())
        }
    }

    /// Sends a signal such as `STOP` or `CONT`.
    pub fn signal(&self, name: &str) -> Result<()> {
        send(
            name,
            &self
                .pid()
                .with_context(|| format!("{} is not running", self.name))?
                .to_string(),
        )
    }

    /// Sets a variable for every later start; an empty value removes it.
    pub fn set_env(&self, name: &str, value: impl AsRef<OsStr>) {
        let command = &mut lock(&self.state).command;
        if value.as_ref().is_empty() {
            command.env_remove(name)
        } else {
            command.env(name, value)
        };
    }

    /// `None` unless it is running.
    pub fn pid(&self) -> Option<u32> {
        let mut state = lock(&self.state);
        self.is_alive(&mut state);
        state.child.as_ref().map(Child::id)
    }

    /// How often it has been started.
    pub fn starts(&self) -> u32 {
        lock(&self.state).starts
    }

    pub fn log_path(&self) -> &Path {
        &self.log
    }

    /// All that it has written, over all its starts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self, lines: usize) -> String {
        let log = self.log();
        let all: Vec<&str> = log.lines().collect();
        format!(
            "--- {} ---\n{}",
            self.name,
            all[all.len().saturating_sub(lines)..].join("\n")
        )
    }

    /// Like [`wait_for`], but gives up as soon as the process has ended, and shows its log.
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        match wait_for(what, || {
            if self.pid().is_some() {
                probe().map(Some)
            } else {
                Ok(None)
            }
        }) {
            Ok(Some(value)) => Ok(value),
            Ok(None) => bail!("{} ended before {what}\n{}", self.name, self.log_tail(20)),
            Err(error) => bail!("{error:#}\n{}", self.log_tail(20)),
        }
    }

    fn launch(&self, state: &mut State) -> Result<()> {
        let child = state
            .command
            .spawn()
            .with_context(|| format!("starting {}; has hack/tools.sh run?", self.name))?;
        let entry = self.janitor_entry(&child);
        (state.child, state.started) = (Some(child), Some(Instant::now()));
        state.starts += 1;
        Ok(fs::write(entry, &self.name)?)
    }

    fn is_alive(&self, state: &mut State) -> bool {
        let is_alive = state
            .child
            .as_mut()
            .is_some_and(|child| matches!(child.try_wait(), Ok(None)));
        if !is_alive {
            self.bury(state);
        }
        is_alive
    }

    /// Ends the whole group, as the end of a container would. Each step may find its work done.
    fn bury(&self, state: &mut State) {
        if let Some(mut child) = state.child.take() {
            let _ = send("KILL", &format!("-{}", child.id()));
            let _ = child.wait();
            let _ = fs::remove_file(self.janitor_entry(&child));
        }
    }

    fn janitor_entry(&self, child: &Child) -> PathBuf {
        self.sandbox
            .dir()
            .join("groups")
            .join(child.id().to_string())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Signals a process, or a group if `target` is negative. The shell has `kill` even where procps is absent.
pub fn send(signal: &str, target: &str) -> Result<()> {
    crate::tools::command("sh")
        .args(["-c", r#"kill -s "$1" -- "$2""#, "sh", signal, target])
        .run()
        .map(drop)
}
