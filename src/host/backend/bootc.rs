//! bootc, for hosts without rpm-ostree.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{
    Backend, Deployment, Layering, Refused, Source, Stage, Status, image_source, pulled_by,
};
use crate::host::{Host, command};
use crate::plan::kernel_line::Edit;

const NAME: &str = "bootc";

pub struct Bootc;

pub(super) fn parse(output: &Value) -> Result<Status> {
    let deployment = |entry: &Value| {
        let ostree = entry.get("ostree")?;
        Some(Deployment {
            stateroot: ostree["stateroot"].as_str().unwrap_or("default").to_owned(),
            checksum: ostree["checksum"].as_str()?.to_owned(),
            serial: u32::try_from(ostree["deploySerial"].as_u64()?).ok()?,
        })
    };
    let (status, booted) = (&output["status"], &output["status"]["booted"]);
    let image = booted["image"]["image"]["image"]
        .as_str()
        .zip(booted["image"]["imageDigest"].as_str());
    Ok(Status {
        booted: deployment(booted).context("bootc reports no booted ostree deployment")?,
        source: image.and_then(|(name, digest)| image_source(name, digest)),
        staged: deployment(&status["staged"]),
        is_displaced: status["rollbackQueued"] == true,
        layering: (booted["incompatible"] == true).then(Layering::default),
        is_busy: false,
    })
}

impl Backend for Bootc {
    fn name(&self) -> &'static str {
        NAME
    }

    fn status(&self, host: &Host) -> Result<Status> {
        parse(
            &serde_json::from_str(&host.run(NAME, &["status", "--format", "json"])?)
                .context("reading `bootc status`")?,
        )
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
        super::ostree::Ostree.set_arguments(host, edit)
    }

    fn discard(&self, host: &Host) -> Result<()> {
        super::ostree::Ostree.discard(host)
    }

    fn roll_back(&self, host: &Host, _: &Deployment, _: &[String]) -> Result<()> {
        // A second `rollback` would undo the first.
        if self.status(host)?.is_displaced {
            Ok(())
        } else {
            host.run(NAME, &["rollback"]).map(drop)
        }
    }
}
