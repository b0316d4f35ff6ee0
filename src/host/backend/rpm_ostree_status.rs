//! The output of `rpm-ostree status --json` → a [`Status`].
//!
//! This only reads. `rpm_ostree` runs the commands.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{Deployment, Layering, Source, Status, image_source};
use crate::plan::layering::Requests;

#[derive(Deserialize)]
struct Output {
    deployments: Vec<Entry>,
    #[serde(default)]
    transaction: serde_json::Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Entry {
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
        if let Some(name) = &self.container_image_reference
            && let Some(digest) = &self.container_image_reference_digest
            && let Some(image) = image_source(name, digest)
        {
            return image;
        }

        Source::Commit {
            checksum: self.checksum.clone(),
            origin: self.origin.clone(),
        }
    }

    pub(super) fn packages(&self) -> impl Iterator<Item = &String> {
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

    pub(super) fn has_requests(&self) -> bool {
        self.packages().next().is_some()
            || self.replacements().next().is_some()
            || !self.requested_base_removals.is_empty()
    }
}

pub(super) fn parse(json: &str) -> Result<Status> {
    let output = read(json)?;
    let deployments = &output.deployments;

    let booted_index = deployments
        .iter()
        .position(|entry| entry.booted)
        .context("rpm-ostree reports no booted deployment")?;
    let booted = &deployments[booted_index];
    let staged = deployments.iter().find(|entry| entry.staged);
    let default = deployments.iter().find(|entry| !entry.staged);

    // Those before the booted one are pending, and those after it are rollbacks.
    let mut layered: Vec<&Entry> = deployments[..=booted_index].iter().collect();
    layered.retain(|entry| entry.has_requests() || entry.live_replaced.is_some());
    let followed = layered.first().copied().unwrap_or(booted);

    Ok(Status {
        booted: booted.deployment(),
        source: Some(followed.source()),
        staged: staged.map(Entry::deployment),
        is_displaced: default.is_some_and(|entry| !entry.booted),
        layering: layering(&layered),
        is_busy: !output.transaction.is_null(),
    })
}

pub(super) fn first_entry(json: &str) -> Result<Entry> {
    let first = read(json)?.deployments.into_iter().next();

    first.context("rpm-ostree reports no deployment")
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

    let base = first.base_checksum.as_ref().unwrap_or(&first.checksum);
    Some(Layering {
        deployment: first.deployment(),
        requests,
        commits,
        base: base.clone(),
    })
}
