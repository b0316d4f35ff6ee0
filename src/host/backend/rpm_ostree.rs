//! rpm-ostree, the default wherever it is present.
//!
//! Its daemon pulls the image. It is the only back end that can take over a host with layered
//! packages. `rpm_ostree_status` reads what it reports.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};

use super::rpm_ostree_status::{self, Entry};
use super::{
    Backend, Busy, Deployment, Layering, MissingPackages, Refused, Source, Stage, Status, pulled_by,
};
use crate::api::reference::ImageRef;
use crate::config::kernel_arguments;
use crate::host::{Host, command};
use crate::plan::kernel_line::Edit;
use crate::plan::layering::Packages;
use crate::registry::access::Access;

const NAME: &str = "rpm-ostree";
const DAEMON: &str = "rpm-ostreed.service";

pub struct RpmOstree;

/// The flags of the `kargs` calls that turn one command line into the other. Deleting and appending
/// are apart, since within one call a deletion also takes what was just appended.
pub(super) fn argument_calls(line: &[String], edit: &Edit) -> Vec<Vec<String>> {
    let wanted = edit.applied_to(line);

    // As much of the start of `wanted` stays as the line has in that order.
    let mut kept = 0;
    let mut deletions = Vec::new();
    for argument in line {
        if wanted.get(kept) == Some(argument) {
            kept += 1;
        } else {
            deletions.push(format!("--delete-if-present={argument}"));
        }
    }

    let additions = wanted[kept..]
        .iter()
        .map(|argument| format!("--append={argument}"))
        .collect();

    let mut calls = vec![deletions, additions];
    calls.retain(|flags| !flags.is_empty());
    calls
}

fn run(host: &Host, args: &[&str]) -> Result<String> {
    match host.run_within(command::DOWNLOAD_TIMEOUT, NAME, args) {
        Err(error) if command::said(&error, "Transaction in progress") => Err(Busy(NAME).into()),
        output => output,
    }
}

/// The deployment that rpm-ostree makes the next one from.
fn first_deployment(host: &Host) -> Result<Entry> {
    rpm_ostree_status::first_entry(&host.run(NAME, &["status", "--json"])?)
}

/// The layering goes in the same deployment that brings the image, so no boot is without both.
fn rebase_flags(host: &Host, is_layered: bool) -> Result<Vec<String>> {
    let mut flags = vec!["--lock-finalization".to_owned()];
    if is_layered {
        for package in first_deployment(host)?.packages() {
            flags.push(format!("--uninstall={package}"));
        }
    }

    Ok(flags)
}

fn rebase(host: &Host, flags: &[String], stage: &Stage<'_>) -> Result<String> {
    let flags: Vec<&str> = flags.iter().map(String::as_str).collect();

    match stage.source {
        Source::Image(image) => rebase_to_image(host, &flags, image, stage.access),
        Source::Commit { checksum, origin } => {
            rebase_to_commit(host, &flags, checksum, origin.as_deref())
        }
    }
}

fn rebase_to_commit(
    host: &Host,
    flags: &[&str],
    checksum: &str,
    origin: Option<&str>,
) -> Result<String> {
    let without_origin = format!(":{checksum}");

    let mut args = vec!["rebase", "--bypass-driver", "--cache-only"];
    args.extend(flags);
    match origin {
        Some(origin) => args.extend([origin, checksum]),
        None => args.push(&without_origin),
    }

    run(host, &args)
}

fn rebase_to_image(
    host: &Host,
    flags: &[&str],
    image: &ImageRef,
    access: &Access,
) -> Result<String> {
    let target = format!("ostree-unverified-registry:{image}");
    let args = [&["rebase", "--bypass-driver"], flags, &[&target]].concat();

    host.with_access(access, image, || {
        host.lend_proxy_to_rpm_ostree(&access.proxy)?;
        run(host, &args)
    })
}

/// Returns the ref that the image is under.
fn download(host: &Host, image: &ImageRef, access: &Access) -> Result<String> {
    // This also tries to layer the packages again, which may fail once the image is here.
    let downloaded = rebase_to_image(host, &["--download-only"], image, access);

    let hex = image.digest().trim_start_matches("sha256:");
    let refs = host.repository(&["refs"])?;
    let is_image_ref =
        |name: &&str| name.starts_with("ostree/container/image/") && name.ends_with(hex);
    if let Some(found) = refs.lines().find(is_image_ref) {
        return Ok(found.to_owned());
    }

    downloaded.with_context(|| pulled_by(DAEMON))?;
    bail!("rpm-ostree downloaded {image}, and kept no ref to it")
}

fn installed(host: &Host, commits: &[String]) -> Result<BTreeSet<String>> {
    let mut args = vec!["db", "list"];
    args.extend(commits.iter().map(String::as_str));
    let listed = host.run(NAME, &args)?;

    // Packages are indented beneath a heading for each commit.
    let packages = listed.lines().filter_map(|line| line.strip_prefix(' '));
    Ok(packages.map(str::to_owned).collect())
}

/// Whether the staged deployment has the booted one's arguments. `/proc/cmdline` cannot tell, since
/// GRUB has expanded variables there.
fn has_booted_arguments(host: &Host) -> Result<bool> {
    let staged = kernel_arguments::split(&run(host, &["kargs"])?);
    let booted = kernel_arguments::split(&run(host, &["kargs", "--deploy-index=1"])?);

    Ok(kernel_arguments::chosen(&staged) == kernel_arguments::chosen(&booted))
}

impl Backend for RpmOstree {
    fn name(&self) -> &'static str {
        NAME
    }

    fn status(&self, host: &Host) -> Result<Status> {
        rpm_ostree_status::parse(&host.run(NAME, &["status", "--json"])?)
    }

    fn check_layering(
        &self,
        host: &Host,
        layering: &Layering,
        image: &ImageRef,
        access: &Access,
    ) -> Result<()> {
        let downloaded = download(host, image, access)?;
        let packages = Packages {
            host: installed(host, &layering.commits)?,
            base: installed(host, std::slice::from_ref(&layering.base))?,
            image: installed(host, &[downloaded])?,
        };

        let missing = layering.requests.missing_packages(&packages);
        ensure!(missing.is_empty(), MissingPackages(missing));

        let overrides = layering.requests.missing_overrides(&packages);
        ensure!(
            overrides.is_empty(),
            Refused(format!(
                "the image lacks this host's overrides ({}); repeat them in the Dockerfile",
                overrides.join(", ")
            ))
        );
        Ok(())
    }

    fn stage(&self, host: &Host, stage: &Stage<'_>) -> Result<()> {
        // A pending deployment passes on its kernel arguments. Any other is left for the rebase to
        // replace, since discarding it also drops the layers that were downloaded for it.
        let status = self.status(host)?;
        let keeps_staged =
            status.staged.is_some() && !status.is_displaced && has_booted_arguments(host)?;
        if !keeps_staged {
            self.discard(host)?;
        }

        let is_layered = status.layering.is_some();
        let flags = rebase_flags(host, is_layered)?;
        match rebase(host, &flags, stage) {
            Ok(_) => {}
            Err(error) if command::said(&error, "Old and new refs are equal") => {
                // What was kept is this very image. If it cannot be locked, it is staged anew.
                if keeps_staged && host.admin(&["lock-finalization"]).is_err() {
                    self.discard(host)?;
                    return self.stage(host, stage);
                }
            }
            Err(error) if error.is::<Busy>() => return Err(error),
            Err(error) => return Err(error.context(pulled_by(DAEMON))),
        }

        // A rebase cannot drop overrides.
        if is_layered && first_deployment(host)?.has_requests() {
            run(
                host,
                &["reset", "--lock-finalization", "--overlays", "--overrides"],
            )?;
        }

        Ok(())
    }

    fn set_arguments(&self, host: &Host, edit: &Edit) -> Result<()> {
        let line = kernel_arguments::split(&run(host, &["kargs"])?);

        for flags in argument_calls(&line, edit) {
            let mut args = vec!["kargs", "--lock-finalization"];
            args.extend(flags.iter().map(String::as_str));
            run(host, &args)?;
        }

        Ok(())
    }

    fn discard(&self, host: &Host) -> Result<()> {
        let status = self.status(host)?;
        if status.staged.is_some() || status.is_displaced {
            run(host, &["cleanup", "--pending"])?;
        }

        Ok(())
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
