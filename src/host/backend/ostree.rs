//! Plain ostree. It cannot pull a container image, so laminate imports the layers itself.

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
    let entry = |line: &str| {
        let (is_booted, rest) = (
            line.starts_with('*'),
            line.get(2..).filter(|rest| !rest.starts_with(' '))?,
        );
        let mut words = rest.split(' ');
        let (stateroot, (checksum, serial)) = (words.next()?, words.next()?.split_once('.')?);
        let deployment = Deployment {
            stateroot: stateroot.to_owned(),
            checksum: checksum.to_owned(),
            serial: serial.parse().ok()?,
        };
        let is_staged = rest.contains("(staged)") || rest.contains("(finalization locked)");
        Some(Listed {
            deployment,
            is_booted,
            is_staged,
        })
        .filter(|_| checksum.len() == 64)
    };
    output.lines().filter_map(entry).collect()
}

pub(super) fn status(listed: &[Listed]) -> Result<Status> {
    let booted = listed
        .iter()
        .find(|entry| entry.is_booted)
        .context("ostree reports no booted deployment")?
        .deployment
        .clone();
    Ok(Status {
        source: Some(Source::Commit {
            checksum: booted.checksum.clone(),
            origin: None,
        }),
        staged: listed
            .iter()
            .find(|entry| entry.is_staged)
            .map(|entry| entry.deployment.clone()),
        is_displaced: listed
            .iter()
            .find(|entry| !entry.is_staged)
            .is_some_and(|first| !first.is_booted),
        booted,
        ..Status::default()
    })
}

fn deploy(
    host: &Host,
    flags: &[&str],
    deployment: &Deployment,
    command_line: Option<&[String]>,
) -> Result<()> {
    let mut args: Vec<String> = flags.iter().map(|flag| (*flag).to_owned()).collect();
    if let Some(line) = command_line {
        args.push("--karg-none".to_owned());
        args.extend(
            kernel_arguments::chosen(line)
                .into_iter()
                .map(|argument| format!("--karg-append={argument}")),
        );
    }
    args.extend([
        format!("--os={}", deployment.stateroot),
        deployment.checksum.clone(),
    ]);
    host.admin(
        &["deploy"]
            .into_iter()
            .chain(args.iter().map(String::as_str))
            .collect::<Vec<_>>(),
    )
    .map(drop)
}

const STAGE_LOCKED: [&str; 2] = ["--stage", "--lock-finalization"];

/// Stages a commit locked, with this origin file. rpm-ostree and bootc take it for one of their own.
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

    let flag = format!("--origin-file={}", host.path_for_commands(&file).display());
    deploy(host, &[&STAGE_LOCKED[..], &[&flag]].concat(), commit, line)
}

impl Backend for Ostree {
    fn name(&self) -> &'static str {
        "ostree"
    }

    fn status(&self, host: &Host) -> Result<Status> {
        status(&list(&host.admin(&["status"])?))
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
        deploy(
            host,
            &STAGE_LOCKED,
            &Deployment {
                checksum,
                ..status.booted
            },
            None,
        )
    }

    fn set_arguments(&self, host: &Host, edit: &Edit) -> Result<()> {
        let status = self.status(host)?;
        let next = status.staged.unwrap_or(status.booted);
        let line = edit.applied_to(&host.command_line()?);

        stage_commit(host, &next, next.origin(host)?.as_deref(), Some(&line))
    }

    fn discard(&self, host: &Host) -> Result<()> {
        let ahead = list(&host.admin(&["status"])?)
            .iter()
            .position(|entry| entry.is_booted)
            .unwrap_or(0);
        (0..ahead).try_for_each(|_| host.admin(&["undeploy", "0"]).map(drop))
    }

    fn roll_back(&self, host: &Host, to: &Deployment, command_line: &[String]) -> Result<()> {
        let status = self.status(host)?;
        if status.is_displaced && status.staged.is_none() {
            return Ok(());
        }
        self.discard(host)?;
        let index = list(&host.admin(&["status"])?)
            .iter()
            .position(|entry| entry.deployment == *to);
        match index.map(|index| host.admin(&["set-default", &index.to_string()])) {
            Some(Err(error)) if !is_unknown(&error) => Err(error),
            Some(Ok(_)) => Ok(()),
            // Before 2023.6, the old commit is deployed anew, and takes this deployment's /etc with it.
            _ => deploy(host, &[], to, Some(command_line)),
        }
    }
}
