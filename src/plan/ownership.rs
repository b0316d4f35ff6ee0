//! Keeps a pool's settings, builds and history from being collected with the pool.
//!
//! The first release made the MachineConfigPool their owner. `controller::upkeep` undoes that, so
//! that a pool of the same name can take them up.

use kube::api::ObjectMeta;
use serde_json::{Value, json};

/// The merge patch that frees the object, or `None` if no pool owns it.
pub fn disown(metadata: &ObjectMeta) -> Option<Value> {
    let owners = metadata.owner_references.as_ref()?;

    let mut others = owners.clone();
    others.retain(|owner| owner.kind != "MachineConfigPool");
    if others.len() == owners.len() {
        return None;
    }

    Some(json!({"metadata": {
        "resourceVersion": metadata.resource_version,
        "ownerReferences": others,
    }}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(kind: &str) -> Value {
        json!({"apiVersion": "v1", "kind": kind, "name": "worker", "uid": "1"})
    }

    fn patch(owners: Value) -> Option<Value> {
        disown(&serde_json::from_value(json!({"ownerReferences": owners})).unwrap())
    }

    #[test]
    fn only_the_pool_stops_being_an_owner() {
        let both = patch(json!([owner("MachineConfigPool"), owner("Application")])).unwrap();

        assert_eq!(
            both["metadata"]["ownerReferences"],
            json!([owner("Application")])
        );
        assert_eq!(patch(json!([owner("Application")])), None);
        assert_eq!(patch(Value::Null), None);
    }
}
