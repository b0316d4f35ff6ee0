//! Plain ostree. It cannot pull a container image, so laminate imports the layers itself.
//!
//! The bootc back end and the host's guard also use these commands, which need no daemon.

use anyhow::{Context, Result};

use super::{Backend, Deployment, Source, Stage, Status, import, is_unknown};
use crate::config::kernel_arguments;
use crate::host::root::Meta;
use crate::host::{Host, STATE};
use crate::plan::kernel_line::Edit;

pub struct Ostree;

/// A line of `ostree admin status`.
pub(super) struct Listed {
    deployment: Deployment,
    is_booted: bool,
    is_staged: bool,
}

/// In boot order. Only ostree 2025.3 and later can print JSON.
pub(super) fn list(output: &str) -> Vec<Listed> {
    output.lines().filter_map(parse_line).collect()
}

/// A deployment's line is `* STATEROOT CHECKSUM.SERIAL (NOTE)`, with the star only if it is booted.
fn parse_line(line: &str) -> Option<Listed> {
    let rest = line.get(2..)?;
    let is_detail = rest.starts_with(' ');
    if is_detail {
        return None;
    }

    let mut words = rest.split(' ');
    let stateroot = words.next()?;
    let (checksum, serial) = words.next()?.split_once('.')?;
    if checksum.len() != 64 {
        return None;
    }

    Some(Listed {
        deployment: Deployment {
            stateroot: stateroot.to_owned(),
            checksum: checksum.to_owned(),
            serial: serial.parse().ok()?,
        },
        is_booted: line.starts_with('*'),
        is_staged: rest.contains("(staged)") || rest.contains("(finalization locked)"),
    })
}

fn deployments(host: &Host) -> Result<Vec<Listed>> {
    Ok(list(&host.admin(&["status"])?))
}

pub(super) fn status(listed: &[Listed]) -> Result<Status> {
    let booted = listed.iter().find(|entry| entry.is_booted);
    let booted = booted.context("ostree reports no booted deployment")?;
    let staged = listed.iter().find(|entry| entry.is_staged);
    let default = listed.iter().find(|entry| !entry.is_staged);

    Ok(Status {
        booted: booted.deployment.clone(),
        source: Some(Source::Commit {
            checksum: booted.deployment.checksum.clone(),
            origin: None,
        }),
        staged: staged.map(|entry| entry.deployment.clone()),
        is_displaced: default.is_some_and(|entry| !entry.is_booted),
        ..Status::default()
    })
}

fn deploy(
    host: &Host,
    flags: &[&str],
    deployment: &Deployment,
    command_line: Option<&[String]>,
) -> Result<()> {
    let mut args = vec!["deploy".to_owned()];
    args.extend(flags.iter().map(|flag| (*flag).to_owned()));

    if let Some(line) = command_line {
        args.push("--karg-none".to_owned());
        for argument in kernel_arguments::chosen(line) {
            args.push(format!("--karg-append={argument}"));
        }
    }

    args.push(format!("--os={}", deployment.stateroot));
    args.push(deployment.checksum.clone());

    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    host.admin(&args)?;
    Ok(())
}

const STAGE_LOCKED: [&str; 2] = ["--stage", "--lock-finalization"];

/// Stages a commit locked, with this origin file. rpm-ostree and bootc take it for one of their
/// own.
pub fn stage_commit(
    host: &Host,
    commit: &Deployment,
    origin: Option<&str>,
    line: Option<&[String]>,
) -> Result<()> {
    let Some(origin) = origin else {
        return deploy(host, &STAGE_LOCKED, commit, line);
    };

    let file = format!("{STATE}/origin");
    host.write(&file, origin.as_bytes(), Meta::root(0o600))?;

    let flag = format!("--origin-file={}", host.path_argument(&file));
    deploy(host, &[&STAGE_LOCKED[..], &[&flag]].concat(), commit, line)
}

impl Backend for Ostree {
    fn name(&self) -> &'static str {
        "ostree"
    }

    fn status(&self, host: &Host) -> Result<Status> {
        status(&deployments(host)?)
    }

    fn stage(&self, host: &Host, stage: &Stage<'_>) -> Result<()> {
        let checksum = match stage.source {
            Source::Image(image) => import::import(host, image, stage.access)?,
            Source::Commit { checksum, .. } => checksum.clone(),
        };

        let status = self.status(host)?;
        if status.is_displaced {
            self.discard(host)?;
        }

        let next = Deployment {
            checksum,
            ..status.booted
        };
        deploy(host, &STAGE_LOCKED, &next, None)
    }

    fn set_arguments(&self, host: &Host, edit: &Edit) -> Result<()> {
        let status = self.status(host)?;
        let next = status.staged.unwrap_or(status.booted);
        let line = edit.applied_to(&host.command_line()?);

        stage_commit(host, &next, next.origin(host)?.as_deref(), Some(&line))
    }

    fn discard(&self, host: &Host) -> Result<()> {
        let listed = deployments(host)?;
        let ahead_of_booted = listed.iter().position(|entry| entry.is_booted).unwrap_or(0);

        for _ in 0..ahead_of_booted {
            host.admin(&["undeploy", "0"])?;
        }

        Ok(())
    }

    fn roll_back(&self, host: &Host, to: &Deployment, command_line: &[String]) -> Result<()> {
        let status = self.status(host)?;
        if status.is_displaced && status.staged.is_none() {
            return Ok(());
        }

        self.discard(host)?;

        let listed = deployments(host)?;
        if let Some(index) = listed.iter().position(|entry| entry.deployment == *to) {
            match host.admin(&["set-default", &index.to_string()]) {
                Ok(_) => return Ok(()),
                Err(error) if is_unknown(&error) => {}
                Err(error) => return Err(error),
            }
        }

        // Before 2023.6, the old commit is deployed anew, and takes this deployment's /etc with it.
        deploy(host, &[], to, Some(command_line))
    }
}
