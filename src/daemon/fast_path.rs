//! Staging a live change from its config layer alone, while the host's tool does nothing.
//!
//! `plan::daemon::fast_path` says when that is enough. Any error here only sends the goal the usual
//! way, through `staging`. `restage` gives the host its deployment afterwards.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tokio::task::block_in_place;

use super::adoption;
use super::examine::{self, NextImage};
use super::journal::LockedJournal;
use super::state::{Daemon, Observed};
use crate::api::node::Goal;
use crate::api::reference::ImageRef;
use crate::config::secrets::Secrets;
use crate::host::Host;
use crate::host::backend::{self, Backend, Deployment, Status};
use crate::host::config_layers::ConfigLayers;
use crate::host::files::FileState;
use crate::host::root::Root;
use crate::host::tree::{in_tree, record_in};
use crate::image::record::Kind;
use crate::plan::daemon::fast_path::{self, Beneath, Images};
use crate::plan::daemon::journal::Staged;
use crate::registry::access::Access;

const STATUS_LIFE: Duration = Duration::from_secs(2);

impl Daemon {
    pub(super) async fn stage_layers(
        &mut self,
        observed: &Observed<'_>,
        image: &ImageRef,
        access: &Access,
        secrets: &Secrets,
    ) -> Result<()> {
        let obeys_policy = observed.backend.name() != backend::plain().name();
        ensure!(
            !(obeys_policy && self.host.policy_restricts(image)?),
            "the host's policy.json has demands of this image"
        );

        let registry = self.host.registry(access)?;
        let fetch = tokio::spawn({
            let (host, image) = (self.host.try_clone()?, image.clone());
            async move { ConfigLayers::fetch(&host, &registry, &image).await }
        });
        let status = block_in_place(|| self.status_for_layers(observed.backend));
        let (layers, status) = (fetch.await??, status?);

        block_in_place(|| {
            let mut locked = LockedJournal::new(&self.host)?;
            let goal = Goal::Image(image.clone());
            let staged = from_layers(&locked, &status, &goal, &layers.tree()?, secrets)?;

            adoption::adopt(&mut locked, &status)?;
            locked.journal.staged = Some(staged);
            locked.save()
        })?;

        self.last_cleared = Some((status.booted, Instant::now()));
        self.restager.postpone();
        Ok(())
    }

    /// `None` where the host's tool must stage. A turn that follows its download at once does not ask
    /// that tool again, which would be a third of its time.
    pub(super) fn booted_for_layers(&self, backend: &dyn Backend) -> Option<Deployment> {
        match &self.last_cleared {
            Some((booted, at)) if at.elapsed() < STATUS_LIFE => Some(booted.clone()),
            _ => Some(self.status_for_layers(backend).ok()?.booted),
        }
    }

    /// Fails where the host's tool must stage. That tool is not asked while it works for `restage`.
    fn status_for_layers(&self, backend: &dyn Backend) -> Result<Status> {
        let status = match self.restager.status_before_work() {
            Some(status) => status.clone(),
            None => backend.status(&self.host)?,
        };

        match fast_path::host_obstacle(&status) {
            Some(obstacle) => bail!(obstacle),
            None => Ok(status),
        }
    }
}

fn from_layers(
    locked: &LockedJournal<'_>,
    status: &Status,
    goal: &Goal,
    layers: &Root,
    secrets: &Secrets,
) -> Result<Staged> {
    let host = locked.host;

    let booted = status.booted.tree(host)?;
    let record = record_in(layers)?.context("the image has no record")?;
    let images = Images {
        booted: &record_in(&booted)?.context("the booted image has no record")?,
        current: locked
            .journal
            .managed()
            .context("the node runs no revision")?,
        next: &record,
    };
    if let Some(obstacle) = images.obstacle() {
        bail!(obstacle);
    }

    let next = NextImage {
        record: Some(record.clone()),
        system: &booted,
        state_at: &|path| state_at(host, images, layers, &booted, path),
    };
    let examined = examine::revision(locked, &status.booted, goal, &next, secrets)?;
    if let Some(reason) = examined.needs_reboot {
        bail!(reason);
    }

    Ok(Staged {
        revision: examined.revision,
        deployment: None,
        boot_id: host.boot_id()?,
        needs_reboot: None,
    })
}

/// What a deployment of the next image would have for this path.
fn state_at(
    host: &Host,
    images: Images<'_>,
    layers: &Root,
    booted: &Root,
    path: &str,
) -> Result<FileState> {
    let mut state = host.node_in(layers, &in_tree(path), true)?;
    if state == FileState::Absent {
        state = match images.beneath(path) {
            Beneath::Known(state) => state.clone(),
            Beneath::InBootedTree => host.node_in(booted, &in_tree(path), true)?,
            Beneath::Hidden => bail!("the booted image hides what the base has at {path}"),
        };
    }

    if let Some(entry) = images.next.entries.get(path)
        && let Kind::File { sha256: listed } = &entry.kind
    {
        let is_as_listed = matches!(&state, FileState::File { sha256, .. } if sha256 == listed);
        ensure!(is_as_listed, "{path} is not as the image's record says");
    }
    Ok(state)
}
