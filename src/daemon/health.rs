//! Whether a node that has taken a revision is well.

use anyhow::Result;
use k8s_openapi::api::core::v1::Node;

use super::journal::Attempt;
use crate::host::Host;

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
