//! bootc, for hosts without rpm-ostree.
//!
//! bootc pulls and stages the image. What it has no command for, such as locking, kernel arguments
//! and discarding, is done with plain ostree.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::ostree::Ostree;
use super::{
    Backend, Deployment, Layering, Refused, Source, Stage, Status, image_source, pulled_by,
};
use crate::host::{Host, command};
use crate::plan::kernel_line::Edit;

const NAME: &str = "bootc";

pub struct Bootc;

/// Reads the output of `bootc status`. `stateroot` is that of the booted deployment.
pub(super) fn parse(output: &Value, stateroot: &str) -> Result<Status> {
    let status = &output["status"];
    let booted = &status["booted"];

    // bootc does not say what is layered, only that something is.
    let layering = if booted["incompatible"] == true {
        Some(Layering::default())
    } else {
        None
    };

    Ok(Status {
        booted: deployment(booted, stateroot)
            .context("bootc reports no booted ostree deployment")?,
        source: source(booted),
        staged: deployment(&status["staged"], stateroot),
        is_displaced: status["rollbackQueued"] == true,
        layering,
        is_busy: false,
    })
}

/// Before 1.3, bootc names no stateroot, and stages only in the booted one.
fn deployment(entry: &Value, booted_stateroot: &str) -> Option<Deployment> {
    let ostree = entry.get("ostree")?;
    let stateroot = ostree["stateroot"].as_str().unwrap_or(booted_stateroot);

    Some(Deployment {
        stateroot: stateroot.to_owned(),
        checksum: ostree["checksum"].as_str()?.to_owned(),
        serial: u32::try_from(ostree["deploySerial"].as_u64()?).ok()?,
    })
}

fn source(entry: &Value) -> Option<Source> {
    let name = entry["image"]["image"]["image"].as_str()?;
    let digest = entry["image"]["imageDigest"].as_str()?;

    image_source(name, digest)
}

impl Backend for Bootc {
    fn name(&self) -> &'static str {
        NAME
    }

    fn status(&self, host: &Host) -> Result<Status> {
        let json = host.run(NAME, &["status", "--format", "json"])?;
        let output = serde_json::from_str(&json).context("reading `bootc status`")?;
        let booted = Ostree.status(host)?.booted;

        parse(&output, &booted.stateroot)
    }

    fn stage(&self, host: &Host, stage: &Stage<'_>) -> Result<()> {
        let Source::Image(image) = stage.source else {
            bail!(Refused(
                "bootc can only stage a container image, and this host did not boot from one"
                    .to_owned()
            ));
        };

        self.discard(host)?;

        let args = ["switch", "--quiet", image.as_str()];
        let switch = || host.run_with(&stage.access.proxy, command::DOWNLOAD_TIMEOUT, NAME, &args);
        host.with_access(stage.access, image, switch)
            .with_context(|| pulled_by(NAME))?;

        // bootc cannot stage locked. A clean shutdown before the next line would apply the image.
        if self.status(host)?.staged.is_some()
            && let Err(error) = host.admin(&["lock-finalization"])
        {
            self.discard(host)?;
            return Err(
                error.context("locking the staged image, which needs ostree 2023.8 or later")
            );
        }

        Ok(())
    }

    /// bootc has no command for this, so ostree stages the same commit and origin again.
    fn set_arguments(&self, host: &Host, edit: &Edit) -> Result<()> {
        Ostree.set_arguments(host, edit)
    }

    fn discard(&self, host: &Host) -> Result<()> {
        Ostree.discard(host)
    }

    fn roll_back(&self, host: &Host, _: &Deployment, _: &[String]) -> Result<()> {
        // A second `rollback` would undo the first.
        if !self.status(host)?.is_displaced {
            host.run(NAME, &["rollback"])?;
        }

        Ok(())
    }
}
