//! Fails a run in which one of laminate's processes panicked, or ended without being asked to.
//!
//! The lab starts such a process again, as a kubelet would, and that would hide the crash. So a
//! supervised [`Process`](crate::Process) reports how each of its lives ended, [`Exits`] keeps the
//! ends that nothing explains, and the [`ControlPlane`](crate::ControlPlane) panics with them when
//! it is dropped.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use crate::lock;
use crate::process::last_lines;

/// A process that is older than this when an obstruction begins is no longer starting.
const STARTING: Duration = Duration::from_secs(30);
/// How long an obstruction may still be felt after it is lifted: caches follow, and exits are seen
/// a moment late.
const AFTERMATH: Duration = Duration::from_secs(10);
const SIGKILL: i32 = 9;
const SHOWN_LINES: usize = 20;

/// Which of laminate's processes it is, and so which ends are in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Controller,
    OcServer,
    Daemon,
    Guard,
}

/// One life of a process, from a start until now.
pub(crate) struct Life<'a> {
    pub name: &'a str,
    pub role: Role,
    pub started: Instant,
    /// What it has written in this life.
    pub log: &'a str,
    /// `None` if it still runs, or if the lab itself ended it.
    pub exit: Option<ExitStatus>,
    /// Whether a fault that was armed on its node has struck it.
    pub is_struck: bool,
}

/// The record of one cluster. Clones share it.
#[derive(Clone, Default)]
pub struct Exits(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// A message for each panic, and for each end that was not asked for.
    surprises: Vec<String>,
    /// Whether a check has failed already.
    is_reported: bool,
    obstructions: Vec<Period>,
}

struct Period {
    began: Instant,
    ended: Option<Instant>,
}

/// While this lives, the lab itself keeps the controller from what it needs in order to start.
#[must_use]
pub struct Obstruction {
    exits: Exits,
    index: usize,
}

impl Exits {
    /// Call this before the API server is stopped, frozen or made to refuse.
    pub fn obstruct(&self) -> Obstruction {
        let mut record = lock(&self.0);
        record.obstructions.push(Period {
            began: Instant::now(),
            ended: None,
        });

        Obstruction {
            exits: self.clone(),
            index: record.obstructions.len() - 1,
        }
    }

    /// Fails with the first surprise so far, and the end of that process's log.
    pub fn check(&self) -> Result<()> {
        let mut record = lock(&self.0);
        if record.surprises.is_empty() {
            return Ok(());
        }

        record.is_reported = true;
        match record.surprises.len() - 1 {
            0 => bail!("{}", record.surprises[0]),
            more => bail!("{}\n(and {more} more)", record.surprises[0]),
        }
    }

    /// As `check`, for a destructor. It is quiet if the run has failed already.
    pub(crate) fn assert_none(&self) {
        if std::thread::panicking() || lock(&self.0).is_reported {
            return;
        }

        if let Err(error) = self.check() {
            panic!("{error}");
        }
    }

    pub(crate) fn note(&self, life: &Life) {
        let mut record = lock(&self.0);
        let is_obstructed = record
            .obstructions
            .iter()
            .any(|period| period.hinders_start(life.started, Instant::now()));

        if let Some(surprise) = surprise(life, is_obstructed) {
            record.surprises.push(surprise);
        }
    }
}

impl Period {
    fn hinders_start(&self, started: Instant, now: Instant) -> bool {
        let was_starting = self.began < started + STARTING;
        let is_felt = self.ended.is_none_or(|ended| now < ended + AFTERMATH);

        was_starting && is_felt
    }
}

impl Drop for Obstruction {
    fn drop(&mut self) {
        lock(&self.exits.0).obstructions[self.index].ended = Some(Instant::now());
    }
}

fn surprise(life: &Life, is_obstructed: bool) -> Option<String> {
    let name = life.name;
    let tail = last_lines(life.log, SHOWN_LINES);

    // A task can panic while its process lives on, so the panic may be far from the log's end.
    if let Some(panic) = life.log.lines().find(|line| line.contains("panicked at")) {
        return Some(format!("{name} panicked: {panic}\n--- {name} ---\n{tail}"));
    }

    let exit = life.exit?;
    if is_asked_for(life, exit, is_obstructed) {
        return None;
    }

    Some(format!(
        "{name} ended without being asked to ({exit})\n--- {name} ---\n{tail}"
    ))
}

fn is_asked_for(life: &Life, exit: ExitStatus, is_obstructed: bool) -> bool {
    if exit.signal() == Some(SIGKILL) {
        return life.is_struck;
    }

    match (life.role, exit.code()) {
        (Role::Guard, Some(0)) => true,
        (Role::Controller, Some(0)) => life.log.contains("the settings have changed"),
        (Role::Controller, Some(1)) => is_obstructed || has_lost_lease(life.log),
        (Role::OcServer, Some(1)) => is_obstructed,
        _ => false,
    }
}

/// This is in order at any time: on a busy machine, a renewal can be late through nobody's fault.
fn has_lost_lease(log: &str) -> bool {
    let last_error = log.lines().rfind(|line| line.contains("ERROR"));

    last_error.is_some_and(|line| line.contains("the Lease"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::stand_in;
    use crate::{Process, Sandbox, tools, wait_until};

    /// What the lab makes of a shell script that plays this role.
    fn verdict(exits: &Exits, role: Role, script: &str) -> Result<()> {
        let sandbox = Sandbox::new().unwrap();
        let mut command = sandbox.command("sh");
        command.args(["-c", script]);

        let process = Process::supervised(&sandbox, "subject", command, exits, role).unwrap();
        process.run_to_end().unwrap();
        exits.check()
    }

    #[test]
    fn only_the_ends_that_a_role_is_meant_to_have_pass() {
        let lease = "echo ERROR the Lease could not be renewed in time; exit 1";
        let other = "echo WARN renewing the Lease; echo ERROR a task ended; exit 1";
        let cases = [
            (Role::Guard, "exit 0", true),
            (Role::Guard, "exit 1", false),
            (Role::Daemon, "exit 0", false),
            (Role::Daemon, "kill -s KILL $$", false),
            (Role::Daemon, lease, false),
            (Role::Controller, lease, true),
            (Role::Controller, other, false),
            (Role::Controller, "echo the settings have changed", true),
            (Role::Controller, "exit 0", false),
            (Role::OcServer, "exit 1", false),
        ];

        for (role, script, passes) in cases {
            let verdict = verdict(&Exits::default(), role, script);
            assert_eq!(verdict.is_ok(), passes, "{role:?}: {script}: {verdict:?}");
        }
    }

    #[test]
    fn the_kill_of_an_armed_fault_is_asked_for() -> Result<()> {
        let sandbox = Sandbox::new()?;
        let exits = Exits::default();
        let fault = sandbox.write("nodes/a/fault", "0 kill")?;

        // The shell plays the daemon. If it outlived the stand-in, its exit would be a surprise.
        let mut command = sandbox.command("sh");
        command.args(["-c", r#""$0" daemon-reload; exit 1"#]);
        command.arg(tools::sibling("stand-in")?);
        command.env(stand_in::NODE, sandbox.dir().join("nodes/a"));

        let process = Process::supervised(&sandbox, "subject", command, &exits, Role::Daemon)?;
        process.run_to_end()?;

        assert!(!fault.exists());
        exits.check()
    }

    #[test]
    fn an_obstruction_excuses_a_failed_start_but_no_panic_and_no_daemon() {
        let cases = [
            (Role::Controller, "exit 1", true),
            (Role::Controller, "echo panicked at a.rs; exit 1", false),
            (Role::Daemon, "exit 1", false),
        ];

        for (role, script, passes) in cases {
            let exits = Exits::default();
            let _obstruction = exits.obstruct();

            assert_eq!(verdict(&exits, role, script).is_ok(), passes, "{script}");
        }
    }

    #[test]
    fn an_obstruction_excuses_neither_an_old_process_nor_a_late_end() {
        let started = Instant::now();
        let after = |seconds| started + Duration::from_secs(seconds);
        let period = |began, ended| Period {
            began: after(began),
            ended: Some(after(ended)),
        };

        assert!(period(1, 5).hinders_start(started, after(6)));
        assert!(!period(1, 5).hinders_start(started, after(60)));
        assert!(!period(60, 65).hinders_start(started, after(66)));
    }

    #[test]
    fn a_kill_is_asked_for_but_does_not_hide_a_panic() -> Result<()> {
        let sandbox = Sandbox::new()?;

        for (words, passes) in [("all is well", true), ("panicked at a.rs", false)] {
            let exits = Exits::default();
            let mut command = sandbox.command("sh");
            command.args(["-c", &format!("echo {words}; exec sleep infinity")]);

            let process = Process::supervised(&sandbox, "subject", command, &exits, Role::Daemon)?;
            process.start()?;
            wait_until("its words", || Ok(process.log().contains(words)))?;
            process.kill();

            assert_eq!(exits.check().is_ok(), passes, "{words}");
        }
        Ok(())
    }
}
