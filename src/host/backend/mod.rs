//! The tools that move a host from one image to another, behind one interface.
//!
//! The daemon asks [`detect`] for the host's [`Backend`]: rpm-ostree, bootc or plain ostree. All
//! three keep their deployments in ostree, so the `ostree` commands that they share are here too.

mod bootc;
mod import;
mod ostree;
mod rpm_ostree;
mod rpm_ostree_status;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail};

pub use self::ostree::stage_commit;
use super::root::{Meta, Root, UNLABELLED};
use super::{Host, command};
use crate::api::image_name::Name;
use crate::api::reference::ImageRef;
use crate::config::paths;
pub use crate::plan::host::{Deployment, Layering, Source, Status};
use crate::plan::kernel_line::Edit;
use crate::registry::access::Access;

const STAGED: &str = "/run/ostree/staged-deployment";
/// Every ostree obeys this file, beside the lock that later ones keep in [`STAGED`].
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
#[error(
    "the image lacks packages that are layered on this host; add {} to spec.packages",
    .0.join(", ")
)]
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
        let message = "packages were layered on this host, and it has no rpm-ostree to take them \
                       over; install that";
        bail!(Refused(message.to_owned()))
    }

    /// Downloads and stages with finalisation locked, in place of whatever was staged or layered.
    /// It may stage nothing if the host has booted just that.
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

/// For the host's guard. It needs no D-Bus and no daemon, which an image may have broken or a boot
/// not yet started.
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
    pub fn has_staged(&self) -> bool {
        self.root.join(STAGED).exists()
    }

    /// Keeps what is staged from booting. It does not wait for a tool that is at work.
    pub fn lock_staged(&self) -> Result<()> {
        if !self.has_staged() || self.root.find(LEGACY_LOCK)?.is_some() {
            return Ok(());
        }

        self.root
            .write(LEGACY_LOCK, std::io::empty(), Meta::root(0o640), UNLABELLED)
    }

    /// A lock that has outlasted its deployment would hold the next, whoever stages that.
    pub fn remove_idle_lock(&self) -> Result<()> {
        if !self.has_staged() {
            self.root.remove(LEGACY_LOCK)?;
        }
        Ok(())
    }

    /// Lets the staged deployment become the next to boot at a clean shutdown.
    pub fn unlock_staged(&self) -> Result<()> {
        self.root.remove(LEGACY_LOCK)?;

        match self.admin(&["lock-finalization", "--unlock"]) {
            Ok(_) => Ok(()),
            // Before ostree 2023.8 that file is the only lock.
            Err(error) if is_unknown(&error) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Keeps a commit from being pruned, under a name.
    pub fn hold_commit(&self, name: &str, checksum: &str) -> Result<()> {
        let create = format!("--create=laminate/{name}");
        self.repository(&["refs", "--force", &create, checksum])?;
        Ok(())
    }

    pub fn release_commits(&self, prefix: &str) -> Result<()> {
        let refs = format!("laminate/{prefix}");
        self.repository(&["refs", "--delete", refs.trim_end_matches('/')])?;
        Ok(())
    }

    /// Runs `ostree admin` on the host's sysroot.
    fn admin(&self, args: &[&str]) -> Result<String> {
        let sysroot = format!("--sysroot={}", self.path_argument("/"));
        let args = [&["admin"], args, &[&sysroot]].concat();

        self.run_within(command::DOWNLOAD_TIMEOUT, "ostree", &args)
    }

    /// Runs `ostree` on the host's repository.
    fn repository(&self, args: &[&str]) -> Result<String> {
        let repository = format!("--repo={}", self.path_argument("/sysroot/ostree/repo"));
        let args = [args, &[&repository]].concat();

        self.run_within(command::DOWNLOAD_TIMEOUT, "ostree", &args)
    }
}

/// Whether this ostree is too old to have the subcommand.
fn is_unknown(error: &anyhow::Error) -> bool {
    command::said(error, "Unknown \"admin\" subcommand")
        || command::said(error, "Unknown admin command")
}

/// `name` may have a transport before it and a tag after it.
fn image_source(name: &str, digest: &str) -> Option<Source> {
    let name: Name = without_transport(name).parse().ok()?;
    let image = name.pinned(digest).ok()?;

    Some(Source::Image(image))
}

fn without_transport(name: &str) -> &str {
    if let Some((_, rest)) = name.split_once("docker://") {
        return rest;
    }

    match name.split_once("registry:") {
        Some((_, rest)) if name.starts_with("ostree-") => rest,
        _ => name,
    }
}

/// Tells whoever reads a failed pull where to look.
fn pulled_by(service: &str) -> String {
    format!("the host's own {service} pulls the image")
}
