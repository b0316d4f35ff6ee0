//! Running a program to its end, or to a deadline, and keeping what it printed.
//!
//! Its output goes to pipes, because SELinux closes any other file of ours when a program
//! enters a domain of its own. A service that the program starts may hold those pipes open, so
//! reading ends when the program exits, and not at the end of the file.

use std::io::{self, ErrorKind, PipeReader, Read};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionbio};
use rustix::process::{Pid, Signal, kill_process};

/// `None` means that the program passed the limit and was killed.
pub fn output_within(mut command: Command, limit: Duration) -> io::Result<Option<Output>> {
    let deadline = Instant::now() + limit;

    // `command` keeps the writing ends, so a pipe is ready only when it holds something.
    let (mut stdout_pipe, stdout_writer) = io::pipe()?;
    let (mut stderr_pipe, stderr_writer) = io::pipe()?;
    ioctl_fionbio(&stdout_pipe, true)?;
    ioctl_fionbio(&stderr_pipe, true)?;
    command
        .stdin(Stdio::null())
        .stdout(stdout_writer)
        .stderr(stderr_writer);

    let (exit_pipe, closed_on_exit) = io::pipe()?;
    let mut child = command.spawn()?;
    let pid = Pid::from_child(&child);
    let waiter = std::thread::spawn(move || {
        let status = child.wait();
        drop(closed_on_exit);
        status
    });

    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    loop {
        let remaining = deadline.saturating_duration_since(Instant::now());
        if remaining.is_zero() {
            return match kill_process(pid, Signal::KILL) {
                Ok(()) | Err(Errno::SRCH) => Ok(None),
                Err(error) => Err(error.into()),
            };
        }

        let pipes = [&exit_pipe, &stdout_pipe, &stderr_pipe];
        let [has_exited, ..] = wait_for_any(pipes, remaining)?;
        read_available(&mut stdout_pipe, &mut stdout)?;
        read_available(&mut stderr_pipe, &mut stderr)?;

        if has_exited {
            let waited = waiter
                .join()
                .map_err(|_| io::Error::other("its exit was lost"))?;
            let status = waited?;
            return Ok(Some(Output {
                status,
                stdout,
                stderr,
            }));
        }
    }
}

/// Says which pipes hold something or are closed.
fn wait_for_any(pipes: [&PipeReader; 3], limit: Duration) -> io::Result<[bool; 3]> {
    let limit = Timespec::try_from(limit).map_err(io::Error::other)?;
    let mut watched = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN));

    match poll(&mut watched, Some(&limit)) {
        Ok(_) | Err(Errno::INTR) => Ok(watched.map(|pipe| !pipe.revents().is_empty())),
        Err(error) => Err(error.into()),
    }
}

fn read_available(pipe: &mut PipeReader, bytes: &mut Vec<u8>) -> io::Result<()> {
    match pipe.read_to_end(bytes) {
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: Duration = Duration::from_secs(600);

    fn script(text: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", text]);
        command
    }

    #[test]
    fn output_larger_than_a_pipe_arrives_whole_through_pipes() {
        let text = "test -p /dev/stdout && test -p /dev/stderr || exit 9
            head -c 300000 /dev/zero >&2; head -c 200000 /dev/zero; exit 3";

        let output = output_within(script(text), AMPLE).unwrap().unwrap();

        assert_eq!(output.status.code(), Some(3));
        assert_eq!(output.stdout.len(), 200_000);
        assert_eq!(output.stderr.len(), 300_000);
    }

    #[test]
    fn a_service_that_keeps_the_pipes_is_not_waited_for() {
        let output = output_within(script("sleep 3600 & echo $!"), AMPLE)
            .unwrap()
            .unwrap();

        let printed = String::from_utf8(output.stdout).unwrap();
        let service = Pid::from_raw(printed.trim().parse().unwrap()).unwrap();
        kill_process(service, Signal::KILL).expect("it still runs");
    }

    #[test]
    fn a_program_past_its_limit_gives_nothing() {
        let output = output_within(script("exec sleep 3600"), Duration::from_millis(20)).unwrap();

        assert!(output.is_none());
    }
}
