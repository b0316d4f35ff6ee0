//! The tools that move a host from one image to another, behind one interface.

mod bootc;
mod import;
mod ostree;
mod rpm_ostree;
#[cfg(test)]
mod tests;
mod unpack;

use anyhow::{Result, bail};

pub use self::ostree::stage_commit;
use super::root::Root;
use super::{Host, command};
use crate::api::reference::ImageRef;
use crate::config::paths;
pub use crate::plan::host::{Deployment, Layering, Source, Status};
use crate::plan::kernel_line::Edit;
use crate::registry::access::Access;

const LEGACY_LOCK: &str = "/run/ostree/staged-deployment-locked";

pub struct Stage<'a> {
    pub source: &'a Source,
    pub access: &'a Access,
}

/// This host cannot take what it was given. Nothing was changed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(pub String);

/// A refusal: the image lacks these packages, which are layered on the host.
#[derive(Debug, thiserror::Error)]
#[error("the image lacks packages that are layered on this host; add {} to spec.packages", .0.join(", "))]
pub struct MissingPackages(pub Vec<String>);

/// The tool is doing something for someone else. Wait for it.
#[derive(Debug, thiserror::Error)]
#[error("waiting for {0} to finish another transaction")]
pub struct Busy(pub &'static str);

pub trait Backend: Send + Sync {
    fn name(&self) -> &'static str;

    fn status(&self, host: &Host) -> Result<Status>;

    /// Refuses an image that lacks any of the layering. Changes no deployment.
    fn check_layering(&self, _: &Host, _: &Layering, _: &ImageRef, _: &Access) -> Result<()> {
        bail!(Refused(
            "packages were layered on this host, and it has no rpm-ostree to take them over; install that".to_owned()
        ))
    }

    /// Downloads and stages with finalisation locked, in place of whatever was staged or layered. It
    /// may stage nothing if the host has booted just that.
    fn stage(&self, host: &Host, stage: &Stage<'_>) -> Result<()>;

    /// Gives the staged deployment its kernel arguments, and leaves it locked.
    fn set_arguments(&self, host: &Host, edit: &Edit) -> Result<()>;

    /// Makes the booted deployment the next to boot, dropping what is staged or pending.
    fn discard(&self, host: &Host) -> Result<()>;

    /// Makes `to` the next to boot. Asking twice is the same as asking once.
    fn roll_back(&self, host: &Host, to: &Deployment, command_line: &[String]) -> Result<()>;
}

/// `None` for a host that is not an ostree system.
pub fn detect(host: &Host) -> Option<Box<dyn Backend>> {
    if !host.root.join("/run/ostree-booted").exists() {
        None
    } else if host.has_program("rpm-ostree") {
        Some(Box::new(rpm_ostree::RpmOstree))
    } else if host.has_program("bootc") {
        Some(Box::new(bootc::Bootc))
    } else {
        Some(Box::new(ostree::Ostree))
    }
}

/// For the host's guard. It needs no D-Bus and no daemon, which an image may have broken or a boot not yet started.
pub fn plain() -> impl Backend {
    ostree::Ostree
}

impl Deployment {
    /// Its files as they are in the image, with `/etc` at `/usr/etc`.
    pub fn tree(&self, host: &Host) -> Result<Root> {
        Root::open(&host.root.join(&self.directory()))
    }

    /// The file that says what it follows, how that is verified, and what is layered on it.
    pub fn origin(&self, host: &Host) -> Result<Option<String>> {
        let directory = self.directory();
        let (deployments, name) = paths::split(&directory);

        Root::open(&host.root.join(deployments))?.text(&format!("/{name}.origin"))
    }

    fn directory(&self) -> String {
        let Self {
            stateroot,
            checksum,
            serial,
        } = self;

        format!("/sysroot/ostree/deploy/{stateroot}/deploy/{checksum}.{serial}")
    }
}

impl Host {
    /// Lets the staged deployment become the next to boot at a clean shutdown.
    pub fn unlock_staged(&self) -> Result<()> {
        self.root.remove(LEGACY_LOCK)?;
        // Before ostree 2023.8 that file is the only lock.
        self.admin(&["lock-finalization", "--unlock"])
            .map(drop)
            .or_else(|error| {
                if is_unknown(&error) {
                    Ok(())
                } else {
                    Err(error)
                }
            })
    }

    /// Keeps a commit from being pruned, under a name.
    pub fn hold_commit(&self, name: &str, checksum: &str) -> Result<()> {
        self.repository(&[
            "refs",
            "--force",
            &format!("--create=laminate/{name}"),
            checksum,
        ])
        .map(drop)
    }

    pub fn release_commits(&self, prefix: &str) -> Result<()> {
        self.repository(&[
            "refs",
            "--delete",
            format!("laminate/{prefix}").trim_end_matches('/'),
        ])
        .map(drop)
    }

    fn admin(&self, args: &[&str]) -> Result<String> {
        let sysroot = format!("--sysroot={}", self.path_for_commands("/").display());
        self.run_within(
            command::DOWNLOAD_TIMEOUT,
            "ostree",
            &[&["admin"], args, &[&sysroot]].concat(),
        )
    }

    fn repository(&self, args: &[&str]) -> Result<String> {
        let repository = format!(
            "--repo={}",
            self.path_for_commands("/sysroot/ostree/repo").display()
        );
        self.run_within(
            command::DOWNLOAD_TIMEOUT,
            "ostree",
            &[args, &[&repository]].concat(),
        )
    }
}

/// Whether this ostree is too old to have the subcommand.
fn is_unknown(error: &anyhow::Error) -> bool {
    command::said(error, "Unknown \"admin\" subcommand")
        || command::said(error, "Unknown admin command")
}

/// `name` may have a transport before it and a tag after it.
fn image_source(name: &str, digest: &str) -> Option<Source> {
    let name = name
        .split_once("docker://")
        .or_else(|| {
            name.split_once("registry:")
                .filter(|_| name.starts_with("ostree-"))
        })
        .map_or(name, |(_, name)| name);
    Some(Source::Image(
        name.parse::<crate::api::image_name::Name>()
            .ok()?
            .pinned(digest)
            .ok()?,
    ))
}

/// Tells whoever reads a failed pull where to look.
fn pulled_by(service: &str) -> String {
    format!("the host's own {service} pulls the image")
}
