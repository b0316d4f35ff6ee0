//! rpm-ostree, the default wherever it is present.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Arguments, Backend, Busy, Deployment, Source, Stage, Status, image_source, pulled_by};
use crate::config::kernel_arguments;
use crate::host::{Host, command};

const NAME: &str = "rpm-ostree";

pub struct RpmOstree;

#[derive(Deserialize)]
struct Output {
    deployments: Vec<Entry>,
    #[serde(default)]
    transaction: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Entry {
    osname: String,
    checksum: String,
    serial: u32,
    booted: bool,
    staged: bool,
    origin: Option<String>,
    container_image_reference: Option<String>,
    container_image_reference_digest: Option<String>,
    requested_packages: Vec<String>,
    requested_local_packages: Vec<String>,
    requested_base_removals: Vec<String>,
    requested_base_local_replacements: Vec<String>,
}

pub(super) fn parse(json: &str) -> Result<Status> {
    let Output { deployments, transaction } =
        serde_json::from_str(json).context("reading `rpm-ostree status --json`")?;
    let booted = deployments.iter().find(|entry| entry.booted).context("rpm-ostree reports no booted deployment")?;
    let deployment = |entry: &Entry| Deployment {
        stateroot: entry.osname.clone(),
        checksum: entry.checksum.clone(),
        serial: entry.serial,
    };
    let image = booted.container_image_reference.as_deref().zip(booted.container_image_reference_digest.as_deref());
    let commit = Source::Commit { checksum: booted.checksum.clone(), origin: booted.origin.clone() };
    let changes = [
        &booted.requested_packages,
        &booted.requested_local_packages,
        &booted.requested_base_removals,
        &booted.requested_base_local_replacements,
    ];
    Ok(Status {
        booted: deployment(booted),
        source: image.and_then(|(name, digest)| image_source(name, digest)).or(Some(commit)),
        staged: deployments.iter().find(|entry| entry.staged).map(deployment),
        is_displaced: deployments.iter().find(|entry| !entry.staged).is_some_and(|first| !first.booted),
        local_changes: changes.into_iter().flatten().cloned().collect(),
        is_busy: !transaction.is_null(),
    })
}

/// The flags of the `kargs` calls that turn one command line into the other. Deleting and appending
/// are apart, since within one call a deletion also takes what was just appended.
pub(super) fn argument_calls(line: &[String], arguments: Arguments<'_>) -> Vec<Vec<String>> {
    let wanted = kernel_arguments::replace(line, arguments.old, arguments.new);
    let (mut deleted, mut next) = (Vec::new(), 0);
    for argument in line {
        if wanted.get(next) == Some(argument) {
            next += 1;
        } else {
            deleted.push(format!("--delete-if-present={argument}"));
        }
    }
    let appended = wanted[next..].iter().map(|argument| format!("--append={argument}")).collect();
    [deleted, appended].into_iter().filter(|flags| !flags.is_empty()).collect()
}

fn run(host: &Host, args: &[&str]) -> Result<String> {
    let output = host.run_within(command::DOWNLOAD_TIMEOUT, NAME, args);
    output.map_err(|error| if command::said(&error, "Transaction in progress") { Busy(NAME).into() } else { error })
}

impl Backend for RpmOstree {
    fn name(&self) -> &'static str {
        NAME
    }

    fn status(&self, host: &Host) -> Result<Status> {
        parse(&host.run(NAME, &["status", "--json"])?)
    }

    fn stage(&self, host: &Host, stage: &Stage<'_>) -> Result<()> {
        // A pending deployment passes on its kernel arguments. Any other is left for the rebase to
        // replace, since discarding it also drops the layers that were downloaded for it.
        let status = self.status(host)?;
        let is_kept = status.staged.is_some()
            && !status.is_displaced
            && kernel_arguments::chosen(&kernel_arguments::split(&run(host, &["kargs"])?))
                == kernel_arguments::chosen(&host.command_line()?);
        if !is_kept {
            self.discard(host)?;
        }
        let target = match stage.source {
            Source::Image(image) => vec![format!("ostree-unverified-registry:{image}")],
            Source::Commit { checksum, origin: Some(origin) } => {
                vec!["--cache-only".to_owned(), origin.clone(), checksum.clone()]
            }
            Source::Commit { checksum, origin: None } => vec!["--cache-only".to_owned(), format!(":{checksum}")],
        };
        let args: Vec<&str> = ["rebase", "--lock-finalization", "--bypass-driver"]
            .into_iter()
            .chain(target.iter().map(String::as_str))
            .collect();
        match host.with_access(stage.access, || run(host, &args)) {
            Err(error) if command::said(&error, "Old and new refs are equal") => match is_kept {
                true if host.admin(&["lock-finalization"]).is_err() => {
                    self.discard(host).and_then(|()| self.stage(host, stage))
                }
                _ => Ok(()),
            },
            Err(error) if error.is::<Busy>() => Err(error),
            rebased => rebased.map(drop).with_context(|| pulled_by("rpm-ostreed.service")),
        }
    }

    fn set_arguments(&self, host: &Host, arguments: Arguments<'_>) -> Result<()> {
        for flags in argument_calls(&kernel_arguments::split(&run(host, &["kargs"])?), arguments) {
            run(
                host,
                &["kargs", "--lock-finalization"]
                    .into_iter()
                    .chain(flags.iter().map(String::as_str))
                    .collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    fn discard(&self, host: &Host) -> Result<()> {
        let status = self.status(host)?;
        if status.staged.is_some() || status.is_displaced {
            run(host, &["cleanup", "--pending"]).map(drop)
        } else {
            Ok(())
        }
    }

    fn roll_back(&self, host: &Host, _: &Deployment, _: &[String]) -> Result<()> {
        // A second `rollback` would undo the first, and one is refused while anything is staged.
        let status = self.status(host)?;
        if status.is_displaced && status.staged.is_none() {
            return Ok(());
        }
        self.discard(host)?;
        run(host, &["rollback"]).map(drop)
    }
}
