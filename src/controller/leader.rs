//! Leader election on a Lease.
//!
//! No wall clocks are compared. A candidate takes a Lease that it has seen unchanged for the
//! Lease's whole duration, and a leader stops, earlier than that, when it cannot renew.

use std::time::Duration;

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{ObjectMeta, PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::api::{describe, names};
use crate::cluster::Cluster;

// The durations of Kubernetes' own controllers.
const DURATION_SECONDS: u8 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);

pub struct Leadership {
    leases: Api<Lease>,
    /// As this process last wrote it.
    held: Lease,
    renewed: Instant,
}

impl Leadership {
    /// Waits until this process leads.
    pub async fn acquire(cluster: &Cluster, identity: &str) -> Self {
        let leases = cluster.own::<Lease>();
        let mut seen = None;
        loop {
            let renewed = Instant::now();
            match timeout(RENEW_DEADLINE, try_acquire(&leases, identity, &mut seen)).await {
                Ok(Ok(Some(held))) => {
                    return Self {
                        leases,
                        held,
                        renewed,
                    };
                }
                Ok(Ok(None)) => {}
                Ok(Err(error)) => tracing::warn!("taking the Lease: {}", describe(&error)),
                Err(_) => tracing::warn!("taking the Lease: the API server did not answer"),
            }
            sleep(PERIOD).await;
        }
    }

    /// Renews for as long as that works, and says why it no longer does.
    pub async fn lost(&mut self) -> anyhow::Error {
        loop {
            sleep(PERIOD).await;
            let started = Instant::now();
            let deadline = self.renewed + RENEW_DEADLINE;
            match timeout_at(deadline, self.renew()).await {
                Ok(Ok(true)) => self.renewed = started,
                Ok(Ok(false)) => return anyhow!("another controller took the Lease"),
                Ok(Err(error)) if Instant::now() + PERIOD < deadline => {
                    tracing::warn!("renewing the Lease: {}", describe(&error));
                }
                Ok(Err(error)) => return error.context("the Lease could not be renewed in time"),
                Err(_) => return anyhow!("the Lease could not be renewed in time"),
            }
        }
    }

    /// Lets a candidate take over at once. Call it only when all work has stopped.
    pub async fn release(self) {
        let release = async {
            let mut lease = self.leases.get(names::LEASE).await?;
            if same_term(&lease, &self.held) {
                lease.spec = Some(LeaseSpec {
                    holder_identity: None,
                    ..lease.spec.unwrap_or_default()
                });
                self.leases
                    .replace(names::LEASE, &PostParams::default(), &lease)
                    .await?;
            }
            anyhow::Ok(())
        };
        if !matches!(timeout(PERIOD, release).await, Ok(Ok(()))) {
            tracing::warn!("the Lease was not released, and will run out by itself");
        }
    }

    async fn renew(&mut self) -> Result<bool> {
        // A deleted Lease is lost too: a candidate that never saw it may make it anew at once.
        let found = self.leases.get_opt(names::LEASE).await?;
        let Some(mut lease) = found.filter(|lease| same_term(lease, &self.held)) else {
            return Ok(false);
        };
        lease.spec.get_or_insert_default().renew_time = Some(MicroTime(Timestamp::now()));
        self.held = self
            .leases
            .replace(names::LEASE, &PostParams::default(), &lease)
            .await?;
        Ok(true)
    }
}

/// `seen` is the Lease's last known version, and when that was first seen.
async fn try_acquire(
    leases: &Api<Lease>,
    identity: &str,
    seen: &mut Option<(String, Instant)>,
) -> Result<Option<Lease>> {
    let found = leases.get_opt(names::LEASE).await?;
    let version = found
        .as_ref()
        .and_then(|lease| lease.metadata.resource_version.clone());
    if let Some(version) =
        version.filter(|version| seen.as_ref().is_none_or(|(last, _)| last != version))
    {
        *seen = Some((version, Instant::now()));
    }
    let old = found
        .as_ref()
        .and_then(|lease| lease.spec.clone())
        .unwrap_or_default();
    let expired = seen
        .as_ref()
        .is_none_or(|(_, since)| since.elapsed().as_secs() >= u64::from(DURATION_SECONDS));
    // A Lease in this process's name was left by its previous life.
    let free = found.is_some()
        && old
            .holder_identity
            .as_deref()
            .is_none_or(|holder| holder.is_empty() || holder == identity);
    if !free && !expired {
        return Ok(None);
    }
    let now = MicroTime(Timestamp::now());
    let spec = Some(LeaseSpec {
        holder_identity: Some(identity.to_owned()),
        lease_duration_seconds: Some(DURATION_SECONDS.into()),
        acquire_time: Some(now.clone()),
        renew_time: Some(now),
        lease_transitions: Some(
            old.lease_transitions
                .map_or(0, |count| count.saturating_add(1)),
        ),
        ..LeaseSpec::default()
    });
    let params = PostParams::default();
    Ok(Some(match found {
        Some(lease) => {
            leases
                .replace(names::LEASE, &params, &Lease { spec, ..lease })
                .await?
        }
        None => {
            let metadata = ObjectMeta {
                name: Some(names::LEASE.to_owned()),
                ..ObjectMeta::default()
            };
            leases.create(&params, &Lease { metadata, spec }).await?
        }
    }))
}

fn same_term(a: &Lease, b: &Lease) -> bool {
    let term = |lease: &Lease| {
        lease
            .spec
            .clone()
            .map(|spec| (spec.holder_identity, spec.acquire_time))
    };
    term(a) == term(b)
}
