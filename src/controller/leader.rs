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
        let mut candidate = Candidate::default();

        loop {
            let renewed = Instant::now();
            match timeout(
                RENEW_DEADLINE,
                try_acquire(&leases, identity, &mut candidate),
            )
            .await
            {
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

/// What a candidate has seen of the Lease: its last known version, and when that was first seen.
#[derive(Default)]
struct Candidate(Option<(String, Instant)>);

impl Candidate {
    fn may_take(&mut self, found: Option<&Lease>, identity: &str, now: Instant) -> bool {
        if let Some(version) = found.and_then(|lease| lease.metadata.resource_version.as_ref())
            && self.0.as_ref().is_none_or(|(last, _)| last != version)
        {
            self.0 = Some((version.clone(), now));
        }

        // A Lease in this process's name was left by its previous life.
        let holder = found.map(|lease| {
            lease
                .spec
                .as_ref()
                .and_then(|spec| spec.holder_identity.as_deref())
        });
        let is_free = holder.is_some_and(|holder| {
            holder.is_none_or(|holder| holder.is_empty() || holder == identity)
        });

        let duration = Duration::from_secs(DURATION_SECONDS.into());
        is_free
            || self
                .0
                .as_ref()
                .is_none_or(|(_, since)| now - *since >= duration)
    }
}

async fn try_acquire(
    leases: &Api<Lease>,
    identity: &str,
    candidate: &mut Candidate,
) -> Result<Option<Lease>> {
    let found = leases.get_opt(names::LEASE).await?;
    if !candidate.may_take(found.as_ref(), identity, Instant::now()) {
        return Ok(None);
    }

    let spec = Some(new_term(found.as_ref(), identity));
    let params = PostParams::default();

    let held = match found {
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
    };
    Ok(Some(held))
}

fn new_term(last: Option<&Lease>, identity: &str) -> LeaseSpec {
    let now = MicroTime(Timestamp::now());
    let transitions = last.and_then(|last| last.spec.as_ref()?.lease_transitions);

    LeaseSpec {
        holder_identity: Some(identity.to_owned()),
        lease_duration_seconds: Some(DURATION_SECONDS.into()),
        acquire_time: Some(now.clone()),
        renew_time: Some(now),
        lease_transitions: Some(transitions.map_or(0, |count| count.saturating_add(1))),
        ..LeaseSpec::default()
    }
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn anothers_lease_is_taken_only_after_it_has_stood_still_for_its_duration() {
        let start = Instant::now();
        let mut candidate = Candidate::default();
        let mut may_take = |holder: &str, version: &str, second: u64| {
            let lease = json!({
                "metadata": {"resourceVersion": version},
                "spec": {"holderIdentity": holder},
            });
            let lease = serde_json::from_value(lease).unwrap();
            candidate.may_take(Some(&lease), "us", start + Duration::from_secs(second))
        };

        assert!(!may_take("them", "1", 0));
        assert!(!may_take("them", "2", 20));
        assert!(!may_take("them", "2", 34));
        assert!(may_take("them", "2", 35));
        assert!(may_take("us", "3", 35));
    }
}
