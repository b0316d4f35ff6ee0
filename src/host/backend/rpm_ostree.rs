//! rpm-ostree, the default wherever it is present.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::{
    Backend, Busy, Deployment, Layering, MissingPackages, Refused, Source, Stage, Status,
    image_source, pulled_by,
};
use crate::api::reference::ImageRef;
use crate::config::kernel_arguments;
use crate::host::{Host, command};
use crate::plan::kernel_line::Edit;
use crate::plan::layering::{Packages, Requests};
use crate::registry::access::Access;

const NAME: &str = "rpm-ostree";
const DAEMON: &str = "rpm-ostreed.service";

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
    requested_local_fileoverride_packages: Vec<String>,
    requested_base_removals: Vec<String>,
    requested_base_local_replacements: Vec<String>,
    /// Each is a repository and its packages.
    requested_base_remote_replacements: Vec<(String, Vec<String>)>,
    base_checksum: Option<String>,
    live_replaced: Option<String>,
}

impl Entry {
    fn deployment(&self) -> Deployment {
        Deployment {
            stateroot: self.osname.clone(),
            checksum: self.checksum.clone(),
            serial: self.serial,
        }
    }

    fn source(&self) -> Source {
        let image = self
            .container_image_reference
            .as_deref()
            .zip(self.container_image_reference_digest.as_deref());
        let image = image.and_then(|(name, digest)| image_source(name, digest));

        image.unwrap_or_else(|| Source::Commit {
            checksum: self.checksum.clone(),
            origin: self.origin.clone(),
        })
    }

    fn packages(&self) -> impl Iterator<Item = &String> {
        let local = self
            .requested_local_packages
            .iter()
            .chain(&self.requested_local_fileoverride_packages);

        self.requested_packages.iter().chain(local)
    }

    fn replacements(&self) -> impl Iterator<Item = &String> {
        let remote = self
            .requested_base_remote_replacements
            .iter()
            .flat_map(|(_, packages)| packages);

        self.requested_base_local_replacements.iter().chain(remote)
    }

    fn has_requests(&self) -> bool {
        self.packages()
            .chain(self.replacements())
            .chain(&self.requested_base_removals)
            .next()
            .is_some()
    }
}

pub(super) fn parse(json: &str) -> Result<Status> {
    let Output {
        deployments,
        transaction,
    } = read(json)?;
    let booted = deployments
        .iter()
        .position(|entry| entry.booted)
        .context("rpm-ostree reports no booted deployment")?;

    let mut layered: Vec<&Entry> = deployments[..=booted].iter().collect();
    layered.retain(|entry| entry.has_requests() || entry.live_replaced.is_some());

    Ok(Status {
        booted: deployments[booted].deployment(),
        source: Some(
            layered
                .first()
                .copied()
                .unwrap_or(&deployments[booted])
                .source(),
        ),
        staged: deployments
            .iter()
            .find(|entry| entry.staged)
            .map(Entry::deployment),
        is_displaced: deployments
            .iter()
            .find(|entry| !entry.staged)
            .is_some_and(|first| !first.booted),
        layering: layering(&layered),
        is_busy: !transaction.is_null(),
    })
}

fn read(json: &str) -> Result<Output> {
    serde_json::from_str(json).context("reading `rpm-ostree status --json`")
}

fn layering(layered: &[&Entry]) -> Option<Layering> {
    let first = layered.first()?;
    let mut requests = Requests::default();
    let mut commits = Vec::new();

    for entry in layered {
        requests.packages.extend(entry.packages().cloned());
        requests
            .removals
            .extend(entry.requested_base_removals.iter().cloned());
        requests.replacements.extend(entry.replacements().cloned());
        requests.is_live |= entry.live_replaced.is_some();

        commits.push(entry.checksum.clone());
        commits.extend(entry.live_replaced.clone());
    }

    let base = first
        .base_checksum
        .as_ref()
        .unwrap_or(&first.checksum)
        .clone();
    Some(Layering {
        deployment: first.deployment(),
        requests,
        commits,
        base,
    })
}

/// The flags of the `kargs` calls that turn one command line into the other. Deleting and appending
/// are apart, since within one call a deletion also takes what was just appended.
pub(super) fn argument_calls(line: &[String], edit: &Edit) -> Vec<Vec<String>> {
    let wanted = edit.applied_to(line);
    let (mut deleted, mut next) = (Vec::new(), 0);
    for argument in line {
        if wanted.get(next) == Some(argument) {
            next += 1;
        } else {
            deleted.push(format!("--delete-if-present={argument}"));
        }
    }
    let appended = wanted[next..]
        .iter()
        .map(|argument| format!("--append={argument}"))
        .collect();
    [deleted, appended]
        .into_iter()
        .filter(|flags| !flags.is_empty())
        .collect()
}

fn run(host: &Host, args: &[&str]) -> Result<String> {
    let output = host.run_within(command::DOWNLOAD_TIMEOUT, NAME, args);
    output.map_err(|error| {
        if command::said(&error, "Transaction in progress") {
            Busy(NAME).into()
        } else {
            error
        }
    })
}

/// The deployment that rpm-ostree makes the next one from.
fn first_deployment(host: &Host) -> Result<Entry> {
    let output = read(&host.run(NAME, &["status", "--json"])?)?;

    output
        .deployments
        .into_iter()
        .next()
        .context("rpm-ostree reports no deployment")
}

fn rebase_to_image(
    host: &Host,
    flags: &[&str],
    image: &ImageRef,
    access: &Access,
) -> Result<String> {
    let target = format!("ostree-unverified-registry:{image}");

    host.with_access(access, image, || {
        host.lend_proxy_to_rpm_ostree(&access.proxy)?;
        run(
            host,
            &[&["rebase", "--bypass-driver"], flags, &[&target]].concat(),
        )
    })
}

/// Returns the ref that the image is under.
fn download(host: &Host, image: &ImageRef, access: &Access) -> Result<String> {
    // This also tries to layer the packages again, which may fail once the image is here.
    let downloaded = rebase_to_image(host, &["--download-only"], image, access);

    let hex = image.digest().trim_start_matches("sha256:");
    let refs = host.repository(&["refs"])?;
    if let Some(found) = refs
        .lines()
        .find(|name| name.starts_with("ostree/container/image/") && name.ends_with(hex))
    {
        return Ok(found.to_owned());
    }

    downloaded.with_context(|| pulled_by(DAEMON))?;
    bail!("rpm-ostree downloaded {image}, and kept no ref to it")
}

fn installed(host: &Host, commits: &[String]) -> Result<BTreeSet<String>> {
    let listed = host.run(
        NAME,
        &[&["db".to_owned(), "list".to_owned()], commits].concat(),
    )?;

    Ok(listed
        .lines()
        .filter_map(|line| line.strip_prefix(' '))
        .map(str::to_owned)
        .collect())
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
        parse(&host.run(NAME, &["status", "--json"])?)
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
        let is_kept =
            status.staged.is_some() && !status.is_displaced && has_booted_arguments(host)?;
        if !is_kept {
            self.discard(host)?;
        }

        // The layering goes in the same deployment that brings the image, so no boot is without both.
        let is_layered = status.layering.is_some();
        let mut flags = vec!["--lock-finalization".to_owned()];
        if is_layered {
            flags.extend(
                first_deployment(host)?
                    .packages()
                    .map(|package| format!("--uninstall={package}")),
            );
        }
        let flags: Vec<&str> = flags.iter().map(String::as_str).collect();

        let rebased = match stage.source {
            Source::Image(image) => rebase_to_image(host, &flags, image, stage.access),
            Source::Commit { checksum, origin } => {
                let bare = format!(":{checksum}");
                let target = origin
                    .as_ref()
                    .map_or(vec![bare.as_str()], |origin| vec![origin, checksum]);
                run(
                    host,
                    &[
                        &["rebase", "--bypass-driver", "--cache-only"],
                        &flags[..],
                        &target,
                    ]
                    .concat(),
                )
            }
        };

        match rebased {
            Err(error) if command::said(&error, "Old and new refs are equal") => {
                if is_kept && host.admin(&["lock-finalization"]).is_err() {
                    return self.discard(host).and_then(|()| self.stage(host, stage));
                }
            }
            Err(error) if error.is::<Busy>() => return Err(error),
            rebased => drop(rebased.with_context(|| pulled_by(DAEMON))?),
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
        for flags in argument_calls(&kernel_arguments::split(&run(host, &["kargs"])?), edit) {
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
