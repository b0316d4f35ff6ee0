//! A server in a sandbox, which a test can stop, kill and start again.
//!
//! Each runs in a process group of its own, which ends as a whole, as a container does. laminate's
//! own processes are supervised: they tell [`Exits`] how each of their lives ended.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::exits::{Exits, Life, Role};
use crate::{Run, Sandbox, lock, tools, wait_for, wait_until};

/// Keeps a program that exits at once from filling its log.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// How long to wait for the last of a dead process's output. Only a child that has left the
/// process group can keep the pipe open for this long.
const LAST_WORDS: Duration = Duration::from_secs(10);

/// The sandbox's directory with a file for each process group that an armed fault has killed.
pub(crate) const STRUCK: &str = "struck";

pub struct Process {
    name: String,
    log: PathBuf,
    supervisor: Option<Supervisor>,
    state: Mutex<State>,
    sandbox: Sandbox,
}

struct Supervisor {
    exits: Exits,
    role: Role,
}

struct State {
    command: Command,
    running: Option<Running>,
    /// Whether it should run: set by `start`, cleared by `stop` and `kill`.
    is_wanted: bool,
    /// `revive` waits until then.
    next_start: Instant,
    starts: u32,
}

struct Running {
    child: Child,
    started: Instant,
    /// The length of the log when it started.
    log_offset: usize,
    /// If its output is piped, this channel closes once all of that is in the log.
    copied: Option<Receiver<()>>,
}

impl Process {
    /// A process that has not been started.
    pub fn new(sandbox: &Sandbox, name: &str, command: Command) -> Result<Self> {
        let state = State {
            command,
            running: None,
            is_wanted: false,
            next_start: Instant::now(),
            starts: 0,
        };
        let process = Self {
            name: name.to_owned(),
            log: sandbox.dir().join(format!("logs/{name}.log")),
            supervisor: None,
            state: Mutex::new(state),
            sandbox: sandbox.clone(),
        };

        process.open_log()?;
        Ok(process)
    }

    /// As `new`, for one of laminate's own processes.
    pub fn supervised(
        sandbox: &Sandbox,
        name: &str,
        command: Command,
        exits: &Exits,
        role: Role,
    ) -> Result<Self> {
        let mut process = Self::new(sandbox, name, command)?;
        process.supervisor = Some(Supervisor {
            exits: exits.clone(),
            role,
        });

        Ok(process)
    }

    /// Does nothing if it runs already.
    pub fn start(&self) -> Result<()> {
        let mut state = lock(&self.state);
        state.is_wanted = true;

        self.notice_exit(&mut state);
        if state.running.is_some() {
            return Ok(());
        }
        self.launch(&mut state)
    }

    /// Starts it, and waits until it has ended by itself.
    pub fn run_to_end(&self) -> Result<()> {
        self.start()?;

        wait_until(&format!("{} to end", self.name), || {
            Ok(self.pid().is_none())
        })
    }

    /// Asks it to end, and waits until it has. It stays down until `start`.
    pub fn stop(&self) -> Result<ExitStatus> {
        let mut state = lock(&self.state);
        state.is_wanted = false;

        self.notice_exit(&mut state);
        let Some(Running { child, .. }) = &mut state.running else {
            bail!("{} is not running", self.name);
        };

        send("TERM", &child.id().to_string())?;
        let status = wait_for(&format!("{} to stop", self.name), || {
            child.try_wait()?.context("it still runs")
        })?;

        self.clean_up(&mut state, None);
        Ok(status)
    }

    /// Kills it and its children. It stays down until `start`.
    pub fn kill(&self) {
        let mut state = lock(&self.state);
        state.is_wanted = false;

        self.notice_exit(&mut state);
        self.clean_up(&mut state, None);
    }

    /// Kills it and starts it again.
    pub fn restart(&self) -> Result<()> {
        self.kill();
        self.start()
    }

    /// Kills it and its children, leaving it to `revive`.
    pub fn interrupt(&self) {
        let mut state = lock(&self.state);

        self.notice_exit(&mut state);
        self.clean_up(&mut state, None);
        state.next_start = Instant::now();
    }

    /// Starts it again if it has ended and should run, as a kubelet would.
    pub fn revive(&self) -> Result<()> {
        let mut state = lock(&self.state);
        self.notice_exit(&mut state);

        let is_missing = state.is_wanted && state.running.is_none();
        if is_missing && Instant::now() >= state.next_start {
            self.launch(&mut state)?;
        }
        Ok(())
    }

    /// Sends a signal such as `STOP` or `CONT`.
    pub fn signal(&self, name: &str) -> Result<()> {
        let Some(pid) = self.pid() else {
            bail!("{} is not running", self.name);
        };

        send(name, &pid.to_string())
    }

    /// Sets a variable for every later start; an empty value removes it.
    pub fn set_env(&self, name: &str, value: impl AsRef<OsStr>) {
        let command = &mut lock(&self.state).command;

        if value.as_ref().is_empty() {
            command.env_remove(name);
        } else {
            command.env(name, value);
        }
    }

    /// Sets the command for every later start.
    pub fn set_command(&self, command: Command) {
        lock(&self.state).command = command;
    }

    /// `None` unless it is running.
    pub fn pid(&self) -> Option<u32> {
        let mut state = lock(&self.state);
        self.notice_exit(&mut state);

        state.running.as_ref().map(|running| running.child.id())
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
        self.log_from(0)
    }

    pub fn log_tail(&self, lines: usize) -> String {
        format!("--- {} ---\n{}", self.name, last_lines(&self.log(), lines))
    }

    /// Like [`wait_for`], but gives up as soon as the process has ended, and shows its log.
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = wait_for(what, || match self.pid() {
            Some(_) => probe().map(Some),
            None => Ok(None),
        });

        match outcome {
            Ok(Some(value)) => Ok(value),
            Ok(None) => bail!("{} ended before {what}\n{}", self.name, self.log_tail(20)),
            Err(error) => bail!("{error:#}\n{}", self.log_tail(20)),
        }
    }

    /// Brings its supervisor up to date: it may have ended, or a task in it may have panicked.
    pub(crate) fn inspect(&self) {
        let mut state = lock(&self.state);
        self.notice_exit(&mut state);

        if let Some(running) = &state.running {
            self.report(running, None);
        }
    }

    fn launch(&self, state: &mut State) -> Result<()> {
        let log = self.open_log()?;
        let log_offset = usize::try_from(log.metadata()?.len())?;

        let command = &mut state.command;
        command.process_group(0).stdin(Stdio::null());
        let copied = if self.supervisor.is_some() {
            Some(pipe_output(command, log)?)
        } else {
            command.stdout(log.try_clone()?).stderr(log);
            None
        };

        let spawned = command.spawn();
        // The command would otherwise hold the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let child =
            spawned.with_context(|| format!("starting {}; has hack/tools.sh run?", self.name))?;

        let janitor_entry = self.file_for("groups", &child);
        state.running = Some(Running {
            child,
            started: Instant::now(),
            log_offset,
            copied,
        });
        state.next_start = Instant::now() + RESTART_PAUSE;
        state.starts += 1;

        Ok(fs::write(janitor_entry, &self.name)?)
    }

    /// Cleans up if it has ended by itself.
    fn notice_exit(&self, state: &mut State) {
        let Some(running) = &mut state.running else {
            return;
        };

        if let Ok(Some(exit)) = running.child.try_wait() {
            self.clean_up(state, Some(exit));
        }
    }

    /// Ends the whole group. `exit` is given if the process had ended by itself.
    fn clean_up(&self, state: &mut State, exit: Option<ExitStatus>) {
        let Some(mut running) = state.running.take() else {
            return;
        };

        // Each step may find its work done.
        let _ = send("KILL", &format!("-{}", running.child.id()));
        let _ = running.child.wait();
        let _ = fs::remove_file(self.file_for("groups", &running.child));
        if let Some(copied) = &running.copied {
            let _ = copied.recv_timeout(LAST_WORDS);
        }

        self.report(&running, exit);
    }

    fn report(&self, running: &Running, exit: Option<ExitStatus>) {
        let Some(supervisor) = &self.supervisor else {
            return;
        };

        supervisor.exits.note(&Life {
            name: &self.name,
            role: supervisor.role,
            started: running.started,
            log: &self.log_from(running.log_offset),
            exit,
            is_struck: self.file_for(STRUCK, &running.child).exists(),
        });
    }

    /// The file in a directory of the sandbox that is named after this child's process group.
    fn file_for(&self, dir: &str, child: &Child) -> PathBuf {
        self.sandbox.dir().join(format!("{dir}/{}", child.id()))
    }

    fn open_log(&self) -> Result<File> {
        Ok(File::options().create(true).append(true).open(&self.log)?)
    }

    fn log_from(&self, offset: usize) -> String {
        let bytes = fs::read(&self.log).unwrap_or_default();

        String::from_utf8_lossy(bytes.get(offset..).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Has the command write to a pipe, as a container does, and copies that to `log`. A limit on the
/// size of the process's files then leaves it able to log.
fn pipe_output(command: &mut Command, mut log: File) -> Result<Receiver<()>> {
    let (mut reader, writer) = std::io::pipe()?;
    command.stdout(writer.try_clone()?).stderr(writer);

    let (copying, copied) = mpsc::channel();
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut reader, &mut log);
        drop(copying);
    });

    Ok(copied)
}

pub(crate) fn last_lines(text: &str, count: usize) -> String {
    let lines: Vec<&str> = text.lines().collect();
    let first = lines.len().saturating_sub(count);

    lines[first..].join("\n")
}

/// Signals a process, or a group if `target` is negative.
pub fn send(signal: &str, target: &str) -> Result<()> {
    // The shell has `kill` even where procps is absent.
    let mut kill = tools::command("sh");
    kill.args(["-c", r#"kill -s "$1" -- "$2""#, "sh", signal, target]);

    kill.run()?;
    Ok(())
}
