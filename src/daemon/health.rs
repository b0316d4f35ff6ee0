//! Whether a node that has taken a revision is well.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;

use super::journal::Attempt;
use crate::cluster::Cluster;
use crate::host::Host;
use crate::plan::disruption::Step;

const KUBELET: &str = "kubelet.service";
/// A service counts as active the moment it is started, even if it is about to choke on its settings.
const STEADY: Duration = Duration::from_secs(10);

pub struct Fault {
    pub message: String,
    /// Waiting will not cure it.
    pub is_final: bool,
}

pub fn unit_fault(host: &Host, units: &[String]) -> Result<Option<Fault>> {
    for unit in units {
        let state = host.unit_state(unit)?;
        // A masked unit may still run, and would never start again.
        let is_final = state.load == "masked";
        if is_final || state.active != "active" {
            let how = if state.load == "loaded" { state.active } else { state.load };
            return Ok(Some(Fault { message: format!("{unit} is {how}, and healthyUnits needs it active"), is_final }));
        }
    }
    Ok(None)
}

/// `node` must be fresh from the API server, which also proves that the network works.
pub fn fault(host: &Host, attempt: &Attempt, node: &Node) -> Result<Option<Fault>> {
    if let Some(fault) = unit_fault(host, &attempt.healthy_units)? {
        return Ok(Some(fault));
    }
    let status = node.status.as_ref();
    let conditions = status.and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let is_ready = conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True");
    // After a quick reboot, Ready may still be the last boot's word.
    let boot_id = status.and_then(|status| status.node_info.as_ref()).map(|info| info.boot_id.as_str());
    let is_current = attempt.steps.is_some() || boot_id == Some(&attempt.boot_id);
    Ok((!is_ready || !is_current).then(|| Fault { message: "the Node is not Ready".to_owned(), is_final: false }))
}

/// Follows the `healthyUnits` that a live change has restarted or reloaded.
#[derive(Default)]
pub struct Probation(Option<(Vec<String>, Option<Lease>, Instant)>);

impl Probation {
    /// They must run without a restart for a while. A Node stays Ready for most of a minute after
    /// its kubelet has gone quiet, so a kubelet must also renew its Lease.
    pub async fn fault(
        &mut self,
        cluster: &Cluster,
        host: &Host,
        attempt: &Attempt,
        node: &str,
    ) -> Result<Option<Fault>> {
        let steps = attempt.steps.iter().flatten();
        let units: Vec<&str> = steps
            .filter_map(Step::unit)
            .filter(|unit| attempt.healthy_units.iter().any(|named| is_same(named, unit)))
            .collect();
        if units.is_empty() {
            return Ok(None);
        }
        let runs = units.iter().map(|unit| Ok(host.unit_state(unit)?.invocation)).collect::<Result<Vec<String>>>()?;
        let has_kubelet = units.iter().any(|unit| is_same(unit, KUBELET));
        let leases = kube::Api::<Lease>::namespaced(cluster.client.clone(), "kube-node-lease");
        let lease = if has_kubelet { leases.get_opt(node).await.context("reading the Node's Lease")? } else { None };
        self.0.take_if(|(first, ..)| *first != runs);
        let (_, first_lease, since) = self.0.get_or_insert_with(|| (runs, lease.clone(), Instant::now()));
        let message = if since.elapsed() < STEADY {
            format!("{} has not run steadily for {} s", units.join(", "), STEADY.as_secs())
        } else if has_kubelet && *first_lease == lease {
            "the kubelet has not reached the API server since it was restarted".to_owned()
        } else {
            return Ok(None);
        };
        Ok(Some(Fault { message, is_final: false }))
    }
}

fn is_same(unit: &str, other: &str) -> bool {
    unit.trim_end_matches(".service") == other.trim_end_matches(".service")
}
